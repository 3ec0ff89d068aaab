"""The files of `sim.export` and `sim.onnx.export`."""

import copy
import glob
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

import bittrue as bt
from bittrue.compat.aimet.bias_quantizer import BiasQuantizer
from bittrue.compat.refusals import only_defaults, refuse
from bittrue.compat.unknown_names import checked
from bittrue.errors import and_more, check_choice
from bittrue.exporting.encodings import Version
from bittrue.exporting.formats import checked_names, export_graph
from bittrue.files import PathLike, all_or_nothing, as_path
from bittrue.model.encodings.replanning import replan
from bittrue.model.quantized_model import unwrap

_EITHER: tuple[tuple[Any, ...], str] = (None, False, True), ""
_OPTIONS: dict[str, tuple[tuple[Any, ...], str]] = {
    "export_params": ((True,), "The file always holds its weights"),
    "keep_initializers_as_inputs": ((None, False), "Weights are never inputs"),
    "export_int32_bias": ((None, True), "Biases always have 32 bits"),
    "force_activation_as": (("unsigned", None), "The target sets the activations' type"),
    "verbose": ((None, False), "Print the simulation to see its plan"),
    # These choose among ways to the same graph.
    "dynamo": _EITHER,
    "do_constant_folding": _EITHER,
    "prequantize_constants": _EITHER,
}


@dataclass
class OnnxExportApiArgs:
    opset_version: int | None = None
    input_names: Any = None
    output_names: Any = None


def exportable(model: Any) -> bt.QuantizedModel:
    """The model, or a copy in which the tensors that were given no encoding are float."""
    qmodel = unwrap(model, "export")
    for module in qmodel.model.modules():
        for quantizer in vars(module).get("grouped_quantizers", {}).values():
            if isinstance(quantizer, BiasQuantizer):
                quantizer.refresh()
    quantizers = qmodel.quantizers
    given = quantizers.weight_ranges is not None and quantizers.weight_ranges.any()
    if quantizers.calibrated or not (given or quantizers.ranges.any()):
        return qmodel
    qmodel, floats = copy.deepcopy(qmodel), list[str]()
    while lacking := [name for name in _without_range(qmodel) if name not in floats]:
        floats += lacking
        options = qmodel.simulation.setup.options
        overrides = dict(options.overrides)
        for pattern in map(glob.escape, lacking):
            earlier = overrides.pop(pattern, {})
            overrides[pattern] = ({} if earlier == "float" else earlier) | {
                "activation_bits": "float"
            }
        replan(qmodel.simulation, replace(options, overrides=overrides))
    qmodel.quantizers.calibrated.fill_(not _without_range(qmodel))
    warnings.warn(
        f"{and_more(floats)} got no encoding, and so the files leave them in float. Call "
        "compute_encodings first to quantize them too.",
        bt.QuantizationWarning,
        stacklevel=4,
    )
    return qmodel


def _without_range(qmodel: bt.QuantizedModel) -> list[str]:
    known = dict(zip(qmodel.plan.grids, qmodel.quantizers.current_ranges().any(1), strict=True))
    owners = [step for step in qmodel.plan.steps if qmodel.encodings.owns_grid(step.output)]
    return [step.output for step in owners if step.grid and not known[step.grid]]


def write_graphs(
    qmodel: bt.QuantizedModel, file: Path, version: Any, arguments: Any, with_float: bool
) -> None:
    """`file` with integer weights, and beside it AIMET's float form. Each has its encodings."""
    if isinstance(arguments, Mapping | None):
        options = dict(arguments or {})
    elif hasattr(arguments, "opset_version"):
        options = {key: getattr(arguments, key) for key in vars(OnnxExportApiArgs())}
    else:
        raise refuse("export", "onnx_export_args", arguments, "Give a dict or OnnxExportApiArgs")
    if file.suffix.lower() != ".onnx":
        raise refuse("export", "the file", str(file), "End its name in .onnx")
    names = checked_names(qmodel, *(options.pop(f"{s}put_names", None) for s in ("in", "out")))
    opset, axes = options.pop("opset_version", None), options.pop("dynamic_axes", None)
    only_defaults("export", options, _OPTIONS)
    _check_axes(qmodel, axes or {}, names["input_names"] or qmodel.simulation.graph.inputs)
    version = version or os.environ.get("AIMET_ENCODING_VERSION", "1.0.0")
    check_choice("encoding_version", version, get_args(Version))
    qmodel.simulation.require_calibration("Export")
    files: dict[Any, Path] = {"qdq": file, "float": file.with_stem(f"{file.stem}_float")}
    targets = {
        form: _at_opset(qmodel.target, form, opset) for form in list(files)[: 1 + with_float]
    }
    if others := [
        form for form, target in targets.items() if opset not in (None, target.file.opset)
    ]:
        warnings.warn(
            f"{and_more([files[form].name for form in others])} cannot be written at "
            f"opset_version={opset}, and gets {targets[others[0]].file.opset}. Leave it out.",
            bt.QuantizationWarning,
            stacklevel=4,
        )
    with all_or_nothing():
        for form, target in targets.items():
            export_graph(qmodel, files[form], None, version, form=form, target=target, **names)


def _at_opset(target: bt.Target, form: str, opset: Any) -> bt.Target:
    """The integer form of these targets needs opset 21, and the float form 17 or later."""
    if opset is not None and type(opset) is not int:
        raise refuse("export", "opset_version", opset, "Give a whole number")
    if opset is None or form != "float":
        return target
    file = target.file.model_copy(update={"opset": min(max(opset, 17), 21)})
    return target.model_copy(update={"file": file})


def _check_axes(qmodel: bt.QuantizedModel, wanted: Mapping[str, Any], inputs: list[str]) -> None:
    for name, free in zip(inputs, qmodel.simulation.axes, strict=True):
        free = {} if qmodel.target.file.static_shapes else free
        if fixed := [axis for axis in wanted.get(name, ()) if axis not in free]:
            remedy = f"The model or the target needs one size on axis {fixed[0]} of {name!r}"
            raise refuse("export", "dynamic_axes", wanted, remedy)


@checked
def export(model: Any, args: Any, f: PathLike, **options: Any) -> None:
    """AIMET's `onnx.export`, for a simulation or its model: the file with integer weights."""
    qmodel = exportable(model if callable(model) else getattr(model, "model", model))
    write_graphs(qmodel, as_path(f), None, options, with_float=False)
