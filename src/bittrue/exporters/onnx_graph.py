"""From the plan's steps to ONNX nodes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper

from bittrue.capture.graph import Node, Ref
from bittrue.operators.emitter import Emitter, storage_type
from bittrue.operators.onnx_graph import OnnxGraph
from bittrue.operators.recurrent import Recurrence
from bittrue.planning import Kind, Step
from bittrue.simulation.deployment import Deployment
from bittrue.simulation.model import QuantizedModel


@dataclass(frozen=True)
class BuiltGraph:
    body: OnnxGraph
    name: str
    inputs: list[onnx.ValueInfoProto]
    outputs: list[onnx.ValueInfoProto]
    metadata: dict[str, str]


def codes_name(step: Step) -> str:
    """The ONNX tensor that holds a step's result as integers."""
    return f"{step.name}/codes"


@torch.no_grad()
def build_graph(qmodel: QuantizedModel) -> BuiltGraph:
    graph, deployment = qmodel._graph, qmodel._deployment()
    e = Emitter(graph, deployment.constants, qmodel.target.weights.avoid_saturation)
    e.reals = {name: e.tensor_name(name) for name in graph.inputs}
    outputs = [e.tensor_name(name) for name in graph.output_names]
    for step in qmodel.plan.steps:
        if step.within:
            continue
        e.scope, e.as_codes, e.dequantized, e.shielded = step.name, (), step.operands, False
        value = _emit_step(e, step, deployment)
        if step.grid is None:
            e.reals[step.output] = value
        else:
            codes = e.bind(
                _limit_channels(e, value, step, deployment), e.tensor_name(codes_name(step))
            )
            e.codes[step.output] = codes, deployment.grids[step.grid]
    e.as_codes, e.dequantized, e.shielded = (), (), False
    for node, name in zip(graph.outputs, outputs, strict=True):
        e.scope = f"{name}/return"
        e.bind(e.read(Ref(node)), name)
    symbols = {
        graph[node].sizes[axis]: name
        for node, axes in reversed(list(zip(graph.inputs, qmodel._variants.main.axes, strict=True)))
        for axis, name in axes.items()
    }

    def describe(name: str, node: Node) -> onnx.ValueInfoProto:
        shape = [
            size if isinstance(size, int) else symbols.get(size, f"{name}_{axis}")
            for axis, size in enumerate(node.sizes)
        ]
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(e.type_of(node)), shape
        )

    return BuiltGraph(
        e,
        type(qmodel.model).__name__,
        [describe(name, graph[name]) for name in graph.inputs],
        [describe(name, graph[node]) for name, node in zip(outputs, graph.outputs, strict=True)],
        {"bittrue.target": qmodel.target.name},
    )


def _emit_step(e: Emitter, step: Step, deployment: Deployment) -> Any:
    if step.kind is Kind.QUANTIZE:
        value = e.read(Ref(step.output))
        if factors := deployment.smoothing.get(step.name):
            value = e.op("Sub", value, e.constant(factors[1])) if factors[1].any() else value
            value = e.op("Mul", value, e.constant(factors[0]))
        return e.quantize(value, deployment.encodings[step.name].out)
    node, operator = e.graph[step.name], step.operator(e.graph)
    if step.kind is Kind.FLOAT:
        e.shielded = not operator.inert
        return e.translate(node)
    if step.kind is Kind.RECURRENT:
        return Recurrence().emit_parts(e, node, deployment.parts(step.name, e.graph))
    encodings = deployment.encodings[step.name]
    if step.kind is Kind.JOIN:
        return _join(e, step, node)
    if step.kind is Kind.MOVE and encodings.out.storage_bits == 8:
        e.as_codes = step.operands
        if operator.elementwise:
            return e.clamp(e.read(node.first), encodings.out)
        return e.translate(node)
    return operator.emit_integer(e, node, encodings)


def _join(e: Emitter, step: Step, node: Node) -> str:
    axis = node.args["dim"] % node.rank
    codes, grids = zip(*(e.codes[name] for name in step.operands), strict=True)
    widths = [e.graph[name].example[axis] for name in step.operands]
    scale = torch.from_numpy(np.repeat([grid.scale for grid in grids], widths))
    zero_point = np.repeat([grid.zero_point for grid in grids], widths).astype(np.uint8)
    return e.dequantize_channels(
        e.op("Concat", *codes, axis=axis, main=True), scale, zero_point, step.name, axis
    )


def _limit_channels(e: Emitter, codes: str, step: Step, deployment: Deployment) -> str:
    grid = deployment.encodings[step.name].out
    for kind, limit in zip(
        ("Max", "Min"), deployment.channel_limits.get(step.name, ()), strict=False
    ):
        if limit is None:
            continue
        if grid.storage_bits == 8:
            codes = e.op(kind, codes, e.constant(limit + grid.zero_point, storage_type(grid)))
        else:
            codes = e.quantize(
                e.op(kind, e.dequantize(codes, grid), e.constant(limit * grid.scale)), grid
            )
    return codes
