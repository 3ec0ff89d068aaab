"""ONNX Runtime on the CPU, with its default options."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from bittrue.errors import QuantizationError, first_line

_INTEGER = ("QLinear", "QGemm", "QuantizeLinear", "DequantizeLinear")
_NO_ARITHMETIC = {
    "Shape", "Size", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Identity",
    "Concat", "Slice", "Split", "Gather", "Expand", "Cast", "ConstantOfShape", "DepthToSpace",
    "Tile", "ReorderInput", "ReorderOutput", "Scan",
}  # fmt: skip
_PLAIN_NAMES = {
    "FusedConv": "Conv",
    "NhwcFusedConv": "Conv",
    "FusedGemm": "Gemm",
    "FusedMatMul": "MatMul",
}


class Session:
    def __init__(self, path: Path, expose: Sequence[str] = (), profile_to: str = "") -> None:
        """`expose` names inner tensors to return as well, where the file has them."""
        if not path.is_file():
            raise QuantizationError(
                f"{str(path)!r} does not exist. Write it with bittrue.export first."
            )
        options = ort.SessionOptions()
        options.log_severity_level = 4
        # Idle threads would otherwise spin while PyTorch needs the cores. Results are the same.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.enable_profiling, options.profile_file_prefix = bool(profile_to), profile_to
        self.path = path
        try:
            source: Any = str(path)
            if expose:
                model = onnx.load(path, format="protobuf", load_external_data=False)
                made = {name for node in model.graph.node for name in node.output}
                model.graph.output.extend(onnx.ValueInfoProto(name=n) for n in expose if n in made)
                options.add_session_config_entry(
                    "session.model_external_initializers_file_folder_path", str(path.parent)
                )
                source = model.SerializeToString()
            self._session = ort.InferenceSession(
                source, options, providers=["CPUExecutionProvider"]
            )
        except Exception as error:
            raise QuantizationError(
                f"ONNX Runtime cannot load {str(path)!r} ({first_line(error)}). Export it again."
            ) from error
        self.inputs = [value.name for value in self._session.get_inputs()]
        self.outputs = [value.name for value in self._session.get_outputs()]

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        try:
            return self._session.run(None, dict(zip(self.inputs, inputs, strict=True)))
        except Exception as error:
            shapes = ", ".join(f"{v.name}: {v.shape}" for v in self._session.get_inputs())
            raise QuantizationError(
                f"{str(self.path)!r} fails on inputs of shape {[x.shape for x in inputs]} "
                f"({first_line(error)}). It takes {shapes}; dynamic_shapes lets more axes vary."
            ) from error


def float_nodes(path: Path, inputs: Sequence[np.ndarray]) -> list[tuple[str, str]]:
    """The type and layer of each node that did float arithmetic in one real run."""
    with tempfile.TemporaryDirectory() as folder:
        session = Session(path, profile_to=str(Path(folder) / "profile"))
        session.run(inputs)
        # The runtime writes node names into the profile as they are, control characters and all.
        events = json.loads(Path(session._session.end_profiling()).read_text("utf-8"), strict=False)
    found = {}  # a node inside a loop runs many times
    for event in events:
        about = event.get("args", {})
        kind, name = about.get("op_name"), event["name"].removesuffix("_kernel_time")
        # Later inputs are options, such as the factors of a Resize on integers.
        tensors = about.get("output_type_shape", []) + about.get("input_type_shape", [])[:1]
        types = [t for entry in tensors for t in entry]
        computes = kind and not kind.startswith(_INTEGER) and kind not in _NO_ARITHMETIC
        if (
            computes
            and "/keep_float" not in name
            and any(t.startswith(("float", "double")) for t in types)
        ):
            found[name] = _PLAIN_NAMES.get(kind, kind), name.partition("/")[0]
    return list(found.values())
