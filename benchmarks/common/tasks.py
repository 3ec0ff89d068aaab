"""Pretrained models with labelled data, and each task's own metric.

A task's `scorer` takes the first output for each batch. It returns a function from the indices of
some samples to their metric, so that two models can be compared on the same resampled data.
"""

import contextlib
import csv
import inspect
import io
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torchvision
import transformers as hf
from PIL import Image
from scipy.stats import spearmanr

import bittrue as bt
from benchmarks.common.imagenet import Lazy, load_model, photographs

LENGTH = {1: torch.export.Dim("length")}


@dataclass
class Task:
    model: torch.nn.Module
    calibration: list
    evaluation: list
    scorer: Callable
    shapes: dict | None = None  # its dynamic axes
    # Given float's outputs and another model's: the name of a further figure, and its value.
    note: Callable = field(default=lambda *_: None)
    file: Path | None = None  # the ONNX file that the model is from

    @property
    def is_transformer(self):
        return any(isinstance(module, torch.nn.LayerNorm) for module in self.model.modules())


def mean_of(values):
    return lambda rows: float(np.asarray(values, np.float64)[rows].mean())


def top1(labels):
    return lambda outputs: mean_of(100 * (torch.cat(outputs).argmax(1) == labels))


def classifier(name, data):
    model, normalization = load_model(name)
    calibration, _ = photographs(data, "calibration", normalization, 16)
    evaluation, labels = photographs(data, "evaluation", normalization, 10)
    return Task(model, list(calibration), evaluation, top1(labels))


def pixels(image):
    return torch.from_numpy(np.array(image.convert("RGB"), np.float32)).permute(2, 0, 1)[None]


def letterboxed(file, side=640):
    """The input, and the photograph's place in it as left, top, width and height."""
    image, canvas = Image.open(file).convert("RGB"), Image.new("RGB", (side, side), (114,) * 3)
    size = [round(n * side / max(image.size)) for n in image.size]
    corner = [(side - n) // 2 for n in size]
    canvas.paste(image.resize(size, Image.BILINEAR), tuple(corner))
    return pixels(canvas).contiguous() / 255, np.array([*corner, *size], np.float64)


def detections(rows):
    """As YOLOv5 is validated: every class over 0.001, and suppression at an IoU of 0.6."""
    scores = rows[:, 5:] * rows[:, 4:5]
    row, kind = (scores > 0.001).nonzero().T
    best = scores[row, kind].argsort(descending=True)[:10_000]
    row, kind = row[best], kind[best]
    boxes = torchvision.ops.box_convert(rows[row, :4], "cxcywh", "xyxy")
    kept = torchvision.ops.batched_nms(boxes, scores[row, kind], kind, 0.6)[:300]
    boxes = torchvision.ops.box_convert(boxes[kept], "xyxy", "xywh")
    return torch.column_stack([boxes, scores[row, kind][kept], kind[kept]]).numpy()


def mean_precision(truth, outputs):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    found = [np.insert(detections(y[0]), 0, index, 1) for index, y in enumerate(outputs)]
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = {
            "info": {},
            "images": [{"id": index} for index in range(len(outputs))],
            "categories": [{"id": kind} for kind in range(80)],
            "annotations": [box | {"id": index + 1} for index, box in enumerate(truth)],
        }
        coco.createIndex()
        judge = COCOeval(coco, coco.loadRes(np.concatenate(found)), "bbox")
        judge.params.areaRng, judge.params.maxDets = judge.params.areaRng[:1], [100]
        judge.evaluate()
    matches = np.array(judge.evalImgs, object).reshape(80, -1)

    def metric(rows):
        judge.evalImgs = list(matches[:, rows].flat)
        with contextlib.redirect_stdout(io.StringIO()):
            judge.accumulate()
        precision = judge.eval["precision"]
        return 100 * float(precision[precision >= 0].mean())

    return metric


def detector(data):
    parts = [
        sorted((data / "coco/images" / part).iterdir()) for part in ("calibration", "evaluation")
    ]
    truth = []
    for index, (file, (_, place)) in enumerate((f, letterboxed(f)) for f in parts[1]):
        labels = data / "coco/labels/evaluation" / f"{file.stem}.txt"
        for line in labels.read_text().splitlines() if labels.exists() else ():
            kind, x, y, w, h = map(float, line.split())
            box = np.array([x - w / 2, y - h / 2, w, h]) * np.tile(place[2:], 2)
            box[:2] += place[:2]
            about = {"bbox": list(box), "area": box[2] * box[3], "iscrowd": 0}
            truth.append({"image_id": index, "category_id": int(kind)} | about)
    calibration, evaluation = (Lazy(lambda f: letterboxed(f)[0], files) for files in parts)
    model = bt.from_onnx(file := data / "models/yolov5n.onnx").eval()
    return Task(model, list(calibration), evaluation, partial(mean_precision, truth), file=file)


def super_resolution(data):
    """It is calibrated on the middle of each of COCO's photographs, at half its size."""
    calibration = []
    for file in sorted((data / "coco/images/calibration").iterdir())[::2]:
        x = pixels(Image.open(file).reduce(2))
        calibration.append(torchvision.transforms.functional.center_crop(x, 96).contiguous())
    low, high = (
        [pixels(Image.open(f)).contiguous() for f in sorted((data / "set5").glob(f"*{kind}.png"))]
        for kind in ("low", "high")
    )

    def scorer(outputs):
        errors = [
            (y.round().clamp(0, 255) - x).square() for x, y in zip(high, outputs, strict=True)
        ]
        return mean_of([float(10 * (255**2 / e.mean()).log10()) for e in errors])

    model = bt.from_onnx(file := data / "models/rlfn-s-x2.onnx").eval()
    return Task(model, calibration, low, scorer, file=file)


def speech(data):
    import jiwer
    import soundfile

    name, folder = "facebook/wav2vec2-base-960h", data / "librispeech"
    processor = hf.AutoProcessor.from_pretrained(name)

    def heard(file, frames=-1):
        wave = soundfile.read(file, frames, dtype="float32")[0]
        return processor(wave, sampling_rate=16_000, return_tensors="pt").input_values

    said = dict(x.split("\t") for x in (folder / "evaluation.tsv").read_text().splitlines())
    calibration = [heard(f, 48_000) for f in sorted((folder / "calibration").iterdir())[::2]]
    evaluation = [heard(folder / "evaluation" / f"{key}.flac") for key in said]

    def scorer(outputs):
        texts = [processor.decode(y[0].argmax(-1)).lower() for y in outputs]
        words = np.array([len(text.split()) for text in said.values()])
        errors = np.array(list(map(jiwer.wer, said.values(), texts))) * words[: len(texts)]
        return lambda rows: float(100 * errors[rows].sum() / words[rows].sum())

    def letters(expected, actual):
        theirs, ours = (torch.cat(x, 1).argmax(-1) for x in (expected, actual))
        voiced = theirs != processor.tokenizer.pad_token_id
        same = (theirs == ours)[voiced].double().mean()
        return "frames with float's letter", f"{same:.1%}"

    model = hf.AutoModelForCTC.from_pretrained(name).eval()
    return Task(model, calibration, evaluation, scorer, {"input_values": LENGTH}, letters)


def text_task(name, kind, calibration, evaluation, scorer, **more):
    """Each sample is a tuple of one text or two."""
    tokenizer, model = hf.AutoTokenizer.from_pretrained(name), kind.from_pretrained(name).eval()

    def batches(rows):
        parts = (map(list, zip(*rows[i : i + 16], strict=True)) for i in range(0, len(rows), 16))
        taken = inspect.signature(model.forward).parameters
        made = (tokenizer(*x, padding=True, return_tensors="pt") for x in parts)
        return [{key: x for key, x in batch.items() if key in taken} for batch in made]

    calibration, evaluation = batches(calibration), batches(evaluation)
    shapes = dict.fromkeys(calibration[0], LENGTH)
    return Task(model, calibration, evaluation, scorer, shapes, **more)


def table(file, **options):
    with file.open(encoding="utf-8", newline="") as lines:
        return list(csv.reader(lines, **options))


def sentences(data, part):
    lines = (data / "wikitext-2" / f"{part}.txt").read_text("utf-8").splitlines()
    found = [f"{s.strip()} ." for line in lines for s in line.split(" . ") if len(s.split()) > 3]
    found = [text for text in found if not text.startswith("=")]
    return [(text,) for text in found[:: len(found) // 128][:128]]


def sentiment(data):
    train, held = (
        table(data / "sst2" / name, delimiter="\t", quoting=csv.QUOTE_NONE)[1:]
        for name in ("train.tsv", "dev.tsv")
    )
    held.sort(key=lambda row: len(row[1]))
    return text_task(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        hf.AutoModelForSequenceClassification,
        *([(text,) for _, text in rows] for rows in (train[:128], held)),
        top1(torch.tensor([int(label) for label, _ in held])),
    )


def similarity(data):
    pairs = sorted(table(data / "stsb/test.csv"), key=lambda row: len(row[0]))

    def scorer(outputs):
        masks = (batch["attention_mask"][..., None] for batch in task.evaluation)
        pooled = torch.cat([(y * mask).sum(1) for y, mask in zip(outputs, masks, strict=False)])
        cosines = torch.cosine_similarity(pooled[::2], pooled[1::2]).numpy()
        wanted = np.array([float(row[2]) for row in pairs])
        return lambda rows: 100 * spearmanr(cosines[rows], wanted[rows]).statistic

    texts = [(text,) for row in pairs for text in row[:2]]
    name, calibration = "sentence-transformers/all-MiniLM-L6-v2", sentences(data, "calibration")
    task = text_task(name, hf.AutoModel, calibration, texts, scorer)  # which `scorer` reads
    return task


def reranker(data):
    """It is calibrated on single sentences, and scored on pairs by its distance from float."""
    pairs = [tuple(row[:2]) for row in table(data / "stsb/test.csv")[::4]]

    @torch.no_grad()
    def scorer(outputs):
        expected.extend(task.model(**x).logits for x in task.evaluation[len(expected) :])
        return mean_of((torch.cat(outputs) - torch.cat(expected[: len(outputs)])).abs().flatten())

    name, kind = "cross-encoder/ms-marco-MiniLM-L6-v2", hf.AutoModelForSequenceClassification
    task = text_task(name, kind, sentences(data, "calibration")[::2], pairs, scorer)
    expected = []
    return task


def _top1(name, title):
    return {name: (title, "top-1", 500, partial(classifier, name))}


# By name: the model, the metric, the number of samples that it is over, and what makes the task.
TASKS = {
    **_top1("mobilenetv3", "MobileNetV3-Small"),
    **_top1("efficientnet_b0", "EfficientNet-B0"),
    **_top1("mobilenetv2", "MobileNetV2"),
    **_top1("resnet18", "ResNet-18"),
    **_top1("efficientnet_lite0", "EfficientNet-Lite0"),
    **_top1("deit", "DeiT-Tiny"),
    "yolov5n": ("YOLOv5n", "mAP", 128, detector),
    "rlfn": ("RLFN", "PSNR", 5, super_resolution),
    "wav2vec2": ("wav2vec 2.0", "word error rate", 50, speech),
    "distilbert": ("DistilBERT on SST-2", "accuracy", 872, sentiment),
    "minilm": ("MiniLM on STS-B", "Spearman", 1379, similarity),
    "reranker": ("ms-marco reranker", "mean error", 345, reranker),
}
