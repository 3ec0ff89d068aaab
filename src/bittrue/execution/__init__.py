"""The one interpreter of a program."""

from bittrue.execution.interpreter import Interpreter
from bittrue.execution.values import Values

__all__ = ["Interpreter", "Values"]
