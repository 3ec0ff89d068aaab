"""Rounding weights, and `correct_bias`: fitting each layer, in order, to the float model's output.

A layer is given the codes that the quantized layers before it really produce, so it also makes up
for their errors.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from bittrue.calibration import corrections
from bittrue.calibration.folded_run import FoldedRun, Folding
from bittrue.execution import Interpreter
from bittrue.lowering import Lowering
from bittrue.lowering.integers import OneLayer
from bittrue.lowering.passes import ADD_STAGES
from bittrue.methods.gptq import Curvature
from bittrue.methods.method import Method
from bittrue.methods.moments import Inputs, moments
from bittrue.methods.parking import Parking
from bittrue.methods.samples import Sample, changed, collect, logits_alone, undone_on_error
from bittrue.model.host import needs_float64
from bittrue.model.padding import without_padding
from bittrue.model.quantized_model import QuantizedModel, unwrap
from bittrue.numerics import blocks, pairs
from bittrue.numerics.levels import Levels
from bittrue.numerics.rounding import rounded_by_token
from bittrue.planning import Step
from bittrue.planning.blocks import vocabulary
from bittrue.quantized.layers import Layer
from bittrue.terminal import progress as progress_bar

_FAR_OFF = 4.0
_WHOLE_BYTES = 2**28  # of all samples in one run, above which their tensors are held as halves


@dataclass(frozen=True)
class Rounding:
    patches: int  # the most input vectors to take for one layer
    clips: int  # how many weight ranges to try
    sweeps: int


QUICK = Rounding(patches=20_000, clips=3, sweeps=0)
THOROUGH = Rounding(patches=80_000, clips=7, sweeps=2)


@needs_float64
def correct_bias(qmodel: QuantizedModel, data: Any, *, progress: bool | None = None) -> None:
    """Shift each bias so that its channel's mean equals the float model's."""
    qmodel = unwrap(qmodel, "correct_bias")
    qmodel.simulation.require_calibration("correct_bias")
    with undone_on_error(qmodel):
        reconstruct(qmodel, collect(qmodel, data, progress), None, progress)


class RoundWeights(Method):
    name = "round_weights"
    rounding: ClassVar[Rounding | None] = QUICK

    def applies(self) -> bool:
        return not self.job.is_ample

    def run(self) -> None:
        reconstruct(self.qmodel, self.job.fitting, self.rounding, self.job.progress)


class RefineWeights(RoundWeights):
    name, rounding = "refine_weights", THOROUGH


class CorrectBias(RoundWeights):
    name, rounding = "correct_bias", None

    def applies(self) -> bool:
        """Rounding corrects the biases as it goes."""
        return not len(self.qmodel.quantizers.weight_offset)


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

    def __init__(self, folding: Folding, lowered: _Lowered, sample: Sample, allowed: float) -> None:
        program = lowered.interpreter.program
        self._lowered, self.values = lowered, lowered.interpreter.start(sample.inputs)
        self._tokens = sample.tokens
        self.reference = FoldedRun(folding, sample.graph, sample.inputs)
        self._stages = list(zip(lowered.stages, program.dead_after, strict=True))[::-1]
        self._nodes = list(zip(sample.graph, sample.graph.dead_after, strict=True))[::-1]
        kept = {*sample.graph.inputs, *sample.graph.known}
        self._parkings = [
            Parking(x, kept, allowed) for x in (self.values.held, self.reference.values)
        ]

    @contextmanager
    def _awake(self) -> Iterator[None]:
        with self._parkings[0].awake(), self._parkings[1].awake():
            yield

    def reach(self, step: Step) -> bool:
        """Run up to `step`, if this sample's graph has it."""
        if step.name not in self._lowered.stages:
            return False
        with self._awake():
            self._advance(step)
        return True

    def _advance(self, step: Step) -> None:
        while self._stages[-1][0] != step.name:
            earlier, dead = self._stages.pop()
            self._lowered.interpreter.advance(self._lowered.stages[earlier].ops, self.values)
            self.values.forget(dead)
        while self._nodes[-1][0].name != step.name:
            node, dead = self._nodes.pop()
            self.reference.advance(node)
            for name in dead:
                del self.reference.values[name]

    def inputs(self, layer: Layer) -> tuple[Tensor, Tensor]:
        """The layer's float and quantized input, both in the units of its deployed weight."""
        with self._awake():
            return self._inputs(layer)

    def _inputs(self, layer: Layer) -> tuple[Tensor, Tensor]:
        stage, source = self._lowered.stages[layer.step.name], self.reference.graph[layer.step.name]
        name = layer.step.operands[0] if layer.step.operands else source.first.name
        exact = layer.deployed_input(self.reference.values[name])
        if bits := layer.step.token_bits:
            read = stage.ops[0].inputs[0]
            given = rounded_by_token(layer.deployed_input(self.values.real(read)), bits)
        else:
            given = self.values.real(stage.operands[0])
        if not (layer.graph.is_transformer and layer.node.op == "linear"):
            return exact, given
        exact, given = (without_padding(x, self._tokens) for x in (exact, given))
        # A few tokens hold huge values. Making up for their errors would harm all the others.
        errors = (exact - given).norm(dim=-1, keepdim=True)
        return torch.where(errors > _FAR_OFF * errors.median(), given, exact), given


def reconstruct(
    qmodel: QuantizedModel, samples: list[Sample], rounding: Rounding | None, progress: bool | None
) -> None:
    plan, graph, quantizers = qmodel.plan, qmodel.simulation.graph, qmodel.quantizers
    qmodel.quality = None
    deployment = qmodel.simulation.take_deployment()  # which is updated as we go
    passes = [name for name in qmodel.simulation.passes if name not in ADD_STAGES]
    samples = changed(samples, logits_alone)
    graphs = {id(sample.graph): qmodel.simulation.bound(sample.graph) for sample in samples}
    lowered = {key: _Lowered(Lowering(deployment, g, passes)) for key, g in graphs.items()}

    folding = Folding(qmodel.simulation)

    def start() -> list[_Cursor]:
        allowed = _WHOLE_BYTES / len(samples)
        return [_Cursor(folding, lowered[id(x.graph)], x, allowed) for x in samples]

    cursors, uses = start(), Counter(step.weight for step in plan.steps)
    # One time step says too little about a bias that all of them share.
    steps = [s for s in plan.layers.values() if s.has_bias and not s.repeats]
    steps = [step for step in steps if not (step.within and uses[step.weight] > 1)]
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
            weight, inputs = deployment.weight_of(step.name), _Means(layer, present)
            if present and rounding and uses[step.weight] == 1:
                _round_weight(layer, inputs, rounding, OneLayer(layer, deployment.grids).levels)
                weight = OneLayer(layer, deployment.grids).weight(quantizers.current_clips())
            if present:
                inputs.correct_bias(weight.real)
                deployment.numbers[step.name] = OneLayer(layer, deployment.grids).numbers(weight)
                for each in lowered.values():
                    each.update(step)
            if step.within:  # its recurrence has run already, with the old weights
                cursors = start()
            advance()
    corrections.note_weights(quantizers, qmodel.simulation.layers())


class _Means:
    """Passes on a layer's inputs, and keeps their means for bias correction."""

    def __init__(self, layer: Layer, cursors: list[_Cursor]) -> None:
        self._layer, self.samples = layer, len(cursors)
        self._pending, self._rows = iter(cursors), Counter[torch.Size]()
        self._sums: dict[torch.Size, Tensor] = {}

    def __iter__(self) -> Iterator[Inputs]:
        for cursor in self._pending:
            pair = cursor.inputs(self._layer)
            flat = [
                x.reshape(-1, x.shape[-1]) if self._layer.node.op == "linear" else x for x in pair
            ]
            shape = flat[0].shape[1:]
            self._sums[shape] = self._sums.get(shape, 0) + torch.stack(
                [x.movedim(1, -1).sum(0) for x in flat]
            )
            self._rows[shape] += len(flat[0])
            yield pair

    def correct_bias(self, quantized: Tensor) -> None:
        """The layer is linear, so its mean output is its output for the mean input."""
        deque(self, 0)
        layer, total, count = self._layer, quantized.new_zeros(()), 0
        apply = partial(layer.operator.apply, layer.node)
        for shape, sums in self._sums.items():
            exact, given = sums.movedim(-1, 1).split(1)
            error = apply(exact, layer.weight) - apply(given, quantized)
            total = total + error.reshape(len(quantized), -1).mean(1) * shape.numel()
            count += self._rows[shape] * shape.numel()
        offset = total / max(count, 1) / (layer.output_factors[0] if layer.output_factors else 1)
        layer.quantizers.bias_offset[layer.quantizers.bias_spans[layer.step.name]] = offset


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
    layer: Layer, inputs: _Means, rounding: Rounding, levels_at: Callable[[Tensor], Levels]
) -> None:
    quantizers, fmt, columns = layer.quantizers, layer.format, layer.weight.shape[1:].numel()
    if not (found := moments(layer, inputs, inputs.samples, rounding.patches)):
        return
    covariance, cross, count = found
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
    if layer.step.operands and layer.plan.bias_bits(layer.step) == 16:
        inputs.correct_bias(weight.reshape(layer.weight.shape))  # which limits the weight's scale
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
        quantizers.paired[span] = 0  # which goes by the weights that are about to be replaced
        finest = pairs.finest_scale(pairs.largest_pairs(weight.reshape(layer.weight.shape)))
        room = (finest / levels_at(torch.ones_like(quantizers.weight_clip)).scale).clamp(min=1)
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
    quantizers.weight_gain[span], quantizers.paired[span] = 0, paired
    rounded = (codes * levels.scale[..., None]).reshape(layer.weight.shape)
    quantizers.set_offset(layer.key, layer.unfolded(rounded) - layer.raw)
