"""Resize: PyTorch's own kernels where they compute the same, and otherwise an axis at a time."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bittrue.importers.onnx_model.operators.table import Ints, Unsupported, converts

_HALF_PIXEL = "half_pixel", "pytorch_half_pixel", "half_pixel_symmetric"
_COORDINATES = *_HALF_PIXEL, "align_corners", "asymmetric", "tf_half_pixel_for_nn"
_NEAREST: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda x: (x - 0.5).ceil(),
    "round_prefer_ceil": lambda x: (x + 0.5).floor(),
    "floor": torch.floor,
    "ceil": torch.ceil,
}


@converts(
    "Resize",
    plain="scales sizes",
    mode=("nearest", "linear", "cubic"),
    coordinate_transformation_mode=_COORDINATES,
    nearest_mode=tuple(_NEAREST),
    antialias=(0,),
    keep_aspect_ratio_policy=("stretch",),
)
def _resize(
    x: Tensor,
    roi: Any = None,  # like extrapolation_value, only for tf_crop_and_resize, which is refused
    scales: list[float] | None = None,
    sizes: Ints | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    axes: Ints | None = None,
    antialias: int = 0,
    keep_aspect_ratio_policy: str = "stretch",
    extrapolation_value: float = 0.0,
) -> Tensor:
    how, chosen = coordinate_transformation_mode, [a % x.dim() for a in axes or range(x.dim())]
    new, factors = list(x.shape), [1.0] * x.dim()
    for index, axis in enumerate(chosen):
        if sizes:
            new[axis] = sizes[index]
        elif scales:
            factor = factors[axis] = scales[index]
            new[axis] = (
                new[axis] * int(factor) if factor % 1 == 0 else math.floor(new[axis] * factor)
            )
    fractional = [
        a for a, factor in enumerate(factors) if factor % 1 and new[a] != x.shape[a] * factor
    ]
    if fractional and how == "align_corners":  # ONNX's reference and its runtime differ here
        raise Unsupported("align_corners at a scale that gives no whole size")
    if 3 <= x.dim() <= 5 and new[:2] == list(x.shape[:2]) and not fractional:
        own = _pytorchs(
            x, new, mode, how, nearest_mode, cubic_coeff_a == -0.75 and not exclude_outside
        )
        if own is not None:
            return F.interpolate(x, new[2:], mode=own[0], align_corners=own[1])
    for axis in (a for a in chosen if a in fractional or new[a] != x.shape[a]):
        size = x.shape[axis]
        at = _sources(how, size, new[axis], factors[axis] if axis in fractional else None, x.device)
        if mode == "nearest":
            x = x.index_select(axis, _NEAREST[nearest_mode](at).long().clamp(0, size - 1))
        else:
            x = _blended(x, axis, at, cubic_coeff_a if mode == "cubic" else None, exclude_outside)
    return x


def _pytorchs(
    x: Tensor, new: Ints, mode: str, how: str, rounding: str, usual_cubic: bool
) -> tuple[str, bool | None] | None:
    """The `mode` and `align_corners` of `F.interpolate`."""
    pairs = list(zip(x.shape[2:], new[2:], strict=True))
    if mode == "nearest":
        centred = how in _HALF_PIXEL and rounding.startswith("round")
        centred |= (how, rounding) == ("tf_half_pixel_for_nn", "floor")
        same = (how, rounding) == ("asymmetric", "floor")
        return (
            ("nearest", None) if same or (centred and all(m % n == 0 for n, m in pairs)) else None
        )
    if how not in (*_HALF_PIXEL, "align_corners") or not x.is_floating_point():
        return None
    if how == "pytorch_half_pixel" and any(m == 1 for _, m in pairs):
        return None
    if mode == "cubic":
        return ("bicubic", how == "align_corners") if usual_cubic and x.dim() == 4 else None
    return ("linear", "bilinear", "trilinear")[x.dim() - 3], how == "align_corners"


def _sources(how: str, size: Any, new: Any, factor: float | None, device: torch.device) -> Tensor:
    """Where in the old axis each new position lies."""
    at = torch.arange(new, dtype=torch.float32, device=device)
    if new == 1 and how in ("align_corners", "pytorch_half_pixel"):
        return at
    if how == "align_corners":
        return at * (size - 1) / (new - 1)
    at = at if how == "asymmetric" else at + 0.5
    at = at * size / new if factor is None else at / factor
    if how == "half_pixel_symmetric" and factor is not None:
        at = at + (size - new / factor) / 2
    return at - 0.5 if how in _HALF_PIXEL else at


def _blended(x: Tensor, axis: int, at: Tensor, a: float | None, exclude_outside: int) -> Tensor:
    """Between two neighbours or, with the cubic's coefficient `a`, four."""
    if not x.is_floating_point():
        raise Unsupported("an interpolation of whole numbers")
    offsets = torch.arange(0, 2) if a is None else torch.arange(-1, 3)
    taps, size = at.floor() + offsets.to(at)[:, None], x.shape[axis]
    d = (taps - at).abs()
    shares = 1 - d
    if a is not None:
        shares = torch.where(
            d <= 1, ((a + 2) * d - a - 3) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
        )
    if exclude_outside:
        shares = shares * ((taps >= 0) & (taps < size))
        shares = shares / shares.sum(0)
    shape = -1, *[1] * (x.dim() - axis - 1)
    terms = [
        x.index_select(axis, tap.long().clamp(0, size - 1)) * share.to(x.dtype).view(shape)
        for tap, share in zip(taps.unbind(), shares.unbind(), strict=True)
    ]
    return sum(terms[1:], terms[0])
