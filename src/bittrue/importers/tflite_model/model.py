"""The module that runs a file's operators in order."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bittrue.capture.calls import BATCH
from bittrue.capture.imported import FileScale, Imported, Input
from bittrue.capture.naming import unique
from bittrue.errors import QuantizationError, first_line
from bittrue.importers.onnx_model.operators.table import Unsupported
from bittrue.importers.tflite_model.nodes import Holder, Lstm, Operation, Tied
from bittrue.importers.tflite_model.operators import CONVERTERS
from bittrue.importers.tflite_model.operators.moves import on_image
from bittrue.importers.tflite_model.patterns import simplified
from bittrue.importers.tflite_model.reading import Graph, Node, Variable, damaged
from bittrue.importers.tflite_model.values import Batched, Known, Value
from bittrue.ir.values import last_reads

_MOST_UNROLLED = 50_000  # operators, in all of a file's loops
_MOST_ELEMENTS = 2**26  # of the inputs that it is tried on
_FAULTS = RuntimeError, ValueError, TypeError, LookupError, ArithmeticError, AttributeError


class Refused(QuantizationError):
    """The file is sound, and has what bittrue cannot compute."""

    @classmethod
    def of(cls, place: str, node: Node, what: Exception) -> "Refused":
        return cls(
            f"{place} has an operator that bittrue cannot compute: {node.name!r} has {what}. "
            "Convert the model again without that layer, and run it in your application."
        )


class Body(Holder):
    """A graph. Its operators are submodules, and it holds the constants that it returns."""

    def build(self, graphs: Sequence[Graph], index: int, place: str) -> "Body":
        graph, tied = graphs[index], Tied()
        self.nodes = [replace(node, options={}) for node in graph.nodes]
        self.sources, self.results = graph.inputs, graph.outputs
        reads: Any = [[i for i in node.inputs if i is not None] for node in graph.nodes]
        self.last_reads = last_reads(reads, graph.outputs)  # type: ignore[arg-type]
        for position, result in enumerate(graph.outputs):
            if (data := graph.variables[result].data) is not None:
                self.hold(position, data, f"constant_{position}")
        for node in graph.nodes:
            try:
                if node.kind == "WHILE" and index:
                    raise Unsupported("another loop around it")
                if node.kind == "WHILE":
                    self.add_module(node.name, Loop(node, graphs, place))
                elif node.kind in CONVERTERS:
                    self.add_module(node.name, Operation(node, graph.variables, tied))
                else:
                    self.add_module(node.name, Lstm(node, graph.variables))
            except Unsupported as error:
                raise Refused.of(place, node, error) from None
        return self

    def run(self, inputs: Sequence[Value | None], like: Tensor) -> list[Value]:
        values: dict[Any, Any] = dict(zip(self.sources, inputs, strict=True))
        for node, dead in zip(self.nodes, self.last_reads, strict=True):
            try:
                results = getattr(self, node.name)(*map(values.get, node.inputs), like=like)
                values.update(zip(node.outputs, results, strict=True))
            except Unsupported as error:
                raise Refused.of("The LiteRT model", node, error) from None
            except _FAULTS as error:
                raise QuantizationError(
                    f"The LiteRT operator {node.name!r} fails: {first_line(error)}. Check the "
                    "inputs' shapes and types against the file's."
                ) from error
            for key in dead:
                values.pop(key, None)
        pairs = enumerate(self.results)
        return [self.constant(at) if at in self.held else values[key] for at, key in pairs]


class Loop(Holder):
    """WHILE, which is how Keras writes a recurrent layer. It is unrolled."""

    def __init__(self, node: Node, graphs: Sequence[Graph], place: str) -> None:
        super().__init__()
        parts = [node.options[f"{part}SubgraphIndex"] for part in ("cond", "body")]
        if min(parts) < 1:
            raise Unsupported("the whole model as its step")
        loops = sum(other.kind == "WHILE" for other in graphs[0].nodes)
        self.most = _MOST_UNROLLED // loops // sum(1 + len(graphs[at].nodes) for at in parts)
        if not self.most:
            raise _too_long()
        self.test, self.step = (Body().build(graphs, at, place) for at in parts)
        for position, index in enumerate(node.inputs):
            if index is not None and (data := graphs[0].variables[index].data) is not None:
                self.hold(position, data, f"constant_{position}")

    def forward(self, *given: Value, like: Tensor) -> list[Value]:
        state = [self.constant(at) if at in self.held else x for at, x in enumerate(given)]
        for _ in range(self.most):
            if not isinstance(truth := self.test.run(state, like)[0], Known):
                raise Unsupported("a number of steps that depends on the input's values")
            if not truth.array.all():
                return state
            state = self.step.run(state, like)
        raise _too_long()


def _too_long() -> Unsupported:
    return Unsupported(f"more steps than fit into {_MOST_UNROLLED:,} operators, once unrolled")


class TfliteModel(Imported, Body):
    like: Tensor  # follows the module's device and type

    def __init__(self, graphs: Sequence[Graph], place: str) -> None:
        super().__init__()
        try:
            self.build(graphs := list(map(simplified, graphs)), 0, place)
        except _FAULTS as error:
            raise damaged(place, first_line(error)) from error
        self.register_buffer("like", torch.empty(0), persistent=False)
        graph, taken = graphs[0], set[str]()
        self.stored = [graph.variables[index] for index in graph.inputs]
        returned = [graph.variables[index] for index in graph.outputs]
        self.is_batched = bool(self.stored) and all(
            x.shape[:1] in ((1,), (-1,)) for x in (*self.stored, *returned)
        )
        self.inputs = [self._input(x, unique(x.name or "input", taken)) for x in self.stored]
        self.output_names = [y.name or "output" for y in returned]
        self.axes = {x.name: {0: BATCH} if self.is_batched else {} for x in self.inputs}
        self.file_scales = _scales(graph, [x.name for x in self.inputs])
        if not self.is_batched and self.stored and self.stored[0].shape[:1] == (1,):
            self.fixed_batch = 1

    def _input(self, x: Variable, name: str) -> Input:
        shape: list[int | str] = ["any" if n < 0 else n for n in x.shape]
        dtype = torch.float32 if x.scale or x.dtype.kind == "f" else getattr(torch, x.dtype.name)
        return Input(name, dtype, (BATCH, *shape[1:]) if self.is_batched else tuple(shape))

    def _entered(self, x: Tensor, about: Input, stored: Variable) -> Batched:
        shape = about.shape or ()
        if x.dim() != len(shape) or any(
            isinstance(n, int) and n != size for n, size in zip(shape, x.shape, strict=True)
        ):
            raise QuantizationError(
                f"The LiteRT model takes {about.name!r} with the shape {shape}, and the input has "
                f"{tuple(x.shape)}. Give that shape; its images have their channels last."
            )
        if stored.scale and not x.is_floating_point():  # codes, as the file itself takes them
            x = (x.to(self.like.dtype) - stored.zero_point) * stored.scale[0]
        if about.dtype.is_floating_point and x.dtype != self.like.dtype:
            x = x.to(self.like.dtype)
        # A file for fixed shapes counts as one sample.
        y = Batched.of(x if self.is_batched else x[None], range(self.is_batched, x.dim()), x.dim())
        # Scales and shifts ahead of the first layer then have their channels where it has them.
        is_image = x.dim() == 4 and x.shape[3] <= 4 < x.shape[1] and y.shape[0] == 1
        return on_image(y, lambda image: image) if is_image and x.is_floating_point() else y

    def computed(self, *given: Tensor) -> Any:
        inputs = list(map(self._entered, given, self.inputs, self.stored))
        results = []
        for y in (y.lifted(self.like) for y in self.run(inputs, self.like)):
            tensor = y.held(range(self.is_batched, len(y.shape)))
            if self.is_batched and y.is_shared:
                tensor = tensor.expand(given[0].shape[0], *tensor.shape[1:])
            results.append(tensor if self.is_batched else tensor[0])
        return results[0] if len(results) == 1 else tuple(results)

    @torch.no_grad()
    def try_out(self, place: str) -> None:
        """Raise now what would be raised at the first call, if the file gives the inputs' sizes."""
        shapes: list[Any] = [[1 if n == BATCH else n for n in x.shape or ()] for x in self.inputs]
        if any("any" in x for x in shapes) or sum(map(math.prod, shapes)) > _MOST_ELEMENTS:
            return
        try:
            self(*(torch.zeros(n, dtype=x.dtype) for n, x in zip(shapes, self.inputs, strict=True)))
        except Refused as error:
            raise Refused(str(error).replace("The LiteRT model", place)) from None
        except (QuantizationError, *_FAULTS) as error:
            raise damaged(place, first_line(error).partition(". Check")[0]) from error


def _scales(graph: Graph, input_names: list[str]) -> list[FileScale]:
    def scale(x: Variable, owner: str, part: Any) -> list[FileScale]:
        if not x.scale or x.dtype.itemsize > 2:
            return []
        bits, offset = 8 * x.dtype.itemsize, int(np.iinfo(x.dtype).min) - x.zero_point
        return [FileScale(owner, part, bits, x.scale, offset)]

    found, variables = list[FileScale](), graph.variables
    names = dict(zip(graph.inputs, input_names, strict=True))
    for node in graph.nodes:
        if node.kind == "QUANTIZE" and node.inputs[0] in names:
            names[node.outputs[0]] = names.pop(node.inputs[0] or 0)
        elif node.kind in CONVERTERS:
            found += scale(variables[node.outputs[0]], node.name, "output")
            for position, index in enumerate(node.inputs):
                if index is not None and CONVERTERS[node.kind].name_of(position) == "weight":
                    found += scale(variables[index], node.name, "weight")
    entries = (x for index, name in names.items() for x in scale(variables[index], name, "input"))
    return [*entries, *found]
