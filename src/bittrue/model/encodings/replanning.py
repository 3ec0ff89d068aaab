"""Changing a model's options, and keeping the ranges that still apply."""

import torch

from bittrue.model.simulation import Simulation
from bittrue.planning import Options, Plan
from bittrue.planning.per_token import with_zeros_kept
from bittrue.planning.scalings import tied_sets
from bittrue.planning.sharing import returned_concats
from bittrue.planning.weight_ranges import full_range, narrowed
from bittrue.planning.widening import widened
from bittrue.quantized.quantizers import Quantizers


@torch.no_grad()
def replan(simulation: Simulation, options: Options) -> None:
    options.check(simulation.target)
    old_sets = tied_sets(simulation.plan, simulation.graph)
    if options.split_gates != simulation.setup.options.split_gates:
        simulation.take_graph(simulation.rewritten(simulation.target, options))
    plan = simulation.planned(options)
    plan = narrowed(plan, simulation.target, but=full_range(simulation.plan, simulation.target))
    wide, free = simulation.plan.widened, set(simulation.free_to_widen(plan, options))
    free.update(step.grid or "" for step in returned_concats(plan, simulation.graph))
    plan = widened(plan, simulation.target, wide & free)
    plan = with_zeros_kept(plan, {key for key, w in simulation.plan.weights.items() if w.pruned})
    old_plan, old = simulation.plan, simulation.quantizers
    simulation.adopt(options, plan)
    new = simulation.quantizers
    new.learning.copy_(old.learning)
    new.tracking.copy_(old.tracking)
    new.recentring.copy_(old.recentring)
    if old.frozen is not None:
        new.pins()
    lost = _carry_scalings(old_plan, old, plan, new, old_sets)
    _carry_ranges(old_plan, old, plan, new, lost)
    _carry_weights(old_plan, old, plan, new, lost)
    had_ranges = bool(old.calibrated or old.ranges.any())
    new.calibrated.fill_(had_ranges and bool(new.current_ranges().any(1).all()))
    for name in ("range_gain", "weight_gain"):  # an optimizer may hold them
        held, fresh = getattr(old, name), getattr(new, name)
        if held.numel() != fresh.numel() and not old.batches:  # it has no state for them yet
            held.data, held.grad = fresh.data, None
        if held.numel() == fresh.numel():
            setattr(new, name, held.zero_())


def _carry_scalings(
    old_plan: Plan, old: Quantizers, plan: Plan, new: Quantizers, sets: list[list[str]]
) -> set[str]:
    """Returns the scalings that were in use, and that the new plan cannot keep."""

    def members(source: Plan, key: str) -> list[str]:
        return [s.name for s in source.steps if key in (s.reads_scaled, s.writes_scaled)]

    lost: set[str] = set()
    for keys in sets:
        if all(k in plan.scalings and members(plan, k) == members(old_plan, k) for k in keys):
            for span, was in ((new.scaling_spans[k], old.scaling_spans[k]) for k in keys):
                new.scaling[:, span] = old.scaling[:, was]
                new.channel_ranges[:, span] = old.channel_ranges[:, was]
        elif any(map(old.factors, keys)):
            lost.update(keys)
    return lost


def _carry_ranges(
    old_plan: Plan, old: Quantizers, plan: Plan, new: Quantizers, lost: set[str]
) -> None:
    ranges = old.current_ranges()
    for key, grid in plan.grids.items():
        held = [*grid.nodes, *(step.output for step in plan.steps if step.grid == key)]
        sources = [old_plan.producers[n].grid or "" for n in held if n in old_plan.producers]
        if sources and old_plan.grids[sources[0]].scaling not in lost:
            index, source = new.grid_index[key], old.grid_index[sources[0]]
            new.ranges[index] = ranges[source]
            if old.frozen is not None:
                new.pins()[0][index] = old.frozen[source]


def _carry_weights(
    old_plan: Plan, old: Quantizers, plan: Plan, new: Quantizers, lost: set[str]
) -> None:
    clips = old.current_clips()
    for name, step in plan.layers.items():
        before = old_plan.layers.get(name)
        if before is None or before.folded != step.folded:
            continue
        key, source = step.weight or "", before.weight or ""
        formats = plan.weights[key].format, old_plan.weights[source].format
        if formats[0].per_channel != formats[1].per_channel or lost & {
            before.reads_scaled,
            before.writes_scaled,
        }:
            continue
        span, was = new.clip_spans[key], old.clip_spans[source]
        if old.frozen is not None:
            for ours, theirs in zip(new.pins()[1:], old.pins()[1:], strict=True):
                ours[..., span] = theirs[..., was]
        if formats[0] == formats[1]:
            new.weight_clip[span], new.paired[span] = clips[was], old.paired[was]
            new.bias_offset[new.bias_spans[name]] = old.bias_offset[old.bias_spans[name]]
            rows = [list(each.layers).index(name) for each in (plan, old_plan)]
            new.corrected_weights[rows[0]] = old.corrected_weights[rows[1]]
            if (offset := old.offset(source)) is not None:
                new.set_offset(key, offset)
