"""What convolutions and linear layers have in common."""

import math
from typing import Any

import torch
from torch import Tensor

from bittrue.graph.nodes import Graph, Node
from bittrue.ir.values import Ref
from bittrue.operators.base import Operator, Role


class Weighted(Operator):
    """A weight's *canonical* layout is (output channels, input channels of a group, *kernel)."""

    role = Role.WEIGHTED

    def weight(self, node: Node) -> Ref | None:
        return node.args["weight"]

    def bias(self, node: Node) -> Ref | None:
        return node.args.get("bias")

    def channel_axis(self, node: Node) -> int:
        """The channel axis of both the input and the output."""
        return 1

    def groups(self, node: Node) -> int:
        return node.args.get("groups", 1)

    def channel_facts(self, node: Node, graph: Graph, lanes: int) -> dict[str, Any]:
        axis = self.channel_axis(node)
        counts = graph[node.first].example[axis], node.example[axis]
        return {
            "input_blocks": math.ceil(counts[0] / lanes),
            "output_blocks": math.ceil(counts[1] / lanes),
            "groups": self.groups(node),
        }

    def pads_with_zeros(self, node: Node, graph: Graph) -> bool:
        """Whether some outputs see fewer inputs than others, so that no bias undoes a shift."""
        return False

    def canonical(self, node: Node, weight: Tensor) -> Tensor:
        return weight

    def native(self, node: Node, weight: Tensor) -> Tensor:
        return weight

    def apply(self, node: Node, x: Tensor, weight: Tensor) -> Tensor:
        """The layer with a canonical weight and no bias."""
        raise NotImplementedError

    def patches(self, node: Node, x: Tensor, shape: torch.Size) -> Tensor | None:
        """A view of the vectors that a weight row multiplies: (*positions, *kernel, channels)."""
        return None

    def refusal(self, node: Node, graph: Graph) -> str | None:
        if not graph.is_constant([self.weight(node), self.bias(node)]):
            return "its weight depends on the input"
        return None
