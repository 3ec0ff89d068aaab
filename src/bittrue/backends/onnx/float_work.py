"""Finding what a file computes in float."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx

from bittrue.backends.onnx.pair import Pair
from bittrue.backends.onnx.session import Session, read_model
from bittrue.backends.protocol import Run
from bittrue.ir import ops
from bittrue.ir.program import Program

_INTEGER = ("QLinear", "QGemm", "MatMulInteger", "QuantizeLinear", "DequantizeLinear")
_NO_ARITHMETIC = {
    "Shape", "Size", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Identity",
    "Concat", "Slice", "Split", "Gather", "Expand", "Cast", "ConstantOfShape", "DepthToSpace",
    "Tile", "ReorderInput", "ReorderOutput", "Scan", "Constant", "If", "GatherElements",
}  # fmt: skip
_PLAIN_NAMES = {
    "FusedConv": "Conv",
    "NhwcFusedConv": "Conv",
    "FusedGemm": "Gemm",
    "FusedMatMul": "MatMul",
}
_WEIGHTED = {"Conv", "ConvTranspose", "Gemm", "MatMul", "PRelu"}
# Their later inputs are options, such as the factors of a Resize.
_ONE_OPERAND = {"Resize", "Clip", "Pad"}
_FLOATS = {getattr(onnx.TensorProto, name) for name in ("FLOAT", "FLOAT16", "BFLOAT16", "DOUBLE")}


def _computes(kind: str) -> bool:
    return not kind.startswith(_INTEGER) and kind not in _NO_ARITHMETIC


def _on_sizes(graph: onnx.GraphProto) -> set[str]:
    """The nodes that work out from shapes alone which places a Gather or a Resize reads."""
    data = {value.name for value in graph.input}
    for node in graph.node:
        if node.op_type != "Shape" and data.intersection(node.input):
            data.update(node.output)
    found, operands = set(), {value.name for value in graph.output}
    for node in reversed(graph.node):
        if data.isdisjoint(node.output) and operands.isdisjoint(node.output):
            found.add(node.name)
        else:
            operands.update(node.input[: 1 if node.op_type in ("Gather", "Resize") else None])
    return found - {""}


def float_ops(run: Run, program: Program, inputs: Sequence[np.ndarray]) -> list[tuple[str, str]]:
    if isinstance(run, Pair):
        x, mask, tokens = run.parts_of(inputs)
        states = run.encoder.run(given := run.encoder_inputs(x, mask))[0]
        step = run.decoder_inputs(tokens, states, mask, [])
        return _on_cpu(run.encoder.path, given) + _on_cpu(run.decoder.path, step)
    return (
        _on_cpu(run.path, inputs) if run.mode == "kernels" else _on_accelerator(run.path, program)
    )


def _on_cpu(path: Path, inputs: Sequence[np.ndarray]) -> list[tuple[str, str]]:
    """The type and layer of each node that did float arithmetic in one real run."""
    with tempfile.TemporaryDirectory() as folder:
        session = Session(path, profile_to=str(Path(folder) / "profile"))
        session.run(inputs)
        # The runtime writes node names into the profile as they are, control characters and all.
        events = json.loads(session.end_profiling().read_text("utf-8"), strict=False)
    found = {}  # a node inside a loop runs many times
    on_sizes = _on_sizes(read_model(path).graph)
    for event in events:
        about = event.get("args", {})
        kind, name = about.get("op_name"), event["name"].removesuffix("_kernel_time")
        tensors = about.get("output_type_shape", []) + about.get("input_type_shape", [])[:1]
        floating = any(t.startswith(("float", "double")) for entry in tensors for t in entry)
        barrier = kind == "Sum" and len(about.get("input_type_shape", ())) == 1
        if kind and _computes(kind) and floating and not barrier and name not in on_sizes:
            found[name] = _PLAIN_NAMES.get(kind, kind), name.partition("/")[0]
    return list(found.values())


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for attribute in (a for node in graph.node for a in node.attribute if a.HasField("g")):
        yield from _graphs(attribute.g)


def _on_accelerator(path: Path, program: Program) -> list[tuple[str, str]]:
    """The same for a vendor's compiler, read from the file.

    A layer is integer there if all that it reads comes from integers through DQ nodes, and its
    result goes to a Q node. That cannot show an operator that the chip lacks; the program does.
    """
    graphs = list(_graphs(onnx.shape_inference.infer_shapes(read_model(path)).graph))
    nodes = [node for graph in graphs for node in graph.node]
    values = [v for g in graphs for v in (*g.input, *g.value_info, *g.output)]
    constants = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
    floats = {v.name for v in values if v.type.tensor_type.elem_type in _FLOATS}
    floats |= {name for name, tensor in constants.items() if tensor.data_type in _FLOATS}
    makers = {name: node for node in nodes for name in node.output}
    on_sizes = _on_sizes(graphs[0])
    nodes = [node for node in nodes if node.name not in on_sizes]
    hosts = {
        op.activation.call.name: s.name for s in program.stages for op in s.ops if op.activation
    }

    def layer(node: onnx.NodeProto) -> str:
        scope = node.name.partition("/")[0]
        return hosts.get(scope, scope)

    def is_integer(name: str, reader: onnx.NodeProto) -> bool:
        if name in constants:  # a lone number is part of a function, such as a hard-sigmoid
            return reader.op_type not in _WEIGHTED and np.prod(constants[name].dims) == 1
        if (maker := makers.get(name)) is None:
            return False
        if maker.op_type == "DequantizeLinear":
            source = makers.get(maker.input[0])
            return not (
                source and source.input[:1] and source.input[0] in floats & constants.keys()
            )
        inner = layer(maker) == layer(reader) and maker.op_type != "Cast"
        return inner and (reader.op_type not in _WEIGHTED or name not in reader.input[1:])

    layers = {s.name for s in program.stages if isinstance(s.ops[-1], ops.FloatOp | ops.Quantize)}
    unrounded = [makers[v.name] for v in graphs[0].output if v.name in makers]
    for node in nodes:
        if node.op_type in ("QuantizeLinear", "DequantizeLinear", "Shape"):
            continue
        for name in floats.intersection(node.input[: 1 if node.op_type in _ONE_OPERAND else None]):
            if not is_integer(name, node):
                layers.add(layer(node))
                unrounded += [makers[name]] if name in makers else []
    layers |= {layer(node) for node in unrounded if node.op_type != "DequantizeLinear"}
    return [
        (node.op_type, node.name.partition("/")[0])
        for node in nodes
        if _computes(node.op_type)
        and layer(node) in layers
        and floats.intersection([*node.input[:1], *node.output])
    ]
