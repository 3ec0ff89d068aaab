"""Where a file and `eval()` part. Each layer is given the runtime's own inputs, so that an early
difference neither hides a later one nor is blamed on it.
"""

import bisect
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from bittrue.backends.protocol import Mode, Run, result_name
from bittrue.capture.calls import Call
from bittrue.errors import QuantizationError
from bittrue.execution import Interpreter, Values
from bittrue.ir import ops
from bittrue.ir.program import Stage
from bittrue.ir.values import Value, as_pairs
from bittrue.model.simulation import Simulation
from bittrue.verification import judging
from bittrue.verification.causes import Cause, Difference, gravest, other_form, steps_apart
from bittrue.verification.runner import Piece, Runner

_MOST_RESULTS = 4  # of one operation
_LAST_BITS = 0.01  # of a step of 8 bits
_SPREAD = 2.0  # times as far as eval() moves when its float layers are shaken


@dataclass(frozen=True)
class _Trace:
    found: Difference | None
    inner: dict[str, Tensor]  # the file's outputs, and the tensors that it showed

    @property
    def is_faulty(self) -> bool:
        return self.found is not None and self.found.cause.is_fault


def _layer(stage: Stage) -> str:
    return op.inputs[0].name if isinstance(op := stage.ops[-1], ops.Quantize) else stage.name


def _kernel(stage: Stage) -> str:
    op = next((op for op in reversed(stage.ops) if op.aten), stage.ops[-1])
    name = op.call.op.removeprefix("bittrue::") if op.aten else type(op).__name__.lower()
    return f"{stage.output.grid.bits}-bit {name}"


def _distance(expected: list[Any], actual: list[Any]) -> tuple[float, float]:
    """The largest and the mean difference in steps of 8 bits, of the output where each is worst."""
    apart = [
        steps_apart(ours, theirs, None)
        if as_pairs(ours).shape == as_pairs(theirs).shape
        else torch.tensor([torch.inf])
        for ours, theirs in zip(expected, actual, strict=True)
    ]
    return max(float(x.max()) for x in apart), max(float(x.mean()) for x in apart)


class Locator:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._qmodel = runner, runner.qmodel
        self._program = runner.program
        self._sessions: dict[tuple[Mode, bool], Run] = {}

    def explain(self, piece: Piece, output: str) -> Difference:
        """The first layer that differs (the first faulty one, if any), and the gravest cause.

        `output` is blamed if no layer can be.
        """
        mode = self._runner.session.mode
        if mode == "executorch":
            return self._by_outputs(piece, output)
        try:
            if self._runner.session.emulated:
                return self._on_emulator(piece, mode, output)
            trace = self._closely(piece.call, mode)
            if trace.found and trace.is_faulty and mode == "kernels":
                unsigned = self._closely(piece.call, "unsigned")
                if not unsigned.is_faulty:
                    return Difference(trace.found.layer, Cause.SATURATION)
                return unsigned.found or trace.found
            return self._against_plain_run(piece, trace, output)
        except QuantizationError:
            return Difference(output, Cause.UNKNOWN)

    def _by_outputs(self, piece: Piece, output: str) -> Difference:
        """For a runtime that shows no inner tensor.

        A float layer's last bits flip a few codes, and in a deep model each flip causes more.
        """
        simulation = self._qmodel.simulation
        expected = simulation.run(piece.call)
        most, usual = _distance(expected, piece.outputs)
        if not any(_is_float(op) or isinstance(op, ops.Table) for op in self._program):
            return Difference(output, Cause.OUTPUT, slight=most < 2)
        if most < _LAST_BITS:
            return Difference(output, Cause.FLOAT)
        generator = torch.Generator().manual_seed(0)

        def shake(stage: Stage, values: Values) -> None:
            if _is_float(stage.ops[-1]) and not stage.output.type:
                values[stage.output] = judging.shaken(values[stage.output], generator)

        interpreter = simulation.interpreter(simulation.graph_for(piece.call))
        own = [_distance(expected, interpreter.run(piece.call.tensors, shake)) for _ in range(3)]
        own_most, own_usual = map(max, zip(*own, strict=True))
        if most <= _SPREAD * own_most and usual <= _SPREAD * own_usual:
            return Difference(output, Cause.SPREAD)
        return Difference(output, Cause.UNKNOWN if usual < 1 else Cause.OUTPUT)

    def _on_emulator(self, piece: Piece, mode: Mode, output: str) -> Difference:
        if (on_cpu := self._closely(piece.call, "literal")).found and on_cpu.is_faulty:
            return on_cpu.found
        trace = self._trace(piece.call, mode, floats=False)
        found = self._against_plain_run(piece, trace, output)
        return replace(found, cause=Cause.DEVICE) if found.cause.is_fault else found

    def _closely(self, call: Call, mode: Mode) -> _Trace:
        """Float results are many and large, so they are only fetched to look into a fault."""
        trace = self._trace(call, mode, floats=False)
        return self._trace(call, mode, floats=True) if trace.is_faulty else trace

    def _against_plain_run(self, piece: Piece, trace: _Trace, output: str) -> Difference:
        """Showing inner tensors changes what the runtime fuses, so the trace may not be the run."""
        if trace.found and not trace.found.cause.is_rounding:
            return trace.found
        session, call = self._runner.session, piece.call
        expected = map(torch.as_tensor, self._qmodel.simulation.run(call))
        in_float = session.emulated or any(map(_is_float, self._program))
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
            name: _layer(stage)
            for stage in self._program.stages
            for name in (stage.output.name, result_name(stage.name))
            if name in trace.inner
        }

        def changes(name: str) -> bool:
            alone = _results(self._runner.reopened(session.mode, [name]), call)[name]
            return alone.shape != trace.inner[name].shape or bool(
                (steps_apart(trace.inner[name], alone, None) > _LAST_BITS).any()
            )

        first = bisect.bisect_left(list(names), True, key=changes)
        return list(names.values())[first] if first < len(names) else None

    def _session(self, mode: Mode, floats: bool) -> Run:
        if (mode, floats) not in self._sessions:
            names = [stage.output.name for stage in self._program.stages if stage.output.type]
            for stage in self._program.stages if floats else ():
                indices = () if stage.output.type else (None, *range(_MOST_RESULTS))
                names += [result_name(stage.name, index) for index in indices]
            self._sessions[mode, floats] = self._runner.reopened(mode, names)
        return self._sessions[mode, floats]

    def _trace(self, call: Call, mode: Mode, floats: bool) -> _Trace:
        session, simulation = self._session(mode, floats), self._qmodel.simulation
        interpreter, inner = (
            simulation.interpreter(simulation.graph_for(call)),
            _results(session, call),
        )
        walk = _Walk(interpreter, inner, session.emulated, simulation)
        with suppress(_OtherForm):
            outputs = interpreter.run(call.tensors, walk.tap)
            for value, ours, name in zip(
                interpreter.program.outputs.values(), outputs, session.outputs, strict=False
            ):
                walk.compare_output(value, torch.as_tensor(ours), inner[name])
        return _Trace(gravest(walk.found), inner)


def _results(session: Run, call: Call) -> dict[str, Tensor]:
    arrays = session.run(call.arrays())
    return {name: torch.from_numpy(y) for name, y in zip(session.outputs, arrays, strict=True)}


class _OtherForm(Exception):
    """The file's result has a form that the next layers cannot go on from."""


class _Walk:
    """Compares each stage's result with the file's, and has the run go on from the file's."""

    def __init__(
        self, interpreter: Interpreter, inner: dict[str, Tensor], emulated: bool, model: Simulation
    ) -> None:
        self._interpreter, self._inner, self._emulated = interpreter, inner, emulated
        self._target, self._known = model.target, model.graph.known
        self.found: list[Difference] = []
        self._absent: str | None = None

    def _note(self, layer: str, cause: Cause, detail: str = "", slight: bool = False) -> None:
        if cause.is_fault and self._absent:  # it may have been that layer
            layer, cause, detail, slight = self._absent, Cause.FOREIGN, "", False
        self.found.append(Difference(layer, cause, detail, slight))

    def tap(self, stage: Stage, values: Values) -> None:
        result = values[stage.output]
        if stage.output.type:
            values[stage.output] = self._codes(stage, values, result)
        elif isinstance(result, list | tuple):
            values[stage.output] = [
                self._real(stage, values, part, i) for i, part in enumerate(result)
            ]
        else:
            values[stage.output] = self._real(stage, values, result, None)

    def _codes(self, stage: Stage, values: Values, ours: Tensor) -> Tensor:
        if (stored := self._inner.get(stage.output.name)) is None:
            # A file may do without moves, and hold what it knows as a constant.
            if not (isinstance(stage.ops[-1], ops.Move) or _layer(stage) in self._known):
                self._absent = self._absent or _layer(stage)
            return ours
        if form := other_form(ours, stored.float(), stage.output.rank):
            self._note(_layer(stage), Cause.FORM, form.replace("float32 ", ""))
            raise _OtherForm
        theirs = stored.float().to(ours.device).view(ours.shape) - stage.output.grid.stored_zero
        if not torch.equal(theirs, ours):
            given = self._interpreter.program, stage, values, theirs
            if self._emulated:
                cause = judging.codes_on_emulator(*given)
            else:
                cause = judging.codes_on_cpu(*given, self._target)
            detail = _kernel(stage) * (cause is Cause.EMULATOR)
            self._note(_layer(stage), cause, detail, judging.coarse_steps(stage, ours, theirs) <= 1)
        return theirs

    def _real(self, stage: Stage, values: Values, ours: Any, index: int | None) -> Any:
        theirs = self._inner.get(result_name(stage.name, index))
        if theirs is None or not isinstance(ours, Tensor):
            return ours
        if form := other_form(ours, theirs, stage.output.rank):
            self._note(stage.name, Cause.FORM, form)
            raise _OtherForm
        theirs = torch.view_as_complex(theirs) if ours.is_complex() else theirs
        theirs = theirs.to(ours.device).view(ours.shape)
        if steps_apart(ours, theirs, None).any():
            self._note(
                stage.name, judging.reals(self._interpreter, stage.ops[-1], values, index, theirs)
            )
        return theirs.to(ours.dtype)

    def compare_output(self, value: Value, ours: Tensor, theirs: Tensor) -> None:
        makers = {stage.output: stage for stage in self._interpreter.program.stages}
        stage = makers.get(value)
        in_float = stage is not None and _is_float(stage.ops[-1])
        if stage and isinstance(stage.ops[-1], ops.Dequantize):
            stage = makers[stage.ops[0].inputs[0]]
        layer = stage.name if stage else value.name
        if form := other_form(ours, theirs, value.rank):
            self._note(layer, Cause.FORM, form)
        elif (steps := steps_apart(ours, theirs, None)).any():
            allowed = _LAST_BITS * (self._emulated or in_float)
            if in_float and self._emulated:
                allowed = judging.HALF_PRECISION_STEPS
            elif ours.dtype in (torch.float16, torch.bfloat16):
                allowed = 255 * torch.finfo(ours.dtype).eps
            self._note(layer, Cause.FLOAT if steps.max() < allowed else Cause.FAULT)


def _is_float(op: ops.Op) -> bool:
    return isinstance(op, ops.FloatOp) or op.in_float
