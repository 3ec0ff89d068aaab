"""Generating

SmolLM2-135M reads 64 tokens and writes 64 more, on one thread. Each figure is the median of three
runs that take turns, each in a process of its own. ONNX Runtime widens our weights to bytes as it
loads them, since its kernel for packed weights is exact only in a mode that is three times as slow.
"""

import multiprocessing
import statistics

import numpy as np

from benchmarks.common.running import gigabytes, session, timed, with_cache

PROMPT, NEW, ROUNDS = 64, 64, 3


def generated(path):
    opened, prompt = session(path), np.arange(100, 100 + PROMPT)[None]

    def step(tokens, past=None):
        return timed(lambda: opened.run(None, with_cache(opened, tokens, past)))

    step(prompt)
    ((logits, *past), reading), writing = step(prompt), 0.0
    for _ in range(NEW):
        (logits, *past), seconds = step(logits[:, -1:].argmax(2), past)
        writing += seconds
    return NEW / writing, PROMPT / reading, gigabytes()


def rows(run):
    from benchmarks.accuracy.language import measured  # which the timed processes must not import

    run.each(measured, ["smollm2-4", "smollm2-peer", "smollm2-8"])
    files = {
        "Float, by Optimum": "smollm2-peer/float",
        "bittrue, 8 bits": "smollm2-8",
        "bittrue, 4 bits": "smollm2-4",
        "ONNX Runtime's 4-bit quantizer": "smollm2-peer",
    }
    paths = [run.folder("files", name) / "model.onnx" for name in files.values()]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        runs = pool.map(generated, paths * ROUNDS, chunksize=1)
    yield "File", "New tokens a second", "Prompt tokens a second", "Peak GB"
    for index, title in enumerate(files):
        columns = zip(*runs[index :: len(paths)], strict=True)
        yield title, *(f"{statistics.median(column):.3g}" for column in columns)
