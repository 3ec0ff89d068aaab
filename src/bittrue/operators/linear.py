"""Linear layers at any rank, embeddings, and products of two activations."""

from typing import Any

import numpy as np
import torch
from onnx import TensorProto
from torch import Tensor

from bittrue.capture.graph import Graph, Node
from bittrue.numerics import integer
from bittrue.operators.base import Encodings, IntegerKernel, Operator, Role
from bittrue.operators.emitter import Emitter
from bittrue.operators.standard_emitter import StandardEmitter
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

    def patches(self, node: Node, x: Tensor, shape: torch.Size, count: int) -> Tensor:
        rows = x.reshape(1, -1, x.shape[-1])
        return rows if rows.shape[1] <= count else rows[:, torch.randperm(rows.shape[1])[:count]]

    def emit(self, e: Emitter, node: Node) -> str:
        x, weight, bias = node.args.values()
        if node.rank == 2 and e.graph[weight].rank == 2:
            return e.op("Gemm", *(e.read(v) for v in (x, weight, bias) if v), transB=1, main=True)
        product = e.op("MatMul", e.read(x), e.op("Transpose", e.read(weight)), main=True)
        return e.op("Add", product, e.read(bias)) if bias else product

    def emit_integer(self, e: Emitter, node: Node, encodings: Encodings) -> str:
        weight = encodings.weight
        assert weight is not None
        codes, grid = e.codes[node.first.name]
        # Only Gemm fuses with its bias into one integer kernel, and it takes matrices.
        if node.rank != 2:
            codes = e.op("Reshape", codes, e.ints([-1, weight.codes.shape[1]]))
        parameters = self.emit_parameters(e, encodings)
        y = e.op("Gemm", e.dequantize(codes, grid), *parameters, transB=1, main=True)
        if encodings.output is not None:
            y = e.quantize(y, encodings.output)
        elif node.rank == 2:  # the runtime would rather fuse a float Gemm with an activation
            y = e.barrier(y)
        return y if node.rank == 2 else e.reshape_like(y, node)

    def emit_standard(self, e: StandardEmitter, node: Node, encodings: Encodings) -> str:
        weight, x = encodings.weight, e.read(node.first)
        assert weight is not None
        if node.rank != 2:
            rows = e.op("Reshape", x, e.ints([-1, weight.codes.shape[1]]))
            x = e.on_grid(rows, encodings.inputs[0])
        y = e.op("Gemm", x, e.weight(weight), e.bias(encodings), transB=1, main=True)
        y = e.finish(y, encodings.output)
        return y if node.rank == 2 else e.reshape_result(y, encodings.output, node)


class Embedding(Weighted):
    names = ("embedding",)
    role = Role.LOOKUP
    kernel = "embedding"

    def operands(self, node: Node, graph: Graph) -> list[str]:
        return []

    def emit(self, e: Emitter, node: Node) -> str:
        return e.op("Gather", e.read(node.args["weight"]), e.read(node.args["indices"]), main=True)

    def emit_integer(self, e: Emitter, node: Node, encodings: Encodings) -> str:
        weight, indices = encodings.weight, e.read(node.args["indices"])
        assert weight is not None
        table, zero_point = e.stored_weight(weight)
        rows = e.op("Cast", e.op("Gather", table, indices, main=True), to=TensorProto.FLOAT)
        if zero_point:
            rows = e.op("Sub", rows, e.constant(zero_point, np.float32))
        scale = e.constant(weight.scale[:, None].squeeze(0), name=f"{weight.name}/scale")
        return e.op("Mul", rows, e.op("Gather", scale, indices) if len(weight.scale) > 1 else scale)


class MatMul(Operator):
    names = ("matmul", "mm", "bmm")
    role = Role.ARITHMETIC
    kernel = "matmul"

    def operands(self, node: Node, graph: Graph) -> list[str]:
        return node.inputs

    def refusal(self, node: Node, graph: Graph) -> str | None:
        return "one factor is a vector" if min(graph[n].rank for n in node.inputs) < 2 else None

    def integer(self, node: Node, graph: Graph, encodings: Encodings) -> IntegerKernel:
        (left, right), out = encodings.inputs, encodings.out
        span = integer.EXACT_SUM // 255**2

        def run(codes: list[Tensor]) -> Tensor:
            if max(left.storage_bits, right.storage_bits) > 8:
                acc = codes[0].double() @ codes[1].double()
            else:
                pairs = zip(codes[0].split(span, -1), codes[1].split(span, -2), strict=True)
                acc = torch.stack([(a @ b).int() for a, b in pairs]).sum(0)
            return encodings.engine.matrix_product(acc, left, right, out)

        return run

    def emit(self, e: Emitter, node: Node) -> str:
        return e.op("MatMul", *map(e.read, node.args.values()), main=True)
