"""Sums that could overflow a device's 32-bit accumulator, whatever the scales."""

import math

from bittrue.graph.nodes import Node
from bittrue.numerics.formats import LARGEST_SUM
from bittrue.operators import Operator
from bittrue.planning.draft import Draft
from bittrue.planning.support import Obstacle


def overflowing(
    draft: Draft, node: Node, operator: Operator, operands: list[str]
) -> Obstacle | None:
    """For operations with no weight. A weight's scale is kept coarse enough for its sums."""
    if operator.kernel not in ("matmul", "average_pool") or not operands:
        return None
    source, bits = draft.graph[operands[0]], draft.format(node.name, operands[0]).bits
    if operator.kernel == "matmul":  # products of 16 bits are summed in 64
        count, largest = source.example[-1], 255**2 * (bits <= 8)
    else:
        count = math.prod(source.example) // max(math.prod(node.example), 1)
        largest = 255 if bits <= 8 else 2**15 * (bits <= draft.target.abilities.kernel_bits)
    if count * largest <= LARGEST_SUM + 1:
        return None
    return Obstacle(
        f"a sum of {count:,} values could overflow 32 bits",
        f"Sum at most {LARGEST_SUM // largest:,} values at a time.",
    )
