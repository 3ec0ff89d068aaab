"""Each step of the plan as a stage of operations."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from bittrue.graph.nodes import Graph, Node
from bittrue.ir import ops
from bittrue.ir.exact import has_formula
from bittrue.ir.program import Program, Stage
from bittrue.ir.values import AtenCall, Value, map_refs
from bittrue.lowering.deployment import Deployment, Numbers
from bittrue.lowering.passes import IMPLIED_PASSES, PASSES
from bittrue.operators import Role
from bittrue.operators.weighted import Weighted
from bittrue.planning import Kind, Step
from bittrue.quantized.graph import QuantGraph


class Lowering:
    def __init__(self, deployment: Deployment, bound: QuantGraph, passes: Sequence[str]) -> None:
        self._deployment, self._graph, self._passes = deployment, bound.graph, passes
        self._constants, self.steps = deployment.constants.of(bound.graph), bound.steps
        self._producers = {step.output: step for step in self.steps if step.grid}

    def program(self, name: str = "", probes: bool = False) -> Program:
        """With `probes`, the products inside recurrences are also run as layers of their own."""
        graph = self._graph
        stages = [self._stage(step) for step in self.steps if probes or not step.within]
        outputs = {}
        for node, label in zip(graph.outputs, graph.output_names, strict=True):
            before: list[ops.Op] = []
            outputs[label] = self._real(node, f"{label}/return", before)
            stages += [Stage(f"{label}/return", tuple(before))] * len(before)
        return self._legal(name, stages, outputs)

    def stage(self, step: Step) -> Stage:
        """One step alone, with the numbers that the deployment has now."""
        return self._legal("", [self._stage(step)], {}).stages[0]

    def _legal(self, name: str, stages: list[Stage], outputs: dict[str, Value]) -> Program:
        inputs = tuple(_value(self._graph[node]) for node in self._graph.inputs)
        arithmetic = self._deployment.plan.hardware.kernels
        program = Program(name, inputs, tuple(stages), outputs, arithmetic, self._constants.device)
        for each in self._passes:
            program = (PASSES | IMPLIED_PASSES)[each](program)
        return program

    def _codes(self, producer: Step, graph: Graph) -> Value:
        grid = self._deployment.numbers[producer.name].output
        return _value(graph[producer.output], name=f"{producer.name}/codes", type=grid)

    def _held(self, name: str) -> Value:
        """A node's value in the form that its step leaves it in."""
        if name in self._graph.constants:
            return _value(self._graph[name], is_constant=True, data=self._constants.read(name))
        producer = self._producers.get(name)
        if producer and producer.kind is not Kind.QUANTIZE:
            return self._codes(producer, self._graph)
        return _value(self._graph[name])

    def _real(
        self, name: str, stage: str, before: list[ops.Op], codes: Value | None = None
    ) -> Value:
        """Its real values. If those must be made, that is added to `before`."""
        if (held := codes or self._held(name)).type is None:
            return held
        real = replace(held, name=f"{stage}/real{len(before) or ''}", type=None)
        before.append(ops.Dequantize(inputs=(held,), output=real))
        return real

    def _stage(self, step: Step) -> Stage:
        graph, numbers = self._graph, self._deployment.numbers.get(step.name, Numbers(None))
        output = self._codes(step, graph) if step.grid else _value(graph[step.output])
        if step.kind is Kind.QUANTIZE:
            factors, source = self._deployment.smoothing.get(step.name), self._held(step.output)
            return Stage(
                step.name, (ops.Quantize(inputs=(source,), output=output, factors=factors),)
            )
        node, operator = graph[step.name], step.operator(graph)
        codes = {name: self._codes(self._producers[name], graph) for name in step.operands}
        operands, before = tuple(codes[name] for name in step.operands), list[ops.Op]()
        stays_float = step.kind is Kind.FLOAT or self._is_partly_float(step)
        read = {} if stays_float else dict(codes)
        for name in (name for name in dict.fromkeys(node.inputs) if name not in read):
            if node.op in ("sym_size", "sym_numel"):
                read[name] = self._held(name)
            else:
                read[name] = self._real(name, step.name, before, codes.get(name))
        others = [x for name, x in read.items() if stays_float or name not in codes]
        shared: dict[str, Any] = {
            "inputs": (*operands * (not stays_float), *(x for x in others if not x.is_constant)),
            "output": output,
            "aten": _call(node, read),
            "contiguous": operator.depends_on_layout(node),
        }
        if stays_float:
            op = self._float_op(step, numbers, shared)
        elif step.kind is Kind.RECURRENT:
            op = self._scan(step, shared)
        elif step.kind is Kind.PER_TOKEN:
            op = self._per_token(step, numbers, shared)
        else:
            op = self._integer_op(step, numbers, shared)
        return Stage(step.name, (*before, op), operands)

    def _is_partly_float(self, step: Step) -> bool:
        if step.kind is not Kind.EMULATED:
            return False
        node, operator = self._graph[step.name], step.operator(self._graph)
        if isinstance(operator, Weighted) and step.weight:
            return not step.operands
        whole = len(operator.operands(node, self._graph)) == len(step.operands)
        return operator.role is Role.WEIGHTED or not (whole and step.grid)

    def _float_op(self, step: Step, numbers: Numbers, shared: dict[str, Any]) -> ops.Op:
        if step.index_bits and has_formula(call := shared["aten"], call.args):
            return ops.Exact(index_bits=step.index_bits, **shared)
        op = ops.FloatOp(partly=step.kind is Kind.EMULATED, weight=numbers.weight, **shared)
        if op.weight is None:
            return op
        operator, args = step.operator(self._graph), op.call.args
        assert isinstance(operator, Weighted)
        real = operator.native(self._graph[step.name], op.weight.real)
        weight = replace(args["weight"], name=f"{step.name}/weight", data=real)
        return replace(op, aten=replace(op.call, args=args | {"weight": weight}))

    def _integer_op(self, step: Step, numbers: Numbers, shared: dict[str, Any]) -> ops.Op:
        graph, grid = self._graph, numbers.output
        found = step.approximation(self._deployment.plan, graph)
        if step.activation:
            node = graph[step.activation]
            read = {name: self._held(name) for name in node.inputs}
            shared["activation"] = ops.FloatOp(
                inputs=(read[node.first.name],),
                output=_value(node),
                aten=_call(node, read),
                approximation=found,
            )
        else:
            shared["approximation"] = found
        if step.clamps:
            shared["bounds"] = step.bounds
        if numbers.limits and grid:  # the channels are scaled, and the clamps with them
            bounds = grid.low * grid.scale, grid.high * grid.scale
            shared |= {"limits": numbers.limits, "bounds": bounds}
        if numbers.weight:
            shared["weight"] = numbers.weight
        if step.kind is Kind.LOOKUP:
            rotation = self._deployment.plan.weights[step.weight or ""].turned
            shared["factors"] = self._deployment.smoothing.get(step.name)
            shared["rotation"] = rotation if rotation > 1 else None
        if numbers.bias is not None:
            shared |= {"bias": numbers.bias, "bias_shift": numbers.bias_shift}
        node, operator = graph[step.name], step.operator(graph)
        if step.kind is Kind.MOVE:
            return (ops.Clamp if operator.elementwise else ops.Move)(**shared)
        make = operator.lower(node, graph, list(step.operands), self._constants)
        return make(in_float=step.kind is Kind.EMULATED, **shared)

    def _per_token(self, step: Step, numbers: Numbers, shared: dict[str, Any]) -> ops.Op:
        factors = self._deployment.smoothing.get(step.name)
        if numbers.weight is None:
            shared["inputs"] = tuple(shared["aten"].args.values())
            return ops.TokenProduct(gain=factors and factors[0], **shared)
        return ops.TokenLinear(
            weight=numbers.weight,
            offset=numbers.offset,
            factors=factors,
            rotation=self._deployment.plan.weights[step.weight or ""].turned,
            bits=step.token_bits,
            **shared,
        )

    def _scan(self, step: Step, shared: dict[str, Any]) -> ops.Op:
        plan, main, numbers = (
            self._deployment.plan,
            self._deployment.graph,
            self._deployment.numbers,
        )
        parts = plan.parts(step.name, main)

        def product(probe: Step) -> ops.Linear:
            own, weight = numbers[probe.name], self._deployment.weight_of(probe.name)
            producer = plan.producers[probe.operands[0]]
            source, planned = self._codes(producer, main), plan.grids[producer.grid or ""].planned
            return ops.Linear(
                inputs=(source,),
                output=_value(main[probe.output]),
                in_float=max(weight.type.bits, (planned or source.grid).bits) > 8,
                weight=weight,
                bias=own.bias,
                bias_shift=own.bias_shift,
            )

        projection = product(parts["projection"]) if "projection" in parts else None
        cell = numbers[parts["cell"].name].output if "cell" in parts else None
        return ops.Scan(hidden=product(parts["hidden"]), projection=projection, cell=cell, **shared)


def _value(node: Node, **changes: Any) -> Value:
    form = {"name": node.name, "shape": node.shape, "dtype": node.dtype, "example": node.example}
    return Value(**form | changes)


def _call(node: Node, read: dict[str, Value]) -> AtenCall:
    args = map_refs(node.args, lambda ref: read[ref.name])
    form = {"shape": node.shape, "dtype": node.dtype, "example": node.example}
    return AtenCall(node.name, node.op, args, node.overload, node.source, node.impure, **form)
