"""NumPy files: which arrays are the model's inputs, and which one holds the labels."""

import inspect
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from bittrue.capture.calls import BATCH
from bittrue.capture.imported import Imported
from bittrue.errors import QuantizationError, QuantizationWarning, and_more, first_line

_LABEL_KEYS = ("label", "labels", "y", "target", "targets")
_SPLITS = "train|training|val|valid|validation|test|eval|calib|calibration"
_SPLIT = re.compile(rf"^(?:{_SPLITS})_|_(?:{_SPLITS})$")
Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Stored:
    count: int
    read: Callable[[Sequence[int]], Any]  # from rows to a batch
    labels: list[str] | None
    pixels: np.ndarray | None  # set if they are images that are still to be prepared


@dataclass(frozen=True)
class _Input:
    array: np.ndarray
    axis: int | None  # that of the samples, unless it is the same for all
    dtype: torch.dtype

    def of(self, rows: Sequence[int]) -> torch.Tensor:
        array = self.array if self.axis is None else self.array.take(rows, self.axis)
        return torch.tensor(np.asarray(array, array.dtype.newbyteorder("="))).to(self.dtype)


def read_arrays(path: Path, model: nn.Module, place: str) -> Stored:
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        stored = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        arrays, labels = _roles(stored, model, place)
        pixels = _pixels(arrays, model)
        given = arrays if pixels is None else {}
        inputs = {name: _input(name, x, model, len(arrays) > 1) for name, x in given.items()}
        count = _count(inputs) if pixels is None else len(pixels)
        names = None if labels is None else _label_names(labels, count)
    except QuantizationError:
        raise
    except Exception as error:
        raise QuantizationError(
            f"{place} is not usable ({first_line(error)}). Give preprocessed inputs with the "
            "samples along the first axis: one array, or one named after each argument of forward."
        ) from error

    def read(rows: Sequence[int]) -> Any:
        batch = {name: x.of(rows) for name, x in inputs.items()}
        return batch if len(batch) > 1 else next(iter(batch.values()))

    return Stored(count, read, names, pixels)


def _pixels(arrays: Arrays, model: nn.Module) -> np.ndarray | None:
    """As Pillow takes them, for a model that takes floats."""
    x, *others = arrays.values()
    if isinstance(model, Imported):
        takes_images = model.inputs[0].dtype.is_floating_point
    else:
        takes_images = not any(isinstance(m, nn.Embedding) for m in model.modules())
        takes_images |= getattr(model, "main_input_name", "") == "pixel_values"
    if others or x.dtype != np.uint8 or x.ndim not in (3, 4) or not (takes_images and len(x)):
        return None
    x = np.moveaxis(x, 1, 3) if x.ndim == 4 and x.shape[3] not in (1, 3) else x
    return x if x.ndim == 3 or x.shape[3] == 3 else x[..., 0] if x.shape[3] == 1 else None


def _input(name: str, array: np.ndarray, model: nn.Module, several: bool) -> _Input:
    about = None
    if isinstance(model, Imported):
        about = next((x for x in model.inputs if x.name == name), model.inputs[0])
    takes_integers = several or any(isinstance(m, nn.Embedding) for m in model.modules())
    takes_integers |= about is not None and not about.dtype.is_floating_point
    if array.dtype.kind not in ("fbiu" if takes_integers else "f") or array.ndim < 2 * (
        not several
    ):
        raise ValueError(f"{name or 'it'} is {array.dtype} of shape {array.shape}")
    dtype = {"f": torch.float32, "b": torch.bool}.get(array.dtype.kind, torch.int64)
    if about is None or about.shape is None or not isinstance(model, Imported):
        return _Input(array, 0 if array.ndim else None, dtype)
    if dtype.is_floating_point and not about.dtype.is_floating_point and (array % 1).any():
        raise ValueError(f"{name or 'it'} holds fractions, and the model takes whole numbers")
    axis = next((a for a, label in model.axes[about.name].items() if label == BATCH), None)
    dtype = torch.float32 if about.dtype.is_floating_point else about.dtype
    return _Input(*_as_the_file_has_it(name, array, about.shape, axis, several), dtype)


def _as_the_file_has_it(
    name: str, array: np.ndarray, shape: tuple[int | str, ...], axis: int | None, several: bool
) -> tuple[np.ndarray, int | None]:
    """It may also be saved with the samples first, or as a stack of the inputs of single calls."""

    def fits(sizes: Sequence[int]) -> bool:
        pairs = zip(shape, sizes, strict=False)
        return len(sizes) == len(shape) and all(isinstance(n, str) or n == m for n, m in pairs)

    if axis is None and several and not (shape[:1] == (1,) and shape[1:]):
        rows = array.reshape(-1, *shape) if not shape else array
        if fits(array.shape) or (fits(rows.shape[1:]) and (rows == rows[0]).all()):
            return array if fits(array.shape) else np.asarray(rows[0]), None
        if fits(rows.shape[1:]):
            raise ValueError(f"{name} differs between the samples, and a call has only one")
    axis = axis or 0
    if array.ndim == len(shape) + 1 and array.shape[axis + 1] == 1:
        array = np.moveaxis(array.squeeze(axis + 1), 0, axis)
    elif axis and not fits(array.shape):
        array = np.moveaxis(array, 0, axis)
    return array, axis


def _label_names(labels: np.ndarray, count: int) -> list[str]:
    is_table = labels.ndim == 2 and labels.shape[1] > 1 and labels.dtype.kind in "fbiu"
    if is_table and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.size != count:
        raise ValueError(f"it has {count} samples, and labels of shape {labels.shape}")
    return [x.decode() if isinstance(x, bytes) else str(x) for x in labels.flat]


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


def _count(inputs: dict[str, _Input]) -> int:
    counts = {name: x.array.shape[x.axis] for name, x in inputs.items() if x.axis is not None}
    if len(set(counts.values())) != 1 or 0 in counts.values():
        raise ValueError(", ".join(f"{name or 'it'} has {n} samples" for name, n in counts.items()))
    return next(iter(counts.values()))
