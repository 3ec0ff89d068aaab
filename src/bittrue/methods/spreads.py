"""How far biases and ranges may move in one step of a method that learns them."""

from typing import Any

import torch
from torch import Tensor

from bittrue.graph.float_run import FloatRun, detached
from bittrue.graph.nodes import Node
from bittrue.methods.adam import Leaf
from bittrue.methods.samples import Sample
from bittrue.model.quantized_model import QuantizedModel

_ENOUGH_SAMPLES = 4
_SLOW = 0.05


def range_leaf(qmodel: QuantizedModel) -> Leaf:
    """The ranges' logarithms. Wide grids have little to gain, and so move slowly."""
    gain, grids = qmodel.quantizers.range_gain, qmodel.plan.grids.values()
    units = [1.0 if g.format.bits < 8 else _SLOW * (g.format.bits == 8) for g in grids]
    return Leaf(gain, (gain.new_tensor(units).repeat_interleave(2).view_as(gain),))


@torch.no_grad()
def result_spreads(qmodel: QuantizedModel, samples: list[Sample]) -> Tensor:
    """Each channel's standard deviation in the float model, laid out as `bias_offset`."""
    quantizers = qmodel.quantizers
    layers = {x.step.last_folded: x for x in qmodel.simulation.layers() if x.step.has_bias}
    sums = quantizers.bias_offset.new_zeros(3, len(quantizers.bias_offset))

    def tap(node: Node, value: Any) -> Any:
        if (layer := layers.get(node.name)) and isinstance(value, Tensor) and value.numel():
            axis = -1 if layer.node.op == "linear" else layer.operator.channel_axis(layer.node)
            rows = value.movedim(axis, -1).reshape(-1, value.shape[axis])
            found = torch.ones_like(rows[0]), rows.mean(0), rows.square().mean(0)
            sums[:, quantizers.bias_spans[layer.step.name]] += torch.stack(found)
        return detached(node, value)

    for sample in samples[:_ENOUGH_SAMPLES]:
        FloatRun(sample.graph, qmodel.model, sample.inputs, True, tap).run()
    mean, square = sums[1:] / sums[0].clamp(min=1)
    return (square - mean**2).clamp(min=0).sqrt().nan_to_num(0.0, 0.0)
