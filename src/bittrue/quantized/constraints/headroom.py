"""Weight scales at which a layer's bias, and the sum of its products, fit the accumulator."""

import torch
from torch import Tensor

from bittrue.ir.types import QType
from bittrue.numerics.formats import LARGEST_SUM
from bittrue.numerics.levels import Levels
from bittrue.quantized.channels import Channels
from bittrue.quantized.constraints.base import Constraint
from bittrue.quantized.weights import Weights


class Headroom(Constraint):
    def __init__(self, channels: Channels, may_wait: bool) -> None:
        super().__init__(channels, may_wait)
        limits = (self.arithmetic.bias_limit(QType(1.0, 0, 0, 0, b)) for b in channels.source_bits)
        self._limits = list(limits)
        self._limit = channels.each(self._limits)

    def finest(self, grids: Levels, weights: Weights) -> Tensor:
        source = self.channels.source_scale(grids)
        floor = (weights.bias.abs() / (source * self._limit)).float()
        for index, layer in enumerate(weights.layers):
            step, count = layer.step, layer.raw.shape[1:].numel()
            if step.operands and layer.format.bits <= 8:
                is_narrow = self.plan.bias_bits(step) == 16
                if count * 2**7 * 255 > LARGEST_SUM - self._limits[index] * (not is_narrow):
                    span = self.channels.spans[step.name]
                    floor[span] = floor[span].maximum(self._for_sums(index, grids, weights))
        return floor.where(self.channels.reads_codes, 0.0)

    def _for_sums(self, index: int, grids: Levels, weights: Weights) -> Tensor:
        """The finest at which no input overflows. Wider codes go a byte at a time."""
        channels, layer = self.channels, weights.layers[index]
        span, (positive, negative) = channels.spans[layer.step.name], weights.signed_sums(layer)
        if channels.source_bits[index] == 8:
            down = torch.where(channels.source_is_centred(grids), 128, -grids.low[channels.source])
            up, down = 255 - down[span], down[span]
            most = torch.maximum(positive * up + negative * down, positive * down + negative * up)
            most += (weights.bias.abs() / channels.source_scale(grids))[span]
        else:
            most = positive * 255 + negative * 255
        # Rounding adds up to half a step to each weight, but never more than doubles one.
        room = max(LARGEST_SUM - (layer.raw.shape[1:].numel() + 1) * 128, LARGEST_SUM / 2)
        return (most / torch.full_like(most, room)).float()
