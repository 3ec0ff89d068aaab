"""What each operation computes. The device's arithmetic does all the rounding."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial, singledispatch
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bittrue.errors import QuantizationError
from bittrue.execution import products, scans
from bittrue.execution.exact_steps import TensorSteps
from bittrue.execution.token_steps import TokenSteps
from bittrue.execution.values import Kernel, Values
from bittrue.ir import ops, per_token
from bittrue.ir.exact import FORMULAS
from bittrue.ir.geometry import Window, padded
from bittrue.ir.types import Grid
from bittrue.ir.values import Value, map_refs
from bittrue.numerics import hadamard_rotation
from bittrue.targets.arithmetic import Arithmetic, integer
from bittrue.targets.arithmetic.base import Pooling


def kernel_for(op: ops.Op, arithmetic: Arithmetic) -> Kernel:
    """Tables and split weights are made here, once."""
    if op.in_float or op.activation:
        return _rounded(op, _real(op, arithmetic), arithmetic)
    return _kernel(op, arithmetic)


def _called(op: ops.Op, values: Values, read: Callable[[Value], Any]) -> Any:
    args = map_refs(op.call.args, read)
    if op.contiguous:
        args[next(iter(args))] = next(iter(args.values())).contiguous()
    return op.call.apply(args, values.device)


def _real(op: ops.Op, arithmetic: Arithmetic) -> Kernel:
    if not isinstance(op, ops.Weighted):
        return lambda values: _called(op, values, values.real)
    if op.in_float:
        return lambda values: products.in_float(op, values.real(op.inputs[0]))
    sums = products.layer(replace(op, output=replace(op.output, type=None)), arithmetic)
    return lambda values: sums(values[op.inputs[0]])


def _rounded(op: ops.Op, real: Kernel, arithmetic: Arithmetic) -> Kernel:
    def run(values: Values) -> Any:
        x, then = real(values), op.activation
        if then and then.approximation and then.approximation.function:
            x = then.approximation.function(x)
        elif then:
            x = _called(then, values, lambda v, x=x: v.data.to(x.dtype) if v.is_constant else x)  # type: ignore[misc]
        return arithmetic.tabulate(x, op.output.type) if op.output.type else x

    return run


def _of_inputs(op: ops.Op, function: Callable[..., Any]) -> Kernel:
    return lambda values: function(*(values[x] for x in op.inputs))


def _table(source: Value, exact: Callable[[Tensor], Tensor], out: Grid, by: Arithmetic) -> Kernel:
    """`exact` gives the float64 values for codes."""
    table = by.tabulate(exact(integer.all_codes(source.grid)), out)
    return lambda values: integer.look_up(table, [values[source]], [source.grid])


def _exact(op: ops.Op, values: Values) -> Tensor:
    return _called(op, values, lambda v: values[v].double() * v.grid.scale if v.type else values[v])


@singledispatch
def _kernel(op: ops.Op, arithmetic: Arithmetic) -> Kernel:
    """By default, the true result of its call, rounded once."""
    return _rounded(op, partial(_exact, op), arithmetic)


@_kernel.register
def _(op: ops.FloatOp, arithmetic: Arithmetic) -> Kernel:
    return _rounded(op, lambda values: _called(op, values, values.__getitem__), arithmetic)


@_kernel.register
def _(op: ops.Exact, arithmetic: Arithmetic) -> Kernel:
    formula = partial(FORMULAS[op.call.op], TensorSteps(), op.call)
    return lambda values: formula(map_refs(op.call.args, values.__getitem__), op.index_bits)


@_kernel.register
def _(op: ops.Move, arithmetic: Arithmetic) -> Kernel:
    return lambda values: _called(op, values, values.__getitem__).float()


@_kernel.register
def _(op: ops.Byte, arithmetic: Arithmetic) -> Kernel:
    def run(k: Tensor) -> Tensor:
        stored = k + op.inputs[0].grid.zero_point
        high = (stored / 256).floor_()
        return (high if op.high else stored - 256 * high) - op.output.grid.zero_point

    return _of_inputs(op, run)


@_kernel.register
def _(op: ops.Quantize, arithmetic: Arithmetic) -> Kernel:
    def run(x: Tensor) -> Tensor:
        x = (x - op.factors[1]) * op.factors[0] if op.factors else x
        codes = arithmetic.quantize(x, op.output.grid)
        if codes.sum().isnan():
            raise QuantizationError(
                f"{op.inputs[0].name!r} holds NaN, which no integer can stand for. Check the input."
            )
        return codes

    return _of_inputs(op, run)


@_kernel.register
def _(op: ops.Bytes, arithmetic: Arithmetic) -> Kernel:
    return _of_inputs(op, lambda x: arithmetic.quantize(x.float(), op.output.grid))


@_kernel.register
def _(op: ops.Dequantize, arithmetic: Arithmetic) -> Kernel:
    return _of_inputs(op, op.inputs[0].grid.dequantize)


@_kernel.register
def _(op: ops.Convert, arithmetic: Arithmetic) -> Kernel:
    return _of_inputs(op, lambda k: arithmetic.convert(k, op.inputs[0].grid, op.output.grid))


@_kernel.register
def _(op: ops.Rescale, arithmetic: Arithmetic) -> Kernel:
    return _of_inputs(op, lambda k: arithmetic.rescale(k, op.inputs[0].grid, op.output.grid))


@_kernel.register
def _(op: ops.Clamp | ops.Fence, arithmetic: Arithmetic) -> Kernel:
    return _of_inputs(op, lambda k: k.clamp(op.output.grid.low, op.output.grid.high))


@_kernel.register
def _(op: ops.Weighted, arithmetic: Arithmetic) -> Kernel:
    layer = products.layer(op, arithmetic)
    return _of_inputs(op, lambda k: layer(k).float())


@_kernel.register
def _(op: ops.MatMul, arithmetic: Arithmetic) -> Kernel:
    return _of_inputs(op, partial(products.of_activations, op, arithmetic))


@_kernel.register
def _(op: ops.Lookup, arithmetic: Arithmetic) -> Kernel:
    codes, scale = op.weight.codes, op.weight.scale.expand(len(op.weight.codes))[:, None]

    def real(values: Values) -> Tensor:
        rows = values[op.call.args["indices"]]
        y = F.embedding(rows, codes)
        y = (hadamard_rotation.summed(y.float(), op.rotation) if op.rotation else y) * F.embedding(
            rows, scale
        )
        return y if gain is None else y * gain

    gain = op.gain
    return _rounded(op, real, arithmetic)


@_kernel.register
def _(op: ops.TokenLinear, arithmetic: Arithmetic) -> Kernel:
    return lambda values: per_token.linear(TokenSteps(), op, values[op.call.first])


@_kernel.register
def _(op: ops.TokenProduct, arithmetic: Arithmetic) -> Kernel:
    return _of_inputs(op, partial(per_token.product, TokenSteps(), op))


@_kernel.register
def _(op: ops.Append, arithmetic: Arithmetic) -> Kernel:
    zero = op.output.grid.stored_zero
    return _of_inputs(op, lambda past, new: torch.cat([past.float() - zero, new], -2))


@_kernel.register
def _(op: ops.Load, arithmetic: Arithmetic) -> Kernel:
    return _of_inputs(op, lambda stored: stored.float() - op.output.grid.stored_zero)


@_kernel.register
def _(op: ops.Store, arithmetic: Arithmetic) -> Kernel:
    return _of_inputs(op, lambda k: (k + op.inputs[0].grid.stored_zero).to(op.output.dtype))


@_kernel.register
def _(op: ops.Scan, arithmetic: Arithmetic) -> Kernel:
    cell, args = scans.cell(op, arithmetic), op.call.args
    given = [args[key] for key in ("gates", "h", "c", "live")]
    return lambda values: cell.run(*map_refs([*given, args["reverse"]], values.real))


@_kernel.register
def _(op: ops.Table, arithmetic: Arithmetic) -> Kernel:
    grids = [op.inputs[0].grid]
    table = arithmetic.table(op, integer.all_codes(grids[0]))
    return _of_inputs(op, lambda k: integer.look_up(table, [k], grids))


@_kernel.register
def _(op: ops.PRelu, arithmetic: Arithmetic) -> Kernel:
    source, out = op.inputs[0].grid, op.output.grid
    return _of_inputs(op, lambda k: arithmetic.prelu(k, op.slopes, source, out))


@_kernel.register
def _(op: ops.Resize, arithmetic: Arithmetic) -> Kernel:
    return lambda values: arithmetic.interpolated(op, values[op.inputs[0]], _exact(op, values))


@_kernel.register
def _(op: ops.Softmax, arithmetic: Arithmetic) -> Kernel:
    def run(values: Values) -> Tensor:
        k = values[op.inputs[0]]
        if op.keep is None:
            return arithmetic.softmax(op, k)
        lowest, keep = op.inputs[0].grid.storage_range[0], values[op.keep]
        return arithmetic.softmax(op, torch.where(keep, k, lowest)) * keep

    return run


@_kernel.register
def _(op: ops.Norm, arithmetic: Arithmetic) -> Kernel:
    return _of_inputs(op, partial(arithmetic.norm, op))


@_kernel.register
def _(op: ops.Binary, arithmetic: Arithmetic) -> Kernel:
    grids, out = [x.grid for x in op.inputs], op.output.grid
    if isinstance(op, ops.Mul) and op.silu_of is not None and arithmetic.fuses_silu:
        x = op.inputs[op.silu_of]
        return _table(x, lambda k: F.silu(k.double() * x.grid.scale), out, arithmetic)
    combine = arithmetic.add if isinstance(op, ops.Add) else arithmetic.multiply
    first = integer.all_codes(grids[0])
    if op.scalar is not None:
        only = ops.scalar_grid(op.scalar)
        table = combine(first, torch.tensor(float(only.low)), grids[0], only, out)
    elif max(grid.storage_bits for grid in grids) > 8:
        return _of_inputs(op, lambda a, b: combine(a, b, grids[0], grids[1], out))
    else:
        table = combine(first[:, None], integer.all_codes(grids[1]), grids[0], grids[1], out)
    return _of_inputs(op, lambda *codes: integer.look_up(table, list(codes), grids))


@_kernel.register
def _(op: ops.Concat, arithmetic: Arithmetic) -> Kernel:
    def part(values: Values, x: Value) -> Tensor:
        if (out := op.output.type) is None:
            return values.real(x)
        if (x.grid.scale, x.grid.zero_point) == (out.scale, out.zero_point):
            return values[x].clamp(out.low, out.high)
        return arithmetic.rescale(values[x], x.grid, out)

    return lambda values: torch.cat([part(values, x) for x in op.inputs], op.call.args["dim"])


def _mean(op: ops.Op, k: Tensor, axes: list[int], keep: bool, arithmetic: Arithmetic) -> Tensor:
    kernel, total = [int(k.shape[axis]) for axis in axes], k.int().sum(axes, keepdim=keep)
    return arithmetic.global_average(total, kernel, op.inputs[0].grid, op.output.grid)


@_kernel.register
def _(op: ops.Mean, arithmetic: Arithmetic) -> Kernel:
    return lambda values: _mean(op, values[op.inputs[0]], op.axes, op.keep, arithmetic)


@_kernel.register
def _(op: ops.AveragePool, arithmetic: Arithmetic) -> Kernel:
    window, dims = op.window, len(op.window.kernel)

    def run(k: Tensor) -> Tensor:
        k = padded(k, window.outer[:dims], window.outer[dims:]) if window.outer else k
        if list(k.shape[2:]) == window.kernel and not window.has_padding:
            return _mean(op, k, list(range(2, dims + 2)), True, arithmetic)
        count = _window_sum(torch.ones_like(k[:1, :1]), window, float(window.counts_padding))
        add_up = partial(_window_sum, window=window, padding=0.0)
        pooling = Pooling(window.kernel, window.strides, window.has_padding, add_up, count)
        return arithmetic.window_average(k, pooling, op.inputs[0].grid, op.output.grid)

    return _of_inputs(op, run)


def _window_sum(x: Tensor, window: Window, padding: float) -> Tensor:
    """The runtime adds floats here, so the order of the additions is part of the result."""
    x = padded(x, window.before, window.after, padding)
    for axis, (size, stride) in enumerate(zip(window.kernel, window.strides, strict=True)):
        x = x.unfold(2 + axis, size, stride)
    taps = (
        x[(slice(None),) * (x.dim() - len(tap)) + tap]
        for tap in itertools.product(*map(range, window.kernel))
    )
    total = next(taps).clone()
    for tap in taps:
        total += tap
    return total
