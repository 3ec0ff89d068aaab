"""Operators that read or write at positions that a tensor gives."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bittrue.importers.onnx_model.operators.table import Ints, converts

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


def _from_start(indices: Tensor, size: Any) -> Tensor:
    return torch.where(indices < 0, indices + size, indices).long()


@converts("Gather", either="indices")
def _gather(x: Tensor, indices: Any, axis: int = 0) -> Tensor:
    if not isinstance(indices, Tensor):
        return x.select(axis, indices)
    chosen = x.index_select(axis, _from_start(indices, x.shape[axis]).reshape(-1))
    axis %= x.dim()
    return chosen.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@converts("bittrue.Embedding", weights="weight")
def _embedding(weight: nn.Parameter, indices: Tensor) -> Tensor:
    return F.embedding(indices, weight)


@converts("GatherElements")
def _gather_elements(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    return x.gather(axis, _from_start(indices, x.shape[axis]))


@converts("GatherND")
def _gather_nd(x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    batches = [
        torch.arange(x.shape[axis], device=x.device).view(-1, *[1] * (indices.dim() - 2 - axis))
        for axis in range(batch_dims)
    ]
    return x[(*batches, *indices.unbind(-1))]


@converts("ScatterElements", reduction=("none", *_REDUCTIONS))
def _scatter(
    x: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, reduction: str = "none"
) -> Tensor:
    indices = _from_start(indices, x.shape[axis])
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    return x.scatter_reduce(axis, indices, updates, _REDUCTIONS[reduction])


@converts("ScatterND", reduction=("none", "add"))
def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    return x.index_put(indices.unbind(-1), updates, accumulate=reduction == "add")


@converts("TopK", plain="k", most_outputs=2)
def _top(x: Tensor, k: Ints, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    """A stable sort, since the lower index has to win a tie."""
    return [y.narrow(axis, 0, k[0]) for y in x.sort(stable=True, dim=axis, descending=largest > 0)]


@converts("OneHot", plain="depth")
def _one_hot(indices: Tensor, depth: Any, values: Tensor, axis: int = -1) -> Tensor:
    count = int(depth[0] if isinstance(depth, list) else depth)
    hot = _from_start(indices.long(), count)[..., None] == torch.arange(count, device=values.device)
    return torch.where(hot, values[1], values[0]).movedim(-1, axis)


converts("NonZero")(lambda x: x.nonzero().t())


@converts("GridSample", padding_mode=("zeros", "border", "reflection"))
def _grid_sample(
    x: Tensor,
    grid: Tensor,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return F.grid_sample(x, grid, mode, padding_mode, bool(align_corners))
