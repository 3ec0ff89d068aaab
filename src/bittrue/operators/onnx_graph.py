"""An ONNX graph under construction."""

from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper

OPSET = 21


def numpy_type(dtype: torch.dtype | None) -> np.dtype:
    """Every float is exported as float32."""
    if dtype is None or dtype.is_floating_point:
        return np.dtype(np.float32)
    return torch.empty(0, dtype=dtype).numpy().dtype


def onnx_type(dtype: torch.dtype | None) -> int:
    return helper.np_dtype_to_tensor_dtype(numpy_type(dtype))


class OnnxGraph:
    """New nodes and tensors are named after `scope`, the layer that they belong to."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: dict[str, np.ndarray] = {}
        self.scope = ""
        self.brief = False  # inside a loop, where long names would rival a small model's weights
        self._tensors: dict[str, int] = {}
        self._node_names: dict[str, int] = {}

    @staticmethod
    def _claim(name: str, taken: dict[str, int]) -> str:
        candidate = name
        while candidate in taken:
            taken[name] += 1
            candidate = f"{name}_{taken[name]}"
        taken[candidate] = 0
        return candidate

    def tensor_name(self, name: str) -> str:
        return self._claim("t" if self.brief and "/" in name else name, self._tensors)

    def node_name(self, name: str) -> str:
        return self._claim(name, self._node_names)

    def op(self, kind: str, *inputs: str, main: bool = False, **attributes: Any) -> str:
        """Add a node with one output. The `main` node of a layer bears the layer's own name."""
        name = self.node_name(self.scope if main else f"{self.scope}/{kind}")
        output = self.tensor_name(f"{self.scope}/{kind}")
        self.nodes.append(helper.make_node(kind, inputs, [output], name, **attributes))
        return output

    def multiple(self, kind: str, inputs: list[str], count: int, **attributes: Any) -> list[str]:
        """Add a node with several outputs."""
        self.op(kind, *inputs, **attributes)
        outputs = self.nodes[-1].output
        outputs.extend(self.tensor_name(f"{self.scope}/{kind}") for _ in range(count - 1))
        return list(outputs)

    def constant(self, value: Any, dtype: Any = None, name: str = "") -> str:
        if isinstance(value, torch.Tensor):
            value = value.detach().cpu().numpy()
        name = self.tensor_name(name or f"{self.scope}/constant")
        self.initializers[name] = np.asarray(value, dtype)
        return name

    def bind(self, value: str, name: str) -> str:
        """Give the newest value the reserved `name`."""
        last = self.nodes[-1] if self.nodes else None
        if last is None or list(last.output) != [value] or not value.startswith(f"{self.scope}/"):
            self.op("Identity", value)
        self.nodes[-1].output[0] = name
        return name
