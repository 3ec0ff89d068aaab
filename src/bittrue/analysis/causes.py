"""Why a tensor does harm, and the overrides that would stop it."""

import glob
from typing import Any

from bittrue.analysis.profiles import Profile
from bittrue.errors import advice
from bittrue.methods.isolation import Errors, Key
from bittrue.model.quantized_model import QuantizedModel
from bittrue.planning import Kind

ADVICE = {
    "clipping": "These values pass the calibrated range. Calibrate on data like this.",
    "mask": "Large stand-ins for minus infinity set the range. Apply the mask with torch.where.",
    "mixed ranges in a concat": "Its parts share one scale. Bring them to a similar size.",
    "outlier channel": "A few channels set the range for all.",
    "uneven channels": "One scale serves rows of very different size.",
    "dead channels": "Many channels are always zero, so few carry the signal. Prune or retrain.",
    "too few bits": "Give it more bits, or train with quantization.",
    "rounding": "Nothing stands out; only more bits or training would help.",
}


def advice_for(qmodel: QuantizedModel, cause: str) -> str:
    if cause not in ("outlier channel", "uneven channels"):
        return ADVICE[cause]
    if qmodel.improvements or qmodel.quantizers.corrected_weights.any():  # it has had its turn
        return f"{ADVICE[cause]} Use this layer's override, or train with quantization."
    return ADVICE[cause] + advice(" Try equalize, or effort='default'.", " Try --effort default.")


def cause_of(errors: Errors, key: Key, profile: Profile) -> str:
    plan = errors.plan
    if key[0] == "weight":
        fmt = plan.weights[key[1]].format
        if not fmt.per_channel and profile.spread > 4:
            return "uneven channels"
        if profile.is_cramped(0.15):
            return "outlier channel"
        return "too few bits" if fmt.bits < 8 else "rounding"
    bits = plan.grids[key[1]].format.bits
    if profile.clipped > (0.01 if bits >= 8 else 0.1):
        return "clipping"
    if _mixes_ranges(errors, key[1], profile):
        return "mixed ranges in a concat"
    if profile.spread > 12:
        return "outlier channel"
    values = profile.histogram.sorted_values()[0]
    if len(values) > 2 and values[0] < 0:
        gap, index = values.diff().max(0)
        if gap > 0.8 * (values[-1] - values[0]) and values[index] < -4 * values[-1].abs():
            return "mask"
    if profile.dead > 0.5:
        return "dead channels"
    return "too few bits" if bits < 8 else "rounding"


def _mixes_ranges(errors: Errors, key: str, profile: Profile) -> bool:
    graph = errors.qmodel.simulation.graph
    if key not in graph.nodes or graph[key].op != "cat":
        return False
    axis = graph[key].args["dim"]
    widths = [graph[name].example[axis] for name in graph[key].inputs]
    if sum(widths) != len(profile.peaks):  # joined along another axis than the channels
        return profile.is_cramped(0.1)
    sizes = [float(part.max()) for part in profile.peaks.split(widths)]
    return max(sizes) > 8 * min(sizes)


def remedy(errors: Errors, key: Key, cause: str) -> dict[str, Any]:
    """Overrides that remove most of the tensor's error, within what the target allows."""
    plan, target = errors.plan, errors.qmodel.target
    if cause == "clipping":
        return {}
    if key[0] == "weight":
        fmt = plan.weights[key[1]].format
        names = [step.name for step in plan.layers.values() if step.weight == key[1]]
        wider = [bits for bits in target.weights.bits if bits > fmt.bits]
        change: Any = "float"
        if cause == "uneven channels" and target.weights.per_channel:
            change = {"per_channel": True}
        elif wider:
            change = {"weight_bits": 8 if 8 in wider else max(wider)}
            change |= {"block_size": None} if fmt.block else {}
        return {glob.escape(name): change for name in names}
    steps = [step for step in plan.steps if step.grid == key[1] and step.kind is not Kind.MOVE]
    wider = [b for b in target.activations.bits if b > plan.grids[key[1]].format.bits]
    if wider:
        change = {"activation_bits": 8 if 8 in wider and cause == "too few bits" else max(wider)}
        return {glob.escape(step.output): change for step in steps}
    held = {step.output for step in plan.steps if step.grid == key[1]}
    involved = [s for s in plan.steps if s.covers and (s.grid == key[1] or held & set(s.operands))]
    return {glob.escape(step.name): "float" for step in involved}
