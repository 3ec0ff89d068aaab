"""Calls of bittrue's own, which stand beside ATen's in the graph of a transformer."""

from collections.abc import Callable

import torch
from torch import Tensor

SOFTMAX, HELD, RSQRT = "bittrue::softmax", "bittrue::held", "bittrue::rsqrt"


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


COMPOSITES: dict[str, Callable[..., Tensor]] = {SOFTMAX: softmax, HELD: held, RSQRT: rsqrt}
