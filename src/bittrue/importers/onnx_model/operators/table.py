"""Which function computes which operator.

A function takes a node's inputs by position and its attributes by name, so one parameter serves
for what is an attribute at one opset and an input at the next. An attribute that it has no
parameter for is refused. It may also ask for `opset`, the number of `outputs`, and its `place`.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import onnx_ir as ir
import torch

Function = TypeVar("Function", bound=Callable[..., Any])
Ints = list[int]
_TYPES = {
    ir.DataType.FLOAT: torch.float32, ir.DataType.DOUBLE: torch.float64,
    ir.DataType.FLOAT16: torch.float16, ir.DataType.BFLOAT16: torch.bfloat16,
    ir.DataType.INT8: torch.int8, ir.DataType.INT16: torch.int16, ir.DataType.INT32: torch.int32,
    ir.DataType.INT64: torch.int64, ir.DataType.UINT8: torch.uint8, ir.DataType.BOOL: torch.bool,
}  # fmt: skip


class Unsupported(Exception):
    """The text finishes the sentence "The node has ..."."""


def torch_type(number: int) -> torch.dtype:
    if (kind := ir.DataType(number)) not in _TYPES:
        raise Unsupported(f"the type {kind.name.lower()}")
    return _TYPES[kind]


def wide(x: Any) -> Any:
    """Sums of float16 values are made in float32."""
    return x.float() if x is not None and x.dtype == torch.float16 else x


@dataclass(frozen=True)
class Place:
    """Where one call of the model runs."""

    device: torch.device
    stored: torch.dtype  # the type of the file's weights
    current: torch.dtype  # the one that the module has been given since
    batch: Any = None  # this call's, if the file's own is fixed at one sample

    def dtype(self, dtype: torch.dtype) -> torch.dtype:
        return self.current if dtype == self.stored else dtype


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Any]
    plain: tuple[str, ...] = ()  # the inputs that it takes as Python lists and numbers
    either: tuple[str, ...] = ()  # those that it takes as a number, if they are a known one
    weights: tuple[str, ...] = ()  # those that are trained, if they are constants
    most_outputs: float = 1
    only: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)  # of an attribute's values

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def name_of(self, position: int) -> str:
        names = [p.name for p in self.signature.parameters.values() if p.kind != p.KEYWORD_ONLY]
        return names[min(position, len(names) - 1)]


CONVERTERS: dict[str, Converter] = {}


def converts(
    kind: str,
    plain: str = "",
    either: str = "",
    weights: str = "",
    most_outputs: float = 1,
    **only: tuple[Any, ...],
) -> Callable[[Function], Function]:
    """Names are separated by spaces."""

    def register(function: Function) -> Function:
        names = (tuple(each.split()) for each in (plain, either, weights))
        CONVERTERS[kind] = Converter(function, *names, most_outputs, only)  # type: ignore[call-arg,arg-type]
        return function

    return register
