"""Finding the time steps of an unrolled recurrence among a file's operators."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise

import numpy as np

from bittrue.backends.litert.writer import Operator, Tensor
from bittrue.ir.recurrence import LEAST_LOOPED

LAYERS = "CONV_2D", "FULLY_CONNECTED"


def mark_of(op: Operator) -> Hashable:
    """Equal for operators that compute the same function, or slice alike at any place."""
    read = op.inputs[::3] if op.kind == "STRIDED_SLICE" else op.inputs
    return (
        op if op.kind == "WHILE" else op.kind,
        repr(op.options),
        *map(_described, [op.output, *read]),
    )


def _described(x: Tensor) -> Hashable:
    data = None if x.data is None else hash(x.data.tobytes())
    return x.stored_type, tuple(x.shape), hash(tuple(x.scales)), x.zero_point, x.axis, data


@dataclass(frozen=True)
class Run:
    """Time steps whose operators are the same, place by place."""

    steps: list[list[Operator]]
    # For each operand, by its operator's place and its own, that the step before has made: where.
    carried: dict[tuple[int, int], int]
    moves: dict[int, tuple[int, ...]]  # for each slice that moves on: how far in one step


def runs_in(operators: list[Operator]) -> list[Run]:
    """Those with the most operators first. A step ends with a layer that every step has."""
    makers = {y: op for op in operators for y in op.outputs}
    marks = {op: mark_of(op) for op in operators}
    layers: dict[Hashable, list[Operator]] = defaultdict(list)
    for op in (op for op in operators if op.kind in LAYERS):
        layers[marks[op]].append(op)
    found: list[Run] = []
    for ends in (ends for ends in layers.values() if len(ends) >= LEAST_LOOPED):
        seen: set[Operator] = set()
        found += _runs([_newly_needed(op, makers, seen) for op in ends], marks)
    return sorted(found, key=lambda run: -len(run.steps) * len(run.steps[0]))


def _newly_needed(
    last: Operator, makers: dict[Tensor, Operator], seen: set[Operator]
) -> list[Operator]:
    """In an order that can run, and that depends only on how they are connected."""
    found, pending = [], [(last, False)]
    while pending:
        op, is_ready = pending.pop()
        if is_ready:
            found.append(op)
        elif op not in seen:
            seen.add(op)
            pending += [(op, True), *((makers[x], False) for x in op.inputs[::-1] if x in makers)]
    return found


def _runs(steps: list[list[Operator]], marks: dict[Operator, Hashable]) -> Iterator[Run]:
    links = [_link(before, after, marks) for before, after in pairwise(steps)]
    for link, group in groupby(enumerate(links), lambda pair: pair[1]):
        places = [at for at, _ in group]
        if link and link[0] and len(places) >= LEAST_LOOPED - 3:
            yield Run(steps[places[0] : places[-1] + 2], *link)


def _link(
    before: list[Operator], after: list[Operator], marks: dict[Operator, Hashable]
) -> tuple[dict[tuple[int, int], int], dict[int, tuple[int, ...]]] | None:
    """`Run.carried` and `Run.moves`, if the one step repeats the other."""
    if [marks[op] for op in before] != [marks[op] for op in after]:
        return None
    earlier, later = ({op.output: at for at, op in enumerate(ops)} for ops in (before, after))
    carried, moves, starts = {}, dict[int, tuple[int, ...]](), dict[int, Tensor]()
    for at, (first, second) in enumerate(zip(before, after, strict=True)):
        for slot, (x, y) in enumerate(zip(first.inputs, second.inputs, strict=True)):
            if y in earlier and x not in earlier and starts.setdefault(earlier[y], x) is x:
                carried[at, slot] = earlier[y]
            elif y.data is None and earlier.get(x, x) != later.get(y, y):
                return None
        if first.kind == "STRIDED_SLICE":
            move = np.subtract(second.inputs[1].numbers, first.inputs[1].numbers)
            if move.any() and set(first.inputs[3].numbers) != {1}:
                return None
            moves |= {at: tuple(move.tolist())} if move.any() else {}
    return carried, moves
