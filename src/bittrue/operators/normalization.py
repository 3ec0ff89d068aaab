"""Batch and layer normalization."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from bittrue.graph.float_run import Constants
from bittrue.graph.nodes import Graph, Node
from bittrue.ir import ops
from bittrue.ir.types import Weight, weight_type
from bittrue.numerics.formats import MIN_SCALE, Format
from bittrue.numerics.levels import fit
from bittrue.operators.base import Affine, Maker, Operator, Role


class BatchNorm(Operator):
    """Folded into the layer before it, or else run as a 1x1 depthwise convolution."""

    names = ("batch_norm",)
    role = Role.WEIGHTED
    kernel = "conv"
    elementwise = True

    def family(self, node: Node, graph: Graph) -> str:
        return "batch_norm"

    def refusal(self, node: Node, graph: Graph) -> str | None:
        return "it normalizes by the statistics of each batch"

    def affine(self, node: Node, graph: Graph) -> Affine | None:
        keys = "weight", "bias", "running_mean", "running_var"
        if node.args["training"] or not graph.is_constant([node.args[key] for key in keys]):
            return None

        def coefficients(constants: Callable[[Any], Any]) -> tuple[Any, Any]:
            gamma, beta, mean, variance = (constants(node.args[key]) for key in keys)
            gain = 1 / (variance.double() + node.args["eps"]).sqrt()
            gain = gain if gamma is None else gain * gamma
            return gain, (0 if beta is None else beta) - mean * gain

        return Affine(node.first.name, 1, coefficients)


class LayerNorm(Operator):
    names = ("layer_norm", "rms_norm")
    role = Role.SENSITIVE

    def refusal(self, node: Node, graph: Graph) -> str | None:
        plain = len(node.args["normalized_shape"]) == 1 and isinstance(node.sizes[-1], int)
        fixed = graph.is_constant([node.args["weight"], node.args.get("bias")])
        return None if plain and fixed and node.rank < 5 else "it is over several axes, or of five"

    def lower(self, node: Node, graph: Graph, operands: list[str], constants: Constants) -> Maker:
        gains, bias = constants([node.args["weight"], node.args.get("bias")])
        gains = torch.ones(node.example[-1], device=constants.device) if gains is None else gains
        fmt = Format(8, "asymmetric")
        least = 0.0 if bias is None else float(bias.abs().max()) * ops.Norm.BIAS_PARTS / 2**30
        scale, low, high = fit(*torch.aminmax(gains), fmt, max(least, MIN_SCALE))
        kind = weight_type(scale.view(1), int(low), int(high), fmt)
        bias = None if bias is None else (bias / scale * ops.Norm.BIAS_PARTS).round().int()
        return partial(ops.Norm, gains=Weight.of(f"{node.name}.weight", gains, kind), bias=bias)
