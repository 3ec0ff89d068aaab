"""Writing files so that a failure never damages an earlier one."""

import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from bittrue.errors import QuantizationError

PathLike = str | os.PathLike[str]
_LONGEST_NAME, _LONGEST_PATH = 255, 4000


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise QuantizationError(
            f"Expected a file path, and got {type(path).__name__}. Check the argument order."
        )
    # Unlike pathlib's, this leaves a name such as ~model.onnx alone.
    found = Path(os.path.expanduser(path))  # noqa: PTH111
    text = str(found)
    if "\0" in text or any(0xD800 <= ord(c) < 0xE000 for c in text):
        raise QuantizationError(f"The path {text!r:.200} is not valid text. Give another name.")
    if len(text) > _LONGEST_PATH or any(len(p.encode()) > _LONGEST_NAME for p in found.parts):
        raise QuantizationError(
            f"The path {text!r:.200} is too long. Keep each name within {_LONGEST_NAME} bytes."
        )
    return found


@dataclass
class _Writes:
    scratch: ExitStack
    moves: list[Callable[[], None]] = field(default_factory=list)


_OPEN: ContextVar[_Writes | None] = ContextVar("open_writes", default=None)


@contextmanager
def all_or_nothing() -> Iterator[_Writes]:
    """Files that are staged inside take their places together, when this ends without an error."""
    if (outer := _OPEN.get()) is not None:
        yield outer
        return
    with ExitStack() as scratch:
        token = _OPEN.set(writes := _Writes(scratch))
        try:
            yield writes
        finally:
            _OPEN.reset(token)
        for move in writes.moves:
            move()


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise QuantizationError(
            f"Cannot write {str(path)!r}: {error.strerror or error}. Any earlier file is intact. "
            "Free some space, or choose another path."
        ) from error


@contextmanager
def staged(path: Path, outdated: Iterable[Path] = ()) -> Iterator[Path]:
    """Yield a scratch twin of `path`; on success move it, and any files beside it, into place.

    A file keeps the permissions of the one that it replaces. The `outdated` files belong to the
    earlier `path`, and go with it.
    """
    with all_or_nothing() as writes, _writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            raise IsADirectoryError("it is a folder")
        temporary = tempfile.TemporaryDirectory(dir=path.parent, prefix=".bittrue-")
        folder = Path(writes.scratch.enter_context(temporary))
        yield folder / path.name
        # The main file goes last, so that it never points at a side file that is missing.
        written = sorted(folder.iterdir(), key=lambda file: file.name == path.name)
        # Some writers make their files private; an ordinary new file shows the usual mode.
        (probe := folder / f"{folder.name}.mode").touch()
        for file in written:
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
            if (earlier := path.with_name(file.name)).is_dir():
                raise IsADirectoryError(f"{file.name!r} is a folder")
            like = next(each for each in (earlier, path, probe) if each.exists())
            file.chmod(like.stat().st_mode)
        writes.moves.append(partial(_move, written, path, outdated))


def _move(written: list[Path], path: Path, outdated: Iterable[Path]) -> None:
    with _writing(path):
        for file in written:
            file.replace(path.with_name(file.name))
        for file in outdated:
            if file.name not in {each.name for each in written}:
                file.unlink(missing_ok=True)


def write_json(path: Path, data: Any) -> None:
    with staged(path) as scratch:
        scratch.write_text(json.dumps(data, indent=2) + "\n", "utf-8")
