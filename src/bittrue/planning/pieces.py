"""Functions that a model writes out in pieces, none of which is fit for a grid of its own."""

from collections.abc import Callable, Iterable

from bittrue.graph.nodes import Graph, Node
from bittrue.operators import Role, operator_for

_MOST = 32  # pieces on either side of where a search starts
_SUMS = "sum", "mean"
_OTHERS = {*_SUMS, "var", "sub", "rsub", "div", "maximum", "pow", "square", "sqrt", "rsqrt"}
_OTHERS |= {"reciprocal", "log", "tanh"}


def written_out(graph: Graph) -> set[str]:
    roots = (node for node in graph if _is_piece(node, graph) and _is_root(node))
    parts = [_statistics(root, graph) for root in roots]
    parts += [_cell(graph[name], graph) for name in graph.outputs]
    return {node.name for part in parts for node in part}


def _is_piece(node: Node, graph: Graph) -> bool:
    operator = operator_for(node)
    moves = operator.role is Role.MOVE and operator.kernel is None
    is_plain = operator.elementwise or moves or node.op in _OTHERS
    return is_plain and node.is_float and node.name not in graph.known


def _is_root(node: Node) -> bool:
    return node.op in ("sqrt", "rsqrt") or node.args.get("exponent") in (0.5, -0.5)


def _is_square(node: Node) -> bool:
    return node.op in ("square", "var") or list(node.args.values())[1:2] in ([2], [node.first])


def _reached(starts: Iterable[Node], near: Callable[[Node], Iterable[Node]]) -> list[Node]:
    found = {node.name: node for node in starts}
    for node in (pending := list(found.values())):  # grows as it goes
        new = {other.name: other for other in near(node) if other.name not in found}
        if len(found) < _MOST:
            found |= new
            pending += new.values()
    return pending


def _statistics(root: Node, graph: Graph) -> list[Node]:
    """A norm or a magnitude: the squares and sums under a root, and what follows from them.

    A square has twice the bits of its operand, and a variance is a small difference of two.
    """

    def is_sum(node: Node) -> bool:
        return node.op in _SUMS or (node.op in ("mul", "div") and graph[node.inputs[0]].op == "sum")

    def sources(node: Node) -> list[Node]:
        found = [graph[name] for name in node.inputs if _is_piece(graph[name], graph)]
        ends = _is_square(node) or (node.op in _SUMS and not any(map(_is_square, found)))
        return list(filter(is_sum, found)) if ends else found

    def users(node: Node) -> list[Node]:
        return [user for user in graph.users[node.name] if _is_piece(user, graph)]

    under = _reached([root], sources)
    after = _reached([root, *(node for node in under if node.op in _SUMS)], users)
    return under + after if any(map(_is_square, under)) else []


def _cell(output: Node, graph: Graph) -> list[Node]:
    """The gates of a state that the caller feeds back, in which rounding errors would add up.

    The linear layers before them count too, so that they hand on their whole sums.
    """

    def sources(node: Node) -> list[Node]:
        found = [graph[name] for name in node.inputs if node.op != "linear"]
        return [x for x in found if _is_piece(x, graph) or x.op in ("cat", "linear", "input")]

    if not (output.op == "cat" or _is_piece(output, graph)):
        return []
    found = _reached([output], sources)
    states = {node.name for node in found if node.op == "input" and node.shape == output.shape}
    is_gated = {"sigmoid", "tanh"} <= {node.op for node in found}
    return [node for node in found if node.op != "input"] if states and is_gated else []
