"""ONNX for operations that have no form of their own here, from PyTorch's exporter."""

import pkgutil
from functools import cache
from typing import Any
from unittest import mock

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn

from bittrue import exclusion, torch_private
from bittrue.backends.onnx.aten.complex_numbers import involves_complex, on_pairs
from bittrue.backends.onnx.opsets import OPSET
from bittrue.backends.onnx.writer import Writer
from bittrue.errors import QuantizationError, first_line
from bittrue.ir.values import AtenCall, Value, map_refs, refs_in

# The exporter's own form of these ignores an argument, such as `label_smoothing`.
_TAKEN_APART = {"cross_entropy_loss"}


class _Single(nn.Module):
    def __init__(self, call: AtenCall, sources: list[Value]) -> None:
        super().__init__()
        self.call, self.sources = call, sources

    def forward(self, tensors: list[Tensor]) -> Any:
        pairs = zip(self.sources, tensors, strict=True)
        given = {x: tensor if x.shape is not None else tensor.shape[0] for x, tensor in pairs}
        if involves_complex(self.call):
            return on_pairs(self.call, lambda x: given.get(x, x.data))
        args = map_refs(self.call.args, lambda x: given.get(x, x.data))
        return self.call.apply(args | ({"device": torch.device("cpu")} if "device" in args else {}))


def translate(e: Writer, call: AtenCall) -> Any:
    used = dict.fromkeys(refs_in(call.args))
    sources = [x for x in used if x.shape is not None or not x.is_constant]
    outline = {
        x: (i, x.shape, x.example, e.type_of(x), x.is_complex) for i, x in enumerate(sources)
    }
    key = repr((call.op, call.overload, map_refs(call.args, lambda x: outline.get(x, x.data))))
    graph = e.once(key, lambda: _exported(call, sources, [e.type_of(x) for x in sources]))
    # A size travels as the length of an empty tensor.
    inputs = [
        e.read(x) if x.shape is not None else e.op("ConstantOfShape", e.ints([x, 0]))
        for x in sources
    ]
    outputs = inlined(e, graph, dict(zip(graph.inputs, inputs, strict=True)))
    if call.is_float and call.dtype != torch.float32:  # the file holds every float so
        return e.op("Cast", outputs[0], to=ir.DataType.FLOAT)
    return outputs[0] if call.shape is not None else outputs


@cache
def _remembered(name: str) -> Any:
    """The exporter spends two thirds of each call on making the same table of operators."""
    return staticmethod(cache(pkgutil.resolve_name(name)))


def _exported(call: AtenCall, sources: list[Value], types: list[np.dtype]) -> ir.Graph:
    try:
        tensors, shapes = [], []
        for x, dtype in zip(sources, types, strict=True):
            is_size = x.shape is None
            example = (
                np.zeros((x.example, 0), np.float32)
                if is_size
                else np.zeros((*x.example, *[2] * x.is_complex), dtype)
            )
            tensors.append(torch.from_numpy(example))
            dynamic = [0] if is_size else [a for a, n in enumerate(x.sizes) if isinstance(n, str)]
            shapes.append(dict.fromkeys(dynamic, torch.export.Dim.AUTO))
        single: Any = _Single(call, sources).eval()
        given: dict[str, Any] = {
            "args": (tensors,),
            "dynamic_shapes": (shapes,) if tensors else None,
        }
        registry = torch_private.ONNX_REGISTRY
        with (
            exclusion.tracing(),
            exclusion.quiet(),
            torch_private.precision_untouched(),
            mock.patch(registry, _remembered(registry)),
        ):
            if call.op in _TAKEN_APART:
                single = torch.export.export(single, **given).run_decompositions()
            program = torch.onnx.export(
                single, **given, opset_version=OPSET, dynamo=True, verbose=False
            )
        assert program is not None
        return program.model.graph
    except Exception as error:
        raise QuantizationError(
            f"{call.place} is {call.op}, which has no ONNX operator "
            f"({first_line(error.__cause__ or error)}). Replace it, or quantize and export the "
            "submodules around it separately."
        ) from error


def inlined(e: Writer, graph: ir.Graph, ours: dict[Any, ir.Value]) -> list[ir.Value]:
    """Write its nodes again, without their metadata, which holds local paths."""

    def copied(attribute: ir.Attr) -> Any:
        if attribute.type != ir.AttributeType.GRAPH:
            return attribute
        body = attribute.as_graph()
        for x in body.inputs:
            ours[x] = ir.Value(name=e.tensor_name(f"{e.scope}/value"), type=x.type, shape=x.shape)
        with e.subgraph() as nodes:
            results = [e.op("Identity", y) for y in inlined(e, body, ours)]
        for result, y in zip(results, body.outputs, strict=True):
            result.type = y.type
        return ir.Graph([ours[x] for x in body.inputs], results, nodes=nodes, name=body.name)

    ours |= {
        x: e.constant(x.const_value.numpy()) for x in graph.initializers.values() if x.const_value
    }
    for node in graph:
        attributes = {name: copied(attribute) for name, attribute in node.attributes.items()}
        inputs = [x and ours[x] for x in node.inputs]
        results = e.node(node.op_type, inputs, len(node.outputs), **attributes)
        e.nodes[-1].domain = node.domain
        ours.update(zip(node.outputs, results, strict=True))
    return [ours[y] for y in graph.outputs]
