"""What rounding a layer's weight would add to the energy of the outputs' error."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from bittrue.methods.sensitivity import ChannelStatistics
from bittrue.numerics import blocks
from bittrue.numerics.hadamard_rotation import turn_weight
from bittrue.numerics.levels import fit
from bittrue.numerics.ranges import choose_weight_clip, row_extremes
from bittrue.quantized.layers import Layer


def weight_harm(
    layer: Layer, bits: int, measured: ChannelStatistics, least: Tensor | None = None
) -> float:
    """The output error energy that this layer's weights add at a width, and with `least` scales."""
    fmt, rows = replace(layer.format, bits=bits), layer.weight.flatten(1)
    clip = 1.0 if fmt.block else choose_weight_clip(rows, fmt)
    low, high = row_extremes(rows, fmt.per_channel)
    scale, first, last = (part[:, None] for part in fit(low * clip, high * clip, fmt))
    scale = scale if least is None else scale.maximum(least.view(-1, 1))
    steps = (rows / scale).view(layer.weight.shape)
    if fmt.block:
        codes = blocks.rounded(steps, blocks.multipliers(steps, fmt), fmt).flatten(1)
    else:
        codes = steps.flatten(1).round().clamp(first, last)
    error = turn_weight((codes * scale - rows).view(layer.weight.shape), layer.rotation)
    error = torch.where(layer.gain != 0, error / layer.gain, 0).square()
    axis = layer.operator.channel_axis(layer.node)
    power = measured.power.get((layer.source, axis))
    harm = measured.harm.get((layer.step.last_folded, axis))
    if power is None or harm is None:
        return 0.0
    per_row = (error * layer.by_input_channel(power.to(error))).flatten(1).sum(1).cpu()
    return float((per_row * layer.affine[0] ** 2 * harm).sum())


def left_by_rounding(layer: Layer, rows: int) -> float:
    """Roughly the share of a weight's harm that second-order rounding leaves.

    It needs many input vectors for each column, which a wide layer on a small map does not get.
    """
    positions = math.prod(layer.node.example[1:]) / len(layer.raw)
    doubt = 2 * layer.raw[0].numel() / (rows * positions)
    return 0.1 + 0.9 * doubt / (1 + doubt)
