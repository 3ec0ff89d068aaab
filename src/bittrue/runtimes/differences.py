"""Where a file and `eval()` part, and whether rounding explains it."""

import enum
import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from bittrue.capture.calls import Call
from bittrue.errors import QuantizationError
from bittrue.exporters.onnx_graph import codes_name
from bittrue.numerics.engines import ENGINES
from bittrue.planning import Kind, Step
from bittrue.runtimes.onnx_runtime import Session
from bittrue.runtimes.runner import Runner
from bittrue.simulation.integer_run import IntegerProgram, Values

# The emulator's float layers have half precision, and approximate functions such as softmax.
_HALF_PRECISION_STEPS = 8


class Cause(enum.Enum):
    """From the most harmless to a fault."""

    FLOAT = "float layers round differently; each integer layer is exact"
    TIES = (
        "ties: ONNX rounds a value halfway between two codes to the even one, and the target does "
        "not; every other value of every layer is exact"
    )
    KERNELS = (
        "the target's kernels round differently from this CPU's; given the same input, each layer "
        "of the file gives the correctly rounded result"
    )
    EMULATOR = (
        "eval() does not model every kernel of the emulator; given the same input, each layer is "
        "within one step of 8 bits"
    )
    UNKNOWN = "unknown: the runtime refuses to show the file's inner tensors"
    FAULT = "the file does not compute this model; export it again, and check the target"


@dataclass(frozen=True)
class Difference:
    layer: str
    cause: Cause


def steps_apart(ours: Tensor, theirs: Tensor, step: float | None) -> Tensor:
    if ours.numel() != theirs.numel():
        return torch.full((max(ours.numel(), 1),), math.inf)
    a, b = ours.flatten().double(), theirs.flatten().double()
    unit = step
    if unit is None:
        finite = a[a.isfinite()]
        span = float(finite.max().clamp(min=0) - finite.min().clamp(max=0)) if len(finite) else 0
        unit = span / 255 if span and ours.is_floating_point() else 1.0
    steps = ((a - b).abs() / unit).nan_to_num(math.inf, math.inf)
    # Two values of one grid are a whole number of steps apart, but for float32's rounding.
    whole = (steps.round() > 0) & ((steps - steps.round()).abs() < 1e-2) & (step is not None)
    return torch.where(
        (a == b) | (a.isnan() & b.isnan()), 0.0, torch.where(whole, steps.round(), steps)
    )


def _noise(apart: Tensor, bits: int) -> bool:
    """Float rounding flips the odd code by one step; the finer the grid, the more often."""
    return bool(apart.max() <= 1 and apart.mean() <= 2**bits * 4e-6 + 2 / apart.numel())


def _judge(
    program: IntegerProgram, step: Step, values: Values, theirs: Tensor, emulated: bool
) -> Cause:
    plan, ours = program.deployment.plan, values.codes[step.output]
    out, fmt = program.deployment.encodings[step.name].out, plan.grids[step.grid or ""].format
    enters = step.kind is Kind.QUANTIZE and step.output not in program.graph.inputs
    if emulated:
        apart = float((theirs - ours).abs().max()) / 2 ** max(fmt.bits - 8, 0)
        if enters:
            return Cause.FLOAT if apart <= _HALF_PRECISION_STEPS else Cause.FAULT
        return Cause.EMULATOR if apart <= 1 else Cause.FAULT
    from_float = step.kind is Kind.EMULATED or enters or step.activation is not None
    arithmetic = plan.hardware.arithmetic
    if arithmetic == "onnxruntime" and fmt.rounding == "half_even":
        return (
            Cause.FLOAT if from_float and _noise((theirs - ours).abs(), fmt.bits) else Cause.FAULT
        )
    # These two agree except at a tie, where they take both sides.
    engine = ENGINES[arithmetic if arithmetic == "dpu" else "exact"]
    away, toward = (
        program.variant(step, values, engine=engine, output=replace(out, rounding=mode))
        for mode in ("half_away", "half_down")
    )
    missed = torch.minimum((theirs - away).abs(), (theirs - toward).abs())
    # A table has few inputs, so one of them that lies near a tie is not rare.
    tabled = step.weight is None and missed.max() <= 1 and missed.mean() < 0.01
    if not (_noise(missed, fmt.bits + 2) or tabled):
        return Cause.FAULT
    if bool(((away != toward) | (theirs == ours)).all()):
        return Cause.TIES
    return Cause.FLOAT if enters and arithmetic in ("exact", "dpu") else Cause.KERNELS


def locate(runner: Runner, call: Call, output: str) -> Difference:
    """The first layer that differs (the first faulty one, if any), and the gravest cause.

    Each layer is given the runtime's inputs, so that an early difference hides no later one.
    """
    qmodel, backend = runner.qmodel, runner.session.backend
    plan, program, emulated = qmodel.plan, qmodel._program(call), runner.session.emulated
    exposed = [codes_name(step) for step in plan.steps if step.grid]
    try:
        session = Session(runner.session.path, backend, exposed)
    except QuantizationError:
        return Difference(output, Cause.UNKNOWN)
    results = session.run(call.arrays())
    inner = dict(zip(session.outputs, results, strict=True))
    found: list[Difference] = []

    def tap(step: Step, values: Values) -> Tensor:
        codes, stored = values.codes[step.output], inner.get(codes_name(step))
        if stored is None or stored.size != codes.numel():
            found.append(Difference(step.name, Cause.FAULT))
            return codes
        theirs = torch.from_numpy(stored.astype(np.float32)).to(codes.device).view(codes.shape)
        theirs -= program.deployment.encodings[step.name].out.stored_zero
        if not torch.equal(theirs, codes):
            name = step.output if step.kind is Kind.QUANTIZE else step.name
            found.append(Difference(name, _judge(program, step, values, theirs, emulated)))
        return theirs

    made_by = {step.output: step for step in plan.steps if step.kind is not Kind.QUANTIZE}
    outputs = program.run(call.tensors, tap)
    for name, ours, theirs in zip(qmodel._graph.outputs, outputs, results, strict=False):
        steps = steps_apart(torch.as_tensor(ours).cpu(), torch.from_numpy(theirs), None)
        if steps.any():
            step = made_by.get(name)
            in_float = step and step.grid is None and step.kind in (Kind.FLOAT, Kind.EMULATED)
            small = steps.max() < (_HALF_PRECISION_STEPS if emulated else 0.01)
            excused = small if in_float else emulated and steps.max() < 0.01
            cause = Cause.FLOAT if excused else Cause.FAULT
            found.append(Difference(step.name if step else name, cause))
    if not found:  # exposing the inner tensors changed what the runtime fuses
        return Difference(output, Cause.FAULT)
    gravest = max((difference.cause for difference in found), key=list(Cause).index)
    first = next(d for d in found if gravest is not Cause.FAULT or d.cause is gravest)
    return Difference(first.layer, gravest)
