"""MiniLM's file beside those of ONNX Runtime's quantize_dynamic, and the time to export it.

python benchmarks/transformers_speed.py DATA [--threads 1 2]
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime as ort
import torch
import transformers as hf
from huggingface_hub import hf_hub_download
from onnxruntime.quantization import QuantType, quantize_dynamic
from transformers_accuracy import MINILM, pooled, sentences
from zoo import LENGTH

import bittrue as bt

SHAPES = {(1, 64): 60, (8, 128): 15}  # and the number of runs


def files(model, calibration, folder):
    """The peer starts from the published ONNX model, whose attention has no guards."""
    found = {"float": hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")}
    for kind in (QuantType.QInt8, QuantType.QUInt8):
        found[f"quantize_dynamic, {kind.name}"] = path = folder / f"{kind.name}.onnx"
        quantize_dynamic(found["float"], path, weight_type=kind)
    for form in "float", "integer":
        name = f'bittrue, transformers="{form}"'
        qmodel = bt.quantize(model, calibration, dynamic_shapes=LENGTH, transformers=form)
        start = time.perf_counter()
        found[name] = bt.export(qmodel, folder / f"{form}.onnx")
        print(f"{name}: exported in {time.perf_counter() - start:.1f} s")
    return found


def opened(path, threads):
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    # Or else one session's idle threads would spin through the next one's run.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return ort.InferenceSession(path, options)


def run(session, batch):
    given = {"token_type_ids": torch.zeros_like(batch["input_ids"])} | batch
    return session.run(None, {x.name: given[x.name].numpy() for x in session.get_inputs()})[0]


def latencies(sessions, shape):
    """The median of interleaved runs, in milliseconds."""
    batch = {"input_ids": torch.randint(1000, 9000, shape)}
    batch["attention_mask"], times = torch.ones(shape, dtype=torch.long), [[] for _ in sessions]
    for _ in range(SHAPES[shape]):
        for session, taken in zip(sessions, times, strict=True):
            start = time.perf_counter()
            run(session, batch)
            taken.append(1000 * (time.perf_counter() - start))
    return list(map(statistics.median, times))


@torch.no_grad()
def cosine(model, session, held):
    pairs = [(model(**b)[0], torch.from_numpy(run(session, b)), b) for b in held]
    found = [torch.cosine_similarity(pooled(f, b), pooled(y, b)) for f, y, b in pairs]
    return float(torch.cat(found).mean())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    args, model = parser.parse_args(), hf.AutoModel.from_pretrained(MINILM).eval()
    held = sentences(args.data, MINILM, "evaluation", 128)
    with tempfile.TemporaryDirectory() as folder:
        found = files(model, sentences(args.data, MINILM, "calibration", 128), Path(folder))
        columns = {}
        for threads in args.threads:
            sessions = [opened(path, threads) for path in found.values()]
            columns |= {f"{b}x{n}, {threads}": latencies(sessions, (b, n)) for b, n in SHAPES}
        cosines = [cosine(model, session, held) for session in sessions]
    print(f"| File | Cosine | {' | '.join(columns)} |\n" + "|---" * (len(columns) + 2) + "|")
    for name, value, times in zip(found, cosines, np.transpose([*columns.values()]), strict=True):
        print(f"| {name} | {value:.4f} | {' | '.join(f'{t:.1f}' for t in times)} |")


if __name__ == "__main__":
    main()
