"""Nearest-neighbour, linear and cubic resizing."""

from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from bittrue.backends.onnx.aten.table import translates
from bittrue.backends.onnx.writer import Writer
from bittrue.ir.values import AtenCall

_SMALL_IMAGE = 128  # the result's height plus its width


def _factors(call: AtenCall) -> list[float]:
    return [o / i for i, o in zip(call.first.example[2:], call.example[2:], strict=True)]


def _scales_or_sizes(e: Writer, call: AtenCall) -> list[ir.Value | None]:
    sizes, factors = (*call.sizes, *call.first.sizes), _factors(call)
    if e.standard and call.args.get("output_size") and all(isinstance(n, int) for n in sizes):
        if all(factor.is_integer() for factor in factors):
            return [e.constant([1, 1, *factors], np.float32)]
        return [None, e.ints(call.sizes)]
    if call.args.get("output_size") is not None:
        return [None, e.ints([e.shape_of(call.first, 0, 2), *call.args["output_size"]])]
    if _by_whole_factors(call):
        return [e.constant([1, 1, *call.args["scale_factors"]], np.float32)]
    return [_fractional_scales(e, call)]


def _by_whole_factors(call: AtenCall) -> bool:
    return all(float(factor).is_integer() for factor in call.args.get("scale_factors") or [0.5])


def _is_static(call: AtenCall) -> bool:
    return len(call.inputs) == 1 and all(isinstance(n, int) for n in call.first.sizes[2:])


def _sizes(e: Writer, call: AtenCall) -> tuple[ir.Value, ir.Value]:
    """The input's and the result's sizes as float32 vectors, without batch and channels."""
    given = e.shape_of(call.first, 2, call.rank)
    if call.args.get("output_size") is not None:
        wanted = e.ints(call.args["output_size"])
    else:
        factors = e.constant(call.args["scale_factors"], np.float64)
        wanted = e.op("Floor", e.op("Mul", e.op("Cast", given, to=ir.DataType.DOUBLE), factors))
    return e.op("Cast", given, to=ir.DataType.FLOAT), e.op("Cast", wanted, to=ir.DataType.FLOAT)


def _fractional_scales(e: Writer, call: AtenCall) -> ir.Value:
    """Factors for which Resize, in float32, finds the sizes that PyTorch finds in float64.

    PyTorch's linear modes also copy an axis whose size stays, whatever the factor.
    """
    factors, copies = np.array(call.args["scale_factors"], np.float32), "linear" in call.op
    above, below = np.float32(1 + 2**-22), np.float32(1 - 2**-22)
    if _is_static(call):
        n, m = (np.array(each.example[2:], np.float32) for each in (call.first, call))
        moved = factors.clip(m / n * above, (m + 1) / n * below)
        # The runtime multiplies in float32, and ONNX's shape inference in float64.
        fits = (np.floor(factors * n) == m) & (np.floor(factors * n.astype(float)) == m)
        scales = np.where(fits, factors, moved)
        return e.constant([1, 1, *np.where(copies & (m == n), 1, scales)], np.float32)
    (given, wanted), one = _sizes(e, call), e.constant(1, np.float32)
    least = e.op("Mul", e.op("Div", wanted, given), e.constant(above))
    most = e.op("Mul", e.op("Div", e.op("Add", wanted, one), given), e.constant(below))
    found = e.op("Min", e.op("Max", e.constant(factors), least), most)
    found = e.op("Where", e.op("Equal", given, wanted), one, found) if copies else found
    return e.op("Concat", e.constant([1, 1], np.float32), found, axis=0)


def _picked_at_any_size(e: Writer, call: AtenCall) -> ir.Value:
    """Gather the pixels that PyTorch takes, worked out in float32 as it does."""

    def number(value: Any) -> ir.Value:
        return e.constant(value, np.float32)

    given, wanted = _sizes(e, call)
    scales = ratios = e.op("Div", given, wanted)
    if factors := call.args.get("scale_factors"):
        scales = number([1 / factor for factor in factors])
    if factors and call.op == "upsample_nearest2d":
        # Its kernel for small images disregards the factor where a size stays or doubles.
        small = e.op("LessOrEqual", e.op("ReduceSum", wanted), number(_SMALL_IMAGE))
        plain = e.op("Or", *(e.op("Equal", ratios, number(ratio)) for ratio in (1, 0.5)))
        scales = e.op("Where", e.op("And", small, plain), ratios, scales)
    x = e.read(call.first)
    for axis in reversed(range(call.rank - 2)):
        n, m, scale = (
            e.op("Gather", v, e.constant(axis, np.int64)) for v in (given, wanted, scales)
        )
        places = e.op("Range", number(0.5 * ("exact" in call.op)), m, number(1))
        picks = e.op("Min", e.op("Mul", places, scale), e.op("Sub", n, number(1)))
        x = e.op("Gather", x, e.op("Cast", picks, to=ir.DataType.INT64), axis=2 + axis)
    return x


def _repeated(e: Writer, call: AtenCall, factors: list[Any]) -> ir.Value:
    inputs = e.read(call.first), None, e.constant([1, 1, *factors], np.float32)
    options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return e.op("Resize", *inputs, main=True, **options)


@translates(" ".join(f"upsample_nearest{d}d _upsample_nearest_exact{d}d" for d in (1, 2, 3)))
def _nearest(e: Writer, call: AtenCall) -> ir.Value:
    if not _is_static(call):
        if _by_whole_factors(call):
            return _repeated(e, call, call.args["scale_factors"])
        return _picked_at_any_size(e, call)
    sizes = call.first.example[2:]
    grids = torch.meshgrid(*(torch.arange(float(size)) for size in sizes), indexing="ij")
    taken = call.of(torch.stack(grids)[None])[0].long()
    picks = [taken[a].movedim(a, -1).flatten()[: call.example[2 + a]] for a in range(len(sizes))]
    factors = [len(pick) // size for pick, size in zip(picks, sizes, strict=True)]
    repeats = [torch.arange(n).repeat_interleave(f) for n, f in zip(sizes, factors, strict=True)]
    if all(map(torch.equal, picks, repeats)):
        return _repeated(e, call, factors)
    # Libraries round fractional positions differently, so write PyTorch's choices down.
    x = e.read(call.first)
    for axis, pick in enumerate(picks):
        x = e.op("Gather", x, e.constant(pick), axis=2 + axis)
    return x


@translates("upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d")
def _interpolated(e: Writer, call: AtenCall) -> ir.Value:
    mode = "cubic" if "cubic" in call.op else "linear"
    places = "align_corners" if call.args["align_corners"] else "half_pixel"
    inputs = e.read(call.first), None, *_scales_or_sizes(e, call)
    return e.op("Resize", *inputs, mode=mode, coordinate_transformation_mode=places, main=True)
