"""Tokens a second and peak memory of language models' files, side by side.

python benchmarks/language_speed.py FLOAT.onnx OTHER [OTHER ...] [--llama-bench PROGRAM]

FLOAT.onnx is Optimum's export with a cache, from which ONNX Runtime's own 4-bit file is made. Each
OTHER is an .onnx file with Optimum's names, or a .gguf file. Every run is a process of its own.
"""

import argparse
import json
import multiprocessing
import statistics
import subprocess
import time
from pathlib import Path

import numpy as np
import onnxruntime as ort
from language_files import feed, memory

PROMPT, NEW, ROUNDS = 64, 64, 3


def four_bits(path):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    if not (result := path.with_name("nbits.onnx")).exists():
        quantizer = MatMulNBitsQuantizer(
            str(path), block_size=32, is_symmetric=False, accuracy_level=4
        )
        quantizer.process()
        quantizer.model.save_model_to_file(str(result))
    return result


def on_onnxruntime(path, threads):
    options, start = ort.SessionOptions(), time.perf_counter()
    options.intra_op_num_threads = threads
    session = ort.InferenceSession(str(path), options)
    loading, prompt = time.perf_counter() - start, np.arange(100, 100 + PROMPT)[None]
    for _ in range(2):  # the first warms it up
        start = time.perf_counter()
        logits, *past = session.run(None, feed(session, prompt))
    middle = time.perf_counter()
    for _ in range(NEW):
        logits, *past = session.run(None, feed(session, logits[:, -1:].argmax(2), past))
    return NEW / (time.perf_counter() - middle), PROMPT / (middle - start), memory("VmHWM"), loading


def on_llama_cpp(program, path, threads):
    options = f"-t {threads} -p {PROMPT} -n {NEW} -r 1 -o json".split()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([program, "-m", path, *options], **pipes) as process:
        peak = 0.0
        while process.poll() is None:
            peak = max(peak, memory("VmHWM", process.pid))
            time.sleep(0.1)
        prompt, new = (row["avg_ts"] for row in json.load(process.stdout))
    return new, prompt, peak, float("nan")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--llama-bench", default="llama-bench")
    args = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        files = [args.files[0], pool.apply(four_bits, args.files[:1]), *args.files[1:]]
        print("threads | file | MB | new tokens/s | prompt tokens/s | peak GB | s to load")
        for threads in 1, 2:
            runs = {path: [] for path in files}
            for path in files * ROUNDS:
                if path.suffix == ".gguf":
                    runs[path].append(on_llama_cpp(args.llama_bench, path, threads))
                else:
                    runs[path].append(pool.apply(on_onnxruntime, (path, threads)))
            for path, rows in runs.items():
                medians = (f"{statistics.median(column):.3g}" for column in zip(*rows, strict=True))
                print(
                    threads,
                    path,
                    f"{path.stat().st_size / 1e6:.1f}",
                    *medians,
                    sep=" | ",
                    flush=True,
                )


if __name__ == "__main__":
    main()
