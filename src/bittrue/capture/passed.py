"""Capturing a module that another runtime computes, whose results may have any size.

The tracer cannot follow a size that depends on values. So it is given a stand-in for each result,
as one more input with dynamic axes, and the graph then reads those sizes from the results.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from bittrue.graph.nodes import Node
from bittrue.ir.composites import PASSED
from bittrue.ir.values import Ref


class Opaque(nn.Module):
    def __init__(self, grows_ones: bool) -> None:
        """The tracer takes a size of 1 for a constant, and a reader may need that to broadcast."""
        super().__init__()
        self.stand_ins: list[Tensor] = []
        self._least, self._last = 2 if grows_ones else 1, list[tuple[list[int], torch.dtype]]()

    def noted(self, results: list[Tensor]) -> list[Tensor]:
        if not self.stand_ins:
            self._last = [([max(n or 2, self._least) for n in y.shape], y.dtype) for y in results]
        return results


def _opaque_in(model: nn.Module) -> list[Opaque]:
    return [module for module in model.modules() if isinstance(module, Opaque)]


def stand_ins_for(model: nn.Module, device: torch.device) -> list[Tensor]:
    """For the results of the model's last call."""
    forms = (form for module in _opaque_in(model) for form in module._last)
    return [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in forms]


@contextmanager
def standing_in(model: nn.Module, tensors: Sequence[Tensor]) -> Iterator[None]:
    rest = iter(tensors)
    for module in _opaque_in(model) if tensors else ():
        module.stand_ins = [next(rest) for _ in module._last]
    try:
        yield
    finally:
        for module in _opaque_in(model) if tensors else ():
            module.stand_ins = []


def without_stand_ins(nodes: dict[str, Node], stand_ins: Sequence[Ref]) -> dict[str, Node]:
    """Each of their sizes is read from the first other tensor that has it."""
    gone, holders = {ref.name for ref in stand_ins}, dict[int | str, tuple[str, int]]()
    for node in (node for node in nodes.values() if node.name not in gone):
        holders = {size: (node.name, axis) for axis, size in enumerate(node.sizes)} | holders
    kept: dict[str, Node] = {}
    waiting: list[Node] = []
    for node in (node for node in nodes.values() if node.name not in gone):
        if node.op == PASSED:
            node = replace(node, args=node.args | {"like": []})
        elif node.op == "sym_size" and node.first.name in gone:
            name, axis = holders[nodes[node.first.name].sizes[node.args["dim"]]]
            node = replace(node, args={"self": Ref(name), "dim": axis})
        waiting.append(node)
        while ready := [x for x in waiting if all(name in kept for name in x.inputs)]:
            kept |= {x.name: x for x in ready}
            waiting = [x for x in waiting if x.name not in kept]
    return kept
