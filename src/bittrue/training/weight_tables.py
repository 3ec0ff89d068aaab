"""The resolved levels of every weight, in the units of the unfolded weight that training rounds."""

import torch
from torch import Tensor

from bittrue.numerics import blocks
from bittrue.numerics.fake_quant import fake_quantize, level_table
from bittrue.numerics.formats import MIN_SCALE, Format, Rounding
from bittrue.numerics.levels import Levels
from bittrue.numerics.rounding import round_to_integer, straight_through
from bittrue.quantized.layers import rows_like
from bittrue.quantized.resolve import Resolved


def weight_tables(resolved: Resolved, device: torch.device) -> dict[str, Tensor]:
    """Per layer, a `level_table` with a row for each output channel."""
    (scale, first, last), measured = resolved.weights, resolved.measured
    gain, size, channels = measured.gain, measured.size, measured.channels
    # A channel that its gamma has switched off gives the same output for any weights. It
    # keeps a grid of its own, so that its statistics stay sound and gamma can recover.
    live = gain.abs() * size > 1e-4 * scale.detach()
    own = (size / torch.maximum(last, -first).detach()).clamp(min=MIN_SCALE)
    own = torch.where(size > 0, own, scale.detach() / gain.abs().clamp(min=1.0))
    scale = torch.where(live, scale / torch.where(live, gain, 1.0), own)
    parts = level_table(Levels(scale, first, last)).to(device).split(channels.counts)
    return dict(zip(channels.spans, parts, strict=False))


def fake_quantize_weight(
    weight: Tensor, table: Tensor, fmt: Format, rounding: Rounding
) -> tuple[Tensor, Tensor]:
    """As `fake_quantize`. A weight in blocks has the gradients of its channels' finer grids."""
    fine, reach = fake_quantize(weight, table, rounding)
    if not fmt.block:
        return fine, reach
    with torch.no_grad():
        scale = rows_like(table[:, 0], weight)
        steps = weight.float() / scale
        each = blocks.spread(blocks.multipliers(steps, fmt), steps, fmt.block)
        half = 2 ** (fmt.bits - 1)
        coarse = round_to_integer(steps / each, rounding).clamp_(-half, half - 1) * each * scale
    return straight_through(coarse.to(fine.dtype), fine), reach
