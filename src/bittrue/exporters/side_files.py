"""The files that a vendor's tools need beside the ONNX file."""

import json
import os
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from bittrue.exporters.encodings import FileEncodings, Version, encodings_document, encodings_of
from bittrue.exporters.onnx_graph import BuiltGraph, FileForm
from bittrue.numerics.formats import position_of
from bittrue.simulation.encoding import Encoding
from bittrue.simulation.model import QuantizedModel

_ENDINGS = ".encodings", ".compile_options.json", ".fix_positions.json"


def side_files(
    qmodel: QuantizedModel, built: BuiltGraph, form: FileForm, version: Version | None
) -> dict[str, str]:
    """Each file's text, by the ending that takes the place of .onnx."""
    rules, found = qmodel.target.file, encodings_of(qmodel, built)
    documents: dict[str, Any] = {}
    if version or form == "float" or "encodings" in rules.side_files:
        documents[".encodings"] = encodings_document(qmodel, found, version or "1.0.0")
    if "compile_options" in rules.side_files and form != "float":
        options = dict(rules.clip_options if form == "clip" else rules.compile_options)
        if built.float_nodes:  # they have no ranges, so the accelerator must not be given them
            options["deny_list:layer_name"] = ",".join(built.float_nodes)
        documents[".compile_options.json"] = options
    if "fix_positions" in rules.side_files:
        documents[".fix_positions.json"] = _fix_positions(qmodel, built, found)
    return {ending: json.dumps(data, indent=2) + "\n" for ending, data in documents.items()}


def earlier_side_files(path: Path) -> tuple[list[Path], list[Path]]:
    """Of the files that would pass for side files of `path`: those of the export that is there
    now, and those from elsewhere. Encodings by module describe no ONNX file, and are neither.
    """
    names = *(path.stem + ending for ending in _ENDINGS), f"{path.name}.data"
    present = [file for file in map(path.with_name, names) if os.path.isfile(file)]  # noqa: PTH113
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False) if present else None
    except (OSError, DecodeError):
        model = None
    ours, foreign = [], []
    for file in present:
        own = model is not None and model.producer_name == "bittrue"
        if file.suffix == ".encodings":
            if (listed := _tensors_in(file)) is None:
                continue
            nodes = model.graph.node if model else ()
            own &= bool(listed) and listed <= {name for node in nodes for name in node.input}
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
    qmodel: QuantizedModel, built: BuiltGraph, found: FileEncodings
) -> dict[str, Any]:
    def pairs(encodings: dict[str, Encoding]) -> dict[str, list[list[int]]]:
        return {name: [[e.bits, position_of(e.scale[0])]] for name, e in encodings.items()}

    inputs = {value.name for value in built.inputs}
    return {
        "target": qmodel.target.name,
        "input": pairs({n: e for n, e in found.activations.items() if n in inputs}),
        "param": pairs(found.parameters),
        "output": pairs({n: e for n, e in found.activations.items() if n not in inputs}),
    }
