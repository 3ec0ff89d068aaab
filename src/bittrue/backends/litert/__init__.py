"""LiteRT's flatbuffer, which tflite-micro and Arm's Vela compiler read too."""

from bittrue.backends.litert import composites  # noqa: F401 (importing it registers its forms)
from bittrue.backends.litert.file import write
from bittrue.backends.litert.session import Session as run
from bittrue.backends.litert.session import float_ops, metadata

__all__ = ["float_ops", "metadata", "run", "write"]
