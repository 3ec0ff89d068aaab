"""The products of `ir.per_token`, and a cache of codes, as ONNX nodes."""

from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from bittrue.backends.onnx.aten.table import translates
from bittrue.backends.onnx.exact_steps import NodeSteps, Traced, turned
from bittrue.backends.onnx.fused import Fused, form_of
from bittrue.backends.onnx.writer import Writer
from bittrue.ir import ops, per_token
from bittrue.ir.composites import MIX, SCORES
from bittrue.ir.types import Grid, Weight
from bittrue.ir.values import AtenCall, Value


class _TokenSteps(NodeSteps):
    def __init__(self, op: ops.Op, e: Fused) -> None:
        super().__init__(op.call.first)
        self._e = e

    def turned(self, x: Traced, size: int) -> Traced:
        return turned(x, self._source, size)

    def by_weight(self, x: Traced, grid: Grid, weight: Weight, unit: Tensor) -> Traced:
        e = self._e
        sums = e.sums("MatMulInteger", x.quantized(grid).value, grid.zero_point, weight)
        # The runtime makes these nodes one, if it finds two scales that it cannot fold together.
        scale = e.op(
            "Mul", e.once("unfolded one", self._one), e.constant(unit, name=f"{e.scope}/scale")
        )
        return Traced(e, e.op("Mul", e.cast(sums, torch.float32), scale), x.dtype)

    def _one(self) -> ir.Value:
        e = self._e
        size, one = e.op("Size", e.stored(self._source)), e.constant(1, np.int64)
        return e.cast(e.op("Clip", size, one, one), torch.float32)

    def regrouped(self, x: Traced, heads: int) -> Traced:
        return x.reshape([0, heads, -1, 0])

    def columns(self, x: Traced) -> Traced:
        rank = self._source.rank
        return x.node("Transpose", x, perm=(*range(rank - 2), rank - 1, rank - 2))

    def apart(self, x: Traced) -> Traced:
        return Traced(x.e, x.e.barrier(x.value), x.dtype)


def _real(e: Fused, x: Value) -> Traced:
    e.shielded = True
    return Traced(e, e.read(x), np.dtype(np.float32))


@form_of.register
def _(op: ops.TokenLinear, e: Fused) -> ir.Value:
    return per_token.linear(_TokenSteps(op, e), op, _real(e, op.call.first)).value


@form_of.register
def _(op: ops.TokenProduct, e: Fused) -> ir.Value:
    x, kept = op.inputs
    codes = Traced(e, e.stored(kept), kept.grid.dtype).float()
    codes = codes - zero if (zero := kept.grid.stored_zero) else codes
    return per_token.product(_TokenSteps(op, e), op, _real(e, x), codes).value


@form_of.register
def _(op: ops.Append, e: Fused) -> ir.Value:
    return e.op("Concat", *map(e.stored, op.inputs), axis=-2)


@form_of.register
def _(op: ops.Store, e: Fused) -> ir.Value:
    return e.stored(op.inputs[0])


@translates(f"{SCORES} {MIX}")
def _in_float(e: Writer, call: AtenCall) -> Any:
    first, second = call.args.values()
    x, other = e.read(first), e.read(second)
    if call.op == SCORES:
        other = e.op("Transpose", other, perm=[*range(call.rank - 2), call.rank - 1, call.rank - 2])
    if call.rank != 4 or first.sizes[1] == second.sizes[1]:
        return e.op("MatMul", x, other, main=True)
    y = e.op("MatMul", e.op("Reshape", x, e.ints([0, second.sizes[1], -1, 0])), other, main=True)
    return e.op("Reshape", y, e.ints([0, first.sizes[1], -1, 0]))
