"""LSTM, GRU and RNN nodes as PyTorch's own modules, which are quantized whole."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from bittrue.importers.onnx_model.nodes import as_tensor
from bittrue.importers.onnx_model.operators.table import Place, Unsupported

# For each of PyTorch's gates, its place among ONNX's; and the activations that PyTorch has.
_ORDERS = {"LSTM": (0, 2, 3, 1), "GRU": (1, 0, 2), "RNN": (0,)}
_ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
WEIGHTS = 1, 2, 3  # their positions among the node's inputs


class _Recurrent(nn.RNNBase):
    backwards = sample_major = False

    def forward(self, *given: Any, place: Place) -> list[Tensor]:
        inputs: list[Any] = [*(as_tensor(t, place) for t in given), None, None, None]
        x, lengths, *states = inputs[:4]
        states = states[: 2 if self.mode == "LSTM" else 1]
        if self.sample_major:
            x, *states = (t if t is None else t.transpose(0, 1) for t in (x, *states))
        zeros = (1 + self.bidirectional, x.shape[1], self.hidden_size)
        hx: Any = None
        if any(state is not None for state in states):
            hx = tuple(x.new_zeros(zeros) if s is None else s.expand(zeros) for s in states)
            hx = hx if self.mode == "LSTM" else hx[0]
        x, steps = x.flip(0) if self.backwards else x, x.shape[0]
        if lengths is not None:
            x = pack_padded_sequence(x, lengths.long().cpu(), enforce_sorted=False)
        y, last = super().forward(x, hx)
        y = y if lengths is None else pad_packed_sequence(y, total_length=steps)[0]
        y = (y.flip(0) if self.backwards else y).unflatten(2, (-1, self.hidden_size))
        last = list(last) if self.mode == "LSTM" else [last]
        if self.sample_major:
            return [t.transpose(0, 1) for t in (y, *last)]
        return [y.transpose(1, 2), *last]


class LSTM(_Recurrent, nn.LSTM): ...  # type: ignore[misc]


class GRU(_Recurrent, nn.GRU): ...  # type: ignore[misc]


class RNN(_Recurrent, nn.RNN): ...  # type: ignore[misc]


class _ResetFirst(nn.GRU):
    """ONNX's default resets the state before its product. PyTorch has no kernel for that."""

    def forward(self, x: Any, hx: Any = None) -> Any:
        hx = x.new_zeros(1 + self.bidirectional, x.shape[1], self.hidden_size) if hx is None else hx
        suffixes = ("_l0", "_l0_reverse")[: 1 + self.bidirectional]
        runs = [self._steps(x, hx[index], suffix) for index, suffix in enumerate(suffixes)]
        return torch.cat([y for y, _ in runs], 2), torch.stack([h for _, h in runs])

    def _steps(self, x: Tensor, h: Tensor, suffix: str) -> tuple[Tensor, Tensor]:
        def product(y: Tensor, name: str, rows: slice) -> Tensor:
            weight, bias = (getattr(self, f"{k}_{name}{suffix}", None) for k in ("weight", "bias"))
            assert weight is not None
            return F.linear(y, weight[rows], None if bias is None else bias[rows])

        gates, new = slice(2 * self.hidden_size), slice(2 * self.hidden_size, None)
        given, states = product(x, "ih", slice(None)).unbind(), []
        order = -1 if suffix.endswith("reverse") else 1
        for step in given[::order]:
            reset, update = (step[:, gates] + product(h, "hh", gates)).sigmoid().chunk(2, 1)
            fresh = (step[:, new] + product(reset * h, "hh", new)).tanh()
            states.append(h := fresh + update * (h - fresh))
        return torch.stack(states[::order]), h


class ResetFirstGRU(_Recurrent, _ResetFirst): ...  # type: ignore[misc]


KINDS: dict[str, Any] = {"LSTM": LSTM, "GRU": GRU, "RNN": RNN}


def recurrent(
    kind: str, attributes: dict[str, Any], present: list[bool], weights: list[Tensor | None]
) -> nn.Module:
    """`present` tells which inputs the node has, and `weights` has W, R and B, if constant."""
    options, (w, r, b) = dict(attributes), weights
    direction, layout = options.pop("direction", "forward"), options.pop("layout", 0)
    both = direction == "bidirectional"
    activations = options.pop("activations", None) or _ACTIVATIONS[kind] * (1 + both)
    relu = kind == "RNN" and set(activations) == {"Relu"}
    if not relu and activations != _ACTIVATIONS[kind] * (1 + both):
        raise Unsupported(f"the activations {activations}")
    resets_first = kind == "GRU" and not options.pop("linear_before_reset", 0)
    if others := [
        f"{key}={value}" for key, value in options.items() if value and key != "hidden_size"
    ]:
        raise Unsupported(others[0])
    present = [*present, *[False] * 8]
    if w is None or r is None or (b is None and present[3]):
        raise Unsupported("weights that are not constants")
    if present[7] or (present[4] and direction == "reverse"):
        raise Unsupported("peepholes" if present[7] else "lengths in the direction 'reverse'")
    if resets_first and present[4]:
        raise Unsupported("lengths with linear_before_reset=0")
    extra = {"nonlinearity": "relu"} if relu else {}
    module = (ResetFirstGRU if resets_first else KINDS[kind])(
        w.shape[2], r.shape[2], bias=b is not None, bidirectional=both, device="meta", **extra
    )
    module.backwards, module.sample_major = direction == "reverse", bool(layout)
    found = {"weight_ih": w, "weight_hh": r}
    found |= {} if b is None else dict(zip(("bias_ih", "bias_hh"), b.chunk(2, 1), strict=True))
    state = {}
    for name, tensor in found.items():
        for suffix, part in zip(("_l0", "_l0_reverse"), tensor, strict=False):
            gates = part.chunk(len(_ORDERS[kind]))
            state[name + suffix] = torch.cat([gates[index] for index in _ORDERS[kind]])
    module.load_state_dict(state, assign=True)
    return module
