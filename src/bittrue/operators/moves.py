"""Operations that only rearrange values, and so work on codes as they do on floats."""

from typing import Any, ClassVar

from bittrue.graph.nodes import Graph, Node
from bittrue.ir.groups import RESHAPES, TRANSPOSES
from bittrue.operators.base import Operator, Role


class Move(Operator):
    names: ClassVar[tuple[str, ...]] = (
        "flip", "repeat", "tile", "index", "index_select", "gather", "pixel_unshuffle",
        "repeat_interleave", "narrow", "unfold", "select", "expand", "broadcast_to", "roll",
        "channel_shuffle",
    )  # fmt: skip
    role = Role.MOVE
    move: ClassVar[str] = "gather"  # the entry of `Target.moves` that it needs

    def family(self, node: Node, graph: Graph) -> str:
        return self.move


class Reshape(Move):
    names = tuple(sorted(RESHAPES))
    move = "reshape"

    def keeps_channels(self, node: Node, graph: Graph) -> bool:
        return node.sizes[:2] == graph[node.first].sizes[:2]


class Transpose(Move):
    names = tuple(sorted(TRANSPOSES))
    move = "transpose"


class Slice(Move):
    names = ("slice",)
    move = "slice"

    def facts(self, node: Node, graph: Graph, lanes: int) -> dict[str, Any]:
        return {"axis": node.args["dim"] % node.rank - node.rank, "step": node.args["step"]}

    def channel_starts(self, node: Node, graph: Graph) -> list[int]:
        if node.rank < 2 or not all(isinstance(x.sizes[1], int) for x in (node, graph[node.first])):
            return []
        if node.args["dim"] % node.rank != 1:
            return [0]
        start, channels = node.args["start"] or 0, graph[node.first].example[1]
        plain = isinstance(start, int) and node.args["step"] == 1
        return [-slice(start, None).indices(channels)[0]] if plain else []


class SliceWrite(Operator):
    """What `y[a:b] = v` becomes. The two parts may differ widely in range, so it stays float."""

    names = ("slice_scatter", "select_scatter")
    elementwise = True


class PixelShuffle(Move):
    names = ("pixel_shuffle",)
    move = "pixel_shuffle"


class Pad(Move):
    names = ("pad", "constant_pad_nd")
    move = "pad"

    def facts(self, node: Node, graph: Graph, lanes: int) -> dict[str, Any]:
        axes = [-1 - index // 2 for index, amount in enumerate(node.args["pad"]) if amount]
        return {"mode": node.args.get("mode", "constant"), "axis": axes}

    def refusal(self, node: Node, graph: Graph) -> str | None:
        return "it pads with a value that no integer may stand for" if node.args["value"] else None

    def keeps_channels(self, node: Node, graph: Graph) -> bool:
        return len(node.args["pad"]) <= 2 * (node.rank - 2)
