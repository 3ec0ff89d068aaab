"""The first layers of a language model, with 4-bit blocks, wholly on Qualcomm's emulator.

python benchmarks/language_htp.py DATA [--layers 2] [--target qualcomm-htp-v73]
"""

import argparse
import tempfile
from pathlib import Path

import torch
import transformers as hf
from imagenet import sqnr
from language_accuracy import SMOLLM, windows

import bittrue as bt
from bittrue.verification.runner import Runner

parser = argparse.ArgumentParser()
parser.add_argument("data", type=Path)
parser.add_argument("--layers", type=int, default=2)
parser.add_argument("--tokens", type=int, default=16)
parser.add_argument("--target", default="qualcomm-htp")
args = parser.parse_args()
tokenizer = hf.AutoTokenizer.from_pretrained(SMOLLM)
options = {"num_hidden_layers": args.layers, "dtype": torch.float32, "use_cache": False}
model = hf.AutoModelForCausalLM.from_pretrained(SMOLLM, **options)
data = windows(args.data, tokenizer, "calibration", 16).view(-1, args.tokens).split(8)
tokens = windows(args.data, tokenizer, "evaluation", 1)[:, : args.tokens]
qmodel = bt.quantize(model, data, target=args.target, weight_bits=4, block_size=32)
with tempfile.TemporaryDirectory() as folder, torch.no_grad():
    runner = Runner(qmodel, bt.export(qmodel, Path(folder) / "model.onnx", batch_size=1), "qnn-htp")
    call = qmodel.simulation.example.with_tensors([tokens])
    (logits,), floats = runner.run(call), runner.float_nodes(call)
    print(f"{len(floats)} float nodes, with CPU fallback off")
    for name, expected in ("eval()", qmodel(tokens).logits), ("float", model(tokens).logits):
        same = (expected.argmax(-1) == logits.argmax(-1)).sum()
        print(
            f"to {name}: {sqnr(expected, logits):.1f} dB; the same token on {same} of {args.tokens}"
        )
