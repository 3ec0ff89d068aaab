"""LiteRT's generated schema, and reading and packing a model with it."""

import json
import struct
from pathlib import Path
from typing import Any

from bittrue.backends.protocol import RuntimeFailure, require_file, required

schema = required("ai_edge_litert.schema_py_generated", "A .tflite file", "litert")
flatbuffers = required("flatbuffers", "A .tflite file", "litert")
INDEX_KEY = "bittrue.index"  # the shape and the order of axes that each tensor has in PyTorch
KINDS = {code: name for name, code in vars(schema.BuiltinOperator).items() if name[0] != "_"}
_ALIGNMENT = 16


class _Builder(flatbuffers.Builder):  # type: ignore[name-defined]
    """The schema's own packing aligns no data, which vector kernels and int64 biases need.

    It also repeats equal vectors, of which the zero points take 16 bytes for each channel.
    """

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._vectors: dict[tuple[str, bytes], int] = {}

    def CreateNumpyVector(self, array: Any) -> Any:
        if array.dtype == "uint8":
            self.Prep(_ALIGNMENT, array.nbytes)
            return super().CreateNumpyVector(array)
        if (key := (array.dtype.str, array.tobytes())) not in self._vectors:
            self._vectors[key] = super().CreateNumpyVector(array)
        return self._vectors[key]


def packed(model: Any) -> bytes:
    builder = _Builder(sum(len(b.data) for b in model.buffers if b.data is not None))
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def unpacked(path: Path) -> Any:
    require_file(path)
    data = path.read_bytes()
    try:
        if schema.Model.ModelBufferHasIdentifier(data, 0):
            return _checked(schema.ModelT.InitFromPackedBuf(data, 0))
    except (struct.error, ValueError, TypeError, IndexError, AttributeError):
        pass
    raise RuntimeFailure.of(repr(str(path)), "is no whole LiteRT file", "Export it again.")


def _checked(model: Any) -> Any:
    """Zeros in place of a part of the file are read as missing fields. This raises on those."""
    graph = model.subgraphs[0]
    used = [*graph.inputs, *graph.outputs]
    for op in graph.operators:
        used += [*op.inputs, *op.outputs] * bool(kind_of(model, op))
    for tensor in (graph.tensors[index] for index in used):
        tensor.name.decode(), len(tensor.shape), model.buffers[tensor.buffer]
    entries(model)
    return model


def entries(model: Any) -> dict[str, str]:
    found = {
        entry.name.decode(): model.buffers[entry.buffer].data for entry in model.metadata or ()
    }
    return {
        key: bytes(b"" if x is None else x).decode(errors="replace") for key, x in found.items()
    }


def kind_of(model: Any, operator: Any) -> str:
    code = model.operatorCodes[operator.opcodeIndex]
    return KINDS.get(max(code.builtinCode, code.deprecatedBuiltinCode), "CUSTOM")


def layers_in(model: Any) -> dict[str, str]:
    """The layer that each tensor belongs to, by the tensor's name."""
    names = [tensor.name.decode() for tensor in model.subgraphs[0].tensors]
    found = {name: name.partition(";")[0] for name in names}
    for result, (index, *_) in reversed(json.loads(entries(model)[INDEX_KEY])[2].items()):
        if "/return/" not in result:  # the file's outputs have names of their own
            found[names[index]] = result.rpartition("/")[0]
    return found
