"""`export`: writing a quantized model to a file, which is checked before it takes its name."""

import json
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

from bittrue.capture.calls import BATCH
from bittrue.capture.graph import Graph
from bittrue.capture.specialization import specialized
from bittrue.errors import QuantizationError, QuantizationWarning, advice, and_more, check_choice
from bittrue.exporters.encodings import Version, module_document
from bittrue.exporters.onnx_file import write_onnx
from bittrue.exporters.onnx_graph import FORM_KEY, TARGET_KEY, BuiltGraph, FileForm, build_graph
from bittrue.exporters.side_files import earlier_side_files, side_files
from bittrue.exporters.tensors import write_tensors
from bittrue.files import PathLike, as_path, staged
from bittrue.runtimes.export_check import check_file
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
    check: bool = True,
    metadata: Mapping[str, str] | None = None,
) -> Path:
    """Write `.onnx`, a QDQ graph with float inputs and outputs, or `.safetensors`, its integers.

    The target's side files go beside an ONNX file. `form` "clip" writes TIDL's float graph with
    Clip nodes, and "float" a float graph with an encodings file. `batch_size` fixes every shape.
    `encodings` is the version of an encodings file to add. With `inputs`, one batch, a safetensors
    file also holds every layer's integer output. A path in `.encodings` gets the ranges by module.

    An ONNX file is first run against `eval()`, unless `check` is false, and `metadata` adds entries
    of your own to it.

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
        ("metadata", metadata is not None, ".onnx"),
        ("inputs", inputs is not None, ".safetensors"),
    ):
        if given and suffix != wanted:
            raise QuantizationError(
                f"{option} does not apply to {str(file)!r}. Leave it out, or write {wanted}."
            )
    entries = {} if metadata is None else metadata
    if (
        not isinstance(entries, Mapping)
        or not all(isinstance(text, str) for pair in entries.items() for text in pair)
        or entries.keys() & {FORM_KEY, TARGET_KEY}
    ):
        raise QuantizationError(
            f"metadata must map strings to strings, without the keys {FORM_KEY} and {TARGET_KEY}."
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
    export_onnx(qmodel, file, form, batch_size, encodings, check, entries)
    return file


def export_onnx(
    qmodel: QuantizedModel,
    file: Path,
    form: FileForm = "qdq",
    batch_size: int | None = None,
    encodings: Version | None = None,
    check: bool = True,
    metadata: Mapping[str, str] | None = None,
) -> list[Path]:
    """Returns every file that was written."""
    if form == "clip":
        _check_clip_form(qmodel)
    graph = _graph_to_write(qmodel, batch_size)
    built = build_graph(qmodel, graph, form)
    built.metadata.update(metadata or {})
    texts, (outdated, foreign) = (
        side_files(qmodel, built, form, encodings),
        earlier_side_files(file),
    )
    with staged(file, outdated) as scratch:
        write_onnx(built, scratch, repr(str(file)))
        for ending, text in texts.items():
            scratch.with_name(scratch.stem + ending).write_text(text, "utf-8")
        written = sorted(file.with_name(each.name) for each in scratch.parent.iterdir())
        notes = _cpu_notes(qmodel, built) if form == "qdq" else []
        notes += _checked(qmodel, graph, built, form, scratch, file) if check else []
        notes += [
            f"{str(other)!r} was not written with {file.name!r}, and may describe another model. "
            "It is left as it is; move it away before you hand the folder over."
            for other in foreign
            if other not in written
        ]
        for note in notes:  # here, so that a warning that is raised leaves the earlier file
            warnings.warn(note, QuantizationWarning, stacklevel=3)
    return written


def _checked(
    qmodel: QuantizedModel,
    graph: Graph,
    built: BuiltGraph,
    form: FileForm,
    scratch: Path,
    file: Path,
) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        # A float graph computes no integers, so the same layers are checked between Q and DQ nodes.
        if form != "qdq":
            built, scratch = build_graph(qmodel, graph, "qdq"), Path(folder) / "model.onnx"
            write_onnx(built, scratch, repr(str(file)))
        # Such a file is right on the CPUs that it is for, and this need not be one of them.
        unsigned = bool(built.body.overflowing) or not qmodel.target.weights.avoid_saturation
        return check_file(qmodel, graph, scratch, file, unsigned)


def _cpu_notes(qmodel: QuantizedModel, built: BuiltGraph) -> list[str]:
    notes = []
    if layers := built.body.overflowing:
        notes.append(
            f"The weights of {and_more(layers)} hold the code -128, which can overflow on Arm64 "
            "CPUs, so use this file on x86-64 only. For one that runs on both, quantize the float "
            'model again, for the target "onnxruntime"'
            + advice(": bittrue.quantize(qmodel.model, data).", ".")
        )
    if layers := qmodel._deployment().unportable:
        notes.append(
            f"On Arm64 CPUs {and_more(layers)} can be a step off, because the scale cannot be "
            "moved away from rounding ties. Use a target whose activation scales are neither "
            "fixed nor powers of two."
        )
    return notes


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
            f"The bias of {and_more(large)} needs "
            "over 16 bits, and TIDL may clip it when it imports this form. The QDQ form has 32.",
            QuantizationWarning,
            stacklevel=4,
        )
