"""Each operator in one place: its role in planning, its integer arithmetic and its ONNX form."""

from bittrue.operators import (  # noqa: F401 (importing them fills the registry)
    activations,
    adaptive,
    arithmetic,
    attention,
    convolution,
    linear,
    logic,
    moves,
    normalization,
    pooling,
    recurrent,
    resizing,
    sizes,
)
from bittrue.operators.base import REGISTRY, Operator, Role, operator_for

__all__ = ["REGISTRY", "Operator", "Role", "operator_for"]
