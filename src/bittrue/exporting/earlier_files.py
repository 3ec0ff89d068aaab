"""Which of the files at an export's destination bittrue wrote. `files.ownership` has the rule."""

import json
import os
from contextlib import suppress
from pathlib import Path

from bittrue.backends import format_of
from bittrue.backends.onnx import files_and_tensors
from bittrue.backends.protocol import CACHE_KEY
from bittrue.errors import QuantizationError
from bittrue.files.ownership import RECORD_KEY, TARGET_KEY, is_sealed, recorded
from bittrue.targets import Target

_ENDINGS = {
    ".onnx": (".encodings", ".compile_options.json", ".fix_positions.json", ".onnx.data"),
    ".tflite": (".cc", ".h"),
}
# What the releases that kept no record wrote.
_C_HEADINGS = (
    b"// A model for tflite-micro, written by bittrue.",
    b"// The bytes of the model that its header declares, written by bittrue.",
)
_CLIENT_FILES = "config.json", "generation_config.json", "tokenizer*", "chat_template.jinja"


def named_like_side_files(path: Path) -> list[Path]:
    """The files that are there, and that a reader would take for side files of `path`."""
    names = (path.stem + ending for ending in _ENDINGS.get(path.suffix.lower(), ()))
    return [file for file in map(path.with_name, names) if os.path.isfile(file)]  # noqa: PTH113


def entries_of_export(path: Path) -> dict[str, str]:
    """The file's metadata. It is empty unless bittrue wrote the file."""
    with suppress(QuantizationError):
        if path.is_file() and TARGET_KEY in (
            found := format_of(path.suffix).backend.metadata(path)
        ):
            return found
    return {}


def side_files_of(path: Path, clients: bool = False) -> list[Path]:
    """Those of the export that is at `path` now.

    `clients` adds a language model's configuration and tokenizer, which other files may share.
    """
    present = named_like_side_files(path)
    if path.suffix.lower() == ".tflite":
        return [file for file in present if is_sealed(file) or _heading(file) in _C_HEADINGS]
    if not (present or clients) or not (entries := entries_of_export(path)):
        return []
    if RECORD_KEY in entries:
        return [f for f in recorded(path, entries[RECORD_KEY]) if clients or f in present]
    shared = _CLIENT_FILES if clients and CACHE_KEY in entries else ()
    return [
        *_unrecorded(path, present, entries[TARGET_KEY]),
        *(file for pattern in shared for file in path.parent.glob(pattern)),
    ]


def _heading(file: Path) -> bytes:
    with suppress(OSError), file.open("rb") as handle:
        return handle.readline(100).rstrip()
    return b""


def _unrecorded(path: Path, present: list[Path], target: str) -> list[Path]:
    """For an ONNX file with no record: those that it refers to, or that its target always gets."""
    names, tensors = files_and_tensors(path)
    kinds = Target.load(target).file.side_files if target in Target.names() else ()
    names |= {f"{path.stem}.{kind}.json" for kind in kinds}
    return [
        file
        for file in present
        if file.name in names or (file.suffix == ".encodings" and _describes(file, tensors))
    ]


def _describes(file: Path, tensors: set[str]) -> bool:
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        document = json.loads(file.read_bytes())
        keys = "encodings", "activation_encodings", "param_encodings"
        entries = [entry for key in keys for entry in document.get(key, ())]
        names = {entry if isinstance(entry, str) else entry["name"] for entry in entries}
        return bool(names) and names <= tensors
    return False
