"""Hardware as data."""

from bittrue.targets.target import Target

__all__ = ["Target"]
