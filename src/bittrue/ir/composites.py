"""Calls of bittrue's own, which stand beside ATen's in the graph of a transformer."""

from collections.abc import Callable

import torch
from torch import Tensor

SOFTMAX, HELD, RSQRT = "bittrue::softmax", "bittrue::held", "bittrue::rsqrt"
OWN_RSQRT = "bittrue::own_rsqrt"  # RSQRT by the device's kernel, and not by a table
SCORES, MIX = "bittrue::scores", "bittrue::mix"
PASSED = "bittrue::passed"  # nodes of an ONNX file, which `backends.onnx.passed` runs and writes


def softmax(self: Tensor, dim: int, keep: Tensor | None, bias: Tensor | None) -> Tensor:
    """Of `self + bias`, where `keep` holds. A row that is masked throughout gives zeros."""
    if keep is None and bias is None:
        return self.softmax(dim)
    scores = self if bias is None else self + bias
    scores = scores if keep is None else torch.where(keep, scores, -torch.inf)
    empty = scores.amax(dim, keepdim=True) == -torch.inf
    return scores.masked_fill(empty, 0).softmax(dim) * ~empty


def held(self: Tensor) -> Tensor:
    """A constant that takes a grid as an activation does."""
    return self.clone()


def rsqrt(self: Tensor, eps: float) -> Tensor:
    """Of a sum of squares. A grid also has codes below zero, which count as zero."""
    return (self.clamp(min=0) + eps).rsqrt()


def _for_each_head(x: Tensor, like: Tensor) -> Tensor:
    grouped = x.dim() == 4 and x.shape[1] != like.shape[1]
    return x.repeat_interleave(like.shape[1] // x.shape[1], 1) if grouped else x


def scores(self: Tensor, other: Tensor) -> Tensor:
    """Of queries and keys, both (..., tokens, width). A group of heads may share its keys."""
    return self @ _for_each_head(other, self).mT


def mix(self: Tensor, other: Tensor) -> Tensor:
    """Of a softmax's shares and the values, which a group of heads may share."""
    return self @ _for_each_head(other, self)


COMPOSITES: dict[str, Callable[..., Tensor]] = {
    SOFTMAX: softmax, HELD: held, RSQRT: rsqrt, OWN_RSQRT: rsqrt, SCORES: scores, MIX: mix,
}  # fmt: skip
