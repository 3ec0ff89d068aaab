"""Holding a run's large tensors at half their size, while the other samples take their turns."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

_FEWEST = 2**14  # elements
# Within these, float16 keeps 11 bits of all values that matter, and whole numbers exactly.
_LEAST_PEAK, _MOST_PEAK = 0.1, 2048


class Parking:
    """For the values of one run, by name. Those in `kept` are shared with other runs."""

    def __init__(self, values: dict[str, Any], kept: Collection[str], allowed: float) -> None:
        """Nothing is halved while the values take at most `allowed` bytes."""
        self._values, self._kept, self._allowed = values, kept, allowed
        self._halves: dict[str, Tensor] = {}

    @contextmanager
    def awake(self) -> Iterator[None]:
        self._values |= {name: x.float() for name, x in self._halves.items()}
        yield
        large = {n: x for n, x in self._values.items() if _is_large(x) and n not in self._kept}
        if sum(x.nbytes for x in large.values()) <= self._allowed:
            self._halves = {}
            return
        fresh = {n: x.half() for n, x in large.items() if n not in self._halves and _fits(x)}
        self._halves = {n: x for n, x in self._halves.items() if n in large} | fresh
        self._values |= self._halves


def _is_large(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype == torch.float32 and x.numel() >= _FEWEST


def _fits(x: Tensor) -> bool:
    return _LEAST_PEAK <= max(float(x.amax()), -float(x.amin())) <= _MOST_PEAK
