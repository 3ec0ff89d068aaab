"""Which function computes which operator.

A function takes an operator's inputs by position, and those of its options that it names. A fused
activation is applied afterwards, unless it names that too.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Any]
    plain: tuple[str, ...]  # the inputs that it takes as Python lists and numbers
    weights: Mapping[str, tuple[int, ...] | None]  # those that it takes as tensors in that order
    knows: bool  # it takes `Known` values too, and else they become tensors

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    def name_of(self, position: int) -> str:
        names = [p.name for p in self.parameters.values() if p.kind != p.KEYWORD_ONLY]
        return names[min(position, len(names) - 1)]


CONVERTERS: dict[str, Converter] = {}


def converts(
    kinds: str, plain: str = "", knows: bool = False, **weights: tuple[int, ...] | None
) -> Callable[[Function], Function]:
    """Names are separated by spaces."""

    def register(function: Function) -> Function:
        converter = Converter(function, tuple(plain.split()), weights, knows)
        CONVERTERS.update(dict.fromkeys(kinds.split(), converter))
        return function

    return register
