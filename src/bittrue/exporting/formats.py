"""`export`: writing a quantized model to a file, which is checked before it takes its name."""

import json
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import torch
from torch import Tensor

from bittrue.backends import FORMATS, format_of
from bittrue.backends.protocol import (
    CACHE_KEY,
    DECODER,
    FORM_KEY,
    PAIR_KEY,
    FileForm,
    Io,
    Request,
    Written,
)
from bittrue.capture.calls import BATCH
from bittrue.capture.specialization import specialized, squeezed_axes
from bittrue.errors import QuantizationError, QuantizationWarning, check_choice
from bittrue.execution import Values
from bittrue.exporting import objections
from bittrue.exporting.cached import export_with_cache
from bittrue.exporting.earlier_files import named_like_side_files, side_files_of
from bittrue.exporting.encodings import Version, module_document
from bittrue.exporting.firmware import firmware_files
from bittrue.exporting.seq2seq import export_pair
from bittrue.exporting.side_files import record_side_files, side_files
from bittrue.files import PathLike, all_or_nothing, as_path, staged, write_json
from bittrue.files.ownership import RECORD_KEY, TARGET_KEY
from bittrue.graph.nodes import Graph
from bittrue.ir.program import Stage
from bittrue.lowering.passes import for_file
from bittrue.model.host import needs_float64
from bittrue.model.outputs import OUTPUTS_KEY, chosen
from bittrue.model.quantized_model import QuantizedModel, unwrap
from bittrue.model.sources import inherited_metadata, source_files
from bittrue.targets import Target
from bittrue.verification.export_check import check_file

_RESERVED = FORM_KEY, TARGET_KEY, CACHE_KEY, PAIR_KEY, OUTPUTS_KEY, RECORD_KEY


@needs_float64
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
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    io: Io = "float",
    channels_last: bool = False,
    c_source: bool = False,
    cache: bool = False,
    tokenizer: Any = None,
    outputs: Sequence[int | str] | None = None,
) -> Path:
    """Write the file that the suffix of `path` names, and return the path.

    The suffix is `.onnx`, `.tflite`, `.pte` or `.xmodel` for a graph; `.safetensors` for the
    integers alone; or `.encodings` for the ranges by module. A target's side files go beside an
    ONNX file. Folders are created, and an earlier file survives any failure. `path` is replaced
    unless it is the float model or a checkpoint; any other file only if bittrue wrote it.

    - `form="clip"` writes TIDL's float graph with Clip nodes, and `"float"` a float graph with an
      encodings file.
    - `batch_size` fixes every shape. For a target that takes only fixed shapes it is 1 by default.
    - `encodings` is the version of an AIMET encodings file to add.
    - `inputs` is one batch. A safetensors file then also holds each layer's integer result for it.
    - `check=False` skips running the graph against `eval()` before it is kept.
    - `metadata` adds strings of your own to the file.
    - `input_names` and `output_names` replace the model's own, from the first on.
    - `outputs` keeps only the outputs at those positions or keys, and the layers that they need.
    - `io="integer"` makes the inputs and outputs integers; `channels_last` makes images NHWC.
    - `c_source` adds a `.cc` and a `.h` file for tflite-micro.
    - `cache` gives a language model's file a cache of keys and values, and writes its configuration
      and `tokenizer`, by default its own, beside it. `path` may then be the folder. An encoder and
      a decoder get a file each in that folder, and `tokenizer` may be a processor.
    """
    qmodel, file = unwrap(qmodel, "export"), as_path(path)
    if is_folder := cache and file.suffix.lower() not in (*FORMATS, ".encodings"):
        file /= "model.onnx"
    suffix = file.suffix.lower()
    _check_suffix(file, qmodel.target)
    check_choice("form", form, get_args(FileForm))
    check_choice("io", io, get_args(Io))
    if io == "integer" and form != "qdq":
        raise QuantizationError(f"The form {form!r} is a float graph. Leave out form or io.")
    if encodings is not None:
        check_choice("encodings", encodings, get_args(Version))
    asked = {
        "form": form != "qdq",
        "batch_size": batch_size is not None,
        "encodings": encodings is not None,
        "metadata": metadata is not None,
        "inputs": inputs is not None,
        "input_names": input_names is not None,
        "output_names": output_names is not None,
        "outputs": outputs is not None,
        "io": io != "float",
        "channels_last": channels_last,
        "c_source": c_source,
        "cache": cache,
    }
    if tokenizer is not None and not cache:
        raise QuantizationError("tokenizer goes with a cache. Pass cache=True, or leave it out.")
    for option, given in asked.items():
        if given and suffix not in (wanted := [s for s in FORMATS if option in FORMATS[s].options]):
            raise QuantizationError(
                f"{option} does not apply to {str(file)!r}. Leave it out, or write "
                f"{' or '.join(wanted)}."
            )
        if given and cache and option not in ("cache", "metadata"):
            raise QuantizationError(
                f"A file with a cache has the form that its clients expect. Leave out {option}."
            )
    entries = {} if metadata is None else metadata
    if (
        not isinstance(entries, Mapping)
        or not all(isinstance(text, str) for pair in entries.items() for text in pair)
        or entries.keys() & set(_RESERVED)
    ):
        raise QuantizationError(
            f"metadata must map strings to strings, without the keys {', '.join(_RESERVED)}."
        )
    qmodel.simulation.require_calibration("Export")
    if suffix == ".safetensors":
        program = qmodel.simulation.program(qmodel.simulation.graph, (), probes=True)
        codes = {} if inputs is None else _stored_codes(qmodel, inputs)
        with all_or_nothing(source_files(qmodel.model)), staged(file) as scratch:
            FORMATS[suffix].backend.write(
                program, scratch, Request(qmodel.target, str(file), codes=codes)
            )
        return file
    if suffix == ".encodings":
        write_json(file, module_document(qmodel))
        return file
    if cache and qmodel.simulation.setup.options.seq2seq:
        export_pair(qmodel, file.parent, tokenizer, check, entries)
        return file.parent if is_folder else file.with_name(DECODER)
    if cache:
        export_with_cache(qmodel, file, tokenizer, check, entries)
        return file.parent if is_folder else file
    if outputs is not None:
        kept = chosen(qmodel, outputs)
        qmodel, entries = (
            qmodel.simulation.keeping(kept),
            {**entries, OUTPUTS_KEY: json.dumps(kept)},
        )
    names = checked_names(qmodel, input_names, output_names)
    details = {"form": form, "metadata": entries, "io": io, "channels_last": bool(channels_last)}
    batch_size = device_batch(qmodel) if batch_size is None else batch_size
    export_graph(qmodel, file, batch_size, encodings, check, c_source, **details, **names)
    return file


def checked_names(qmodel: QuantizedModel, inputs: Any, outputs: Any) -> dict[str, Any]:
    """The fields of a `Request` that give the file's inputs and outputs these names."""
    graph, found = qmodel.simulation.graph, {}
    for option, given, own in (
        ("input_names", inputs, graph.inputs),
        ("output_names", outputs, graph.output_names),
    ):
        names = [] if given is None else [given] if isinstance(given, str) else given
        if not (
            isinstance(names, list | tuple)
            and len(names) <= len(own)
            and all(isinstance(name, str) and name and name.isprintable() for name in names)
        ):
            raise QuantizationError(
                f"{option}={given!r:.200} does not fit. Give a list with a name for each of {own}."
            )
        found[option] = [*names, *own[len(names) :]] if names else []
    every = [
        *(found["input_names"] or graph.inputs),
        *(found["output_names"] or graph.output_names),
    ]
    if any(found.values()) and (twice := [name for name in every if every.count(name) > 1]):
        raise QuantizationError(
            f"Two of the file's inputs and outputs would be called {twice[0]!r}. Rename one."
        )
    return found


def _check_suffix(file: Path, target: Target) -> None:
    suffix, suiting = file.suffix.lower(), [s for s, fmt in FORMATS.items() if fmt.suits(target)]
    choices = f"End the name in {' or '.join(suiting)}"
    if suffix not in (*FORMATS, ".encodings"):
        raise QuantizationError(
            f"Cannot tell the format of {str(file)!r}. {choices}, or for AIMET in .encodings."
        )
    if suffix in FORMATS.keys() - suiting:
        raise QuantizationError(
            f"A model for the target {target.name!r} cannot be written as {suffix}. {choices}, or "
            f'quantize for a target such as "{FORMATS[suffix].example}".'
        )


def device_batch(qmodel: QuantizedModel) -> int | None:
    """The batch size to export at: one sample, where the target needs a fixed one."""
    simulation = qmodel.simulation
    main = simulation.setup.variants.main
    single = simulation.example.filled(simulation.device).resized(main.axes, {BATCH: 1})
    batched = BATCH in single.sizes(main.axes)
    return 1 if qmodel.target.file.static_shapes and batched and main.accepts(single) else None


def device_ends(qmodel: QuantizedModel) -> dict[str, Any]:
    """The options of `export` for a device that has no use for floats or for NCHW."""
    if not qmodel.target.abilities.integers_only:
        return {}
    joined_in_float = qmodel.simulation.setup.options.left_float
    return {"io": "float" if joined_in_float else "integer", "channels_last": True}


@needs_float64
def export_graph(
    qmodel: QuantizedModel,
    file: Path,
    batch_size: int | None = None,
    encodings: Version | None = None,
    check: bool = True,
    c_source: bool = False,
    **details: Any,
) -> list[Path]:
    """`details` are fields of the `Request`. Returns every file that was written."""
    request = replace(Request(qmodel.target, repr(str(file))), **details)
    request = replace(request, metadata=inherited_metadata(qmodel.model) | dict(request.metadata))
    request = replace(request, fixed_inputs=qmodel.simulation.example.fixed)
    form = request.form
    if form == "clip":
        objections.check_clip_form(qmodel)
    fmt = format_of(file.suffix)
    if qmodel.target.abilities.integers_only:
        objections.refuse_float_layers(qmodel, file)
    if fmt.one_sample and batch_size is None:
        batch_size = device_batch(qmodel)
    graph = _graph_to_write(qmodel, batch_size, fmt.one_sample)
    if graph is (simulation := qmodel.simulation).graph:
        example = simulation.example.filled(simulation.device)
        request = replace(
            request, squeezed=squeezed_axes(graph, qmodel.model, example, simulation.axes)
        )
    has_side_files = "encodings" in fmt.options
    with all_or_nothing(source_files(qmodel.model)) as writes, staged(file) as scratch:
        writes.supersede(side_files_of(file))
        # An encodings file names each layer's own weight and scales.
        built = _write(qmodel, graph, scratch, request, merges=encodings is None)
        beside = side_files(qmodel, built, form, encodings) if has_side_files else {}
        if c_source:
            beside |= firmware_files(qmodel, scratch)
        for ending, text in beside.items():
            scratch.with_name(scratch.stem + ending).write_text(text, "utf-8")
        if has_side_files:
            record_side_files(scratch)
        written = sorted(file.with_name(each.name) for each in scratch.parent.iterdir())
        notes = objections.cpu_notes(qmodel) if form == "qdq" else []
        notes += objections.importer_notes(qmodel) if form != "float" else []
        notes += _checked(qmodel, graph, request, scratch, file) if check else []
        notes += [
            f"{str(other)!r} was not written with {file.name!r}, and may describe another model. "
            "It is left as it is; move it away before you hand the folder over."
            for other in named_like_side_files(file)
            if other not in (*written, *writes.rights.earlier)
        ]
        for note in notes:  # here, so that a warning that is raised leaves the earlier file
            warnings.warn(note, QuantizationWarning, stacklevel=3)
    return written


def _write(
    qmodel: QuantizedModel, graph: Graph, path: Path, request: Request, merges: bool = False
) -> Written:
    # The reader of a float graph quantizes it, and makes it legal, itself.
    passes = for_file(graph, qmodel.target, qmodel.plan.hardware.by_bytes, merges) * (
        request.form == "qdq"
    )
    program = qmodel.simulation.program(graph, passes)
    return format_of(path.suffix).backend.write(program, path, request)


def _checked(
    qmodel: QuantizedModel, graph: Graph, request: Request, scratch: Path, file: Path
) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        # A float graph computes no integers, so the same layers are checked between Q and DQ nodes.
        if request.form != "qdq":
            scratch = Path(folder) / "model.onnx"
            _write(qmodel, graph, scratch, replace(request, form="qdq", target=qmodel.target))
        # Such a file is right on the CPUs that it is for, and this need not be one of them.
        unsigned = not qmodel.target.weights.avoid_saturation
        return check_file(qmodel, graph, scratch, file, unsigned)


def _stored_codes(qmodel: QuantizedModel, inputs: Any) -> dict[str, Tensor]:
    """The integers that each layer gives for one batch, as a file would store them."""
    simulation, found = qmodel.simulation, {}
    call = simulation.call_for(inputs, "inputs").to(simulation.device)

    def tap(stage: Stage, values: Values) -> None:
        if grid := stage.output.type:
            stored = (values[stage.output] + grid.stored_zero).cpu().numpy().astype(grid.dtype)
            found[stage.name] = torch.from_numpy(stored)

    simulation.interpreter(simulation.graph_for(call)).run(call.tensors, tap)
    return found


def _graph_to_write(qmodel: QuantizedModel, batch_size: int | None, static: bool) -> Graph:
    if batch_size is None and not (static or qmodel.target.file.static_shapes):
        return qmodel.simulation.graph
    call, main = (
        qmodel.simulation.example.filled(qmodel.simulation.device),
        qmodel.simulation.setup.variants.main,
    )
    if batch_size is not None:
        if type(batch_size) is not int or batch_size < 1:
            raise QuantizationError(f"batch_size={batch_size!r} is no size. Give 1 or more.")
        call = call.resized(main.axes, {BATCH: batch_size})
        if call.sizes(main.axes).get(BATCH) != batch_size or not main.accepts(call):
            raise QuantizationError(
                f"The model was captured for another batch size than {batch_size}, and takes "
                "another path for this one. Prepare it with an example of that size."
            )
    return specialized(qmodel.simulation.graph, qmodel.model, call.tensors)
