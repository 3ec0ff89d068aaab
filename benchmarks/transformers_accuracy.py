"""Pretrained transformers with every Linear in integers, scored on the exported file.

python benchmarks/transformers_accuracy.py IMAGES [--models vit distilbert] [--effort fast]
"""

import argparse
import random
import tempfile
import time
from pathlib import Path

import onnxruntime as ort
import torch
from imagenet import load_images, load_model, run_file, run_module, sqnr, top1
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from zoo import LENGTH

import bittrue as bt

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SUBJECTS = [
    "the plot", "her performance", "this sequel", "the soundtrack", "every scene", "the script",
    "the ending", "his directing", "the dialogue", "the whole film", "the pacing",
]  # fmt: skip
VERDICTS = [
    "is wonderful", "drags badly", "feels honest", "is a mess", "made me laugh", "is not bad",
    "never quite works", "is oddly moving", "is forgettable", "rewards patience", "is long",
    "tries too hard", "could hardly be better", "is what you expect", "left me cold",
]  # fmt: skip
LINKS = [", but ", ", and ", ", although ", ". still, ", "; worse, ", " because "]


def sentences(count):
    """Distinct reviews of one to five clauses, many of them mixed in feeling."""
    generator, found = random.Random(0), {}
    while len(found) < count:
        text = ""
        for _ in range(generator.randint(1, 5)):
            link = generator.choice(LINKS) if text else ""
            text += f"{link}{generator.choice(SUBJECTS)} {generator.choice(VERDICTS)}"
        found[f"{text}."] = None
    return generator.sample(list(found), count)


def vit(args, path):
    model, normalization = load_model("vit")
    calibration, _ = load_images(args.images / "calibration", normalization)
    images, labels = load_images(args.images / "evaluation", normalization)
    qmodel = bt.quantize(model, calibration.split(8), effort=args.effort)
    result = bt.verify(qmodel, bt.export(qmodel, path), images[:4])
    return result, run_module(model, images, 10), run_file(path, images, 10)[0], labels


@torch.no_grad()
def distilbert(args, path):
    model = AutoModelForSequenceClassification.from_pretrained(SST2).eval()
    tokenizer, texts = AutoTokenizer.from_pretrained(SST2), sentences(128 + 400)
    options = {"padding": True, "return_tensors": "pt", "return_token_type_ids": False}
    data = [dict(tokenizer(texts[i : i + 16], **options)) for i in range(0, len(texts), 16)]
    qmodel = bt.quantize(model, data[:8], effort=args.effort, dynamic_shapes=LENGTH)
    result = bt.verify(qmodel, bt.export(qmodel, path), data[8:10])
    session = ort.InferenceSession(str(path))
    deployed = [session.run(None, {k: v.numpy() for k, v in b.items()})[0] for b in data[8:]]
    expected = torch.cat([model(**batch).logits for batch in data[8:]])
    return result, expected, torch.cat(list(map(torch.from_numpy, deployed))), None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="holds calibration/ and evaluation/")
    parser.add_argument("--models", nargs="+", default=["distilbert", "vit"])
    parser.add_argument("--effort", default="fast")
    args = parser.parse_args()
    print(
        "| Model | Same class | SQNR (dB) | Top-1, float and file | Float Conv or Gemm | Seconds |"
    )
    print("|---" * 6 + "|")
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            start, job = time.perf_counter(), {"vit": vit, "distilbert": distilbert}[name]
            result, expected, deployed, labels = job(args, Path(folder) / "model.onnx")
        assert result.exact or result.float_rounding_only, result
        scores = (
            "" if labels is None else f"{top1(expected, labels):.1f}, {top1(deployed, labels):.1f}"
        )
        print(
            f"| {name} | {top1(deployed, expected.argmax(1)):.1f}% | "
            f"{sqnr(expected, deployed):.1f} "
            f"| {scores} | {sum(op in ('Conv', 'Gemm') for op in result.float_ops)} "
            f"| {time.perf_counter() - start:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
