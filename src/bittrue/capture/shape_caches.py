"""Modules that remember a shape, and compute something again when the next one differs.

Comparing a free size with a remembered one would fix it. So a trace is tried with the remembered
shape changed: to one that any free size fits, and then to one that none does.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn


class _Lenient:
    def __init__(self, shape: Sequence[int]) -> None:
        self._shape = shape

    def __eq__(self, other: Any) -> bool:
        pairs = zip(self._shape, other, strict=False)
        fits = all(isinstance(b, torch.SymInt) or a == b for a, b in pairs)
        return len(other) == len(self._shape) and fits


Change = Callable[[Any], Any]
CHANGES: tuple[Change, ...] = _Lenient, lambda shape: torch.Size()


def change_shapes(model: nn.Module, change: Change) -> bool:
    """Whether this scratch copy remembers any."""
    found = [
        (module, name, value)
        for module in model.modules()
        for name, value in vars(module).items()
        if isinstance(value, torch.Size) and name != "normalized_shape"
    ]
    for module, name, value in found:
        vars(module)[name] = change(value)
    return bool(found)
