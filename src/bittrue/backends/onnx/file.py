"""A program as an ONNX file."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass

from bittrue.backends.onnx import long_attention
from bittrue.backends.onnx.branching import given_later
from bittrue.backends.onnx.dialect import Dialect
from bittrue.backends.onnx.ends import with_ends
from bittrue.backends.onnx.float_forms import Clip, Float
from bittrue.backends.onnx.fused import Fused
from bittrue.backends.onnx.opsets import IR_VERSIONS
from bittrue.backends.onnx.session import read_model
from bittrue.backends.onnx.squeezing import with_axes_squeezed
from bittrue.backends.onnx.standard import Standard
from bittrue.backends.protocol import DRAWS_KEY, FORM_KEY, Request, Written, result_name
from bittrue.errors import QuantizationError, first_line, keep_float
from bittrue.files.ownership import TARGET_KEY
from bittrue.ir import ops
from bittrue.ir.program import Program, Stage
from bittrue.ir.values import Value
from bittrue.numerics.fixed_draws import DRAWN

# Protocol buffers end at 2 GiB. Above this size the weights go to a file beside the model.
INLINE_LIMIT = 1_900_000_000
_SMALL = 4096  # shape inference reads small tensors, so they always stay inline


def write(program: Program, path: Path, request: Request) -> Written:
    target, form = request.target, request.form
    qdq = Standard if target.abilities.compiled else Fused
    e: Dialect = {"qdq": qdq, "clip": Clip, "float": Float}[form](program, target)
    e.values = {x: ir.Value(name=e.tensor_name(x.name)) for x in program.inputs}
    inputs = [_typed(e, e.values[x], x) for x in program.inputs]
    names, float_nodes = [e.tensor_name(name) for name in program.outputs], []
    looped = {
        each.mix: each for each in long_attention.long_attentions(program) if isinstance(e, Fused)
    }
    inside = {op for each in looped.values() for op in each.inner}
    for stage in program.stages:
        e.scope, start = stage.name, len(e.nodes)
        for op in (op for op in stage.ops if op not in inside):
            if isinstance(e, Fused) and op in looped:
                e.values[op.output] = long_attention.written(e, looped[op])
            else:
                e.write(op)
        if (op := stage.ops[-1]) in inside:
            continue
        if not isinstance(op, ops.Dequantize):
            e.values[op.output] = _named(e, stage, e.nodes[start:])
        if isinstance(op, ops.FloatOp) and not op.partly:
            float_nodes += [f"{n.name}" for n in e.nodes[start:] if n.op_type != "DequantizeLinear"]
    cached = {op.output for op in program if isinstance(op, ops.Store)}
    returned = zip(request.output_names, program.outputs.values(), strict=False)
    cached |= {y for name, y in returned if name in request.given_later}
    outputs = [
        _returned(e, y, name, cached)
        for y, name in zip(program.outputs.values(), names, strict=True)
    ]
    ends = request.ends(program)
    inputs, outputs = with_ends(e, ends, inputs, outputs)
    for slot, axes in enumerate(request.squeezed):
        outputs[slot] = with_axes_squeezed(e, outputs[slot], axes)
    for x in (x for x in inputs if x.name in request.fixed_inputs):
        name, first = f"{outputs[0].name}", outputs[0]
        outputs[0] = _guarded(e, first, x, request.fixed_inputs[f"{x.name}"])
        first.name = e.tensor_name(f"{name}/unchecked")
        outputs[0].name, outputs[0].type, outputs[0].shape = name, first.type, first.shape
    graph = ir.Graph(inputs, outputs, nodes=e.nodes, initializers=e.initializers, name=program.name)
    graph.opset_imports.update({"": e.opset} | _used(e.domains, graph))
    model = ir.Model(graph, ir_version=IR_VERSIONS[e.opset], producer_name="bittrue")
    model.producer_version = version("bittrue")
    model.metadata_props.update(
        {TARGET_KEY: target.name} | ({} if form == "qdq" else {FORM_KEY: form})
    )
    model.metadata_props.update(request.metadata)
    if drawn := sorted({op.call.op for op in program if op.aten and op.call.op in DRAWN}):
        model.metadata_props[DRAWS_KEY] = " ".join(drawn)
    model.metadata_props.update(ends.entries(lambda grid: (grid.dtype.name, grid.stored_zero)))
    RemoveUnusedNodesPass()(model)
    given = zip(inputs, request.input_names, strict=False)
    _rename(graph, dict([*given, *zip(outputs, request.output_names, strict=False)]))
    if request.given_later:
        given_later(graph, request.given_later, "encoder_sequence_length_out")
    _save(model, path, request.place)
    return Written(
        {f"{value.name}": grid for value, grid in e.activations.items()},
        {f"{value.name}": found for value, found in e.parameters.items() if value.uses()},
        float_nodes,
        [f"{value.name}" for value in inputs],
        {f"{value.name}": found for value, found in e.blocks.items()},
    )


def _used(domains: dict[str, int], graph: ir.Graph) -> dict[str, int]:
    return {n.domain: domains[n.domain] for n in graph.all_nodes() if n.domain} if domains else {}


def _guarded(e: Dialect, y: ir.Value, x: ir.Value, values: list[int]) -> ir.Value:
    """`y`, unless the input has other values. The runtime then fails, and names the node."""
    e.scope = f"{x.name} must be {values[0] if len(values) == 1 else values}"
    given = e.op("Reshape", e.cast(x, torch.int64), e.ints([-1]))
    differs = e.cast(e.op("Not", e.op("Equal", given, e.ints(values))), torch.int64)
    zero = e.op("Gather", e.ints([0]), e.op("ReduceMax", differs), main=True)
    return e.op("Reshape", y, e.op("Add", e.op("Shape", y), zero), allowzero=1)


def _rename(graph: ir.Graph, names: dict[ir.Value, str]) -> None:
    every = *graph.inputs, *graph.initializers.values(), *(y for n in graph for y in n.outputs)
    if taken := {value.name for value in every if value not in names} & set(names.values()):
        raise QuantizationError(
            f"The name {taken.pop()!r} is that of another tensor of the file. Choose another."
        )
    for value, name in names.items():
        value.name = name


def _typed(e: Dialect, value: ir.Value, like: Value) -> ir.Value:
    sizes = [
        size if isinstance(size, int) else e.program.axes.get(size, f"{value.name}_{axis}")
        for axis, size in enumerate(like.sizes)
    ]
    value.type, value.shape = (
        ir.TensorType(ir.DataType.from_numpy(e.type_of(like))),
        ir.Shape([*sizes, 2] if like.is_complex else sizes),
    )
    return value


def _named(e: Dialect, stage: Stage, nodes: list[ir.Node]) -> Any:
    """Give a stage's results the names under which they are checked."""
    result, made = e.values[stage.output], {value for node in nodes for value in node.outputs}

    def named(value: Any, index: int | None = None) -> Any:
        if value in made:
            value.name = e.tensor_name(result_name(stage.name, index))
            made.remove(value)
        return value

    if isinstance(e, Float):
        return named(result) if stage.output.type else result
    if isinstance(result, list):
        return [named(part, index) for index, part in enumerate(result)]
    if stage.output.type is None:
        return result if stage.output.shape is None else named(result)
    named([None, *(node.inputs[0] for node in nodes if node.op_type == "QuantizeLinear")][-1])
    return _bound(e, result, e.tensor_name(stage.output.name))


def _bound(e: Dialect, value: ir.Value, name: str) -> ir.Value:
    """The value under a name that was reserved for it."""
    newest = e.nodes and list(e.nodes[-1].outputs) == [value]
    if not (newest and f"{value.name}".startswith(f"{e.scope}/")):
        value = e.op("Identity", value)
    value.name = name
    return value


def _returned(e: Dialect, output: Value, name: str, cached: set[Value]) -> ir.Value:
    e.scope = f"{name}/return"
    value = e.read(output)
    if isinstance(e, Float) and value.name.endswith("/output"):
        sources = [e.dequantized.get(y, y) for y in e.program.outputs.values()]
        if sources.count(e.dequantized.get(output, output)) == 1:
            value.name = name
            return _typed(e, value, output)
    if output in cached:  # a whole cache would be copied at every step
        value.name = name
        return _typed(e, value, output)
    if output.is_float and any(node.op_type == "Pad" for node in value.consumers()):
        # ONNX Runtime would remove an Identity, and then lose the tensor as it fuses the Pad.
        value = e.op("Sum", value)
    return _typed(e, _bound(e, value, name), output)


def _with_shapes(model: ir.Model) -> onnx.ModelProto:
    """Shape inference copies a model four times, so the large tensors are put in after it."""
    large = {}
    for name, x in model.graph.initializers.items():
        if (held := x.const_value) is not None and held.nbytes > _SMALL:
            if isinstance(held, ir.ExternalTensor):
                continue
            large[name] = held
            x.const_value = ir.ExternalTensor("", 0, 0, held.dtype, shape=held.shape, name=name)  # type: ignore[arg-type]
    proto = onnx.shape_inference.infer_shapes(ir.to_proto(model), check_type=True, strict_mode=True)
    for body in (a.g for node in proto.graph.node for a in node.attribute if a.HasField("g")):
        del body.value_info[:]  # a runtime infers these again
    for tensor in (tensor for tensor in proto.graph.initializer if tensor.name in large):
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
        tensor.raw_data = large[tensor.name].tobytes()
    return proto


def _save(model: ir.Model, path: Path, place: str) -> None:
    sizes = (x.const_value.nbytes for x in model.graph.initializers.values() if x.const_value)
    if sum(sizes) > INLINE_LIMIT:
        side = f"{path.name}.data"
        ir.external_data.unload_from_model(model, path.parent, side, size_threshold_bytes=_SMALL)
    try:
        path.write_bytes(_with_shapes(model).SerializeToString())
        onnx.checker.check_model(path)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise QuantizationError(
            f"The graph for {place} is not valid ONNX at opset {model.opset_imports['']} "
            f"({first_line(error)}). Nothing was written. Replace the layer named there, or "
            f"keep it in float {keep_float('NAME')}."
        ) from error


def add_metadata(path: Path, key: str, text: str) -> None:
    """Two messages in a row are read as one, so the file need not be written again."""
    entry = onnx.StringStringEntryProto(key=key, value=text)
    with path.open("ab") as file:
        file.write(onnx.ModelProto(metadata_props=[entry]).SerializeToString())


def files_and_tensors(path: Path) -> tuple[set[str], set[str]]:
    """The names of the files that hold its weights, and of the tensors that its nodes read."""
    graph = read_model(path).graph
    entries = (entry for tensor in graph.initializer for entry in tensor.external_data)
    files = {entry.value for entry in entries if entry.key == "location"}
    return files, {name for node in graph.node for name in node.input}
