"""Dropping rounding and bias corrections that were fitted to weights which have since changed."""

import warnings

import torch
from torch import Tensor

from bittrue.errors import QuantizationWarning, and_more
from bittrue.quantized.layers import Layer
from bittrue.quantized.quantizers import Quantizers


def _mark(layer: Layer) -> Tensor:
    """The weight's length and its projection on a fixed direction, which hardly any edit keeps."""
    weight = layer.raw.flatten().float()
    places = torch.arange(min(len(weight), 1009 * 2**10), device=weight.device)
    direction = (places * 7919 % 1009) / 504 - 1  # which repeats
    parts = [part @ direction[: len(part)] for part in weight.split(len(places))]
    return torch.stack([weight.norm(), torch.stack(parts).sum()])


def note_weights(quantizers: Quantizers, layers: list[Layer]) -> None:
    """`layers` are all of the plan's."""
    for row, layer in zip(quantizers.corrected_weights, layers, strict=True):
        row.copy_(_mark(layer))


def _is_outdated(layer: Layer, noted: Tensor, trained: bool) -> bool:
    if noted.any() and not trained:
        # Converting to half precision moves each weight by less than this.
        return bool((_mark(layer) - noted).abs().max() > 0.01 * noted[0])
    # Training adapts the weights to their corrections, which only go once they drown them.
    offset = layer.quantizers.offset(layer.key)
    share = 0.75 if layer.format.bits >= 4 else 1.5
    return offset is not None and bool(offset.norm() > share * layer.raw.norm())


def drop_if_outdated(quantizers: Quantizers, layers: list[Layer]) -> None:
    """All go together, since each layer's correction also makes up for the layers before it."""
    if not (len(quantizers.weight_offset) or quantizers.bias_offset.any()):
        return
    trained = bool(quantizers.extent.any())
    pairs = zip(layers, quantizers.corrected_weights, strict=True)
    if changed := [
        layer.step.name for layer, noted in pairs if _is_outdated(layer, noted, trained)
    ]:
        warnings.warn(
            f"The weights of {and_more(changed)} have changed since their rounding and biases were "
            "chosen, so those choices are dropped. Call bittrue.adaround to make them again.",
            QuantizationWarning,
            stacklevel=3,
        )
        quantizers.weight_offset = quantizers.weight_offset.new_zeros(0)
        quantizers.bias_offset.zero_()
        quantizers.corrected_weights.zero_()
