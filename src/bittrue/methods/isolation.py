"""The float model with the quantization error of chosen tensors, and no other, added to it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bittrue.graph.float_run import FloatRun, Tap
from bittrue.graph.nodes import Graph, Node
from bittrue.ir.values import Ref, map_refs
from bittrue.model.quantized_model import QuantizedModel
from bittrue.planning import Kind
from bittrue.quantized.layers import Layer, along

# "activation" with a key of `Plan.grids`, or "weight" with a key of `Plan.weights`.
Key = tuple[str, str]


class Errors:
    """What quantization does to each tensor of one calibrated model."""

    def __init__(self, qmodel: QuantizedModel) -> None:
        self.qmodel, self.plan, self.deployment = (
            qmodel,
            qmodel.plan,
            qmodel.simulation.deployment(),
        )
        self.layers = {layer.step.name: layer for layer in qmodel.simulation.layers()}
        self.bound = qmodel.simulation.bound(qmodel.simulation.graph)
        self.keys: list[Key] = [("activation", key) for key in self.plan.grids]
        self.keys += [("weight", key) for key in self.plan.weights]

    def scaled(self, name: str, x: Tensor) -> tuple[Tensor, Tensor | float]:
        """The values of a node that its grid really holds, and the gain that they were given."""
        scaling = self.plan.scaling_of(name)
        if not (scaling and (factors := self.qmodel.quantizers.factors(scaling))):
            return x, 1.0
        gain, shift = (self.plan.scalings[scaling].shaped(f, x.dim()) for f in factors)
        return (x - shift) * gain, gain

    @torch.no_grad()
    def of_activation(self, name: str, x: Tensor) -> Tensor:
        grid = self.deployment.grids[self.plan.producers[name].grid or ""]
        held, gain = self.scaled(name, x)
        return (grid.dequantize(grid.quantize(held)) - held) / gain

    def of_weight(self, layer: Layer) -> Tensor:
        """In the canonical layout and the user's own units."""
        return layer.unfolded(self.deployment.weight_of(layer.step.name).real) - layer.raw


class _Probed(torch.autograd.Function):
    """`x + amount * error(x)` at an amount of zero. No error is held until the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, amount: Tensor, error: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.save_for_backward(x)
        ctx.error = error
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, (grad * ctx.error(*ctx.saved_tensors)).sum(), None


def _with_error(x: Tensor, amount: Any, error: Callable[[Tensor], Tensor]) -> Tensor:
    return _Probed.apply(x, amount, error) if isinstance(amount, Tensor) else x + amount * error(x)


class IsolatedRun(FloatRun):
    """`amounts` multiplies each tensor's error: 1 quantizes it. A tensor must be 0, and takes a
    gradient.

    `at_grid` is given each rounded node's name and values, and returns those to go on with.
    """

    def __init__(
        self,
        errors: Errors,
        graph: Graph,
        inputs: Sequence[Tensor],
        amounts: Mapping[Key, Any],
        tap: Tap | None = None,
        at_grid: Callable[[str, Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__(graph, errors.qmodel.model, inputs, tap=tap)
        self.errors, self.amounts, self._at_grid = errors, amounts, at_grid
        self._sites = errors.bound.activations

    def disturbed(self, name: str, x: Tensor) -> Tensor:
        key = self._sites[name].grid or ""
        x = self._at_grid(name, x) if self._at_grid else x
        amount = self.amounts.get(("activation", key))
        error = partial(self.errors.of_activation, name)
        return x if amount is None else _with_error(x, amount, error)

    def _weight(self, name: str) -> dict[str, Tensor]:
        """The arguments that a layer's quantized weight replaces."""
        layer = self.errors.layers.get(name)
        amount = self.amounts.get(("weight", layer.key)) if layer else None
        if layer is None or amount is None or not layer.operator.weight(layer.node):
            return {}
        errors = self.errors  # the gradient's node must not hold this run, which holds the node
        weight = _with_error(layer.raw.detach(), amount, lambda _: errors.of_weight(layer))
        return {"weight": layer.operator.native(layer.node, weight)}

    def compute(self, node: Node, /, **replaced: Any) -> Any:
        def read(ref: Ref) -> Any:
            site, value = self._sites.get(ref.name), self.values[ref.name]
            enters = site and site.kind is Kind.QUANTIZE and node.op != "sym_size"
            return self.disturbed(ref.name, value) if enters else value

        replaced = map_refs(node.args, read) | self._weight(node.name)
        for part, step in self.errors.bound.loops.get(node.name, {}).items():
            if changed := self._weight(step.name):
                replaced["weight" if part == "hidden" else part] = changed["weight"]
        value = super().compute(node, **replaced)
        return value.detach().to(node.dtype) if node.op == "state" else value

    def result(self, node: Node, value: Any) -> Any:
        step, quantizers = self.errors.bound.biases.get(node.name), self.errors.qmodel.quantizers
        if step and ("weight", step.weight) in self.amounts:
            layer = self.errors.layers[step.name]
            offset = quantizers.bias_offset[quantizers.bias_spans[layer.step.name]]
            axis = layer.operator.channel_axis(layer.node)
            value = value + self.amounts["weight", layer.key] * along(offset, axis, value.dim())
        site = self._sites.get(node.name)
        return (
            self.disturbed(node.name, value) if site and site.kind is not Kind.QUANTIZE else value
        )
