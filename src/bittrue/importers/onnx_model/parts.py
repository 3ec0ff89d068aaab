"""The module for nodes that pass through in float."""

from collections.abc import Callable
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx_ir.convenience import get_const_tensor
from torch import Tensor

from bittrue.backends.onnx import passed
from bittrue.capture.passed import Opaque
from bittrue.importers.onnx_model.known import MOST
from bittrue.importers.onnx_model.nodes import as_tensor
from bittrue.importers.onnx_model.operators.table import Place
from bittrue.importers.onnx_model.passing import Part


class Passed(Opaque):
    """ONNX Runtime computes it, from those of the part's inputs that are no constants."""

    def __init__(
        self, part: Part, model: ir.Model, constant: Callable[[ir.Value], Tensor | None]
    ) -> None:
        is_end = all(y.is_graph_output() and not y.uses() for y in part.outputs)
        super().__init__(grows_ones=is_end)
        stored = {x: tensor for x in part.inputs if (tensor := get_const_tensor(x)) is not None}
        weights = [x for x, t in stored.items() if t.dtype.is_floating_point() and t.size > MOST]
        given = [x for x in part.inputs if x not in stored]
        graph = onnx.GraphProto(name="passed", node=map(ir.serde.serialize_node, part.nodes))
        for side, values in (graph.input, [*given, *weights]), (graph.output, part.outputs):
            side.extend(onnx.ValueInfoProto(name=x.name) for x in values)
        for x in (x for x in stored if x not in weights):
            graph.initializer.append(ir.serde.serialize_tensor(stored[x]))
            graph.initializer[-1].name = f"{x.name}"
        for at, x in enumerate(weights):
            self.register_buffer(f"weight_{at}", constant(x))
        self.text = passed.packed(graph, model.opset_imports)
        self.weights, self.kinds = len(weights), list(dict.fromkeys(n.op_type for n in part.nodes))

    def extra_repr(self) -> str:
        return ", ".join(self.kinds)

    def forward(self, *given: Any, place: Place) -> list[Tensor]:
        inputs = [as_tensor(x, place) for x in given]
        weights = [getattr(self, f"weight_{at}") for at in range(self.weights)]
        return self.noted(torch.ops.bittrue.passed(inputs, weights, self.text, self.stand_ins))
