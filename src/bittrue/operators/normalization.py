"""Batch and layer normalization."""

from collections.abc import Callable
from typing import Any

from bittrue.capture.graph import Graph, Node
from bittrue.operators.base import Affine, Operator, Role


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
