"""Batch, layer, group and instance normalization."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bittrue.capture.graph import Graph, Node
from bittrue.operators.base import Affine, Operator, Role
from bittrue.operators.emitter import Emitter


def _parameter(e: Emitter, node: Node, key: str, shape: Any) -> str:
    if node.args.get(key) is not None:
        return e.read(node.args[key])
    return e.constant(np.full(shape, key == "weight"), np.float32)


def _scaled(e: Emitter, node: Node, y: str) -> str:
    for kind, key in (("Mul", "weight"), ("Add", "bias")):
        if node.args[key] is not None:
            column = e.ints([-1] + [1] * (node.rank - 2))
            y = e.op(kind, y, e.op("Reshape", e.read(node.args[key]), column))
    return y


class BatchNorm(Operator):
    """Folded into the layer before it, or else run as a 1x1 depthwise convolution."""

    names = ("batch_norm",)
    role = Role.WEIGHTED
    kernel = "conv"
    elementwise = True
    inert = True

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

    def emit(self, e: Emitter, node: Node) -> str | None:
        if node.args["training"]:  # PyTorch's exporter would use the running statistics
            x, axes = e.read(node.first), e.ints([0, *range(2, node.rank)])
            x = e.op("Sub", x, e.op("ReduceMean", x, axes))
            variance = e.op("ReduceMean", e.op("Mul", x, x), axes)
            spread = e.op("Add", variance, e.constant(node.args["eps"], np.float32))
            return _scaled(e, node, e.op("Div", x, e.op("Sqrt", spread), main=True))
        keys = "weight", "bias", "running_mean", "running_var"
        parameters = [_parameter(e, node, key, node.example[1]) for key in keys]
        return e.op(
            "BatchNormalization",
            e.read(node.first),
            *parameters,
            epsilon=node.args["eps"],
            main=True,
        )


class LayerNorm(Operator):
    names = ("layer_norm", "rms_norm")
    role = Role.SENSITIVE
    inert = True

    def emit(self, e: Emitter, node: Node) -> str | None:
        shape = node.sizes[-len(node.args["normalized_shape"]) :]
        if node.op == "rms_norm" or any(isinstance(size, str) for size in shape):
            return None
        parameters = [_parameter(e, node, key, shape) for key in ("weight", "bias")]
        return e.op(
            "LayerNormalization",
            e.read(node.first),
            *parameters,
            axis=-len(shape),
            epsilon=node.args["eps"],
            main=True,
        )


class GroupNorm(Operator):
    names = ("group_norm", "instance_norm")
    inert = True

    def emit(self, e: Emitter, node: Node) -> str | None:
        if node.op != "group_norm" or not e.standard:
            return None
        # GroupNormalization is newer than the opset of some compilers.
        groups, x = node.args["num_groups"], e.read(node.first)
        grouped = e.op("Reshape", x, e.ints([0, groups, -1]))
        neutral = (e.constant(np.full(groups, value), np.float32) for value in (1, 0))
        y = e.op("InstanceNormalization", grouped, *neutral, epsilon=node.args["eps"], main=True)
        return _scaled(e, node, e.reshape_like(y, node))
