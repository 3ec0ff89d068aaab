"""Operations that a device computes by another formula than PyTorch's."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from bittrue.capture.graph import Graph, Node
from bittrue.numerics.engines import dpu
from bittrue.operators.base import operator_for

if TYPE_CHECKING:
    from bittrue.operators.emitter import Emitter


@dataclass(frozen=True)
class Approximation:
    """Either a `function` of the input with its ONNX form, or a `gain` on the usual result."""

    note: str
    function: Callable[[Tensor], Tensor] | None = None
    emit: Callable[[Emitter, str], str] | None = None
    gain: Callable[[Tensor | None], float] | None = None  # given the input, or for the example


def _hard_sigmoid(e: Emitter, x: str) -> str:
    exact = e.op("HardSigmoid", x, alpha=1 / 6, beta=0.5, main=True)
    return e.op("Mul", exact, e.constant(float(6 * dpu.SIXTH), np.float32))


def _hard_swish(e: Emitter, x: str) -> str:
    return e.op("Mul", x, e.dequantize(e.quantize(_hard_sigmoid(e, x), dpu.GATE), dpu.GATE))


def _leaky_relu(e: Emitter, x: str) -> str:
    return e.op("LeakyRelu", x, alpha=float(dpu.LEAKY_SLOPE), main=True)


def _pooling(node: Node, graph: Graph) -> Approximation | None:
    facts = operator_for(node).facts(node, graph, 1)
    varies = any(isinstance(size, str) for size in graph[node.first].sizes[2:])
    multiplier = dpu.pool_multiplier(facts["kernel"])
    if multiplier == Fraction(1, facts["area"]) and not (varies and facts["global"]):
        return None

    def gain(x: Tensor | None) -> float:
        kernel = facts["kernel"]
        if x is not None and facts["global"]:
            kernel = [x.shape[axis] for axis in facts["axis"]]
        return float(dpu.pool_multiplier(kernel) * math.prod(kernel))

    return Approximation(f"{multiplier} in place of 1/{facts['area']}", gain=gain)


def approximation(node: Node, graph: Graph, arithmetic: str) -> Approximation | None:
    """How an integer step of this node departs from the model."""
    if arithmetic != "dpu":
        return None
    sixth = f"{dpu.SIXTH} in place of 1/6"
    if node.op == "hardsigmoid":
        return Approximation(sixth, dpu.hard_sigmoid, _hard_sigmoid)
    if node.op == "hardswish":
        return Approximation(f"{sixth}, and a gate of 7 bits", dpu.hard_swish, _hard_swish)
    if node.op == "leaky_relu" and (slope := node.args["negative_slope"]) != dpu.LEAKY_SLOPE:
        return Approximation(f"the slope 26/256 in place of {slope:g}", dpu.leaky_relu, _leaky_relu)
    return _pooling(node, graph) if operator_for(node).kernel == "average_pool" else None
