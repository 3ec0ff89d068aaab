"""How much an error in each tensor harms the model's outputs.

Sending random signs back from the outputs gives gradients g such that, for a small change d of a
tensor, the mean of (sum of g * d) squared is the energy that d adds to the outputs. Each output
is first weighted as the judge weighs it, so that all count alike.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bittrue.calibration.folded_run import FoldedRun, Folding
from bittrue.graph.nodes import Node
from bittrue.methods.isolation import Errors
from bittrue.methods.measures import Measures
from bittrue.methods.samples import Sample, changed, judged
from bittrue.model.quantized_model import QuantizedModel
from bittrue.numerics.formats import UNBOUNDED, Bounds
from bittrue.terminal import progress as progress_bar

# A flat channel rounds the same way at many positions, and pooling does not average that out.
_COHERENT = 0.03

# Given a sample, a node's name, its values and their gradient.
Visitor = Callable[[Sample, str, Tensor, Tensor], None]


def _watch(names: Collection[str], visit: Callable[..., None], node: Node, value: Any) -> Any:
    if node.op == "state":
        return value.detach()
    if node.name in names:
        value = value if value.requires_grad else value.detach().requires_grad_()
        held = [value.detach()]  # which goes as soon as its gradient has been seen

        def seen(grad: Tensor | None) -> None:
            if grad is not None:  # a node that passes through hands on none
                visit(node.name, held.pop(), grad.nan_to_num(0, 0, 0))

        value.register_hook(seen)
    return value


def probe(
    qmodel: QuantizedModel,
    samples: list[Sample],
    names: Collection[str],
    visit: Visitor,
    progress: bool | None,
) -> None:
    measures, folding = Measures(), Folding(qmodel.simulation)
    with (
        progress_bar("Measuring sensitivity", len(samples), progress) as advance,
        torch.enable_grad(),
    ):
        for sample in changed(samples, judged):
            tap = partial(_watch, names, partial(visit, sample))
            send_signs_back(
                sample, FoldedRun(folding, sample.graph, sample.inputs, tap).run(), measures
            )
            advance()


def signed_terms(sample: Sample, outputs: list[Any], measures: Measures) -> list[Tensor]:
    """`measures` keeps each output's size, from the first sample on."""
    scaled = measures.scaled(sample.graph, sample.inputs, sample.tokens, sample.rows, outputs)
    return [(y * (torch.randint(2, y.shape) * 2 - 1).to(y.device)).sum() for y in scaled]


def send_signs_back(sample: Sample, outputs: list[Any], measures: Measures) -> None:
    if terms := signed_terms(sample, outputs, measures):
        torch.stack(terms).sum().backward()


def by_channel(axis: int, *tensors: Tensor) -> list[Tensor]:
    """As (rows, positions, channels). Channels-last tensors are not copied."""
    moved = (x.movedim(axis, -1) for x in tensors)
    return [x.reshape(len(x) if x.dim() > 1 else 1, -1, x.shape[-1]) for x in moved]


def _energy(effects: Tensor, coherent: float = _COHERENT) -> Tensor:
    """For each channel of (rows, positions, channels), which it overwrites."""
    return coherent * effects.sum(1).square_().sum(0) + effects.square_().sum((0, 1))


class ChannelStatistics:
    """Per node and channel: the harm of unit noise in all its values, and their mean square."""

    def __init__(
        self,
        qmodel: QuantizedModel,
        samples: list[Sample],
        progress: bool | None,
        errors: Errors | None = None,
    ) -> None:
        """With `errors`, `rounding` has the harm of each rounded node's present error, and
        `by_token` that of each one that layers scale by token.
        """
        plan = qmodel.plan
        axes: dict[str, set[int]] = {}
        for layer in qmodel.simulation.layers():
            if layer.step.has_bias:
                axis = layer.operator.channel_axis(layer.node)
                axes.setdefault(layer.source, set()).add(axis)
                axes.setdefault(layer.step.last_folded, set()).add(axis)
        windows: dict[str, Bounds] = {}
        for grid in plan.grids.values():
            for name in grid.nodes if grid.scaling else ():
                axes.setdefault(name, set()).add(plan.scalings[grid.scaling or ""].axis)
                windows |= {name: grid.window} if grid.window != grid.held_window else {}
        self.harm: dict[tuple[str, int], Tensor] = {}
        self.power: dict[tuple[str, int], Tensor] = {}
        # The largest magnitudes in the odd and in the even samples, (2, channels).
        self.peaks: dict[tuple[str, int], Tensor] = {}
        self.reach: dict[tuple[str, int], Tensor] = {}  # below and above zero, (2, channels)
        self.rows = sum(sample.rows for sample in samples)
        self.rounding: dict[str, float] = defaultdict(float)
        rounded = errors.bound.activations if errors else {}
        by_token = (
            {x.source: x for x in errors.layers.values() if x.step.token_bits} if errors else {}
        )
        self.by_token: dict[str, float] = defaultdict(float)
        # After a ReLU a flat channel is mostly zero, and so exact. After a gate it is not.
        coherent = _COHERENT * bool(qmodel.simulation.setup.options.split_gates)
        visits: Counter[tuple[str, int]] = Counter()

        def visit(_: Sample, name: str, values: Tensor, gradient: Tensor) -> None:
            if errors and name in rounded:
                effect = torch.atleast_2d(errors.of_activation(name, values) * gradient)
                effect = by_channel(1 if effect.dim() > 3 else -1, effect.nan_to_num_(0, 0, 0))[0]
                self.rounding[name] += float(_energy(effect).sum())
            if layer := by_token.get(name):
                effect = layer.token_error(values, layer.step.token_bits) * gradient
                self.by_token[name] += float(effect.square_().sum())
            for axis in axes.get(name, ()):
                key, (x, grad) = (name, axis), by_channel(axis, values, gradient)
                # Exact zeros, as after a ReLU, are on every grid.
                harm = _energy(x.sign().abs_().mul_(grad), coherent)
                self.harm[key] = self.harm.get(key, 0) + harm.cpu().double()
                peaks = self.peaks.setdefault(key, torch.zeros(2, x.shape[2]).double())
                ends = torch.stack([x.amin((0, 1)), x.amax((0, 1))]).cpu().double()
                ends = ends.clamp(*windows.get(name, UNBOUNDED))
                peaks[visits[key] % 2].clamp_(min=ends.abs().amax(0))
                reach = self.reach.setdefault(key, torch.zeros_like(peaks))
                reach.clamp_(min=ends * torch.tensor([[-1], [1]]))
                visits[key] += 1
                power = x.square().mean((0, 1)).cpu().double() / len(samples)
                self.power[key] = self.power.get(key, 0) + power

        probe(qmodel, samples, {*axes, *rounded}, visit, progress)
