"""The modules that AIMET's `prepare_model` adds: one for each function call and repeated call."""

import re
from collections import defaultdict
from collections.abc import Iterable

from bittrue.graph.nodes import Graph

_ADDED = re.compile(r"((?P<parent>.+)\.)?module_(?P<call>\w+?)(_(?P<number>\d{1,6}))?")
_OPS = {
    "truediv": "div",
    "interpolate": "_?upsample.*",
    "view": "reshape",
    "relu6": "relu6|hardtanh",
    "softmax": "_?softmax",
    "concat": "cat",
}


def _calls(graph: Graph, parent: str, call: str) -> list[str]:
    pattern, module = _OPS.get(call, call), f"{parent}.{call}".lstrip(".")
    data = [node for node in graph if node.is_float and node.name not in graph.constants]
    repeats = [node.name for node in data if node.module == module][1:]
    return [
        node.name
        for node in data
        if node.name in repeats or (node.module == parent and re.fullmatch(pattern, node.op))
    ]


def prepared_nodes(graph: Graph, paths: Iterable[str]) -> dict[str, str]:
    """The node for each such path.

    Their numbers give only an order, so calls of one kind in one module are matched when all of
    them are named.
    """
    groups: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    for path in paths:
        if added := _ADDED.fullmatch(path):
            groups[added["parent"] or "", added["call"]][int(added["number"] or 0)] = path
    found: dict[str, str] = {}
    for (parent, call), numbered in groups.items():
        if len(nodes := _calls(graph, parent, call)) == len(numbered):
            found |= {numbered[n]: node for n, node in zip(sorted(numbered), nodes, strict=True)}
    return found
