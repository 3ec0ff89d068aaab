"""Softmax and attention."""

from typing import Any

import numpy as np
import torch

from bittrue.capture.graph import Graph, Node
from bittrue.operators.base import Operator, Role
from bittrue.operators.emitter import Emitter


class Softmax(Operator):
    """Float, unless the target has a kernel for it and its input is on a grid already."""

    names = ("softmax", "_softmax", "_safe_softmax", "log_softmax", "_log_softmax")
    role = Role.SENSITIVE
    rounds_once = True

    def family(self, node: Node, graph: Graph) -> str:
        return node.op.removeprefix("_")

    def facts(self, node: Node, graph: Graph, lanes: int) -> dict[str, Any]:
        return {"axis": node.args["dim"] % max(node.rank, 1) - node.rank}

    def emit(self, e: Emitter, node: Node) -> str | None:
        if node.op == "_safe_softmax" or not node.rank:
            return None
        kind = "LogSoftmax" if "log" in node.op else "Softmax"
        return e.op(kind, e.read(node.first, node.dtype), axis=node.args["dim"], main=True)


class Attention(Operator):
    names = ("scaled_dot_product_attention",)
    role = Role.SENSITIVE

    def emit(self, e: Emitter, node: Node) -> str | None:
        args, mask = node.args, node.args["attn_mask"]
        varies = args["scale"] is None and isinstance(e.graph[args["query"]].sizes[-1], str)
        if args["is_causal"] or args["enable_gqa"] or args["dropout_p"] or varies:
            return None
        order = [*range(node.rank - 2), node.rank - 1, node.rank - 2]
        scale = (
            e.graph[args["query"]].example[-1] ** -0.5 if args["scale"] is None else args["scale"]
        )
        scores = e.op(
            "MatMul", e.read(args["query"]), e.op("Transpose", e.read(args["key"]), perm=order)
        )
        scores = e.op("Mul", scores, e.read(scale, torch.float32))
        if mask is not None and e.graph[mask].dtype == torch.bool:
            scores = e.op("Where", e.read(mask), scores, e.constant(-np.inf, np.float32))
        elif mask is not None:
            scores = e.op("Add", scores, e.read(mask))
        weights = e.op("Softmax", scores, axis=-1)
        if mask is not None:  # PyTorch gives zeros for a row that is masked throughout
            weights = e.op("Where", e.op("IsNaN", weights), e.constant(0, np.float32), weights)
        return e.op("MatMul", weights, e.read(args["value"]), main=True)
