"""One module for each file format. Each is imported when it is first used."""

import importlib
from typing import cast

from bittrue.backends.protocol import Backend

SUFFIXES = {".onnx": "onnx", ".safetensors": "safetensors"}


def backend_for(suffix: str) -> Backend:
    """A file of any other name is taken to be ONNX."""
    name = SUFFIXES.get(suffix.lower(), "onnx")
    return cast(Backend, importlib.import_module(f"{__name__}.{name}"))
