"""Building the model that the command line names."""

import importlib
import importlib.util
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from bittrue.cli.data import Preprocessing
from bittrue.errors import QuantizationError, first_line, suggest


def load_model(spec: str, weights: Path | None) -> tuple[nn.Module, Preprocessing]:
    source, _, name = spec.partition(":")
    if source in ("timm", "torchvision") and name:
        build = _from_timm if source == "timm" else _from_torchvision
        try:
            model, preprocessing = build(name, weights is None)
        except QuantizationError:
            raise
        except Exception as error:
            raise QuantizationError(
                f"{spec!r} cannot be loaded ({first_line(error)}). Check the name and the network, "
                "or give --weights."
            ) from error
    elif spec.rpartition(":")[0].endswith(".py"):
        model = _from_file(*spec.rsplit(":", 1))
        first = next((m for m in model.modules() if isinstance(m, nn.Conv2d)), None)
        preprocessing = Preprocessing(channels=first.in_channels if first else 3)
    else:
        raise QuantizationError(
            f"The model {spec!r} is not understood. Write timm:NAME, torchvision:NAME or file.py:factory."
        )
    if weights is not None:
        _load_weights(model, weights)
    return model.eval(), preprocessing


def _optional(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise QuantizationError(
            f"{package} cannot be imported ({error}). Run: pip install {package}"
        ) from None


def _from_timm(name: str, pretrained: bool) -> tuple[nn.Module, Preprocessing]:
    timm = _optional("timm")
    if ":" not in name and not timm.is_model(name):
        raise QuantizationError(
            f"timm has no model {name!r}. {suggest(name.split('.')[0], timm.list_models())}"
        )
    model = timm.create_model(name, pretrained=pretrained)
    config = timm.data.resolve_model_data_config(model)
    channels, height, width = config["input_size"]
    return model, Preprocessing(
        channels,
        (height, width),
        config["crop_pct"],
        config["interpolation"],
        config["mean"],
        config["std"],
    )


def _from_torchvision(name: str, pretrained: bool) -> tuple[nn.Module, Preprocessing]:
    models = _optional("torchvision").models
    if name not in models.list_models():
        raise QuantizationError(
            f"torchvision has no model {name!r}. {suggest(name, models.list_models())}"
        )
    default = models.get_model_weights(name).DEFAULT
    model, recipe = (
        models.get_model(name, weights=default if pretrained else None),
        default.transforms(),
    )
    side = getattr(recipe, "crop_size", recipe.resize_size)[0]
    return model, Preprocessing(
        3,
        (side, side),
        side / recipe.resize_size[0],
        recipe.interpolation.value,
        recipe.mean,
        recipe.std,
    )


def _from_file(file: str, factory: str) -> nn.Module:
    path = Path(file)
    spec = importlib.util.spec_from_file_location(f"bittrue_user_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise QuantizationError(f"The model file {file!r} does not exist. Check the path.")
    sys.path.insert(0, str(path.resolve().parent))  # as `python file.py` would, for its own imports
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
        found = getattr(module, factory, None)
        model = found() if callable(found) and not isinstance(found, nn.Module) else found
    except Exception as error:
        raise QuantizationError(
            f"Running {file}:{factory} fails ({first_line(error)}). It must work with no arguments."
        ) from error
    if found is None:
        names = [name for name, value in vars(module).items() if callable(value)]
        raise QuantizationError(f"{file!r} defines no {factory!r}. {suggest(factory, names)}")
    if not isinstance(model, nn.Module):
        raise QuantizationError(
            f"{file}:{factory} gives a {type(model).__name__}. Return a torch.nn.Module."
        )
    return model


def _load_weights(model: nn.Module, path: Path) -> None:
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
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(state, Mapping) and isinstance(state.get(key), Mapping):
            state = state[key]
    if not isinstance(state, Mapping):
        raise QuantizationError(f"{place} holds a {type(state).__name__}. Save model.state_dict().")
    own = model.state_dict()
    for prefix in ("module.", "_orig_mod.", "model."):
        if own.keys().isdisjoint(state) and all(str(key).startswith(prefix) for key in state):
            state = {key.removeprefix(prefix): value for key, value in state.items()}
    try:
        model.load_state_dict(dict(state))
    except RuntimeError as error:
        detail = " ".join(str(error).split())[:400]
        raise QuantizationError(
            f"{place} does not fit the model. {detail} Give this architecture's weights."
        ) from None
