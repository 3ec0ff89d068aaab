"""Running a file in ONNX Runtime: on its CPU kernels, operator by operator, or on the HTP."""

import json
import tempfile
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
import onnxruntime as ort

from bittrue.errors import QuantizationError, first_line
from bittrue.runtimes import qnn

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


# "kernels" are the defaults. "literal" fuses nothing: the CPU's integer kernels are no vendor's,
# and those for signed weights saturate.
Backend = Literal["kernels", "literal", "htp", "newer htp"]


class Session:
    def __init__(
        self,
        path: Path,
        backend: Backend = "kernels",
        expose: Sequence[str] = (),
        profile_to: str = "",
    ) -> None:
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
        self.path, self.backend, self.emulated = path, backend, backend.endswith("htp")
        self._quietly = qnn.quietly if self.emulated else nullcontext
        if backend == "literal":
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if self.emulated:
            qnn.configure(options, backend == "newer htp")
        try:
            source = self._exposing(expose, options) if expose else str(path)
            providers = None if self.emulated else ["CPUExecutionProvider"]
            with self._quietly():
                self._session = ort.InferenceSession(source, options, providers, enable_fallback=0)
        except Exception as error:
            if self.emulated:
                raise QuantizationError(
                    f"Qualcomm's HTP back end cannot run all of {str(path)!r} "
                    f'({first_line(error)}). Quantize for target="qualcomm-htp", and change the '
                    "layers that bittrue.inspect lists."
                ) from error
            raise QuantizationError(
                f"ONNX Runtime cannot load {str(path)!r} ({first_line(error)}). Export it again."
            ) from error
        self.inputs = [value.name for value in self._session.get_inputs()]
        self.shapes = [value.shape for value in self._session.get_inputs()]
        self.outputs = [value.name for value in self._session.get_outputs()]
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map

    def _exposing(self, names: Sequence[str], options: Any) -> bytes:
        model = onnx.load(self.path, format="protobuf", load_external_data=False)
        made = {name for node in model.graph.node for name in node.output}
        known = {value.name: value for value in model.graph.value_info}
        model.graph.output.extend(
            known.get(name) or onnx.ValueInfoProto(name=name) for name in names if name in made
        )
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(self.path.parent)
        )
        return model.SerializeToString()

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        try:
            with self._quietly():
                return self._session.run(None, dict(zip(self.inputs, inputs, strict=True)))
        except Exception as error:
            shapes = ", ".join(f"{v.name}: {v.shape}" for v in self._session.get_inputs())
            raise QuantizationError(
                f"{str(self.path)!r} fails on inputs of shape {[x.shape for x in inputs]} "
                f"({first_line(error)}). It takes {shapes}; dynamic_shapes lets more axes vary."
            ) from error


def float_nodes(
    path: Path, backend: Backend, inputs: Sequence[np.ndarray]
) -> list[tuple[str, str]]:
    """The type and layer of each node that did float arithmetic in one real run."""
    with tempfile.TemporaryDirectory() as folder:
        session = Session(path, backend, profile_to=str(Path(folder) / "profile"))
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
