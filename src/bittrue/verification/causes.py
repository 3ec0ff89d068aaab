"""What a difference between a file and `eval()` has been shown to be."""

import enum
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from bittrue.ir.values import as_pairs


class Cause(enum.Enum):
    """From the most harmless to a fault."""

    FLOAT = "float layers round differently; each integer layer is exact"
    ORDER = "a float layer chooses otherwise among equal values; each integer layer is exact"
    SPREAD = (
        "float layers round differently, and eval() moves as far when their last bits change; "
        "the runtime shows only the outputs, so single layers are unchecked"
    )
    TIES = (
        "ties: ONNX rounds a value halfway between two integers to the even one, and the target "
        "does not; every other value of every layer is exact"
    )
    KERNELS = (
        "the target's kernels round differently from this CPU's; given the same input, each layer "
        "of the file gives the correctly rounded result"
    )
    EMULATOR = (
        "eval() does not model every kernel of the emulator; given the same input, each layer is "
        "within one step of 8 bits, and on the CPU the file is right"
    )
    NEAR_TIE = "this integer layer of the file rounds a value next to a tie otherwise than eval()"
    RANDOM = "this layer draws random numbers, and the runtime draws others"
    UNKNOWN = "unknown: the runtime refuses to show the file's inner tensors"
    DEVICE = "the emulator computes this layer otherwise than eval(); on the CPU the file is right"
    SATURATION = (
        "this CPU's kernels overflow on the file's int8 weights, and are right with the same "
        'weights as uint8; quantize afresh for the target "onnxruntime"'
    )
    OPTIMIZER = (
        "the runtime's graph optimizations change the result; each layer is right once they are "
        "kept apart"
    )
    FAULT = (
        "the file does not compute this model: given the same input, this layer gives other values"
    )
    OUTPUT = "the file does not compute this model, and its runtime shows only the outputs"
    FOREIGN = "the file does not compute this model: it has no such layer"
    FORM = "the file does not compute this model: a result has another shape or type"

    @property
    def gravity(self) -> int:
        return list(Cause).index(self)

    @property
    def is_rounding(self) -> bool:
        """Whether it is to be expected of a right file."""
        return self.gravity <= Cause.EMULATOR.gravity

    @property
    def is_fault(self) -> bool:
        return self.gravity >= Cause.SATURATION.gravity


@dataclass(frozen=True)
class Difference:
    layer: str
    cause: Cause
    detail: str = ""
    slight: bool = False  # a fault of at most one step of 8 bits

    def __str__(self) -> str:
        return self.cause.value + f" ({self.detail})" * bool(self.detail)


def gravest(found: list[Difference]) -> Difference | None:
    """The first fault; or the first layer that differs, with the gravest cause of any."""
    if faults := [difference for difference in found if difference.cause.is_fault]:
        return min(faults, key=lambda fault: fault.slight)
    worst = max(found, key=lambda difference: difference.cause.gravity, default=None)
    if worst is None or not worst.cause.is_rounding:
        return worst
    named = dict.fromkeys(each.detail for each in found if each.cause is Cause.EMULATOR)
    return Difference(found[0].layer, worst.cause, ", ".join(filter(None, named)))


def other_form(ours: Tensor, theirs: Tensor, rank: int = 0) -> str | None:
    """How the file's tensor differs in shape or type.

    Inside a file, `squeeze()` leaves the `rank` that the tensor has in the captured graph.
    """
    ours, rank = as_pairs(ours), rank + ours.is_complex()
    # A file holds every float as float32.
    expected = torch.float32 if ours.is_floating_point() else ours.dtype
    squeezed = ours.dim() < rank == theirs.dim() and ours.squeeze().shape == theirs.squeeze().shape
    if theirs.dtype == expected and (ours.shape == theirs.shape or squeezed):
        return None
    own, other = (
        f"{str(dtype).removeprefix('torch.')} {tuple(y.shape)}"
        for dtype, y in ((expected, ours), (theirs.dtype, theirs))
    )
    return f"the file gives {other}, and eval() {own}"


def steps_apart(ours: Tensor, theirs: Tensor, step: float | None) -> Tensor:
    """For tensors of one size. With no `step`, it is a 255th of the range of `ours`."""
    ours, theirs = as_pairs(ours), as_pairs(theirs)
    a, b = ours.flatten().double().cpu(), theirs.flatten().double().cpu()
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
