"""A graph's constants as tensors, and the small edits that give its layers PyTorch's form."""

from collections.abc import Container
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from bittrue.importers.onnx_model.dequantizing import GRID
from bittrue.importers.onnx_model.known import MOST, Known
from bittrue.importers.onnx_model.operators.table import Unsupported, torch_type

_FOLDED = {"Identity", "Transpose", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Slice", "Concat"}
_FOLDED |= {"Cast"}


def tensor_of(stored: ir.TensorProtocol) -> Tensor:
    dtype, array = torch_type(stored.dtype), stored.numpy()
    if dtype == torch.bfloat16:  # NumPy's is not PyTorch's
        return torch.from_numpy(array.view("int16").copy()).view(dtype)
    return torch.from_numpy(array.copy())


def attributes_of(node: ir.Node) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, attribute in node.attributes.items():
        value = attribute.value
        if attribute.type == ir.AttributeType.TENSOR:
            if (tensor := tensor_of(value)).numel() > MOST:
                raise Unsupported(f"a large tensor as its {name}")
            value = Known.of(tensor.tolist(), tensor.dtype)
        found[name] = list(value) if isinstance(value, tuple) else value
    return found


class Constants(dict[ir.Value, Tensor]):
    def __init__(self) -> None:
        super().__init__()
        self._allowed = 2**24  # elements that folding may still make; each stored one adds four
        self._transposed: dict[ir.Value, ir.Value] = {}

    def of(self, value: ir.Value | None) -> Tensor | None:
        if value is None or value in self:
            return None if value is None else self[value]
        if (stored := ir.convenience.get_const_tensor(value)) is not None:
            self[value] = tensor_of(stored)
            self._allowed += 4 * self[value].numel()
        return self.get(value)

    def can_fold(self, node: ir.Node) -> bool:
        """Whether it only arranges constants. A weight that another node reads too stays tied."""
        inputs = [x for x in node.inputs if x is not None]
        if node.op_type not in _FOLDED or any(self.of(x) is None for x in inputs):
            return False
        if node.op_type == "Transpose" and len(inputs[0].uses()) > 1:
            return False
        self._allowed -= sum(self[x].numel() for x in inputs)
        return self._allowed >= 0

    def new(self, tensor: Tensor) -> ir.Value:
        self[value := ir.Value()] = tensor
        return value

    def as_layer(
        self, node: ir.Node, passed: Container[ir.Node]
    ) -> tuple[str, list[ir.Value | None], ir.Node] | None:
        """A linear layer or an embedding, its inputs, and the last node that belongs to it."""
        kind, inputs = node.op_type, list(node.inputs)
        weight = self.of(inputs[kind == "MatMul"]) if kind in ("MatMul", "Gather") else None
        if weight is None or weight.dim() != 2 or not weight.is_floating_point():
            return None
        if kind == "Gather":
            indices = self.of(inputs[1])
            plain = indices is None or (indices.dim() > 0 and bool((indices >= 0).all()))
            fits = plain and node.attributes.get_int("axis", 0) == 0
            return ("bittrue.Embedding", inputs, node) if fits else None
        source, result = inputs[1], node.outputs[0]
        assert source is not None
        if source not in self._transposed:
            self._transposed[source] = new = self.new(weight.t().contiguous())
            if source.meta.get("axis") in (None, 1, -1):
                new.meta[GRID] = source.meta.get(GRID)
        inputs[1], readers = self._transposed[source], result.consumers()
        if len(readers) == 1 and readers[0].op_type == "Add" and not result.is_graph_output():
            for other in readers[0].inputs:
                bias = self.of(other)
                if (
                    bias is not None
                    and bias.shape == weight.shape[1:]
                    and readers[0].graph is node.graph
                    and readers[0] not in passed
                ):
                    return "bittrue.Linear", [*inputs, other], readers[0]
        return "bittrue.Linear", inputs, node
