"""Ordering a file's operators so that few large tensors are alive at once."""

from collections import defaultdict
from typing import Any, NamedTuple

from bittrue.backends.litert.arena import bytes_of, planned_size, scratch_sizes

# Of the partial orders that are followed: their number times the operators', and at most.
_WORK, _WIDEST = 20_000, 128
_CHOICES = 8  # among the operators that could come next, the earliest


class _Start(NamedTuple):
    """The first operators of an order."""

    peak: int
    alive: int  # bytes, after the last of them
    done: int  # a bit for each
    ready: tuple[int, ...]
    path: Any  # the last, and the path before it


def order_for_least_arena(model: Any) -> None:
    """The model's own order stays, unless tflite-micro's planner needs less for another."""
    graph = model.subgraphs[0]
    given, size = graph.operators, planned_size(model)
    graph.operators = [given[at] for at in _Search(model).order()]
    if graph.operators == given or planned_size(model) >= size:
        graph.operators = given


class _Search:
    """A beam search. Two starts with the same operators have the same future."""

    def __init__(self, model: Any) -> None:
        graph, self._scratch = model.subgraphs[0], scratch_sizes(model)
        makers = {y: at for at, op in enumerate(graph.operators) for y in op.outputs}
        self._sizes = {i: bytes_of(graph.tensors[i]) for i in (*graph.inputs, *makers)}
        self._results = [op.outputs for op in graph.operators]
        self._first = sum(self._sizes[i] for i in graph.inputs)
        self._reads = [{*op.inputs} & self._sizes.keys() for op in graph.operators]
        self._needs = [sum({1 << makers[i] for i in reads if i in makers}) for reads in self._reads]
        self._readers: dict[int, list[int]] = defaultdict(list)
        for at, reads in enumerate(self._reads):
            for index in reads:
                self._readers[index].append(at)
        never = 1 << len(graph.operators)
        self._freed_by = {
            index: sum(1 << at for at in readers) | never * (index in graph.outputs)
            for index, readers in self._readers.items()
        }

    def order(self) -> list[int]:
        count, ready = len(self._reads), (at for at, x in enumerate(self._needs) if not x)
        starts, width = [_Start(0, self._first, 0, (*ready,), None)], _WORK // max(count, 1)
        for _ in range(count):
            longer = (self._after(x, at) for x in starts for at in x.ready[:_CHOICES])
            best: dict[int, _Start] = {}
            for start in sorted(longer, key=lambda x: (x.peak, x.alive)):
                best.setdefault(start.done, start)
            starts = list(best.values())[: min(max(width, 1), _WIDEST)]
        order, path = [], starts[0].path
        while path:
            order.append(path[0])
            path = path[1]
        return order[::-1]

    def _after(self, start: _Start, at: int) -> _Start:
        done, results = start.done | 1 << at, self._results[at]
        alive = start.alive + sum(self._sizes[i] for i in results)
        freed = sum(self._sizes[i] for i in self._reads[at] if not self._freed_by[i] & ~done)
        freed += sum(self._sizes[i] for i in results[1:] if i not in self._freed_by)
        ready = [x for x in start.ready if x != at]
        ready += {x for i in results for x in self._readers[i] if not self._needs[x] & ~done}
        peak = max(start.peak, alive + self._scratch[at])
        return _Start(peak, alive - freed, done, tuple(sorted(ready)), (at, start.path))
