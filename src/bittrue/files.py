"""Writing files so that a failure never damages an earlier one."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bittrue.errors import QuantizationError

PathLike = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise QuantizationError(
            f"Expected a file path, and got {type(path).__name__}. Check the argument order."
        )
    return Path(path).expanduser()


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a scratch twin of `path`; on success move it, and any files beside it, into place."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            raise IsADirectoryError("it is a folder")
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".bittrue-") as folder:
            yield Path(folder) / path.name
            # The main file goes last, so that it never points at a side file that is missing.
            written = sorted(Path(folder).iterdir(), key=lambda file: file.name == path.name)
            # Some writers make their files private; an ordinary new file shows the usual mode.
            (probe := Path(folder) / ".mode").touch()
            for file in written:
                file.chmod(probe.stat().st_mode)
                with file.open("rb+") as handle:
                    os.fsync(handle.fileno())
            for file in written:
                file.replace(path.parent / file.name)
    except OSError as error:
        raise QuantizationError(
            f"Cannot write {str(path)!r}: {error.strerror or error}. Any earlier file is intact. "
            "Free some space, or choose another path."
        ) from error
