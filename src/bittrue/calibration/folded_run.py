"""The float model as it runs fastest: channels last, with batch norm inside the convolutions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bittrue.graph.float_run import FloatRun, Tap, as_captured
from bittrue.graph.nodes import Graph, Node
from bittrue.lowering.integers import OneLayer
from bittrue.model.simulation import Simulation
from bittrue.quantized.layers import rows_like


class Folding:
    """What the runs of all batches share. It holds the weights as they are now."""

    @torch.no_grad()
    def __init__(self, simulation: Simulation, quantized_weights: bool = False) -> None:
        self.simulation, ones = simulation, torch.ones_like(simulation.quantizers.weight_clip)
        self.weights: dict[str, Tensor] = {}  # by layer, in place of its own
        self.folded: dict[str, dict[str, Tensor]] = {}  # the same for the main graph, with biases
        self.skipped: dict[str, str] = {}  # each folded node's operand
        for layer in simulation.layers():
            step, weight = layer.step, layer.raw
            if not layer.operator.weight(layer.node):
                continue
            if quantized_weights:
                weight = layer.unfolded(OneLayer(layer).weight(ones).real)
                self.weights[step.name] = layer.operator.native(layer.node, weight)
            if layer.node.op == "conv2d" and step.folded:
                gain, shift = (part.to(weight) for part in layer.affine)
                weight = weight * rows_like(gain, weight)
                if weight.is_cpu:
                    weight = weight.contiguous(memory_format=torch.channels_last)
                self.folded[step.name] = {"weight": weight, "bias": shift}
                self.skipped |= dict(zip(step.folded, step.covers, strict=False))


class FoldedRun(FloatRun):
    def __init__(
        self, folding: Folding, graph: Graph, inputs: Sequence[Tensor], tap: Tap | None = None
    ) -> None:
        super().__init__(graph, folding.simulation.model, inputs, channels_last=True, tap=tap)
        self.folding, self.is_main = folding, graph.nodes is folding.simulation.graph.nodes

    def compute(self, node: Node, /, **replaced: Any) -> Any:
        folding, name = self.folding, node.name
        if name in folding.weights:
            replaced["weight"] = folding.weights[name]
        if self.is_main:
            if name in folding.skipped:
                return self.values[folding.skipped[name]]
            replaced |= folding.folded.get(name, {})
        return as_captured(node, super().compute(node, **replaced))
