"""What planning, simulation and export ask of an operator."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor

from bittrue.capture.graph import Graph, Node, Ref
from bittrue.numerics import integer
from bittrue.numerics.engines import ENGINES, Engine
from bittrue.numerics.formats import UNBOUNDED, Bounds, Format, Grid

if TYPE_CHECKING:
    from bittrue.operators.emitter import Emitter
    from bittrue.operators.standard_emitter import StandardEmitter

IntegerKernel = Callable[[list[Tensor]], Tensor]


class Role(enum.Enum):
    WEIGHTED = "integer kernel with integer weights"
    LOOKUP = "integer table, float result"
    ARITHMETIC = "integer kernel"
    MOVE = "moves the integer codes"
    CLAMP = "fused into the layer before it, or clamps the codes"
    TABLE = "float kernel between two grids, exact"
    RECURRENT = "integer products at each time step, gates from a table"
    SENSITIVE = "float, with the elementwise operations around it"
    FLOAT = "float"


@dataclass(frozen=True)
class IntegerWeight:
    """A deployed weight, laid out (output channels, ...), with batch norm folded in."""

    name: str
    codes: Tensor  # centred, as float32
    scale: Tensor  # (channels,) or (1,)
    zero_point: int  # nonzero only for the asymmetric scheme
    format: Format

    @property
    def real(self) -> Tensor:
        return self.codes * self.scale.view(-1, *[1] * (self.codes.dim() - 1))


@dataclass(frozen=True)
class Encodings:
    """All the numbers that one integer operation needs."""

    inputs: list[Grid]
    output: Grid | None  # None: the result is the scaled accumulator, in float
    constants: Callable[[Any], Any]
    weight: IntegerWeight | None = None
    bias: Tensor | None = None  # int32
    bias_shift: int | None = None  # set if the bias is 8 bits, shifted left by this much
    engine: Engine = ENGINES["onnxruntime"]
    approximation: Callable[[Tensor], Tensor] | None = None  # the device's form of a function

    @property
    def out(self) -> Grid:
        assert self.output is not None
        return self.output


@dataclass(frozen=True)
class Affine:
    """`operand * gain + shift` with constants that vary along `axis` at most."""

    operand: str
    axis: int | None
    # From the constants' values to (gain, shift), each a float64 vector or scalar.
    coefficients: Callable[[Callable[[Any], Any]], tuple[Any, Any]]


class Operator:
    """The defaults describe a float operation that PyTorch's own ONNX exporter translates."""

    names: ClassVar[tuple[str, ...]] = ()
    role: ClassVar[Role] = Role.FLOAT
    kernel: ClassVar[str | None] = None  # the entry of `Target.integer_ops` that it needs
    elementwise: ClassVar[bool] = False
    # Its result may hold huge stand-ins for minus infinity, which must never set a range.
    masks: ClassVar[bool] = False
    # ONNX Runtime never turns it into an integer kernel on its own initiative.
    inert: ClassVar[bool] = False
    # Its integer result is taken to be its true result, rounded; so it needs no `integer`.
    rounds_once: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        for name in vars(cls).get("names", ()):
            REGISTRY[name] = cls()

    def operands(self, node: Node, graph: Graph) -> list[str]:
        """The arguments that an integer kernel reads as codes."""
        return [node.first.name] if node.args and isinstance(node.first, Ref) else []

    def family(self, node: Node, graph: Graph) -> str:
        """What target files call this use of the operator."""
        return self.kernel or node.op

    def facts(self, node: Node, graph: Graph, lanes: int) -> dict[str, Any]:
        """What a target's limits test. The device takes `lanes` channels at a time."""
        return {}

    def refusal(self, node: Node, graph: Graph) -> str | None:
        """Why this use of the operator cannot run in integers."""
        return None

    def affine(self, node: Node, graph: Graph) -> Affine | None:
        return None

    def keeps_channels(self, node: Node, graph: Graph) -> bool:
        """Whether scaling each index of axis 1 in its operands scales its result alike."""
        return False

    def depends_on_layout(self, node: Node) -> bool:
        """Whether PyTorch gives another result for a channels-last input."""
        return node.op == "as_strided"

    def bounds(self, node: Node) -> Bounds:
        """The real limits of a clamp."""
        return UNBOUNDED

    def window(self, node: Node) -> Bounds:
        """The interval of inputs outside which the result hardly changes."""
        return UNBOUNDED

    def function(self, node: Node) -> Callable[[Tensor], Tensor] | None:
        """For a function of one variable whose last bit may differ between libraries: itself."""
        return None

    def is_portable(
        self,
        node: Node,
        graph: Graph,
        inputs: list[Grid],
        out: Grid,
        constants: Callable[[Any], Any],
    ) -> bool:
        """Whether ONNX Runtime gives the same codes for these grids on every CPU."""
        function = self.function(node)
        return function is None or not integer.near_tie(function, inputs[0], out)

    def integer(self, node: Node, graph: Graph, encodings: Encodings) -> IntegerKernel:
        raise NotImplementedError

    def emit(self, e: Emitter, node: Node) -> str | list[str] | None:
        """Add the float form, or for a move the form on codes. None defers to PyTorch."""
        return None

    def emit_integer(self, e: Emitter, node: Node, encodings: Encodings) -> str:
        """Add the form that the runtime fuses into an integer kernel, and return its codes."""
        return e.quantize(e.result(node), encodings.out)

    def emit_standard(self, e: StandardEmitter, node: Node, encodings: Encodings) -> str:
        """Likewise for a vendor's compiler: a float operator between DQ and Q nodes."""
        return e.finish(e.result(node), encodings.output)


REGISTRY: dict[str, Operator] = {}
_UNKNOWN = Operator()


def operator_for(node: Node) -> Operator:
    return REGISTRY.get(node.op, _UNKNOWN)


def per_axis(value: Any, count: int) -> list[Any]:
    """A stride, padding or similar, which ATen allows to be given once for all axes."""
    values = list(value) if isinstance(value, list | tuple) else [value]
    return values * count if len(values) == 1 else values
