"""Capturing a model, and proving the capture against the model itself."""

import random
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from bittrue import exclusion
from bittrue.capture.calls import BATCH, Call, DynamicAxes
from bittrue.capture.shape_caches import CHANGES, change_shapes
from bittrue.capture.sources import innermost, source_of_error
from bittrue.capture.structure import flatten
from bittrue.capture.tracing import copy_module, trace
from bittrue.errors import QuantizationError, QuantizationWarning, advice, first_line
from bittrue.graph.float_run import FloatRun
from bittrue.graph.nodes import Graph, Rewrite
from bittrue.ir.values import as_pairs
from bittrue.numerics.fixed_draws import fixed_draws


@dataclass(frozen=True)
class Capture:
    graph: Graph
    axes: DynamicAxes  # the axes that really stayed dynamic
    signature: str

    def rewritten(self, rewrites: Iterable[Rewrite]) -> "Capture":
        return replace(self, graph=self.graph.rewritten(rewrites))

    def accepts(self, call: Call) -> bool:
        """Whether the graph holds for this call's structure, flags, types and sizes."""
        return signature_of(call) == self.signature and self.fits([x.shape for x in call.tensors])

    def fits(self, shapes: Sequence[Sequence[int]]) -> bool:
        symbols: dict[str, int] = {}
        for name, shape in zip(self.graph.inputs, shapes, strict=True):
            for expected, size in zip(self.graph[name].sizes, shape, strict=True):
                if size != (
                    expected if isinstance(expected, int) else symbols.setdefault(expected, size)
                ):
                    return False
        for guard in self.graph.guards:
            values = {symbol: symbols.get(symbol.name, 1) for symbol in guard.free_symbols}
            # The tracer assumes sizes above 1; a size of 1 was tried against the model instead.
            if min(values.values(), default=1) > 1 and not guard.subs(values):
                return False
        return True


def signature_of(call: Call) -> str:
    kinds = [(t.dim(), "float" if t.is_floating_point() else t.dtype) for t in call.tensors]
    return repr((call.template, kinds))


@contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Neither feel the caller's autocast and inference modes nor disturb its random numbers.

    What it changes is the whole process's, so one thread at a time is inside.
    """
    devices = [] if device.type == "cpu" else [device]
    with exclusion.tracing():
        states = random.getstate(), np.random.get_state()
        try:
            with (
                torch.inference_mode(False),
                torch.autocast(device.type, enabled=False),
                torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"),
                torch.no_grad(),
                _without_checkpointing(),
            ):
                yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


def _without_checkpointing() -> Any:
    """In this thread. The reentrant kind runs its body without gradients, only to save memory."""
    me, usual = threading.get_ident(), CheckpointFunction.apply

    def apply(body: Any, keeps_rng: bool, *args: Any) -> Any:
        return body(*args) if threading.get_ident() == me else usual(body, keeps_rng, *args)

    return mock.patch.object(CheckpointFunction, "apply", apply)


def capture(model: nn.Module, call: Call, axes: DynamicAxes, thorough: bool = True) -> Capture:
    """Capture `model` in its present mode, leaving it untouched.

    `thorough` also tries other sizes of the dynamic axes, and reports those that got fixed.
    """
    with isolated(call.tensors[0].device):
        given = call.sizes(axes)
        # The tracer takes a size of 1 for a constant.
        grown = {name: 2 for name, size in given.items() if size == 1}
        if given.get(BATCH, 0) > 2 and _runs(model, call.resized(axes, grown | {BATCH: 2})):
            grown[BATCH] = 2
        elif grown and not _runs(model, call.resized(axes, grown)):
            axes = [{a: n for a, n in dynamic.items() if n not in grown} for dynamic in axes]
            grown = {}
        example = call.resized(axes, grown)
        graph = checked_trace(model, example, axes)
        if _still_dynamic(graph, axes) != axes:
            graph = _despite_caches(model, example, axes) or graph
        kept = _still_dynamic(graph, axes)
        if kept != axes and grown:
            kept = [{a: n for a, n in dynamic.items() if n in _names(kept)} for dynamic in axes]
            example = call.resized(kept, grown)
            graph = checked_trace(model, example, kept)
        found = Capture(graph, _still_dynamic(graph, kept), signature_of(call))
        if thorough:
            _report_fixed_axes(model, call, axes, found.axes)
            _try_other_sizes(model, example, found)
        elif not (found.accepts(call) and (1 not in given.values() or agrees(model, graph, call))):
            static: DynamicAxes = [{} for _ in axes]
            found = Capture(
                checked_trace(model, call.resized(static, {}), static), static, found.signature
            )
        return found


def _despite_caches(model: nn.Module, example: Call, axes: DynamicAxes) -> Graph | None:
    for change in CHANGES:
        example.fresh().run(scratch := copy_module(model, share_parameters=True))
        if not change_shapes(scratch, change):
            return None
        with suppress(QuantizationError):
            graph = trace(scratch, model, example.fresh(), axes)
            calls = [example, *_other_sizes(model, example, axes)]
            if _still_dynamic(graph, axes) == axes and all(agrees(model, graph, c) for c in calls):
                return graph
    return None


def _names(axes: DynamicAxes) -> set[str]:
    return {name for dynamic in axes for name in dynamic.values()}


def _still_dynamic(graph: Graph, axes: DynamicAxes) -> DynamicAxes:
    return [
        {axis: name for axis, name in dynamic.items() if isinstance(graph[node].sizes[axis], str)}
        for node, dynamic in zip(graph.inputs, axes, strict=True)
    ]


def _runs(model: nn.Module, call: Call) -> bool:
    try:
        call.fresh().run(copy_module(model, share_parameters=True))
    except Exception:
        return False
    return True


def checked_trace(model: nn.Module, call: Call, axes: DynamicAxes) -> Graph:
    scratch = copy_module(model, share_parameters=True)
    before = _python_random_state()
    try:
        call.fresh().run(scratch)  # also fills caches that are keyed on the input's shape
    except Exception as error:
        shapes = ", ".join(
            f"{n}: {tuple(t.shape)} {t.dtype}"
            for n, t in zip(call.names, call.tensors, strict=True)
        )
        raise QuantizationError(
            f"The model itself fails on its input ({shapes}) at "
            f"{source_of_error(error) or 'forward'}: {first_line(error)}. Check the input."
        ) from error
    if _python_random_state() != before:
        raise QuantizationError(
            f"{_where_random(scratch, call)} draws Python or NumPy random numbers, and a graph "
            "would keep one draw for good. Draw with torch, and choose with torch.where."
        )
    graph = trace(scratch, model, call.fresh(), axes)
    if not agrees(model, graph, call):
        raise QuantizationError(
            f"The captured graph does not compute what {type(model).__name__}.forward does"
            f"{_first_difference(graph, trace(scratch, model, call.fresh(), axes))}. It may keep "
            "state between calls, which has to be in a registered buffer, or compute outside "
            "torch. Move that part out of the model."
        )
    return graph


def _python_random_state() -> Any:
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2]


def _where_random(model: nn.Module, call: Call) -> str:
    before = _python_random_state()
    frames: list[tuple[str, int]] = []
    found: list[str] = []

    def watch(frame: Any, event: str, _: Any) -> Any:
        place = frame.f_code.co_filename, frame.f_lineno
        if not innermost([place]):
            return None
        if not found and _python_random_state() != before:
            found.append(innermost(frames))
        frames[:] = [place]
        return watch

    previous = sys.gettrace()
    sys.settrace(watch)
    try:
        call.fresh().run(model)
    finally:
        sys.settrace(previous)
    return found[0] if found else "The model"


def _close(a: Any, b: Any) -> bool:
    if a.numel() != b.numel():
        return False
    a, b = (as_pairs(t).flatten().cpu().double().nan_to_num(0, 0, 0) for t in (a, b))
    return bool((a - b).norm() <= 1e-3 * a.norm() + 1e-7)


def alike(expected: Sequence[Tensor], actual: Sequence[Tensor]) -> bool:
    return len(expected) == len(actual) and all(map(_close, expected, actual))


def agrees(model: nn.Module, graph: Graph, call: Call) -> bool:
    ops = {node.op for node in graph}  # a size may depend on the numbers that are drawn
    with fixed_draws(ops):
        expected = flatten(call.fresh().run(copy_module(model, share_parameters=True)))[0]
    try:
        with fixed_draws(ops):
            scratch = copy_module(model, share_parameters=True)
            results = FloatRun(graph, scratch, call.fresh().tensors).run()
    except (RuntimeError, IndexError):
        return False
    actual = [result for result in results if isinstance(result, Tensor)]
    if len(actual) != len(expected):
        return False
    # Random masks follow the memory layout, so even one seed need not give the same draw twice.
    if any(node.impure and "norm" not in node.op and node.op != "add_" for node in graph):
        return all(a.shape == b.shape for a, b in zip(expected, actual, strict=True))
    return alike(expected, actual)


def _first_difference(graph: Graph, other: Graph) -> str:
    def outline(nodes: Graph) -> list[Any]:
        return [
            (n.op, [v for v in n.args.values() if isinstance(v, float | int)], n.source)
            for n in nodes
            if n.shape is not None and n.source
        ]

    ours, theirs = outline(graph), outline(other)
    for entry in [e for e in ours if e not in theirs] + [e for e in theirs if e not in ours]:
        return f", from {entry[2]} on"
    return ""


def _report_fixed_axes(model: nn.Module, call: Call, asked: DynamicAxes, kept: DynamicAxes) -> None:
    for tensor, name, wanted, dynamic in zip(call.tensors, call.names, asked, kept, strict=True):
        for axis in wanted.keys() - dynamic.keys():
            if wanted[axis] in _names(kept) - {BATCH}:  # it varies in another place
                warnings.warn(
                    f"The model fixes axis {axis} of {name!r} at {tensor.shape[axis]}, although it "
                    f"is declared as {wanted[axis]!r}, so an exported file will take only that "
                    "size.",
                    QuantizationWarning,
                    stacklevel=5,
                )
    for name in sorted(_names(asked) - _names(kept)):
        size = call.sizes(asked)[name]
        if name != BATCH:
            raise QuantizationError(
                f"The axis {name!r}{advice(' in dynamic_shapes', '')} cannot vary: the model fixes "
                f"it at {size}, for instance by int(), a Python loop or a constant shape. "
                + advice(
                    "Remove it from dynamic_shapes, or compute with the size as it is.",
                    "Give inputs of one size, as an .npz file.",
                )
            )
        if _runs(model, call.resized(asked, {name: size + 1})):
            warnings.warn(
                f"The model fixes its batch size at {size}, for instance by int() or a Python "
                "loop over the batch, so an exported file will take only that size.",
                QuantizationWarning,
                stacklevel=5,
            )


def _other_sizes(model: nn.Module, example: Call, axes: DynamicAxes) -> Iterator[Call]:
    sizes = example.sizes(axes)
    trials = [{BATCH: 1}, {BATCH: 3}] if BATCH in sizes else []
    if others := {name: size for name, size in sizes.items() if name != BATCH}:
        trials.append({name: 2 * size for name, size in others.items()})
    return (call for trial in trials if _runs(model, call := example.resized(axes, trial)))


def _try_other_sizes(model: nn.Module, example: Call, found: Capture) -> None:
    usual = example.sizes(found.axes)
    for call in _other_sizes(model, example, found.axes):
        if not agrees(model, found.graph, call):
            trial = {name: n for name, n in call.sizes(found.axes).items() if n != usual[name]}
            static: DynamicAxes = [{} for _ in found.axes]
            where = _first_difference(found.graph, checked_trace(model, call, static))
            raise QuantizationError(
                f"The model takes another path at the sizes {trial}{where}, and one graph cannot "
                "hold both. Remove the branch on the size, or fix the axis"
                f"{advice('', ' by calling bittrue.quantize from Python')}: "
                f"dynamic_shapes={{{example.names[0]!r}: {{0: torch.export.Dim.STATIC}}}}."
            )
