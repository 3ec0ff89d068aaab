"""Keeping the shifts between power-of-two scales within what a device's shifters can do.

A position p stands for the scale 2 ** -p. Repairs only lower positions, which clips nothing.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from bittrue.errors import QuantizationError, keep_float
from bittrue.graph.nodes import Graph
from bittrue.ir.types import Grid
from bittrue.numerics.formats import Format
from bittrue.numerics.levels import fit, position_of
from bittrue.numerics.rounding import round_to_integer
from bittrue.planning import Kind, Plan, Step
from bittrue.quantized.layers import Layer
from bittrue.targets.arithmetic.dpu import GATE
from bittrue.targets.target import Shifts

_SEARCHED = 5  # positions tried for a bias, from the finest that clips nothing
GATES = ("hardsigmoid", "hardswish")


def _bias_format(weight: Format) -> Format:
    return replace(weight, bits=8, scheme="symmetric")


def _coarsest_bias_scale(bias: Tensor, weight: Format) -> Tensor:
    return fit(*torch.aminmax(bias), _bias_format(weight)).scale


def short_bias(bias: Tensor, unit: Tensor, weight: Format) -> tuple[Tensor, Tensor]:
    """A bias as 8-bit codes, and their scale of least error that is no finer than `unit`."""
    scales = _coarsest_bias_scale(bias, weight) / (1 << torch.arange(_SEARCHED, device=bias.device))
    scales = scales.maximum(unit).clamp(min=2.0 ** -(weight.max_position or 40))[:, None]
    codes = round_to_integer(bias / scales, weight.rounding).clamp(-128, 127)
    best = (codes * scales - bias).square().sum(1).argmin(0, keepdim=True)
    return codes.index_select(0, best)[0], scales.index_select(0, best)[0]


def finest_weight_position(layer: Layer, shifts: Shifts, source: int, out: int) -> int:
    finest = shifts.cut[1] + out - source
    if layer.plan.hardware.bias_bits == 8:
        bias = position_of(float(_coarsest_bias_scale(layer.bias(), layer.format)))
        finest = min(finest, shifts.bias[1] + bias - source)
    return finest


def repair(
    plan: Plan,
    graph: Graph,
    grids: Mapping[str, Grid],
    layers: Mapping[str, Layer],
    clips: Tensor,
) -> dict[str, Grid]:
    shifts = plan.hardware.shifts
    assert shifts is not None
    steps = [step for step in plan.steps if step.kind is Kind.INTEGER and step.grid]
    weights = {
        name: position_of(float(layer.levels(clips).scale)) for name, layer in layers.items()
    }
    positions = {key: position_of(grid.scale) for key, grid in grids.items()}
    floors = {key: positions[key] for key, grid in plan.grids.items() if grid.fixed}
    for step in steps:
        if graph[step.name].op in GATES:  # the unit adds 3, which a coarser grid cannot hold
            key = plan.producers[step.operands[0]].grid or ""
            positions[key], floors[key] = max(positions[key], 0), floors.get(key, 0)

    def ceilings(step: Step) -> list[tuple[str, int]]:
        keys = [plan.producers[name].grid or "" for name in step.operands]
        inputs, key = [positions[k] for k in keys], step.grid or ""
        out, op, kernel = positions[key], graph[step.name].op, step.operator(graph).kernel
        if step.weight:
            finest = finest_weight_position(layers[step.name], shifts, inputs[0], out)
            return [(key, inputs[0] + min(weights[step.name], finest) - shifts.cut[0])]
        if kernel == "add":
            coarsest = keys[inputs.index(min(inputs))]
            found = [(k, min(inputs) + shifts.read) for k in keys]
            return [*found, (coarsest, out + shifts.add[1]), (key, min(inputs) - shifts.add[0])]
        if kernel == "mul" or op == "hardswish":
            total = sum(inputs) + position_of(GATE.scale) * (op == "hardswish")
            finest_key = max(keys, key=lambda k: (k not in floors, positions[k]))
            # One position at a time, so that both factors give their share.
            excess = total - out > shifts.mul[1]
            return [(finest_key, positions[finest_key] - excess), (key, total - shifts.mul[0])]
        return []

    while True:  # positions only fall, and have a floor
        changed = False
        for step in steps:
            for key, ceiling in ceilings(step):
                if positions[key] > ceiling:
                    positions[key], changed = ceiling, True
                    if ceiling < floors.get(key, -40):
                        raise _unsatisfiable(step)
        if not changed:
            return {key: replace(grid, scale=2.0 ** -positions[key]) for key, grid in grids.items()}


def _unsatisfiable(step: Step) -> QuantizationError:
    return QuantizationError(
        f"No fix positions around {step.name!r} keep its shifts within the target's limits: its "
        "inputs, weights and result differ too much in size. Normalize its input, or keep it "
        f"in float {keep_float(step.name)}."
    )
