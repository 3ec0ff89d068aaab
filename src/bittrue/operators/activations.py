"""Functions of one variable."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from bittrue.capture.execution import call
from bittrue.capture.graph import Graph, Node
from bittrue.numerics import integer
from bittrue.numerics.formats import UNBOUNDED, Bounds, Format, Grid, fit
from bittrue.operators.base import Encodings, IntegerKernel, Operator, Role
from bittrue.operators.emitter import Emitter
from bittrue.operators.standard_emitter import StandardEmitter


class Clamp(Operator):
    names = ("relu", "relu6", "hardtanh", "clamp", "clamp_min", "clamp_max")
    role = Role.CLAMP
    elementwise = True

    def refusal(self, node: Node, graph: Graph) -> str | None:
        if len(node.inputs) > 1:
            return "its limits are tensors"
        low, high = self.bounds(node)
        return None if low <= 0 <= high else "its limits exclude zero, which a grid always holds"

    def bounds(self, node: Node) -> Bounds:
        if node.op in ("relu", "relu6"):
            return 0.0, 6.0 if node.op == "relu6" else math.inf
        low, high = (node.args.get(key, node.args.get(f"{key}_val")) for key in ("min", "max"))
        return -math.inf if low is None else float(low), math.inf if high is None else float(high)

    def family(self, node: Node, graph: Graph) -> str:
        bounds = self.bounds(node) if len(node.inputs) == 1 else None
        return "relu" if bounds == (0, math.inf) else "relu6" if bounds == (0, 6) else "clip"

    def facts(self, node: Node, graph: Graph, lanes: int) -> dict[str, Any]:
        return {"mode": "alone"}

    def keeps_channels(self, node: Node, graph: Graph) -> bool:
        return self.bounds(node) == (0, math.inf)

    def integer(self, node: Node, graph: Graph, encodings: Encodings) -> IntegerKernel:
        source, out = encodings.inputs[0], encodings.out
        return lambda codes: encodings.engine.rescale(codes[0], source, out)

    def emit(self, e: Emitter, node: Node) -> str | None:
        if len(node.inputs) > 1 or not node.is_float:
            return None
        return self._clamp(e, e.read(node.first, node.dtype), self.bounds(node))

    def emit_standard(self, e: StandardEmitter, node: Node, encodings: Encodings) -> str:
        # Moving a tensor that was just quantized would make the HTP skip its first grid.
        x = e.regridded(node.first, None if node.first.name in e.reals else encodings.output)
        return e.finish(self._clamp(e, x, self.bounds(node)), encodings.output)

    def _clamp(self, e: Emitter, x: str, bounds: Bounds) -> str:
        if bounds == (0, math.inf):
            return e.op("Relu", x, main=True)
        limits = (e.constant(b, np.float32) if math.isfinite(b) else "" for b in bounds)
        return e.op("Clip", x, *limits, main=True)


_ONNX = {
    "sigmoid": "Sigmoid", "tanh": "Tanh", "mish": "Mish", "abs": "Abs",
    "exp": "Exp", "log": "Log", "sqrt": "Sqrt", "erf": "Erf", "sin": "Sin", "cos": "Cos",
    "reciprocal": "Reciprocal", "floor": "Floor", "ceil": "Ceil", "round": "Round", "sign": "Sign",
}  # fmt: skip
_WINDOWS = {
    "sigmoid": (-8.0, 8.0),
    "tanh": (-4.0, 4.0),
    "hardsigmoid": (-3.0, 3.0),
    "hardswish": (-3.0, math.inf),
    "gelu": (-4.0, math.inf),
    "mish": (-9.0, math.inf),
}


class Unary(Operator):
    """Functions that squeeze or stretch their input too much for an 8-bit grid on both sides."""

    names: ClassVar[tuple[str, ...]] = (
        "exp", "log", "sqrt", "rsqrt", "reciprocal", "pow", "square", "sin", "cos", "erf",
        "floor", "ceil", "round", "sign",
    )  # fmt: skip
    elementwise = True
    inert = True

    def emit(self, e: Emitter, node: Node) -> str | None:
        if not node.is_float or node.args.get("decimals"):
            return None
        form: tuple[str, dict[str, Any]] | None = None
        if node.op in _ONNX:
            form = _ONNX[node.op], {}
        elif node.op == "hardsigmoid":
            form = "HardSigmoid", {"alpha": 1 / 6, "beta": 0.5}
        elif node.op == "hardswish":  # the runtime would expand HardSwish into unnamed nodes
            x = e.read(node.first)
            if e.standard:
                return e.op("HardSwish", x, main=True)
            return e.op("Mul", x, e.op("HardSigmoid", x, alpha=1 / 6, beta=0.5), main=True)
        elif node.op == "gelu":
            form = "Gelu", {"approximate": node.args["approximate"]}
        elif node.op == "leaky_relu":
            form = "LeakyRelu", {"alpha": float(node.args["negative_slope"])}
        elif node.op == "rsqrt":
            return e.op("Reciprocal", e.op("Sqrt", e.read(node.first, node.dtype)))
        elif node.op in ("pow", "square"):
            values = node.first, node.args.get("exponent", 2)
            return e.op("Pow", *(e.read(value, node.dtype) for value in values), main=True)
        if form is None:
            return None
        return e.op(form[0], e.read(node.first, node.dtype), main=True, **form[1])


class Table(Unary):
    """An 8-bit input has 256 values, so the result is a table, whoever computes it."""

    names: ClassVar[tuple[str, ...]] = (
        "tanh", "hardsigmoid", "hardswish", "gelu", "mish", "elu", "selu", "celu", "softplus",
        "abs",
    )  # fmt: skip
    role = Role.TABLE

    def refusal(self, node: Node, graph: Graph) -> str | None:
        return "its options are tensors" if len(node.inputs) > 1 else None

    def window(self, node: Node) -> Bounds:
        return _WINDOWS.get(node.op, UNBOUNDED)

    def function(self, node: Node) -> Callable[[Tensor], Tensor]:
        return lambda x: call(node, node.args | {"self": x})

    def integer(self, node: Node, graph: Graph, encodings: Encodings) -> IntegerKernel:
        grid = encodings.inputs[0]
        function = encodings.approximation or self.function(node)
        exact = function(grid.dequantize(integer.all_codes(grid)).double())
        table = encodings.engine.tabulate(exact, encodings.out)
        return lambda codes: integer.look_up(table, codes, [grid])


class Sigmoid(Table):
    names = ("sigmoid",)
    role = Role.ARITHMETIC
    kernel = "sigmoid"
    inert = False


class LeakyRelu(Table):
    names = ("leaky_relu",)
    role = Role.ARITHMETIC
    kernel = "leaky_relu"
    inert = False

    def facts(self, node: Node, graph: Graph, lanes: int) -> dict[str, Any]:
        return {"slope": node.args["negative_slope"]}

    def keeps_channels(self, node: Node, graph: Graph) -> bool:
        return True


class PRelu(Operator):
    """In integers, its slopes are 8 bits with one power-of-two scale."""

    names = ("prelu",)
    role = Role.ARITHMETIC
    kernel = "prelu"
    elementwise = True
    inert = True

    def refusal(self, node: Node, graph: Graph) -> str | None:
        return None if graph.is_constant(node.args["weight"]) else "its slope depends on the input"

    def _slopes(self, node: Node, encodings: Encodings) -> tuple[Tensor, Grid]:
        slopes = encodings.constants(node.args["weight"])
        fmt = Format(8, "symmetric", power_of_two=True)
        scale, low, high = map(float, fit(*torch.aminmax(slopes), fmt))
        grid = Grid.of(scale, low, high, fmt)
        return grid.quantize(slopes).view([-1] + [1] * (node.rank - 2) if node.rank else []), grid

    def integer(self, node: Node, graph: Graph, encodings: Encodings) -> IntegerKernel:
        codes, grid = self._slopes(node, encodings)
        slopes, scale = codes.double() * grid.scale, encodings.inputs[0].scale
        return lambda k: encodings.engine.tabulate(
            torch.where(k[0] < 0, slopes, 1.0) * k[0] * scale, encodings.out
        )

    def emit(self, e: Emitter, node: Node) -> str:
        slopes = (
            e.constants(node.args["weight"]) if e.graph.is_constant(node.args["weight"]) else None
        )
        shape = [-1] + [1] * (node.rank - 2) if node.rank else []
        if slopes is None:
            slope = e.op("Reshape", e.read(node.args["weight"]), e.ints(shape))
        else:
            slope = e.constant(slopes.view(shape), np.float32, node.args["weight"].name)
        return e.op("PRelu", e.read(node.first), slope, main=True)

    def _quantized(self, e: Emitter, node: Node, encodings: Encodings) -> str:
        if not e.standard and max(encodings.inputs[0].storage_bits, encodings.out.storage_bits) > 8:
            return self.emit(e, node)  # it runs in float, slopes and all
        codes, grid = self._slopes(node, encodings)
        slope = e.quantized_constant(codes, grid, encodings.inputs[0], f"{e.scope}.weight")
        return e.op("PRelu", e.read(node.first), slope, main=True)

    def emit_integer(self, e: Emitter, node: Node, encodings: Encodings) -> str:
        return e.quantize(self._quantized(e, node, encodings), encodings.out)

    def emit_standard(self, e: StandardEmitter, node: Node, encodings: Encodings) -> str:
        return e.finish(self._quantized(e, node, encodings), encodings.output)
