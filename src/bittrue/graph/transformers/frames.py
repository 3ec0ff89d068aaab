"""A convolution over time as a linear layer over frames, each of which can have its own scale.

Sound is loud in some frames and nearly silent in others, and no one grid suits both.
"""

from typing import Any

from bittrue.graph.editor import Editor, Shape, edited
from bittrue.graph.nodes import Graph, Node
from bittrue.ir.geometry import per_axis
from bittrue.ir.values import END, Ref

_MOST_TAPS = 16


def _is_plain(node: Node, graph: Graph) -> bool:
    if node.op != "conv1d" or node.rank != 3 or node.name in graph.known:
        return False
    weight, follower = node.args["weight"], graph.only_user(node.name)
    folds = follower is not None and follower.op == "batch_norm"
    fits = node.args["groups"] == 1 and graph[weight].example[2] <= _MOST_TAPS
    fixed = graph.is_constant([weight, node.args["bias"]])
    return fits and fixed and not folds and not isinstance(node.args["padding"], str)


def _as_linear(e: Editor, node: Node) -> None:
    stride, pad, gap = (per_axis(node.args[k], 1)[0] for k in ("stride", "padding", "dilation"))
    (batch, outputs, frames), x = e.shape(node), e.permuted("by_time", node.first, (0, 2, 1))
    _, (size, example), channels = e.shape(x)
    if pad:
        longer = (
            size + 2 * pad if isinstance(size, int) else f"{size} + {2 * pad}",
            example + 2 * pad,
        )
        amounts = [0, 0, pad, pad]
        x = e.add(
            "padded", "constant_pad_nd", [batch, longer, channels], self=x, pad=amounts, value=0
        )
    taps = e[node.args["weight"]].example[2]
    width, parts = (channels[1] * taps,) * 2, []
    for tap in range(taps):
        ends = {"start": tap * gap, "end": (tap + 1 - taps) * gap or END, "step": stride}
        parts.append(
            e.add(f"tap{tap}", "slice.Tensor", [batch, frames, channels], self=x, dim=1, **ends)
        )
    x = (
        e.add("frames", "cat", [batch, frames, width], tensors=parts, dim=2)
        if parts[1:]
        else parts[0]
    )
    weight = e.permuted("by_tap", node.args["weight"], (0, 2, 1))
    weight = e.add("rows", "reshape", [outputs, width], self=weight, shape=[outputs[1], width[1]])
    y = e.add(
        "linear", "linear", [batch, frames, outputs], input=x, weight=weight, bias=node.args["bias"]
    )
    e.permuted("", y, (0, 2, 1))


def _without_width(e: Editor, node: Node) -> None:
    """TensorFlow and JAX write a convolution over time as one over a picture of one column."""
    if node.op != "conv2d" or node.rank != 4 or isinstance(node.args["padding"], str):
        return
    pairs = {key: per_axis(node.args[key], 2) for key in ("stride", "padding", "dilation")}
    flat = [a for a in (3, 2) if e[node.first].sizes[a] == 1 and not pairs["padding"][a - 2]]
    if not flat or not (e[node.first].sizes[5 - flat[0]] != 1 and node.args["groups"] == 1):
        return

    def kept(x: Ref | Node) -> Shape:
        return [size for axis, size in enumerate(e.shape(x)) if axis != flat[0]]

    args: dict[str, Any] = node.args | {key: [pair[3 - flat[0]]] for key, pair in pairs.items()}
    for key in "input", "weight":
        args[key] = e.add(key, "squeeze.dim", kept(args[key]), self=args[key], dim=flat[0])
    follower = e.graph.only_user(node.name)
    if kept(node.args["weight"])[2][1] <= _MOST_TAPS and not (
        follower and follower.op == "batch_norm"
    ):
        e.unsqueezed("", e.add("over_time", "conv1d", kept(node), **args), flat[0])


def over_frames(graph: Graph) -> Graph:
    graph = edited(graph, _without_width)
    names = {node.name for node in graph if _is_plain(node, graph)}

    def edit(e: Editor, node: Node) -> None:
        if node.name in names:
            _as_linear(e, node)

    return edited(graph, edit) if names else graph
