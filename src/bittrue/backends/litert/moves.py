"""Operators that rearrange values, on codes or on floats."""

import math
from collections.abc import Sequence

import torch

from bittrue.backends.litert.writer import Held, Writer
from bittrue.errors import Unwritable
from bittrue.ir.layout import NHWC
from bittrue.ir.values import AtenCall, map_refs


def sliced(e: Writer, x: Held, kept: dict[int, range]) -> Held:
    parts = [kept.get(axis, range(size)) for axis, size in enumerate(x.shape)]
    if (shape := tuple(map(len, parts))) == x.shape:
        return x
    stored = [(part.start, part[-1] + 1, part.step) for part in x.by_stored_axis(parts)]
    return e.op("STRIDED_SLICE", [x, *map(e.numbers, zip(*stored, strict=True))], shape)


def padded(e: Writer, x: Held, amounts: Sequence[tuple[int, int]], value: float) -> Held:
    """`value` is a real value, or on a grid a code."""
    if not any(map(any, amounts)):
        return x
    shape = [size + sum(pair) for size, pair in zip(x.shape, amounts, strict=True)]
    filler = [e.constant(torch.tensor(float(value)), grid=x.grid)] if value else []
    return e.op(
        "PADV2" if value else "PAD", [x, e.numbers(x.by_stored_axis(amounts)), *filler], shape
    )


def gathered(e: Writer, x: Held, axis: int, indices: Sequence[int]) -> Held:
    step = indices[1] - indices[0] if len(indices) > 1 else 1
    if step > 0 and list(kept := range(indices[0], indices[-1] + 1, step)) == list(indices):
        return sliced(e, x, {axis: kept})
    shape = (*x.shape[:axis], len(indices), *x.shape[axis + 1 :])
    return e.op("GATHER", [x, e.numbers(indices)], shape, axis=x.axis(axis))


def shuffled(e: Writer, x: Held, factor: int, shape: Sequence[int]) -> Held:
    """A pixel shuffle, or its reverse. LiteRT counts the channels of a block in another order."""
    x = e.arranged(x, NHWC)
    if shape[1] < x.shape[1]:
        channels = torch.arange(x.shape[1]).view(-1, factor**2).T.flatten().tolist()
        return e.op("DEPTH_TO_SPACE", [gathered(e, x, 1, channels)], shape, blockSize=factor)
    channels = torch.arange(shape[1]).view(factor**2, -1).T.flatten().tolist()
    return gathered(e, e.op("SPACE_TO_DEPTH", [x], shape, blockSize=factor), 1, channels)


def picked(e: Writer, call: AtenCall) -> Held:
    """Any call that only picks values: it is tried on their positions, to see which it takes."""
    x = e.read(call.first)
    positions = torch.arange(math.prod(x.shape), dtype=torch.float64).view(x.shape)

    def given(value: object) -> object:
        if value != call.first and not value.is_constant:  # type: ignore[attr-defined]
            raise Unwritable(f"a {call.op} whose places depend on the input")
        data = value.data if value != call.first else positions  # type: ignore[attr-defined]
        return data.cpu() if isinstance(data, torch.Tensor) else data

    taken = call.apply(map_refs(call.args, given)).long()
    whole = taken.unsqueeze(call.args["dim"] % len(x.shape)) if call.op == "select" else taken
    if whole.dim() == len(x.shape) > 0:
        places = torch.unravel_index(whole, x.shape)
        lines = [at.movedim(a, 0).reshape(at.shape[a], -1) for a, at in enumerate(places)]
        if all((line == line[:, :1]).all() for line in lines):  # each axis has a list of its own
            for axis, line in enumerate(lines):
                x = gathered(e, x, axis, line[:, 0].tolist())
            return e.reshaped(x, taken.shape)
    flat = gathered(e, e.reshaped(x, (positions.numel(),)), 0, taken.flatten().tolist())
    return e.reshaped(flat, taken.shape)
