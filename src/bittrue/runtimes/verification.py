"""`verify`: the exported file on the real runtime, against `eval()`."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bittrue.capture.calls import Call
from bittrue.errors import QuantizationError, suggest
from bittrue.exporters.onnx_graph import codes_name
from bittrue.files import PathLike, as_path
from bittrue.planning import Kind, Step
from bittrue.runtimes.onnx_runtime import Session, float_nodes
from bittrue.simulation import batches
from bittrue.simulation.model import QuantizedModel, unwrap
from bittrue.terminal import progress as progress_bar
from bittrue.terminal import table

_RUNTIMES = ("onnxruntime",)


@dataclass(frozen=True, repr=False)
class Verification:
    """`max_steps` is the largest difference, in steps of the output's grid. An output that has no
    grid counts in 255ths of its range.

    If the outputs differ, `first_difference` names the first layer that does, and
    `float_rounding_only` tells whether every integer layer, given the runtime's own inputs, still
    gave the runtime's result.
    """

    exact: bool
    max_steps: float
    float_ops: list[str]  # the type of each node that the runtime computes in float
    float_layers: list[str]  # the layer of each of those nodes
    values: int
    equal: int
    first_difference: str | None
    float_rounding_only: bool
    runtime: str

    def __bool__(self) -> bool:
        return self.exact

    def __repr__(self) -> str:
        counts = Counter(self.float_ops)
        layers = list(dict.fromkeys(self.float_layers))
        rows = [
            ("runtime", self.runtime),
            ("exact", "yes" if self.exact else "NO"),
            ("equal outputs", f"{self.equal:,} of {self.values:,}"),
            ("max steps", f"{self.max_steps:.3g}"),
            ("float ops", ", ".join(f"{n} {kind}" for kind, n in counts.most_common()) or "none"),
        ]
        if layers:
            rows.append(
                (
                    "float layers",
                    ", ".join(layers[:4]) + f" and {len(layers) - 4} more" * (len(layers) > 4),
                )
            )
        if not self.exact:
            cause = "float layers round differently; each integer layer is exact"
            other = "the file does not compute this model; export it again, and check the target"
            rows += [
                ("first difference", str(self.first_difference)),
                ("cause", cause if self.float_rounding_only else other),
            ]
        return table(rows)


def verify(
    qmodel: QuantizedModel,
    path: PathLike,
    data: Any,
    *,
    runtime: str | None = None,
    progress: bool | None = None,
) -> Verification:
    """Run the file and `qmodel.eval()` on the batches of `data`, and compare every output."""
    qmodel, file = unwrap(qmodel, "verify"), as_path(path)
    if runtime not in (None, *_RUNTIMES):
        raise QuantizationError(
            f"The runtime {runtime!r} is not available. {suggest(runtime, _RUNTIMES)}"
        )
    qmodel._require_calibration("Verification")
    graph, session = qmodel._graph, Session(file)
    if (len(session.inputs), len(session.outputs)) != (len(graph.inputs), len(graph.outputs)):
        raise QuantizationError(
            f"{str(file)!r} maps {session.inputs} to {session.outputs}, and this model "
            f"{graph.inputs} to {graph.output_names}. Export this model, and verify that file."
        )
    floats: list[tuple[str, str]] | None = None
    values = equal = 0
    max_steps, worst = 0.0, None
    with progress_bar("Verifying", batches.count(data), progress) as advance:
        for index, batch in enumerate(batches.iterate(data, "verification")):
            call = batches.call_for(qmodel._example, batch, f"Verification batch {index}").to(
                qmodel._device
            )
            actual = session.run(call.arrays())
            floats = float_nodes(file, call.arrays()) if floats is None else floats
            for name, ours, theirs in zip(
                graph.outputs, qmodel._program(call).run(call.tensors), actual, strict=True
            ):
                steps = _steps_apart(
                    torch.as_tensor(ours).cpu(), torch.from_numpy(theirs), _step_of(qmodel, name)
                )
                values, equal = values + steps.numel(), equal + int((steps == 0).sum())
                if steps.numel() and steps.max() > max_steps:
                    max_steps, worst = float(steps.max()), (call, name)
            advance()
    if floats is None or not values:
        raise batches.no_data("verification")
    first, excused = _locate(qmodel, file, *worst) if worst else (None, False)
    kinds, layers = ([pair[i] for pair in floats] for i in (0, 1))
    return Verification(
        worst is None, max_steps, kinds, layers, values, equal, first, excused, _RUNTIMES[0]
    )


def _step_of(qmodel: QuantizedModel, name: str) -> float | None:
    step = qmodel.plan.producers.get(name)
    return (
        qmodel._deployment().grid_of(name).scale
        if step and step.kind is not Kind.QUANTIZE
        else None
    )


def _steps_apart(ours: Tensor, theirs: Tensor, step: float | None) -> Tensor:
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


def _locate(qmodel: QuantizedModel, file: Path, call: Call, output: str) -> tuple[str, bool]:
    """The first layer that differs, and whether float rounding explains every difference.

    Each layer is given the runtime's inputs, so that an early difference hides no later one.
    """
    plan, deployment = qmodel.plan, qmodel._deployment()
    session = Session(file, expose=[codes_name(step) for step in plan.steps if step.grid])
    results = session.run(call.arrays())
    inner = dict(zip(session.outputs, results, strict=True))
    differences: list[tuple[str, bool]] = []

    def tap(step: Step, codes: Tensor) -> Tensor:
        stored = inner.get(codes_name(step))
        if stored is None or stored.size != codes.numel():
            differences.append((step.name, False))
            return codes
        theirs = torch.from_numpy(stored.astype(np.float32)).to(codes.device).view(codes.shape)
        theirs -= deployment.encodings[step.name].out.zero_point
        if not torch.equal(theirs, codes):
            from_float = step.kind is Kind.EMULATED or (
                step.kind is Kind.QUANTIZE and step.output not in qmodel._graph.inputs
            )
            apart = (theirs - codes).abs()
            # Rounding noise flips the odd code by one step; the finer the grid, the more often.
            rare = (
                apart.mean()
                <= 2 ** plan.grids[step.grid or ""].format.bits * 4e-6 + 2 / apart.numel()
            )
            differences.append(
                (
                    step.output if step.kind is Kind.QUANTIZE else step.name,
                    from_float and bool(apart.max() <= 1 and rare),
                )
            )
        return theirs

    made_by = {step.output: step for step in plan.steps if step.kind is not Kind.QUANTIZE}
    for name, ours, theirs in zip(
        qmodel._graph.outputs, qmodel._program(call).run(call.tensors, tap), results, strict=False
    ):
        steps = _steps_apart(torch.as_tensor(ours).cpu(), torch.from_numpy(theirs), None)
        if steps.any():
            step = made_by.get(name)
            in_float = (
                step is not None and step.grid is None and step.kind in (Kind.FLOAT, Kind.EMULATED)
            )
            differences.append((step.name if step else name, in_float and bool(steps.max() < 0.01)))
    if not differences:  # exposing the inner tensors changed what the runtime fuses
        return output, False
    faults = [name for name, excused in differences if not excused]
    return (faults or [differences[0][0]])[0], not faults
