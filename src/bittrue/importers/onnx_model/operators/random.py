"""Operators that draw random numbers. PyTorch's generator takes the place of their seeds."""

from typing import Any

import torch
from torch import Tensor

from bittrue.importers.onnx_model.operators.table import Place, converts, torch_type

RANDOM = {"RandomNormalLike", "RandomUniformLike"}


def _typed(x: Tensor, dtype: int | None, place: Place) -> dict[str, Any]:
    return {"dtype": x.dtype if dtype is None else place.dtype(torch_type(dtype))}


@converts("RandomNormalLike")
def _normal(
    x: Tensor,
    *,
    place: Place,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float = 0.0,
) -> Tensor:
    noise = torch.randn_like(x, **_typed(x, dtype, place))
    return noise if (mean, scale) == (0, 1) else noise * scale + mean


@converts("RandomUniformLike")
def _uniform(
    x: Tensor,
    *,
    place: Place,
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float = 0.0,
) -> Tensor:
    noise = torch.rand_like(x, **_typed(x, dtype, place))
    return noise if (low, high) == (0, 1) else noise * (high - low) + low
