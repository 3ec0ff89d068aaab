"""Telling what an output is from its float values, and so which of its errors users would see."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bittrue.model.quality import CLASSES

# For each kind, in dB: the least SQNR that is good, and the one that the closed loop aims at.
LIMITS = {
    CLASSES: (15.0, 20.0),
    "class probabilities": (15.0, 22.0),
    "probabilities": (10.0, 15.0),
    "tokens": (20.0, 32.0),
    "next tokens": (10.0, 10.0),
    "embeddings": (10.0, 20.0),
    "boxes with scores": (14.0, 16.0),
    "signal": (28.0, 32.0),
    "sound": (12.0, 20.0),
    "values": (10.0, 22.0),
    "labels": (10.0, 10.0),
}
AIMED_CLASS_KL = 0.02  # which will do too
_BOXES_OVER_SCORES_DB = 10.0
_FAINT, _SURE = 0.01, 0.4
FEW_COLUMNS = 16
_LEAST_CLASSES, _MOST_COLUMNS, _LEAST_ANCHORS, _LEAST_WAVE = 5, 4096, 16, 256


@dataclass(frozen=True)
class View:
    """`of` makes (rows, columns) of an output, given the float output too."""

    of: Callable[[Tensor, Tensor], Tensor]
    by_column: bool = False  # each column counts alike, whatever its size
    centred: bool = False  # only the variation about each column's mean is signal
    stricter: float = 0.0  # the dB that it needs more than its kind does
    taught: Callable[[Tensor, Tensor], Tensor] | None = None  # what training reads, if not `of`


@dataclass(frozen=True)
class Kind:
    name: str
    views: tuple[View, ...]
    chooses: bool = False  # the highest along the last axis is the model's answer
    diverges: bool = False  # its softmax gives probabilities that are worth comparing


def _columns(axis: int, y: Tensor, _: Tensor) -> Tensor:
    return y.movedim(axis, -1).reshape(-1, y.shape[axis])


def _flat(y: Tensor, _: Tensor) -> Tensor:
    return y.reshape(-1, 1)


def _logits(y: Tensor, _: Tensor) -> Tensor:
    """A row's mean changes no probability."""
    return (y - y.mean(-1, keepdim=True)).flatten(0, -2)


# Training would let the means drift, and these may be no softmax's logits but a sigmoid's.
_LOGITS = View(_logits, taught=partial(_columns, -1))


def _roots(y: Tensor, _: Tensor) -> Tensor:
    """Most samples have one sure class, and would show no error but for the faint others."""
    return ((y.clamp(min=0) + _FAINT**2).sqrt() - _FAINT).reshape(-1, 1)


def _spectrum(y: Tensor, _: Tensor) -> Tensor:
    """The roots of its magnitudes, since quiet parts are heard too."""
    window = torch.hann_window(_LEAST_WAVE, device=y.device)
    parts = y.flatten(1).stft(_LEAST_WAVE, window=window, return_complex=True)
    return (torch.view_as_real(parts).square().sum(-1) + _FAINT**3).pow(0.25).reshape(-1, 1)


def _is_share(y: Tensor) -> bool:
    return bool(y.min() >= 0 and y.max() <= 1)


def confidences(y: Tensor, axis: int) -> Tensor:
    """(batch, anchors, classes). With the anchors first, an objectness comes before the classes."""
    scores = y.movedim(axis, -1)[..., 4:]
    return scores[..., 1:] * scores[..., :1] if axis == 2 and scores.shape[-1] > 1 else scores


def detection_axis(y: Tensor) -> int | None:
    """That along which a detector's output has four numbers of a box and then its scores."""
    if y.dim() != 3:
        return None
    for axis in 2, 1:
        rows = y.movedim(axis, -1)
        fits = rows.shape[2] > 4 and rows.shape[1] >= _LEAST_ANCHORS
        if fits and _is_share(rows[..., 4:]) and not _is_share(rows[..., :4]):
            return axis
    return None


def _scores(axis: int, y: Tensor, _: Tensor) -> Tensor:
    """Faint detections count in a detector's precision too, and so the root is taken."""
    return ((confidences(y, axis).clamp(min=0) + _FAINT).sqrt() - _FAINT**0.5).reshape(-1, 1)


def _boxes(axis: int, decoded: bool, y: Tensor, expected: Tensor) -> Tensor:
    """One plus each error in units of the box's size, weighted by float's confidence in it."""
    ours, theirs = (x.movedim(axis, -1)[..., :4] for x in (y, expected))
    sizes = theirs[..., [2, 3, 2, 3]].clamp(min=1e-6) if decoded else 1.0
    weight = (confidences(expected, axis).amax(-1, keepdim=True) + _FAINT).sqrt() - _FAINT**0.5
    return (weight * (1 + (ours - theirs) / sizes)).reshape(-1, 1)


def _is_smooth(y: Tensor) -> bool:
    """Whether neighbours along the last axis are alike, as they are in sound and in pictures."""
    return y.shape[-1] > 1 and bool(y.diff().square().mean() < y.var(-1).mean())


def may_be_waveform(shape: Sequence[int]) -> bool:
    return (len(shape) == 2 or (len(shape) == 3 and shape[1] <= 2)) and shape[-1] >= _LEAST_WAVE


def is_waveform(y: Tensor) -> bool:
    """A flattened picture is smooth too, but does not swing about zero."""
    if not (may_be_waveform(y.shape) and y.is_floating_point()):
        return False
    return _is_smooth(y) and bool(y.mean().abs() < 0.2 * y.std() and -y.min() > 0.2 * y.max())


def is_picture(y: Tensor, inputs: Sequence[Tensor]) -> bool:
    """A mask or a depth map is none: it is not on the scale of an input."""
    if y.dim() != 4 or min(y.shape[1], y.shape[3]) > 4 or not _is_smooth(y.flatten(2)):
        return False
    images = (x.float() for x in inputs if x.dim() == 4)
    return any(abs(x.mean() - y.mean()) + abs(x.std() - y.std()) < 0.4 * x.std() for x in images)


def _are_classes(y: Tensor) -> bool:
    """No column stands apart from the others, as a quantity with a unit of its own would."""
    if y.dim() != 2 or y.shape[1] < _LEAST_CLASSES:
        return False
    sizes = (y - y.median(1, keepdim=True).values).square().mean(0).sqrt()
    spreads = y.std(0) if len(y) > 3 else sizes.new_ones(1)
    if y.shape[1] <= FEW_COLUMNS:
        return bool(sizes.max() < 20 * sizes.median() and spreads.max() < 30 * spreads.min())
    # Among many classes, a few samples show some as the answer and leave most of them flat.
    return bool(
        sizes.max() < 200 * sizes.median() and spreads.median() < 20 * spreads.quantile(0.05)
    )


def _column_axes(y: Tensor, is_sequence: bool) -> list[int]:
    if y.dim() < 3 or is_sequence:
        return [-1] * (y.dim() > 1)
    if y.dim() == 3:  # (layers, batch, channels), or either order of channels and time
        return [0] * (y.shape[0] <= 4) + [1, -1]
    return [1 if y.shape[1] <= y.shape[-1] or y.shape[-1] == y.shape[-2] else -1]


def kind_of(
    name: str, y: Tensor, inputs: Sequence[Tensor], sizes: Sequence[int | str], is_sequence: bool
) -> Kind:
    """`sizes` names each axis that varies. If `is_sequence`, the last axis has the features."""
    rank, is_logits = len(sizes), "logits" in name
    if is_logits and rank == 3 and y.shape[-1] > 1:
        # Others, such as a detector's cls_logits, are of anchors that mostly hold nothing.
        return Kind("tokens" if name == "logits" else CLASSES, (_LOGITS,), chooses=True)
    if (axis := detection_axis(y)) is not None:
        decoded = bool(y.movedim(axis, -1)[..., 2:4].min() >= 0)
        boxes = View(partial(_boxes, axis, decoded), stricter=_BOXES_OVER_SCORES_DB)
        return Kind("boxes with scores", (View(partial(_scores, axis)), boxes))
    is_heard = y.shape[1:-1].numel() == 1 and is_waveform(y.flatten(1) if rank > 1 else y)
    if is_heard and not any(x.is_floating_point() and x.dim() > 1 for x in inputs):
        return Kind("sound", (View(_spectrum),))  # made from tokens, so its phase is arbitrary
    if (is_waveform(y) and not (is_sequence or is_logits)) or is_picture(y, inputs):
        return Kind("signal", (View(_flat, centred=True),))
    is_embedding = any(word in name for word in ("hidden_state", "embed", "pooler"))
    chooses = rank == 2 and y.shape[1] > 1 and not is_embedding
    if rank > 1 and _is_share(y) and y.shape[1:].numel() > 1:
        sums_to_one = any(((y.sum(axis) - 1).abs() < 1e-3).all() for axis in (1, -1))
        if sums_to_one and chooses:
            return Kind("class probabilities", (View(_roots),), chooses)
        if sums_to_one or y.shape[1:].numel() > FEW_COLUMNS:
            return Kind("probabilities", (View(_flat),), chooses)
    if chooses and (is_logits or _are_classes(y)):
        is_sure = bool(y.softmax(1).amax(1).mean() > _SURE)
        return Kind(CLASSES, (_LOGITS,), chooses=True, diverges=is_sure)
    whole = y if y.dim() == rank else y[None]  # a batch's tokens may have been put in one row
    axes = [a for a in _column_axes(whole, is_sequence) if isinstance(sizes[a], int)]
    columns: list[Any] = [partial(_columns, a) for a in axes if 1 < whole.shape[a] <= _MOST_COLUMNS]
    views = tuple(View(of, by_column=True, centred=True) for of in columns or [_flat])
    return Kind("embeddings" if is_embedding else "values", views)


LANGUAGE = Kind("next tokens", (_LOGITS,), chooses=True, diverges=True)
# Whole numbers, such as the result of an argmax, where only a file's outputs are at hand.
LABELS = Kind("labels", (View(lambda y, expected: _flat(torch.eq(y, expected), y).float()),))
