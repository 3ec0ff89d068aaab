"""The numbers that `finetune` learns.

They are all the quantizers' own: an offset for each weight and bias, and the ranges. So the float
model stays as it was, is the teacher at no cost in memory, and remains what files are judged by.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from bittrue.calibration.corrections import note_weights
from bittrue.graph.float_run import state_of
from bittrue.methods.adam import Adam, Leaf
from bittrue.methods.finetuning.ranks import Ranks
from bittrue.methods.samples import Sample
from bittrue.methods.spreads import range_leaf, result_spreads
from bittrue.model.quantized_model import QuantizedModel
from bittrue.planning import Kind
from bittrue.planning.blocks import vocabulary
from bittrue.quantized.layers import Layer, rows_like
from bittrue.training.run import TrainingRun

# Beside the weights' rate: that of the biases, and of the logarithms of ranges and of scales.
_BIAS_RATE, _RANGE_RATE, _SCALE_RATE = 0.2, 0.2, 0.08
_USUAL_UNIT = 0.05  # of a weight, by which a rate in absolute units sets those


def _is_frozen(layer: Layer, qmodel: QuantizedModel) -> bool:
    """A model that is frozen as a whole was only loaded for inference."""
    ref = layer.operator.weight(layer.node)
    pending, paths = [ref.name] if ref else [], list[str]()
    for node in map(layer.graph.__getitem__, pending):  # which grows as it goes
        pending += node.inputs
        paths += [node.args["path"]] if node.op == "state" else []
    is_held = bool(paths) and not any(state_of(qmodel.model, p).requires_grad for p in paths)
    return is_held and any(p.requires_grad for p in qmodel.model.parameters())


def _units(layer: Layer) -> tuple[Tensor, ...]:
    """Between the size of a row's weights and that of their rounding, where they are rounded."""
    columns = [layer.by_input_channel(layer.input_factors[0])] if layer.input_factors else []
    weight = layer.raw / columns[0] if columns else layer.raw
    size = weight.flatten(1).square().mean(1).sqrt() * 2 ** (1 - min(layer.format.bits, 8) / 2)
    return rows_like(size, weight), *columns


class Corrections:
    def __init__(
        self, qmodel: QuantizedModel, samples: list[Sample], is_absolute: bool, ranks: Ranks
    ) -> None:
        """If `is_absolute`, a rate is in the weights' own units, and else a share of their size."""
        self._quantizers = quantizers = qmodel.quantizers
        self._offsets: dict[str, Tensor] = {}
        self._unit = _USUAL_UNIT if is_absolute else 1.0
        tables, leaves = vocabulary(qmodel.simulation.graph), list[Leaf]()
        ranks.take_first([biases := result_spreads(qmodel, samples) * (_BIAS_RATE / self._unit)])
        self._raw: list[tuple[Tensor, slice]] = []  # each learned weight, and its scales' rows
        self._narrow: list[Layer] = []
        scales = torch.zeros_like(quantizers.weight_clip)
        for layer in qmodel.simulation.layers():
            raw, span = layer.raw, quantizers.weight_spans[layer.key]
            is_table = layer.step.kind is Kind.LOOKUP or layer.step.name in tables
            is_spared = (is_table and layer.format.bits >= 8) or _is_frozen(layer, qmodel)
            biases[quantizers.bias_spans[layer.step.name]] *= layer.step.has_bias and not is_spared
            if is_spared or layer.key in self._offsets or not layer.operator.weight(layer.node):
                continue
            units = () if is_absolute else _units(layer)
            units += (raw != 0,) if layer.rotation == 1 and not raw.all() else ()  # it is pruned
            self._offsets[layer.key] = quantizers.weight_offset[span].view(raw.shape).detach()
            leaves.append(Leaf(self._offsets[layer.key], units))
            self._raw.append((raw, quantizers.clip_spans[layer.key]))
            self._narrow += [layer] * (layer.format.bits < 8)
            is_bound = layer.format.power_of_two or qmodel.plan.weights[layer.key].paired
            scales[self._raw[-1][1]] = not (is_bound or quantizers.is_frozen(layer.key))
        self._weights = [*leaves, Leaf(quantizers.bias_offset, (biases,))]
        self._ranges = [range_leaf(qmodel), Leaf(quantizers.weight_gain, (scales,))]
        self.adam = Adam(self._weights + self._ranges)

    @contextmanager
    def learning(self) -> Iterator[None]:
        self._quantizers.learned_offsets = self._offsets
        try:
            with self.adam.recording():
                yield
        finally:
            self._quantizers.learned_offsets = None

    def slope(self, gradients: Sequence[Tensor]) -> Tensor:
        """How far the loss would fall if each weight moved by its unit, and nothing bent."""
        pairs = zip(self._weights, gradients, strict=False)
        return torch.stack([leaf.in_units(gradient).abs().sum() for leaf, gradient in pairs]).sum()

    def dampen(self, run: TrainingRun, rate: float) -> None:
        """Draw narrow weights toward their codes. At a threshold, that is a step at `rate`."""
        for layer in (layer for layer in self._narrow if layer.step.name in run.layers):
            share = min(rate / self._unit * 2 ** (layer.format.bits / 2), 1.0)
            self._offsets[layer.key].lerp_(run.rounded_weight(layer) - layer.raw, share)

    def step(self, gradients: Sequence[Tensor], rate: float) -> None:
        """A scale takes its weights along, so that it acts as a gain and flips no code."""
        moved = list(zip(self._raw, self._weights, gradients, strict=False))
        for (raw, span), leaf, gradient in moved:
            gradients[-1][span] += (
                (gradient * (raw + leaf.value)).reshape(span.stop - span.start, -1).sum(1)
            )
        others = [share * rate / self._unit for share in (_RANGE_RATE, _SCALE_RATE)]
        self.adam.step(gradients, [rate] * len(self._weights) + others)
        for (raw, span), leaf, _ in moved:
            leaf.value.addcmul_(
                raw + leaf.value, rows_like(self._quantizers.weight_gain[span].expm1(), raw)
            )
        # Once weights have offsets, only `weight_clip` counts outside of `learning`.
        self._quantizers.weight_clip *= self._quantizers.weight_gain.exp()
        self._quantizers.weight_gain.zero_()


def open_up(qmodel: QuantizedModel) -> None:
    """Give every weight an offset in float32, and let the ranges be learned."""
    quantizers = qmodel.quantizers
    quantizers.set_mode("learned")
    offset = quantizers.weight_offset.float()
    quantizers.weight_offset = offset if len(offset) else offset.new_zeros(quantizers.weight_count)
    note_weights(quantizers, qmodel.simulation.layers())


def settle(qmodel: QuantizedModel, dtype: torch.dtype = torch.float32) -> None:
    """Put each narrow weight in the middle of its step, from where no small change flips it.

    That also makes up for the rounding of the offsets to `dtype`.
    """
    deployment, quantizers = qmodel.simulation.take_deployment(), qmodel.quantizers
    for layer in qmodel.simulation.layers():
        is_narrow = layer.format.bits < 8 or dtype != torch.float32
        if is_narrow and (offset := quantizers.offset(layer.key)) is not None and offset.any():
            rounded = layer.unfolded(deployment.weight_of(layer.step.name).real.to(offset.device))
            offset.copy_((rounded - layer.raw).flatten())
    quantizers.weight_offset = quantizers.weight_offset.to(dtype)
