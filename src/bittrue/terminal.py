"""Tables and progress bars, in which users' text is never taken for markup or escape codes."""

import io
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from bittrue.errors import printable

_CAPTURING = threading.RLock()


def table(rows: Iterable[Sequence[object]]) -> str:
    """Left-aligned plain text columns."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


@contextmanager
def progress(label: str, total: int | None, show: bool | None) -> Iterator[Callable[[], None]]:
    """Yield a function that advances a bar on stderr. `show=None` draws it only on a terminal."""
    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter if show is None else show):
        yield lambda: None
        return
    columns = TextColumn(label), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=show is None) as bar:
        task = bar.add_task(label, total=total)
        yield lambda: bar.advance(task)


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
