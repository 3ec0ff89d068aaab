"""The files that a vendor's tools need beside the ONNX file."""

import json
from typing import Any

from bittrue.exporters.encodings import FileEncodings, Version, encodings_document, encodings_of
from bittrue.exporters.onnx_graph import BuiltGraph, FileForm
from bittrue.numerics.formats import position_of
from bittrue.simulation.encoding import Encoding
from bittrue.simulation.model import QuantizedModel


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
