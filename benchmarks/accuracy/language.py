"""Language models

Each file is calibrated on 64 windows of 256 tokens of WikiText-2, and scored on 32 windows of its
other part. Its logits are checked to equal those of `eval()` on one window. The peer is ONNX
Runtime's 4-bit quantizer, in blocks of 32. At 4 bits our perplexity moves by a point with the CPU
and the number of threads.
"""

import math
from functools import partial

import torch
import torch.nn.functional as F
import transformers as hf

import bittrue as bt
from benchmarks.accuracy.makers import exported_by_optimum
from benchmarks.common.running import gigabytes, session, timed, with_cache

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW, WINDOWS = 256, 32
CASES = {
    "smollm2-4": (
        "SmolLM2-135M, 4 bits in blocks of 32",
        SMOLLM,
        {"weight_bits": 4, "block_size": 32},
    ),
    "smollm2-peer": ("The same, by the peer", SMOLLM, None),
    "smollm2-8": ("SmolLM2-135M, 8 bits", SMOLLM, {}),
    "distilgpt2-8": ("distilgpt2, 8 bits", "distilbert/distilgpt2", {}),
}


def windows(data, tokenizer, part, count):
    text = (data / "wikitext-2" / f"{part}.txt").read_text("utf-8")
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    return tokens[: count * WINDOW].view(count, WINDOW)


@torch.no_grad()
def scores(model, path, held):
    """The perplexity over float's, the KL divergence, and the share of equal next tokens."""
    opened, totals = session(path), torch.zeros(4, dtype=torch.float64)
    for tokens in held.split(1):
        logits = torch.from_numpy(opened.run(["logits"], with_cache(opened, tokens.numpy()))[0])
        f, y = (x[0, :-1].log_softmax(-1) for x in (model(tokens).logits, logits))
        losses = [F.nll_loss(x, tokens[0, 1:]) for x in (f, y)]
        same = (f.argmax(-1) == y.argmax(-1)).double().mean()
        totals += torch.tensor([*losses, (f.exp() * (f - y)).sum(-1).mean(), same]) / len(held)
    f, y, kl, same = totals.tolist()
    return f"{math.exp(y - f) - 1:+.1%}", f"{kl:.3f}", f"{same:.1%}"


def by_the_peer(name, folder):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    source = exported_by_optimum(name, folder / "float") / "model.onnx"
    tool = MatMulNBitsQuantizer(str(source), block_size=32, is_symmetric=False, accuracy_level=4)
    tool.process()
    tool.model.save_model_to_file(str(folder / "model.onnx"))
    return folder / "model.onnx"


def measured(run, case):
    (title, name, options), folder = CASES[case], run.folder("files", case)
    text = partial(windows, run.data, hf.AutoTokenizer.from_pretrained(name))
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    held, cost = text("evaluation", WINDOWS), ("", "")
    if options is None:
        path = by_the_peer(name, folder)
    else:
        data = text("calibration", 64).split(2)
        qmodel, seconds = timed(partial(bt.quantize, model, data, **options))
        cost = f"{seconds:.0f}", f"{gigabytes():.1f}"
        path = bt.export(qmodel, folder / "model.onnx", cache=True)
        assert bt.verify(qmodel, path, [held[:1]]).exact
    return title, *scores(model, path, held), f"{path.stat().st_size / 1e6:.0f}", *cost


def rows(run):
    scored = "Perplexity over float's", "KL divergence", "Same next token"
    yield "Model and weights", *scored, "MB", "Seconds to quantize", "Peak GB"
    yield from run.each(measured, CASES).values()
