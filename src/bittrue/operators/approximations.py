"""Operations that a device computes by another formula than PyTorch's."""

import math
from fractions import Fraction

from torch import Tensor

from bittrue.graph.nodes import Graph, Node
from bittrue.ir.ops import Approximation
from bittrue.operators.base import operator_for
from bittrue.targets.arithmetic import ARITHMETIC


def approximation(node: Node, graph: Graph, arithmetic: str) -> Approximation | None:
    """How an integer step of this node departs from the model."""
    device, operator = ARITHMETIC[arithmetic], operator_for(node)
    if operator.kernel != "average_pool":
        return device.approximation(node)
    facts = operator.facts(node, graph, 1)
    varies = facts["global"] and any(isinstance(size, str) for size in graph[node.first].sizes[2:])
    multiplier = device.pool_multiplier(facts["kernel"])
    if multiplier is None or (multiplier == Fraction(1, facts["area"]) and not varies):
        return None

    def gain(x: Tensor | None) -> float:
        kernel = facts["kernel"]
        if x is not None and facts["global"]:
            kernel = [x.shape[axis] for axis in facts["axis"]]
        return float((device.pool_multiplier(kernel) or 0) * math.prod(kernel))

    return Approximation(f"{multiplier} in place of 1/{facts['area']}", gain=gain)
