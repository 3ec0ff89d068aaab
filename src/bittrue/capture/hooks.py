"""A model's forward hooks. Some are part of what it computes, and the others only watch."""

import copy
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from bittrue import torch_private
from bittrue.capture.structure import flatten, unflatten

_LIBRARIES = ("torch", "transformers", "accelerate")
# A module's path, its arguments by position and by keyword, and after the call its result.
Event = tuple[Any, ...]


@dataclass(frozen=True)
class Part:
    """A hook that is captured with the model."""

    hook: Callable[..., Any]
    watches: bool  # it changes no tensor, so it can be shown each batch as well

    def __call__(self, *args: Any) -> Any:
        return self.hook(*args)


def is_users(hook: Any) -> bool:
    """A library's hooks, such as those of pruning, are always part of the model."""
    while isinstance(hook, partial):
        hook = hook.func
    return f"{getattr(hook, '__module__', '')}".partition(".")[0] not in _LIBRARIES


def watches(hook: Any) -> bool:
    return hook.watches if isinstance(hook, Part) else is_users(hook)


def watched_paths(model: nn.Module) -> tuple[str, ...]:
    return tuple(
        path
        for path, module in model.named_modules()
        if any(tables := torch_private.forward_hooks(module))
        and any(any(map(watches, table.values())) for table in tables)
    )


def copy_with_hooks(model: nn.Module, memo: dict[int, Any], watchers: bool) -> nn.Module:
    """A deep copy, whose hooks refer to the copy where they referred to the model, and still write
    to the user's own lists and objects. Without `watchers`, it has only the model's parts."""
    tables = [table for module in model.modules() for table in torch_private.forward_hooks(module)]
    for table in tables:
        memo[id(table)] = type(table)()
    for module in () if watchers else model.modules():
        memo |= {id(table): type(table)() for table in torch_private.backward_hooks(module)}
    twin = copy.deepcopy(model, memo)
    for table in tables:
        for key, hook in table.items():
            if watchers or isinstance(hook, Part) or not is_users(hook):
                memo[id(table)][key] = _rebound(hook, memo)
    return twin


def _rebound(hook: Any, memo: dict[int, Any]) -> Any:
    def own(value: Any) -> Any:
        if isinstance(value, types.MethodType) and id(value.__self__) in memo:
            return types.MethodType(value.__func__, memo[id(value.__self__)])
        return memo.get(id(value), value)

    def cell(old: types.CellType) -> types.CellType:
        if old == _EMPTY or (new := own(old.cell_contents)) is old.cell_contents:
            return old
        return types.CellType(new)

    if id(hook) in memo:
        return memo[id(hook)]
    if isinstance(hook, Part):
        return Part(_rebound(hook.hook, memo), hook.watches)
    if not is_users(hook):
        return copy.deepcopy(hook, memo)
    if isinstance(hook, partial):
        keywords = {key: own(value) for key, value in hook.keywords.items()}
        return partial(_rebound(hook.func, memo), *map(own, hook.args), **keywords)
    if isinstance(hook, types.MethodType):
        return types.MethodType(hook.__func__, _rebound(hook.__self__, memo))
    if isinstance(hook, types.FunctionType):
        cells, defaults = tuple(map(cell, hook.__closure__ or ())), hook.__defaults__ or ()
        if all(a is b for a, b in zip(cells, hook.__closure__ or (), strict=True)) and all(
            own(value) is value for value in defaults
        ):
            return hook
        new = types.FunctionType(
            hook.__code__, hook.__globals__, hook.__name__, tuple(map(own, defaults)), cells
        )
        new.__kwdefaults__ = hook.__kwdefaults__
        return new
    return hook  # an object of the user's, who expects to find in it what it has seen


_EMPTY = types.CellType()


@contextmanager
def tapped(model: nn.Module, paths: Sequence[str]) -> Iterator[list[Event]]:
    """Collect what the hooks of these modules would be given."""
    events: list[Event] = []

    def note(path: str, _: nn.Module, *given: Any) -> None:
        tensors, _names, template = flatten(given)  # later lines may write into them
        events.append((path, *unflatten(template, [tensor.clone() for tensor in tensors])))

    with ExitStack() as stack:
        for path in paths:
            module, hook = model.get_submodule(path), partial(note, path)
            stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(hook, with_kwargs=True))
        yield events


def changes(hook: Callable[..., Any], module: nn.Module, *given: Any) -> tuple[bool, Any]:
    """Call a hook. Whether it replaced a tensor or wrote into one, and what it returned."""
    tensors = [tensor for tensor in flatten(given)[0] if not tensor.is_inference()]
    versions = list(map(torch_private.version_of, tensors))
    result = hook(module, *given)
    same = result is None or result is given[-1]
    return not same or versions != list(map(torch_private.version_of, tensors)), result
