"""The captured graph: plain data that holds no parameter and can be copied or pickled."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from bittrue.ir.composites import HELD
from bittrue.ir.groups import RESHAPES, TRANSPOSES
from bittrue.ir.recurrence import PARTS, RECUR
from bittrue.ir.values import AtenCall, Ref, last_reads, refs_in


@dataclass(frozen=True)
class Node(AtenCall):
    """A call, or with the `op` `input`, `state` or `literal`, a tensor that calls read.

    A `state` is a parameter or a buffer, and a `literal` is any other tensor.
    """

    module: str = ""
    label: str = ""  # what to call it within its module, where the operation's name says little
    origin: str = ""  # the captured node that it is a part of, if it was not captured itself
    wide: bool = False  # 8 bits would not do for it


Rewrite = Callable[["Graph"], "Graph"]  # it keeps the function, and may return its argument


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
    # What has made this graph from the captured one, which is then the `original`.
    rewrites: tuple[Rewrite, ...] = ()
    original: "Graph | None" = None
    is_transformer: bool = False  # its attention and norms have been taken apart
    in_integers: bool = False  # it is rewritten for a device of integers: its constants are nodes
    is_language: bool = False  # such a model that predicts the next token
    rearrangements: frozenset[str] = RESHAPES | TRANSPOSES  # a stored plan may know fewer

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
            if node.op not in ("input", HELD) and not node.impure and found.issuperset(node.inputs):
                found.add(node.name)
        return frozenset(found)

    @cached_property
    def known(self) -> frozenset[str]:
        """The nodes that depend on the inputs' sizes at most."""
        found: set[str] = set()
        for node in self:
            follows = node.reads_shapes_only or found.issuperset(node.inputs)
            found.update([node.name] * (follows and node.op != "input" and not node.impure))
        return frozenset(found)

    @property
    def precomputed(self) -> frozenset[str]:
        """The nodes that no data changes, and that a file of one shape holds as constants."""
        return self.known if self.is_transformer or self.in_integers else self.constants

    def rewritten(self, rewrites: Iterable[Rewrite]) -> "Graph":
        """The captured graph after these. It remembers those that changed it."""
        graph = self.captured
        for rewrite in rewrites:
            if (new := rewrite(graph)) is not graph:
                graph = replace(new, rewrites=(*graph.rewrites, rewrite), original=self.captured)
        return graph

    @property
    def operations(self) -> dict[str, str]:
        """What a stored plan is held against."""
        return {node.name: node.op for node in self if node.name not in self.constants}

    @property
    def captured(self) -> "Graph":
        return self.original or self

    @cached_property
    def dead_after(self) -> list[list[str]]:
        return last_reads([node.inputs for node in self], self.outputs)

    @cached_property
    def probes(self) -> dict[str, tuple[str, str]]:
        return probes_in(self.nodes)

    def __deepcopy__(self, memo: Any) -> "Graph":
        return self

    def returning(self, outputs: dict[str, str]) -> "Graph":
        """The same capture with other outputs: their names, and their nodes."""
        shorter = replace(self, outputs=list(outputs.values()), output_names=list(outputs))
        vars(shorter)["constants"] = self.constants  # by which it is known as the same capture
        return shorter

    def is_constant(self, value: Any) -> bool:
        return all(ref.name in self.constants for ref in refs_in(value))

    def only_user(self, name: str) -> Node | None:
        users = self.users[name]
        return users[0] if len(users) == 1 and name not in self.outputs else None
