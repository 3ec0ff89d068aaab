"""Operations that only rearrange values, and so work on codes as they do on floats."""

from typing import Any, ClassVar

import numpy as np
import torch

from bittrue.capture.execution import call
from bittrue.capture.graph import Graph, Node, Ref
from bittrue.capture.rewrites import END
from bittrue.operators.base import Operator, Role
from bittrue.operators.emitter import Emitter


class Move(Operator):
    names: ClassVar[tuple[str, ...]] = (
        "flip", "repeat", "tile", "index", "index_select", "gather", "pixel_unshuffle",
        "repeat_interleave", "narrow", "unfold",
    )  # fmt: skip
    role = Role.MOVE
    move: ClassVar[str] = "gather"  # the entry of `Target.moves` that it needs

    def family(self, node: Node, graph: Graph) -> str:
        return self.move


class Reshape(Move):
    names = ("reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
    move = "reshape"

    def keeps_channels(self, node: Node, graph: Graph) -> bool:
        return node.sizes[:2] == graph[node.first].sizes[:2]

    def emit(self, e: Emitter, node: Node) -> str | None:
        x, dynamic = e.read(node.first), sum(isinstance(size, str) for size in node.sizes)
        if node.op == "unsqueeze" and (dynamic or not e.standard):
            return e.op("Unsqueeze", x, e.ints([node.args["dim"]]), main=True)
        if dynamic > 1 and node.op == "reshape":
            return e.op("Reshape", x, e.ints(node.args["shape"]), main=True)
        return None if dynamic > 1 and node.op == "unflatten" else e.reshape_like(x, node)


class Transpose(Move):
    names = (
        "permute",
        "transpose",
        "t",
        "movedim",
        "moveaxis",
        "swapaxes",
        "swapdims",
        "numpy_T",
        "mT",
    )
    move = "transpose"

    def emit(self, e: Emitter, node: Node) -> str:
        probe = torch.empty(tuple(range(2, node.rank + 2)), device="meta")
        order = [size - 2 for size in call(node, node.args | {"self": probe}).shape]
        return e.op("Transpose", e.read(node.first), perm=order or None, main=True)


class Slice(Move):
    names = ("slice",)
    move = "slice"

    def facts(self, node: Node, graph: Graph, lanes: int) -> dict[str, Any]:
        return {"axis": node.args["dim"] % node.rank - node.rank, "step": node.args["step"]}

    def emit(self, e: Emitter, node: Node) -> str:
        x, dim, start, end, step = node.args.values()
        limits = start or 0, END if end is None else end, dim, step
        return e.op("Slice", e.read(x), *(e.ints([value]) for value in limits), main=True)


class Select(Move):
    names = ("select",)

    def emit(self, e: Emitter, node: Node) -> str:
        x, dim, index = node.args.values()
        return e.op("Gather", e.read(x), e.read(index, torch.int64), axis=dim, main=True)


class Expand(Move):
    names = ("expand", "broadcast_to")

    def emit(self, e: Emitter, node: Node) -> str:
        sizes = [1 if size == -1 else size for size in node.args["size"]]
        return e.op("Expand", e.read(node.first), e.ints(sizes), main=True)


class Roll(Move):
    names = ("roll",)

    def emit(self, e: Emitter, node: Node) -> str | None:
        dims, shifts = node.args["dims"], node.args["shifts"]
        if not dims or len(node.inputs) > 1 or any(isinstance(node.sizes[d], str) for d in dims):
            return None
        x = e.read(node.first)
        for dim, shift in zip(dims, shifts, strict=True):
            order = np.roll(np.arange(node.example[dim]), shift)
            x = e.op("Gather", x, e.constant(order, np.int64), axis=dim)
        return x


class SliceWrite(Operator):
    """What `y[a:b] = v` becomes. The two parts may differ widely in range, so it stays float."""

    names = ("slice_scatter", "select_scatter")
    elementwise = True

    def emit(self, e: Emitter, node: Node) -> str | None:
        args, dim = node.args, node.args["dim"] % node.rank
        if len(node.inputs) > 2 or isinstance(node.sizes[dim], str):
            return None
        order, new = np.arange(node.example[dim]), e.read(args["src"], node.dtype)
        if node.op == "select_scatter":
            order[args["index"]] = len(order)
            new = e.op("Unsqueeze", new, e.ints([dim]))
        else:
            written = order[args["start"] : args["end"] : args["step"]]
            written[:] = len(order) + np.arange(len(written))
        both = e.op("Concat", e.read(node.first), new, axis=dim)
        return e.op("Gather", both, e.constant(order, np.int64), axis=dim, main=True)


class PixelShuffle(Move):
    names = ("pixel_shuffle",)
    move = "pixel_shuffle"

    def emit(self, e: Emitter, node: Node) -> str | None:
        if node.rank != 4:
            return None
        factor = node.args["upscale_factor"]
        return e.op("DepthToSpace", e.read(node.first), blocksize=factor, mode="CRD", main=True)


class ChannelShuffle(Move):
    names = ("channel_shuffle",)

    def emit(self, e: Emitter, node: Node) -> str:
        order = np.arange(node.example[1]).reshape(node.args["groups"], -1).T.flatten()
        return e.op("Gather", e.read(node.first), e.constant(order, np.int64), axis=1, main=True)


class Pad(Move):
    names = ("pad", "constant_pad_nd")
    move = "pad"

    def facts(self, node: Node, graph: Graph, lanes: int) -> dict[str, Any]:
        axes = [-1 - index // 2 for index, amount in enumerate(node.args["pad"]) if amount]
        return {"mode": node.args.get("mode", "constant"), "axis": axes}

    def refusal(self, node: Node, graph: Graph) -> str | None:
        return "it pads with a value that may lie off the grid" if node.args["value"] else None

    def keeps_channels(self, node: Node, graph: Graph) -> bool:
        return len(node.args["pad"]) <= 2 * (node.rank - 2)

    def emit(self, e: Emitter, node: Node) -> str:
        amounts = [*node.args["pad"], *[0] * (2 * node.rank - len(node.args["pad"]))]
        pads = e.ints(amounts[-2::-2] + amounts[::-2])
        mode = node.args.get("mode", "constant")
        if mode != "constant":
            mode = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
            if mode == "wrap" or all(isinstance(n, int) and n >= 0 for n in amounts):
                return e.op("Pad", e.read(node.first), pads, mode=mode, main=True)
            # In these modes PyTorch pads before it crops, and ONNX after.
            added, cut = (e.op(kind, pads, e.ints([0])) for kind in ("Max", "Min"))
            return e.op("Pad", e.op("Pad", e.read(node.first), added, mode=mode, main=True), cut)
        value = node.args["value"] or 0
        if node.first.name in e.as_codes:
            value = e.codes[node.first.name][1].zero_point
        dtype = e.type_of(e.graph[node.first])
        fill = e.read(value, node.dtype) if isinstance(value, Ref) else e.constant(value, dtype)
        return e.op("Pad", e.read(node.first), pads, fill, main=True)
