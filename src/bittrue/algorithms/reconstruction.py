"""`adaround` and `correct_bias`: fitting each layer, in order, to the float model's output.

A layer is given the codes that the quantized layers before it really produce, so it also makes up
for their errors.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bittrue.algorithms.samples import Sample, changed, collect, logits_alone, undone_on_error
from bittrue.algorithms.second_order import Curvature
from bittrue.capture.execution import FloatRun
from bittrue.execution import Interpreter
from bittrue.lowering import Lowering
from bittrue.lowering.passes import ADD_STAGES
from bittrue.numerics import blocks, pairs
from bittrue.numerics.formats import MIN_SCALE, Levels
from bittrue.numerics.rounding import rounded_by_token
from bittrue.planning import Step
from bittrue.planning.blocks import vocabulary
from bittrue.simulation.model import QuantizedModel, unwrap
from bittrue.simulation.padding import without_padding
from bittrue.simulation.state import corrections
from bittrue.simulation.state.deployment import (
    integer_weight,
    numbers_of,
    smallest_scale,
    weight_levels,
)
from bittrue.simulation.state.layers import Layer
from bittrue.terminal import progress as progress_bar

# A covariance with more columns than this takes gigabytes; such a layer keeps nearest rounding.
MAX_COLUMNS = 10_000
_BAND = 576
_FAR_OFF = 4.0


@dataclass(frozen=True)
class Rounding:
    patches: int  # the most input vectors to take for one layer
    clips: int  # how many weight ranges to try
    sweeps: int


QUICK = Rounding(patches=20_000, clips=3, sweeps=0)
THOROUGH = Rounding(patches=80_000, clips=7, sweeps=2)


def adaround(qmodel: QuantizedModel, data: Any, *, progress: bool | None = None) -> None:
    """Choose each weight's integer, its range and the biases by layer reconstruction."""
    _run(unwrap(qmodel, "adaround"), data, THOROUGH, "adaround", progress)


def correct_bias(qmodel: QuantizedModel, data: Any, *, progress: bool | None = None) -> None:
    """Shift each bias so that its channel's mean equals the float model's."""
    _run(unwrap(qmodel, "correct_bias"), data, None, "correct_bias", progress)


def _run(
    qmodel: QuantizedModel, data: Any, rounding: Rounding | None, name: str, progress: bool | None
) -> None:
    qmodel.simulation.require_calibration(name)
    with undone_on_error(qmodel):
        reconstruct(qmodel, collect(qmodel, data, progress), rounding, progress)


class _Lowered:
    """One graph's program, whose stages are made again as their weights change."""

    def __init__(self, lowering: Lowering) -> None:
        self._lowering, self.interpreter = lowering, Interpreter(lowering.program(probes=True))
        self.stages = {stage.name: stage for stage in self.interpreter.program.stages}

    def update(self, updated: Step) -> None:
        for step in self._lowering.steps:
            if step.name in (updated.name, updated.within):
                self.stages[step.name] = self._lowering.stage(step)


class _Cursor:
    """One sample, held part of the way through both the float and the integer model."""

    def __init__(self, qmodel: QuantizedModel, lowered: _Lowered, sample: Sample) -> None:
        program = lowered.interpreter.program
        self._lowered, self.values = lowered, lowered.interpreter.start(sample.inputs)
        self._tokens = sample.tokens
        self.reference = FloatRun(sample.graph, qmodel.model, sample.inputs)
        self._stages = list(zip(lowered.stages, program.dead_after, strict=True))[::-1]
        self._nodes = list(zip(sample.graph, sample.graph.dead_after, strict=True))[::-1]

    def reach(self, step: Step) -> bool:
        """Run up to `step`, if this sample's graph has it."""
        if step.name not in self._lowered.stages:
            return False
        while self._stages[-1][0] != step.name:
            earlier, dead = self._stages.pop()
            self._lowered.interpreter.advance(self._lowered.stages[earlier].ops, self.values)
            self.values.forget(dead)
        while self._nodes[-1][0].name != step.name:
            node, dead = self._nodes.pop()
            self.reference.advance(node)
            for name in dead:
                del self.reference.values[name]
        return True

    def inputs(self, layer: Layer) -> tuple[Tensor, Tensor]:
        """The layer's float and quantized input, both in the units of its deployed weight."""
        stage, source = self._lowered.stages[layer.step.name], self.reference.graph[layer.step.name]
        name = layer.step.operands[0] if layer.step.operands else source.first.name
        exact = layer.deployed_input(self.reference.values[name])
        if bits := layer.step.token_bits:
            read = stage.ops[0].inputs[0]
            given = rounded_by_token(layer.deployed_input(self.values.real(read)), bits)
        else:
            given = self.values.real(stage.operands[0])
        if not (layer.graph.spelling and layer.node.op == "linear"):
            return exact, given
        exact, given = (without_padding(x, self._tokens) for x in (exact, given))
        # A few tokens hold huge values. Making up for their errors would harm all the others.
        errors = (exact - given).norm(dim=-1, keepdim=True)
        return torch.where(errors > _FAR_OFF * errors.median(), given, exact), given


def reconstruct(
    qmodel: QuantizedModel, samples: list[Sample], rounding: Rounding | None, progress: bool | None
) -> None:
    plan, graph, quantizers = qmodel.plan, qmodel.simulation.graph, qmodel.quantizers
    deployment = qmodel.simulation.take_deployment()  # which is updated as we go
    passes = [name for name in qmodel.simulation.passes if name not in ADD_STAGES]
    samples = changed(samples, logits_alone)
    graphs = {id(sample.graph): sample.graph for sample in samples}
    lowered = {key: _Lowered(Lowering(deployment, g, passes)) for key, g in graphs.items()}

    def start() -> list[_Cursor]:
        return [_Cursor(qmodel, lowered[id(sample.graph)], sample) for sample in samples]

    cursors, uses = start(), Counter(step.weight for step in plan.steps)
    steps = [
        s for s in plan.layers.values() if s.has_bias and not (s.within and uses[s.weight] > 1)
    ]
    # A head's rows are many times those of all other layers, and at 8 bits it gains nothing.
    spared = {
        n for n in vocabulary(graph) & plan.layers.keys() if deployment.weight_of(n).type.bits >= 8
    }
    steps = [step for step in steps if step.name not in spared]
    with progress_bar(
        "Rounding weights" if rounding else "Correcting biases", len(steps), progress
    ) as advance:
        for step in steps:
            layer = Layer(step, plan, graph, quantizers, deployment.constants)
            present = [cursor for cursor in cursors if cursor.reach(step)]
            weight = deployment.weight_of(step.name)
            if present and rounding and uses[step.weight] == 1:
                floor = smallest_scale(layer, deployment.grids) if step.operands else MIN_SCALE
                levels = partial(weight_levels, layer, min_scale=floor, grids=deployment.grids)
                _round_weight(layer, present, rounding, levels)
                layer = Layer(step, plan, graph, quantizers, deployment.constants)
                weight = integer_weight(layer, quantizers.current_clips(), floor, deployment.grids)
            if present:
                _correct_bias(layer, present, weight.real)
                deployment.numbers[step.name] = numbers_of(
                    step, plan, deployment.grids, layer, weight
                )
                for each in lowered.values():
                    each.update(step)
            if step.within:  # its recurrence has run already, with the old weights
                cursors = start()
            advance()
    corrections.note_weights(quantizers, qmodel.simulation.layers())


def _correct_bias(layer: Layer, cursors: list[_Cursor], quantized: Tensor) -> None:
    operator, node, count = layer.operator, layer.node, 0
    total = quantized.new_zeros(())
    axis = operator.channel_axis(node)
    for cursor in cursors:
        # The layer is linear, so its mean output is its output for the mean input.
        exact, given = cursor.inputs(layer)
        others = list(range(exact.dim() - 1)) if node.op == "linear" else [0]
        rows = exact.numel()
        exact, given = (x.mean(others, keepdim=True) if others else x for x in (exact, given))
        error = operator.apply(node, exact, layer.weight) - operator.apply(node, given, quantized)
        total = (
            total
            + error.movedim(-1 if node.op == "linear" else axis, 0)
            .reshape(len(quantized), -1)
            .mean(1)
            * rows
        )
        count += rows
    offset = total / count / (layer.output_factors[0] if layer.output_factors else 1)
    layer.quantizers.bias_offset[layer.quantizers.bias_spans[layer.step.name]] = offset


def _moments(layer: Layer, cursors: list[_Cursor], most: int) -> tuple[Tensor, Tensor, int] | None:
    """The covariance of the quantized input vectors, and theirs with the error that they cause."""
    operator, shape = layer.operator, layer.weight.shape
    weight = layer.weight.reshape(operator.groups(layer.node), -1, shape[1:].numel())
    covariance = weight.new_zeros(len(weight), weight.shape[2], weight.shape[2])
    cross, count, centre, total = torch.zeros_like(weight.mT), 0, None, weight.new_zeros(())
    for cursor in cursors:
        exact, given = cursor.inputs(layer)
        seed, pair = int(torch.randint(2**31, ())), []
        for x in (given, exact - given):
            torch.default_generator.manual_seed(seed)  # the same positions of both
            pair.append(operator.patches(layer.node, x, shape, max(most // len(cursors), 1)))
        vectors, errors = pair
        if vectors is None or errors is None:
            return None
        # Bias correction removes the mean. Taking off an estimate first keeps float32 sums sound.
        centre = vectors.mean(1, keepdim=True) if centre is None else centre
        vectors, missing = vectors - centre, errors @ weight.mT
        for start in range(0, vectors.shape[2], _BAND):  # the upper half is enough
            rows = slice(start, start + _BAND)
            covariance[:, rows, start:].baddbmm_(vectors[..., rows].mT, vectors[..., start:])
        cross.baddbmm_(vectors.mT, missing)
        total = total + torch.cat([vectors, missing], 2).sum(1, keepdim=True)
        count += vectors.shape[1]
    sums, missed = total.split([weight.shape[2], weight.shape[1]], 2)
    covariance = covariance.triu() + covariance.triu(1).mT
    covariance.baddbmm_(sums.mT, sums, alpha=-1 / count)
    covariance.diagonal(dim1=1, dim2=2).clamp_(min=0)
    return covariance / count, (cross - sums.mT @ missed / count) / count, count


def _multipliers(layer: Layer, weight: Tensor, levels: Levels) -> Tensor | None:
    """That of each element's block, for a weight of (groups, rows, columns)."""
    if not (fmt := layer.format).block:
        return None
    steps = (weight / levels.scale[..., None]).view(-1, *layer.weight.shape[1:])
    each = blocks.spread(blocks.multipliers(steps, fmt), steps, fmt.block)
    return each.expand_as(steps).reshape(weight.shape)


def _unpruned(layer: Layer, like: Tensor) -> Tensor | None:
    """False for each weight that is zero, if any is. A rotation leaves none."""
    return None if layer.rotation > 1 or layer.raw.all() else (layer.raw != 0).reshape(like.shape)


def _round_weight(
    layer: Layer, cursors: list[_Cursor], rounding: Rounding, levels_at: Callable[[Tensor], Levels]
) -> None:
    quantizers, fmt, columns = layer.quantizers, layer.format, layer.weight.shape[1:].numel()
    moments = _moments(layer, cursors, rounding.patches) if columns <= MAX_COLUMNS else None
    if moments is None or moments[2] < 2:
        return
    covariance, cross, count = moments
    # The fewer vectors a column has, the less their covariance is trusted.
    paired = layer.plan.weights[layer.key].paired and not quantizers.is_frozen(layer.key)
    partners = pairs.partners(layer.weight.shape) if paired else None
    curvature = Curvature(covariance, 0.01 + 0.7 * columns / count, partners)
    weight = layer.weight.reshape(len(covariance), -1, columns)
    # Least squares undoes earlier layers' errors, but also fits these samples' noise, so only a
    # share of it is taken: more where the errors are large.
    weight = weight + (0.9 if fmt.bits <= 4 else 0.65) * curvature.solve(cross).mT
    if not weight.isfinite().all():
        return
    smallest = 0.9 if fmt.bits >= 8 else 0.7 if fmt.bits >= 6 else 0.5 if fmt.bits >= 4 else 0.3
    smallest *= 1 if fmt.per_channel else 0.6
    shares = torch.linspace(
        1,
        smallest,
        rounding.clips * (1 if fmt.bits >= 8 and fmt.per_channel else 2),
        device=weight.device,
    )
    if fmt.block:  # blocks clip by themselves, so these only give other multipliers to try
        shares = torch.linspace(1, 0.85, rounding.clips, device=weight.device)
    if fmt.power_of_two:
        shares = 0.5 ** torch.arange(3, device=weight.device)
    if quantizers.is_frozen(layer.key):
        shares = shares[:1]
    span = quantizers.clip_spans[layer.key]
    clips = shares[:, None].expand(-1, span.stop - span.start)
    if paired:  # from room for every pair, down to a grid on which the largest ones give way
        room = pairs.headroom(weight.reshape(layer.weight.shape), fmt)
        clips = room ** torch.linspace(1, 0.3, len(shares), device=room.device)[:, None]
    options, every = [], torch.ones_like(quantizers.weight_clip)
    for clip in clips:
        every[span] = clip
        options.append(torch.stack(levels_at(every)).expand(3, len(layer.weight)))
    # All candidate ranges are rounded at once, as further rows.
    stacked = torch.stack(options, 1).view(3, len(shares), len(weight), -1).transpose(1, 2)
    tried, levels = weight.repeat(1, len(shares), 1), Levels(*stacked.flatten(2))
    kept = _unpruned(layer, weight)
    masks = None if kept is None else kept.repeat(1, len(shares), 1)
    codes, loss = curvature.round(tried, levels, _multipliers(layer, tried, levels), masks)
    loss = loss.view(len(weight), len(shares), -1)
    best = (
        loss.argmin(1, keepdim=True)
        if fmt.per_channel
        else loss.sum((0, 2)).argmin().expand_as(loss[:, :1])
    )
    levels = Levels(*stacked.take_along_dim(best[None], 2).squeeze(2))
    codes = codes.reshape(*loss.shape, columns).take_along_dim(best[..., None], 1).squeeze(1)
    if rounding.sweeps:
        each = _multipliers(layer, weight, levels)
        codes = curvature.polish(weight, codes, levels, rounding.sweeps, each, kept)
    quantizers.weight_clip[span] = clips.gather(0, best.reshape(1, -1)[:, : clips.shape[1]])[0]
    quantizers.weight_gain[span] = 0
    rounded = (codes * levels.scale[..., None]).reshape(layer.weight.shape)
    quantizers.set_offset(layer.key, layer.unfolded(rounded) - layer.raw)
