"""Taking the tensors out of nested arguments and results, and putting others back."""

import copy
import enum
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_OPAQUE = (
    Tensor,
    torch.SymInt,
    type,
    enum.Enum,
    types.ModuleType,
    types.FunctionType,
    types.MethodType,
    torch.nn.Module,
)


@dataclass(frozen=True)
class Slot:
    index: int


def rebuild(value: Any, kinds: Any, swap: Callable[[Any, str], Any], path: str = "") -> Any:
    """Copy containers, swapping each instance of `kinds`. Parts that hold none are not copied."""
    if isinstance(value, kinds):
        return swap(value, path)
    if isinstance(value, list | tuple):
        items: dict[Any, Any] = dict(
            zip(getattr(value, "_fields", range(len(value))), value, strict=True)
        )
    elif isinstance(value, Mapping):
        items = dict(value)
    elif hasattr(value, "__dict__") and not isinstance(value, _OPAQUE) and path.count("\0") < 8:
        items = vars(value)
    else:
        return value
    new = {key: rebuild(item, kinds, swap, f"{path}\0{key}") for key, item in items.items()}
    if all(new[key] is item for key, item in items.items()):
        return value
    if isinstance(value, list | tuple):
        make: Any = getattr(value, "_make", type(value))
        return make(list(new.values()))
    if isinstance(value, Mapping) and not isinstance(value, dict):
        return new
    if type(value) is dict:
        return new
    if isinstance(value, dict):
        # Output classes check their fields when built, so fill an empty one in.
        clone: Any = type(value).__new__(type(value))
        for key, item in new.items():
            clone[key] = item
        for key, item in getattr(value, "__dict__", {}).items():
            vars(clone)[key] = new.get(key, item)
        return clone
    clone = copy.copy(value)
    vars(clone).update(new)
    return clone


def flatten(value: Any, kinds: Any = Tensor) -> tuple[list[Any], list[str], Any]:
    """The tensors in `value`, a name for each, and a template with slots in their places."""
    leaves: list[Any] = []
    names: list[str] = []

    def take(leaf: Any, path: str) -> Slot:
        leaves.append(leaf)
        names.append(path.strip("\0").replace("\0", "_"))
        return Slot(len(leaves) - 1)

    template = rebuild(value, kinds, take)
    return leaves, names, template


def unflatten(template: Any, leaves: Sequence[Any]) -> Any:
    return rebuild(template, Slot, lambda slot, _: leaves[slot.index])
