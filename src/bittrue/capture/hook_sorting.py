"""Finding out which of the user's forward hooks a model needs, by running it without them."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bittrue import torch_private
from bittrue.capture.calls import Call
from bittrue.capture.checking import alike, isolated
from bittrue.capture.hooks import Part, changes, is_users
from bittrue.capture.structure import flatten
from bittrue.capture.tracing import copy_module


def _own_hooks(model: nn.Module) -> dict[int, Any]:
    """The table of each of the user's hooks, by its key."""
    tables = (table for module in model.modules() for table in torch_private.forward_hooks(module))
    return {key: table for table in tables for key, hook in table.items() if is_users(hook)}


def _attributes(module: nn.Module) -> list[Any]:
    tensors = (t for t in torch_private.tensors_of(module).values() if t is not None)
    return [
        *map(id, vars(module).values()),
        *((id(t), torch_private.version_of(t)) for t in tensors),
    ]


def sort_hooks(model: nn.Module, call: Call) -> None:
    """Mark as `Part` each hook that changes a tensor or its module, or whose notes are read."""
    if not (hooks := _own_hooks(model)):
        return
    for key, table in hooks.items():
        table[key] = table[key].hook if isinstance(table[key], Part) else table[key]
    writing: set[int] = set()
    needed: set[int] = set()

    def probe(key: int, hook: Callable[..., Any], module: nn.Module, *given: Any) -> Any:
        before = _attributes(module)
        changed, result = changes(hook, module, *given)
        writing.update([key] * changed)
        needed.update([key] * (before != _attributes(module)))
        return result

    def result(without: Collection[int]) -> list[Tensor]:
        """After another input, so that notes from an earlier call do not pass for this one's."""
        scratch = copy_module(model, share_parameters=True, watchers=True)
        for key, table in (own := _own_hooks(scratch)).items():
            table[key] = partial(probe, key, table[key])
        call.varied().run(scratch)
        for key in without:
            del own[key][key]
        return flatten(call.fresh().run(scratch))[0]

    def matters(keys: Collection[int]) -> bool:
        try:
            return not alike(expected, result(keys))
        except Exception:
            return True

    with isolated(call.tensors[0].device), torch.enable_grad():
        try:
            expected = result(())
        except Exception:  # the capture will report it
            expected, needed = [], set(hooks)
        if (rest := hooks.keys() - writing - needed) and matters(rest):
            needed |= {key for key in rest if matters([key])} or rest
    for key in writing | needed:
        hooks[key][key] = Part(hooks[key][key], watches=key not in writing)
