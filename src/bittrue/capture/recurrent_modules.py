"""Stand-ins for PyTorch's recurrent modules, which only the scratch copy of a trace ever uses."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from bittrue import torch_private
from bittrue.capture.packing import PaddedPacking
from bittrue.capture.unrolling import unrolled
from bittrue.ir.recurrence import traced_recur

UNROLLED = "_bittrue_unrolled"  # set on the modules that are to be captured step by step


def _direction(
    module: Any, mode: str, suffix: str, x: Tensor, start: list[Tensor], live: Tensor | None
) -> tuple[Tensor, list[Tensor]]:
    """The outputs (time, batch, hidden), and the last states with a leading axis of one."""
    w_ih, b_ih, *inner = (
        getattr(module, name + suffix, None)
        for name in ("weight_ih", "bias_ih", "weight_hh", "bias_hh", "weight_hr")
    )
    assert w_ih is not None
    reverse = suffix.endswith("reverse")
    if vars(module).get(UNROLLED) and live is None:
        return unrolled(mode, F.linear(x, w_ih, b_ih), start, *inner, reverse=reverse)
    h, c = (*(start or _zeros(module, mode, x)), None)[:2]
    states = traced_recur(F.linear(x, w_ih, b_ih), h, c, live, *inner, mode, reverse, suffix)
    last = [s[:1] if reverse else s[-1:] for s in states[: 1 + (c is not None)]]
    return states[0][:-1] if reverse else states[0][1:], last


def _zeros(module: Any, mode: str, x: Tensor) -> list[Tensor]:
    widths = getattr(module, "proj_size", 0) or module.hidden_size, module.hidden_size
    return [
        torch.zeros(x.shape[1], width, dtype=x.dtype, device=x.device)
        for width in widths[: 1 + (mode == "LSTM")]
    ]


def _listed(hx: Any) -> list[Tensor]:
    return [] if hx is None else [hx] if isinstance(hx, Tensor) else list(hx)


def _layers(self: Any, input: Any, hx: Any = None) -> Any:
    packed, given, live = isinstance(input, PackedSequence), _listed(hx), None
    if packed:
        x, live = input.data, input.batch_sizes.unsqueeze(2).to(input.data.device)
        if input.sorted_indices is not None:
            given = [state.index_select(1, input.sorted_indices) for state in given]
    elif input.dim() == 2:
        x, given = input.unsqueeze(1), [state.unsqueeze(1) for state in given]
    else:
        x = input.transpose(0, 1) if self.batch_first else input
    for state in given:
        torch_private.assume(state.shape[1] == x.shape[1])
    finals: list[list[Tensor]] = []
    for layer in range(self.num_layers):
        x, outputs = F.dropout(x, self.dropout, self.training) if layer else x, []
        for suffix in (f"_l{layer}", f"_l{layer}_reverse")[: 1 + self.bidirectional]:
            start = [state[len(finals)] for state in given]
            y, last = _direction(self, self.mode, suffix, x, start, live)
            outputs.append(y)
            finals.append(last)
        x = torch.cat(outputs, 2)
    states = [torch.cat(column) for column in zip(*finals, strict=True)]
    if packed:
        x = PackedSequence(x, *input[1:])
        if input.unsorted_indices is not None:
            states = [state.index_select(1, input.unsorted_indices) for state in states]
    elif input.dim() == 2:
        x, states = x.squeeze(1), [state.squeeze(1) for state in states]
    elif self.batch_first:
        x = x.transpose(0, 1)
    return x, tuple(states) if self.mode == "LSTM" else states[0]


def _cell(self: Any, input: Tensor, hx: Any = None) -> Any:
    mode = "LSTM" if isinstance(self, nn.LSTMCell) else "GRU"
    mode = f"RNN_{self.nonlinearity.upper()}" if isinstance(self, nn.RNNCell) else mode
    x, *given = (t.unsqueeze(0) if input.dim() == 1 else t for t in (input, *_listed(hx)))
    for state in given:
        torch_private.assume(state.shape[0] == x.shape[0])
    x = x.unsqueeze(0)
    last = _direction(self, mode, "", x, given, None)[1]
    states = [state[0, 0] if input.dim() == 1 else state[0] for state in last]
    return tuple(states) if mode == "LSTM" else states[0]


_STAND_INS = dict.fromkeys((nn.RNN, nn.LSTM, nn.GRU), _layers) | dict.fromkeys(
    (nn.RNNCell, nn.LSTMCell, nn.GRUCell), _cell
)


def is_recurrent(model: nn.Module) -> bool:
    return any(isinstance(module, tuple(_STAND_INS)) for module in model.modules())


def set_unrolling(model: nn.Module, unrolls: bool) -> None:
    for module in model.modules():
        vars(module).pop(UNROLLED, None)
        if unrolls and isinstance(module, tuple(_STAND_INS)):
            vars(module)[UNROLLED] = True


@contextmanager
def recurrences_as_nodes(model: nn.Module) -> Iterator[None]:
    """PyTorch's own classes lend their `forward`, so that a subclass's `super()` gets here too."""
    traced = set(model.modules())

    def forward(own: Any, stand_in: Any) -> Any:
        return lambda self, *a, **k: (stand_in if self in traced else own)(self, *a, **k)

    with ExitStack() as stack:
        if is_recurrent(model):
            for kind, stand_in in _STAND_INS.items():
                lent = forward(vars(kind)["forward"], stand_in)
                stack.enter_context(mock.patch.object(kind, "forward", lent))
            stack.enter_context(PaddedPacking())
        yield
