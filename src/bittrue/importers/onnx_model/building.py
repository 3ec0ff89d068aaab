"""From a graph to modules: one for each node, under the node's own name."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.convenience import get_const_tensor
from torch import Tensor, nn

from bittrue.capture.calls import BATCH
from bittrue.capture.imported import FileScale, Input
from bittrue.capture.naming import unique
from bittrue.errors import QuantizationError, first_line
from bittrue.importers.onnx_model import recurrent
from bittrue.importers.onnx_model.constants import Constants, attributes_of
from bittrue.importers.onnx_model.dequantizing import GRID
from bittrue.importers.onnx_model.known import Known
from bittrue.importers.onnx_model.model import Body, OnnxModel, Step
from bittrue.importers.onnx_model.nodes import BatchNorm, Operation, as_tensor
from bittrue.importers.onnx_model.operators import CONVERTERS
from bittrue.importers.onnx_model.operators.table import Place, Unsupported, torch_type
from bittrue.importers.onnx_model.parts import Passed
from bittrue.importers.onnx_model.passing import Flow, Part
from bittrue.importers.onnx_model.reading import damaged, is_known, opset_of
from bittrue.ir.values import last_reads

Values = list[ir.Value | None]
_MOST_DOTS = 32  # each is a level of modules
_WEIGHTS = {"Conv": 1, "Gemm": 1, "bittrue.Linear": 1, "bittrue.Embedding": 0}  # their positions
_SHAPES = {"Reshape": 1, "Resize": 3}  # the positions of shapes that start with the batch


class Builder:
    def __init__(self, model: ir.Model, place: str, passed: set[ir.Node], flow: Flow) -> None:
        self._model, self._order = model, flow.in_order(passed) if passed else list(model.graph)
        self._passed_nodes = passed
        self._graph, self._opset, self._place = model.graph, opset_of(model), place
        self._scales = [
            x for value in model.graph.inputs for x in _scale(value, value.name, "input")
        ]
        self._constants, self._parameters = Constants(), dict[int, nn.Parameter]()
        self._keys = {x: key for key, x in enumerate(self._graph.inputs)}
        self._from_inputs = set(self._graph.inputs)
        self._modules, self._paths = dict[str, nn.Module](), set[str]()
        # The nodes that it cannot build. One inside a branch counts for the outermost If.
        self.problems: list[tuple[ir.Node, tuple[str, str, Exception]]] = []

    def model(self) -> OnnxModel | None:
        """None if there are `problems`."""
        graph = self._graph
        inputs = [self._input(x) for x in graph.inputs]
        weights = [x.const_value for x in graph.initializers.values() if x.const_value is not None]
        try:
            largest = max(weights, key=lambda x: x.size * x.dtype.is_floating_point(), default=None)
            is_half = largest is not None and largest.dtype.name.endswith("FLOAT16")
            dtype = torch_type(largest.dtype) if largest and is_half else torch.float32
            model = OnnxModel(inputs, [f"{y.name}" for y in graph.outputs], dtype)
            self._reserved = {
                *dir(model),
                *dir(recurrent.LSTM(1, 1, device="meta")),
                "held",
                "kind",
            }
            model.body = self._body(graph, self._order)
        except (KeyError, ValueError, IndexError, RuntimeError, TypeError, Unsupported) as error:
            raise damaged(self._place, first_line(error)) from error
        if self.problems:
            return None
        for path in sorted(self._modules, key=lambda path: path.count(".")):
            _attach(model, path, self._modules[path])
        model.axes, model.file_scales = _dynamic_axes(inputs), self._scales
        return model

    def _input(self, x: ir.Value) -> Input:
        try:
            if not isinstance(x.type, ir.TensorType):
                raise Unsupported("a type that is no tensor's")
            dtype = torch_type(x.type.dtype)
        except Unsupported as error:
            raise QuantizationError(
                f"{self._place} has an input {x.name!r} with {error}, which bittrue cannot "
                "compute with. Export the model with tensors of floats or signed integers."
            ) from None
        sizes: list[Any] = [getattr(size, "value", size) for size in x.shape or ()]
        shape = [f"axis{a}" if n is None or n == -1 else n for a, n in enumerate(sizes)]
        return Input(f"{x.name}", dtype, None if x.shape is None else tuple(shape))

    def _body(self, graph: ir.Graph, order: Iterable[ir.Node | Part]) -> Body:
        steps, absorbed = list[Step](), set()
        for node in order:
            if isinstance(node, Part):
                steps.append(self._passed(node))
                continue
            if node in absorbed or node.op_type == "Constant":
                continue
            known = len(self.problems)
            try:
                if not is_known(node):
                    raise Unsupported("no counterpart in PyTorch")
                layer = self._constants.as_layer(node, self._passed_nodes)
                kind, inputs, last = layer or (node.op_type, list(node.inputs), node)
                absorbed.add(last)
                steps += self._steps(node, kind, inputs, list(last.outputs))
            except Unsupported as error:
                kind = f"{node.domain}.{node.op_type}".lstrip(".")
                self.problems.append((node, (node.name or node.op_type, kind, error)))
                self._made(node.outputs)
            self.problems[known:] = [(node, problem) for _, problem in self.problems[known:]]
        returned = [self._computed(y, steps) for y in graph.outputs]
        reads: list[Any] = [[key for key in _reads(step) if key is not None] for step in steps]
        dead: Any = last_reads(reads, returned)  # type: ignore[arg-type]
        own = {key for step in steps for key in step.outputs}
        pairs = zip(steps, dead, strict=True)
        steps = [replace(s, last_reads=tuple(k for k in keys if k in own)) for s, keys in pairs]
        return Body(tuple(steps), tuple(returned))

    def _passed(self, part: Part) -> Step:
        given = [x for x in part.inputs if get_const_tensor(x) is None]
        first = next(node for node in part.nodes if node in self._passed_nodes)
        module = Passed(part, self._model, self._constants.of)
        path = self._add(first.name or first.op_type, module)
        self._from_inputs.update(part.outputs)
        keys = tuple(self._keys[x] for x in given)
        return Step(path, "passed through", keys, self._made(part.outputs))

    def _made(self, values: Any) -> tuple[int, ...]:
        return tuple(self._keys.setdefault(value, len(self._keys)) for value in values)

    def _computed(self, value: ir.Value, steps: list[Step]) -> int:
        """The value's key. A constant gets a step that gives it."""
        if self._constants.of(value) is None:
            if value not in self._keys:
                raise ValueError(f"nothing computes {value.name!r}")
            return self._keys[value]
        module = self._operation("Identity", {}, [value], 1)
        keys = self._made([ir.Value()])
        steps.append(Step(self._add(value.name or "constant", module), "Identity", (), keys))
        return keys[0]

    def _steps(
        self, node: ir.Node, kind: str, inputs: Values, outputs: list[ir.Value]
    ) -> list[Step]:
        while inputs and inputs[-1] is None:
            inputs.pop()
        while len(outputs) > 1 and kind != "Split" and not _is_read(outputs[-1]):
            outputs.pop()
        steps: list[Step] = []
        given, branches = [x for x in inputs if self._constants.of(x) is None], ()
        attributes = {} if kind.startswith("bittrue.") else attributes_of(node)
        module: nn.Module
        if kind == "If":
            graphs = attributes["then_branch"], attributes["else_branch"]
            branches = tuple(self._body(g, g) for g in graphs)  # type: ignore[assignment]
            module = self._operation("Identity", {}, inputs, 1)
        elif kind in recurrent.KINDS:
            weights = [self._constants.of(x) for x in [*inputs, None][1:4]]
            module = recurrent.recurrent(kind, attributes, [x is not None for x in inputs], weights)
            given = [x for i, x in enumerate(inputs) if i not in recurrent.WEIGHTS]
        else:
            _check(kind, attributes, inputs, len(outputs))
            module = self._operation(kind, attributes, inputs, len(outputs))
            if self._constants.can_fold(node):
                self._fold(module, given, inputs[0], outputs[0])
                return []
            if kind == "BatchNormalization" and given == inputs[:1]:
                module = _batch_norm(module, attributes)
        if not self._from_inputs.isdisjoint(given) or branches:
            self._from_inputs.update(outputs * (kind not in ("Shape", "Size")))
        keys = tuple(None if x is None else self._computed(x, steps) for x in given)
        path = self._add(node.name or f"{node.op_type}_{len(self._modules)}", module)
        self._scales += _scale(outputs[0], path, "output")
        if kind in _WEIGHTS and (weight := inputs[_WEIGHTS[kind]]) is not None:
            rows = 1 - attributes.get("transB", 0) if kind == "Gemm" else 0
            if weight.meta.get("axis") in (None, rows, rows - 2):
                self._scales += _scale(weight, path, "weight")
        return [*steps, Step(path, node.op_type, keys, self._made(outputs), branches)]

    def _fold(self, module: Operation, absent: Values, source: Any, result: ir.Value) -> None:
        place = Place(torch.device("cpu"), torch.float32, torch.float32)
        value = self._constants[source]
        if module.kind != "Identity":
            with torch.no_grad():
                value = as_tensor(module(*absent, place=place), place).detach().contiguous()
        self._constants[result] = value
        if module.kind == "Identity" and value.dim() < 2:
            # PyTorch's exporter stores equal tensors once, such as the ones of all fresh norms.
            self._constants[result] = value.clone()

    def _operation(
        self, kind: str, attributes: dict[str, Any], inputs: Values, count: int
    ) -> Operation:
        module = Operation(kind, attributes, {"opset": self._opset, "outputs": count})
        converter = CONVERTERS[kind]
        follows = not self._from_inputs.isdisjoint(inputs)
        for position, value in enumerate(inputs):
            if (tensor := self._constants.of(value)) is None:
                continue
            name = converter.name_of(position)
            term = kind in ("Add", "Mul") and tensor.dim() == 1 and len(tensor) > 1
            trained = tensor.is_floating_point() and (
                name in converter.weights or (term and follows)
            )
            attribute = ("bias" if kind == "Add" else "weight") if term else name
            attribute += f"_{position}" * (hasattr(module, attribute) or name in ("xs", "others"))
            small = Known.if_small(tensor)
            if name in converter.plain:
                module.held[position] = Known.of(tensor.tolist(), tensor.dtype)
            elif trained:
                parameter = self._parameters.setdefault(id(tensor), nn.Parameter(tensor))
                module.register_parameter(attribute, parameter)
            elif small and not name.startswith("running"):
                module.held[position] = small
            else:
                module.register_buffer(attribute, tensor)
            module.held.setdefault(position, attribute)
            if follows and _is_per_sample(kind, position, tensor, attributes):
                module.per_sample += (position,)
        return module

    def _add(self, name: str, module: nn.Module) -> str:
        parts = name.split(".", _MOST_DOTS)
        parts = [
            part.replace(".", "_") + "_" * (not part or part in self._reserved) for part in parts
        ]
        path = unique(".".join(parts), self._paths)
        self._modules[path] = module
        return path


def _scale(value: ir.Value, owner: Any, part: Any) -> list[FileScale]:
    grid = value.meta.get(GRID)
    return [FileScale(owner, part, *grid)] if grid and grid[0] <= 16 else []


def _is_read(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def _reads(step: Step) -> list[int | None]:
    inside = (key for body in step.branches for s in body.steps for key in _reads(s))
    return [*step.inputs, *inside, *(key for body in step.branches for key in body.outputs)]


def _check(kind: str, attributes: dict[str, Any], inputs: Values, outputs: int) -> None:
    converter = CONVERTERS[kind]
    parameters = converter.signature.parameters
    for name, value in attributes.items():
        if name not in parameters or value not in converter.only.get(name, (value,)):
            raise Unsupported(f"{name}={value!r:.80}")
    if outputs > converter.most_outputs:
        raise Unsupported(f"{outputs} outputs")
    context = dict.fromkeys(parameters.keys() & {"opset", "outputs", "place"})
    try:
        converter.signature.bind(*inputs, **attributes, **context)
    except TypeError as error:
        raise Unsupported(f"{len(inputs)} inputs ({error})") from None
    if kind == "Cast":
        torch_type(attributes["to"])


def _is_per_sample(kind: str, position: int, tensor: Tensor, attributes: dict[str, Any]) -> bool:
    if kind == "Concat":
        return tensor.dim() > 1 and len(tensor) == 1 and attributes["axis"] % tensor.dim() > 0
    is_shape = _SHAPES.get(kind) == position and "axes" not in attributes
    return is_shape and tensor.dim() == 1 and tensor.numel() > 0 and int(tensor[0]) > 0


def _batch_norm(held: nn.Module, attributes: dict[str, Any]) -> nn.Module:
    state = {key: value.clone() for key, value in held.state_dict().items()}
    epsilon, momentum = attributes.get("epsilon", 1e-5), attributes.get("momentum", 0.9)
    module = BatchNorm(len(state["running_var"]), epsilon, 1 - momentum)
    module.load_state_dict(state | {"num_batches_tracked": torch.tensor(0)}, assign=True)
    return module


def _attach(parent: nn.Module, path: str, module: nn.Module) -> None:
    *outer, last = path.split(".")
    for name in outer:
        if not hasattr(parent, name):
            parent.add_module(name, nn.Module())
        parent = getattr(parent, name)
    parent.add_module(last, module)


def _dynamic_axes(inputs: list[Input]) -> dict[str, dict[int, str]]:
    """The batch is the axis that is called so, or else the first."""
    names = [n for x in inputs for n in x.shape or () if isinstance(n, str)]
    first = next((x.shape[0] for x in inputs if x.shape), None)
    batch = next((name for name in names if BATCH in name.lower()), first)
    found = {}
    for x in inputs:
        own = {
            a: BATCH if n == batch else n for a, n in enumerate(x.shape or ()) if isinstance(n, str)
        }
        # A recurrent state has its batch second, and a file need not name it.
        is_state = own == {1: "axis1"} and len(x.shape or ()) == 3 and isinstance(batch, str)
        found[x.name] = {0: BATCH} if x.shape is None else {1: BATCH} if is_state else own
    return found
