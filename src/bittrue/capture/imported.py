"""A model that was read from another format's file, and what may be asked of it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from bittrue.errors import QuantizationError
from bittrue.files import Identity


@dataclass(frozen=True)
class Input:
    name: str
    dtype: torch.dtype
    shape: tuple[int | str, ...] | None  # with the name of each axis that varies


@dataclass(frozen=True)
class FileScale:
    """In a quantized file, the codes q from 0 on stood for `scale * (q + offset)`."""

    owner: str  # the path of a submodule, or the name of an input
    part: Literal["input", "output", "weight"]
    bits: int
    scale: tuple[float, ...]
    offset: int


def require_fixed(fixed: Mapping[str, list[int]], given: Mapping[str, Tensor]) -> None:
    for name in fixed.keys() & given.keys():
        if (values := given[name].flatten().tolist()) != fixed[name]:
            raise QuantizationError(
                f"The input {name!r} chooses a branch of the model, and only that for "
                f"{fixed[name]} is quantized. It is given {values!r:.80}. Quantize the model once "
                "for each value."
            )


class _Argument(inspect.Parameter):
    """A file's input may have any name, such as `input.1`."""

    def __init__(self, name: str) -> None:
        super().__init__("x", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        self.given = name

    @property
    def name(self) -> str:
        return self.given


class Imported(nn.Module):
    inputs: list[Input]
    output_names: list[str]
    axes: dict[str, dict[int, str]]  # by input: those that can vary, and their names
    fixed_batch: int | None = None  # the only size that it takes
    file_scales: Sequence[FileScale] = ()
    flags: Sequence[str] = ()  # the inputs whose values choose a branch
    passed: str = ""  # in words, the nodes that only ONNX Runtime computes
    source_files: frozenset[Identity] = frozenset()  # which no export may replace

    def __init__(self) -> None:
        super().__init__()
        self.file_metadata: dict[str, str] = {}  # such as class names, for its application
        self.fixed: dict[str, list[int]] = {}  # the flags' values, once it is prepared

    def computed(self, *given: Tensor) -> Any:
        """The file's outputs, for its inputs in order."""
        raise NotImplementedError

    @property
    def forward(self) -> Callable[..., Any]:  # type: ignore[override]
        """Its signature has the file's inputs."""
        run: Any = partial(self._forward)
        run.__signature__ = self._signature()
        return run

    def _signature(self) -> inspect.Signature:
        return inspect.Signature([_Argument(x.name) for x in self.inputs])

    def _forward(self, /, *args: Tensor, **kwargs: Tensor) -> Any:
        return self.computed(*self._signature().bind(*args, **kwargs).arguments.values())
