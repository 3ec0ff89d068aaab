"""The levels of every weight for one training step, in the units of the unfolded weight."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from bittrue.numerics import blocks, pairs
from bittrue.numerics.device_constants import kept_on_device
from bittrue.numerics.fake_quant import fake_quantize, level_table
from bittrue.numerics.formats import MIN_SCALE, Format, Rounding
from bittrue.numerics.hadamard_rotation import turn_weight
from bittrue.numerics.levels import Levels, fit
from bittrue.numerics.ranges import row_extremes
from bittrue.numerics.rounding import round_to_integer, straight_through
from bittrue.quantized import importer_rules
from bittrue.quantized.layers import Layer, float64_device, rows_like
from bittrue.quantized.quantizers import Quantizers


def weight_tables(
    layers: list[Layer], quantizers: Quantizers, floors: Mapping[str, Tensor], grid_scales: Tensor
) -> dict[str, Tensor]:
    """Per layer, a `level_table` with a row for each output channel. No scale is below `floors`."""
    clips = quantizers.current_clips()
    by_format: dict[Format, list[Layer]] = defaultdict(list)
    for layer in layers:
        by_format[layer.format].append(layer)
    tables: dict[str, Tensor] = {}
    for fmt, group in by_format.items():
        counts = tuple(len(layer.raw) for layer in group)
        lows, highs, largest = zip(*map(_row_extremes, group), strict=True)
        least, greatest = torch.cat(lows), torch.cat(highs)
        gain = torch.cat(_row_gains(group))
        low, high = torch.aminmax(torch.stack([least * gain, greatest * gain]), dim=0)
        starts = tuple(quantizers.clip_spans[layer.key].start for layer in group)
        rows = kept_on_device(_clip_rows, clips.device, starts, counts, fmt.per_channel)
        if not fmt.per_channel:
            low = torch.zeros_like(clips).scatter_reduce_(0, rows, low, "amin")[rows]
            high = torch.zeros_like(clips).scatter_reduce_(0, rows, high, "amax")[rows]
        (low, high), clip = quantizers.covered(rows, low, high), clips.index_select(0, rows)
        floor: Tensor | float = MIN_SCALE
        if floors:
            none = clip.new_full((), MIN_SCALE)
            floor = torch.cat([floors.get(x.step.name, none).expand(len(x.raw)) for x in group])
        if any(layer.plan.weights[layer.key].paired for layer in group):
            finest = pairs.finest_scale(torch.cat(largest) * gain.abs())
            floor = (finest * quantizers.paired.index_select(0, rows).round()).clamp(min=floor)
        scale, first, last = fit(low * clip, high * clip, fmt, floor)
        if any(keys := [importer_rules.multiplier_grids(layer) for layer in group]):
            ends = tuple(tuple(quantizers.grid_index[k] for k in pair or ()) for pair in keys)
            ends_of_rows = kept_on_device(_grid_rows, clips.device, ends, counts)
            plain, peak = Levels(scale, first, last), torch.maximum(-low, high)
            scale, first = _on_multipliers(plain, peak, grid_scales, ends_of_rows)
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


def _grid_rows(ends: tuple[tuple[int, ...], ...], counts: tuple[int, ...]) -> Tensor:
    """(2, rows): the grids before and after each row's layer, or -1 if they do not matter."""
    each = torch.tensor([pair or (-1, -1) for pair in ends])
    return each.repeat_interleave(torch.tensor(counts), 0).T


def _on_multipliers(
    levels: Levels, peak: Tensor, grid_scales: Tensor, ends: Tensor
) -> tuple[Tensor, Tensor]:
    """The scale, straight through, and the first code that the deployed weight will have."""
    with torch.no_grad():
        device, (source, out) = float64_device(peak.device), grid_scales[ends]
        unit = out.to(device).double() / source.to(device).double()
        moved = Levels(*(part.to(device) for part in levels))
        moved = importer_rules.on_multipliers(moved, peak.to(device), MIN_SCALE, unit)
    scale, first = (
        torch.where(ends[0] < 0, old.detach(), new.to(old.device))
        for old, new in zip(levels[:2], moved[:2], strict=True)
    )
    return straight_through(scale, levels.scale), first


def _ones(count: int) -> Tensor:
    return torch.ones(count, dtype=torch.float32)


def _clip_rows(starts: tuple[int, ...], counts: tuple[int, ...], per_channel: bool) -> Tensor:
    spans = zip(starts, counts, strict=True)
    return torch.cat([start + torch.arange(count) * per_channel for start, count in spans])


def _row_extremes(layer: Layer) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's least and greatest weight, and its largest pair if it has any."""

    def as_read(weight: Tensor) -> Tensor:
        if layer.input_factors:
            weight = weight / layer.by_input_channel(layer.input_factors[0])
        return turn_weight(weight.clone(), layer.rotation) if layer.rotation > 1 else weight

    weight = as_read(layer.raw)
    # A row's order does not matter here, so a channels-last weight is read as it lies.
    low, high = row_extremes(
        (weight if weight.is_contiguous() else weight.movedim(1, -1)).flatten(1), True
    )
    if not layer.plan.weights[layer.key].paired:
        return low, high, kept_on_device(torch.zeros, low.device, len(low))
    if (offset := layer.quantizers.offset(layer.key)) is not None:
        weight = as_read(layer.raw + offset.view(weight.shape))
    return low, high, pairs.largest_pairs(weight)


def _row_gains(layers: list[Layer]) -> list[Tensor]:
    """Each layer's `row_gain`. Those with just a batch norm are computed together."""
    together: dict[float, list[int]] = defaultdict(list)
    gains: dict[int, Tensor] = {}
    norms = [[layer.graph[name] for name in layer.step.folded] for layer in layers]
    for index, (layer, folded) in enumerate(zip(layers, norms, strict=True)):
        plain = [node.op for node in folded] == ["batch_norm"] and folded[0].args["weight"]
        if plain and not layer.output_factors:
            together[folded[0].args["eps"]].append(index)
        elif folded or layer.output_factors:
            gains[index] = layer.row_gain
        else:
            gains[index] = kept_on_device(_ones, layer.raw.device, len(layer.raw))
    for eps, indices in together.items():
        gamma, variance = (
            torch.cat([layers[i].constants(norms[i][0].args[key]) for i in indices])
            for key in ("weight", "running_var")
        )
        wide = float64_device(gamma.device)
        gain = 1 / (variance.to(wide).double() + eps).sqrt() * gamma.to(wide)
        parts = gain.float().to(gamma.device).split([len(layers[i].raw) for i in indices])
        gains.update(zip(indices, parts, strict=True))
    return [gains[index] for index in range(len(layers))]
