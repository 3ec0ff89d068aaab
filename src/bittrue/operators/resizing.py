"""Nearest-neighbour and linear resizing."""

from typing import Any

import numpy as np
import torch

from bittrue.capture.execution import call
from bittrue.capture.graph import Graph, Node
from bittrue.operators.base import Operator, Role
from bittrue.operators.emitter import Emitter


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
    if node.args.get("output_size") is None:
        return [e.constant([1, 1, *node.args["scale_factors"]], np.float32)]
    return ["", e.ints([e.shape_of(node.first, 0, 2), *node.args["output_size"]])]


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

    def emit(self, e: Emitter, node: Node) -> str:
        x, source = e.read(node.first), e.graph[node.first]
        exact = "exact" in node.op
        if len(node.inputs) > 1 or not all(isinstance(size, int) for size in source.sizes[2:]):
            mode = "half_pixel" if exact else "asymmetric"
            rounding = "round_prefer_ceil" if exact else "floor"
            options = {"coordinate_transformation_mode": mode, "nearest_mode": rounding}
            return e.op("Resize", x, "", *_scales_or_sizes(e, node), main=True, **options)
        sizes = source.example[2:]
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
            scales = e.constant([1, 1, *factors], np.float32)
            return e.op(
                "Resize",
                x,
                "",
                scales,
                coordinate_transformation_mode="asymmetric",
                nearest_mode="floor",
                main=True,
            )
        # Libraries round fractional positions differently, so write PyTorch's choices down.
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
        mode = "align_corners" if node.args["align_corners"] else "half_pixel"
        x, extent = e.read(node.first), _scales_or_sizes(e, node)
        return e.op(
            "Resize", x, "", *extent, mode="linear", coordinate_transformation_mode=mode, main=True
        )
