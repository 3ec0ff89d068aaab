"""One module for each file format. Each is imported when it is first used."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from bittrue.backends.protocol import Backend
from bittrue.targets import Target


@dataclass(frozen=True)
class FileFormat:
    module: str
    options: tuple[str, ...]  # those of `export` that apply
    suits: Callable[[Target], bool] = lambda target: True
    example: str = "onnxruntime"  # a target that it suits
    one_sample: bool = False  # its shapes are fixed, at a batch of 1 unless another is asked for
    runtimes: tuple[str, ...] = ()  # those that `verify` can be asked for

    @property
    def backend(self) -> Backend:
        return cast(Backend, importlib.import_module(f"{__name__}.{self.module}"))


def _has_fix_positions(target: Target) -> bool:
    activations = target.activations
    formats = activations.scheme, activations.rounding, activations.bits, target.weights.bits
    return (target.arithmetic, target.bias_bits, *formats, target.weights.scheme) == (
        ("dpu", 8, "symmetric", "half_up", (8,), (8,), "symmetric")
    )


def _is(suffix: str) -> Callable[[Target], bool]:
    return lambda target: target.abilities.suffix == suffix


_GRAPHS = "batch_size", "metadata", "outputs"
_ENDS = *_GRAPHS, "input_names", "output_names", "io", "channels_last"
FORMATS = {
    ".onnx": FileFormat(
        "onnx",
        ("form", "encodings", "cache", *_ENDS),
        _is(".onnx"),
        runtimes=("onnxruntime", "qnn-htp"),
    ),
    ".tflite": FileFormat(
        "litert",
        ("c_source", *_ENDS),
        _is(".tflite"),
        "litert",
        one_sample=True,
        runtimes=("litert", "litert-reference", "tflite-micro"),
    ),
    ".pte": FileFormat(
        "executorch",
        _GRAPHS,
        _is(".pte"),
        "executorch",
        one_sample=True,
        runtimes=("executorch",),
    ),
    ".xmodel": FileFormat("xmodel", _GRAPHS, _has_fix_positions, "vitis-dpu", one_sample=True),
    ".safetensors": FileFormat("safetensors", ("inputs",)),
}


def format_of(suffix: str) -> FileFormat:
    """A file of any other name is taken to be ONNX."""
    return FORMATS.get(suffix.lower(), FORMATS[".onnx"])
