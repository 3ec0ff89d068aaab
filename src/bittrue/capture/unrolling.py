"""A recurrence as ordinary layers, with operations that every integer runtime has."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def unrolled(
    mode: str, gates: Tensor, start: list[Tensor], *weights: Any, reverse: bool
) -> tuple[Tensor, list[Tensor]]:
    """`gates` is (time, batch, gates), and an empty `start` stands for zeros.

    Returns the outputs, and the last states with a leading axis of one.
    """
    (weight, bias, projection), (h, c) = weights, (*start, None, None)[:2]
    order, outputs = slice(None, None, -1 if reverse else 1), []
    for step in range(int(gates.shape[0]))[order]:
        hidden = bias if h is None else F.linear(h, weight, bias)
        h, c = _step(mode, gates[step], hidden, h, c)
        h = h if projection is None else F.linear(h, projection)
        outputs.append(h.unsqueeze(0))
    return torch.cat(outputs[order]), [outputs[-1], *([] if c is None else [c.unsqueeze(0)])]


def _plus(x: Tensor, other: Tensor | None) -> Tensor:
    return x if other is None else x + other


def _step(mode: str, x: Tensor, hidden: Any, h: Any, c: Any) -> tuple[Tensor, Tensor | None]:
    if mode == "LSTM":
        i, f, g, o = _plus(x, hidden).chunk(4, 1)
        c = _plus(i.sigmoid() * g.tanh(), None if c is None else f.sigmoid() * c)
        return o.sigmoid() * c.tanh(), c
    if mode != "GRU":
        return (torch.tanh if mode == "RNN_TANH" else torch.relu)(_plus(x, hidden)), None
    cut = x.shape[1] // 3 * 2
    r, z = _plus(x[:, :cut], None if hidden is None else hidden[..., :cut]).sigmoid().chunk(2, 1)
    new = _plus(x[:, cut:], None if hidden is None else r * hidden[..., cut:]).tanh()
    return _plus((1 - z) * new, None if h is None else z * h), None
