"""`adaround`: each block learns its rounding, ranges and biases, to give the float block's results.

A block is given what the quantized blocks before it produce. It starts from the solution of
`reconstruction`, and so needs hundreds of steps where the published method takes thousands.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bittrue.calibration.corrections import note_weights
from bittrue.graph.float_run import FloatRun, detached
from bittrue.lowering.integers import OneLayer
from bittrue.methods.adam import Adam, Leaf, check_steps
from bittrue.methods.adaround.rounding import SoftWeight
from bittrue.methods.blocks import Block, blocks_of, distance
from bittrue.methods.judging import Judge
from bittrue.methods.method import Method
from bittrue.methods.reconstruction import THOROUGH, reconstruct
from bittrue.methods.samples import Sample, collect, merged, restorer, undone_on_error
from bittrue.methods.spreads import range_leaf, result_spreads
from bittrue.model.host import needs_float64
from bittrue.model.quantized_model import QuantizedModel, unwrap
from bittrue.quantized.grids import as_grids
from bittrue.terminal import progress as progress_bar
from bittrue.training.program import TrainingProgram
from bittrue.training.soft_run import Coins, SoftRun

_PASSES, _FEWEST_STEPS, _MOST_STEPS = 30, 100, 1000
_PRODUCTS = 2e12  # of all steps' forward passes, on a CPU
_ONE_IN = 8  # batches is held back, to tell whether a block has gained
_JUDGED = 32  # batches, or up to twice as many, tell whether the whole model has gained
_WARM_UP, _SHARPNESS = 0.2, (20.0, 2.0)  # as published
_HARD_FROM = 0.85  # of the steps. Ranges and biases then adapt to the final codes
_PULL = 0.5, 50.0  # the penalty's first and last weight, over the size of the loss's gradient
_TRAVEL, _FASTEST, _RAMP = 100.0, 0.35, 10  # the choices' rate: times the steps; at most; its start
_BIAS_RATE, _RANGE_TRAVEL = 0.03, 0.5


@needs_float64
def adaround(
    qmodel: QuantizedModel, data: Any, *, steps: int | None = None, progress: bool | None = None
) -> None:
    """Learn whether to round each weight up or down, and the ranges and biases, block by block.

    This is AdaRound, on blocks as in BRECQ and with activations rounded at random as in QDrop.
    `steps` is the number of gradient steps for each block. By default it is from 100 to 1,000, by
    the amount of data and the size of the model. Learning starts from weights that are rounded
    layer by layer, and those are kept if it brings the outputs no nearer to float's.
    """
    qmodel = unwrap(qmodel, "adaround")
    qmodel.simulation.require_calibration("adaround")
    check_steps(steps)
    with undone_on_error(qmodel):
        reconstruct(qmodel, samples := collect(qmodel, data, progress), THOROUGH, progress)
        judge = Judge(qmodel, samples[:: max(len(samples) // _JUDGED, 1)])
        restore, before = restorer(qmodel), judge()
        learn_blocks(qmodel, samples, steps, progress)
        if judge() < before:  # each block gained, but the outputs did not
            restore()
        qmodel.quality = None


class AdaRound(Method):
    name = "adaround"

    def run(self) -> None:
        learn_blocks(self.qmodel, self.job.fitting, None, self.job.progress)


@dataclass
class _Cursor:
    """One batch, held at the start of a block in the quantized model and at its end in float."""

    sample: Sample
    given: dict[str, Any]
    exact: dict[str, Any]


def _usual_steps(qmodel: QuantizedModel, samples: list[Sample]) -> int:
    simulation, graph = qmodel.simulation, qmodel.simulation.graph
    layers = (layer for layer in simulation.layers() if layer.step.has_bias)
    products = sum(math.prod(x.node.example) * x.raw.shape[1:].numel() for x in layers)
    times = samples[0].inputs[0].numel() / math.prod(graph[graph.inputs[0]].example)
    allowed = _PRODUCTS / (products * times + 1) if simulation.device.type == "cpu" else math.inf
    return int(max(min(_PASSES * len(samples), _MOST_STEPS, allowed), _FEWEST_STEPS))


def learn_blocks(
    qmodel: QuantizedModel, samples: list[Sample], steps: int | None, progress: bool | None
) -> None:
    usual = Counter(id(sample.graph) for sample in samples).most_common(1)[0][0]
    samples = merged(qmodel, [sample for sample in samples if id(sample.graph) == usual])
    graph, quantizers = samples[0].graph, qmodel.quantizers
    steps, mode = steps or _usual_steps(qmodel, samples), quantizers.mode
    inputs = [dict(zip(graph.inputs, sample.inputs, strict=True)) for sample in samples]
    cursors = [_Cursor(sample, x, x) for sample, x in zip(samples, inputs, strict=True)]
    blocks, qmodel.quality = blocks_of(qmodel.plan, graph), None
    quantizers.set_mode("learned")
    with progress_bar("Learning blocks", len(blocks) * steps, progress) as advance:
        spreads = result_spreads(qmodel, samples)
        for block in blocks:
            _Learner(qmodel, block, cursors, spreads).run(steps, advance)
    quantizers.set_mode(mode)
    note_weights(quantizers, qmodel.simulation.layers())


class _Learner:
    def __init__(
        self, qmodel: QuantizedModel, block: Block, cursors: list[_Cursor], spreads: Tensor
    ) -> None:
        simulation, self._block = qmodel.simulation, block
        self._qmodel, self._cursors, self._quantizers = qmodel, cursors, qmodel.quantizers
        bound = simulation.bound(cursors[0].sample.graph)
        self._program = TrainingProgram(bound, qmodel.quantizers, block.layers)
        self._held = cursors[::-_ONE_IN]
        self._fitting = [x for x in cursors if all(x is not y for y in self._held)] or cursors
        self._spreads = spreads
        for cursor in cursors:
            self._advance_float(cursor)
        run, uses = self._run(cursors[0], {}), Counter(step.weight for step in qmodel.plan.steps)
        grids, clips = as_grids(qmodel.plan, run.resolved.grids), qmodel.quantizers.current_clips()
        self._layers = [x for x in run.layers.values() if x.step.has_bias]
        # A pair of 8-bit weights must not grow past what x86 kernels can add.
        self._soft = {
            layer.key: SoftWeight(layer, OneLayer(layer, grids).weight(clips))
            for layer in self._layers
            if uses[layer.key] == 1 and not qmodel.plan.weights[layer.key].paired
            if layer.operator.weight(layer.node)
        }

    def _advance_float(self, cursor: _Cursor) -> None:
        block, sample = self._block, cursor.sample
        run = FloatRun(sample.graph, self._qmodel.model, sample.inputs, True, detached)
        run.values = dict(cursor.exact)
        for node in block.nodes:
            run.advance(node)
        cursor.exact = {
            k: x for k, x in run.values.items() if k in block.live or k in block.results
        }

    def _run(
        self, cursor: _Cursor, weights: Mapping[str, Tensor], coins: Coins | None = None
    ) -> SoftRun:
        parts = self._program, self._qmodel.model, self._quantizers
        return SoftRun(*parts, cursor.sample.inputs, weights, coins)

    def _loss(
        self, cursor: _Cursor, weights: Mapping[str, Tensor], coins: Coins | None = None
    ) -> Tensor:
        """The sum of each result's noise as a share of its signal."""
        values = self._run(cursor, weights, coins).through(self._block.nodes, cursor.given)
        pairs = ((cursor.exact[name], values[name]) for name in self._block.results)
        terms = [term for pair in pairs for term in distance(*pair, cursor.sample.tokens)]
        return sum(terms, self._quantizers.ranges.new_zeros(()))

    def _held_loss(self, weights: Mapping[str, Tensor]) -> float:
        return sum(float(self._loss(cursor, weights)) for cursor in self._held)

    def run(self, steps: int, advance: Callable[[], None]) -> None:
        quantizers = self._quantizers
        saved = quantizers.bias_offset.clone(), quantizers.range_gain.clone()
        before = self._held_loss({})
        self._descend(steps, advance)
        hard = {key: weight.hard() for key, weight in self._soft.items()}
        if self._held_loss(hard) < before:
            for layer in (layer for layer in self._layers if layer.key in hard):
                quantizers.set_offset(layer.key, hard[layer.key] - layer.raw)
        else:
            quantizers.bias_offset.copy_(saved[0])
            quantizers.range_gain.copy_(saved[1])
        for cursor in self._cursors:
            values = self._run(cursor, {}).through(self._block.nodes, cursor.given)
            cursor.given = {name: x for name, x in values.items() if name in self._block.live}

    def _descend(self, steps: int, advance: Callable[[], None]) -> None:
        quantizers, soft, coins = self._quantizers, list(self._soft.values()), Coins()
        units = torch.zeros_like(quantizers.bias_offset)
        for span in (quantizers.bias_spans[layer.step.name] for layer in self._layers):
            units[span] = self._spreads[span]
        others = Leaf(quantizers.bias_offset, (units,)), range_leaf(self._qmodel)
        adam = Adam([*(Leaf(weight.choice, weight.units) for weight in soft), *others])
        order, sizes = list[int](), list[Tensor]()
        for step in range(steps):
            order = order or torch.randperm(len(self._fitting)).tolist()
            share = (step / steps - _WARM_UP) / (_HARD_FROM - _WARM_UP)
            is_hard = share >= 1
            with adam.recording():
                weights = {key: w.hard() if is_hard else w.soft() for key, w in self._soft.items()}
                loss = self._loss(self._fitting[order.pop()], weights, None if is_hard else coins)
                gradients = [g.nan_to_num(0.0, 0.0, 0.0) for g in adam.gradients(loss)]
            if 0 < share < 1:
                sizes = sizes or [gradient.square().mean().sqrt() for gradient in gradients]
                sharpness = _SHARPNESS[0] + share * (_SHARPNESS[1] - _SHARPNESS[0])
                factor = _PULL[0] ** (1 - share) * _PULL[1] ** share
                for weight, gradient, size in zip(soft, gradients, sizes, strict=False):
                    gradient.addcmul_(weight.pull(sharpness), size, value=factor)
            rate = min(_TRAVEL / steps, _FASTEST) * min((step + 1) / _RAMP, 1) * (not is_hard)
            decay = min((1 - step / steps) / (1 - _HARD_FROM), 1)
            noise = float(loss.nan_to_num(0.0).clamp(max=1)) ** 0.5
            others_rates = _BIAS_RATE * noise * decay, _RANGE_TRAVEL / max(steps, 100) * decay
            adam.step(gradients, [*[rate] * len(soft), *others_rates])
            advance()
