"""A model that takes a camera's bytes, with the normalization as its first step."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bittrue.cli.models import Source
from bittrue.errors import QuantizationError
from bittrue.targets import Target


def target_for_frames(target: Target) -> Target:
    if target.uint8_inputs:
        return target
    if target.abilities.compiled or target.abilities.suffix != ".onnx":
        raise QuantizationError(
            f"The target {target.name!r} has no input of unsigned bytes. Leave out --camera, and "
            "prepare the frames as the result's preprocessing says."
        )
    return target.changed(uint8_inputs=True)


def _normalize(gain: Tensor, shift: Tensor, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return args[0].float() * gain + shift, *args[1:]


def _as_bytes(gain: Tensor, shift: Tensor, images: Tensor) -> Tensor:
    return ((images - shift) / gain).round().clamp(0, 255).byte()


def on_frames(source: Source) -> Source:
    """The same model, whose layers keep their names, on uint8 images."""
    own = source.preprocessing
    probe = torch.zeros(1, own.channels, 5, 7)
    arranged = source.arrange(probe) if own.size else None
    if not (isinstance(arranged, Tensor) and arranged.is_floating_point()) or (
        arranged.shape != probe.shape
    ):
        raise QuantizationError(
            "--camera is for a model that takes a batch of float images of a known size, with "
            "their channels first. Give --size, or leave out --camera."
        )
    mean, std = (torch.tensor(x).expand(own.channels).view(-1, 1, 1) for x in (own.mean, own.std))
    factors = 1 / (255 * std), -mean / std
    source.model.register_forward_pre_hook(partial(_normalize, *factors))
    return replace(source, arrange=partial(_as_bytes, *factors), takes_frames=True)
