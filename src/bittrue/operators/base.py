"""What planning and lowering ask of an operator."""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from bittrue.graph.float_run import Constants
from bittrue.graph.nodes import Graph, Node
from bittrue.ir.ops import Op
from bittrue.ir.types import Grid
from bittrue.ir.values import Ref
from bittrue.numerics.formats import UNBOUNDED, Bounds
from bittrue.targets.arithmetic import integer

Maker = Callable[..., Op]


class Role(enum.Enum):
    WEIGHTED = "integer kernel with integer weights"
    LOOKUP = "integer table, float result"
    ARITHMETIC = "integer kernel"
    MOVE = "moves the integers"
    CLAMP = "fused into the layer before it, or clamps the integers"
    TABLE = "float kernel between two quantized tensors, exact"
    RECURRENT = "integer products at each time step, gates from a table"
    SENSITIVE = "float, with the elementwise operations around it"
    FLOAT = "float"


@dataclass(frozen=True)
class Affine:
    """`operand * gain + shift` with constants that vary along `axis` at most."""

    operand: str
    axis: int | None
    # From the constants' values to (gain, shift), each a float64 vector or scalar.
    coefficients: Callable[[Callable[[Any], Any]], tuple[Any, Any]]


class Operator:
    """The defaults describe an operation that stays float."""

    names: ClassVar[tuple[str, ...]] = ()
    role: ClassVar[Role] = Role.FLOAT
    kernel: ClassVar[str | None] = None  # the entry of `Target.integer_ops` that it needs
    elementwise: ClassVar[bool] = False
    # Its result may hold huge stand-ins for minus infinity, which must never set a range.
    masks: ClassVar[bool] = False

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

    def carrier(self, node: Node, graph: Graph) -> str | None:
        """The one operand of which that holds, if the others stay as they are."""
        return None

    def channel_starts(self, node: Node, graph: Graph) -> list[int]:
        """If it joins or cuts axis 1: the index of its result at which each operand starts."""
        return []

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

    def as_deployed(self, args: Mapping[str, Any]) -> dict[str, Tensor]:
        """Those of its arguments that `lower` rounds by itself, rounded straight through."""
        return {}

    def is_portable(
        self, node: Node, graph: Graph, inputs: list[Grid], out: Grid, constants: Constants
    ) -> bool:
        """Whether ONNX Runtime gives the same codes for these grids on every CPU."""
        function = self.function(node)
        return function is None or not integer.near_tie(function, inputs[0], out)

    def lower(self, node: Node, graph: Graph, operands: list[str], constants: Constants) -> Maker:
        """The integer operation, as a function of the fields that all operations share."""
        raise NotImplementedError


REGISTRY: dict[str, Operator] = {}
_UNKNOWN = Operator()


def operator_for(node: Node) -> Operator:
    return REGISTRY.get(node.op, _UNKNOWN)
