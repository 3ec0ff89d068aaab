"""The exception and warning types."""

from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from difflib import get_close_matches

ON_COMMAND_LINE = ContextVar("on_command_line", default=False)


def printable(text: object) -> str:
    """With control characters spelt out, so that a terminal does not obey a name in it."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


class QuantizationError(Exception):
    """Any error that a caller can cause. Its message gives the place, the cause and a way out."""

    def __str__(self) -> str:
        return printable(super().__str__())


class WriteError(QuantizationError):
    """A file cannot take its place. Even one that a job could do without then stops the job."""


class Unwritable(Exception):
    """A format has no operator for this. The text finishes the sentence "It cannot hold ..."."""


class QuantizationWarning(UserWarning):
    """Work went on, but not in the way that the caller may expect."""

    def __str__(self) -> str:
        return printable(super().__str__())


class ApproximationWarning(QuantizationWarning):
    """The target computes an operation by another formula than the model's."""


def suggest(word: object, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid spelling, or else the first few choices."""
    choices = list(valid)
    folded = {choice.casefold(): choice for choice in reversed(choices)}
    if nearest := get_close_matches(str(word)[:200].casefold(), folded, n=1):
        return f"Did you mean {folded[nearest[0]]!r}?"
    more = ", ..." if len(choices) > 12 else ""
    return f"Choose from: {', '.join(choices[:12])}{more}."


def advice(python: str, command: str) -> str:
    """The way out that exists in the interface in use."""
    return command if ON_COMMAND_LINE.get() else python


def keep_float(name: str) -> str:
    """How to keep a layer in float, to finish the sentence "Keep it in float ..."."""
    return advice(
        f'with overrides={{"{name}": "float"}}',
        f'with "{name}" = "float" under [overrides] in a --recipe',
    )


def and_more(names: Sequence[str]) -> str:
    """The first name, and how many follow it."""
    return repr(names[0]) + f" and {len(names) - 1} more" * (len(names) > 1)


def check_choice(name: str, value: object, allowed: Sequence[str]) -> None:
    if value not in allowed:
        raise QuantizationError(f"{name}={value!r} is unknown. {suggest(value, allowed)}")


def first_line(error: BaseException) -> str:
    """Another library's exception, short enough to quote."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
