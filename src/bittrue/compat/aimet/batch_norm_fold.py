"""`fold_all_batch_norms`."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

import bittrue as bt
from bittrue.compat.aimet.baking import Baker, example_for, replace_module
from bittrue.compat.unknown_names import checked, lacking
from bittrue.quantized.layers import Layer, rows_like

__getattr__ = lacking(__name__)
Pairs = list[tuple[nn.Module, nn.Module]]


@checked
def fold_all_batch_norms(
    model: nn.Module, input_shapes: Any = None, dummy_input: Any = None
) -> Pairs:
    """Fold, in place, each batch norm that follows a layer. Returns the pairs of modules."""
    example = example_for("fold_all_batch_norms", model, input_shapes, dummy_input)
    qmodel = bt.prepare(model, example, target="aimet")
    require_foldable("fold_all_batch_norms", qmodel, example)
    return bake(qmodel, model)


def require_foldable(caller: str, qmodel: bt.QuantizedModel, example: Any) -> None:
    """A subclass of a layer may not use the bias that it is given, so a copy is tried first."""
    bake(qmodel, trial := copy.deepcopy(qmodel.model))
    baker = Baker(bt.prepare(trial, example, target="aimet"), trial)
    for layer in baker.layers:
        has_bias = (module := baker.module(layer)) is not None and module.bias is not None
        if has_bias and layer.operator.bias(layer.node) is None:
            raise bt.QuantizationError(
                f"{caller} would give {layer.step.name!r} a bias, which its forward() does not "
                "use. Nothing was changed. Leave the call out: QuantizationSimModel folds batch "
                "norm itself."
            )


@torch.no_grad()
def bake(qmodel: bt.QuantizedModel, model: nn.Module) -> Pairs:
    """Give `model` the weights of `qmodel` with its batch norms and its scalings folded in."""
    baker = Baker(qmodel, model)
    found = [(layer, baker.module(layer), baker.norm(layer)) for layer in baker.layers]
    for layer, module, norm in found:
        if module is not None and (norm is not None or layer.input_factors or layer.output_factors):
            own = layer.constants(layer.operator.bias(layer.node))
            own = torch.zeros(len(layer.raw)).double() if own is None else own.cpu().double()
            weight, bias = _folded(layer, own, norm)
            baker.set_weight(layer, weight)
            if (bias != own).any():
                baker.add_to_bias(layer, bias - own)
    pairs = [(module, norm) for _, module, norm in found if None not in (module, norm)]
    for _, norm in pairs:
        replace_module(model, norm, nn.Identity())
    return pairs


def _folded(layer: Layer, bias: Tensor, norm: Any) -> tuple[Tensor, Tensor]:
    def exact(x: Tensor) -> Tensor:
        return x.detach().cpu().double()

    weight, gain = exact(layer.raw), torch.ones_like(bias)
    if layer.input_factors:
        times, less = (layer.by_input_channel(exact(factor)) for factor in layer.input_factors)
        weight, bias = weight / times, bias + (weight * less).flatten(1).sum(1)
    if norm is not None:
        gain = (exact(norm.running_var) + norm.eps).rsqrt()
        gain = gain if norm.weight is None else gain * exact(norm.weight)
        bias = (bias - exact(norm.running_mean)) * gain
        bias = bias if norm.bias is None else bias + exact(norm.bias)
    if layer.output_factors:
        times, less = map(exact, layer.output_factors)
        gain, bias = gain * times, (bias - less) * times
    return weight * rows_like(gain, weight), bias
