"""Warnings and errors on the terminal. The warnings are also kept, for the report and the JSON."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from bittrue.errors import ON_COMMAND_LINE, QuantizationWarning, printable

_SHOWN: ContextVar[list[str]] = ContextVar("shown")


def complain(label: str, message: object) -> None:
    print(f"{label}: {printable(message)}", file=sys.stderr)


def warn(message: str) -> None:
    warnings.warn(message, QuantizationWarning, stacklevel=2)


def so_far() -> list[str]:
    return list(_SHOWN.get([]))


@contextmanager
def on_command_line() -> Iterator[None]:
    shown: list[str] = []

    def show(message: Any, *_: Any, **__: Any) -> None:
        if (text := printable(message)) not in shown:
            shown.append(text)
            complain("Warning", text)

    interface, record = ON_COMMAND_LINE.set(True), _SHOWN.set(shown)
    try:
        with warnings.catch_warnings(action="always", category=QuantizationWarning):
            warnings.showwarning = show
            yield
    finally:
        ON_COMMAND_LINE.reset(interface)
        _SHOWN.reset(record)
