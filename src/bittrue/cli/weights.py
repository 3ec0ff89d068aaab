"""Reading `--weights` as plain tensors, wherever a training script nested them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from bittrue.errors import QuantizationError


def read_weights(path: Path, model: nn.Module) -> dict[str, Any]:
    """The tensors of a file, under the names that `model` has for them."""
    place = f"--weights {str(path)!r}"
    try:
        is_safetensors = path.suffix.lower() == ".safetensors"
        state: Any = (
            safetensors.torch.load_file(path)
            if is_safetensors
            else torch.load(path, "cpu", weights_only=True)
        )
    except Exception as error:
        raise QuantizationError(
            f"{place} cannot be read as plain tensors ({type(error).__name__}). Save "
            "model.state_dict() with torch.save or safetensors; pickled objects are not opened."
        ) from error
    for key in ("state_dict", "model_state_dict", "model", "net"):
        if isinstance(state, Mapping) and isinstance(state.get(key), Mapping):
            state = state[key]
    if not isinstance(state, Mapping):
        raise QuantizationError(f"{place} holds a {type(state).__name__}. Save model.state_dict().")
    own = model.state_dict()
    for prefix in ("module.", "_orig_mod.", "model.") * 2:
        if own.keys().isdisjoint(state) and all(str(key).startswith(prefix) for key in state):
            state = {key.removeprefix(prefix): value for key, value in state.items()}
    return dict(state)


def load_weights(model: nn.Module, path: Path) -> None:
    place = f"--weights {str(path)!r}"
    try:
        model.load_state_dict(read_weights(path, model))
    except RuntimeError as error:
        detail = " ".join(str(error).split())[:400]
        raise QuantizationError(
            f"{place} does not fit the model. {detail} Give this architecture's weights."
        ) from None
