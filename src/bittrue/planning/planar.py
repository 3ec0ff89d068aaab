"""1-D layers as 2-D ones of height 1, for a device that has only those.

A lifted node keeps its name. The axis is added before a run of such nodes and removed after it.
"""

from dataclasses import replace
from typing import Any

from bittrue.graph.nodes import Graph, Node
from bittrue.ir.geometry import per_axis
from bittrue.ir.values import Ref, map_refs
from bittrue.operators import operator_for
from bittrue.targets.target import Lift

_CONVOLUTIONS = {"conv1d": "conv2d", "conv_transpose1d": "conv_transpose2d"}
_POOLS = {"max_pool1d": "max_pool2d", "avg_pool1d": "avg_pool2d"}
_PLAIN = ("dropout", "detach", "clone")


def _taller(sizes: Any) -> tuple[Any, ...]:
    return (*sizes[:-1], 1, sizes[-1])


class _Lifter:
    def __init__(self, graph: Graph, how: Lift) -> None:
        self.graph, self.square = graph, how == "square"
        self.nodes: dict[str, Node] = {}
        self.lifted: set[str] = set()

    def _derived(self, like: Node, label: str, op: str, args: dict[str, Any], **form: Any) -> Ref:
        name, (op, _, overload) = f"{like.name}.{label}", op.partition(".")
        node = replace(like, name=name, op=op, overload=overload or "default", args=args, **form)
        self.nodes.setdefault(name, replace(node, impure=False, origin=like.origin or like.name))
        return Ref(name)

    def tall(self, ref: Ref) -> Ref:
        """With an axis of 1 before its last. A vector broadcasts as it is."""
        if ref.name in self.lifted or (node := self.graph[ref]).rank < 2:
            return ref
        form = {"shape": _taller(node.sizes), "example": _taller(node.example)}
        return self._derived(
            node, "planar", "unsqueeze", {"self": ref, "dim": node.rank - 1}, **form
        )

    def flat(self, ref: Ref) -> Ref:
        if ref.name not in self.lifted:
            return ref
        return self._derived(self.graph[ref], "flat", "squeeze.dim", {"self": ref, "dim": 2})

    def add(self, node: Node) -> None:
        found = self._layer(node) or self._follower(node)
        if found is None:
            found = replace(node, args=map_refs(node.args, self.flat))
        elif node.rank == 3 and node.op not in ("reshape", "flatten"):
            found = replace(found, shape=_taller(node.sizes), example=_taller(node.example))
            self.lifted.add(node.name)
        self.nodes[node.name] = found

    def _layer(self, node: Node) -> Node | None:
        if node.rank != 3 or node.name in self.graph.constants or not node.is_float:
            return None
        if node.op in _CONVOLUTIONS:
            return self._convolution(node)
        if node.op in _POOLS:
            return self._pool(node)
        if node.op == "adaptive_avg_pool1d":
            args = {"self": self.tall(node.first), "output_size": [1, node.args["output_size"][0]]}
            return replace(node, op="adaptive_avg_pool2d", args=args)
        if node.op == "upsample_nearest1d" and node.overload == "vec":
            size, factor = node.args["output_size"], node.args["scale_factors"]
            args = {"output_size": size and [1, *size], "scale_factors": factor and [1.0, *factor]}
            return replace(
                node, op="upsample_nearest2d", args={"input": self.tall(node.first)} | args
            )
        return None

    def _convolution(self, node: Node) -> Node:
        args, weight = dict(node.args), self.graph[node.args["weight"]]
        args |= {"input": self.tall(node.first), "weight": self.tall(args["weight"])}
        for key, across in ("stride", 1), ("dilation", 1), ("padding", 0), ("output_padding", 0):
            if key in args and not isinstance(args[key], str):
                args[key] = [across, *per_axis(args[key], 1)]
        if node.op == "conv1d":  # one row gives one row at any stride
            args["stride"] = args["stride"][1:] * 2 if self.square else args["stride"]
            size, depthwise = weight.example[2], weight.example[1] == 1 < args["groups"]
            if self.square and depthwise and size % 2:  # its other rows meet only padding
                shape = (*weight.example, size)
                rows = {"self": args["weight"], "pad": [0, 0, size // 2, size // 2], "value": 0}
                args["weight"] = self._derived(
                    weight, "square", "constant_pad_nd", rows, shape=shape, example=shape
                )
                if args["padding"] != "same":
                    along = 0 if args["padding"] == "valid" else args["padding"][1]
                    args["padding"] = [size // 2, along]
                    node = replace(node, overload="default")
        overload = "input" if node.op == "conv_transpose1d" else node.overload
        return replace(node, op=_CONVOLUTIONS[node.op], overload=overload, args=args)

    def _pool(self, node: Node) -> Node:
        args = dict(node.args, self=self.tall(node.first))
        args["stride"] = args["stride"] or args["kernel_size"]
        (size,), (stride,), (padding,) = (
            per_axis(args[key], 1) for key in ("kernel_size", "stride", "padding")
        )
        counts_padding = node.op == "avg_pool1d" and args["count_include_pad"] and padding
        one_row = (size % 2 or stride > 1) and not args["ceil_mode"]
        square = self.square and one_row and not counts_padding
        args |= {
            "kernel_size": [size if square else 1, size],
            "stride": [stride if square else 1, stride],
            "padding": [size // 2 if square else 0, padding],
        }
        if node.op == "max_pool1d":
            args["dilation"] = [1, *per_axis(args["dilation"], 1)]
        else:
            args |= {"count_include_pad": args["count_include_pad"] and not square}
            args |= {"divisor_override": None}
        return replace(node, op=_POOLS[node.op], args=args)

    def _follower(self, node: Node) -> Node | None:
        """The node on lifted tensors, if it reads one and has a form for them."""
        if self.lifted.isdisjoint(node.inputs):
            return None
        args = node.args

        def axis(dim: int) -> int:
            return dim % 3 + (dim % 3 == 2)

        if node.op in ("cat", "slice", "sym_size"):
            return replace(node, args=map_refs(args, self.tall) | {"dim": axis(args["dim"])})
        if node.op == "reshape" or (
            node.op == "flatten" and (args["start_dim"], args["end_dim"]) in ((0, -1), (1, -1))
        ):
            return node
        if node.op in ("pad", "constant_pad_nd") and len(args["pad"]) == 2:
            return replace(node, args=args | {"pad": [*args["pad"], 0, 0]})
        if node.op in ("mean", "amax") and args.get("dim") in ([2], [-1]):
            return replace(node, args=args | {"dim": [2, 3]})
        alone = operator_for(node).elementwise and not node.op.endswith("_scatter")
        if node.rank == 3 and (alone or node.op in _PLAIN):
            return replace(node, args=map_refs(args, self.tall))
        return None


def lifted(graph: Graph, how: Lift) -> Graph:
    """The same function. A graph with no 1-D layer is returned as it is."""
    lifter = _Lifter(graph, how)
    for node in graph if how != "never" else ():
        lifter.add(node)
    if not lifter.lifted:
        return graph
    outputs = [lifter.flat(Ref(name)).name for name in graph.outputs]
    return replace(graph, nodes=lifter.nodes, outputs=outputs)
