"""The same model quantized from its ONNX file and from its module, scored on the exported files.

python benchmarks/onnx_input.py DATA [--models resnet18 minilm]

DATA holds imagenet/ and wikitext-2/.
"""

import argparse
import tempfile
import time
from pathlib import Path

import huggingface_hub
import onnxruntime as ort
import torch
import transformers as hf
from imagenet import load_images, load_model, sqnr
from transformers_accuracy import MINILM, sentences

import bittrue as bt


def resnet18(data, folder):
    model, normalization = load_model("resnet18")
    calibration, held = (
        [{"x": x} for x in load_images(data / "imagenet" / part, normalization)[0].split(25)]
        for part in ("calibration", "evaluation")
    )
    torch.onnx.export(model, (held[0]["x"][:1],), path := folder / "float.onnx", verbose=False)
    return model, path, calibration, held, None


def minilm(data, folder):
    path = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    calibration, held = (
        [b | {"token_type_ids": 0 * b["input_ids"]} for b in sentences(data, MINILM, part, count)]
        for part, count in (("calibration", 128), ("evaluation", 512))
    )
    lengths = {name: {1: torch.export.Dim("length")} for name in held[0]}
    return (
        hf.AutoModel.from_pretrained(MINILM, add_pooling_layer=False),
        path,
        calibration,
        held,
        lengths,
    )


def first(result, batch):
    y = torch.as_tensor(result if torch.is_tensor(result) else result[0])
    return y[batch["attention_mask"] > 0] if "attention_mask" in batch else y


@torch.no_grad()
def main():
    parser, jobs = argparse.ArgumentParser(), {"resnet18": resnet18, "minilm": minilm}
    parser.add_argument("data", type=Path)
    parser.add_argument("--models", nargs="+", choices=jobs, default=list(jobs))
    args = parser.parse_args()
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            module, path, calibration, held, lengths = jobs[name](args.data, Path(folder))
            expected = torch.cat([first(module(**batch), batch) for batch in held])
            routes = ("module", module, lengths), ("ONNX", bt.from_onnx(path), None)
            for route, model, shapes in routes:
                start = time.perf_counter()
                qmodel = bt.quantize(model, calibration, dynamic_shapes=shapes)
                seconds, file = time.perf_counter() - start, bt.export(qmodel, f"{folder}/m.onnx")
                session, result = ort.InferenceSession(file), bt.verify(qmodel, file, held)
                feeds = ({key: x.numpy() for key, x in batch.items()} for batch in held)
                pairs = zip(feeds, held, strict=True)
                actual = torch.cat([first(session.run(None, feed), b) for feed, b in pairs])
                print(
                    f"{name} from {route}: {sqnr(expected, actual):.2f} dB, exact {result.exact}, "
                    f"{file.stat().st_size / 1e6:.1f} MB, {seconds:.0f} s",
                    flush=True,
                )


if __name__ == "__main__":
    main()
