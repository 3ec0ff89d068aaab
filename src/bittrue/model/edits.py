"""Noticing that the float model was changed in a way that its graphs do not see.

Graphs read parameters and buffers from the model, but hold its layers and options as they were.
"""

import types
from contextlib import suppress
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from bittrue import torch_private
from bittrue.capture.calls import Call
from bittrue.capture.checking import Capture, capture, isolated
from bittrue.capture.tracing import copy_module, eval_copy
from bittrue.errors import QuantizationError, first_line
from bittrue.graph.float_run import Constants
from bittrue.graph.nodes import Graph
from bittrue.ir.values import Ref, map_refs

_EXACT = {bool, int, str, type(None)}
_PYTORCHS_OWN = {*vars(nn.Module()), "_is_hf_initialized"}
_RESTLESS = 3  # calls in a row
Outline = dict[tuple[str, str], Any]  # by module path and attribute


def _described(value: Any) -> Any:
    if type(value) in _EXACT or type(value) is float:
        return value if value == value else "nan"
    if type(value) is tuple and _EXACT.issuperset(map(type, value)):
        return value
    if isinstance(value, tuple | list):
        return tuple(map(_described, value)) if len(value) <= 16 else len(value)
    if isinstance(value, Tensor):  # no parameter or buffer, so a graph holds a copy
        fresh = value.is_leaf and not (value.requires_grad or value.is_inference())
        return (id(value), torch_private.version_of(value)) if fresh else Tensor.__name__
    if isinstance(value, types.FunctionType | types.BuiltinFunctionType):
        return value.__qualname__, getattr(getattr(value, "__code__", None), "co_firstlineno", 0)
    return type(value).__name__


@lru_cache(1024)
def _watched(names: tuple[str, ...]) -> list[str]:
    caches = torch_private.FLAT_WEIGHTS
    return [name for name in names if name not in _PYTORCHS_OWN and not name.startswith(caches)]


def outline(model: nn.Module) -> Outline:
    found: Outline = {}
    for path, module in torch_private.every_module(model):
        tensors, own = torch_private.tensors_of(module), vars(module)
        shapes = [None if t is None else (name, t.shape) for name, t in tensors.items()]
        found[path, ""] = type(module).__qualname__, shapes
        for name in _watched(tuple(own)):
            value = own[name]
            found[path, name] = value if type(value) in _EXACT else _described(value)
    return found


class Edits:
    def __init__(self, model: nn.Module) -> None:
        self._outline = outline(model)
        self._streaks: dict[tuple[str, str], int] = {}
        self._counters: set[tuple[str, str]] = set()

    def ignore_changes(self, model: nn.Module) -> None:
        """For the notes that hooks have just left on its modules."""
        now, before = outline(model), self._outline
        self._counters |= {key for key in now if key[1] and now[key] != before.get(key, ...)}

    def accepted(self, model: nn.Module, example: Call, main: Capture, device: Any) -> bool:
        """Whether the model has changed, in a way that leaves its deployed graph as it is.

        A dropout rate is such a change. One that alters the graph is an error.
        """
        now, before = outline(model), self._outline
        keys = [] if now == before else [*now, *(key for key in before if key not in now)]
        changed = [k for k in keys if now.get(k, ...) != before.get(k, ...)]
        changed = [key for key in changed if key not in self._counters]
        if not changed:
            self._outline, self._streaks = now, {}
            return False
        if problem := _difference(model, example.filled(device), main, device):
            raise QuantizationError(
                f"{_place(changed[0])} was changed after the model was captured, and {problem}. "
                "The quantized model cannot follow that. Undo the change, or prepare the changed "
                "model afresh: bittrue.prepare(qmodel.model, example)."
            )
        streaks = {key: self._streaks.get(key, 0) + 1 for key in changed if key[1]}
        for key in (key for key, streak in streaks.items() if streak >= _RESTLESS):
            if _is_read(model, key, example.filled(device)):
                self._streaks = {}
                raise QuantizationError(
                    f"{_place(key)} changes before every call, and the model reads it, so each "
                    "call would need a new capture. Make it a buffer, or change it less often."
                )
            self._counters.add(key)  # such as a trainer's count of steps
        self._outline, self._streaks = now, streaks
        return True


def _is_read(model: nn.Module, key: tuple[str, str], call: Call) -> bool:
    """Whether a call reads the attribute, in either mode."""
    scratch, reads = copy_module(model, share_parameters=True), []
    module = scratch.get_submodule(key[0])
    kind = type(module)

    def watched(self: nn.Module, name: str) -> Any:
        reads.append(name)
        return kind.__getattribute__(self, name)

    module.__class__ = type(kind.__name__, (kind,), {"__getattribute__": watched})
    with isolated(call.tensors[0].device):
        for mode in (False, True):
            with suppress(Exception):  # training may need other inputs than the example's
                call.fresh().run(scratch.train(mode))
    return key[1] in reads


def _place(key: tuple[str, str]) -> str:
    return ".".join(filter(None, ("qmodel.model", *key)))


def _difference(model: nn.Module, call: Call, main: Capture, device: torch.device) -> str | None:
    scratch = eval_copy(model)
    try:
        graph = capture(scratch, call, main.axes, thorough=False).graph
    except QuantizationError as error:
        return f"it can no longer be captured ({first_line(error)})"
    pairs = zip(
        *(_steps(each, scratch, device) for each in (main.graph.captured, graph)), strict=True
    )
    name = main.graph.inputs[0]
    try:
        for (name, ours, constants), (_, theirs, others) in pairs:  # noqa: B007
            if ours != theirs or not all(map(_equal, constants, others)):
                break
        else:
            return None if main.graph.outputs == graph.outputs else "it returns other tensors"
    except (AttributeError, RuntimeError, ValueError):  # a parameter or a layer is gone
        pass
    return f"it now computes something else at or after {name!r}"


def _steps(graph: Graph, model: nn.Module, device: torch.device) -> Any:
    """Each node that depends on the input: its name, its description and its constants."""
    values = Constants(graph, model, device)

    def source(ref: Ref) -> Any:
        node = graph[ref]
        return node.args["path"] if node.op == "state" else ref.name not in graph.constants and ref

    for node in graph:
        if node.name not in graph.constants:
            fixed = [size if isinstance(size, int) else None for size in node.sizes]
            about = repr((node.name, node.op, map_refs(node.args, source), fixed))
            derived = [n for n in node.inputs if n in graph.constants and graph[n].op != "state"]
            yield node.name, about, [values(Ref(name)) for name in derived]


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.shape == b.shape and bool(((a == b) | (a != a)).all())
    return type(a) is type(b) and repr(a) == repr(b)
