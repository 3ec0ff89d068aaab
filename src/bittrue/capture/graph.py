"""The captured graph: plain data that holds no parameter and can be copied or pickled."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from bittrue.capture.recurrence import PARTS, RECUR


@dataclass(frozen=True)
class Ref:
    """Stands for another node's value in an argument."""

    name: str


def map_refs(value: Any, function: Callable[[Ref], Any]) -> Any:
    if isinstance(value, Ref):
        return function(value)
    if isinstance(value, list | tuple):
        return [map_refs(item, function) for item in value]
    if isinstance(value, dict):
        return {key: map_refs(item, function) for key, item in value.items()}
    return value


def refs_in(value: Any) -> list[str]:
    names: list[str] = []
    map_refs(value, lambda ref: names.append(ref.name))
    return names


def last_reads(reads: Sequence[Iterable[str]], keep: Iterable[str]) -> list[list[str]]:
    """For each position, the values that nothing reads afterwards."""
    seen = set(keep)
    dead: list[list[str]] = []
    for names in reversed(reads):
        dead.append([name for name in dict.fromkeys(names) if name not in seen])
        seen.update(dead[-1])
    return dead[::-1]


@dataclass(frozen=True)
class Node:
    """One operation.

    `op` is an ATen name such as `conv2d`, with `args` keyed as in its schema and defaults filled
    in; a Python function of sizes such as `operator.mul`; or `input`, `state` (a parameter or
    buffer) or `literal` (any other tensor).
    """

    name: str
    op: str
    args: dict[str, Any]
    overload: str = "default"
    module: str = ""
    source: str = ""
    # An axis that can vary holds its symbolic size. Both are None if the value is no tensor.
    shape: tuple[int | str, ...] | None = None
    dtype: torch.dtype | None = None
    # The example's concrete shape, or its value for a size.
    example: Any = None
    # Whether it changes a buffer or draws random numbers.
    impure: bool = False
    label: str = ""  # what to call it within its module, where the operation's name says little

    @cached_property
    def inputs(self) -> list[str]:
        return refs_in(self.args)

    @cached_property
    def first(self) -> Any:
        return next(iter(self.args.values()))

    @property
    def is_float(self) -> bool:
        return self.dtype is not None and self.dtype.is_floating_point

    @property
    def sizes(self) -> tuple[int | str, ...]:
        return self.shape or ()

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def place(self) -> str:
        return f"{self.name!r} ({self.source})" if self.source else repr(self.name)


def probes_in(nodes: dict[str, Node]) -> dict[str, tuple[str, str]]:
    """Each recurrence's results and the linear nodes that read them: its name, and the part."""
    found: dict[str, tuple[str, str]] = {}
    for node in nodes.values():
        if node.op == "operator.getitem" and nodes[node.inputs[0]].op == RECUR:
            found[node.name] = node.inputs[0], PARTS[node.args["1"]]
        elif node.op == "linear" and node.inputs[0] in found:
            found[node.name] = found[node.inputs[0]]
    return found


@dataclass(frozen=True)
class Graph:
    nodes: dict[str, Node]  # in the order of execution
    inputs: list[str]
    outputs: list[str]
    output_names: list[str]
    result: Any  # the model's return value, with a `Slot` for each output
    # Conditions on the symbolic sizes that the captured path relies on, as sympy expressions.
    guards: list[Any] = field(default_factory=list)

    def __iter__(self) -> Iterator[Node]:
        return iter(self.nodes.values())

    def __getitem__(self, key: str | Ref) -> Node:
        return self.nodes[key.name if isinstance(key, Ref) else key]

    @cached_property
    def users(self) -> dict[str, list[Node]]:
        """Who reads each node's values. Reading only its size does not count."""
        users: dict[str, list[Node]] = {name: [] for name in self.nodes}
        for node in self:
            if node.op != "sym_size":
                for name in dict.fromkeys(node.inputs):
                    users[name].append(node)
        return users

    @cached_property
    def constants(self) -> frozenset[str]:
        """The nodes whose values do not depend on any input."""
        found: set[str] = set()
        for node in self:
            if node.op != "input" and not node.impure and found.issuperset(node.inputs):
                found.add(node.name)
        return frozenset(found)

    @cached_property
    def dead_after(self) -> list[list[str]]:
        return last_reads([node.inputs for node in self], self.outputs)

    @cached_property
    def probes(self) -> dict[str, tuple[str, str]]:
        return probes_in(self.nodes)

    def __deepcopy__(self, memo: Any) -> "Graph":
        return self

    def is_constant(self, value: Any) -> bool:
        return self.constants.issuperset(refs_in(value))

    def only_user(self, name: str) -> Node | None:
        users = self.users[name]
        return users[0] if len(users) == 1 and name not in self.outputs else None
