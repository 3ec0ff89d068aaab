"""The resolved levels of every weight, in the units of the unfolded weight that training rounds."""

import torch
from torch import Tensor

from bittrue.numerics.fake_quant import level_table
from bittrue.numerics.formats import MIN_SCALE
from bittrue.numerics.levels import Levels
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
