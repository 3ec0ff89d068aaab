"""Whether rounding explains why one layer, given the same input, gives another result."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bittrue.numerics.engines import ENGINES
from bittrue.operators import Role
from bittrue.planning import Kind, Step
from bittrue.runtimes.causes import Cause, steps_apart
from bittrue.simulation.integer_run import IntegerProgram, Values

# The emulator's float layers have half precision, and approximate functions such as softmax.
HALF_PRECISION_STEPS = 8
_FLOAT_ERROR = 1e-4  # of a value, plus as much of the tensor's usual size
_MASK_SIZE = 1e4
_DISTURBANCES = 24


def enters(step: Step, program: IntegerProgram) -> bool:
    """Whether the step rounds the result of a float layer."""
    return step.kind is Kind.QUANTIZE and step.output not in program.graph.inputs


def coarse_steps(program: IntegerProgram, step: Step, ours: Tensor, theirs: Tensor) -> float:
    """The largest difference of codes, in steps of at most 8 bits."""
    bits = program.deployment.plan.grids[step.grid or ""].format.bits
    return float((theirs - ours).abs().max()) / 2 ** max(bits - 8, 0)


def codes_on_emulator(program: IntegerProgram, step: Step, values: Values, theirs: Tensor) -> Cause:
    apart = coarse_steps(program, step, values.codes[step.output], theirs)
    if enters(step, program):
        return Cause.FLOAT if apart <= HALF_PRECISION_STEPS else Cause.DEVICE
    return Cause.EMULATOR if apart <= 1 else Cause.DEVICE


def codes_on_cpu(program: IntegerProgram, step: Step, values: Values, theirs: Tensor) -> Cause:
    """The file's codes are right if each is the true result, rounded to a nearest code."""
    plan, ours = program.deployment.plan, values.codes[step.output]
    out, fmt = program.deployment.encodings[step.name].out, plan.grids[step.grid or ""].format
    engine = ENGINES["dpu" if plan.hardware.arithmetic == "dpu" else "exact"]
    # The true result is known to a 256th of a step, and float32 sums err in the last few bits.
    allowed = 0.51 + 2**fmt.bits * 3e-5
    if step.kind is Kind.MOVE or (
        (theirs - program.unrounded(step, values, engine)).abs().max() > allowed
    ):
        return Cause.FAULT
    if plan.hardware.is_onnx_runtime and fmt.rounding == "half_even":
        tabled = step.kind is Kind.INTEGER and step.operator(program.graph).role is Role.TABLE
        in_float = step.kind is Kind.EMULATED or step.activation or tabled
        in_float = in_float or enters(step, program) or step.operator(program.graph).rounds_once
        return Cause.FLOAT if in_float else Cause.NEAR_TIE
    # These two agree except at a tie, where they take both sides.
    away, toward = (
        program.variant(step, values, engine=engine, output=replace(out, rounding=mode))
        for mode in ("half_away", "half_down")
    )
    if fmt.rounding != "half_even" and bool(((away != toward) | (theirs == ours)).all()):
        return Cause.TIES
    exact = plan.hardware.arithmetic in ("exact", "dpu") and fmt.rounding != "floor"
    return Cause.FLOAT if enters(step, program) and exact else Cause.KERNELS


def reals(
    program: IntegerProgram, step: Step, values: Values, index: int | None, theirs: Tensor
) -> Cause:
    """For a result with no grid, or the one at `index` of several."""
    node, ours = program.graph[step.name], _part(values.reals[step.output], index)
    if node.impure and "norm" not in node.op:
        return Cause.RANDOM
    if step.kind is Kind.RECURRENT:  # above 8 bits its products are float, and it rounds their sums
        parts = program.deployment.parts(step.name, program.graph).values()
        wide = any(
            p.weight and max(p.weight.format.bits, p.inputs[0].storage_bits) > 8 for p in parts
        )
        apart = steps_apart(ours, theirs, None)
        return Cause.FLOAT if wide and apart.mean() < 1 else Cause.FAULT
    if step.kind not in (Kind.FLOAT, Kind.EMULATED):  # the runtime may scale its sums otherwise
        return Cause.NEAR_TIE if steps_apart(ours, theirs, None).max() < 0.01 else Cause.FAULT
    read = [program.graph[name].dtype for name in node.inputs if program.graph[name].is_float]
    eps = max(
        (torch.finfo(t).eps for t in (*read, ours.dtype) if t and t.is_floating_point), default=0
    )
    share = max(_FLOAT_ERROR, 8 * eps) * ours.is_floating_point()
    a, b = ours.double(), theirs.double()
    usual = a[a.abs() < _MASK_SIZE].square().mean().sqrt().nan_to_num(0.0)
    apart = (a - b).abs()
    close = apart <= share * (a.abs().nan_to_num(0, 0, 0) + 4 * usual) + 1e-7 * bool(share)
    explained = close | (a == b) | (a.isnan() & b.isnan())
    # Where a sum cancels, or equal values compete, the last bits of the input decide the result.
    generator = torch.Generator().manual_seed(0)
    for _ in range(_DISTURBANCES if read and step.kind is Kind.FLOAT else 0):
        if explained.all():
            break
        other = _part(_disturbed(program, step, values, generator), index).double()
        if other.shape == a.shape:
            moved = (other - a).abs()
            explained |= (apart <= 16 * moved) if share else (moved > 0)
    if not explained.all():
        return Cause.FAULT
    return Cause.FLOAT if share else Cause.ORDER


def _part(result: Any, index: int | None) -> Tensor:
    return torch.as_tensor(result if index is None else result[index])


def _disturbed(
    program: IntegerProgram, step: Step, values: Values, generator: torch.Generator
) -> Any:
    """The step's result when its float inputs are a few units in the last place off."""
    twin = copy.copy(values)
    twin.reals = dict(values.reals)
    for name in program.graph[step.name].inputs:
        if program.graph[name].is_float and name not in program.graph.constants:
            x = program.real(name, values)
            noise = (torch.rand(x.shape, generator=generator) * 2 - 1).to(x)
            size = x.abs().nan_to_num(0, 0, 0)
            # Zeros must move too, but keep their sign.
            twin.reals[name] = x + torch.where(x == 0, noise.abs() * 1e-30, noise * size * 2.0**-21)
    program.advance(step, twin)
    return twin.reals[step.output]
