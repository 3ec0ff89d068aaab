"""Keeping the scales of a quantized file that the model was read from."""

from contextlib import suppress

from bittrue.capture.imported import FileScale, Imported
from bittrue.errors import QuantizationError
from bittrue.model.encodings.editing import Encodings
from bittrue.model.encodings.encoding import Encoding
from bittrue.model.encodings.module_tensors import ModuleTensors
from bittrue.model.simulation import Simulation
from bittrue.planning import Kind


def keep_file_scales(simulation: Simulation) -> bool:
    """They are frozen. A tensor whose width or scheme is another here keeps its calibration.

    Returns whether there were weights with scales, and all of them have kept those.
    """
    encodings, model = Encodings(simulation), simulation.model
    scales = model.file_scales if isinstance(model, Imported) else ()
    modules, kept = encodings.modules() if scales else {}, list[bool]()
    for each in scales:
        name = _tensor_of(each, modules.get(each.owner), simulation)
        fmt = encodings.format(name) if name else None
        if name and fmt and fmt.bits == each.bits and not encodings.is_frozen(name):
            grid = each.scale, each.offset, 2**fmt.bits - 1
            with suppress(QuantizationError):
                encodings.set(name, Encoding(fmt.bits, fmt.scheme != "asymmetric", *grid))
                encodings.freeze(name)
        kept += [bool(name and encodings.is_frozen(name))] * (each.part == "weight")
    return bool(kept) and all(kept)


def _tensor_of(found: FileScale, owner: ModuleTensors | None, simulation: Simulation) -> str | None:
    """None if the plan does not round that tensor, or has folded a gain into it."""
    plan = simulation.plan
    if found.part != "weight":
        name = owner.output if owner and found.part == "output" else found.owner
        step = plan.producers.get(name)
        return name if step and step.kind is not Kind.MOVE else None
    name = owner.weights.get("weight", "") if owner else ""
    step = plan.layers.get(name.removesuffix(".weight"))
    return name if step and bool((simulation.layer(step).gain == 1).all()) else None
