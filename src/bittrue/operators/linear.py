"""Linear layers at any rank, embeddings, and products of two activations."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from bittrue.graph.float_run import Constants
from bittrue.graph.nodes import Graph, Node
from bittrue.ir import ops
from bittrue.ir.composites import SOFTMAX
from bittrue.operators.base import Maker, Operator, Role
from bittrue.operators.weighted import Weighted


class Linear(Weighted):
    names = ("linear",)
    kernel = "linear"

    def channel_axis(self, node: Node) -> int:
        return node.rank - 1

    def refusal(self, node: Node, graph: Graph) -> str | None:
        if graph[node.args["weight"]].rank != 2:
            return "its weight is not a matrix"
        return super().refusal(node, graph)

    def facts(self, node: Node, graph: Graph, lanes: int) -> dict[str, Any]:
        return self.channel_facts(node, graph, lanes)

    def apply(self, node: Node, x: Tensor, weight: Tensor) -> Tensor:
        return torch.nn.functional.linear(x, weight)

    def patches(self, node: Node, x: Tensor, shape: torch.Size) -> Tensor:
        return x.reshape(-1, x.shape[-1])

    def lower(self, node: Node, graph: Graph, operands: list[str], constants: Constants) -> Maker:
        return ops.Linear


class Embedding(Weighted):
    names = ("embedding",)
    role = Role.LOOKUP
    kernel = "embedding"

    def channel_axis(self, node: Node) -> int:
        return node.rank - 1

    def operands(self, node: Node, graph: Graph) -> list[str]:
        return []

    def lower(self, node: Node, graph: Graph, operands: list[str], constants: Constants) -> Maker:
        return ops.Lookup


class MatMul(Operator):
    names = ("matmul", "mm", "bmm")
    role = Role.ARITHMETIC
    kernel = "matmul"

    def operands(self, node: Node, graph: Graph) -> list[str]:
        return node.inputs

    def refusal(self, node: Node, graph: Graph) -> str | None:
        return "one factor is a vector" if min(graph[n].rank for n in node.inputs) < 2 else None

    def lower(self, node: Node, graph: Graph, operands: list[str], constants: Constants) -> Maker:
        source = graph[node.first]
        while source.op == "reshape" and source.sizes[-1] == graph[source.first].sizes[-1]:
            source = graph[source.first]
        return partial(ops.MatMul, shares=source.op == SOFTMAX and source.args["dim"] == -1)
