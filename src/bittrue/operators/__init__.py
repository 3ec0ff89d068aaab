"""Each operator in one place: its role in planning, and the operation that it lowers to."""

from bittrue.operators import (  # noqa: F401 (importing them fills the registry)
    activations,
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
)
from bittrue.operators.base import REGISTRY, Operator, Role, operator_for

__all__ = ["REGISTRY", "Operator", "Role", "operator_for"]
