"""A pretrained language model, scored on its exported file.

python benchmarks/language_accuracy.py DATA OUT [--model NAME] [--bits 4 --block-size 32]

DATA holds wikitext-2/. OUT gets the file, and `expected.npz` for language_client.py.
"""

import argparse
import math
import time
from pathlib import Path

import numpy as np
import onnxruntime as ort
import torch
import torch.nn.functional as F
import transformers as hf
from language_files import feed, memory

import bittrue as bt

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW, WINDOWS, PROMPT, NEW = 256, 32, 16, 64


def windows(data, tokenizer, part, count):
    text = (data / "wikitext-2" / f"{part}.txt").read_text("utf-8")
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    return tokens[: count * WINDOW].view(count, WINDOW)


@torch.no_grad()
def scores(model, path, held):
    """A .gguf file's weights run in float, which spares it the rounding of its activations."""
    if path.suffix == ".gguf":
        config = hf.GgufConfig(path.name, dequantize=True)
        other = hf.AutoModelForCausalLM.from_pretrained(
            path.parent, gguf_file=path.name, quantization_config=config, dtype=torch.float32
        )
    else:
        session = ort.InferenceSession(str(path))
    totals = torch.zeros(4, dtype=torch.float64)
    for tokens in held.split(1):
        if path.suffix == ".gguf":
            logits = other(tokens).logits
        else:
            logits = torch.from_numpy(session.run(["logits"], feed(session, tokens.numpy()))[0])
        f, y = (x[0, :-1].log_softmax(-1) for x in (model(tokens).logits, logits))
        losses = [F.nll_loss(x, tokens[0, 1:]) for x in (f, y)]
        same = (f.argmax(-1) == y.argmax(-1)).double().mean()
        totals += torch.tensor([*losses, (f.exp() * (f - y)).sum(-1).mean(), same]) / len(held)
    f, y, kl, same = totals.tolist()
    return (
        f"perplexity {math.exp(y):.3f}, float {math.exp(f):.3f} ({math.exp(y - f) - 1:+.2%}); "
        f"KL {kl:.4f}; same token {same:.1%}; {path.stat().st_size / 1e6:.1f} MB"
    )


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--bits", type=int, default=8)
    parser.add_argument("--block-size", type=int)
    parser.add_argument("--effort", default="default")
    parser.add_argument("--calibration", type=int, default=64, help="windows")
    parser.add_argument("--prompts", type=int, default=20)
    parser.add_argument(
        "--peers", type=Path, nargs="+", help="only score these .onnx or .gguf files"
    )
    args = parser.parse_args()
    tokenizer = hf.AutoTokenizer.from_pretrained(args.model)
    data = windows(args.data, tokenizer, "calibration", args.calibration).split(2)
    held = windows(args.data, tokenizer, "evaluation", WINDOWS)
    quantize, loader = bt.quantize, hf.AutoModelForCausalLM  # which imports their modules
    before = memory("VmRSS")
    model = loader.from_pretrained(args.model, dtype=torch.float32)
    if args.peers:
        for path in args.peers:
            print(path.name, scores(model, path, held), flush=True)
        return
    size, start = sum(p.nbytes for p in model.parameters()) / 1e9, time.perf_counter()
    options = {"weight_bits": args.bits, "block_size": args.block_size, "effort": args.effort}
    qmodel = quantize(model, data, **options)
    print(
        f"quantize: {time.perf_counter() - start:.0f} s;",
        f"the process peaked at {memory('VmHWM'):.2f} GB,",
        f"of which {before:.2f} are libraries and {size:.2f} the float model",
        *qmodel.improvements,
        flush=True,
    )
    start, path = time.perf_counter(), bt.export(qmodel, args.out / "model.onnx", cache=True)
    print(f"export: {time.perf_counter() - start:.0f} s;", scores(model, path, held), flush=True)
    print(bt.verify(qmodel, path, held[:2].split(1)), flush=True)
    if args.prompts:
        prompts = held[: args.prompts, :PROMPT]
        settings = {"min_new_tokens": NEW, "max_new_tokens": NEW, "do_sample": False}
        result = qmodel.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            output_logits=True,
            return_dict_in_generate=True,
            **settings,
        )
        logits = torch.stack(result.logits, 1)
        np.savez(args.out / "expected.npz", tokens=result.sequences, logits=logits)
        print(repr(tokenizer.decode(result.sequences[0])))


if __name__ == "__main__":
    main()
