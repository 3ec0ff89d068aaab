"""The exception and warning types."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


class QuantizationError(Exception):
    """Anything that a user can cause. The message gives the place, the cause and the way out."""


class QuantizationWarning(UserWarning):
    """Work went on, but not in the way that the caller may expect."""


class ApproximationWarning(QuantizationWarning):
    """The target computes an operation by another formula than the model's."""


def suggest(word: object, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid spelling, or else the first few choices."""
    choices = list(valid)
    if nearest := get_close_matches(str(word), choices, n=1):
        return f"Did you mean {nearest[0]!r}?"
    more = ", ..." if len(choices) > 12 else ""
    return f"Choose from: {', '.join(choices[:12])}{more}."


def check_choice(name: str, value: object, allowed: Sequence[str]) -> None:
    if value not in allowed:
        raise QuantizationError(f"{name}={value!r} is unknown. {suggest(value, allowed)}")


def first_line(error: BaseException) -> str:
    """Another library's exception, short enough to quote."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
