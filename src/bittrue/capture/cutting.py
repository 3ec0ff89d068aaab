"""Finding where a model begins to depend on values, by watching it run."""

import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from bittrue import torch_private
from bittrue.capture.calls import Call
from bittrue.capture.checking import isolated
from bittrue.capture.cuts import Arguments, Cut, Stop, watched
from bittrue.capture.naming import unique
from bittrue.capture.sources import innermost
from bittrue.capture.structure import Slot, flatten, unflatten
from bittrue.capture.tracing import eval_copy

_TO_PYTHON = {"item", "tolist", "numpy", "__array__", "__bool__", "is_nonzero", "equal", "allclose"}
_TO_PYTHON |= {"__int__", "__float__", "__index__"}
_SIZED_BY_VALUES = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "nms"}
_SIZES = {"size", "dim", "numel", "__len__", "stride", "is_floating_point", "is_contiguous"}
_INPUT = -1  # in place of a call's number
Origin = tuple[int, int]  # a call, and one of its result's tensors


class _Flow(TorchFunctionMode):
    """Knows which tensors each one was computed from, and reports what reads their values."""

    def __init__(self, report: Callable[[str | None, frozenset[Origin]], None]) -> None:
        """`report` gets the function's name too, if what follows depends on those values."""
        super().__init__()
        self.origins, self.paused, self._report = WeakTensorKeyDictionary(), False, report

    def of(self, tensors: Iterable[Tensor]) -> frozenset[Origin]:
        return frozenset().union(*(self.origins.get(tensor, ()) for tensor in tensors))

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "").partition(".")[0]
        tensors = [] if self.paused or name in _SIZES else flatten((args, kwargs))[0]
        if not (origins := self.of(tensors)):
            return function(*args, **kwargs or {})
        version = torch_private.version_of(tensors[0])
        results = flatten(result := function(*args, **kwargs or {}))[0]
        if name == "__get__" and not results:  # an attribute, such as the shape
            return result
        if torch_private.version_of(tensors[0]) != version:
            results += [tensors[0], torch_private.base_of(tensors[0])]
        for tensor in results:
            self.origins[tensor] = origins | self.of([tensor])
        masks = name == "__getitem__" and self.of(t for t in tensors[1:] if t.dtype == torch.bool)
        sized = name in _SIZED_BY_VALUES or masks or (name == "where" and len(args) == 1)
        self._report(name if sized or name in _TO_PYTHON else None, origins)
        return result


def _has_weights(module: nn.Module) -> bool:
    return any(True for _ in module.parameters())


def _calls_before_values(model: nn.Module, example: Call) -> tuple[list[str], str, str] | None:
    """The outermost calls with weights that end before it, the line, and the function."""
    levels: list[list[str]] = [[]]  # for each call that is under way, those that it has made
    found: list[str] = []

    def report(function: str | None, _: object) -> None:
        if function:
            frames = ((frame.filename, frame.lineno) for frame in traceback.extract_stack())
            found.extend([innermost(frames) or "the model", function])
            raise Stop

    def leave(path: str, *_: Any) -> None:
        levels.pop()
        levels[-1].append(path)

    for path, module in model.named_modules():
        if path and _has_weights(module):
            module.register_forward_pre_hook(lambda *_: levels.append([]))
            module.register_forward_hook(partial(leave, path))
    flow = _Flow(report)
    flow.origins.update(dict.fromkeys(example.tensors, frozenset({(_INPUT, 0)})))
    with suppress(Stop), flow:
        example.run(model)
    calls = [path for level in levels for path in level]
    return (calls, found[0], found[1]) if found and calls else None


class _Recording:
    """What those calls are given, and which of their results the rest of the model reads."""

    def __init__(self, model: nn.Module, example: Call, calls: list[str]) -> None:
        self._calls, self._flow = calls, _Flow(self._note)
        self.names: list[list[str]] = []  # of each result's tensors
        self.entry: list[Tensor] = []
        self.wiring: list[Any] = []  # None for a call that reads anything else
        self._pool: list[tuple[Tensor, int]] = []  # with each one's version
        self._passed_on, self._read = set[Origin](), set[Origin]()
        with watched(model, set(calls), self._enter, self._leave), self._flow:
            result = example.run(model)
        self._read |= self._flow.of(flatten(result)[0])

    def _note(self, function: str | None, origins: frozenset[Origin]) -> None:
        if function or len(self.names) == len(self._calls):
            self._read |= origins

    def _enter(self, path: str, arguments: Arguments) -> None:
        if len(self.names) == len(self._calls):
            return
        self._flow.paused = True
        tensors, _, template = flatten((list(arguments[0]), arguments[1]))
        self._passed_on |= self._flow.of(tensors)
        if not self.names:
            self.entry = [tensor.clone() for tensor in tensors]
            self._pool += [(x, torch_private.version_of(x)) for x in tensors]
        known = {
            id(x): i for i, (x, v) in enumerate(self._pool) if torch_private.version_of(x) == v
        }
        slots = [Slot(known[id(x)]) for x in tensors if id(x) in known]
        self.wiring.append(unflatten(template, slots) if len(slots) == len(tensors) else None)

    def _leave(self, path: str, _: Arguments, result: Any) -> None:
        if len(self.names) == len(self._calls):
            return
        tensors, names, _template = flatten(result)
        for index, tensor in enumerate(tensors):
            self._flow.origins[tensor] = frozenset({(len(self.names), index)})
            self._pool.append((tensor, torch_private.version_of(tensor)))
        self.names.append(names)
        self._flow.paused = False

    def outputs(self) -> dict[str, Origin]:
        """One that no later call reads counts too: the example may just have found nothing."""
        found, taken = {}, set[str]()
        for call, (path, names) in enumerate(zip(self._calls, self.names, strict=True)):
            for index, name in enumerate(names):
                if (call, index) in self._read or (call, index) not in self._passed_on:
                    own = name if name[:1].isalpha() else f"{path}_{name}".strip("_")
                    found[unique(own.replace(".", "_"), taken)] = call, index
        return found


def weights_outside(model: nn.Module, calls: Iterable[str]) -> list[str]:
    inside = {p for path in calls for p in model.get_submodule(path).parameters()}
    return [name for name, p in model.named_parameters() if p.dim() > 1 and p not in inside]


def cuts_of(model: nn.Module, example: Call) -> list[Call]:
    """The calls of the part that can be captured, in the order in which to try them."""
    with isolated(example.tensors[0].device):
        try:
            if (found := _calls_before_values(eval_copy(model, True), example.fresh())) is None:
                return []
            calls, cause, function = found
            recording = _Recording(eval_copy(model, True), example.fresh(), calls)
        except Exception:  # the model itself fails, which capture has reported
            return []
    if function == "__bool__" and weights_outside(model, calls):
        return []  # values choose between layers, so this is no end of a network
    first, value = next(iter(example.template.items()))
    cut = Cut(tuple(calls), recording.outputs(), cause, listed=isinstance(value, list | tuple))
    from_start = replace(example, cut=cut)
    if None in recording.wiring or not (entry := recording.entry):
        return [from_start]
    names = [first] if len(entry) == 1 else [f"{first}_{index}" for index in range(len(entry))]
    template = {name: Slot(index) for index, name in enumerate(names)}
    chain = Call(entry, names, template, names, replace(cut, wiring=tuple(recording.wiring)))
    same = len(entry) == len(example.tensors) and all(map(torch.equal, entry, example.tensors))
    return [chain] if same or cut.listed else [from_start, chain]
