"""From the names of ONNX tensors, ours or those of PyTorch's exporters, to the graph's nodes."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from bittrue.graph.nodes import Graph
from bittrue.importers.prepared_names import prepared_nodes

_OPS = {
    "Conv": "conv[123]d", "ConvTranspose": "conv_transpose.d", "Gemm": "linear",
    "MatMul": "linear|matmul|b?mm", "Concat": "cat", "Clip": "hardtanh|relu6|clamp.*",
    "BatchNormalization": "batch_norm", "LayerNormalization": "layer_norm", "MaxPool": "max_pool.d",
    "GlobalAveragePool": ".*avg_pool.d", "AveragePool": ".*avg_pool.d", "LeakyRelu": "leaky_relu",
    "ReduceMean": "mean|adaptive_avg_pool.d", "Resize": "_?upsample.*", "Softmax": "_?softmax",
    "Reshape": "reshape|flatten", "Flatten": "reshape|flatten", "Transpose": "permute|transpose",
}  # fmt: skip
_TRACED = re.compile(r"/(?P<scope>.*?)/?(?P<op>[A-Z]\w*?)(_(?P<ordinal>\d+))?(_output_\d+)?")
_TRACED_INPUT = re.compile(r"(t|input|tensor|x)(\.\d+)?|onnx::\w+_0")
CONSTANT = ""  # stands for a tensor of the file that is no activation
DROPPED = "/"  # and this for the result of a pool over one position, which capture leaves out


def _module_path(scope: str) -> str:
    """The tracer writes layer1.0.conv1 as layer1/layer1.0/conv1."""
    path, last = "", None
    for part in scope.split("/"):
        repeated = last is not None and part.startswith(f"{last}.")
        path += part[len(last or "") :] if repeated else f".{part}"
        last = part
    return path.strip(".")


class TensorNames:
    def __init__(self, graph: Graph, model_file: Path | None) -> None:
        self._graph = graph
        self._by_module: dict[str, list[str]] = defaultdict(list)
        for node in graph:
            if node.is_float and node.op != "input" and node.name not in graph.constants:
                self._by_module[node.module].append(node.name)
        self._known = dict(zip(graph.output_names, graph.outputs, strict=True))
        self._known |= {name: name for name in graph.inputs}
        if model_file is not None and model_file.is_file():
            self._read(model_file)

    def _add_prepared(self, paths: Iterable[str]) -> None:
        unknown = [path for path in paths if path not in self._by_module]
        for path, node in prepared_nodes(self._graph, unknown).items():
            self._by_module[path], self._known[path] = [node], node

    def _node(self, module: str, kind: str, ordinal: int) -> str | None:
        # The second call of a module `relu` is traced as `relu_1`.
        if module not in self._by_module and (again := re.fullmatch(r"(.+)_(\d+)", module)):
            return self._node(again[1], kind, int(again[2]))
        names, pattern = self._by_module.get(module, []), _OPS.get(kind, re.escape(kind.lower()))
        alike = [name for name in names if re.fullmatch(pattern, self._graph[name].op)]
        # A layer that is one node here can be several there, as a matrix product and a sum.
        candidates = alike or names * (len(names) == 1)
        return candidates[ordinal] if ordinal < len(candidates) else None

    def _read(self, file: Path) -> None:
        try:
            model = onnx.load(file, format="protobuf", load_external_data=False)
        except (DecodeError, OSError):
            return  # the names themselves may be enough
        graph = model.graph
        constants = {tensor.name for tensor in graph.initializer}
        inputs = [value.name for value in graph.input if value.name not in constants]
        if model.producer_name != "bittrue":
            self._locate(graph, constants)
        if (len(inputs), len(graph.output)) == (len(self._graph.inputs), len(self._graph.outputs)):
            self._known |= dict(zip(inputs, self._graph.inputs, strict=True))
            self._known |= {
                v.name: n for v, n in zip(graph.output, self._graph.outputs, strict=True)
            }

    def _locate(self, graph: onnx.GraphProto, constants: set[str]) -> None:
        located, counts = [], Counter[tuple[str, str]]()
        for node in graph.node:
            if constants.issuperset(filter(None, node.input)):
                constants.update(node.output)
                continue
            module = re.split("#", node.name)[0]
            if traced := _TRACED.fullmatch(node.name):
                module = _module_path(traced["scope"].removesuffix("/marked_module"))
            for entry in node.metadata_props:
                if entry.key == "pkg.torch.onnx.name_scopes":
                    module = ["", *re.findall("'(.*?)'", entry.value)][-2:][0]
            located.append((node, module))
        self._add_prepared(module for _, module in located)
        for node, module in located:
            if found := self._node(module, node.op_type, counts[module, node.op_type]):
                self._known[node.output[0]] = found
            elif node.op_type == "GlobalAveragePool" and module not in self._by_module:
                self._known[node.output[0]] = DROPPED
            counts[module, node.op_type] += 1
        self._known |= dict.fromkeys(constants, CONSTANT)

    def resolve(self, names: Sequence[str]) -> dict[str, str]:
        """The node for each tensor, or module from `prepare_model`, that has one."""
        scopes = (_module_path(t["scope"]) for t in map(_TRACED.fullmatch, names) if t)
        self._add_prepared([*names, *scopes])
        found, rest = {}, []
        for name in names:
            traced = _TRACED.fullmatch(name)
            if name in self._known:
                found[name] = self._known[name]
            elif traced and traced["op"] == "Constant":
                found[name] = CONSTANT
            elif traced and (
                node := self._node(
                    _module_path(traced["scope"]), traced["op"], int(traced["ordinal"] or 0)
                )
            ):
                found[name] = node
            else:
                rest.append(name)
        # The tracer numbers a model's outputs, and names its inputs after an argument.
        for nodes, pattern in ((self._graph.inputs, _TRACED_INPUT), (self._graph.outputs, r"\d+")):
            fitting = [name for name in rest if re.fullmatch(pattern, name)]
            if len(fitting) == len(nodes) == 1 and nodes[0] not in found.values():
                found[fitting[0]] = nodes[0]
        return found
