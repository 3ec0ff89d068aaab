"""Two pretrained models, unmodified and at the default effort, scored on their exported files.

python benchmarks/detr_and_speech.py DATA [--models detr wav2vec2]

DATA holds imagenet/ and spoken-digits.npz.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime as ort
import torch
import transformers as hf
from imagenet import load_images, load_model, sqnr

import bittrue as bt


def detr(data):
    normalization = load_model("resnet18")[1]  # ImageNet's, which DETR has too
    calibration, held = (
        load_images(data / "imagenet" / part, normalization)[0]
        for part in ("calibration", "evaluation")
    )
    model = hf.AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    return model, calibration[::4].split(4), held[::12][:40].split(4)


def wav2vec2(data):
    """Each clip is two seconds of spoken digits, at twice their rate. The sets share no take."""
    digits, generator = np.load(data / "spoken-digits.npz"), np.random.default_rng(0)
    recordings = np.split(digits["samples"] / 2**15, digits["lengths"].cumsum()[:-1])

    def clips(chosen, count):
        for rows in generator.choice(np.flatnonzero(chosen), (count, 8), replace=False):
            wave = np.concatenate([np.pad(recordings[row], 400) for row in rows])[:16_000]
            wave = torch.tensor(np.fft.irfft(np.fft.rfft(wave), 32_000)).float()
            yield ((wave - wave.mean()) / wave.std())[None]

    model = hf.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    return model, list(clips(digits["take"] >= 5, 24)), list(clips(digits["take"] < 5, 16))


@torch.no_grad()
def main():
    parser, jobs = argparse.ArgumentParser(), {"detr": detr, "wav2vec2": wav2vec2}
    parser.add_argument("data", type=Path)
    parser.add_argument("--models", nargs="+", choices=jobs, default=list(jobs))
    args = parser.parse_args()
    for name in args.models:
        model, calibration, held = jobs[name](args.data)
        qmodel, floats = bt.quantize(model, calibration), [model(x) for x in held]
        with tempfile.TemporaryDirectory() as folder:
            session = ort.InferenceSession(file := bt.export(qmodel, f"{folder}/m.onnx"))
            print(name, bt.verify(qmodel, file, held[:2]), sep="\n")
        for key in sorted({"logits", "pred_boxes"} & set(floats[0])):
            feeds = ({session.get_inputs()[0].name: x.numpy()} for x in held)
            y = torch.cat([torch.from_numpy(session.run([key], feed)[0]) for feed in feeds])
            f = torch.cat([result[key] for result in floats])
            print(f"{key}: {sqnr(f, y):.1f} dB", flush=True)
            if key == "logits":
                same = f.argmax(-1) == y.argmax(-1)
                found = f.argmax(-1) != f.argmax(-1).flatten().mode().values  # no object, or blank
                shares = (float(x.float().mean()) for x in (same, same[found]))
                print("same class: {:.1%}; where float finds one: {:.1%}".format(*shares))


if __name__ == "__main__":
    main()
