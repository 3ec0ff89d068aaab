"""How much an error in each tensor harms the model's outputs.

Sending random signs back from the outputs gives gradients g such that, for a small change d of a
tensor, the mean of (sum of g * d) squared is the energy that d adds to the outputs. Each output
is first divided by its own size, so that all count alike.
"""

from collections import Counter
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bittrue.calibration.folded_run import FoldedRun, Folding
from bittrue.graph.nodes import Node
from bittrue.ir.values import as_pairs
from bittrue.methods.samples import Sample
from bittrue.model.padding import without_padding
from bittrue.model.quantized_model import QuantizedModel
from bittrue.terminal import progress as progress_bar

# Given a sample, a node's name, its values and their gradient.
Visitor = Callable[[Sample, str, Tensor, Tensor], None]


def _watch(names: Collection[str], visit: Callable[..., None], node: Node, value: Any) -> Any:
    if node.op == "state":
        return value.detach()
    if node.name in names:
        value = value if value.requires_grad else value.detach().requires_grad_()
        held = [value.detach()]  # which goes as soon as its gradient has been seen
        value.register_hook(lambda grad: visit(node.name, held.pop(), grad.nan_to_num(0, 0, 0)))
    return value


def probe(
    qmodel: QuantizedModel,
    samples: list[Sample],
    names: Collection[str],
    visit: Visitor,
    progress: bool | None,
) -> None:
    sizes, folding = dict[str, Tensor](), Folding(qmodel.simulation)
    with (
        progress_bar("Measuring sensitivity", len(samples), progress) as advance,
        torch.enable_grad(),
    ):
        for sample in samples:
            tap = partial(_watch, names, partial(visit, sample))
            send_signs_back(
                sample, FoldedRun(folding, sample.graph, sample.inputs, tap).run(), sizes
            )
            advance()


def send_signs_back(sample: Sample, outputs: list[Any], sizes: dict[str, Tensor]) -> None:
    """`sizes` keeps each output's size, from the first sample on."""
    terms = []
    for name, y in zip(sample.graph.output_names, outputs, strict=True):
        if isinstance(y, Tensor) and y.requires_grad:
            y = without_padding(as_pairs(y), sample.tokens).nan_to_num(0, 0, 0)
            size = sizes.setdefault(name, y.detach().norm() / sample.rows**0.5 + 1e-20)
            signs = (torch.randint(2, y.shape) * 2 - 1).to(y.device)
            terms.append((y * signs).sum() / size)
    if terms:
        torch.stack(terms).sum().backward()


def by_channel(axis: int, *tensors: Tensor) -> list[Tensor]:
    """As (rows, positions, channels). Channels-last tensors are not copied."""
    moved = (x.movedim(axis, -1) for x in tensors)
    return [x.reshape(len(x) if x.dim() > 1 else 1, -1, x.shape[-1]) for x in moved]


class ChannelStatistics:
    """Per node and channel: the harm of unit noise in all its values, and their mean square."""

    def __init__(
        self, qmodel: QuantizedModel, samples: list[Sample], progress: bool | None
    ) -> None:
        plan = qmodel.plan
        axes: dict[str, set[int]] = {}
        for layer in qmodel.simulation.layers():
            if layer.step.has_bias:
                axis = layer.operator.channel_axis(layer.node)
                axes.setdefault(layer.source, set()).add(axis)
                axes.setdefault(layer.step.last_folded, set()).add(axis)
        for grid in plan.grids.values():
            for name in grid.nodes if grid.scaling else ():
                axes.setdefault(name, set()).add(plan.scalings[grid.scaling or ""].axis)
        self.harm: dict[tuple[str, int], Tensor] = {}
        self.power: dict[tuple[str, int], Tensor] = {}
        # The largest magnitudes in the odd and in the even samples, (2, channels).
        self.peaks: dict[tuple[str, int], Tensor] = {}
        visits: Counter[tuple[str, int]] = Counter()

        def visit(_: Sample, name: str, values: Tensor, gradient: Tensor) -> None:
            for axis in axes[name]:
                key, (x, grad) = (name, axis), by_channel(axis, values, gradient)
                # Exact zeros, as after a ReLU, are on every grid.
                harm = x.sign().mul_(grad).square_().sum((0, 1))
                self.harm[key] = self.harm.get(key, 0) + harm.cpu().double()
                peaks = self.peaks.setdefault(key, torch.zeros(2, x.shape[2]).double())
                size = x.abs()
                peaks[visits[key] % 2].clamp_(min=size.amax((0, 1)).cpu())
                visits[key] += 1
                power = size.square_().mean((0, 1)).cpu().double() / len(samples)
                self.power[key] = self.power.get(key, 0) + power

        probe(qmodel, samples, axes, visit, progress)
