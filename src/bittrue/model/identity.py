"""Refusing a `state_dict` that was made for another target, width or architecture.

The facts are written into the *keys* of a few buffers. Tools that average or serialize a
`state_dict` may alter or reject its values, but they all keep its keys. The plan is a value.
"""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from bittrue.errors import QuantizationError
from bittrue.graph.nodes import Graph
from bittrue.model.record import Record, mark_of
from bittrue.planning import Options, Plan
from bittrue.planning.per_token import with_zeros_kept
from bittrue.planning.stored import stored
from bittrue.planning.weight_ranges import full_range, narrowed
from bittrue.planning.widening import widened
from bittrue.quantized.quantizers import ADDED_LATER, OPTIONAL
from bittrue.targets import Target

_PREFIX = "built_for."
RECORD = f"{_PREFIX}_extra_state"
_OPTIONAL = {RECORD} | {f"quantizers.{name}" for name in (*OPTIONAL, *ADDED_LATER)}
_OPTIONAL |= {_PREFIX + fact for fact in ("portable", "wide", "pruned", "float")}
# A gain that is not finite counts as none. The last three may hold infinity.
_GAINS, _MEASURED = ("range_gain", "weight_gain"), ("extent", "channel_ranges", "corrected_weights")


def _is_optional(key: str) -> bool:
    return key.partition("=")[0] in _OPTIONAL


class Identity(nn.Module):
    def __init__(self, graph: Graph, target: Target, options: Options, plan: Plan) -> None:
        super().__init__()
        self._parts, self._packed = (graph, target, options, plan), torch.zeros(0)
        for fact, value in facts_of(target, options, plan).items():
            self.register_buffer(f"{fact}={value}", torch.zeros(()))

    def get_extra_state(self) -> torch.Tensor:
        if not len(self._packed):
            graph, target, options, plan = self._parts
            self._packed = Record(options, stored(plan), mark_of(target, graph)).packed()
        return self._packed.to(next(self.buffers()).device, copy=True)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """The model has been made to fit the state by now."""


def facts_of(target: Target, options: Options, plan: Plan) -> dict[str, str]:
    # Which weights have the code -128, and which grids were widened, are facts of their own,
    # which a model takes from a state.
    plain = widened(narrowed(plan, target, but=plan.weights), target, ())
    formats = [
        (key, str(entry.format))
        for group in (plain.grids, plain.weights)
        for key, entry in group.items()
    ]
    formats += [(step.name, str(step.token_bits)) for step in plan.steps if step.token_bits]
    facts = {
        "target": target.name.replace(".", "_"),
        "weight_bits": str(options.weight_bits),
        "activation_bits": str(options.activation_bits),
        "plan": hashlib.sha256(repr(formats).encode()).hexdigest()[:12],
    }
    if plan.hardware.portable:
        facts["portable"] = _bits(plan.weights, set(full_range(plan, target)))
    if plan.hardware.transformers != "float":
        facts["transformers"] = plan.hardware.transformers
    if "transformers" in facts or plan.widened:
        facts["wide"] = _bits(plan.grids, plan.widened)
    if pruned := {key for key, weight in plan.weights.items() if weight.pruned}:
        facts["pruned"] = _bits(plan.weights, pruned)
    if options.left_float:  # the name of a buffer can hold no dot
        facts["float"] = "-".join(name.encode().hex() for name in options.left_float)
    return facts


def _bits(keys: Iterable[str], chosen: set[str]) -> str:
    return f"{sum(1 << i for i, key in enumerate(keys) if key in chosen):x}"


def _chosen(keys: Iterable[str], bits: str) -> list[str]:
    try:
        number = int(bits, 16)
    except ValueError:
        raise _damaged() from None
    return [key for i, key in enumerate(keys) if number >> i & 1]


def _damaged() -> QuantizationError:
    return QuantizationError(
        "This state_dict has a damaged 'built_for' key. Nothing was loaded. Save it again."
    )


def left_float_in(facts: Mapping[str, str]) -> tuple[str, ...]:
    """The nodes that the state's calibration has left in float."""
    try:
        return tuple(bytes.fromhex(x).decode() for x in facts.get("float", "").split("-") if x)
    except ValueError:
        raise _damaged() from None


def facts_in(keys: Any) -> dict[str, str]:
    return dict(
        key.removeprefix(_PREFIX).split("=", 1)
        for key in keys
        if key.startswith(_PREFIX) and "=" in key
    )


def formats_of(given: Mapping[str, Any], target: Target, plan: Plan) -> tuple[Target, Plan]:
    """The target and plan that give a state its own numbers.

    The fact "portable" has a bit for each weight that keeps -128. A state without it was made
    with no regard for Arm64. The fact "wide" has a bit for each grid that was widened, and
    "pruned" for each weight that is not turned.
    """
    facts = facts_in(given)
    if "plan" in facts:
        plan = widened(plan, target, set(_chosen(plan.grids, facts.get("wide", "0"))))
        plan = with_zeros_kept(plan, set(_chosen(plan.weights, facts.get("pruned", "0"))))
    if "plan" not in facts or not plan.hardware.is_onnx_runtime:
        return target, plan
    full = _chosen(plan.weights, facts.get("portable", "0"))
    target = target.model_copy(update={"portable": "portable" in facts})
    return target, narrowed(plan, target, full)


def check_state(
    own: Mapping[str, Any], given: Mapping[str, Any], source: str, complete: bool
) -> None:
    """Raise unless `given` fits. `complete` also refuses keys that only one side has."""

    def refuse(difference: str, remedy: str) -> QuantizationError:
        return QuantizationError(f"{source} {difference}. Nothing was loaded. {remedy}.")

    ours, theirs = facts_in(own), facts_in(given)
    for fact in ("target", "weight_bits", "activation_bits"):
        if theirs.get(fact, ours[fact]) != ours[fact]:
            raise refuse(
                f"was made for {fact}={theirs[fact]}, and this model for {fact}={ours[fact]}",
                "Prepare the model with the same options, or use bittrue.save and bittrue.load",
            )
    if theirs.get("transformers", own_form := ours.get("transformers", "float")) != own_form:
        raise refuse(
            f'was made for transformers="{theirs["transformers"]}", and this model has '
            f'"{own_form}"',
            "Prepare the model again with the first, or use bittrue.save and bittrue.load",
        )
    other_plan = theirs.get("plan", ours["plan"]) != ours["plan"]
    remedy = "Use the architecture that it was made from"
    for key in own:
        if key.startswith("model.") and key in given:
            shapes = [tuple(getattr(state[key], "shape", ())) for state in (given, own)]
            if shapes[0] != shapes[1]:
                raise refuse(
                    f"has {key[6:]!r} with shape {shapes[0]}, and this model {shapes[1]}", remedy
                )
    if complete or other_plan:
        for key in own.keys() ^ given.keys():
            if key.startswith("model."):
                side = "lacks" if key in own else "has"
                rest = "which this model has" if key in own else "which this model lacks"
                raise refuse(f"{side} {key[6:]!r}, {rest}", remedy)
    if other_plan:
        raise refuse(
            "quantizes other tensors, or at other bit widths, than this model",
            "Prepare the model with the same overrides and block_size, or use bittrue.save and "
            "bittrue.load",
        )
    for key in own:
        resizable = key == "quantizers.weight_offset"
        if (
            key.startswith("quantizers.")
            and key in given
            and not resizable
            and given[key].shape != own[key].shape
        ):
            raise refuse(f"has {key!r} in another shape than this model", remedy)
        if complete and key not in given and not _is_optional(key):
            raise refuse(
                f"lacks {key!r}",
                "Give the state of a quantized model; float weights go to qmodel.model",
            )
    for key, value in given.items():
        owner, _, name = key.partition(".")
        if owner != "quantizers" or name in _GAINS or not torch.is_tensor(value) or value.is_meta:
            continue
        if (value.isnan() if name in _MEASURED else ~value.isfinite()).any():
            raise refuse(f"has NaN or infinity in {key!r}", "Use an earlier one, or quantize again")
    if complete and (extra := [key for key in given if key not in own and not _is_optional(key)]):
        raise refuse(f"has {extra[0]!r}, which this model lacks", remedy)
