"""What a bias of 16 bits does to each layer, for one training step."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from bittrue.numerics.formats import MIN_SCALE
from bittrue.numerics.levels import Levels
from bittrue.quantized import importer_rules
from bittrue.quantized.layers import Layer


class NarrowBias(NamedTuple):
    floor: Tensor  # of the weight's scale
    error: Tensor  # what rounding and saturation add to the bias


def narrow_biases(shared: tuple[Any, ...], grids: Levels) -> tuple[Levels, dict[str, NarrowBias]]:
    """`shared` are a `Layer`'s arguments after its step, and `grids` those of all activations,
    which come back as coarse as the biases need.
    """
    plan, _, quantizers, *_ = shared
    layers = [
        (Layer(step, *shared), quantizers.grid_index[plan.producers[step.operands[0]].grid])
        for step in plan.layers.values()
        if step.operands and plan.bias_bits(step) == 16
    ]
    with torch.no_grad():
        scales, signed = grids.scale.clone(), grids.low < 0
        for layer, row in layers:
            if importer_rules.grid_that_gives_way(layer.step, plan):
                scales[row] = scales[row].maximum(importer_rules.finest_input(layer, signed[row]))
        clips = quantizers.current_clips()
        found = {x.step.name: _narrowed(x, clips, scales[row], signed[row]) for x, row in layers}
    return grids._replace(scale=torch.where(scales > grids.scale, scales, grids.scale)), found


def _narrowed(layer: Layer, clips: Tensor, source: Tensor, signed: Tensor) -> NarrowBias:
    bias, per_channel = layer.bias().to(clips), layer.format.per_channel
    floor = bias.abs() / (source * importer_rules.largest_narrow_bias(signed))
    floor = floor if per_channel else floor.amax(0, keepdim=True)
    floor = (floor * (layer.plan.hardware.bias_overflow != "saturate")).clamp(min=MIN_SCALE)
    unit = layer.levels(clips, floor).scale * source
    return NarrowBias(
        floor, importer_rules.narrow_bias(bias / unit, signed, per_channel) * unit - bias
    )
