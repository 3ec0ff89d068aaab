"""Reading a .tflite file into graphs of plain data, whose constants are real values."""

import math
import struct
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from bittrue.backends.litert.flatbuffer import kind_of, schema
from bittrue.errors import QuantizationError, first_line
from bittrue.files.keras import refuse_keras
from bittrue.importers.tflite_model.operators import CONVERTERS

MAX_NODES = 200_000  # operators and tensors
_STRUCTURE = {"WHILE", "UNIDIRECTIONAL_SEQUENCE_LSTM"}
_TYPES = {
    getattr(schema.TensorType, name.upper()): np.dtype("int8" if name == "int4" else name)
    for name in "float16 float32 float64 int4 int8 int16 int32 int64 uint8 bool complex64".split()  # noqa: SIM905
}


@dataclass(frozen=True)
class Variable:
    """One of the file's tensors."""

    name: str
    shape: tuple[int, ...]  # with -1 for a size that varies
    dtype: np.dtype  # as it is stored
    scale: tuple[float, ...] = ()
    zero_point: int = 0
    data: np.ndarray | None = None
    is_state: bool = False


@dataclass(frozen=True)
class Node:
    name: str
    kind: str
    inputs: tuple[int | None, ...]
    outputs: tuple[int, ...]
    options: dict[str, Any] = field(default_factory=dict)  # by the names in the schema


@dataclass(frozen=True)
class Graph:
    variables: list[Variable]
    nodes: list[Node]
    inputs: list[int]
    outputs: list[int]


def damaged(place: str, cause: str) -> QuantizationError:
    return QuantizationError(
        f"{place} is truncated, damaged or not a LiteRT model ({cause}). Copy or convert it again."
    )


def read(file: Path, place: str) -> list[Graph]:
    """The first is the model's, and its loops call the others."""
    data = _bytes(file, place)
    try:
        if not schema.Model.ModelBufferHasIdentifier(data, 0):
            raise ValueError("it lacks the mark TFL3")
        _check_size(schema.Model.GetRootAs(data), place)
        model = schema.ModelT.InitFromPackedBuf(data, 0)
        _check_operators(model, place)
        graphs = [_graph(model, graph, data) for graph in model.subgraphs]
        return [_named(graphs[0], model, place), *graphs[1:]]
    except QuantizationError:
        raise
    except (struct.error, ValueError, TypeError, LookupError, AttributeError) as error:
        raise damaged(place, first_line(error)) from error


def _bytes(file: Path, place: str) -> bytes:
    refuse_keras(file)
    try:
        return file.read_bytes()
    except OSError as error:
        raise QuantizationError(
            f"{place} cannot be read ({error.strerror}). Check the path."
        ) from error


def _check_size(model: Any, place: str) -> None:
    """Entries may share their bytes, so a small file can list billions."""
    total = 0
    for graph in map(model.Subgraphs, range(model.SubgraphsLength())):
        if (total := total + 1 + graph.OperatorsLength() + graph.TensorsLength()) > MAX_NODES:
            raise QuantizationError(
                f"{place} lists over {MAX_NODES:,} operators and tensors. If it is not damaged, "
                "convert the model in parts."
            )


def _check_operators(model: Any, place: str) -> None:
    unknown: Counter[str] = Counter()
    for op in (op for graph in model.subgraphs for op in graph.operators or ()):
        if (kind := kind_of(model, op)) not in CONVERTERS.keys() | _STRUCTURE:
            custom = model.operatorCodes[op.opcodeIndex].customCode
            unknown[ascii(custom.decode()[:80])[1:-1] if custom else kind] += 1
    if not unknown:
        return
    listed = ", ".join(kind + f" ({n} times)" * (n > 1) for kind, n in sorted(unknown.items()))
    is_compiled = unknown.keys() & {"ethos-u", "edgetpu-custom-op"}
    raise QuantizationError(
        f"{place} has operators that bittrue cannot read: {listed}. "
        + (
            "Give the file as it was before the device's compiler rewrote it."
            if is_compiled
            else "Convert the model again without those layers, and run them in your application."
        )
    )


def _graph(model: Any, graph: Any, data: bytes) -> Graph:
    variables = [_variable(t, model.buffers[t.buffer], data) for t in graph.tensors or ()]
    nodes, known = list[Node](), {*_numbers(graph.inputs)}
    known |= {i for i, x in enumerate(variables) if x.data is not None or x.is_state}
    for index, op in enumerate(graph.operators or ()):
        kind, inputs = kind_of(model, op), tuple(i if i >= 0 else None for i in _numbers(op.inputs))
        outputs, name = _numbers(op.outputs), f"{kind.lower()}_{index}"
        if not known.issuperset(i for i in inputs if i is not None):
            raise ValueError(f"{name} reads what nothing computes")
        if not outputs or not all(0 <= i < len(variables) and i not in known for i in outputs):
            raise ValueError(f"{name} has no result of its own")
        known.update(outputs)
        source = variables[inputs[0] or 0]
        if kind in ("QUANTIZE", "DEQUANTIZE") and source.data is not None:
            scale = variables[outputs[0]].scale or source.scale
            variables[outputs[0]] = replace(source, scale=scale)
            continue
        options = vars(op.builtinOptions or op.builtinOptions2 or schema.AbsOptionsT())
        options = {k: x.tolist() if isinstance(x, np.ndarray) else x for k, x in options.items()}
        nodes.append(Node(name, kind, inputs, outputs, options))
    if not (outputs := _numbers(graph.outputs)) or not known.issuperset(outputs):
        raise ValueError("nothing computes its outputs")
    return Graph(variables, nodes, list(_numbers(graph.inputs)), list(outputs))


def _numbers(array: Any) -> tuple[int, ...]:
    return () if array is None else tuple(map(int, array))


def _variable(tensor: Any, buffer: Any, file: bytes) -> Variable:
    name, shape = (tensor.name or b"").decode(), _numbers(tensor.shape)
    if tensor.type not in _TYPES:
        raise ValueError(f"the tensor {name[:80]!r} holds no numbers")
    dtype, about, data = _TYPES[tensor.type], tensor.quantization, buffer.data
    if buffer.offset > 1:  # in a large file, the weights follow the flatbuffer
        data = np.frombuffer(file, np.uint8, buffer.size, buffer.offset)
    is_scaled = about and about.scale is not None and len(about.scale) and dtype.kind in "iu"
    scale, zero = (about.scale, about.zeroPoint) if is_scaled else ((), None)
    zero = np.zeros(1, np.int64) if zero is None else zero
    if data is None or not len(data):
        shape, data = _numbers(tensor.shapeSignature) or shape, None
    elif tensor.type == schema.TensorType.INT4:
        halves = np.stack([data << 4, data], 1).view(np.int8) >> 4
        data = halves.ravel()[: math.prod(shape)].reshape(shape)
    else:
        data = data.view(dtype).reshape(shape)
    if data is not None and is_scaled:
        along = [-1 if axis == about.quantizedDimension else 1 for axis in range(data.ndim)]
        along = along if data.ndim > 1 else [-1] * data.ndim  # a bias may name its weight's axis
        data = (data - zero.reshape(along)) * np.asarray(scale, np.float64).reshape(along)
    if data is not None:
        data = np.array(data, np.float32 if data.dtype.kind == "f" else None)
    scales = tuple(map(float, scale))
    return Variable(name, shape, dtype, scales, int(zero[0]), data, tensor.isVariable)


def _named(graph: Graph, model: Any, place: str) -> Graph:
    """The inputs and the outputs take the names in the file's signature."""
    if len(signatures := model.signatureDefs or []) > 1:
        raise QuantizationError(
            f"{place} has {len(signatures)} signatures, and a module is one function. Convert the "
            "one that you need on its own."
        )
    for entry in (x for each in signatures for x in (*(each.inputs or ()), *each.outputs)):
        index = entry.tensorIndex
        graph.variables[index] = replace(graph.variables[index], name=entry.name.decode())
    return graph
