"""The operations of a program. `targets.arithmetic` has each device's formulas for them.

An operation's exact result is rounded to its output's type by the device's arithmetic, and clamped
to that type's range. An output without a type is left in float.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import torch.nn.functional as F
from torch import Tensor

from bittrue.ir.geometry import Convolution, Window, epsilon
from bittrue.ir.types import Grid, QType, Weight
from bittrue.ir.values import AtenCall, Value, map_refs
from bittrue.numerics.formats import UNBOUNDED, Bounds
from bittrue.numerics.levels import as_float32


@dataclass(frozen=True)
class Approximation:
    """A device's own formula: a `function` of the input, or a `gain` on the usual result."""

    note: str
    function: Callable[[Tensor], Tensor] | None = None
    gain: Callable[[Tensor | None], float] | None = None  # given the input, or for the example


@dataclass(frozen=True, eq=False, kw_only=True)
class Op:
    inputs: tuple[Value, ...]
    output: Value
    # The float operation that it stands for. An argument that is codes means their real values.
    aten: AtenCall | None = None
    in_float: bool = False  # the runtime has no integer kernel this wide, and makes that call
    contiguous: bool = False  # that call's result depends on its first argument's layout
    approximation: Approximation | None = None
    activation: "FloatOp | None" = None  # applied before the result is rounded
    bounds: Bounds = UNBOUNDED  # the real limits of fused clamps, which the type has already
    limits: tuple[Tensor | None, Tensor | None] = (None, None)  # narrower ones, in codes by channel

    @property
    def call(self) -> AtenCall:
        assert self.aten is not None
        return self.aten

    def reading(self, *inputs: Value) -> Self:
        """The same operation on other inputs."""
        others = dict(zip(self.inputs, inputs, strict=True))
        aten = self.aten and replace(
            self.aten, args=map_refs(self.aten.args, lambda value: others.get(value, value))
        )
        return replace(self, inputs=inputs, aten=aten)


@dataclass(frozen=True, eq=False)
class FloatOp(Op):
    """Whatever stays float. With `weight`, the call's weight is the real values of that one."""

    partly: bool = False  # some of its tensors are quantized, and others by request are not
    weight: Weight | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Exact(FloatOp):
    """Its call by the formula in `ir.exact`, which gives the same bits on every machine."""

    index_bits: int  # of the formula's table, if it has one


@dataclass(frozen=True, eq=False)
class Quantize(Op):
    """Rounds `(x - shift) * gain`, where smoothing has set these factors."""

    factors: tuple[Tensor, Tensor] | None = None  # gain and shift


class Bytes(Op):
    """A uint8 tensor as the codes of a grid from 0 to 255."""


class Dequantize(Op):
    pass


class Convert(Op):
    """The same values in another type, for a kernel that takes only that one."""


@dataclass(frozen=True, eq=False)
class Byte(Op):
    """One byte of a stored 16-bit code. The real values of the two add up to the code's."""

    high: bool


@dataclass(frozen=True, eq=False)
class Weighted(Op):
    """Sums products of codes, and adds the bias, which counts in input times weight scale."""

    weight: Weight
    bias: Tensor | None  # int32
    bias_shift: int | None  # set if the bias is 8 bits, shifted left by this much
    # Its codes go to a float kernel as whole numbers. No sum passes 2 ** 24, so none is rounded.
    in_whole_floats: bool = field(default=False, kw_only=True)
    channel_axis: ClassVar[int] = 1

    @property
    def unit(self) -> Tensor:
        return self.weight.scale * self.inputs[0].grid.scale

    @property
    def real_bias(self) -> Tensor:
        return self.unit * (0 if self.bias is None else self.bias)

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        raise NotImplementedError


class Linear(Weighted):
    channel_axis = -1

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        return F.linear(x, weight)


class ChannelScale(Weighted):
    """One weight for each channel."""

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        return x * weight.view(-1, *[1] * (self.output.rank - 2))


@dataclass(frozen=True, eq=False)
class Conv(Weighted):
    geometry: Convolution

    @property
    def is_depthwise(self) -> bool:
        groups = self.geometry.groups
        return groups > 1 and self.weight.codes.shape[:2] == (groups, 1)

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.geometry.convolve(x, weight)


@dataclass(frozen=True, eq=False)
class ConvTranspose(Weighted):
    geometry: Convolution

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.geometry.convolve_transposed(x, weight)


@dataclass(frozen=True, eq=False)
class Lookup(Op):
    """Rows of an integer table."""

    weight: Weight
    factors: tuple[Tensor, Tensor] | None = None  # the first undoes a tied layer's smoothing
    rotation: int | None = None  # that layer's, which is undone too

    @property
    def gain(self) -> Tensor | float | None:
        """What multiplies the rows in the end."""
        gain = self.factors and self.factors[0]
        return (
            gain if self.rotation is None else (1.0 if gain is None else gain) * self.rotation**-0.5
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class TokenLinear(Op):
    """A linear layer from float to float, which puts each token on a grid of its own.

    Its input becomes `(x - shift) * gain`, and is then turned. `ir.per_token` has the formula.
    """

    weight: Weight
    offset: Tensor | None  # the bias, in float32
    factors: tuple[Tensor, Tensor] | None
    rotation: int  # how many neighbouring channels are turned together
    bits: int


@dataclass(frozen=True, eq=False, kw_only=True)
class TokenProduct(Op):
    """Attention's product of float queries or shares with the codes of keys or values."""

    gain: Tensor | None  # by which those were multiplied before they were rounded


class Append(Op):
    """The stored codes of earlier tokens and then the new ones', along the last axis but one."""


class Load(Op):
    """The codes that `Store` gave at an earlier step."""


class Store(Op):
    """Codes as plain integers of their storage type, for a cache that the caller keeps."""


@dataclass(frozen=True, eq=False)
class MatMul(Op):
    shares: bool = False  # each row of the first factor is a softmax, and so adds up to one

    @property
    def unit(self) -> float:
        return as_float32(self.inputs[0].grid.scale * self.inputs[1].grid.scale)

    @property
    def fits_floats(self) -> bool:
        """Whether every partial sum is below 2 ** 24, in rows of up to 2 ** 16."""
        left, right = (x.grid for x in self.inputs)
        return self.shares and left.scale >= 2.0**-15 and right.bits <= 8


@dataclass(frozen=True, eq=False)
class Binary(Op):
    """Of two inputs, or of one and `scalar`."""

    scalar: float | None


def scalar_grid(value: float) -> Grid:
    """A grid whose only code is exactly this value."""
    code = (value > 0) - (value < 0)
    return QType(as_float32(abs(value)) or 1.0, int(code < 0), code, code)


class Add(Binary):
    pass


@dataclass(frozen=True, eq=False)
class Mul(Binary):
    silu_of: int | None = None  # the input whose sigmoid the other one is


@dataclass(frozen=True, eq=False)
class Concat(Op):
    """Each input is rescaled. Into a float output, each keeps its own scale."""

    axis: int


class Rescale(Op):
    """Moves codes to another grid, whose range may clamp them."""


class Clamp(Op):
    """Narrows the range of codes, on the same grid."""


class Fence(Op):
    """Changes nothing, and keeps a compiler from fusing its two sides."""


class Move(Op):
    """Its call, on the codes themselves: it only rearranges them, or picks some."""


@dataclass(frozen=True, eq=False)
class Piece(Move):
    """A slice of the last axis, which is cut into pieces of these widths."""

    widths: tuple[int, ...]
    index: int


class Table(Op):
    """A function of one variable, worked out for each code of the input."""

    @property
    def function(self) -> Callable[[Tensor], Tensor]:
        return (self.approximation and self.approximation.function) or self.call.of


@dataclass(frozen=True, eq=False)
class PRelu(Op):
    slopes: Weight


@dataclass(frozen=True, eq=False)
class AveragePool(Op):
    window: Window


@dataclass(frozen=True, eq=False)
class Mean(Op):
    axes: list[int]
    keep: bool  # whether those axes stay, with the size 1


class Softmax(Op):
    """A score that its call does not keep counts as the lowest code, and gives zero."""

    @property
    def keep(self) -> Value | None:
        return self.call.args.get("keep")


@dataclass(frozen=True, eq=False)
class Norm(Op):
    """A layer or RMS norm over the last axis: the true result, rounded once."""

    gains: Weight
    bias: Tensor | None  # int32, which counts in the gains' scale over BIAS_PARTS
    BIAS_PARTS: ClassVar[int] = 2**12

    @property
    def centres(self) -> bool:
        return self.call.op == "layer_norm"

    @property
    def eps(self) -> float:
        return float(epsilon(self.call))


class Resize(Op):
    """The true result of its call, a linear interpolation, rounded once."""


@dataclass(frozen=True, eq=False)
class Scan(Op):
    """A recurrence, whose call names the inputs. docs/models.md gives its time step."""

    hidden: Linear
    projection: Linear | None
    cell: Grid | None  # None: an LSTM's cell state stays float
