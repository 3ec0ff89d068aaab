"""Functions of one variable."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from bittrue.graph.float_run import Constants
from bittrue.graph.gates import NORMAL_CDF
from bittrue.graph.nodes import Graph, Node
from bittrue.ir import ops
from bittrue.ir.composites import RSQRT
from bittrue.ir.geometry import clamp_bounds
from bittrue.ir.types import Weight, weight_type
from bittrue.numerics.formats import UNBOUNDED, Bounds, Format
from bittrue.numerics.levels import Levels, fit
from bittrue.numerics.rounding import straight_through
from bittrue.operators.base import Maker, Operator, Role


class Clamp(Operator):
    names = ("relu", "relu6", "hardtanh", "clamp", "clamp_min", "clamp_max")
    role = Role.CLAMP
    elementwise = True

    def refusal(self, node: Node, graph: Graph) -> str | None:
        if len(node.inputs) > 1:
            return "its limits are tensors"
        low, high = self.bounds(node)
        return None if low <= 0 <= high else "its limits exclude zero, which a range always holds"

    def bounds(self, node: Node) -> Bounds:
        return clamp_bounds(node)

    def family(self, node: Node, graph: Graph) -> str:
        bounds = self.bounds(node) if len(node.inputs) == 1 else None
        return "relu" if bounds == (0, math.inf) else "relu6" if bounds == (0, 6) else "clip"

    def facts(self, node: Node, graph: Graph, lanes: int) -> dict[str, Any]:
        return {"mode": "alone"}

    def keeps_channels(self, node: Node, graph: Graph) -> bool:
        return self.bounds(node) == (0, math.inf)

    def lower(self, node: Node, graph: Graph, operands: list[str], constants: Constants) -> Maker:
        return ops.Rescale


_WINDOWS = {
    "sigmoid": (-8.0, 8.0),
    "tanh": (-4.0, 4.0),
    "hardsigmoid": (-3.0, 3.0),
    "hardswish": (-3.0, math.inf),
    "gelu": (-4.0, math.inf),
    "mish": (-9.0, math.inf),
    NORMAL_CDF: (-4.0, 4.0),
}


class Unary(Operator):
    """Functions that squeeze or stretch their input too much for an 8-bit grid on both sides."""

    names: ClassVar[tuple[str, ...]] = (
        "exp", "log", "sqrt", "rsqrt", "reciprocal", "pow", "square", "sin", "cos", "erf",
        "floor", "ceil", "round", "sign",
    )  # fmt: skip
    elementwise = True


class Table(Unary):
    """An 8-bit input has 256 values, so the result is a table, whoever computes it."""

    names: ClassVar[tuple[str, ...]] = (
        "tanh", "hardsigmoid", "hardswish", "gelu", "mish", "elu", "selu", "celu", "softplus",
        "abs", NORMAL_CDF,
    )  # fmt: skip
    role = Role.TABLE

    def refusal(self, node: Node, graph: Graph) -> str | None:
        return "its options are tensors" if len(node.inputs) > 1 else None

    def facts(self, node: Node, graph: Graph, lanes: int) -> dict[str, Any]:
        return {"mode": node.args.get("approximate", "none")}

    def window(self, node: Node) -> Bounds:
        return _WINDOWS.get(node.op, UNBOUNDED)

    def function(self, node: Node) -> Callable[[Tensor], Tensor]:
        return node.of

    def lower(self, node: Node, graph: Graph, operands: list[str], constants: Constants) -> Maker:
        return ops.Table


class InverseRoot(Table):
    """Within a layer norm that has been taken apart."""

    names = (RSQRT,)


class Sigmoid(Table):
    names = ("sigmoid",)
    role = Role.ARITHMETIC
    kernel = "sigmoid"


class LeakyRelu(Table):
    names = ("leaky_relu",)
    role = Role.ARITHMETIC
    kernel = "leaky_relu"

    def facts(self, node: Node, graph: Graph, lanes: int) -> dict[str, Any]:
        return {"slope": node.args["negative_slope"]}

    def keeps_channels(self, node: Node, graph: Graph) -> bool:
        return True


_SLOPES = Format(8, "symmetric", power_of_two=True)


class PRelu(Operator):
    """In integers, its slopes are 8 bits with one power-of-two scale."""

    names = ("prelu",)
    role = Role.ARITHMETIC
    kernel = "prelu"
    elementwise = True

    def refusal(self, node: Node, graph: Graph) -> str | None:
        return None if graph.is_constant(node.args["weight"]) else "its slope depends on the input"

    def _levels(self, slopes: Tensor) -> Levels:
        return fit(*torch.aminmax(slopes.detach().float()), _SLOPES)

    def as_deployed(self, args: Mapping[str, Any]) -> dict[str, Tensor]:
        scale, low, high = self._levels(slopes := args["weight"])
        rounded = (slopes / scale).round().clamp(low, high) * scale
        return {"weight": straight_through(rounded.to(slopes.dtype), slopes)}

    def lower(self, node: Node, graph: Graph, operands: list[str], constants: Constants) -> Maker:
        scale, low, high = self._levels(slopes := constants(node.args["weight"]))
        kind = weight_type(scale.view(1), int(low), int(high), _SLOPES)
        slopes = slopes.view([-1] + [1] * (node.rank - 2) if node.rank else [])
        return partial(ops.PRelu, slopes=Weight.of(f"{node.name}.weight", slopes, kind))
