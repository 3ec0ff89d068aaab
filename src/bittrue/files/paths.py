"""The paths that users give, and telling one file from another."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from bittrue.errors import QuantizationError

PathLike = str | os.PathLike[str]
Identity = tuple[int, int, int]  # it outlives a renaming, and is the same through any link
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


def identities(paths: Iterable[Path]) -> frozenset[Identity]:
    """Of those that exist."""
    found = set()
    for path in paths:
        with suppress(OSError, ValueError):
            about = path.stat()
            found.add((about.st_ino, about.st_size, about.st_mtime_ns))
    return frozenset(found)
