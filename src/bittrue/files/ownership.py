"""The one rule for which files may be replaced or removed.

The path that the user named may be replaced, unless it is an input of the job or a checkpoint. Any
other file is replaced or removed only if bittrue wrote it, and it has not changed since. There are
two proofs of that. A *record* in a job's main file gives the digests of the others. A text that
cannot be recorded, because it is made from the main file, ends in a *seal*: its own digest.
"""

import filecmp
import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import safetensors

from bittrue.errors import WriteError, advice
from bittrue.files.paths import Identity, identities

RECORD_KEY = "bittrue.files"
# In the metadata of a safetensors file: a checkpoint has the first, and an export the second.
CHECKPOINT_KEY, TARGET_KEY = "bittrue", "bittrue.target"
_SEAL = "Written by bittrue, which replaces this file only while the rest has the SHA-256 {}"
_LAST_LINE = 256


@dataclass
class Rights:
    """What a job knows of the files that it may meet."""

    inputs: set[Identity] = field(default_factory=set)
    named: set[Path] = field(default_factory=set)  # by the user
    saved: set[Path] = field(default_factory=set)  # those of them that a checkpoint is to take
    earlier: set[Path] = field(default_factory=set)  # bittrue's own, from an earlier such job

    def check(self, file: Path, new: Path | None = None) -> None:
        """Raise unless `file` may be replaced. `new` is what would take its place."""
        if problem := self._problem(file, new):
            other = advice("choose another path", "give another -o")
            raise WriteError(
                f"The result would replace {str(file)!r}, which {problem}. Nothing was written. "
                f"Move it away, or {other}."
            )

    def may_remove(self, file: Path) -> bool:
        return self.inputs.isdisjoint(identities([file]))

    def _problem(self, file: Path, new: Path | None) -> str | None:
        if not file.exists():
            return None
        if not file.is_file():
            return "is a folder" if file.is_dir() else "is no ordinary file"
        if self.inputs & identities([file]):
            return "is the float model, or another input of this job"
        if file in self.earlier or is_sealed(file):
            return None
        if (entries := tensor_metadata(file)) is not None and TARGET_KEY not in entries:
            if CHECKPOINT_KEY not in entries:
                return "holds weights that bittrue did not write"
            if file not in self.saved:
                return "is a checkpoint"
        if file in self.named or (new and filecmp.cmp(file, new, shallow=False)):
            return None
        return "bittrue did not write, or which has been changed since"


def tensor_metadata(file: Path) -> dict[str, str] | None:
    """None unless it is a safetensors file."""
    with suppress(safetensors.SafetensorError, OSError), safetensors.safe_open(file, "np") as held:
        return held.metadata() or {}
    return None


def _digest(file: Path) -> str:
    with file.open("rb") as handle:
        return hashlib.file_digest(handle, "sha256").hexdigest()


def record(main: Path, files: Mapping[Path, Path]) -> str:
    """For the metadata of `main`. `files` maps each other path to where its content is now.

    A star stands for the stem of `main`, so that a copy of it does not claim the original's files.
    """

    def key(file: Path) -> str:
        name = file.relative_to(main.parent).as_posix()
        return f"*{name.removeprefix(main.stem)}" if name.startswith(f"{main.stem}.") else name

    return json.dumps({key(file): _digest(content) for file, content in sorted(files.items())})


def recorded(main: Path, text: str) -> list[Path]:
    """The files of a record that are still as they were written."""
    found = []
    with suppress(ValueError, AttributeError, RecursionError):  # a damaged one proves nothing
        for key, digest in json.loads(text).items():
            name = Path(main.stem + key[1:] if key.startswith("*") else key)
            file, is_inside = main.parent / name, not (name.anchor or ".." in name.parts)
            with suppress(OSError):
                found += [file] * (is_inside and file.is_file() and _digest(file) == digest)
    return found


def sealed(text: str, comment: str) -> str:
    """`comment` has {} for the seal, as in "// {}"."""
    text = "".join(f"{line}\n" for line in text.encode(errors="replace").decode().splitlines())
    digest = hashlib.sha256(text.encode()).hexdigest()
    return f"{text}{comment.format(_SEAL.format(digest))}\n"


def is_sealed(file: Path) -> bool:
    with suppress(OSError, ValueError):
        with file.open("rb") as handle:  # a large file is read only if it claims to be
            handle.seek(max(file.stat().st_size - _LAST_LINE, 0))
            if _SEAL.format("").encode() not in handle.read(_LAST_LINE):
                return False
        rest, _, last = (text := file.read_text("utf-8")).removesuffix("\n").rpartition("\n")
        return _SEAL.format(hashlib.sha256(text[: len(rest) + 1].encode()).hexdigest()) in last
    return False
