"""The modules that stand for single operators."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bittrue.importers.onnx_model.operators.table import Unsupported
from bittrue.importers.tflite_model.operators import CONVERTERS
from bittrue.importers.tflite_model.operators.elementwise import FUSED
from bittrue.importers.tflite_model.reading import Node, Variable
from bittrue.importers.tflite_model.values import Batched, Known, Value

_TRAINED = {"ADD", "SUB", "MUL", "PRELU", "BATCH_MATMUL", "GATHER"}  # beside layers' weights
_RELU, _RELU6, _TANH = 1, 3, 4
Tied = dict[tuple[int, Any], nn.Parameter]  # the weights, by their data's identity and their order


class Holder(nn.Module):
    """`held` has constants by position: those that Python computes with, and the others' names."""

    def __init__(self) -> None:
        super().__init__()
        self.held: dict[int, Known | str] = {}

    def hold(self, position: int, data: np.ndarray, name: str, is_trained: bool = False) -> None:
        if data.dtype.kind != "f" or data.size == 1:
            self.held[position] = Known(data)
        elif is_trained:
            self.register_parameter(name, nn.Parameter(torch.tensor(data)))
        else:
            self.register_buffer(name, torch.tensor(data))
        self.held.setdefault(position, name)

    def constant(self, position: int) -> Value:
        x = self.held[position]
        return x if isinstance(x, Known) else Batched.shared(getattr(self, x))


class Operation(Holder):
    def __init__(self, node: Node, variables: Sequence[Variable], tied: Tied) -> None:
        super().__init__()
        self.kind, converter, result = node.kind, CONVERTERS[node.kind], variables[node.outputs[0]]
        options = node.options | {"dtype": np.dtype(np.float32) if result.scale else result.dtype}
        self.options = {key: x for key, x in options.items() if key in converter.parameters}
        self.activation: int = node.options.get("fusedActivationFunction", 0) or _implied(
            node, result
        )
        if self.activation and self.activation not in FUSED:
            raise Unsupported("a fused sign bit")
        for position, index in enumerate(node.inputs):
            if index is None or (data := variables[index].data) is None:
                continue
            if (name := converter.name_of(position)) in converter.plain:
                self.held[position] = Known(data)
            elif name in converter.weights:
                order = converter.weights[name]
                weight = nn.Parameter(
                    torch.tensor(data.transpose(order) if order else data).float().contiguous()
                )
                # The converter stores equal tensors once, such as the zeros of all fresh biases.
                weight = tied.setdefault((id(data), order), weight) if data.ndim > 1 else weight
                self.register_parameter(name, weight)
                self.held[position] = name
            else:
                self.hold(position, data, f"constant_{position}", node.kind in _TRAINED)

    def extra_repr(self) -> str:
        return self.kind

    def forward(self, *given: Value | None, like: Tensor) -> list[Value]:
        converter = CONVERTERS[self.kind]
        inputs = [self._input(position, x, like) for position, x in enumerate(given)]
        results = converter.function(*inputs, **self.options)
        if self.activation:
            results = results.lifted(like).mapped(FUSED[self.activation])
        return results if isinstance(results, list) else [results]

    def _input(self, position: int, x: Value | None, like: Tensor) -> Any:
        converter = CONVERTERS[self.kind]
        name = converter.name_of(position)
        if position in self.held and name in converter.weights:
            return getattr(self, name)
        if (x := self.constant(position) if position in self.held else x) is None:
            return None
        if name in converter.plain:
            if not isinstance(x, Known):
                raise Unsupported(f"{name} that depend on the input's values")
            return x.array.tolist()
        if name in converter.weights:
            if not (x := x.lifted(like)).is_shared:
                raise Unsupported(f"a {name} that depends on the input")
            return x.held(converter.weights[name] or range(len(x.shape)))[0]
        return x if converter.knows else x.lifted(like)


def _implied(node: Node, result: Variable) -> int:
    """A quantized file may leave a ReLU to the range of a layer's result."""
    if "fusedActivationFunction" not in node.options or len(result.scale) != 1:
        return 0
    limits = np.iinfo(result.dtype)
    if result.zero_point != limits.min or node.kind.endswith(("POOL_2D", "CONCATENATION")):
        return 0
    return _RELU6 if abs((limits.max - limits.min) - 6 / result.scale[0]) < 0.5 else _RELU


class Lstm(nn.LSTM):
    """UNIDIRECTIONAL_SEQUENCE_LSTM. Each call starts from zeros, as in Keras."""

    def __init__(self, node: Node, variables: Sequence[Variable]) -> None:
        parts = [None if index is None else variables[index].data for index in node.inputs]
        extras = [*node.inputs[9:12], *node.inputs[16:18], *node.inputs[20:]]
        if any(index is not None for index in extras) or node.options.get(
            "diagonalRecurrentTensors"
        ):
            raise Unsupported("peepholes, a projection or layer norms")
        if node.options["fusedActivationFunction"] != _TANH:
            raise Unsupported("another activation than tanh")
        if any(x is None for x in parts[1:9] + parts[12:16]):
            raise Unsupported("coupled gates, or weights that are not constants")
        ih, hh, bias = (torch.tensor(np.concatenate(parts[at : at + 4])) for at in (1, 5, 12))  # type: ignore[arg-type]
        super().__init__(ih.shape[1], hh.shape[1], batch_first=True, device="meta")
        state = {"weight_ih": ih, "weight_hh": hh, "bias_ih": bias, "bias_hh": 0 * bias}
        self.load_state_dict({f"{key}_l0": x for key, x in state.items()}, assign=True)
        self.limit, self.is_time_major = node.options["cellClip"], node.options["timeMajor"]

    def forward(self, x: Batched, *_: Any, like: Tensor) -> list[Value]:  # type: ignore[override]
        order = [1, 0, 2] if self.is_time_major else [0, 1, 2]
        count, steps, _ = (x := x.transposed(order)).shape  # type: ignore[assignment]
        rows = x.held([1, 2]) if count == 1 else x.held([0, 1, 2]).flatten(0, 1)
        # A cell's state grows by less than 1 in a step.
        y = self._clipped(rows) if 0 < self.limit < steps else super().forward(rows)[0]
        y, axes = (y, [1, 2]) if count == 1 else (y.unflatten(0, (-1, count)), [0, 1, 2])
        return [x.like(y, axes).transposed(order)]

    def _clipped(self, x: Tensor) -> Tensor:
        state: Any = self
        h, c, outputs = None, None, list[Tensor]()
        for gates in F.linear(x, state.weight_ih_l0, state.bias_ih_l0).unbind(1):
            gates = (
                gates if h is None else gates + F.linear(h, state.weight_hh_l0, state.bias_hh_l0)
            )
            i, f, g, o = gates.chunk(4, 1)
            new = i.sigmoid() * g.tanh()
            c = (new if c is None else f.sigmoid() * c + new).clamp(-self.limit, self.limit)
            outputs.append(h := o.sigmoid() * c.tanh())
        return torch.stack(outputs, 1)
