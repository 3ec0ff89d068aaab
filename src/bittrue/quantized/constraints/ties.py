"""Moving scales by a few parts in a million, until every library and CPU gives the same codes.

These searches read values on the host, and are too slow to repeat at each training step. Training
leaves them out unless its ranges are frozen, and `MOST_MOVED` bounds what it then misses.
"""

from collections import defaultdict
from dataclasses import replace

import torch
from torch import Tensor

from bittrue.graph.float_run import Constants
from bittrue.ir.types import Grid
from bittrue.numerics.levels import Levels, as_float32
from bittrue.planning import Kind, Plan, Step
from bittrue.quantized.constraints.base import Constraint, WeightScales
from bittrue.quantized.grids import as_grids, as_levels
from bittrue.quantized.weights import Weights
from bittrue.targets.arithmetic import cpus, integer

_STRETCHES, _LARGEST_STRETCH = 64, 14
# About every second scale suits one add, but several adds before a concat share a scale.
_TRIES, _NUDGE = 1000, 2.0**-18
_ROUNDS = 16
# A scale's share, for one search of each kind. Most move by less than a thousandth of it.
MOST_MOVED = _STRETCHES * 2.0**-_LARGEST_STRETCH + _TRIES * _NUDGE


class Search(Constraint):
    """It remembers its last result, so that it is not repeated while the ranges stay the same."""

    _last: tuple[Tensor, Tensor] | None = None

    def searched(self, grids: dict[str, Grid], constants: Constants) -> dict[str, Grid]:
        raise NotImplementedError

    def grid_scales(self, grids: Levels, weights: Weights, weight_scales: WeightScales) -> Tensor:
        given = torch.stack(grids)
        if (last := self._last) is None or not torch.equal(last[0], given):
            found = self.searched(as_grids(self.plan, grids), weights.constants)
            with torch.inference_mode(False):
                self._last = last = given, as_levels(found, self.channels.device).scale
        return last[1]


class TableTies(Search):
    """Libraries differ in the last bit of sigmoid, tanh and the like.

    That changes a code only next to a rounding tie, so a scale is stretched until no input of the
    function lands there.
    """

    def searched(self, grids: dict[str, Grid], constants: Constants) -> dict[str, Grid]:
        plan, graph = self.plan, self.graph
        tables = [
            (function, plan.producers[step.operands[0]].grid or "", step.grid or "")
            for step in plan.steps
            if step.kind is Kind.INTEGER
            and (function := step.operator(graph).function(graph[step.name]))
            and _may_move(plan, step.grid or "")
        ]
        for attempt in range(_STRETCHES):
            stretch = 2.0 ** -max(plan.hardware.first_stretch - attempt, _LARGEST_STRETCH)
            settled = True
            for function, source, key in tables:
                if integer.near_tie(function, grids[source], grids[key]):
                    scale = self.arithmetic.usable_scale(grids[key].scale * (1 + stretch))
                    grids[key], settled = replace(grids[key], scale=scale), False
            if settled:
                break
        return grids


class CpuTies(Search):
    """x86-64 and Arm64 round some sums and products otherwise, next to a tie."""

    failed: list[str]  # the steps for which no scale could be found, or none may move

    @staticmethod
    def applies(plan: Plan) -> bool:
        return plan.hardware.portable

    def searched(self, grids: dict[str, Grid], constants: Constants) -> dict[str, Grid]:
        plan, graph = self.plan, self.graph
        writers: dict[str, list[Step]] = defaultdict(list)
        for step in plan.steps:
            if step.kind is Kind.INTEGER and step.grid and not step.weight:
                writers[step.grid].append(step)

        def holds(step: Step) -> bool:
            inputs = [grids[plan.producers[name].grid or ""] for name in step.operands]
            out, operator = grids[step.grid or ""], step.operator(graph)
            if plan.hardware.is_onnx_runtime:
                return operator.is_portable(graph[step.name], graph, inputs, out, constants)
            differs = operator.kernel == "mul" and all(x.bits <= 8 for x in (*inputs, out))
            return not differs or cpus.xnnpack_multiplies_alike(inputs[0], inputs[-1], out)

        def search(key: str) -> bool:
            start = grids[key]
            for attempt in range(1, _TRIES):
                grids[key] = replace(start, scale=as_float32(start.scale * (1 + attempt * _NUDGE)))
                if all(map(holds, writers[key])):
                    return True
            grids[key] = start
            return False

        free = [key for key in writers if _may_move(plan, key)]
        for _ in range(_ROUNDS):  # a shared grid may be read before its last writer
            moved = False
            for key in list(free):
                if not all(map(holds, writers[key])):
                    moved = True
                    if not search(key):
                        free.remove(key)
            if not moved:
                break
        self.failed = [step.name for steps in writers.values() for step in steps if not holds(step)]
        return grids


def _may_move(plan: Plan, key: str) -> bool:
    return not (plan.grids[key].fixed or plan.grids[key].format.power_of_two)
