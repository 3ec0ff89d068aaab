"""AMD's xmodel: the XIR graph that the Vitis AI compiler takes."""

from bittrue.backends.xmodel.file import write
from bittrue.backends.xmodel.reader import Reader as run
from bittrue.backends.xmodel.reader import float_ops, metadata

__all__ = ["float_ops", "metadata", "run", "write"]
