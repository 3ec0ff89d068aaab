"""A folder beside a job's destination, from which its files move in a way that can be undone."""

import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from bittrue.files.paths import identities

_NAME = re.compile(r"\.bittrue-[a-z0-9_]{8}")
_NEW, _OLD, _JOURNAL = "new", "old", "journal.json"


@dataclass(frozen=True)
class Scratch:
    folder: Path

    @property
    def new(self) -> Path:
        """Where files wait, under the names that they are to have."""
        return self.folder / _NEW

    def move_in(self, names: list[str]) -> None:
        """Give the destination these files as they are in `new`: one that is not there goes."""
        (old := self.folder / _OLD).mkdir()
        journal = {name: sorted(identities([self.new / name])) for name in names}
        (self.folder / _JOURNAL).write_text(json.dumps(journal), "utf-8")
        for name in names:
            file, arrives = self.folder.parent / name, bool(journal[name])
            if os.path.lexists(file):
                with suppress(OSError):  # with a hard link, readers never find the name missing
                    if arrives:
                        (old / name).hardlink_to(file)
                if not (old / name).exists():
                    file.replace(old / name)
            if arrives:
                (self.new / name).replace(file)

    def settle(self) -> None:
        (self.folder / _JOURNAL).unlink()

    def undo(self) -> None:
        """Take back a move that was not settled. A file that has come since then stays."""
        try:
            journal = dict(json.loads((self.folder / _JOURNAL).read_bytes()))
        except (OSError, ValueError, TypeError):  # nothing has moved
            return
        for name, marks in journal.items():
            file, old = self.folder.parent / Path(name).name, self.folder / _OLD / Path(name).name
            is_new = bool(marks) and list(map(list, identities([file]))) == marks
            if os.path.lexists(old) and (is_new or not os.path.lexists(file)):
                old.replace(file)
            elif is_new:
                file.unlink()


@contextmanager
def _owned(folder: Path) -> Iterator[Scratch]:
    """The lock, which ends with its process, tells a job at work from one that was killed."""
    lock = FileLock(f"{folder}.lock", timeout=0)
    lock.acquire()
    try:
        yield Scratch(folder)
    finally:
        try:
            Scratch(folder).undo()  # if that fails, the earlier files stay here for the next job
            shutil.rmtree(folder, ignore_errors=True)
        finally:
            lock.release()
            Path(lock.lock_file).unlink(missing_ok=True)


@contextmanager
def scratch_in(parent: Path) -> Iterator[Scratch]:
    with _owned(parent / f".bittrue-{secrets.token_hex(4)}") as scratch:
        scratch.new.mkdir(parents=True)
        yield scratch


def clear_up(parent: Path) -> None:
    """Undo and remove what killed jobs have left."""
    for folder in parent.glob(".bittrue-*"):
        if _NAME.fullmatch(folder.name) and folder.is_dir() and not folder.is_symlink():
            with suppress(OSError), _owned(folder):  # a lock's Timeout is such an error
                pass
