"""A program: operations in order, grouped by the layer that they belong to."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from bittrue.errors import printable
from bittrue.ir.ops import Op
from bittrue.ir.printer import line
from bittrue.ir.values import Value, last_reads

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Stage:
    """The operations of one layer. Only the last one's result is read by other stages."""

    name: str
    ops: tuple[Op, ...]
    operands: tuple[Value, ...] = ()  # what the layer takes as codes

    @property
    def output(self) -> Value:
        return self.ops[-1].output


@dataclass(frozen=True, repr=False)
class Program:
    """Print it for one line an operation. Iterate over it for the operations."""

    name: str
    inputs: tuple[Value, ...]
    stages: tuple[Stage, ...]
    outputs: dict[str, Value]  # by the name that a file gives each
    arithmetic: str  # the name of the formulas by which its operations round
    device: torch.device = _CPU  # of its weights, and where it runs
    axes: dict[int | str, str] = field(default_factory=dict)  # the user's names for symbolic sizes

    def __iter__(self) -> Iterator[Op]:
        return (op for stage in self.stages for op in stage.ops)

    @cached_property
    def dead_after(self) -> list[list[str]]:
        """For each stage, the values that no later one reads."""
        reads = [[x.name for op in stage.ops for x in op.inputs] for stage in self.stages]
        return last_reads(reads, [value.name for value in self.outputs.values()])

    def pruned(self) -> "Program":
        """Without the stages that no output needs."""
        live, kept = set(self.outputs.values()), []
        for stage in reversed(self.stages):
            if any(op.output in live for op in stage.ops):
                live.update(x for op in stage.ops for x in op.inputs)
                kept.append(stage)
        return replace(self, stages=tuple(reversed(kept)))

    def rewritten(self, rewrite: Callable[[Op], Sequence[Op]]) -> "Program":
        """With each operation replaced by those given for it, which end in the same value."""
        stages = [
            replace(stage, ops=tuple(new for op in stage.ops for new in rewrite(op)))
            for stage in self.stages
        ]
        return replace(self, stages=tuple(stages))

    def __repr__(self) -> str:
        def named(size: int | str) -> str:
            return re.sub(r"\w+", lambda word: self.axes.get(word[0], word[0]), str(size))

        def shown(value: Value) -> str:
            shape = value.shape and tuple(map(named, value.shape))
            return f"{value.name}: {replace(value, shape=shape)}"

        lines = [f"{self.name}({', '.join(map(shown, self.inputs))}), as {self.arithmetic} rounds"]
        lines += [f"  {shown(op.output)} = {line(op)}" for op in self]
        lines.append(f"  return {', '.join(y.name for y in self.outputs.values())}")
        return "\n".join(map(printable, lines))
