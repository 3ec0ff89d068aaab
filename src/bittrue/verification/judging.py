"""Whether rounding explains why one layer, given the same input, gives another result."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bittrue.execution import Interpreter, Values
from bittrue.execution.interpreter import within_limits
from bittrue.ir import ops
from bittrue.ir.program import Program, Stage
from bittrue.ir.values import as_pairs, refs_in
from bittrue.targets import Target
from bittrue.verification.causes import Cause, steps_apart

# The emulator's float layers have half precision, and approximate functions such as softmax.
HALF_PRECISION_STEPS = 8
_FLOAT_ERROR = 1e-4  # of a value, plus as much of the tensor's usual size
_MASK_SIZE = 1e4
_DISTURBANCES = 24


def _enters(stage: Stage, program: Program) -> bool:
    """Whether the stage rounds the result of a float layer."""
    return isinstance(op := stage.ops[-1], ops.Quantize) and op.inputs[0] not in program.inputs


def coarse_steps(stage: Stage, ours: Tensor, theirs: Tensor) -> float:
    """The largest difference of codes, in steps of at most 8 bits."""
    return float((theirs - ours).abs().max()) / 2 ** max(stage.output.grid.bits - 8, 0)


def codes_on_emulator(program: Program, stage: Stage, values: Values, theirs: Tensor) -> Cause:
    apart = coarse_steps(stage, values[stage.output], theirs)
    if _enters(stage, program):
        return Cause.FLOAT if apart <= HALF_PRECISION_STEPS else Cause.DEVICE
    return Cause.EMULATOR if apart <= 1 else Cause.DEVICE


def codes_on_cpu(
    program: Program, stage: Stage, values: Values, theirs: Tensor, target: Target
) -> Cause:
    """The file's codes are right if each is the true result, rounded to a nearest code."""
    op, out, ours = stage.ops[-1], stage.output.grid, values[stage.output]
    exact = Interpreter(
        replace(program, arithmetic="dpu" if program.arithmetic == "dpu" else "exact")
    )

    def again(limits: Any = op.limits, **changes: Any) -> Tensor:
        last = replace(op, output=replace(op.output, type=replace(out, **changes)), limits=limits)
        return exact.advance([*stage.ops[:-1], last], values.copy())

    if isinstance(op, ops.Move | ops.Clamp):
        return Cause.FAULT
    # The true result is known to a 256th of a step, and float32 sums err in the last few bits.
    fine = {"scale": out.scale / 256, "low": out.low * 256, "high": out.high * 256}
    true = within_limits(op, again((None, None), rounding="half_even", **fine) / 256)
    if (theirs - true).abs().max() > 0.51 + 2**out.bits * 3e-5:
        return Cause.FAULT
    if program.arithmetic == target.file.form == "onnxruntime" and out.rounding == "half_even":
        tabled = isinstance(op, ops.Table) and op.call.op not in ("sigmoid", "leaky_relu")
        in_float = (
            op.in_float or op.activation or isinstance(op, ops.FloatOp | ops.Softmax | ops.Resize)
        )
        return Cause.FLOAT if tabled or in_float or _enters(stage, program) else Cause.NEAR_TIE
    if target.abilities.runtime:  # the file runs on the target's own kernels
        return Cause.FLOAT if _enters(stage, program) else Cause.NEAR_TIE
    # These two agree except at a tie, where they take both sides.
    away, toward = again(rounding="half_away"), again(rounding="half_down")
    if out.rounding != "half_even" and bool(((away != toward) | (theirs == ours)).all()):
        return Cause.TIES
    rounds_truly = program.arithmetic in ("exact", "dpu") and out.rounding != "floor"
    return Cause.FLOAT if _enters(stage, program) and rounds_truly else Cause.KERNELS


def reals(run: Interpreter, op: ops.Op, values: Values, index: int | None, theirs: Tensor) -> Cause:
    """For a result with no grid, or the one at `index` of several."""
    ours, stays_float = _part(values[op.output], index), isinstance(op, ops.FloatOp)
    if op.call.impure and "norm" not in op.call.op:
        return Cause.RANDOM
    if isinstance(op, ops.Scan):  # above 8 bits its products are float, and it rounds their sums
        wide = any(part and part.in_float for part in (op.hidden, op.projection))
        return Cause.FLOAT if wide and steps_apart(ours, theirs, None).mean() < 1 else Cause.FAULT
    if not (stays_float or op.in_float):  # the runtime may scale its sums otherwise
        return Cause.NEAR_TIE if steps_apart(ours, theirs, None).max() < 0.01 else Cause.FAULT
    read = [x.dtype for x in refs_in(op.call.args) if x.is_float or x.is_complex]
    eps = max(
        (torch.finfo(t).eps for t in (*read, ours.dtype) if t and t.is_floating_point), default=0
    )
    share = max(_FLOAT_ERROR, 8 * eps) * ours.is_floating_point()
    a, b = ours.double(), as_pairs(theirs).double()
    usual = a[a.abs() < _MASK_SIZE].square().mean().sqrt().nan_to_num(0.0)
    apart = (a - b).abs()
    close = apart <= share * (a.abs().nan_to_num(0, 0, 0) + 4 * usual) + 1e-7 * bool(share)
    explained = close | (a == b) | (a.isnan() & b.isnan())
    # Where a sum cancels, or equal values compete, the last bits of the input decide the result.
    generator = torch.Generator().manual_seed(0)
    for _ in range(_DISTURBANCES if read and stays_float else 0):
        if explained.all():
            break
        other = _part(_disturbed(run, op, values, generator), index).double()
        if other.shape == a.shape:
            moved = (other - a).abs()
            explained |= (apart <= 16 * moved) if share else (moved > 0)
    if not explained.all():
        return Cause.FAULT
    return Cause.FLOAT if share else Cause.ORDER


def shaken(result: Any, generator: torch.Generator) -> Any:
    """A float layer's result, with as much error as is allowed to the runtime's."""
    if not (isinstance(result, Tensor) and result.is_floating_point()):
        return result
    noise = (torch.rand(result.shape, generator=generator) * 2 - 1).to(result)
    return result * (1 + _FLOAT_ERROR * noise)


def _part(result: Any, index: int | None) -> Tensor:
    return as_pairs(torch.as_tensor(result if index is None else result[index]))


def _disturbed(run: Interpreter, op: ops.Op, values: Values, generator: torch.Generator) -> Any:
    """The result when the float inputs are a few units in the last place off."""
    twin = values.copy()
    for value in (value for value in op.inputs if value.is_float or value.is_complex):
        x = values[value]
        noise, size = (
            (torch.rand(x.shape, generator=generator) * 2 - 1).to(x),
            x.abs().nan_to_num(0, 0, 0),
        )
        # Zeros must move too, but keep their sign.
        twin[value] = x + torch.where(x == 0, noise.abs() * 1e-30, noise * size * 2.0**-21)
    return run.advance([op], twin)
