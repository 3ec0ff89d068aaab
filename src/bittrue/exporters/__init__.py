"""Writing a quantized model to a file."""

import json
import warnings
from pathlib import Path
from typing import Any, get_args

from bittrue.capture.calls import BATCH
from bittrue.capture.graph import Graph
from bittrue.capture.specialization import specialized
from bittrue.errors import QuantizationError, QuantizationWarning, check_choice
from bittrue.exporters.encodings import Version, module_document
from bittrue.exporters.onnx_file import write_onnx
from bittrue.exporters.onnx_graph import FileForm, build_graph
from bittrue.exporters.side_files import side_files
from bittrue.exporters.tensors import write_tensors
from bittrue.files import PathLike, as_path, staged
from bittrue.simulation.model import QuantizedModel, unwrap

_CLIP_BIAS_LIMIT = 2**15


def export(
    qmodel: QuantizedModel,
    path: PathLike,
    *,
    form: FileForm = "qdq",
    batch_size: int | None = None,
    encodings: Version | None = None,
    inputs: Any = None,
) -> Path:
    """Write `.onnx`, a QDQ graph with float inputs and outputs, or `.safetensors`, its integers.

    The target's side files go beside an ONNX file. `form` "clip" writes TIDL's float graph with
    Clip nodes, and "float" a float graph with an encodings file. `batch_size` fixes every shape.
    `encodings` is the version of an encodings file to add. With `inputs`, one batch, a safetensors
    file also holds every layer's integer output. A path in `.encodings` gets the ranges by module.

    Folders are created, and an earlier file survives any failure. Returns the path.
    """
    qmodel, file = unwrap(qmodel, "export"), as_path(path)
    suffix = file.suffix.lower()
    if suffix not in (".onnx", ".safetensors", ".encodings"):
        raise QuantizationError(
            f"Cannot tell the format of {str(file)!r}. End the name in .onnx or .safetensors, "
            "or for AIMET in .encodings."
        )
    check_choice("form", form, get_args(FileForm))
    if encodings is not None:
        check_choice("encodings", encodings, get_args(Version))
    for option, given, wanted in (
        ("form", form != "qdq", ".onnx"),
        ("batch_size", batch_size is not None, ".onnx"),
        ("encodings", encodings is not None, ".onnx"),
        ("inputs", inputs is not None, ".safetensors"),
    ):
        if given and suffix != wanted:
            raise QuantizationError(
                f"{option} does not apply to {str(file)!r}. Leave it out, or write {wanted}."
            )
    qmodel._require_calibration("Export")
    if suffix == ".safetensors":
        write_tensors(qmodel, file, inputs)
        return file
    if suffix == ".encodings":
        text = json.dumps(module_document(qmodel), indent=2) + "\n"
        with staged(file) as scratch:
            scratch.write_text(text, "utf-8")
        return file
    if form == "clip":
        _check_clip_form(qmodel)
    built = build_graph(qmodel, _graph_to_write(qmodel, batch_size), form)
    write_onnx(built, file, side_files(qmodel, built, form, encodings))
    return file


def _graph_to_write(qmodel: QuantizedModel, batch_size: int | None) -> Graph:
    if batch_size is None and not qmodel.target.file.static_shapes:
        return qmodel._graph
    call, main = qmodel._example.filled(qmodel._device), qmodel._variants.main
    if batch_size is not None:
        if type(batch_size) is not int or batch_size < 1:
            raise QuantizationError(f"batch_size={batch_size!r} is no size. Give 1 or more.")
        call = call.resized(main.axes, {BATCH: batch_size})
        if call.sizes(main.axes).get(BATCH) != batch_size or not main.accepts(call):
            raise QuantizationError(
                f"The model was captured for another batch size than {batch_size}, and takes "
                "another path for this one. Prepare it with an example of that size."
            )
    return specialized(qmodel._graph, qmodel.model, call.tensors)


def _check_clip_form(qmodel: QuantizedModel) -> None:
    target = qmodel.target
    if not target.file.clip_options:
        raise QuantizationError(
            f'The target {target.name!r} does not take form="clip", which can only give symmetric '
            'power-of-two ranges. Leave form out, or quantize for target="tidl-tda4vm".'
        )
    encodings = qmodel._deployment().encodings.items()
    large = [
        n for n, e in encodings if e.bias is not None and e.bias.abs().max() >= _CLIP_BIAS_LIMIT
    ]
    if large:
        warnings.warn(
            f"The bias of {large[0]!r}{f' and {len(large) - 1} more' * (len(large) > 1)} needs "
            "over 16 bits, and TIDL may clip it when it imports this form. The QDQ form has 32.",
            QuantizationWarning,
            stacklevel=3,
        )
