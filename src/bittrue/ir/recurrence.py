"""One direction of one recurrent layer, as a single node whose length stays dynamic.

The product with the input does not depend on the state, so it is an ordinary linear layer before
this node. The node returns three sequences: the hidden states and the cell states, each with the
initial one, and what an LSTM's projection reads.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

RECUR = "bittrue::recur"
LEAST_LOOPED = 6  # an unrolled recurrence with more steps is a loop in a microcontroller's file
PARTS = ("hidden", "cell", "projection")  # what each of the node's results feeds
Function = Callable[[Any], Any]


def _same(x: Any) -> Any:
    return x


@dataclass(frozen=True)
class Cell:
    """The equations of one time step. Float, training, `eval()` and ONNX each supply the parts."""

    mode: str
    hidden: Function  # the product with the hidden state, and its bias
    projection: Function | None = None
    snap_hidden: Function = _same
    snap_cell: Function = _same
    sigmoid: Function = torch.sigmoid
    tanh: Function = torch.tanh
    relu: Function = torch.relu

    def step(self, x: Any, h: Any, c: Any, live: Any) -> tuple[Any, Any, Any]:
        """The next hidden and cell state, and the hidden state before its projection."""
        cell = c
        if self.mode == "LSTM":
            i, f, g, o = (x + self.hidden(h)).chunk(4, 1)
            cell = self.snap_cell(self.sigmoid(f) * c + self.sigmoid(i) * self.tanh(g))
            wide = self.sigmoid(o) * self.tanh(cell)
        elif self.mode == "GRU":
            (xr, xz, xn), (hr, hz, hn) = x.chunk(3, 1), self.hidden(h).chunk(3, 1)
            new = self.tanh(xn + self.sigmoid(xr + hr) * hn)
            wide = new + self.sigmoid(xz + hz) * (h - new)
        else:
            wide = (self.tanh if self.mode == "RNN_TANH" else self.relu)(x + self.hidden(h))
        state = self.snap_hidden(self.projection(wide) if self.projection else wide)
        if live is not None:  # a sequence that has ended keeps its state
            state, cell = state.where(live, h), c if c is None else cell.where(live, c)
        return state, cell, wide

    def run(
        self, gates: Tensor, h: Tensor, c: Tensor | None, live: Tensor | None, reverse: bool
    ) -> list[Tensor]:
        order = slice(None, None, -1 if reverse else 1)
        states, wides = [self.snap_hidden(h)], []
        cells = [c if c is None else self.snap_cell(c)]
        masks = [None] * len(gates) if live is None else live.unbind(0)
        for x, mask in list(zip(gates.unbind(0), masks, strict=True))[order]:
            state, cell, wide = self.step(x, states[-1], cells[-1], mask)
            states.append(state)
            cells.append(cell)
            wides.append(wide)
        wanted = True, c is not None, self.projection is not None
        return [
            torch.stack(part[order]) if needed else gates.new_zeros(0)
            for part, needed in zip((states, cells, wides), wanted, strict=True)
        ]


def recur(
    gates: Tensor,
    h: Tensor,
    c: Tensor | None,
    live: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    projection: Tensor | None,
    mode: str,
    reverse: bool,
    suffix: str,
) -> list[Tensor]:
    """`gates` is (time, batch, gates), and `live` (time, batch, 1). `suffix` names the layer."""
    project = None if projection is None else partial(F.linear, weight=projection)
    cell = Cell(mode, partial(F.linear, weight=weight, bias=bias), project)
    return cell.run(gates, h, c, live, reverse)


# The tracer sees this opaque twin. Captured graphs call `recur` itself, which autograd follows.
traced_recur = torch.library.custom_op(RECUR, recur, mutates_args=())


@traced_recur.register_fake
def _shapes(
    gates: Tensor, h: Tensor, c: Any, live: Any, weight: Any, bias: Any, projection: Any, *_: Any
) -> list[Tensor]:
    time, batch = gates.shape[:2]
    return [
        gates.new_empty(time + 1, batch, h.shape[1]),
        gates.new_empty(0 if c is None else (time + 1, batch, c.shape[1])),
        gates.new_empty(0 if projection is None else (time, batch, c.shape[1])),
    ]
