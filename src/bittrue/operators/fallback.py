"""ONNX for operations that have no form of their own here, from PyTorch's exporter."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from bittrue.capture import exclusion
from bittrue.capture.execution import call
from bittrue.capture.graph import Node, Ref, map_refs
from bittrue.capture.tracing import quiet
from bittrue.errors import QuantizationError, first_line
from bittrue.operators.onnx_graph import OPSET

if TYPE_CHECKING:
    from bittrue.operators.emitter import Emitter


class _Single(nn.Module):
    def __init__(self, node: Node, sources: list[Node], fixed: dict[str, Any]) -> None:
        super().__init__()
        self.node, self.sources, self.fixed = node, sources, fixed

    def forward(self, tensors: list[Tensor]) -> Any:
        values = self.fixed | {
            source.name: tensor if source.shape is not None else tensor.shape[0]
            for source, tensor in zip(self.sources, tensors, strict=True)
        }
        args = map_refs(self.node.args, lambda ref: values[ref.name])
        if "device" in args:
            args["device"] = torch.device("cpu")
        return call(self.node, args)


class Fallback:
    def __init__(self) -> None:
        self._cache: dict[str, onnx.GraphProto] = {}

    def emit(self, e: Emitter, node: Node) -> Any:
        used = [e.graph[name] for name in dict.fromkeys(node.inputs)]
        fixed = {
            n.name: e.constants(Ref(n.name))
            for n in used
            if n.shape is None and n.name in e.graph.constants
        }
        sources = [source for source in used if source.name not in fixed]
        outline = {n.name: (i, n.shape, n.example, e.type_of(n)) for i, n in enumerate(sources)}
        key = repr(
            (node.op, node.overload, map_refs(node.args, lambda r: (outline | fixed)[r.name]))
        )
        if key not in self._cache:
            self._cache[key] = _translate(node, sources, fixed, [e.type_of(n) for n in sources])
        # A size travels as the length of an empty tensor.
        inputs = [
            e.read(Ref(n.name))
            if n.shape is not None
            else e.op("ConstantOfShape", e.ints([Ref(n.name), 0]))
            for n in sources
        ]
        outputs = _inline(e, self._cache[key], inputs)
        if node.is_float and node.dtype != torch.float32:  # the file holds every float so
            return e.op("Cast", outputs[0], to=onnx.TensorProto.FLOAT)
        return outputs[0] if node.shape is not None else outputs


def _translate(
    node: Node, sources: list[Node], fixed: dict[str, Any], types: list[np.dtype]
) -> onnx.GraphProto:
    try:
        tensors, shapes = [], []
        for source, dtype in zip(sources, types, strict=True):
            is_tensor = source.shape is not None
            example = (
                np.zeros(source.example, dtype)
                if is_tensor
                else np.zeros((source.example, 0), np.float32)
            )
            tensors.append(torch.from_numpy(example))
            dynamic = (
                [a for a, size in enumerate(source.sizes) if isinstance(size, str)]
                if is_tensor
                else [0]
            )
            shapes.append(dict.fromkeys(dynamic, torch.export.Dim.AUTO))
        with exclusion.tracing(), quiet():
            program = torch.onnx.export(
                _Single(node, sources, fixed).eval(),
                (tensors,),
                dynamic_shapes=(shapes,) if tensors else None,
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
        assert program is not None
        return program.model_proto.graph
    except Exception as error:
        raise QuantizationError(
            f"{node.place} is {node.op}, which has no ONNX form "
            f"({first_line(error.__cause__ or error)}). Replace it, or quantize and export the "
            "submodules around it separately."
        ) from error


def _inline(e: Emitter, graph: onnx.GraphProto, inputs: list[str]) -> list[str]:
    names = {"": ""} | {value.name: name for value, name in zip(graph.input, inputs, strict=True)}
    for tensor in graph.initializer:
        names[tensor.name] = e.constant(onnx.numpy_helper.to_array(tensor))

    def rename(old: str, kind: str = "value") -> str:
        if old not in names:
            names[old] = e.tensor_name(f"{e.scope}/{kind}")
        return names[old]

    def adopt(node: onnx.NodeProto) -> None:
        del node.metadata_props[:]  # they hold local paths
        node.ClearField("doc_string")
        node.name = e.node_name(f"{e.scope}/{node.op_type}")
        node.input[:] = [rename(name) for name in node.input]
        node.output[:] = [rename(name, node.op_type) for name in node.output]
        for body in (a.g for a in node.attribute if a.HasField("g")):
            for part in (*body.input, *body.output, *body.initializer, *body.value_info):
                part.name = rename(part.name)
                del part.metadata_props[:]
            for inner in body.node:
                adopt(inner)

    for original in graph.node:
        e.nodes.append(onnx.NodeProto())
        e.nodes[-1].CopyFrom(original)
        adopt(e.nodes[-1])
    return [names[value.name] for value in graph.output]
