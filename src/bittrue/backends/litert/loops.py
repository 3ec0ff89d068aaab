"""Writing an unrolled recurrence as a WHILE of one time step, which computes the same numbers.

tflite-micro copies every tensor that a loop takes or gives several times in each step, and holds
up to four copies of it. So as little as possible is handed to a loop.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bittrue.backends.litert.micro_forms import for_every_kernel
from bittrue.backends.litert.repeats import LAYERS, Run, mark_of, runs_in
from bittrue.backends.litert.writer import (
    MOST_JOINED,
    Loop,
    Operator,
    Subgraph,
    Tensor,
    needed_for,
    numbers,
)
from bittrue.ir.recurrence import LEAST_LOOPED


def with_loops(graph: Subgraph) -> Subgraph:
    """The graph itself if it has no long recurrence."""
    if not runs_in(graph.operators):
        return graph
    shorter = _layers_by_step(_without_idle_joins(graph))
    while True:
        rolled = (_Roller(shorter, run).rolled() for run in runs_in(shorter.operators))
        if (found := next(filter(None, rolled), None)) is None:
            return graph
        graph = shorter = found


@dataclass
class _Made:
    operators: list[Operator] = field(default_factory=list)

    def add(self, kind: str, inputs: Sequence[Tensor], y: Tensor, **options: Any) -> Tensor:
        self.operators.append(Operator(kind, list(inputs), y, options))
        return y

    def reshaped(self, x: Tensor, y: Tensor) -> Tensor:
        return self.add("RESHAPE", [x, numbers(y.shape)], y)

    def joined(self, parts: list[Tensor], y: Tensor, axis: int) -> Tensor:
        while parts[MOST_JOINED:]:
            size = sum(x.shape[axis] for x in parts[:MOST_JOINED])
            first = self.joined(parts[:MOST_JOINED], _like(y, _with(y.shape, axis, size)), axis)
            parts = [first, *parts[MOST_JOINED:]]
        if not parts[1:]:
            return self.reshaped(parts[0], y)
        return self.add("CONCATENATION", parts, y, axis=axis)


def _like(x: Tensor, shape: Iterable[int] | None = None) -> Tensor:
    return replace(x, shape=list(x.shape if shape is None else shape), data=None, maker=None)


def _with(values: Sequence[int], axis: int, value: int) -> list[int]:
    return [value if at == axis else each for at, each in enumerate(values)]


def _readers(graph: Subgraph) -> dict[Tensor, list[Operator]]:
    found: dict[Tensor, list[Operator]] = defaultdict(list)
    for op in graph.operators:
        for x in op.inputs:
            found[x].append(op)
    return found


def _parts(join: Operator, makers: dict[Tensor, Operator]) -> list[Tensor]:
    """Of a CONCATENATION, and of those that it is split into."""
    found, pending = [], join.inputs[::-1]
    while pending:
        inner = makers.get(x := pending.pop())
        if inner and (inner.kind, inner.options) == (join.kind, join.options):
            pending += inner.inputs[::-1]
        else:
            found.append(x)
    return found


def _replaced(graph: Subgraph, new: dict[Operator, list[Operator]]) -> Subgraph:
    operators = [each for op in graph.operators for each in new.get(op, [op])]
    return replace(graph, operators=needed_for(graph.outputs, operators))


def _without_idle_joins(graph: Subgraph) -> Subgraph:
    """A model that takes only the last step of a sequence needs no others kept."""
    makers, readers, new = graph.makers, _readers(graph), {}
    for join in (op for op in graph.operators if op.kind == "CONCATENATION"):
        slices, axis = readers[join.output], join.options["axis"]
        if slices[LEAST_LOOPED:] or any(op.kind != "STRIDED_SLICE" for op in slices):
            continue
        parts = _parts(join, makers)
        ends = np.cumsum([x.shape[axis] for x in parts]).tolist()
        spans = {(end - x.shape[axis], end): x for x, end in zip(parts, ends, strict=True)}
        for op in slices:
            x = spans.get((op.inputs[1].numbers[axis], op.inputs[2].numbers[axis]))
            if x and x.shape == op.output.shape:
                new[op] = [Operator("RESHAPE", [x, numbers(x.shape)], op.output, {})]
    return _replaced(graph, new)


def _layers_by_step(graph: Subgraph) -> Subgraph:
    """With the input's product in each step, the loop holds the input and not the gates."""
    makers, new = graph.makers, {}
    for gates, slices in _readers(graph).items():
        width = gates.shape[-1:]
        if not slices[LEAST_LOOPED:] or any(
            op.kind != "STRIDED_SLICE" or op.output.shape[-1:] != width for op in slices
        ):
            continue
        chain = [makers[gates]] if gates in makers else []
        while chain and chain[0].kind in ("RESHAPE", "QUANTIZE") and chain[0].inputs[0] in makers:
            chain.insert(0, makers[chain[0].inputs[0]])
        if not chain or chain[0].kind not in LAYERS:
            continue
        x, weight = chain[0].inputs[:2]
        is_by_row = weight.shape == [*width, *[1] * (len(weight.shape) - 2), x.shape[-1]]
        if not is_by_row or x.shape[:-1] != chain[0].output.shape[:-1] or x.shape[-1:] >= width:
            continue
        rows = (made := _Made()).reshaped(x, _like(x, [*gates.shape[:-1], x.shape[-1]]))
        for op in slices:
            _one_step(made, op, rows, [each for each in chain if each.kind != "RESHAPE"])
            new[op], made = [y for each in made.operators for y in for_every_kernel(each)], _Made()
    return _replaced(graph, new)


def _one_step(made: _Made, cut: Operator, rows: Tensor, chain: list[Operator]) -> None:
    *outer, _ = cut.output.shape
    starts, stops, strides = cut.inputs[1:]
    stops = numbers([*stops.numbers[:-1], rows.shape[-1]])
    x = made.add(cut.kind, [rows, starts, stops, strides], _like(rows, [*outer, rows.shape[-1]]))
    lead = [*[1] * (len(chain[0].output.shape) - 2), int(np.prod(outer))]
    x = made.reshaped(x, _like(x, [*lead, x.shape[-1]]))
    for op in chain:
        y = _like(op.output, [*lead, op.output.shape[-1]])
        x = made.add(op.kind, [x, *op.inputs[1:]], y, **op.options)
    made.reshaped(x, cut.output)


@dataclass
class _Stack:
    """A result of every step, which a CONCATENATION joins after some operators of its own."""

    join: Operator
    parts: list[Tensor]
    span: range  # the steps' places among the parts
    place: int  # of the operator in a step that it comes from
    chain: list[Operator]  # from there to the part


def _whole_mark(op: Operator) -> object:
    return mark_of(op), op.kind == "STRIDED_SLICE" and tuple(op.inputs[1].numbers)


class _Roller:
    def __init__(self, graph: Subgraph, run: Run) -> None:
        self._graph, self._run, self._makers = graph, run, graph.makers
        self._places = {
            op.output: (count, at)
            for count, ops in enumerate(run.steps)
            for at, op in enumerate(ops)
        }
        self._name = run.steps[0][-1].output.name
        self._before, self._body = _Made(), _Made()
        # For each of the loop's variables: its first value, the body's input, and its next value.
        self._variables: list[list[Tensor]] = []
        self._results: dict[int, Tensor] = {}  # those of them that are read after the loop

    def rolled(self) -> Subgraph | None:
        """None if some other operator reads a step before the last."""
        counter = self._counted([0], [1])
        copies, new = self._one_step(), dict[Operator, list[Operator]]()
        for stack in filter(None, map(self._stack, self._outermost_joins())):
            new[stack.join] = self._stacked(stack, copies[stack.place])
        new |= {op: [] for ops in self._run.steps for op in ops}
        kept = [each for op in self._graph.operators for each in new.get(op, [op])]
        rest = needed_for([*self._graph.outputs, *(x for x, _, _ in self._variables)], kept)
        for x in dict.fromkeys([*(x for op in rest for x in op.inputs), *self._graph.outputs]):
            if x in self._places and self._places[x][0] + 1 < len(self._run.steps):
                return None
            if x in self._places:
                self._give(x, copies[self._places[x][1]])
        operators = [*self._before.operators, self._loop(counter), *rest]
        return replace(self._graph, operators=needed_for(self._graph.outputs, operators))

    def _variable(self, start: Tensor) -> list[Tensor]:
        """It keeps its value until another is put in the last place."""
        x = replace(_like(start), name=start.name or self._name)
        self._variables.append([start, x, x])
        return self._variables[-1]

    def _counted(self, start: Sequence[int], move: Sequence[int]) -> Tensor:
        variable = self._variable(numbers(start))
        variable[2] = self._body.add("ADD", [variable[1], numbers(move)], _like(variable[1]))
        return variable[1]

    def _empty(self, like: Tensor) -> list[Tensor]:
        """A variable whose first value is never read. A constant of its size would take flash."""
        ones = [1] * len(like.shape)
        one = replace(_like(like, ones), data=np.zeros(ones, like.type.lower()))
        return self._variable(
            self._before.add("BROADCAST_TO", [one, numbers(like.shape)], _like(like))
        )

    def _one_step(self) -> list[Tensor]:
        """The body's copy of each operator's result."""
        run, copies = self._run, {op.output: _like(op.output) for op in self._run.steps[0]}
        made, variables = list(copies.values()), dict[object, list[Tensor]]()
        for at, op in enumerate(run.steps[0]):
            inputs = [copies.get(x, x) for x in op.inputs]
            for slot, x in enumerate(op.inputs):
                source = run.carried.get((at, slot))
                if source is not None or (x.data is None and x not in copies):
                    if (x, source) not in variables:
                        variables[x, source] = variable = self._variable(x)
                        variable[2] = variable[1] if source is None else made[source]
                    inputs[slot] = variables[x, source][1]
            if at in run.moves:
                start = self._counted(op.inputs[1].numbers, run.moves[at])
                self._body.add("SLICE", [inputs[0], start, numbers(made[at].shape)], made[at])
            else:
                self._body.add(op.kind, inputs, made[at], **op.options)
        return made

    def _outermost_joins(self) -> list[Operator]:
        joins = [op for op in self._graph.operators if op.kind == "CONCATENATION"]
        inner = {(x, op.options["axis"]) for op in joins for x in op.inputs}
        outer = (op for op in joins if (op.output, op.options["axis"]) not in inner)
        return [op for op in outer if op.output not in self._places]

    def _traced(self, x: Tensor) -> tuple[tuple[int, int] | None, list[Operator]]:
        """The step and the place that it follows from alone, and the operators on the way."""
        chain: list[Operator] = []
        while x not in self._places and (op := self._makers.get(x)):
            if len(read := [each for each in op.inputs if each.data is None]) != 1:
                break
            chain, x = [op, *chain], read[0]
        return self._places.get(x), chain

    def _stack(self, join: Operator) -> _Stack | None:
        parts, count = _parts(join, self._makers), len(self._run.steps)
        traced = list(map(self._traced, parts)) if len(parts) >= count else []
        found = sorted((place, at) for at, (place, _) in enumerate(traced) if place)
        if len(found) < count:
            return None
        ((_, place), first), (_, second) = found[:2]
        span = range(first, first + count * (second - first), second - first)
        chains = {tuple(map(_whole_mark, traced[at][1])) for _, at in found}
        expected = [((step, place), at) for step, at in enumerate(span)]
        is_even = found == expected and abs(span.step) == len(chains) == 1
        return _Stack(join, parts, span, place, traced[first][1]) if is_even else None

    def _stacked(self, stack: _Stack, x: Tensor) -> list[Operator]:
        """The operators that take the join's place. Each step writes its part into a variable."""
        for op in stack.chain:
            inputs = [x if each.data is None else each for each in op.inputs]
            x = self._body.add(op.kind, inputs, _like(op.output), **op.options)
        axis, count, low = stack.join.options["axis"], len(stack.span), min(stack.span)
        size, origin = x.shape[axis], [0] * len(x.shape)
        start = _with(origin, axis, size * (stack.span[0] - low))
        place = self._counted(start, _with(origin, axis, size * stack.span.step))
        variable = self._empty(whole := _like(x, _with(x.shape, axis, size * count)))
        variable[2] = self._body.add("DYNAMIC_UPDATE_SLICE", [variable[1], x, place], _like(whole))
        self._results[len(self._variables) - 1] = whole
        parts = [*stack.parts[:low], whole, *stack.parts[low + count :]]
        (made := _Made()).joined(parts, stack.join.output, axis)
        return made.operators

    def _give(self, result: Tensor, copy: Tensor) -> None:
        if all(variable[2] is not copy for variable in self._variables):
            self._empty(copy)[2] = copy
        self._results[[variable[2] for variable in self._variables].index(copy)] = result

    def _loop(self, counter: Tensor) -> Loop:
        starts, inputs, nexts = map(list, zip(*self._variables, strict=True))
        given, truth = list(map(_like, inputs)), Tensor(self._name, [1], "BOOL")
        limit = [given[inputs.index(counter)], numbers([len(self._run.steps)])]
        test = Subgraph([Operator("LESS", limit, truth, {})], given, [truth])
        results = [self._results.get(at) or _like(x) for at, x in enumerate(inputs)]
        body = Subgraph(self._body.operators, inputs, nexts)
        return Loop("WHILE", starts, results[0], {}, results, test, body)
