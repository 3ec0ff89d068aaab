"""Giving 16 bits to the few activations of a transformer that do most of the harm at 8."""

import math
from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bittrue.graph.nodes import Node
from bittrue.methods.isolation import Errors, IsolatedRun
from bittrue.methods.measures import Measures
from bittrue.methods.method import Method
from bittrue.methods.samples import Sample, changed, judged
from bittrue.methods.sensitivity import send_signs_back
from bittrue.model.quantized_model import QuantizedModel
from bittrue.planning import Step
from bittrue.quantized.layers import Layer
from bittrue.terminal import progress as progress_bar

# Widening stops once the activations' noise is this far below the outputs.
GOAL_DB, GOAL_ON_CPU_DB = 26.0, 40.0
# On a CPU a wide input doubles a product's work. It is paid for only if it removes this many
# times the share of the noise that it adds to the work.
# Where there are only a few scores, any noise changes some decisions, and less will do.
LEAST_RETURN, LEAST_RETURN_FOR_SCORES = 3.0, 0.3
_FEW_SCORES = 16
_LEAST_SHARE = 0.01
_MOST_VALUES = 2**22  # in the largest tensors of the samples that are tried, together


def _measured(errors: Errors, sample: Sample, harm: dict[str, float]) -> list[Any]:
    """Float outputs, whose backward pass notes what each grid's error would add to them."""
    layers = errors.layers.values()
    on_grids = (x for x in layers if x.step.operands and x.node.op == "linear")
    smoothed = {x.step.name: x for x in on_grids if x.input_factors}
    inputs = {sample.graph[name].first.name for name in smoothed if name in sample.graph.nodes}
    seen_inputs: dict[str, Tensor] = {}

    def at_grid(name: str, x: Tensor) -> Tensor:
        # A tensor of its own, since others may read `x` without rounding it.
        seen = x.view_as(x) if x.requires_grad else x.detach().requires_grad_()
        seen.register_hook(partial(_note, harm, errors, name, [x.detach()]))
        return seen

    def tap(node: Node, y: Any) -> Any:
        """Smoothing moves a grid's outliers into the weights, which a wide grid would spare."""
        if (layer := smoothed.get(node.name)) and layer.input_factors and y.requires_grad:
            key = errors.plan.producers[layer.step.operands[0]].grid or ""
            x = seen_inputs[node.first.name] - layer.input_factors[1]
            y.register_hook(partial(_note_weight, harm, layer, key, [x]))
        if node.name in inputs:
            seen_inputs[node.name] = y.detach()
        return y

    return IsolatedRun(errors, sample.graph, sample.inputs, {}, tap, at_grid).run()


def _note_weight(
    harm: dict[str, float], layer: Layer, key: str, held: list[Tensor], grad: Tensor
) -> None:
    x, grad = (
        held.pop().square_().reshape(-1, layer.raw.shape[1]),
        grad.square().reshape(-1, len(layer.raw)).nan_to_num(0, 0, 0),
    )

    def noise(gain: Tensor) -> float:
        steps = (layer.raw / gain).abs().amax(1) / 2 ** (layer.format.bits - 1)
        return float((x @ gain.square()) @ (grad @ steps.square())) / 12

    assert layer.input_factors is not None
    gain = layer.input_factors[0]
    harm[key] += noise(gain) - noise(torch.ones_like(gain))


def _note(harm: dict[str, float], errors: Errors, name: str, x: list[Tensor], grad: Tensor) -> None:
    effect = errors.of_activation(name, x.pop()).mul_(grad).nan_to_num_(0, 0, 0)
    harm[errors.plan.producers[name].grid or ""] += float(effect.sum(-1).square().sum())


def _work(step: Step, qmodel: QuantizedModel) -> float:
    """Its multiplications, for the example."""
    graph = qmodel.simulation.graph
    return math.prod(graph[step.name].example) * graph[step.operands[0]].example[-1]


def grids_to_widen(
    qmodel: QuantizedModel, samples: list[Sample], progress: bool | None
) -> list[str]:
    plan, simulation = qmodel.plan, qmodel.simulation
    candidates = simulation.free_to_widen(plan, simulation.setup.options)
    candidates = {
        key: by
        for key, by in candidates.items()
        if not (plan.is_kept(key) or any(step.within for step in by))
    }
    if not candidates or simulation.setup.options.keeps_activation_bits:
        return []
    harm = _harm(qmodel, samples, progress)
    noise, chosen = sum(harm.values()), []
    on_cpu = not qmodel.target.abilities.compiled
    work = sum(_work(s, qmodel) for s in plan.steps if s.operands and s.weight) * on_cpu
    graph = simulation.graph
    scores = sum(math.prod(graph[name].example[1:]) for name in graph.outputs if graph[name].rank)
    least = LEAST_RETURN_FOR_SCORES if scores <= _FEW_SCORES else LEAST_RETURN
    worth = least * noise / work if work else 0.0
    for key in sorted(candidates, key=harm.__getitem__, reverse=True):
        if noise <= 10 ** (-(GOAL_ON_CPU_DB if on_cpu else GOAL_DB) / 10):
            break
        # A product of activations leaves the integer kernels, which costs about four times.
        cost = sum(_work(step, qmodel) * (1 if step.weight else 4) for step in candidates[key])
        if harm[key] > max(worth * cost, _LEAST_SHARE * noise):
            chosen.append(key)
            noise -= harm[key]
    return chosen


def _harm(qmodel: QuantizedModel, samples: list[Sample], progress: bool | None) -> dict[str, float]:
    """Each grid's noise in the outputs, as a share of their energy."""
    graph = qmodel.simulation.graph
    largest = max(math.prod(graph[g.observed].example[1:]) for g in qmodel.plan.grids.values())
    rows = max(_MOST_VALUES / largest, 16)
    samples = samples[:: max(round(sum(sample.rows for sample in samples) / rows), 1)]
    errors, measures = Errors(qmodel), Measures()
    harm: dict[str, float] = defaultdict(float)
    with (
        progress_bar("Choosing bit widths", len(samples), progress) as advance,
        torch.enable_grad(),
    ):
        for sample in changed(samples, judged):
            send_signs_back(sample, _measured(errors, sample, harm), measures)
            advance()
    count = sum(sample.rows for sample in samples)
    return defaultdict(float, {key: max(value, 0) / count for key, value in harm.items()})


class Widen(Method):
    name = "widen"

    def applies(self) -> bool:
        if self.job.is_ample:
            return False
        self._grids = grids_to_widen(self.qmodel, self.job.fitting, self.job.progress)
        return bool(self._grids)

    def run(self) -> None:
        self.qmodel.simulation.widen(self._grids)
        self.job.set_ranges()

    def may_appeal(self) -> bool:
        return not self.job.has_narrow_weights
