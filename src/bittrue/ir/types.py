"""What integer codes stand for."""

from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from bittrue.numerics import blocks
from bittrue.numerics.formats import UNBOUNDED, Bounds, Format, Rounding, Scheme
from bittrue.numerics.levels import as_float32
from bittrue.numerics.rounding import round_to_integer
from bittrue.numerics.rows import spans

Scale = TypeVar("Scale", float, Tensor)


@dataclass(frozen=True)
class QType(Generic[Scale]):
    """A *centred code* k, from `low` to `high`, stands for the real value `scale * k`.

    `block` says how many elements along each leading axis share a scale: () is one scale for the
    tensor, (1,) one for each channel, and (1, 32) one for each 32 inputs of each channel. `scale`
    has an axis for each of those. A file stores `k + zero_point`, or k itself if it is `signed`.
    """

    scale: Scale
    zero_point: int
    low: int
    high: int
    bits: int = 8
    rounding: Rounding = "half_even"
    signed: bool = False
    scheme: Scheme = "symmetric"
    block: tuple[int, ...] = ()

    @property
    def storage_bits(self) -> int:
        return 8 if self.bits <= 8 else 16 if self.bits <= 16 else 32

    @property
    def stored_zero(self) -> int:
        """The zero point that goes with `dtype`."""
        return 0 if self.signed else self.zero_point

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(f"{'int' if self.signed else 'uint'}{self.storage_bits}")

    @property
    def storage_range(self) -> tuple[int, int]:
        """The centred codes that an activation's storage type could hold."""
        return -self.zero_point, 2**self.storage_bits - 1 - self.zero_point

    def _spread(self, like: Tensor) -> Tensor:
        """The scales, shaped to broadcast against a tensor of this type."""
        if not isinstance(scale := self.scale, Tensor):
            # A tensor divisor: CUDA turns division by a Python number into a multiplication.
            return torch.tensor([scale], dtype=torch.float32, device=like.device).squeeze()
        for axis, size in enumerate(self.block):
            if size > 1:
                scale = scale.repeat_interleave(size, axis).narrow(axis, 0, like.shape[axis])
        rest = [1] * (like.dim() - scale.dim())
        return scale.view(*scale.shape, *rest) if self.block else scale.squeeze()

    def quantize(self, x: Tensor) -> Tensor:
        """The centred codes, as whole float32 numbers."""
        steps = x.float() / self._spread(x)
        return round_to_integer(steps, self.rounding).clamp_(self.low, self.high)

    def dequantize(self, codes: Tensor) -> Tensor:
        # Adding zero turns -0.0, which integers cannot hold, into 0.0.
        scale = self._spread(codes) if isinstance(self.scale, Tensor) else self.scale
        return (codes * scale).add_(0.0)

    def unclamped(self) -> "QType[Scale]":
        return replace(self, low=self.storage_range[0], high=self.storage_range[1])

    def widened(self) -> "QType[Scale]":
        """The range of its storage type, in 16 bits."""
        if self.storage_bits == 16:
            return self
        finer = replace(self, scale=self.scale / 256, zero_point=self.zero_point * 256, bits=16)
        return finer.unclamped()

    def within(self, bounds: Bounds) -> "QType[Scale]":
        """This type, clamped as a ReLU or clip with these real bounds would clamp it."""
        if bounds == UNBOUNDED:
            return self
        low, high = self.quantize(torch.tensor(bounds)).tolist()
        return replace(self, low=int(low), high=int(high))

    def __str__(self) -> str:
        scales = torch.as_tensor(self.scale).aminmax()
        scale = "..".join(dict.fromkeys(f"{end:.3g}" for end in scales))
        block = f" per {'x'.join(map(str, self.block))}" if self.block else ""
        return f"q{self.bits}({self.low}..{self.high} * {scale}{block})"


Grid = QType[float]  # an activation's type


def grid_of(scale: float, low: float, high: float, fmt: Format, signed_types: bool = False) -> Grid:
    """With `signed_types`, a file stores codes that are centred on zero as they are."""
    centred = fmt.scheme != "asymmetric" and low < 0
    zero_point = 2 ** (fmt.storage_bits - 1) if centred else -int(low)
    rules = fmt.bits, fmt.rounding, centred and signed_types, fmt.scheme
    return QType(as_float32(scale), zero_point, int(low), int(high), *rules)


@dataclass(frozen=True)
class Weight:
    """Laid out (output channels, input channels of a group, *kernel), with batch norm folded in."""

    name: str
    codes: Tensor  # centred, in an integer type
    type: QType[Tensor]
    # How the codes themselves are stored, in fewer bits with a whole-number scale for each block.
    blocks: QType[Tensor] | None = None

    @classmethod
    def of(cls, name: str, real: Tensor, kind: QType[Tensor]) -> "Weight":
        codes = torch.empty(real.shape, dtype=_narrowest(kind), device=real.device)
        for rows in spans(real):
            part = replace(kind, scale=kind.scale[rows]) if kind.block else kind
            codes[rows] = part.quantize(real[rows])
        return cls(name, codes, kind)

    @classmethod
    def in_blocks(cls, name: str, real: Tensor, kind: QType[Tensor], fmt: Format) -> "Weight":
        steps, half = real.float() / kind._spread(real), 2 ** (fmt.bits - 1)
        chosen, shape = blocks.multipliers(steps, fmt), (1, min(fmt.block, real.shape[1]))
        stored = QType(chosen.byte(), 0, -half, half - 1, fmt.bits, signed=True, block=shape)
        codes = blocks.rounded(steps, chosen, fmt).to(_narrowest(kind)).contiguous()
        return cls(name, codes, kind, stored)

    @property
    def block_type(self) -> QType[Tensor]:
        assert self.blocks is not None
        return self.blocks

    @property
    def packed(self) -> "Weight":
        """What a file holds of a weight in blocks. Its real values are this one's codes."""
        kind = self.block_type
        return Weight.of(self.name, self.codes, replace(kind, scale=kind.scale.float()))

    @property
    def scale(self) -> Tensor:
        return self.type.scale

    @property
    def real(self) -> Tensor:
        return self.type.dequantize(self.codes)

    def __str__(self) -> str:
        stored = f" as {self.blocks}" if self.blocks else ""
        return f"{self.type}{list(self.codes.shape)}{stored}"


def _narrowest(kind: QType[Tensor]) -> torch.dtype:
    fits = [t for t in (torch.int8, torch.int16) if _holds(t, kind.low, kind.high)]
    return [*fits, torch.int32][0]


def _holds(dtype: torch.dtype, low: int, high: int) -> bool:
    return torch.iinfo(dtype).min <= low and high <= torch.iinfo(dtype).max


def weight_type(scale: Tensor, low: int, high: int, fmt: Format) -> QType[Tensor]:
    """`scale` is (channels,) or (1,)."""
    signed, block = fmt.scheme != "asymmetric", (1,) * (len(scale) > 1)
    rules = fmt.code_bits, fmt.rounding, signed, fmt.scheme, block
    return QType(scale, 0 if signed else -low, low, high, *rules)
