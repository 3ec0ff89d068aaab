"""Roughly how long a step takes for one sample, in multiplications of an 8-bit kernel.

The figures for ONNX Runtime are from its profiler, on an x86-64 CPU with VNNI. No accelerator was
timed: there, 16 bits are taken to double a step's time.
"""

import math

from bittrue.graph.nodes import Graph
from bittrue.planning import Kind, Plan, Step
from bittrue.targets import Target

_PASS, _FLOAT_PASS = 60.0, 300.0  # over one element, as codes and by way of floats
_FLOAT_PRODUCT = 3.0
_LEAST_TAPS = 30  # a depthwise layer in float takes as long as one with so many
_LEAST_ROOM = 5e7  # a tiny model's time is that of its calls
_UNACCELERATED = 20.0  # on a runtime's reference kernels, or on the CPU beside an accelerator
_SHARE_OF_SAVING, _SHARE_ON_DEVICE = 0.8, 0.5


class Costs:
    """`work` is the whole model's, and `room` is what may be added to it with no budget stated."""

    def __init__(self, plan: Plan, graph: Graph, target: Target) -> None:
        self._plan, self._graph, self._abilities = plan, graph, target.abilities
        self.work = max(sum(map(self._work, plan.steps)), 1.0)
        saving = (_FLOAT_PRODUCT - 1) * sum(map(self._products, plan.steps))
        on_device = self._abilities.compiled and not self._has_fast_floats
        room = _SHARE_ON_DEVICE * self.work if on_device else _SHARE_OF_SAVING * saving
        self.room = max(room, _LEAST_ROOM)

    @property
    def _has_fast_floats(self) -> bool:
        return self._abilities.runtime in ("litert", "executorch")

    def _elements(self, name: str) -> float:
        node, first = self._graph[name], self._graph[self._graph.inputs[0]]
        if not node.is_float or name in self._graph.known:
            return 0.0
        return math.prod(node.example) / (first.example or (1,))[0]

    def _products(self, step: Step, least: int = 0) -> float:
        if not (step.weight and step.has_bias):
            return 0.0
        weight = self._graph[step.name].args.get("weight") if step.name not in step.folded else None
        taps = math.prod(self._graph[weight].example[1:]) if weight else 1
        return self._elements(step.output) * max(taps, least)

    def _work(self, step: Step) -> float:
        return self._products(step) + _PASS * self._elements(step.output)

    def _summing(self, step: Step) -> float:
        """One run of a layer on ONNX Runtime that gives its sums as floats."""
        is_linear = self._graph[step.name].op == "linear"
        dense = _FLOAT_PRODUCT * self._products(step, _LEAST_TAPS)
        return (self._products(step) if is_linear else dense) + _FLOAT_PASS * self._elements(
            step.output
        )

    def _on_device(self, steps: list[Step]) -> dict[str, float]:
        rate = _UNACCELERATED if self._has_fast_floats else 1.0
        return {step.name: rate * self._work(step) for step in steps}

    def of_wide_grid(self, key: str, steps: list[Step], bits: int = 16) -> dict[str, float]:
        """What each step that reads or writes the grid takes longer."""
        if self._abilities.compiled:
            return self._on_device(steps)
        costs = {}
        for step in steps:
            read = [x for x in step.operands if self._plan.producers[x].grid == key]
            costs[step.name] = _FLOAT_PASS * max(map(self._elements, [step.output, *read]))
            if step.weight and step.kind is Kind.INTEGER:
                by_bytes = read and (bits == 16 or self._graph[step.name].op == "linear")
                entering = _FLOAT_PASS * sum(map(self._elements, step.operands)) / 2
                once = self._summing(step) + entering
                costs[step.name] = (2 * (once + entering) if by_bytes else once) - self._work(step)
        return costs

    def of_wide_tokens(self, steps: list[Step]) -> dict[str, float]:
        read = (self._elements(self._graph[step.name].first.name) for step in steps)
        return {
            s.name: self._summing(s) + 2 * _FLOAT_PASS * n for s, n in zip(steps, read, strict=True)
        }

    def of_wide_weight(self, steps: list[Step]) -> dict[str, float]:
        if self._abilities.compiled:
            return self._on_device(steps)
        return {step.name: 2 * self._summing(step) for step in steps}

    def of_float(self, steps: list[Step]) -> dict[str, float]:
        is_apart = self._abilities.compiled and not self._has_fast_floats
        rate = _UNACCELERATED if is_apart else _FLOAT_PRODUCT - 1
        return {
            s.name: rate * self._products(s) + _FLOAT_PASS * self._elements(s.output) for s in steps
        }
