"""Running nodes in float, against the module that owns the parameters."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bittrue.graph.nodes import Graph, Node
from bittrue.ir.values import Ref, map_refs
from bittrue.numerics.device_constants import kept_copy


def state_of(model: nn.Module, path: str) -> Tensor:
    value: Any = model
    for part in path.split("."):
        value = getattr(value, part)
    return value


def evaluate(
    node: Node,
    read: Callable[[Ref], Any],
    model: nn.Module,
    device: torch.device,
    /,
    **replaced: Any,
) -> Any:
    if node.op == "state":
        return state_of(model, node.args["path"])
    if node.op == "literal":
        return kept_copy(node.args["value"], device)
    args = {k: replaced[k] if k in replaced else map_refs(v, read) for k, v in node.args.items()}
    return node.apply(args, device)


class Constants:
    """The values of a graph's constant nodes: float32, detached, computed when first read."""

    def __init__(self, graph: Graph, model: nn.Module, device: torch.device) -> None:
        self._graph, self._model, self.device = graph, model, device
        self._values: dict[str, Any] = {}

    def __call__(self, argument: Any) -> Any:
        return map_refs(argument, lambda ref: self.read(ref.name))

    def of(self, graph: Graph) -> "Constants":
        """Those of another capture of the same model."""
        same = graph.constants is self._graph.constants
        return self if same else Constants(graph, self._model, self.device)

    def on_cpu(self, argument: Any) -> Any:
        value = self(argument)
        return value.cpu() if isinstance(value, Tensor) else value

    def read(self, name: str) -> Any:
        if name not in self._values:
            node = self._graph[name]
            value = evaluate(node, self, self._model, self.device)
            if isinstance(value, Tensor):
                value = value.detach().to(self.device, node.dtype)
            self._values[name] = value
        return self._values[name]


# It is shown each node's result, and gives the value that the run goes on with.
Tap = Callable[[Node, Any], Any]


def as_captured(node: Node, value: Any) -> Any:
    """A parameter in the type that the graph expects, whatever the model has been converted to."""
    return value.to(node.dtype) if node.op == "state" else value


def detached(node: Node, value: Any) -> Any:
    """The same, and with no gradient."""
    return value.detach().to(node.dtype) if node.op == "state" else value


class FloatRun:
    """One pass over a graph. To watch or replace values, give a `tap`."""

    def __init__(
        self,
        graph: Graph,
        model: nn.Module,
        inputs: Sequence[Tensor],
        channels_last: bool = False,
        tap: Tap | None = None,
    ) -> None:
        """With `channels_last`, a CPU's convolutions take that layout, which is often faster."""
        self.graph, self.model, self.device = graph, model, inputs[0].device
        self._tap = tap
        self._channels_last = channels_last and self.device.type == "cpu"
        self.values: dict[str, Any] = dict(zip(graph.inputs, inputs, strict=True))

    def run(self) -> list[Any]:
        for node, dead in zip(self.graph, self.graph.dead_after, strict=True):
            self.advance(node)
            for name in dead:
                del self.values[name]
        outputs = [self.values[name] for name in self.graph.outputs]
        if self._channels_last:  # callers may use view()
            outputs = [y.contiguous() if isinstance(y, Tensor) else y for y in outputs]
        return outputs

    def advance(self, node: Node) -> None:
        value = self.values[node.name] if node.op == "input" else self.compute(node)
        value = self.result(node, value)
        self.values[node.name] = self._tap(node, value) if self._tap else value

    def compute(self, node: Node, /, **replaced: Any) -> Any:
        if self._channels_last and node.op == "conv2d":
            replaced["input"] = self.arranged(
                node, replaced.get("input", self.values[node.first.name])
            )
        return evaluate(
            node, lambda ref: self.values[ref.name], self.model, self.device, **replaced
        )

    def arranged(self, node: Node, x: Tensor) -> Tensor:
        """A convolution's input in the layout of this run."""
        if not (self._channels_last and node.op == "conv2d" and x.dim() == 4):
            return x
        # On AVX2, oneDNN writes out of bounds for the weight gradient of a strided 1x1 convolution
        # whose channels are last and fewer than 8.
        _, channels, *kernel = self.graph[node.args["weight"]].example
        if channels < 8 and kernel == [1, 1] and set(node.args["stride"]) != {1}:
            return x.contiguous()
        return x.contiguous(memory_format=torch.channels_last)

    def result(self, node: Node, value: Any) -> Any:
        return value
