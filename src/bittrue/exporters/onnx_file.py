"""Checking an ONNX graph and putting it on disk."""

from importlib.metadata import version
from pathlib import Path

import onnx
from onnx import helper, numpy_helper

from bittrue.errors import QuantizationError, first_line, keep_float
from bittrue.exporters.onnx_graph import BuiltGraph
from bittrue.exporters.opsets import IR_VERSIONS, lowered
from bittrue.operators.onnx_graph import OPSET

# Protocol buffers end at 2 GiB. Above this size the weights go to a file beside the model.
INLINE_LIMIT = 1_900_000_000
_SMALL = 4096  # shape inference reads small tensors, so they always stay inline
_ALIGNMENT = 65536


def write_onnx(built: BuiltGraph, scratch: Path, place: str) -> None:
    """Write the graph, and for a large one its weights beside it. `place` names it in errors."""
    needed, nodes, given = {output.name for output in built.outputs}, [], built.body.nodes
    for node in reversed(
        given if built.opset == OPSET else lowered(given, built.body, built.opset)
    ):
        if not needed.isdisjoint(node.output):
            nodes.append(node)
            needed.update(_reads(node))
    arrays = {name: array for name, array in built.body.initializers.items() if name in needed}
    external = sum(array.nbytes for array in arrays.values()) > INLINE_LIMIT
    side = scratch.with_name(f"{scratch.name}.data")
    tensors = []
    for name, array in arrays.items():
        tensors.append(numpy_helper.from_array(array, name))
        if external and array.nbytes > _SMALL:
            tensors[-1] = _move_out(tensors[-1], side)
    model = helper.make_model(
        helper.make_graph(nodes[::-1], built.name, built.inputs, built.outputs, tensors),
        opset_imports=[helper.make_opsetid("", built.opset)],
        ir_version=IR_VERSIONS[built.opset],
        producer_name="bittrue",
        producer_version=version("bittrue"),
    )
    helper.set_model_props(model, built.metadata)
    try:
        model = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
        for body in (a.g for node in model.graph.node for a in node.attribute if a.HasField("g")):
            del body.value_info[:]  # a runtime infers these again
        scratch.write_bytes(model.SerializeToString())
        onnx.checker.check_model(scratch)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise QuantizationError(
            f"The graph for {place} is not valid ONNX at opset {built.opset} "
            f"({first_line(error)}). Nothing was written. Replace the layer named there, or "
            f"keep it in float {keep_float('NAME')}."
        ) from error


def _reads(node: onnx.NodeProto) -> list[str]:
    inner = [name for a in node.attribute for child in a.g.node for name in _reads(child)]
    return [*node.input, *inner]


def _move_out(tensor: onnx.TensorProto, side: Path) -> onnx.TensorProto:
    with side.open("ab") as file:
        file.write(bytes(-file.tell() % _ALIGNMENT))
        offset = file.tell()
        length = file.write(tensor.raw_data)
    stub = onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
    stub.data_location = onnx.TensorProto.EXTERNAL
    for key, value in (("location", side.name), ("offset", offset), ("length", length)):
        stub.external_data.add(key=key, value=str(value))
    return stub
