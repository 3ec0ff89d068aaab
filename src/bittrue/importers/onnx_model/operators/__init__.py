"""ONNX's operators as PyTorch functions."""

from bittrue.importers.onnx_model.operators import (  # noqa: F401 (importing them fills the table)
    attention,
    elementwise,
    indexing,
    layers,
    moves,
    pooling,
    random,
    reductions,
    resizing,
)
from bittrue.importers.onnx_model.operators.table import CONVERTERS

__all__ = ["CONVERTERS"]
