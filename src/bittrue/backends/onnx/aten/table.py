"""Which function writes which ATen operation."""

from collections.abc import Callable
from typing import Any

from bittrue.backends.onnx.writer import Writer
from bittrue.backends.protocol import registering
from bittrue.ir.values import AtenCall

# It returns the result's ONNX value, a list of several, or None to leave the call to PyTorch.
Translation = Callable[[Writer, AtenCall], Any]
TRANSLATIONS: dict[str, Translation] = {}
INERT: set[str] = set()  # ONNX Runtime never turns these into integer kernels on its own initiative


def translates(names: str, inert: bool = False) -> Callable[[Translation], Translation]:
    """`names` are separated by spaces."""
    INERT.update(names.split() * inert)
    return registering(TRANSLATIONS, names)
