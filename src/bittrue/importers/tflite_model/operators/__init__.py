"""LiteRT's operators as PyTorch functions."""

from bittrue.importers.tflite_model.operators import (  # noqa: F401 (importing them fills the table)
    elementwise,
    layers,
    moves,
    reductions,
)
from bittrue.importers.tflite_model.operators.table import CONVERTERS

__all__ = ["CONVERTERS"]
