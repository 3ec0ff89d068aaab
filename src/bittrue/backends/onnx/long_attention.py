"""Attention over a long sequence as a loop over blocks of queries, with the same numbers.

Its softmax takes several passes over the scores, and a block's fit into the CPU's cache.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from bittrue.backends.onnx.exact_steps import NodeSteps, Traced
from bittrue.backends.onnx.fused import Fused
from bittrue.ir import exact, ops
from bittrue.ir.composites import SOFTMAX
from bittrue.ir.program import Program
from bittrue.ir.values import Value

_FEWEST_SCORES = 2**18  # of one head, below which a loop costs more than it saves
_BLOCK = 400_000  # scores


@dataclass(frozen=True)
class Attention:
    scores: ops.MatMul
    softmax: ops.Exact
    shares: ops.Quantize
    mix: ops.MatMul

    @property
    def inner(self) -> tuple[ops.Op, ...]:
        return self.scores, self.softmax, self.shares


def long_attentions(program: Program) -> Iterator[Attention]:
    """Those with no mask, whose sizes are fixed but for the batch."""
    makers = {op.output: op for op in program}
    readers = Counter([*(x for op in program for x in op.inputs), *program.outputs.values()])
    for mix in (op for op in program if isinstance(op, ops.MatMul) and op.fits_floats):
        chain: list[Any] = [mix]
        while len(chain) < 4 and (maker := makers.get(chain[0].inputs[0])):
            chain.insert(0, maker)
        if list(map(type, chain)) != [ops.MatMul, ops.Exact, ops.Quantize, ops.MatMul]:
            continue
        found, (_, *sizes) = Attention(*chain), chain[0].output.sizes
        if len(sizes) != 3 or not all(isinstance(size, int) for size in sizes):
            continue
        alone = all(readers[op.output] == 1 for op in found.inner)
        if alone and _is_plain(found) and sizes[1] * sizes[2] >= _FEWEST_SCORES:
            yield found


def _is_plain(found: Attention) -> bool:
    call, shares, factors = found.softmax.call, found.shares, found.scores.inputs
    alike = len({x.sizes[:2] for x in (*factors, found.mix.inputs[1])}) == 1
    alike &= found.mix.output.type is None
    narrow = found.scores.output.type is None and all(x.grid.bits <= 8 for x in factors)
    unmasked = call.op == SOFTMAX and list(call.args.values())[1:] in (
        [-1, None, None],
        [3, None, None],
    )
    as_they_are = not shares.factors and (
        shares.output.grid.scale,
        shares.output.grid.zero_point,
    ) == (2.0**-15, 0)
    return alike and narrow and unmasked and as_they_are


class _InUnits(NodeSteps):
    """A share comes out in units of its grid. Scaling by a power of two changes no digit."""

    def quotient(self, a: Any, b: Any) -> Traced:
        return super().quotient(a, b * 2.0**-15)


def written(e: Fused, found: Attention) -> ir.Value:
    """The last product's result."""
    (queries, keys), values = found.scores.inputs, found.mix.inputs[1]
    heads, count, length = (int(size) for size in found.scores.output.sizes[1:])
    rows = max(
        n for n in range(1, count + 1) if not count % n and n * length <= max(_BLOCK, length)
    )
    rows = rows if rows * length >= _BLOCK // 8 else count  # the count may be a prime

    def by_head(x: Value, *sizes: Any) -> Traced:
        return Traced(e, e.stored(x), x.grid.dtype).reshape([-1, *(sizes or x.sizes[2:])])

    blocks, all_keys = by_head(queries, rows, queries.sizes[3]), by_head(keys)
    all_values = by_head(values).float()
    all_values = all_values - zero if (zero := values.grid.stored_zero) else all_values
    total = e.op("Squeeze", e.op("Shape", blocks.value, end=1))
    places = e.op("Range", e.constant(0, np.int64), total, e.constant(1, np.int64))
    head_of_block = e.op("Div", places, e.constant(count // rows, np.int64))
    given = [_typed(e, queries.grid.dtype), _typed(e, np.dtype(np.int64))]
    with e.subgraph(shares=False) as nodes:
        own_keys, own_values = (e.op("Gather", x.value, given[1]) for x in (all_keys, all_values))
        factors = e.dequantize(given[0], queries.grid), e.dequantize(own_keys, keys.grid)
        scores = Traced(e, e.op("MatMul", *factors), np.dtype(np.float32))
        call, source = found.softmax.call, replace(found.scores.output, shape=(rows, length))
        args = dict(zip(call.args, (scores, -1, None, None), strict=True))
        shares = exact.FORMULAS[SOFTMAX](_InUnits(source), call, args, found.softmax.index_bits)
        sums = e.op("MatMul", shares.round().value, own_values, main=True)
    sums.type = ir.TensorType(ir.DataType.FLOAT)
    body = ir.Graph(given, [sums], nodes=nodes, name=e.scope)
    whole = e.op("Scan", blocks.value, head_of_block, body=body, num_scan_inputs=2)
    whole = e.op("Reshape", whole, e.ints([-1, heads, count, values.sizes[3]]))
    return e.op("Mul", whole, e.constant(found.mix.unit, np.float32))


def _typed(e: Fused, dtype: np.dtype) -> ir.Value:
    kind = ir.TensorType(ir.DataType.from_numpy(dtype))
    return ir.Value(name=e.tensor_name(f"{e.scope}/block"), type=kind)
