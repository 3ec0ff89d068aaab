"""Mean average precision, as COCO counts it: over the overlaps from 0.5 to 0.95."""

import contextlib
import io
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ImageDraw
from torch import Tensor

from bittrue.cli.data import Samples
from bittrue.cli.images import Preprocessing
from bittrue.cli.tasks.base import Task, library, picture
from bittrue.cli.tasks.box_labels import Box
from bittrue.cli.tasks.heads import Head, is_suppressed
from bittrue.errors import QuantizationError

_LEAST_SCORE, _SHOWN_SCORE, _MOST_OVERLAP = 0.001, 0.25, 0.6
_MOST_CANDIDATES, _MOST_BOXES = 10_000, 300
_COLOURS = "#e6194b", "#3cb44b", "#ffe119", "#4363d8", "#f58231", "#42d4f4", "#f032e6"


class Detection(Task):
    """Boxes are compared in the input's pixels, and cut to the part that shows the photograph."""

    metric = "mAP"

    def __init__(
        self,
        samples: Samples,
        preprocessing: Preprocessing,
        head: Head,
        truth: list[list[Box]] | None,
    ) -> None:
        self._files = [Path(samples.root or "", name) for name in samples.names]
        self._preprocessing, self._head, self._truth = preprocessing, head, truth or []
        self._suppress = library("torchvision.ops", "detection").batched_nms
        self.is_labelled = truth is not None
        if self.is_labelled:
            self._coco = library("pycocotools.coco", "detection").COCO
            self._judge = library("pycocotools.cocoeval", "detection").COCOeval

    def _found(self, outputs: list[Tensor], least: float) -> Tensor:
        """Rows of four corners, a score and a class."""
        boxes, scores = self._head([y.float().nan_to_num(0, 0, 0) for y in outputs])
        anchor, kind = (scores > least).nonzero().T
        best = scores[anchor, kind].argsort(descending=True, stable=True)[:_MOST_CANDIDATES]
        rows = torch.column_stack([boxes[anchor], scores[anchor, kind], kind])[best]
        if not is_suppressed(self._head):
            rows = rows[self._suppress(rows[:, :4], rows[:, 4], rows[:, 5].long(), _MOST_OVERLAP)]
        return rows[:_MOST_BOXES]

    def result(self, row: int, outputs: list[Tensor]) -> tuple[np.ndarray, list[dict[str, Any]]]:
        place = np.array(self._preprocessing.place_of(self._files[row]), np.float64)
        assert self._preprocessing.size
        first, last = (
            np.maximum(place[:2], 0),
            np.minimum(place[:2] + place[2:], self._preprocessing.size[::-1]),
        )

        def cut(corners: np.ndarray) -> np.ndarray:
            corners = corners.reshape(-1, 2, 2).clip(first, last)
            return np.concatenate([corners[:, 0], corners[:, 1] - corners[:, 0]], 1)

        found, truth = self._found(outputs, _LEAST_SCORE).double().numpy(), []
        for box in self._truth[row]:
            (bbox,) = cut(np.reshape(box.corners, (2, 2)) * place[2:] + place[:2])
            about = {"image_id": row, "category_id": box.kind, "iscrowd": int(box.is_crowd)}
            truth += [about | {"bbox": list(bbox), "area": bbox[2] * bbox[3]}] * bool(
                bbox[2:].all()
            )
        return np.column_stack([np.full(len(found), row), cut(found[:, :4]), found[:, 4:]]), truth

    def value(self, results: dict[int, Any]) -> float:
        found = np.concatenate([boxes for boxes, _ in results.values()])
        truth = [box for _, boxes in results.values() for box in boxes]
        if not truth:
            raise QuantizationError(
                "The labels have no box in the images that are scored. Give other labels."
            )
        if not len(found):
            return 0.0
        with contextlib.redirect_stdout(io.StringIO()):
            coco = self._coco()
            coco.dataset = {
                "info": {},
                "images": [{"id": row} for row in results],
                "categories": [{"id": kind} for kind in {box["category_id"] for box in truth}],
                "annotations": [box | {"id": index} for index, box in enumerate(truth, 1)],
            }
            coco.createIndex()
            judge = self._judge(coco, coco.loadRes(found), "bbox")
            judge.params.areaRng, judge.params.maxDets = judge.params.areaRng[:1], [100]
            judge.evaluate()
            judge.accumulate()
        precision = judge.eval["precision"]
        return 100 * float(precision[precision >= 0].mean())

    def shown(self, row: int, outputs: list[Tensor]) -> str:
        image = self._preprocessing.fitted(self._files[row]).convert("RGB")
        pen, width = ImageDraw.Draw(image), max(image.width // 240, 1)
        for *corners, score, kind in self._found(outputs, _SHOWN_SCORE).tolist():
            colour = _COLOURS[int(kind) % len(_COLOURS)]
            (left, right), (top, bottom) = sorted(corners[::2]), sorted(corners[1::2])
            pen.rectangle((left, top, right, bottom), outline=colour, width=width)
            label = f"{kind:.0f}: {score:.2f}"
            pen.text((left + 2 * width, top + width), label, colour, font_size=8 * width)
        return picture(image)
