"""`PackedSequence`, whose shapes depend on values, as padded tensors, whose shapes do not."""

import inspect
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.overrides import TorchFunctionMode

from bittrue import torch_private
from bittrue.capture.structure import rebuild


class Padded(NamedTuple):
    """How a graph, and so an exported file, takes or returns a `PackedSequence`."""

    values: Tensor  # (batch, time, ...)
    lengths: Tensor


def padded(value: Any) -> Any:
    return rebuild(value, PackedSequence, lambda s, _: Padded(*pad_packed_sequence(s, True)))


def packed(value: Any) -> Any:
    def pack(sequence: Padded, _: str) -> PackedSequence:
        return pack_padded_sequence(sequence.values, sequence.lengths.cpu(), True, False)

    return rebuild(value, Padded, pack)


class PaddedPacking(TorchFunctionMode):
    """While tracing, a packed sequence holds its padded data and a (time, batch) mask."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        own: Any = {torch_private.PACK: _pack, torch_private.PAD: _pad}.get(name, func)
        return own(*args, **kwargs or {})


def _masked(x: Tensor, live: Tensor) -> Tensor:
    return x * live.to(x.device).reshape(*live.shape, *[1] * (x.dim() - 2))


def _pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    x = x.transpose(0, 1) if batch_first else x
    torch_private.assume(lengths.shape[0] == x.shape[1])
    live = torch.arange(x.shape[0]).unsqueeze(1) < lengths
    return _masked(x, live), live


def _pad(
    x: Tensor, live: Tensor, batch_first: bool, fill: float, time: Any
) -> tuple[Tensor, Tensor]:
    x, lengths = _masked(x, live), live.sum(0)
    if fill:
        x = torch.where(_masked(torch.ones_like(x), live) > 0, x, fill)
    # The caller passes the mask's length when it was given no total_length, so ask it directly.
    frame = inspect.currentframe()
    while frame and frame.f_code is not pad_packed_sequence.__code__:
        frame = frame.f_back
    if frame and frame.f_locals["total_length"] is None:
        longest: Any = lengths.max().item()
        torch_private.assume(longest >= 2)  # for the tracer only, which treats sizes 0 and 1 apart
        torch_private.assume(longest <= x.shape[0])
        x = x[:longest]
    elif time != x.shape[0]:
        x = F.pad(x, [0, 0] * (x.dim() - 1) + [0, time - x.shape[0]], value=fill)
    return x.transpose(0, 1) if batch_first else x, lengths
