"""Which function writes which ATen operation."""

from collections.abc import Callable, Set
from typing import Any

from bittrue.backends.onnx.writer import Writer
from bittrue.backends.protocol import registering
from bittrue.ir.values import AtenCall

# It returns the result's ONNX value, a list of several, or None to leave the call to PyTorch.
Translation = Callable[[Writer, AtenCall], Any]
TRANSLATIONS: dict[str, Translation] = {}
INERT: set[str] = set()  # ONNX Runtime never turns these into integer kernels on its own initiative


def translates(names: str | Set[str], inert: bool = False) -> Callable[[Translation], Translation]:
    """`names` are a group, or are separated by spaces."""
    names = set(names.split()) if isinstance(names, str) else names
    INERT.update(names if inert else ())
    return registering(TRANSLATIONS, names)
