"""Decoding the usual heads of detectors. Each gives corners in the input's pixels, and scores."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from bittrue.methods.output_kinds import confidences, detection_axis

Size = tuple[int, int]
# From one sample's outputs to (anchors, 4) and (anchors, classes).
Head = Callable[[list[Tensor]], tuple[Tensor, Tensor]]
_IN_SHARES = 4.0  # boxes that stay below this count in shares of the image


def _corners(boxes: Tensor) -> Tensor:
    return torch.cat([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2], 1)


def _unit(boxes: Tensor, size: Size) -> Tensor:
    return torch.tensor(size[::-1] * 2 if boxes.max() < _IN_SHARES else (1,) * 4)


def _cells(size: Size, anchors: int) -> Tensor | None:
    """For each anchor of YOLOX: its cell's column and row, and its stride."""
    levels: list[Tensor] = []
    for stride in 8, 16, 32, 64:
        row, column = torch.cartesian_prod(*(torch.arange(-(-n // stride)) for n in size)).T
        levels.append(torch.stack([column, row, torch.full_like(row, stride)], 1))
        if sum(map(len, levels)) == anchors:
            return torch.cat(levels)
    return None


def _yolo(axis: int, unit: Tensor, outputs: list[Tensor]) -> tuple[Tensor, Tensor]:
    y = outputs[0][None]
    return _corners(y.movedim(axis, -1)[0, :, :4]) * unit, confidences(y, axis)[0]


def _yolox(cells: Tensor, outputs: list[Tensor]) -> tuple[Tensor, Tensor]:
    y = outputs[0]
    boxes = torch.cat([y[:, :2] + cells[:, :2], y[:, 2:4].clamp(max=20).exp()], 1) * cells[:, 2:]
    return _corners(boxes), confidences(y[None], 2)[0]


def _chosen(unit: Tensor, outputs: list[Tensor]) -> tuple[Tensor, Tensor]:
    y = outputs[0]
    return y[:, :4] * unit, F.one_hot(y[:, 5].round().clamp(0, 9999).long()) * y[:, 4:5]


def _apart(at: int, unit: Tensor, background: bool, outputs: list[Tensor]) -> tuple[Tensor, Tensor]:
    return outputs[at] * unit, outputs[1 - at][:, background:]


def is_suppressed(head: Head) -> bool:
    """Whether the model has chosen its boxes by itself."""
    return isinstance(head, partial) and head.func is _chosen


def head_of(outputs: list[Tensor], size: Size) -> Head | None:
    """`outputs` are the float model's, for a batch of photographs of this height and width."""
    y = outputs[0]
    if y.dim() != 3 or not y.is_floating_point():
        return None
    if y.shape[2] == 6 and y[..., 5].equal(y[..., 5].round()) and y[..., 4].max() <= 1:
        return partial(_chosen, _unit(y[..., :4], size))
    if (axis := detection_axis(y)) is not None:
        boxes = y.movedim(axis, -1)[..., :4]
        if boxes[..., 2:].min() >= 0:
            return partial(_yolo, axis, _unit(boxes, size))
        cells = _cells(size, y.shape[1]) if axis == 2 else None
        return None if cells is None else partial(_yolox, cells)
    if len(outputs) == 2 and outputs[1].shape[:-1] == y.shape[:-1]:
        for at, (boxes, scores) in enumerate((outputs, outputs[::-1])):
            ordered = boxes.shape[2] == 4 and bool((boxes[..., 2:] >= boxes[..., :2]).all())
            if ordered and scores.min() >= 0 and scores.max() <= 1:
                background = bool(((scores.sum(2) - 1).abs() < 1e-3).all())
                return partial(_apart, at, _unit(boxes, size), background)
    return None
