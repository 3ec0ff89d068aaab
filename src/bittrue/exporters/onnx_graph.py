"""From the plan's steps to ONNX nodes."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import onnx
import torch
from onnx import helper

from bittrue.capture.graph import Graph, Node, Ref
from bittrue.numerics.formats import UNBOUNDED
from bittrue.operators.base import Encodings, Role
from bittrue.operators.emitter import Emitter
from bittrue.operators.float_emitter import ClipEmitter, FloatEmitter
from bittrue.operators.recurrent import Recurrence
from bittrue.operators.standard_emitter import StandardEmitter
from bittrue.operators.weighted import Weighted
from bittrue.planning import Kind, Step
from bittrue.simulation.deployment import Deployment
from bittrue.simulation.model import QuantizedModel

FileForm = Literal["qdq", "clip", "float"]
FORM_KEY, TARGET_KEY = "bittrue.form", "bittrue.target"


@dataclass(frozen=True)
class BuiltGraph:
    body: Emitter
    name: str
    inputs: list[onnx.ValueInfoProto]
    outputs: list[onnx.ValueInfoProto]
    metadata: dict[str, str]
    opset: int
    float_nodes: list[str]  # the ONNX nodes of the steps that stay float


def codes_name(step: Step) -> str:
    """The ONNX tensor that holds a step's result as integers."""
    return f"{step.name}/codes"


def result_name(step: Step, index: int | None = None) -> str:
    """The ONNX tensor that holds it, or one of several results, before any rounding."""
    return f"{step.name}/output{'' if index is None else index}"


def _emitter(qmodel: QuantizedModel, graph: Graph, form: FileForm) -> Emitter:
    target, constants = qmodel.target, qmodel._deployment().constants
    arithmetic = qmodel.plan.hardware.arithmetic
    if form != "qdq":
        return (ClipEmitter if form == "clip" else FloatEmitter)(graph, constants, arithmetic)
    if target.is_accelerator:
        qnn = target.file.form == "qnn"
        return StandardEmitter(graph, constants, arithmetic, qnn, target.file.opset)
    portable = qmodel.plan.hardware.portable
    return Emitter(graph, constants, target.weights.avoid_saturation, arithmetic, portable)


@torch.no_grad()
def build_graph(qmodel: QuantizedModel, graph: Graph, form: FileForm) -> BuiltGraph:
    """`graph` is the model's own, or the same with fixed sizes."""
    deployment, e = qmodel._deployment(), _emitter(qmodel, graph, form)
    e.reals = {name: e.tensor_name(name) for name in graph.inputs}
    outputs, float_nodes = [e.tensor_name(name) for name in graph.output_names], []
    for step in qmodel.plan.steps:
        if step.within or step.output not in graph.nodes:
            continue
        e.scope, e.as_codes, e.dequantized, e.shielded = step.name, (), step.operands, False
        start = len(e.nodes)
        value = _emit_step(e, step, deployment)
        if step.grid is None:
            e.reals[step.output] = _name_floats(e, value, step, start)
        else:
            value = _name_result(e, _limit_channels(e, value, step, deployment), step, start)
            e.codes[step.output] = value, deployment.grids[step.grid]
        if step.kind is Kind.FLOAT:
            float_nodes += [n.name for n in e.nodes[start:] if n.op_type != "DequantizeLinear"]
    e.as_codes, e.dequantized, e.shielded = (), (), False
    for node, name in zip(graph.outputs, outputs, strict=True):
        e.scope = f"{name}/return"
        value = e.returned(node)
        if form != "qdq" and value.endswith("/output") and graph.outputs.count(node) == 1:
            e.rename(value, name, 0)
        else:
            e.bind(value, name)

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
        {TARGET_KEY: qmodel.target.name} | ({} if form == "qdq" else {FORM_KEY: form}),
        qmodel.target.file.opset,
        float_nodes,
    )


def _name_floats(e: Emitter, value: Any, step: Step, start: int) -> Any:
    """Give a result that has no grid, or each of several, the name under which it is checked."""
    made = {name for node in e.nodes[start:] for name in node.output}

    def named(old: str, index: int | None = None) -> str:
        if old not in made or isinstance(e, FloatEmitter):
            return old
        e.rename(old, new := e.tensor_name(result_name(step, index)), start)
        made.remove(old)
        return new

    if isinstance(value, list):
        return [named(part, index) for index, part in enumerate(value)]
    return value if e.graph[step.output].shape is None else named(value)


def _name_result(e: Emitter, value: str, step: Step, start: int) -> str:
    made = {name for node in e.nodes[start:] for name in node.output}
    if isinstance(e, FloatEmitter):
        if value in made:
            e.rename(value, value := e.tensor_name(result_name(step)), start)
        return value
    rounded = [node.input[0] for node in e.nodes[start:] if node.op_type == "QuantizeLinear"]
    if rounded and rounded[-1] in made:
        e.rename(rounded[-1], e.tensor_name(result_name(step)), start)
    return e.bind(value, e.tensor_name(codes_name(step)))


def _emit_step(e: Emitter, step: Step, deployment: Deployment) -> Any:
    if isinstance(e, StandardEmitter):
        e.bounds, e.activation = _bounds(step, deployment), step.activation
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
    if step.kind is Kind.EMULATED and _is_partly_float(e, step):
        return _partly_float(e, step, deployment.encodings[step.name])
    if isinstance(e, StandardEmitter):
        return _emit_standard(e, step, node, deployment)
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
    if step.activation:
        e.shielded = True
        wide = replace(encodings, output=None)
        value = operator.emit_integer(e, node, wide) if step.weight else e.translate(node)
        return e.quantize(e.applied(step.activation, value), encodings.out)
    return operator.emit_integer(e, node, encodings)


def _is_partly_float(e: Emitter, step: Step) -> bool:
    node, operator = e.graph[step.name], step.operator(e.graph)
    if isinstance(operator, Weighted) and step.weight:
        return not step.operands
    whole = len(operator.operands(node, e.graph)) == len(step.operands)
    return operator.role is Role.WEIGHTED or not (whole and step.grid)


def _partly_float(e: Emitter, step: Step, encodings: Encodings) -> str:
    node, operator, weight = e.graph[step.name], step.operator(e.graph), encodings.weight
    e.shielded = True
    if weight and isinstance(operator, Weighted) and (ref := operator.weight(node)):
        e.reals[ref.name] = e.real_weight(weight, lambda w: operator.native(node, w))
    value = e.translate(node)
    return value if encodings.output is None else e.quantize(e.barrier(value), encodings.output)


def _bounds(step: Step, deployment: Deployment) -> tuple[float, float]:
    """The limits of the step's fused clamps, in the units of its grid."""
    if not step.clamps:
        return UNBOUNDED
    if step.name not in deployment.channel_limits:
        return step.bounds
    out = deployment.encodings[step.name].out
    return out.low * out.scale, out.high * out.scale


def _emit_standard(e: StandardEmitter, step: Step, node: Node, deployment: Deployment) -> Any:
    if step.kind in (Kind.RECURRENT, Kind.JOIN):  # only a float file holds these and the next
        return e.translate(node)
    encodings = deployment.encodings[step.name]
    if step.kind is Kind.LOOKUP:
        assert encodings.weight is not None
        return e.op("Gather", e.weight(encodings.weight), e.read(node.args["indices"]), main=True)
    if step.kind is Kind.MOVE:
        return e.quantize_linear(e.translate(node), encodings.out)
    if e.qnn and len({grid.storage_bits for grid in (*encodings.inputs, encodings.out)}) > 1:
        return _at_sixteen_bits(e, step, node, encodings)
    return step.operator(e.graph).emit_standard(e, node, encodings)


def _at_sixteen_bits(e: StandardEmitter, step: Step, node: Node, encodings: Encodings) -> str:
    """A QNN operator has one width throughout, so 8-bit tensors are converted around it."""
    narrow, out = {name: e.codes[name] for name in step.operands}, encodings.out
    for name, (codes, grid) in narrow.items():
        wide = grid.widened()
        if wide is not grid:
            e.codes[name] = e.quantize_linear(e.dequantize(codes, grid), wide), wide
    changed = replace(
        encodings, inputs=[e.codes[n][1] for n in step.operands], output=out.widened()
    )
    if encodings.bias is not None and encodings.inputs[0].storage_bits == 8:
        changed = replace(changed, bias=encodings.bias * 256)
    codes = step.operator(e.graph).emit_standard(e, node, changed)
    e.codes |= narrow
    return codes if changed.out is out else e.quantize(e.dequantize(codes, changed.out), out)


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
        if grid.storage_bits == 8 and not e.standard:
            codes = e.op(kind, codes, e.constant(limit + grid.zero_point, grid.dtype))
        else:
            codes = e.quantize(
                e.op(kind, e.dequantize(codes, grid), e.constant(limit * grid.scale)), grid
            )
    return codes
