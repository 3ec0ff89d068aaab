"""Tables and progress bars, in which users' text is never taken for markup or escape codes."""

import io
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

from bittrue.errors import ON_COMMAND_LINE, printable

_CAPTURING = threading.RLock()
_SECONDS_BETWEEN_LINES = 20.0


def table(rows: Iterable[Sequence[object]]) -> str:
    """Left-aligned plain text columns."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


@contextmanager
def progress(label: str, total: int | None, show: bool | None) -> Iterator[Callable[[], None]]:
    """Yield a function that advances a bar on stderr. `show=None` draws it only on a terminal.

    Where the command has no terminal, it prints lines instead.
    """
    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter if show is None else show):
        yield _Lines(label, total) if show is None and ON_COMMAND_LINE.get() else lambda: None
        return
    counts = (MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("left")) if total else ()
    columns = TextColumn(label), BarColumn(), TimeElapsedColumn(), *counts
    with Progress(*columns, console=console, transient=show is None) as bar:
        task = bar.add_task(label, total=total)
        yield lambda: bar.advance(task)


def stage(label: str, show: bool | None = None) -> AbstractContextManager[object]:
    """For work that has no steps to count."""
    return progress(label, None, show)


class _Lines:
    """One as the stage starts, and then one now and then."""

    def __init__(self, label: str, total: int | None) -> None:
        self._label, self._total, self._done = label, total, 0
        self._start = self._last = time.monotonic()
        print(f"{label}...", file=sys.stderr, flush=True)

    def __call__(self) -> None:
        self._done, now = self._done + 1, time.monotonic()
        if now - self._last < _SECONDS_BETWEEN_LINES or self._done == self._total:
            return
        line, self._last = f"{self._label}: {self._done}", now
        if self._total:
            left = (now - self._start) * (self._total / self._done - 1)
            line += f" of {self._total}, about {timedelta(seconds=round(left))} left"
        print(line, file=sys.stderr, flush=True)


@contextmanager
def captured(descriptor: int) -> Iterator[io.StringIO]:
    """What C libraries print to standard output (1) or error (2). It is there afterwards.

    The descriptor is the whole process's, so threads take turns.
    """
    with _CAPTURING, tempfile.TemporaryFile("w+", errors="replace") as file:
        sys.stdout.flush()
        sys.stderr.flush()
        saved, printed = os.dup(descriptor), io.StringIO()
        os.dup2(file.fileno(), descriptor)
        try:
            yield printed
        finally:
            os.dup2(saved, descriptor)
            os.close(saved)
            file.seek(0)
            printed.write(file.read())
