"""The steps that would bring a model nearer to float: what each removes, and what it costs."""

import enum
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from bittrue.calibration.misfits import WIDE_FAMILIES
from bittrue.ir import ops
from bittrue.ir.exact import FINE
from bittrue.lowering.passes.bytewise import largest_sum
from bittrue.methods.costs import Costs
from bittrue.methods.isolation import Errors
from bittrue.methods.samples import Sample
from bittrue.methods.sensitivity import ChannelStatistics
from bittrue.methods.weight_harm import left_by_rounding, weight_harm
from bittrue.model.quantized_model import QuantizedModel
from bittrue.numerics.formats import EXACT_SUM
from bittrue.operators.activations import LeakyRelu, Table
from bittrue.planning import Kind, Step
from bittrue.planning.regions import only_returned
from bittrue.planning.widening import WIDE

_LEAST_WIDE, _WIDE_WEIGHT = 10, 12
_SPARE = 1.2  # for weights that are rounded again
# ONNX Runtime computes these in float at 16 bits, by steps that round alike on every CPU.
_EXACT_FAMILIES = {
    "conv", "depthwise_conv", "conv_transpose", "linear", "add", "sub", "mul", "concat",
    "max_pool", "leaky_relu", "relu", "relu6", "clip", "nearest", "pad",
}  # fmt: skip


class Rung(enum.Enum):
    """In the order in which they are tried."""

    ACTIVATIONS = "widen_activations"
    WEIGHTS = "widen_weights"
    FLOAT = "leave_float"


@dataclass(frozen=True)
class Remedy:
    rung: Rung
    name: str  # of the tensor or the layer
    changes: dict[str, Any]  # by node, as overrides are written
    removes: frozenset[tuple[str, str]]  # the errors: "activation", "tokens" or "weight", and a key
    costs: dict[str, float]  # by step. Two remedies that widen one step pay for it once
    left: float = 0.0  # the share of those errors that stays


class Remedies:
    def __init__(self, qmodel: QuantizedModel, overrules: bool) -> None:
        """Unless it `overrules`, a layer that one of the user's overrides names is left alone."""
        self._qmodel, self._plan, self._target = qmodel, qmodel.plan, qmodel.target
        self._graph, self._returned = (graph := qmodel.simulation.graph), only_returned(graph)
        self._named = set() if overrules else qmodel.simulation.overridden()
        self._touching: dict[str, list[Step]] = defaultdict(list)
        for step in self._plan.steps:
            keys = step.grid, *(self._plan.producers[name].grid for name in step.operands)
            for key in filter(None, dict.fromkeys(keys)):
                self._touching[key].append(step)
        self.costs = Costs(self._plan, graph, self._target)

    def harm(
        self, samples: list[Sample], rounded: bool, progress: bool | None
    ) -> dict[tuple[str, str], float]:
        """The noise that each tensor adds to these samples' outputs, in no particular unit."""
        errors = Errors(self._qmodel)
        measured = ChannelStatistics(self._qmodel, samples, progress, errors)
        found: dict[tuple[str, str], float] = defaultdict(float)
        for name, harm in measured.rounding.items():
            found["activation", self._plan.producers[name].grid or ""] += harm
        found |= {("tokens", name): harm for name, harm in measured.by_token.items()}
        for layer in (x for x in errors.layers.values() if x.step.has_bias):
            left = left_by_rounding(layer, measured.rows) if rounded else 1.0
            # A device may need coarser scales than the weight does, such as for a large bias.
            scale = errors.deployment.weight_of(layer.step.name).scale
            found["weight", layer.key] += (
                weight_harm(layer, layer.format.bits, measured, scale) * left
            )
        return found

    def on(self, rung: Rung) -> list[Remedy]:
        makers = self._activations, self._weights, self._floats
        found = makers[list(Rung).index(rung)]()
        return [remedy for remedy in found if self._named.isdisjoint(remedy.changes)]

    def _takes_16_bits(self, step: Step) -> bool:
        if step.within or step.kind in (Kind.RECURRENT, Kind.PER_TOKEN, Kind.JOIN):
            return False
        if step.kind in (Kind.QUANTIZE, Kind.EMULATED):
            return True
        node, operator = self._graph[step.name], step.operator(self._graph)
        if self._target.abilities.compiled:
            return operator.family(node, self._graph) in WIDE_FAMILIES
        pools_all = (
            operator.kernel == "average_pool" and operator.facts(node, self._graph, 1)["global"]
        )
        family = operator.family(node, self._graph)
        is_plain = pools_all or step.kind is Kind.MOVE or family in _EXACT_FAMILIES
        return is_plain or self._is_table(step)

    def _is_table(self, step: Step) -> bool:
        """On ONNX Runtime, where it stays exact for an input of up to `FINE` bits."""
        if self._target.abilities.compiled or step.kind is Kind.QUANTIZE or not step.operands:
            return False
        operator = step.operator(self._graph)
        return isinstance(operator, Table) and not isinstance(operator, LeakyRelu)

    def _wide_bits(self, key: str, steps: list[Step]) -> int:
        """On ONNX Runtime: the most with which each convolution that reads it runs only once."""
        grids, now = self._plan.producers, self._plan.grids[key].format.bits
        layers = {
            s.name for s in steps if s.weight and s.operands and grids[s.operands[0]].grid == key
        }
        indexes = any(self._is_table(s) and grids[s.operands[0]].grid == key for s in steps)
        most = FINE if indexes else WIDE
        if not (sums := [self._sums[name] for name in layers & self._sums.keys()]):
            return most
        bits = min(now + int(math.log2(EXACT_SUM / (_SPARE * max(sums)))), WIDE - 1)
        return min(bits if bits >= max(now + 2, _LEAST_WIDE) else WIDE, most)

    @cached_property
    def _sums(self) -> dict[str, float]:
        if self._target.abilities.compiled or not set(range(9, 17)) <= set(
            self._target.activations.bits
        ):
            return {}
        found = (
            op
            for op in self._qmodel.simulation.program(self._graph, ())
            if isinstance(op, ops.Weighted)
        )
        return {op.call.name: largest_sum(op) + 1 for op in found if not isinstance(op, ops.Linear)}

    def _tokens(self) -> Iterator[Remedy]:
        readers: dict[str, list[Step]] = defaultdict(list)
        for step in (step for step in self._plan.steps if 0 < step.token_bits < WIDE):
            readers[self._graph[step.name].first.name].append(step)
        for name, steps in readers.items():
            changes = {step.name: {"activation_bits": WIDE} for step in steps}
            removes, costs = frozenset({("tokens", name)}), self.costs.of_wide_tokens(steps)
            yield Remedy(Rung.ACTIVATIONS, steps[0].name, changes, removes, costs)

    def _activations(self) -> Iterator[Remedy]:
        simulation, bits = self._qmodel.simulation, self._target.activations.bits
        yield from self._tokens() if WIDE in bits else ()
        free = simulation.free_to_widen(self._plan, simulation.setup.options)
        for key, grid in self._plan.grids.items():
            steps, removes = self._touching[key], frozenset({("activation", key)})
            writers = [step for step in steps if step.grid == key and step.kind is not Kind.MOVE]
            name = grid.observed
            if self._target.wide_outputs and all(
                step.weight and step.operands and step.output in self._returned for step in writers
            ):
                changes: dict[str, Any] = {step.name: {"wide_output": True} for step in writers}
                costs = self.costs.of_wide_grid(key, writers)
                yield Remedy(Rung.ACTIVATIONS, name, changes, removes, costs)
                continue
            wider = 8 if grid.format.bits < 8 and 8 in bits else self._wide_bits(key, steps)
            possible = wider == 8 or key in free or all(map(self._takes_16_bits, steps))
            if possible and wider in bits and grid.format.bits < wider:
                changes = {step.output: {"activation_bits": wider} for step in writers}
                costs = self.costs.of_wide_grid(key, steps, wider) if wider > 8 else {}
                left = 4.0 ** (grid.format.bits - wider)
                yield Remedy(Rung.ACTIVATIONS, name, changes, removes, costs, left)

    def _sharing(self) -> list[list[Step]]:
        """The layers, in groups that have one parameter as their weight."""
        groups: dict[str, list[Step]] = defaultdict(list)
        for step in self._plan.layers.values():
            if step.name not in step.folded and (ref := self._graph[step.name].args.get("weight")):
                groups[ref.name].append(step)
        return [group for group in groups.values() if not any(step.within for step in group)]

    def _weights(self) -> Iterator[Remedy]:
        for steps in self._sharing():
            fmt = self._plan.weights[steps[0].weight or ""].format
            is_conv = steps[0].name in self._sums and fmt.bits < _WIDE_WEIGHT
            wider = 8 if fmt.bits < 8 else _WIDE_WEIGHT if is_conv else WIDE
            in_float = wider > 8 and any(
                step.token_bits for step in steps
            )  # the last rung has that
            if wider in self._target.weights.bits and fmt.bits < wider and not in_float:
                changes = {step.name: {"weight_bits": wider, "block_size": None} for step in steps}
                removes = frozenset(("weight", step.weight or "") for step in steps)
                size = math.prod(self._graph[self._graph[steps[0].name].args["weight"]].example)
                costs = (
                    self.costs.of_wide_weight(steps) if wider > 8 else {steps[0].weight or "": size}
                )
                left = 4.0 ** (fmt.bits - wider)
                yield Remedy(Rung.WEIGHTS, steps[0].name, changes, removes, costs, left)

    def _floats(self) -> Iterator[Remedy]:
        """A layer's weight, with its result, and with its input if it alone reads that."""
        abilities = self._target.abilities
        for steps in () if abilities.integers_only else self._sharing():
            removes = {("weight", step.weight or "") for step in steps}
            for step in steps:
                ends = [step.grid] * (step.output in self._returned)
                read = (self._plan.producers[name] for name in step.operands)
                ends += [
                    s.grid
                    for s in read
                    if s.kind is Kind.QUANTIZE and self._graph.only_user(s.output)
                ]
                removes.update(("activation", key) for key in ends if key)
            changes = {name: "float" for step in steps for name in step.covers}
            costs = self.costs.of_float(steps)
            yield Remedy(Rung.FLOAT, steps[0].name, changes, frozenset(removes), costs)
