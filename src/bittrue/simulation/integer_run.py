"""`eval()`: running the plan as the runtime's integer kernels do."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from bittrue.capture.execution import Constants, evaluate
from bittrue.capture.graph import Graph, Node, Ref, last_reads, map_refs
from bittrue.errors import QuantizationError
from bittrue.numerics.engines import Engine
from bittrue.operators.base import Encodings, IntegerKernel
from bittrue.operators.recurrent import Recurrence
from bittrue.operators.weighted import Weighted
from bittrue.planning import Kind, Plan, Step
from bittrue.simulation.deployment import Deployment
from bittrue.simulation.layers import along

# Given a step that has just made codes and the run's tensors, returns the codes to go on with.
Tap = Callable[[Step, "Values"], Tensor]


def steps_for(plan: Plan, main: Graph, graph: Graph) -> list[Step]:
    """The plan's steps for another capture of the model. What only that one has stays float."""
    if graph is main:
        return list(plan.steps)
    planned = {step.name: step for step in plan.steps if step.kind is not Kind.QUANTIZE}
    steps: list[Step] = []
    covered, on_grid = set(graph.constants) | set(graph.inputs), set()

    def reads(source: Graph, name: str) -> list[str]:
        return [n for n in source[name].inputs if source[n].is_float and n not in source.constants]

    for node in graph:
        if node.name in covered:
            continue
        step = planned.get(node.name, Step(node.name, Kind.FLOAT, node.name, "not in the example"))
        fits = step.kind in (Kind.FLOAT, Kind.RECURRENT) or (
            all(
                name in graph.nodes and reads(graph, name) == reads(main, name)
                for name in step.covers
            )
            and all(graph.only_user(name) for name in step.covers if name != step.output)
            and (step.weight is not None or not step.operator(graph).refusal(node, graph))
        )
        unplanned_layer = node.name not in planned and any(
            graph[name].op == "state" and graph[name].rank > 1 for name in node.inputs
        )
        if not fits or unplanned_layer:
            raise QuantizationError(
                f"These inputs take another path through {node.place} than the example did, and "
                "only the example's path is quantized. Prepare the model with inputs like these."
            )
        for name in step.operands:
            if name not in on_grid:
                steps.append(plan.producers[name])
        steps.append(step)
        covered.update(step.covers)
        on_grid.update([*step.operands, *[step.output] * bool(step.grid)])
    return steps


def reads_of(step: Step, graph: Graph) -> list[str]:
    if step.kind is Kind.QUANTIZE:
        return [step.output]
    return [name for name in graph[step.name].inputs if name not in graph.constants]


class Values:
    """The tensors of one run: some as real numbers, some as codes, a few as both."""

    def __init__(self, inputs: Sequence[Tensor], graph: Graph) -> None:
        self.reals: dict[str, Any] = dict(zip(graph.inputs, inputs, strict=True))
        self.codes: dict[str, Tensor] = {}
        self.device = inputs[0].device

    def forget(self, names: Sequence[str]) -> None:
        for name in names:
            self.reals.pop(name, None)
            self.codes.pop(name, None)


class IntegerProgram:
    def __init__(
        self,
        deployment: Deployment,
        main: Graph,
        graph: Graph,
        model: nn.Module,
        device: torch.device,
    ) -> None:
        self.deployment, self.graph, self.model, self._main = deployment, graph, model, main
        self.steps = steps_for(deployment.plan, main, graph)
        self.constants = deployment.constants if graph is main else Constants(graph, model, device)
        self.dead = last_reads([reads_of(step, graph) for step in self.steps], graph.outputs)
        self._kernels: dict[str, tuple[Encodings, IntegerKernel]] = {}

    @torch.no_grad()
    def run(self, inputs: Sequence[Tensor], tap: Tap | None = None) -> list[Any]:
        values = Values(inputs, self.graph)
        with torch.autocast(values.device.type, enabled=False):
            for step, dead in zip(self.steps, self.dead, strict=True):
                if not step.within:
                    self.advance(step, values)
                if tap and step.grid and not step.within:
                    values.codes[step.output] = tap(step, values)
                values.forget(dead)
            return [self.real(name, values) for name in self.graph.outputs]

    def real(self, name: str, values: Values) -> Any:
        if name in values.reals:
            return values.reals[name]
        if name in values.codes:
            return self.deployment.grid_of(name).dequantize(values.codes[name])
        return self.constants(Ref(name))

    def advance(self, step: Step, values: Values) -> None:
        (values.codes if step.grid else values.reals)[step.output] = self._limited(step, values)

    def variant(self, step: Step, values: Values, **changes: Any) -> Tensor:
        """The step's codes if its encodings had these changes."""
        return self._changed(step, **changes)._limited(step, values)

    def _changed(self, step: Step, **changes: Any) -> "IntegerProgram":
        encodings = self.deployment.encodings
        other = replace(
            self.deployment,
            encodings=encodings | {step.name: replace(encodings[step.name], **changes)},
        )
        twin = copy.copy(self)
        twin.deployment, twin._kernels = other, {}
        return twin

    def unrounded(self, step: Step, values: Values, engine: Engine) -> Tensor:
        """The step's result in steps of its grid, clamped but kept to a 256th of a step."""
        out = self.deployment.encodings[step.name].out
        fine = replace(out, scale=out.scale / 256, low=out.low * 256, high=out.high * 256)
        twin = self._changed(step, engine=engine, output=replace(fine, rounding="half_even"))
        return self._within_limits(step, twin._compute(step, values) / 256)

    def _limited(self, step: Step, values: Values) -> Any:
        return self._within_limits(step, self._compute(step, values))

    def _within_limits(self, step: Step, result: Any) -> Any:
        low, high = self.deployment.channel_limits.get(step.name, (None, None))
        return result if low is None and high is None else result.clamp(low, high)

    def _compute(self, step: Step, values: Values) -> Any:
        if step.kind is Kind.QUANTIZE:
            return self._quantize(step, values.reals[step.output])
        node, deployment = self.graph[step.name], self.deployment
        if step.kind is Kind.RECURRENT:
            return self._recur(node, values)
        codes = {name: values.codes[name] for name in step.operands}
        operator, encodings = step.operator(self.graph), deployment.encodings.get(step.name)
        if step.kind is Kind.INTEGER and not operator.rounds_once:
            result = self._kernel(step)([codes[name] for name in step.operands])
            if step.activation:
                return self._round(step, result, values)
            return result.float()
        if node.op == "sym_size" and node.first.name in values.codes:
            return values.codes[node.first.name].shape[node.args["dim"]]
        operands, replaced = codes, {}
        if step.kind is Kind.INTEGER:
            operands = {n: k.double() * deployment.grid_of(n).scale for n, k in codes.items()}
        elif step.kind is not Kind.MOVE:
            operands = {name: deployment.grid_of(name).dequantize(k) for name, k in codes.items()}
        if encodings and encodings.bias is not None and step.kind is Kind.EMULATED:
            result = self._emulate_layer(step, operands[step.operands[0]], encodings)
        elif encodings and step.kind is Kind.MOVE and operator.elementwise:
            result = codes[step.operands[0]].clamp(encodings.out.low, encodings.out.high)
        else:
            if encodings and encodings.weight:
                assert isinstance(operator, Weighted)
                replaced["weight"] = operator.native(node, encodings.weight.real)

            def read(ref: Ref) -> Any:
                x = operands[ref.name] if ref.name in operands else self.real(ref.name, values)
                return (
                    x.contiguous() if ref == node.first and operator.depends_on_layout(node) else x
                )

            result = evaluate(node, read, self.model, values.device, **replaced)
        return (
            self._round(step, result, values)
            if step.grid and step.kind is not Kind.MOVE
            else result
        )

    def _round(self, step: Step, x: Tensor, values: Values) -> Tensor:
        """The codes of a step's real result, after its fused activation."""
        encodings = self.deployment.encodings[step.name]
        if step.activation and encodings.approximation:
            x = encodings.approximation(x)
        elif step.activation:
            node, source = self.graph[step.activation], x

            def read(ref: Ref) -> Any:
                return source if ref == node.first else self.constants(ref).to(source.dtype)

            x = evaluate(node, read, self.model, values.device)
        return encodings.engine.tabulate(x, encodings.out)

    def _recur(self, node: Node, values: Values) -> list[Tensor]:
        cell = Recurrence().cell(node, self.graph, self.deployment.parts(node.name, self._main))
        refs = [node.args[key] for key in ("gates", "h", "c", "live")]
        gates, h, c, live = map_refs(refs, lambda ref: self.real(ref.name, values))
        return cell.run(gates, h, c, live, node.args["reverse"])

    def _quantize(self, step: Step, x: Tensor) -> Tensor:
        if factors := self.deployment.smoothing.get(step.name):
            x = (x - factors[1]) * factors[0]
        encodings = self.deployment.encodings[step.name]
        codes = encodings.engine.quantize(x, encodings.out)
        if codes.sum().isnan():
            raise QuantizationError(
                f"{step.output!r} holds NaN, which no integer can stand for. Check the input."
            )
        return codes

    def _kernel(self, step: Step) -> IntegerKernel:
        encodings = self.deployment.encodings[step.name]
        if self._kernels.get(step.name, (None,))[0] is not encodings:
            output = None if step.activation else encodings.output
            own = replace(encodings, constants=self.constants, output=output)
            kernel = step.operator(self.graph).integer(self.graph[step.name], self.graph, own)
            self._kernels[step.name] = encodings, kernel
        return self._kernels[step.name][1]

    def _emulate_layer(self, step: Step, x: Tensor, encodings: Encodings) -> Tensor:
        node, operator, weight = self.graph[step.name], step.operator(self.graph), encodings.weight
        assert isinstance(operator, Weighted) and weight is not None and encodings.bias is not None
        y = operator.apply(node, x, weight.real)
        bias = encodings.bias * (weight.scale * encodings.inputs[0].scale)
        return y + along(bias, operator.channel_axis(node), node.rank)
