"""From a plan and its numbers to a program, which passes then make legal for the target."""

from bittrue.lowering.builder import Lowering
from bittrue.lowering.deployment import Deployment

__all__ = ["Deployment", "Lowering"]
