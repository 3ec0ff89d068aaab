"""Nodes of a float file that pass through as they are: running them, and writing them again."""

import base64
import hashlib
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import torch
from torch import Tensor

from bittrue.backends.onnx.aten.fallback import inlined
from bittrue.backends.onnx.aten.table import translates
from bittrue.backends.onnx.writer import Writer, onnx_type
from bittrue.errors import QuantizationError, first_line
from bittrue.ir.composites import PASSED
from bittrue.ir.values import AtenCall

_IR_VERSION, _MOST_SESSIONS = 10, 8
_SESSIONS: dict[object, Any] = {}


def packed(graph: onnx.GraphProto, opsets: Mapping[str, int]) -> str:
    """Its inputs and outputs have no types yet. Its weights are its last inputs."""
    imports = [onnx.helper.make_opsetid(*pair) for pair in sorted(opsets.items())]
    model = onnx.ModelProto(graph=graph, opset_import=imports, ir_version=_IR_VERSION)
    return base64.b64encode(zlib.compress(model.SerializeToString(deterministic=True))).decode()


def _unpacked(text: str, forms: Sequence[tuple[torch.dtype, Sequence[Any]]]) -> onnx.ModelProto:
    model = onnx.load_from_string(zlib.decompress(base64.b64decode(text)))
    for entry, (dtype, shape) in zip(model.graph.input, forms, strict=True):
        kind = onnx.helper.np_dtype_to_tensor_dtype(torch.empty(0, dtype=dtype).numpy().dtype)
        entry.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind, list(shape)))
    return model


def session_for(model: onnx.ModelProto) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def _session(text: str, inputs: list[Tensor], weights: list[np.ndarray]) -> Any:
    """With its weights as constants, as in the file: the runtime then takes the same kernels."""
    forms = [(x.dtype, (None,) * x.dim()) for x in inputs]
    key = text, *forms, *(hashlib.sha1(w.data, usedforsecurity=False).digest() for w in weights)
    if (session := _SESSIONS.get(key)) is None:
        model = _unpacked(text, [*forms, *[(torch.float32, ())] * len(weights)])
        names = [entry.name for entry in model.graph.input[len(inputs) :]]
        model.graph.initializer.extend(map(onnx.numpy_helper.from_array, weights, names))
        del model.graph.input[len(inputs) :]
        if len(_SESSIONS) >= _MOST_SESSIONS:
            _SESSIONS.clear()
        session = _SESSIONS[key] = session_for(model)
    return session


def _arrays(tensors: list[Tensor]) -> list[np.ndarray]:
    return [x.contiguous().numpy(force=True) for x in tensors]


@torch.library.custom_op(PASSED, mutates_args=())
def passed(
    inputs: list[Tensor], weights: list[Tensor], text: str, like: list[Tensor]
) -> list[Tensor]:
    """`like` has the results' shapes while the model is traced."""
    try:
        session = _session(text, inputs, _arrays(weights))
        names = [entry.name for entry in session.get_inputs()]
        results = session.run(None, dict(zip(names, _arrays(inputs), strict=True)))
    except Exception as error:  # the runtime's own kinds have no common base
        raise RuntimeError(" ".join(str(error).split())[-300:]) from error
    if not all(isinstance(y, np.ndarray) and y.dtype.kind in "biuf" for y in results):
        raise RuntimeError("it hands on a sequence or a string, and not a tensor of numbers")
    if any("float8" in entry.type for entry in session.get_outputs()):  # which come as their bytes
        raise RuntimeError("it hands on 8-bit floats")
    return [torch.tensor(y, device=inputs[0].device if inputs else None) for y in results]


@passed.register_fake
def _shapes(inputs: Any, weights: Any, text: str, like: list[Tensor]) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in like]


def _note_counts(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.counts = [len(each) if isinstance(each, list) else None for each in inputs]


def _no_gradients(ctx: Any, _: Any) -> tuple[Any, ...]:
    return tuple(None if count is None else [None] * count for count in ctx.counts)


passed.register_autograd(_no_gradients, setup_context=_note_counts)


@translates(PASSED)
def _written(e: Writer, call: AtenCall) -> list[ir.Value]:
    sources = [*call.args["inputs"], *call.args["weights"]]
    model = _unpacked(call.args["text"], [(x.dtype, x.sizes) for x in sources])
    try:
        if any(each.domain == "" and each.version != e.opset for each in model.opset_import):
            model = onnx.version_converter.convert_version(model, e.opset)
    except Exception as error:  # its passes raise several kinds
        raise QuantizationError(
            f"The nodes at {call.name!r} pass through, and onnx cannot write them at opset "
            f"{e.opset} ({first_line(error)}). Convert the float file to that opset, or cut them "
            "off with onnx.utils.extract_model."
        ) from error
    e.domains |= {each.domain: each.version for each in model.opset_import if each.domain}
    graph = ir.from_proto(model).graph
    given = {x: e.read(source) for x, source in zip(graph.inputs, sources, strict=True)}
    for x in (x for x in given if x.dtype in (ir.DataType.DOUBLE, ir.DataType.FLOAT16)):
        given[x] = e.op("Cast", given[x], to=x.dtype)  # the file holds every float in 32 bits
    pairs = zip(inlined(e, graph, given), graph.outputs, strict=True)
    return [
        e.op("Cast", y, to=onnx_type(None)) if own.dtype and own.dtype.is_floating_point() else y
        for y, own in pairs
    ]
