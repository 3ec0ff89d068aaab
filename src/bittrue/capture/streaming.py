"""Buffers that carry a model's state from one call to the next, as inputs and outputs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor, nn

from bittrue import torch_private

NEXT = "next"  # the key of the new state in a call's result. The model's own has the key "".


def input_name(path: str) -> str:
    return f"state_{path}"


def set_buffer(model: nn.Module, path: str, value: Tensor) -> None:
    parent, _, name = path.rpartition(".")
    setattr(model.get_submodule(parent), name, value)


@contextmanager
def carrying(
    model: nn.Module, paths: Sequence[str], values: Sequence[Tensor]
) -> Iterator[dict[str, Tensor]]:
    """Run a scratch copy from this state. Afterwards the result holds the next one."""
    places = [(model.get_submodule(p.rpartition(".")[0]), p.rpartition(".")[2]) for p in paths]
    # As plain attributes they are ordinary tensors to the tracer, whatever is done to them.
    tables = [torch_private.buffers_of(module) for module, _ in places]
    saved = [dict(table) for table in tables]
    for (module, name), table, value in zip(places, tables, values, strict=True):
        del table[name]
        vars(module)[name] = value.clone()
    found: dict[str, Tensor] = {}
    try:
        yield found
    finally:
        for path, (module, name), table, old in zip(paths, places, tables, saved, strict=True):
            found[input_name(path)] = vars(module).pop(name)
            table.clear()
            table.update(old)
