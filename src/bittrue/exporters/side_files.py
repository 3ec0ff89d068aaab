"""The files that a vendor's tools need beside the ONNX file."""

import json
import os
from pathlib import Path
from typing import Any

from bittrue.backends.onnx import tensors_read
from bittrue.backends.protocol import FileForm, Written
from bittrue.exporters.encodings import FileEncodings, Version, encodings_document, encodings_of
from bittrue.numerics.levels import position_of
from bittrue.simulation.encodings.encoding import Encoding
from bittrue.simulation.model import QuantizedModel

_ENDINGS = ".encodings", ".compile_options.json", ".fix_positions.json"


def side_files(
    qmodel: QuantizedModel, written: Written, form: FileForm, version: Version | None
) -> dict[str, str]:
    """Each file's text, by the ending that takes the place of .onnx."""
    rules, found = qmodel.target.file, encodings_of(written)
    documents: dict[str, Any] = {}
    if version or form == "float" or "encodings" in rules.side_files:
        documents[".encodings"] = encodings_document(qmodel, found, version or "1.0.0")
    if "compile_options" in rules.side_files and form != "float":
        options = dict(rules.clip_options if form == "clip" else rules.compile_options)
        if written.float_nodes:  # they have no ranges, so the accelerator must not be given them
            options["deny_list:layer_name"] = ",".join(written.float_nodes)
            options.setdefault("max_num_subgraphs", 16)  # the most; later releases default to 1
        documents[".compile_options.json"] = options
    if "fix_positions" in rules.side_files:
        documents[".fix_positions.json"] = _fix_positions(qmodel, found, written.inputs)
    return {ending: json.dumps(data, indent=2) + "\n" for ending, data in documents.items()}


def earlier_side_files(path: Path) -> tuple[list[Path], list[Path]]:
    """Of the files that would pass for side files of `path`: those of the export that is there
    now, and those from elsewhere. Encodings by module describe no ONNX file, and are neither.
    """
    names = *(path.stem + ending for ending in _ENDINGS), f"{path.name}.data"
    present = [file for file in map(path.with_name, names) if os.path.isfile(file)]  # noqa: PTH113
    read = tensors_read(path) if present else None
    ours, foreign = [], []
    for file in present:
        own = read is not None
        if file.suffix == ".encodings":
            if (listed := _tensors_in(file)) is None:
                continue
            own &= bool(listed) and listed <= (read or set())
        ours += [file] * own
        foreign += [file] * (not own)
    return ours, foreign


def _tensors_in(file: Path) -> set[str] | None:
    """The names in an encodings file; None if it goes by modules."""
    try:
        document = json.loads(file.read_bytes())
        if "function_encodings" in document:
            return None
        keys = "encodings", "activation_encodings", "param_encodings"
        entries = [entry for key in keys for entry in document.get(key, ())]
        return {entry if isinstance(entry, str) else entry["name"] for entry in entries}
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return set()


def _fix_positions(
    qmodel: QuantizedModel, found: FileEncodings, inputs: list[str]
) -> dict[str, Any]:
    def pairs(encodings: dict[str, Encoding]) -> dict[str, list[list[int]]]:
        return {name: [[e.bits, position_of(e.scale[0])]] for name, e in encodings.items()}

    return {
        "target": qmodel.target.name,
        "input": pairs({n: e for n, e in found.activations.items() if n in inputs}),
        "param": pairs(found.parameters),
        "output": pairs({n: e for n, e in found.activations.items() if n not in inputs}),
    }
