"""Where a file and `eval()` part. Each layer is given the runtime's own inputs, so that an early
difference neither hides a later one nor is blamed on it.
"""

import bisect
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from bittrue.capture.calls import Call
from bittrue.errors import QuantizationError
from bittrue.exporters.onnx_graph import codes_name, result_name
from bittrue.planning import Kind, Step
from bittrue.runtimes import judging
from bittrue.runtimes.causes import Cause, Difference, gravest, other_form, steps_apart
from bittrue.runtimes.onnx_runtime import Backend, Session
from bittrue.runtimes.runner import Piece, Runner
from bittrue.simulation.integer_run import IntegerProgram, Values

_MOST_RESULTS = 4  # of one operation
_LAST_BITS = 0.01  # of a step of 8 bits


@dataclass(frozen=True)
class _Trace:
    found: Difference | None
    inner: dict[str, Tensor]  # the file's outputs, and the tensors that it showed

    @property
    def is_faulty(self) -> bool:
        return self.found is not None and self.found.cause.is_fault


def _layer(step: Step) -> str:
    return step.output if step.kind is Kind.QUANTIZE else step.name


class Locator:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._qmodel = runner, runner.qmodel
        self._sessions: dict[tuple[Backend, bool], Session] = {}

    def explain(self, piece: Piece, output: str) -> Difference:
        """The first layer that differs (the first faulty one, if any), and the gravest cause.

        `output` is blamed if no layer can be.
        """
        backend = self._runner.session.backend
        try:
            if self._runner.session.emulated:
                return self._on_emulator(piece, backend, output)
            trace = self._closely(piece.call, backend)
            if trace.found and trace.is_faulty and backend == "kernels":
                unsigned = self._closely(piece.call, "unsigned")
                if not unsigned.is_faulty:
                    return Difference(trace.found.layer, Cause.SATURATION)
                return unsigned.found or trace.found
            return self._against_plain_run(piece, trace, output)
        except QuantizationError:
            return Difference(output, Cause.UNKNOWN)

    def _on_emulator(self, piece: Piece, backend: Backend, output: str) -> Difference:
        if (on_cpu := self._closely(piece.call, "literal")).found and on_cpu.is_faulty:
            return on_cpu.found
        trace = self._trace(piece.call, backend, floats=False)
        found = self._against_plain_run(piece, trace, output)
        return replace(found, cause=Cause.DEVICE) if found.cause.is_fault else found

    def _closely(self, call: Call, backend: Backend) -> _Trace:
        """Float results are many and large, so they are only fetched to look into a fault."""
        trace = self._trace(call, backend, floats=False)
        return self._trace(call, backend, floats=True) if trace.is_faulty else trace

    def _against_plain_run(self, piece: Piece, trace: _Trace, output: str) -> Difference:
        """Showing inner tensors changes what the runtime fuses, so the trace may not be the run."""
        if trace.found and not trace.found.cause.is_rounding:
            return trace.found
        session, call = self._runner.session, piece.call
        expected = map(torch.as_tensor, self._qmodel._program(call).run(call.tensors))
        kinds = {step.kind for step in self._qmodel.plan.steps}
        in_float = session.emulated or not kinds.isdisjoint([Kind.FLOAT, Kind.EMULATED])
        for name, ours, plain in zip(session.outputs, expected, piece.outputs, strict=True):
            shown = trace.inner[name]
            if not plain.numel() or torch.equal(plain, shown):
                continue
            if in_float and plain.shape == shown.shape:
                apart, traced = (float(steps_apart(ours, y, None).max()) for y in (plain, shown))
                if apart <= (4 * max(traced, 1) if trace.found else _LAST_BITS):
                    continue
            return Difference(self._first_changed(call, trace) or output, Cause.OPTIMIZER)
        return trace.found or Difference(output, Cause.FLOAT)

    def _first_changed(self, call: Call, trace: _Trace) -> str | None:
        """The first layer whose result is another when only that one is shown."""
        session = self._runner.session
        names = {
            name: _layer(step)
            for step in self._qmodel.plan.steps
            for name in (codes_name(step), result_name(step))
            if name in trace.inner
        }

        def changes(name: str) -> bool:
            alone = _results(Session(session.path, session.backend, [name]), call)[name]
            return alone.shape != trace.inner[name].shape or bool(
                (steps_apart(trace.inner[name], alone, None) > _LAST_BITS).any()
            )

        first = bisect.bisect_left(list(names), True, key=changes)
        return list(names.values())[first] if first < len(names) else None

    def _session(self, backend: Backend, floats: bool) -> Session:
        if (backend, floats) not in self._sessions:
            steps = self._qmodel.plan.steps
            names = [codes_name(step) for step in steps if step.grid]
            for step in steps if floats else ():
                indices = () if step.grid else (None, *range(_MOST_RESULTS))
                names += [result_name(step, index) for index in indices]
            self._sessions[backend, floats] = Session(self._runner.session.path, backend, names)
        return self._sessions[backend, floats]

    def _trace(self, call: Call, backend: Backend, floats: bool) -> _Trace:
        session, program = self._session(backend, floats), self._qmodel._program(call)
        inner, values = _results(session, call), Values(call.tensors, program.graph)
        walk = _Walk(program, values, inner, session.emulated)
        with torch.no_grad(), torch.autocast(values.device.type, enabled=False):
            for step, dead in zip(program.steps, program.dead, strict=True):
                if not step.within and not walk.take(step):
                    return _Trace(walk.verdict(), inner)
                values.forget(dead)
            for name, output in zip(program.graph.outputs, session.outputs, strict=False):
                walk.compare_output(name, inner[output])
        return _Trace(walk.verdict(), inner)


def _results(session: Session, call: Call) -> dict[str, Tensor]:
    arrays = session.run(call.arrays())
    return {name: torch.from_numpy(y) for name, y in zip(session.outputs, arrays, strict=True)}


class _Walk:
    """Runs the steps one by one, and goes on from the file's result of each."""

    def __init__(
        self, program: IntegerProgram, values: Values, inner: dict[str, Tensor], emulated: bool
    ) -> None:
        self._program, self._values, self._inner, self._emulated = program, values, inner, emulated
        self._found: list[Difference] = []
        self._absent: str | None = None

    def verdict(self) -> Difference | None:
        return gravest(self._found)

    def _note(self, layer: str, cause: Cause, detail: str = "", slight: bool = False) -> None:
        if cause.is_fault and self._absent:  # it may have been that layer
            layer, cause, detail, slight = self._absent, Cause.FOREIGN, "", False
        self._found.append(Difference(layer, cause, detail, slight))

    def take(self, step: Step) -> bool:
        """False if the file's result has a form that the next steps cannot go on from."""
        self._program.advance(step, self._values)
        if step.grid:
            return self._take_codes(step)
        result = self._values.reals[step.output]
        if not isinstance(result, list | tuple):
            return self._take_real(step, None, result)
        self._values.reals[step.output] = list(result)
        return all(self._take_real(step, index, part) for index, part in enumerate(result))

    def _take_codes(self, step: Step) -> bool:
        program, values = self._program, self._values
        ours, stored = values.codes[step.output], self._inner.get(codes_name(step))
        if stored is None:
            self._absent = self._absent or _layer(step)
            return True
        if form := other_form(ours, stored.float(), program.graph[step.output].rank):
            self._note(_layer(step), Cause.FORM, form.replace("float32 ", ""))
            return False
        zero = program.deployment.encodings[step.name].out.stored_zero
        theirs = stored.float().to(ours.device).view(ours.shape) - zero
        if not torch.equal(theirs, ours):
            judge = judging.codes_on_emulator if self._emulated else judging.codes_on_cpu
            slight = judging.coarse_steps(program, step, ours, theirs) <= 1
            self._note(_layer(step), judge(program, step, values, theirs), slight=slight)
        values.codes[step.output] = theirs
        return True

    def _take_real(self, step: Step, index: int | None, ours: Any) -> bool:
        theirs = self._inner.get(result_name(step, index))
        if theirs is None or not isinstance(ours, Tensor):
            return True
        if form := other_form(ours, theirs, self._program.graph[step.output].rank):
            self._note(step.name, Cause.FORM, form)
            return False
        theirs = theirs.to(ours.device).view(ours.shape)
        if steps_apart(ours, theirs, None).any():
            self._note(step.name, judging.reals(self._program, step, self._values, index, theirs))
        if index is None:
            self._values.reals[step.output] = theirs.to(ours.dtype)
        else:
            self._values.reals[step.output][index] = theirs.to(ours.dtype)
        return True

    def compare_output(self, name: str, theirs: Tensor) -> None:
        program = self._program
        ours = torch.as_tensor(program.real(name, self._values))
        step = next((s for s in program.steps if s.output == name and s.covers), None)
        layer = step.name if step else name
        if form := other_form(ours, theirs, program.graph[name].rank):
            self._note(layer, Cause.FORM, form)
        elif (steps := steps_apart(ours, theirs, None)).any():
            in_float = step and step.grid is None and step.kind in (Kind.FLOAT, Kind.EMULATED)
            allowed = _LAST_BITS * (self._emulated or bool(in_float))
            if in_float and self._emulated:
                allowed = judging.HALF_PRECISION_STEPS
            elif ours.dtype in (torch.float16, torch.bfloat16):
                allowed = 255 * torch.finfo(ours.dtype).eps
            self._note(layer, Cause.FLOAT if steps.max() < allowed else Cause.FAULT)
