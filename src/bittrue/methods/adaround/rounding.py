"""A weight whose elements each learn to round down or up: Nagel and others, arXiv 2004.10568."""

from torch import Tensor

from bittrue.ir.types import Weight
from bittrue.numerics import blocks
from bittrue.numerics.hadamard_rotation import turned
from bittrue.quantized.layers import Layer, rows_like

_STRETCH = 0.1  # the sigmoid passes 0 and 1 by this, and so reaches them
_NEAR = 0.45  # of a step


class SoftWeight:
    """`choice` is what is learned. It starts so that rounding gives the codes of `deployed`."""

    def __init__(self, layer: Layer, deployed: Weight) -> None:
        self._layer, fmt, raw = layer, layer.format, layer.raw
        self._step = rows_like(deployed.scale, raw)
        low, high = deployed.type.low, deployed.type.high
        if deployed.blocks:
            self._step = self._step * blocks.spread(deployed.blocks.scale, raw, fmt.block)
            low, high = deployed.blocks.low, deployed.blocks.high
        codes = (deployed.real / self._step).round()
        # The other choice is the next code toward the float weight.
        start = codes + (layer.weight / self._step - codes).clamp(-_NEAR, _NEAR)
        self._floor = start.floor().clamp(low, high - 1)
        self.choice = (
            ((start - self._floor).clamp(0.01, 0.99) + _STRETCH) / (1 + 2 * _STRETCH)
        ).logit()
        self._is_live = layer.gain.abs() > 1e-20
        # Zeros of a pruned weight stay as they are.
        self.units = () if layer.rotation > 1 or raw.all() else (raw != 0,)
        for kept in self.units:
            self.choice = self.choice.where(kept, self.choice.sign() * 10)

    def _share(self) -> Tensor:
        return (self.choice.sigmoid() * (1 + 2 * _STRETCH) - _STRETCH).clamp(0, 1)

    def _unfolded(self, share: Tensor) -> Tensor:
        layer = self._layer
        weight = turned((self._floor + share) * self._step, layer.rotation)
        return (weight / layer.gain.where(self._is_live, 1.0)).where(self._is_live, layer.raw)

    def soft(self) -> Tensor:
        """In the units of the layer's own weight."""
        return self._unfolded(self._share())

    def hard(self) -> Tensor:
        return self._unfolded((self.choice > 0).float())

    def pull(self, sharpness: float) -> Tensor:
        """The gradient of the penalty `1 - |2 * share - 1| ** sharpness`, for each element."""
        side = 2 * self._share() - 1
        slope = (sigmoid := self.choice.sigmoid()) * (1 - sigmoid) * (1 + 2 * _STRETCH)
        pull = -2 * sharpness * side.sign() * side.abs() ** (sharpness - 1) * slope
        return pull * (side.abs() < 1)
