"""The plan as a checkpoint holds it.

These keys and words are a file format. The classes in `plan.py` may change, and then only the two
functions at the end change with them. A new key needs a default that gives old files their numbers.
"""

import math
from collections.abc import Container
from dataclasses import replace
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from bittrue.numerics.formats import Format
from bittrue.planning.plan import GridPlan, Hardware, Kind, Plan, ScalingPlan, Step, WeightPlan
from bittrue.planning.reasons import Reason
from bittrue.targets.abilities import Form
from bittrue.targets.target import ArithmeticName, BiasOverflow, Shifts, Transformers

_Range = tuple[float, float]


class _Stored(BaseModel):
    model_config = ConfigDict(from_attributes=True, ser_json_inf_nan="strings")


class _Format(_Stored):
    bits: int = Field(ge=1, le=32)
    scheme: Literal["symmetric", "narrow", "unsigned", "asymmetric"]
    per_channel: bool
    power_of_two: bool = False
    rounding: Literal["half_even", "half_up", "half_away", "half_down", "floor"] = "half_even"
    coverage: Literal["whole", "nearest", "open"] = "whole"
    max_position: int | None = None
    block: int = 0


class _Step(_Stored):
    name: str
    kind: Literal[
        "quantize",
        "integer",
        "emulated",
        "move",
        "join",
        "lookup",
        "recurrent",
        "per_token",
        "float",
    ]
    output: str
    rule: str
    operands: tuple[str, ...] = ()
    folded: tuple[str, ...] = ()
    clamps: tuple[str, ...] = ()
    grid: str | None = None
    weight: str | None = None
    bounds: _Range = (-math.inf, math.inf)
    reads_scaled: str | None = None
    writes_scaled: str | None = None
    scaling: str | None = None
    within: str | None = None
    repeats: str | None = None
    activation: str | None = None
    reason: Reason = Reason.OTHER
    fix: str = ""
    index_bits: int = 0
    token_bits: int = 0

    @model_validator(mode="after")
    def _with_reason(self) -> Self:
        """Files before version 8 have only the sentence. This one decides whether they export."""
        if "reason" not in self.model_fields_set and self.rule == "its input is float":
            self.reason = Reason.FLOAT_INPUT
        return self


class _Grid(_Stored):
    format: _Format
    observed: str
    window: _Range = (-math.inf, math.inf)
    scaling: str | None = None
    also: tuple[str, ...] = ()
    fixed: _Range | None = None
    margin: float = 0.0
    planned: _Format | None = None


class _Weight(_Stored):
    format: _Format
    step: str
    paired: bool = False
    rotation: int = 1
    pruned: bool = False


class _Scaling(_Stored):
    channels: int
    axis: int
    shiftable: bool
    smoothed: bool
    holds: Literal["activations", "tokens", "kept"] = "activations"
    heads: int = 0


class _Hardware(_Stored):
    """Its words are those of a target file."""

    arithmetic: ArithmeticName = "onnxruntime"
    form: Form = "onnxruntime"
    shifts: Shifts | None = None
    bias_bits: int = 32
    bias_overflow: BiasOverflow = "coarsen_input"
    first_stretch: int = 14
    portable: bool = False
    transformers: Transformers = "float"
    by_bytes: bool = False


class StoredPlan(_Stored):
    steps: tuple[_Step, ...]
    grids: dict[str, _Grid]
    weights: dict[str, _Weight]
    unlisted: tuple[str, ...] = ()
    scalings: dict[str, _Scaling] = {}
    hardware: _Hardware = _Hardware()

    @model_validator(mode="after")
    def _names_what_it_has(self) -> Self:
        steps, on_grid = {s.name for s in self.steps}, {s.output for s in self.steps if s.grid}
        named: list[tuple[str, str | None, Container[str]]] = []
        for step in self.steps:
            named += ("grid", step.grid, self.grids), ("weight", step.weight, self.weights)
            scalings = step.reads_scaled, step.writes_scaled, step.scaling
            named += [("scaling", key, self.scalings) for key in scalings]
            named += [("operand", name, on_grid) for name in step.operands]
            named += ("step", step.within, steps), ("step", step.repeats, steps)
        named += [("scaling", grid.scaling, self.scalings) for grid in self.grids.values()]
        layers = {step.name for step in self.steps if step.weight}
        named += [("layer", weight.step, layers) for weight in self.weights.values()]
        for kind, name, known in named:
            if name is not None and name not in known:
                raise ValueError(f"its plan names the unknown {kind} {name!r:.200}")
        return self


def stored(plan: Plan) -> StoredPlan:
    return StoredPlan.model_validate(plan)


def restored(plan: StoredPlan) -> Plan:
    def fields(entry: _Grid | _Weight) -> dict:
        return {key: Format(**dict(x)) if isinstance(x, _Format) else x for key, x in entry}

    return Plan(
        tuple(replace(Step(**dict(step)), kind=Kind(step.kind)) for step in plan.steps),
        {key: GridPlan(**fields(grid)) for key, grid in plan.grids.items()},
        {key: WeightPlan(**fields(weight)) for key, weight in plan.weights.items()},
        plan.unlisted,
        {key: ScalingPlan(**dict(scaling)) for key, scaling in plan.scalings.items()},
        Hardware(**dict(plan.hardware)),
    )
