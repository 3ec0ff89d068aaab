"""Writing what bittrue keeps beside a model into the float model, as AIMET's methods do."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

import bittrue as bt
from bittrue.compat.refusals import refuse
from bittrue.ir.values import Ref
from bittrue.quantized.layers import Layer

_LAYERS = nn.Linear, nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d, nn.ConvTranspose2d
# A subclass may do more than normalize, and so cannot give way to an identity.
_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm


def example_for(caller: str, model: nn.Module, input_shapes: Any, dummy_input: Any) -> Any:
    if dummy_input is not None:
        return dummy_input
    listed = isinstance(input_shapes, Sequence) and len(input_shapes) > 0
    shapes = input_shapes if listed and isinstance(input_shapes[0], Sequence) else [input_shapes]
    if not all(
        isinstance(s, Sequence) and all(type(n) is int and n > 0 for n in s) for s in shapes
    ):
        remedy = "Give a shape such as (1, 3, 224, 224), a list of shapes, or dummy_input"
        raise refuse(caller, "input_shapes", input_shapes, remedy)
    like, random = next(model.parameters(), torch.zeros(())), torch.Generator().manual_seed(0)
    return tuple(torch.rand(tuple(shape), generator=random).to(like) for shape in shapes)


def replace_module(model: nn.Module, old: nn.Module, new: nn.Module) -> None:
    """Under every name that it has."""
    for path, module in list(model.named_modules(remove_duplicate=False)):
        if module is old:
            model.set_submodule(path, new.train(old.training))


class Baker:
    """Finds each planned layer's own tensors in `model`, of which `qmodel` holds a copy."""

    def __init__(self, qmodel: bt.QuantizedModel, model: nn.Module) -> None:
        self.model, self.graph = model, qmodel.simulation.graph
        self.layers = qmodel.simulation.layers()
        self._readers = Counter(
            id(self._state(name))
            for node in self.graph
            for name in node.inputs
            if self.graph[name].op == "state"
        )

    def _state(self, name: str) -> Any:
        module, _, key = self.graph[name].args["path"].rpartition(".")
        return getattr(self.model.get_submodule(module), key)

    def tensor(self, argument: Any) -> Tensor | None:
        """The model's tensor, if this argument is just that and nothing else reads it."""
        if not isinstance(argument, Ref) or self.graph[argument.name].op != "state":
            return None
        return found if self._readers[id(found := self._state(argument.name))] == 1 else None

    def module(self, layer: Layer) -> Any:
        """The layer's module, if it can take another weight and any bias."""
        weight, bias = layer.operator.weight(layer.node), layer.operator.bias(layer.node)
        module: Any = self.model.get_submodule(layer.node.module)
        fits = isinstance(module, _LAYERS) and self.tensor(weight) is module.weight
        return module if fits and (bias is None or self.tensor(bias) is not None) else None

    def norm(self, layer: Layer) -> Any:
        """The batch norm that alone reads the layer's result, if it can be taken out."""
        node = self.graph[layer.step.folded[0]] if layer.step.folded else None
        if node is None or node.op != "batch_norm" or self.tensor(node.args["running_var"]) is None:
            return None
        return found if type(found := self.model.get_submodule(node.module)) in _NORMS else None

    @torch.no_grad()
    def set_weight(self, layer: Layer, weight: Tensor) -> bool:
        """`weight` has the canonical layout. False if the model computes this one."""
        if (own := self.tensor(layer.operator.weight(layer.node))) is not None:
            own.copy_(layer.operator.native(layer.node, weight))
        return own is not None

    @torch.no_grad()
    def add_to_bias(self, layer: Layer, change: Tensor) -> bool:
        """The layer gets a bias if need be. False if it has no place for one."""
        if (own := self.tensor(layer.operator.bias(layer.node))) is not None:
            own += change.to(own)
        elif (module := self.module(layer)) is not None:
            module.bias = nn.Parameter(change.to(module.weight), module.weight.requires_grad)
        else:
            return False
        return True

    @torch.no_grad()
    def keep_correction(self, layer: Layer) -> bool:
        """Move what bias correction has found into the model."""
        offset = layer.quantizers.bias_offset[layer.quantizers.bias_spans[layer.step.name]].cpu()
        gain = layer.affine[0]
        change = torch.where(gain.abs() > 1e-20, offset / gain, 0)
        if (norm := self.norm(layer)) is not None:  # the state dict keeps its keys
            norm.running_mean -= change.to(norm.running_mean)
            return True
        return not change.any() or self.add_to_bias(layer, change)
