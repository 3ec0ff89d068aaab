"""A convolution over time as a linear layer over frames, each of which can have its own scale.

Sound is loud in some frames and nearly silent in others, and no one grid suits both.
"""

from bittrue.graph.editor import Editor, edited
from bittrue.graph.nodes import Graph, Node
from bittrue.ir.geometry import per_axis
from bittrue.ir.values import END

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


def over_frames(graph: Graph) -> Graph:
    names = {node.name for node in graph if _is_plain(node, graph)}

    def edit(e: Editor, node: Node) -> None:
        if node.name in names:
            _as_linear(e, node)

    return edited(graph, edit) if names else graph
