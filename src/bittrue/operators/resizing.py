"""Nearest-neighbour, linear and cubic resizing."""

from typing import Any

import numpy as np
import torch
from onnx import TensorProto

from bittrue.capture.execution import call
from bittrue.capture.graph import Graph, Node
from bittrue.operators.base import Operator, Role
from bittrue.operators.emitter import Emitter

_SMALL_IMAGE = 128  # the result's height plus its width


def _factors(node: Node, graph: Graph) -> list[float]:
    return [o / i for i, o in zip(graph[node.first].example[2:], node.example[2:], strict=True)]


def _facts(node: Node, graph: Graph) -> dict[str, Any]:
    factors, corners = _factors(node, graph), bool(node.args.get("align_corners"))
    return {"factor": factors, "equal_factors": len(set(factors)) == 1, "align_corners": corners}


def _scales_or_sizes(e: Emitter, node: Node) -> list[str]:
    sizes, factors = (*node.sizes, *e.graph[node.first].sizes), _factors(node, e.graph)
    if e.standard and node.args.get("output_size") and all(isinstance(n, int) for n in sizes):
        if all(factor.is_integer() for factor in factors):
            return [e.constant([1, 1, *factors], np.float32)]
        return ["", e.ints(node.sizes)]
    if node.args.get("output_size") is not None:
        return ["", e.ints([e.shape_of(node.first, 0, 2), *node.args["output_size"]])]
    if _by_whole_factors(node):
        return [e.constant([1, 1, *node.args["scale_factors"]], np.float32)]
    return [_fractional_scales(e, node)]


def _by_whole_factors(node: Node) -> bool:
    return all(float(factor).is_integer() for factor in node.args.get("scale_factors") or [0.5])


def _is_static(node: Node, graph: Graph) -> bool:
    return len(node.inputs) == 1 and all(isinstance(n, int) for n in graph[node.first].sizes[2:])


def _sizes(e: Emitter, node: Node) -> tuple[str, str]:
    """The input's and the result's sizes as float32 vectors, without batch and channels."""
    given = e.shape_of(node.first, 2, node.rank)
    if node.args.get("output_size") is not None:
        wanted = e.ints(node.args["output_size"])
    else:
        factors = e.constant(node.args["scale_factors"], np.float64)
        wanted = e.op("Floor", e.op("Mul", e.op("Cast", given, to=TensorProto.DOUBLE), factors))
    return e.op("Cast", given, to=TensorProto.FLOAT), e.op("Cast", wanted, to=TensorProto.FLOAT)


def _fractional_scales(e: Emitter, node: Node) -> str:
    """Factors for which Resize, in float32, finds the sizes that PyTorch finds in float64.

    PyTorch's linear modes also copy an axis whose size stays, whatever the factor.
    """
    factors, copies = np.array(node.args["scale_factors"], np.float32), "linear" in node.op
    above, below = np.float32(1 + 2**-22), np.float32(1 - 2**-22)
    if _is_static(node, e.graph):
        n, m = (np.array(each.example[2:], np.float32) for each in (e.graph[node.first], node))
        moved = factors.clip(m / n * above, (m + 1) / n * below)
        scales = np.where(np.floor(factors * n) == m, factors, moved)
        return e.constant([1, 1, *np.where(copies & (m == n), 1, scales)], np.float32)
    (given, wanted), one = _sizes(e, node), e.constant(1, np.float32)
    least = e.op("Mul", e.op("Div", wanted, given), e.constant(above))
    most = e.op("Mul", e.op("Div", e.op("Add", wanted, one), given), e.constant(below))
    found = e.op("Min", e.op("Max", e.constant(factors), least), most)
    found = e.op("Where", e.op("Equal", given, wanted), one, found) if copies else found
    return e.op("Concat", e.constant([1, 1], np.float32), found, axis=0)


def _picked_at_any_size(e: Emitter, node: Node) -> str:
    """Gather the pixels that PyTorch takes, worked out in float32 as it does."""

    def number(value: Any) -> str:
        return e.constant(value, np.float32)

    given, wanted = _sizes(e, node)
    scales = ratios = e.op("Div", given, wanted)
    if factors := node.args.get("scale_factors"):
        scales = number([1 / factor for factor in factors])
    if factors and node.op == "upsample_nearest2d":
        # Its kernel for small images disregards the factor where a size stays or doubles.
        small = e.op("LessOrEqual", e.op("ReduceSum", wanted), number(_SMALL_IMAGE))
        plain = e.op("Or", *(e.op("Equal", ratios, number(ratio)) for ratio in (1, 0.5)))
        scales = e.op("Where", e.op("And", small, plain), ratios, scales)
    x = e.read(node.first)
    for axis in reversed(range(node.rank - 2)):
        n, m, scale = (
            e.op("Gather", v, e.constant(axis, np.int64)) for v in (given, wanted, scales)
        )
        places = e.op("Range", number(0.5 * ("exact" in node.op)), m, number(1))
        picks = e.op("Min", e.op("Mul", places, scale), e.op("Sub", n, number(1)))
        x = e.op("Gather", x, e.op("Cast", picks, to=TensorProto.INT64), axis=2 + axis)
    return x


def _repeated(e: Emitter, node: Node, factors: list[Any]) -> str:
    inputs = e.read(node.first), "", e.constant([1, 1, *factors], np.float32)
    options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return e.op("Resize", *inputs, main=True, **options)


class Nearest(Operator):
    names = tuple(
        f"{kind}{d}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for d in (1, 2, 3)
    )
    role = Role.MOVE

    def family(self, node: Node, graph: Graph) -> str:
        return "nearest"

    def facts(self, node: Node, graph: Graph, lanes: int) -> dict[str, Any]:
        return _facts(node, graph)

    def keeps_channels(self, node: Node, graph: Graph) -> bool:
        return True

    def depends_on_layout(self, node: Node) -> bool:
        return bool(node.args.get("scale_factors")) and not _by_whole_factors(node)

    def emit(self, e: Emitter, node: Node) -> str:
        if not _is_static(node, e.graph):
            if _by_whole_factors(node):
                return _repeated(e, node, node.args["scale_factors"])
            return _picked_at_any_size(e, node)
        sizes = e.graph[node.first].example[2:]
        grids = torch.meshgrid(*(torch.arange(float(size)) for size in sizes), indexing="ij")
        taken = call(node, node.args | {next(iter(node.args)): torch.stack(grids)[None]})[0].long()
        picks = [
            taken[a].movedim(a, -1).flatten()[: node.example[2 + a]] for a in range(len(sizes))
        ]
        factors = [len(pick) // size for pick, size in zip(picks, sizes, strict=True)]
        repeats = [
            torch.arange(n).repeat_interleave(f) for n, f in zip(sizes, factors, strict=True)
        ]
        if all(map(torch.equal, picks, repeats)):
            return _repeated(e, node, factors)
        # Libraries round fractional positions differently, so write PyTorch's choices down.
        x = e.read(node.first)
        for axis, pick in enumerate(picks):
            x = e.op("Gather", x, e.constant(pick), axis=2 + axis)
        return x


class Interpolate(Operator):
    names = ("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d")
    role = Role.ARITHMETIC
    kernel = "resize"
    rounds_once = True

    def facts(self, node: Node, graph: Graph, lanes: int) -> dict[str, Any]:
        return _facts(node, graph)

    def emit(self, e: Emitter, node: Node) -> str:
        return _interpolated(e, node, "linear")


class Bicubic(Operator):
    names = ("upsample_bicubic2d",)

    def emit(self, e: Emitter, node: Node) -> str:
        return _interpolated(e, node, "cubic")


def _interpolated(e: Emitter, node: Node, mode: str) -> str:
    places = "align_corners" if node.args["align_corners"] else "half_pixel"
    inputs = e.read(node.first), "", *_scales_or_sizes(e, node)
    return e.op("Resize", *inputs, mode=mode, coordinate_transformation_mode=places, main=True)
