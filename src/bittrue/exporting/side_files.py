"""The files that a vendor's tools need beside the ONNX file."""

import json
from pathlib import Path
from typing import Any

from bittrue.backends.onnx import add_metadata
from bittrue.backends.protocol import FileForm, Written
from bittrue.exporting.encodings import FileEncodings, Version, encodings_document, encodings_of
from bittrue.files.ownership import RECORD_KEY, record
from bittrue.model.encodings.encoding import Encoding
from bittrue.model.quantized_model import QuantizedModel
from bittrue.numerics.levels import position_of
from bittrue.targets import Target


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
        # They have no ranges, so TI's accelerator must not be given them. The HTP has floats.
        if written.float_nodes and rules.form != "qnn":
            options["deny_list:layer_name"] = ",".join(written.float_nodes)
            options.setdefault("max_num_subgraphs", 16)  # the most; later releases default to 1
        documents[".compile_options.json"] = options
    if "fix_positions" in rules.side_files:
        documents[".fix_positions.json"] = _fix_positions(qmodel, found, written.inputs)
    return {ending: json.dumps(data, indent=2) + "\n" for ending, data in documents.items()}


def endings_for(target: Target) -> list[str]:
    """Those of the side files that the target's ONNX file always gets."""
    kinds = target.file.side_files
    return [f".{kind}" + ".json" * (kind != "encodings") for kind in kinds]


def record_side_files(scratch: Path) -> None:
    """Note in an ONNX file, as it waits to take its place, all that was written beside it."""
    beside = {file: file for file in scratch.parent.iterdir() if file != scratch}
    add_metadata(scratch, RECORD_KEY, record(scratch, beside))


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
