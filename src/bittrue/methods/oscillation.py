"""`oscillation_penalty`: a loss term that settles weights which flip between two codes."""

import torch
from torch import Tensor

from bittrue.graph.float_run import evaluate
from bittrue.ir.values import Ref
from bittrue.model.quantized_model import QuantizedModel, unwrap
from bittrue.quantized.layers import rows_like
from bittrue.quantized.weights import Weights
from bittrue.training.weight_tables import weight_tables


def oscillation_penalty(qmodel: QuantizedModel) -> Tensor:
    """The mean squared distance of the weights from their integers, averaged over layers.

    It is about 1/12 for weights spread evenly, and 1/4 for weights that sit on a rounding
    threshold. Add it to the loss with a factor that rises from 0 toward the end of training.
    """
    qmodel = unwrap(qmodel, "oscillation_penalty")
    simulation = qmodel.simulation
    quantizers, graph = qmodel.quantizers, simulation.graph

    def read(ref: Ref) -> Tensor:
        return evaluate(graph[ref], read, qmodel.model, qmodel.simulation.device)

    layers = [layer for layer in qmodel.simulation.layers() if layer.operator.weight(layer.node)]
    with torch.no_grad():
        resolver = simulation.training_program(graph).resolver
        resolved = resolver.resolve(
            Weights(resolver.channels, quantizers, simulation.constants()), searches=False
        )
        tables = weight_tables(resolved, simulation.device)
    terms = []
    for layer in layers:
        weight = layer.operator.canonical(layer.node, read(layer.node.args["weight"])).float()
        if (offset := quantizers.offset(layer.key)) is not None:
            weight = weight + offset.view(weight.shape)
        if layer.input_factors:
            weight = weight / layer.by_input_channel(layer.input_factors[0])
        scale, low, high = (
            rows_like(column.contiguous(), weight) for column in tables[layer.step.name].T[:3]
        )
        steps = (weight / scale).clamp(low, high)
        terms.append((steps - steps.detach().round()).square().mean())
    return torch.stack(terms).mean() if terms else quantizers.ranges.new_zeros(())
