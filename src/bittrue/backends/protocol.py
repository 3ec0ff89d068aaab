"""What a file format offers to `export` and `verify`."""

import importlib
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol, TypeVar

import numpy as np
from torch import Tensor

from bittrue.errors import QuantizationError, advice
from bittrue.ir.ends import Ends
from bittrue.ir.program import Program
from bittrue.ir.types import Grid, QType, Weight
from bittrue.targets import Target

FileForm = Literal["qdq", "clip", "float"]
FORM_KEY, CACHE_KEY = "bittrue.form", "bittrue.cache"  # in a file's metadata
DRAWS_KEY = "bittrue.draws"  # it draws random numbers, for which `fixed_draws` can stand in
# An encoder's and a decoder's files, by Optimum's names. The key lists the whole model's inputs.
ENCODER, DECODER, PAIR_KEY = "encoder_model.onnx", "decoder_model_merged.onnx", "bittrue.pair"
# "kernels" are the runtime's defaults, and "unsigned" is the same with int8 weights held as uint8,
# which no CPU saturates on. "literal" fuses nothing: the CPU's integer kernels are no vendor's.
# The other formats' modes are the names of their runtimes.
Mode = Literal[
    "kernels", "unsigned", "literal", "htp", "newer htp",
    "litert", "litert-reference", "tflite-micro", "executorch",
]  # fmt: skip
Io = Literal["float", "integer"]
Function = TypeVar("Function")


def registering(
    table: dict[str, Function], names: str | Set[str]
) -> Callable[[Function], Function]:
    """A decorator that enters a function under each name of a group, or of a string."""

    def register(function: Function) -> Function:
        table.update(dict.fromkeys(names.split() if isinstance(names, str) else names, function))
        return function

    return register


def result_name(stage: str, index: int | None = None) -> str:
    """The file's tensor for a stage's float result, or one of several. Codes keep their name."""
    return f"{stage}/output{'' if index is None else index}"


@dataclass(frozen=True)
class Request:
    target: Target
    place: str  # what to call the file in an error
    form: FileForm = "qdq"
    metadata: Mapping[str, str] = field(default_factory=dict)
    codes: Mapping[str, Tensor] = field(default_factory=dict)  # each stage's, for one batch
    input_names: Sequence[str] = ()  # in place of the program's own
    output_names: Sequence[str] = ()
    io: Io = "float"
    channels_last: bool = False
    squeezed: Sequence[Sequence[int]] = ()  # of each output: the axes that go when their size is 1
    fixed_inputs: Mapping[str, list[int]] = field(default_factory=dict)  # which chose a branch
    # Outputs that a decoder works out once, and the inputs that bring them back at later steps.
    given_later: Mapping[str, str] = field(default_factory=dict)

    def ends(self, program: Program) -> Ends:
        return Ends.of(program, self.io == "integer", self.channels_last)


@dataclass(frozen=True)
class Written:
    """What side files and warnings need to know, by the file's own names."""

    activations: dict[str, Grid] = field(default_factory=dict)
    parameters: dict[str, tuple[QType, int]] = field(default_factory=dict)  # and the channel axis
    float_nodes: list[str] = field(default_factory=list)  # of the layers that stay float
    inputs: list[str] = field(default_factory=list)
    blocks: dict[str, tuple[Weight, int]] = field(default_factory=dict)  # by their packed codes


class Run(Protocol):
    """A file, loaded by its runtime."""

    path: Path
    mode: Mode
    runtime: str
    emulated: bool
    not_run: str | None  # what a result on this runtime leaves untried
    inputs: list[str]
    shapes: list[list[int | str]]  # of the inputs
    outputs: list[str]
    metadata: dict[str, str]

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]: ...


class Backend(Protocol):
    """A module with these functions. For a format that nothing runs, all but the first raise."""

    def write(self, program: Program, path: Path, request: Request) -> Written: ...

    def run(self, path: Path, mode: Mode, expose: Sequence[str] = (), blame: bool = False) -> Run:
        """`expose` names inner tensors to return as well, where the file has them. With `blame`,
        a refusal is traced to its layer, which may take several attempts to load.
        """

    def metadata(self, path: Path) -> dict[str, str]: ...

    def float_ops(
        self, run: Run, program: Program, inputs: Sequence[np.ndarray]
    ) -> list[tuple[str, str]]:
        """The type and layer of each of the file's nodes that is computed in float."""


class RuntimeFailure(QuantizationError):
    """The runtime would not load or run a file. `reason` names the node, if the runtime does."""

    reason = ""

    @classmethod
    def of(cls, start: str, reason: str, remedy: str) -> "RuntimeFailure":
        failure = cls(f"{start} {reason}. {remedy}")
        failure.reason = reason
        return failure


def required(module: str, what: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise QuantizationError(
            f"{what} needs a package that is not installed ({error}). "
            f'Run: pip install "bittrue[{extra}]".'
        ) from None


def require_file(path: Path) -> None:
    if not path.is_file():
        writer = advice("bittrue.export", "bittrue quantize")
        raise QuantizationError(f"{str(path)!r} does not exist. Write it with {writer} first.")


def check_shapes(run: Run, inputs: Sequence[np.ndarray]) -> None:
    for name, shape, x in zip(run.inputs, run.shapes, inputs, strict=True):
        pairs = zip(shape, x.shape, strict=False)
        if len(shape) != x.ndim or any(isinstance(a, int) and a != b for a, b in pairs):
            image = len(shape) == x.ndim == 4 and shape[1] == x.shape[1]
            image &= all(isinstance(n, int) for n in shape[2:]) and shape[2:] != list(x.shape[2:])
            sides = "x".join(map(str, dict.fromkeys(shape[2:])))
            flag = f"--size {sides}" if image else "data of that shape"
            raise QuantizationError(
                f"{str(run.path)!r} takes {name!r} with the shape {tuple(shape)}, and the "
                f"data has {x.shape}. "
                + advice(
                    "Give data of that shape; dynamic_shapes lets more axes vary.",
                    f"Give {flag}, or quantize again for this one.",
                )
            )
