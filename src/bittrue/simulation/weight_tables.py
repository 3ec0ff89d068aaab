"""The levels of every weight for one training step, in the units of the unfolded weight."""

from collections import defaultdict

import torch
from torch import Tensor

from bittrue.numerics.fake_quant import level_table
from bittrue.numerics.formats import MIN_SCALE, Format, Levels, fit
from bittrue.simulation.layers import Layer
from bittrue.simulation.quantizers import Quantizers


def weight_tables(layers: list[Layer], quantizers: Quantizers) -> dict[str, Tensor]:
    """Per layer, a `level_table` with a row for each output channel."""
    clips = quantizers.current_clips()
    by_format: dict[Format, list[Layer]] = defaultdict(list)
    for layer in layers:
        by_format[layer.format].append(layer)
    tables: dict[str, Tensor] = {}
    for fmt, group in by_format.items():
        counts = [len(layer.raw) for layer in group]
        least, greatest = torch.cat([_row_extremes(layer) for layer in group], 1)
        gain = torch.cat([layer.row_gain for layer in group])
        low, high = torch.aminmax(torch.stack([least * gain, greatest * gain]), dim=0)
        spans = [quantizers.clip_spans[layer.key] for layer in group]
        rows = torch.cat(
            [torch.arange(s.start, s.stop).expand(n) for s, n in zip(spans, counts, strict=True)]
        )
        if not fmt.per_channel:
            low = torch.cat([part.amin().expand(len(part)) for part in low.split(counts)])
            high = torch.cat([part.amax().expand(len(part)) for part in high.split(counts)])
        rows = rows.to(clips.device)
        (low, high), clip = quantizers.covered(rows, low, high), clips[rows]
        scale, first, last = fit(low * clip, high * clip, fmt)
        # A channel that its gamma has switched off gives the same output for any weights. It
        # keeps a grid of its own, so that its statistics stay sound and gamma can recover.
        size = torch.maximum(-least, greatest)
        live = gain.abs() * size > 1e-4 * scale.detach()
        own = (size / torch.maximum(last, -first).detach()).clamp(min=MIN_SCALE)
        own = torch.where(size > 0, own, scale.detach() / gain.abs().clamp(min=1.0))
        scale = torch.where(live, scale / torch.where(live, gain, 1.0), own)
        parts = level_table(Levels(scale, first, last)).split(counts)
        tables |= {layer.step.name: part for layer, part in zip(group, parts, strict=True)}
    return tables


def _row_extremes(layer: Layer) -> Tensor:
    weight = layer.raw
    if layer.input_factors:
        weight = weight / layer.by_input_channel(layer.input_factors[0])
    axes = list(range(1, weight.dim()))
    return torch.stack([weight.amin(axes), weight.amax(axes)])
