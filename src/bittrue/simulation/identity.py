"""Refusing a `state_dict` that was made for another target, width or architecture.

The facts are written into the *keys* of a few buffers. Tools that average or serialize a
`state_dict` may alter or reject its values, but they all keep its keys.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from bittrue.errors import QuantizationError
from bittrue.planning import Options, Plan
from bittrue.simulation.quantizers import OPTIONAL
from bittrue.targets import Target

_PREFIX = "built_for."
_OPTIONAL = {f"quantizers.{name}" for name in OPTIONAL}


def identity_module(target: Target, options: Options, plan: Plan) -> nn.Module:
    formats = [
        (key, str(entry.format))
        for group in (plan.grids, plan.weights)
        for key, entry in group.items()
    ]
    facts = {
        "target": target.name.replace(".", "_"),
        "weight_bits": options.weight_bits,
        "activation_bits": options.activation_bits,
        "plan": hashlib.sha256(repr(formats).encode()).hexdigest()[:12],
    }
    module = nn.Module()
    for fact, value in facts.items():
        module.register_buffer(f"{fact}={value}", torch.zeros(()))
    return module


def _facts(keys: Any) -> dict[str, str]:
    return dict(
        key.removeprefix(_PREFIX).split("=", 1)
        for key in keys
        if key.startswith(_PREFIX) and "=" in key
    )


def check_state(
    own: Mapping[str, Any], given: Mapping[str, Any], source: str, complete: bool
) -> None:
    """Raise unless `given` fits. `complete` also refuses keys that only one side has."""

    def refuse(difference: str, remedy: str) -> QuantizationError:
        return QuantizationError(f"{source} {difference}. Nothing was loaded. {remedy}.")

    ours, theirs = _facts(own), _facts(given)
    for fact in ("target", "weight_bits", "activation_bits"):
        if theirs.get(fact, ours[fact]) != ours[fact]:
            raise refuse(
                f"was made for {fact}={theirs[fact]}, and this model for {fact}={ours[fact]}",
                "Prepare the model with the same options, or use bittrue.save and bittrue.load",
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
            "quantizes other tensors, or at other widths, than this model",
            "Prepare the model with the same overrides, or use bittrue.save and bittrue.load",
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
        if complete and key not in given and key not in _OPTIONAL:
            raise refuse(
                f"lacks {key!r}",
                "Give the state of a quantized model; float weights go to qmodel.model",
            )
    if complete and (extra := [key for key in given if key not in own and key not in _OPTIONAL]):
        raise refuse(f"has {extra[0]!r}, which this model lacks", remedy)
