"""What a target's device would do wrongly with a file: refusals, and notes to warn with."""

from pathlib import Path

from bittrue.errors import QuantizationError, advice, and_more
from bittrue.ir import ops
from bittrue.model.quantized_model import QuantizedModel
from bittrue.planning.refusals import float_steps
from bittrue.planning.regions import only_returned
from bittrue.quantized.constraints import narrow_biases


def cpu_notes(qmodel: QuantizedModel) -> list[str]:
    if not (layers := qmodel.simulation.deployment().unportable):
        return []
    return [
        f"On Arm64 CPUs {and_more(layers)} can be a step off, because the scale cannot be "
        "moved away from rounding ties. Use a target whose activation scales are neither "
        "fixed nor powers of two."
    ]


def refuse_float_layers(qmodel: QuantizedModel, file: Path) -> None:
    graph = qmodel.simulation.graph
    needed = {stage.name for stage in qmodel.program.stages}
    if qmodel.simulation.setup.options.left_float:  # its CPU can still join and move outputs
        needed -= {n for n in only_returned(graph) if graph[n].op == "cat"}
    for step in (step for step in float_steps(qmodel.plan, graph) if step.name in needed):
        raise QuantizationError(
            f"The target {qmodel.target.name!r} computes integers only, and "
            f"{graph[step.name].place} stays float: {step.rule}. {str(file)!r} is not written. "
            f"{step.fix or 'Replace that layer, or run it in your application.'} "
            f"{advice('bittrue.inspect', 'bittrue inspect')} lists all such layers."
        )


def check_clip_form(qmodel: QuantizedModel) -> None:
    target = qmodel.target
    if not target.file.clip_options:
        raise QuantizationError(
            f'The target {target.name!r} does not take form="clip", which can only give symmetric '
            'power-of-two ranges. Leave form out, or quantize for target="tidl-tda4vm".'
        )
    layers = (op for op in qmodel.program if isinstance(op, ops.Weighted))
    if lost := [op.call.name for op in layers if narrow_biases.loses_bias_in_clip_form(op)]:
        raise QuantizationError(
            f"From this form TIDL gives the weights of {and_more(lost)} a finer scale, at which "
            "the bias passes 16 bits and saturates. Write the QDQ form, or quantize again for "
            'target="tidl-tda4vm" without constrain_bias.'
        )


def importer_notes(qmodel: QuantizedModel) -> list[str]:
    """Earlier releases did not know what TI's importer changes, and a user can turn that off."""
    target = qmodel.target
    imported = target.file.compile_options.get("advanced_options:prequantized_model")
    if not imported or target.bias_bits == 16 or target.arithmetic == "tidl":
        return []
    layers = (op for op in qmodel.program if isinstance(op, ops.Weighted))
    lost = [op.call.name for op in layers if narrow_biases.saturates_narrow_bias(op)]
    if lost and not target.weights.per_channel:
        raise QuantizationError(
            f"TI's importer reads a bias as 16 bits, and that of {and_more(lost)} needs more, so "
            "the device would compute something else. Nothing was written. Quantize the float "
            'model again for target="tidl-tda4vm", and leave out constrain_bias=0.'
        )
    changed = "weights and multipliers" if target.weights.per_channel else "biases"
    return [
        f"TI's importer will round this file's {changed} again, which eval() does not follow, so "
        "the device can differ. Quantize the float model again for a built-in TIDL target, and "
        "leave out constrain_bias=0."
    ]
