"""The tensors of a program, and the ATen calls that refer to them."""

import builtins
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, Self

import torch

from bittrue.errors import Unwritable
from bittrue.ir.composites import COMPOSITES
from bittrue.ir.recurrence import RECUR, recur
from bittrue.ir.types import Grid

PYTHON_MODULES = {"operator": operator, "math": math, "torch": torch, "builtins": builtins}
END = 2**63 - 1  # of a slice that has none


@dataclass(frozen=True)
class Ref:
    """Stands for another operation's result in an argument."""

    name: str


def map_refs(value: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(value, Ref):
        return function(value)
    if isinstance(value, list | tuple):
        return [map_refs(item, function) for item in value]
    if isinstance(value, dict):
        return {key: map_refs(item, function) for key, item in value.items()}
    return value


def refs_in(value: Any) -> list[Any]:
    refs: list[Ref] = []
    map_refs(value, refs.append)
    return refs


def as_pairs(x: torch.Tensor) -> torch.Tensor:
    """A complex tensor with a last axis for its real and imaginary parts. Any other as it is."""
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def last_reads(reads: Sequence[Iterable[str]], keep: Iterable[str]) -> list[list[str]]:
    """For each position, the values that nothing reads afterwards."""
    seen = set(keep)
    dead: list[list[str]] = []
    for names in reversed(reads):
        dead.append([name for name in dict.fromkeys(names) if name not in seen])
        seen.update(dead[-1])
    return dead[::-1]


@dataclass(frozen=True, kw_only=True)
class Shaped:
    # An axis that can vary holds its symbolic size. Both are None if the value is no tensor.
    shape: tuple[int | str, ...] | None = None
    dtype: torch.dtype | None = None
    example: Any = None  # the example's concrete shape, or its value for a size

    @property
    def is_float(self) -> bool:
        return self.dtype is not None and self.dtype.is_floating_point

    @property
    def is_complex(self) -> bool:
        return self.dtype is not None and self.dtype.is_complex

    @property
    def sizes(self) -> tuple[int | str, ...]:
        return self.shape or ()

    @property
    def rank(self) -> int:
        return len(self.sizes)

    def with_last_axis(self, size: int, **changes: Any) -> Self:
        shape, example = (*self.sizes[:-1], size), (*self.example[:-1], size)
        return replace(self, shape=shape, example=example, **changes)


@dataclass(frozen=True, eq=False)
class Value(Shaped, Ref):
    """A tensor, a size or a list of tensors. `dtype` is that of the real values."""

    type: Grid | None = None  # set if it is held as codes
    is_constant: bool = False
    data: Any = None  # a constant's value, or with a type its centred codes

    __eq__, __hash__ = Ref.__eq__, Ref.__hash__

    @classmethod
    def constant(cls, name: str, data: torch.Tensor, grid: Grid | None = None) -> "Value":
        form: Any = {"shape": tuple(data.shape), "example": tuple(data.shape)}
        return cls(name, type=grid, is_constant=True, data=data, dtype=torch.float32, **form)

    @property
    def grid(self) -> Grid:
        assert self.type is not None
        return self.type

    def __str__(self) -> str:
        if self.shape is None:
            return "list" if self.example is None else type(self.example).__name__
        kind = self.type or str(self.dtype).removeprefix("torch.")
        return f"{kind}[{', '.join(map(str, self.sizes))}]"


@cache
def _function(op: str, overload: str) -> Callable[..., Any]:
    if overload == "python":
        module, name = op.split(".")
        return getattr(PYTHON_MODULES[module], name)
    if op == RECUR:
        return recur
    if op in COMPOSITES:
        return COMPOSITES[op]
    namespace, _, name = op.rpartition("::")
    return getattr(getattr(getattr(torch.ops, namespace or "aten"), name), overload)


@dataclass(frozen=True)
class AtenCall(Shaped):
    """`op` is an ATen name such as `conv2d`, with `args` keyed as in its schema and defaults filled
    in, or a Python function of sizes such as `operator.mul`. The shape is that of its result.
    """

    name: str
    op: str
    args: dict[str, Any]
    overload: str = "default"
    source: str = ""  # the user's file and line
    impure: bool = False  # whether it changes a buffer or draws random numbers

    @cached_property
    def inputs(self) -> list[str]:
        return [ref.name for ref in refs_in(self.args)]

    @cached_property
    def first(self) -> Any:
        return next(iter(self.args.values()))

    @property
    def reads_shapes_only(self) -> bool:
        makes = self.op.startswith("new_") or self.op.endswith("_like")
        return self.op in ("sym_size", "sym_numel") or (makes and len(self.inputs) == 1)

    @property
    def place(self) -> str:
        return f"{self.name!r} ({self.source})" if self.source else repr(self.name)

    def known(self, key: str) -> Any:
        """An argument of a program's call that has to be a constant."""
        if isinstance(value := self.args[key], Value) and not value.is_constant:
            raise Unwritable(f"a {self.op} whose {key} depends on the input")
        return value.data if isinstance(value, Value) else value

    def apply(self, args: dict[str, Any], device: torch.device | None = None) -> Any:
        """The operation on these values in place of its arguments. New tensors go on `device`."""
        function = _function(self.op, self.overload)
        if device and isinstance(args.get("device"), torch.device):
            args = args | {"device": device}
        if "pool3d" in self.op:  # without a batch axis, these refuse a channels-last input
            args = args | {"self": args["self"].contiguous()}
        return function(*args.values()) if self.overload == "python" else function(**args)

    def of(self, x: Any) -> Any:
        """The operation on another first argument. Its others must be plain numbers."""
        return self.apply(self.args | {next(iter(self.args)): x})
