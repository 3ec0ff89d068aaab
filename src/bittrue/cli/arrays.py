"""NumPy files: which arrays are the model's inputs, and which one holds the labels."""

import inspect
import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from bittrue.errors import QuantizationError, QuantizationWarning, and_more, first_line

_LABEL_KEYS = ("label", "labels", "y", "target", "targets")
_SPLITS = "train|training|val|valid|validation|test|eval|calib|calibration"
_SPLIT = re.compile(rf"^(?:{_SPLITS})_|_(?:{_SPLITS})$")
Arrays = dict[str, np.ndarray]


def read_arrays(
    path: Path, model: nn.Module, place: str
) -> tuple[int, Callable[[Sequence[int]], Any], list[str] | None]:
    """The number of samples, a function from rows to a batch, and the labels."""
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        stored = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        inputs, labels = _roles(stored, model, place)
        count = _count(inputs, any(isinstance(m, nn.Embedding) for m in model.modules()))
        if labels is not None and labels.size != count:
            raise ValueError(f"it has {count} samples and labels of shape {labels.shape}")
    except QuantizationError:
        raise
    except Exception as error:
        raise QuantizationError(
            f"{place} is not usable ({first_line(error)}). Give preprocessed float inputs with the "
            "samples along the first axis: one array, or one named after each argument of forward."
        ) from error

    def read(rows: Sequence[int]) -> Any:
        types: dict[str, type] = {"f": np.float32, "b": bool}
        batch = {
            name: torch.from_numpy(array[list(rows)].astype(types.get(array.dtype.kind, np.int64)))
            for name, array in inputs.items()
        }
        return batch if len(batch) > 1 else next(iter(batch.values()))

    return count, read, None if labels is None else list(map(str, labels.flat))


def _roles(stored: Arrays, model: nn.Module, place: str) -> tuple[Arrays, np.ndarray | None]:
    """The inputs, under the names that `forward` has for them, and the labels."""
    parameters = inspect.signature(model.forward).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    spelling = {p.name.lower(): p.name for p in named}
    required = [p.name for p in named if p.default is p.empty]
    bare = {key: _SPLIT.sub("", key.lower()) for key in stored}
    if len(set(bare.values())) < len(bare):  # several splits, of which none can be assumed
        bare = {key: key.lower() for key in stored}
    inputs, others, labels = {}, {}, None
    for key, array in stored.items():
        name = (
            key if key in spelling.values() else spelling.get(key.lower(), spelling.get(bare[key]))
        )
        # Many models take their labels as an optional argument.
        optional = name not in required and array.size == len(np.atleast_1d(array))
        if bare[key] in _LABEL_KEYS and labels is None and (name is None or optional):
            labels = array
        elif name is None or name in inputs:
            others[key] = array
        else:
            inputs[name] = array
    if len(inputs) + len(others) == 1 and len(required) < 2:
        return inputs | others, labels
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    if not inputs.keys() >= set(required) or not (inputs or takes_any):
        wanted = required or [p.name for p in named[:1]] or ["x"]
        raise QuantizationError(
            f"{place} holds {_listed(list(stored))}, and the model takes {_listed(wanted)}. Save "
            "an .npz file with just those keys, and 'labels' for the classes if you have them."
        )
    if others and not takes_any:
        warnings.warn(
            f"{place} also holds {and_more(list(others))}, which the model does not take. Only "
            f"{_listed(list(inputs))} is used as input.",
            QuantizationWarning,
            stacklevel=1,
        )
    return inputs | (others if takes_any else {}), labels


def _listed(keys: list[str]) -> str:
    shown = ", ".join(repr(key) if key else "one array" for key in keys[:8])
    return shown + " and more" * (len(keys) > 8) or "no array"


def _count(inputs: Arrays, takes_integers: bool) -> int:
    count, several = len(next(iter(inputs.values()))), len(inputs) > 1
    for name, array in inputs.items():
        usable = array.dtype.kind in ("fbiu" if takes_integers or several else "f")
        if not (usable and count and len(array) == count and array.ndim >= 2 - several):
            raise ValueError(f"{name or 'it'} is {array.dtype} of shape {array.shape}")
    return count
