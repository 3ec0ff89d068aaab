"""A job's files, which take their places together or not at all."""

import json
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bittrue.errors import QuantizationError, WriteError
from bittrue.files.ownership import Rights
from bittrue.files.paths import Identity
from bittrue.files.scratch import Scratch, clear_up, scratch_in


@dataclass
class Writes:
    cleanup: ExitStack
    # The user named a folder and not the files in it, so those are replaced only if they are ours.
    chooses_names: bool = False
    rights: Rights = field(default_factory=Rights)
    waiting: dict[Path, Path] = field(default_factory=dict)  # by destination: the new content
    _modes: dict[Path, int] = field(default_factory=dict)

    def supersede(self, files: Iterable[Path]) -> None:
        """These are bittrue's own. Each is replaced, or else removed."""
        self.rights.earlier.update(files)

    def scratch(self, folder: Path) -> Scratch:
        for missing in reversed([each for each in (folder, *folder.parents) if not each.exists()]):
            missing.mkdir(exist_ok=True)
            self.cleanup.callback(_remove_if_empty, missing)
        clear_up(folder)
        return self.cleanup.enter_context(scratch_in(folder))

    def commit(self) -> None:
        names: dict[Path, list[str]] = defaultdict(list)
        scratches: dict[Path, Scratch] = {}
        gone = [f for f in self.rights.earlier - self.waiting.keys() if self.rights.may_remove(f)]
        for file in (*self.waiting, *gone):
            with _writing(file):
                content = self.waiting.get(file)
                real = Path(os.path.realpath(file)) if content else file  # a link stays one
                if (folder := real.parent.resolve()) not in scratches:
                    scratches[folder] = self.scratch(folder)
                if content:
                    self.rights.check(file, content)
                    shutil.move(content, ready := scratches[folder].new / real.name)
                    with ready.open("rb+") as handle:
                        os.fsync(handle.fileno())
                    ready.chmod(self._modes[file])
                names[folder].append(real.name)
        for folder, scratch in scratches.items():
            with _writing(folder / names[folder][-1]):
                scratch.move_in(list(dict.fromkeys(names[folder])))
        for scratch in scratches.values():
            scratch.settle()

    def add(self, main: Path, scratch: Scratch) -> None:
        """Take in `main`, and all else that was written beside it."""
        # The main file goes last, so that it never points at a side file that is missing.
        written = sorted(scratch.new.iterdir(), key=lambda file: file.name == main.name)
        files = {main.with_name(content.name): content for content in written}
        for file, content in files.items():
            self.rights.check(file, content)
        # Some writers make their files private; an ordinary new file shows the usual mode.
        (probe := scratch.folder / "mode").touch()
        for file in files:
            self._modes[file] = next(f for f in (file, main, probe) if f.exists()).stat().st_mode
        self.waiting |= files


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


_OPEN: ContextVar[Writes | None] = ContextVar("open_writes", default=None)


@contextmanager
def all_or_nothing(inputs: Iterable[Identity] = (), folder: Path | None = None) -> Iterator[Writes]:
    """Files that are staged inside take their places together, when this ends without an error.

    `inputs` are files that the job reads. Give `folder` if the user named that, and no file in it.
    """
    if (outer := _OPEN.get()) is not None:
        outer.rights.inputs.update(inputs)
        yield outer
        return
    with ExitStack() as cleanup:
        writes = Writes(cleanup, folder is not None, Rights(inputs=set(inputs)))
        if folder is not None:
            clear_up(folder)
        token = _OPEN.set(writes)
        try:
            yield writes
        except QuantizationError as error:
            for file, content in writes.waiting.items():  # it may have been read where it waits
                error.args = (str(error).replace(repr(str(content)), repr(str(file))),)
            raise
        finally:
            _OPEN.reset(token)
        writes.commit()


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """For files that are read and thrown away. They are written at once, outside any job."""
    token = _OPEN.set(None)
    try:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder)
    finally:
        _OPEN.reset(token)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WriteError(
            f"Cannot write {str(path)!r}: {error.strerror or error}. Any earlier file is intact. "
            "Free some space, or choose another path."
        ) from error


@contextmanager
def staged(path: Path, is_checkpoint: bool = False) -> Iterator[Path]:
    """Yield a scratch twin of `path`; on success move it, and any files beside it, into place.

    A file keeps the permissions of the one that it replaces.
    """
    with all_or_nothing() as writes, _writing(path):
        if not writes.chooses_names:
            writes.rights.named.add(path)
            writes.rights.saved.update([path] * is_checkpoint)
        scratch = writes.scratch(path.parent)
        writes.rights.check(path)
        yield scratch.new / path.name
        writes.add(path, scratch)


def write_json(path: Path, data: Any) -> None:
    with staged(path) as scratch:
        scratch.write_text(json.dumps(data, indent=2) + "\n", "utf-8")
