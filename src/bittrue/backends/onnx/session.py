"""Running a file in ONNX Runtime: on its CPU kernels, operator by operator, or on the HTP."""

import bisect
import re
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from bittrue.backends.onnx import qnn
from bittrue.backends.protocol import DRAWS_KEY, Mode, RuntimeFailure, check_shapes, require_file
from bittrue.errors import advice, first_line
from bittrue.numerics import fixed_draws
from bittrue.terminal import captured

_NODE = re.compile(r"(?:Name:'|node with name '|Node \(|Node:)(?![')])(.+?)(?:'|\)| Output)")
_DRAWING = {"RandomNormalLike": "randn_like", "RandomUniformLike": "rand_like"}
_RESULTS = "/codes", "/output", "/output0"


def read_model(path: Path) -> onnx.ModelProto:
    return onnx.load(path, format="protobuf", load_external_data=False)


def _require_possible_size(path: Path) -> None:
    if path.is_file() and path.stat().st_size > onnx.checker.MAXIMUM_PROTOBUF:
        reason = "is over 2 GiB, which no ONNX file can be"
        raise RuntimeFailure.of(repr(str(path)), reason, "Export it again.")


def metadata(path: Path) -> dict[str, str]:
    _require_possible_size(path)
    try:
        return {entry.key: entry.value for entry in read_model(path).metadata_props}
    except (OSError, DecodeError) as error:
        reason = f"cannot be read ({first_line(error)})"
        raise RuntimeFailure.of(repr(str(path)), reason, "Export it again.") from None


class Session:
    not_run: str | None = None

    def __init__(
        self,
        path: Path,
        mode: Mode = "kernels",
        expose: Sequence[str] = (),
        blame: bool = False,
        profile_to: str = "",
    ) -> None:
        require_file(path)
        _require_possible_size(path)
        self.path, self.mode, self.emulated = path, mode, mode.endswith("htp")
        self.runtime = "qnn-htp" if self.emulated else "onnxruntime"
        self._quietly = partial(captured, 1) if self.emulated else nullcontext
        options = self._options()
        options.enable_profiling, options.profile_file_prefix = bool(profile_to), profile_to
        try:
            edited = expose or mode == "unsigned"
            self._session = self._open(self._edited(expose) if edited else str(path), options)
            if not edited and DRAWS_KEY in self._session.get_modelmeta().custom_metadata_map:
                self._session = self._open(self._edited(()), options)
        except Exception as error:
            remedy = "Export it again, or replace that layer."
            start = f"ONNX Runtime cannot load {str(path)!r}"
            if self.emulated:
                start = f"Qualcomm's HTP back end cannot run all of {str(path)!r}"
                remedy = advice(
                    'Quantize for target="qualcomm-htp", and change the layers that '
                    'bittrue.inspect lists; or run the file on the CPU: runtime="onnxruntime".',
                    "Quantize with --target qualcomm-htp, and change the layers that bittrue "
                    "inspect lists; or run the file on the CPU: --runtime onnxruntime.",
                )
            reason = self._reason(error)
            if blame and not _NODE.search(str(error)) and (layer := self._first_refused()):
                reason = f"at the node {layer!r} {reason}"
            raise RuntimeFailure.of(start, reason, remedy) from error
        self.inputs = [value.name for value in self._session.get_inputs()]
        self.shapes = [value.shape for value in self._session.get_inputs()]
        kinds = (x.type.removeprefix("tensor(").rstrip(")") for x in self._session.get_inputs())
        self.types = ["float32" if kind == "float" else kind for kind in kinds]
        self.outputs = [value.name for value in self._session.get_outputs()]
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map

    def _options(self) -> Any:
        options = ort.SessionOptions()
        options.log_severity_level = 4
        # Idle threads would otherwise spin while PyTorch needs the cores. Results are the same.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(self.path.parent)
        )
        if self.mode == "literal":
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if self.emulated:
            qnn.configure(options, self.mode == "newer htp")
        return options

    def _open(self, source: str | bytes, options: Any) -> Any:
        providers = None if self.emulated else ["CPUExecutionProvider"]
        with self._quietly():
            return ort.InferenceSession(source, options, providers, enable_fallback=0)

    def _edited(self, expose: Sequence[str]) -> bytes:
        model = read_model(self.path)
        if self.mode == "unsigned":
            _make_weights_unsigned(model.graph, self.path.parent)
        _fix_draws(model.graph)
        return _exposing(model, expose)

    def _reason(self, error: Exception) -> str:
        named = _NODE.search(str(error))
        at = f" at the node {named[1]!r}" if named else ""
        text = " ".join(str(error).replace(str(self.path), self.path.name).split())
        detail = text.rpartition("Status Message: ")[2][-300:] if named else first_line(error)
        return f"{at} ({detail})".lstrip()

    def _first_refused(self) -> str | None:
        """For a runtime that does not say which node it refuses: load beginnings of the graph."""
        try:
            whole = read_model(self.path)
        except DecodeError:
            return None
        nodes = whole.graph.node
        layers = [node.name.partition("/")[0] for node in nodes]
        # An integer layer is only whole with its Q node, and a float one ends in its result.
        ends = [
            index + 1
            for index, node in enumerate(nodes)
            if index + 1 == len(nodes)
            or (layers[index + 1] != layers[index] and node.output[0].endswith(_RESULTS))
        ]

        def refuses(end: int) -> bool:
            part = onnx.ModelProto()
            part.CopyFrom(whole)
            del part.graph.node[end:], part.graph.output[:]
            read = {name for node in nodes[:end] for name in node.input}
            loose = [name for node in nodes[:end] for name in node.output if name not in read]
            try:
                self._open(_exposing(part, loose), self._options())
            except Exception:
                return True
            return False

        first = bisect.bisect_left(ends, True, key=refuses)
        return layers[ends[first] - 1] if first < len(ends) else None

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        check_shapes(self, inputs)
        try:
            with self._quietly():
                return self._session.run(None, dict(zip(self.inputs, inputs, strict=True)))
        except Exception as error:
            raise RuntimeFailure.of(
                f"{str(self.path)!r} fails on inputs of shape {[x.shape for x in inputs]}",
                self._reason(error),
                "Give it inputs like those that it was made for, or export it again.",
            ) from error

    def end_profiling(self) -> Path:
        return Path(self._session.end_profiling())


def _exposing(model: onnx.ModelProto, names: Sequence[str]) -> bytes:
    inner = {name for node in model.graph.node for name in node.output}
    inner -= {value.name for value in model.graph.output}
    known = {value.name: value for value in model.graph.value_info}
    model.graph.output.extend(
        known.get(name) or onnx.ValueInfoProto(name=name) for name in names if name in inner
    )
    return model.SerializeToString()


def _fix_draws(graph: onnx.GraphProto) -> None:
    """Each node that draws random numbers reads them from the table that `eval()` is given."""
    make, nodes = onnx.helper.make_node, list(graph.node)
    for index, node in reversed(list(enumerate(nodes))):
        if node.op_type not in _DRAWING:
            continue
        y, table = node.output[0], fixed_draws.table(_DRAWING[node.op_type]).numpy()
        constants = {"table": table, "zero": 0, "one": 1, "length": len(table)}
        for name, value in constants.items():
            graph.initializer.append(numpy_helper.from_array(np.asarray(value), f"{y}/{name}"))
        steps = [
            make("Size", node.input, [f"{y}/count"]),
            make("Range", [f"{y}/zero", f"{y}/count", f"{y}/one"], [f"{y}/places"]),
            make("Mod", [f"{y}/places", f"{y}/length"], [f"{y}/wrapped"]),
            make("Gather", [f"{y}/table", f"{y}/wrapped"], [f"{y}/flat"]),
            make("Shape", node.input, [f"{y}/shape"]),
            make("Reshape", [f"{y}/flat", f"{y}/shape"], [y], allowzero=1),
        ]
        del graph.node[index]
        for step in reversed(steps):
            graph.node.insert(index, step)


def _shift_derived_weights(body: onnx.GraphProto, signed: set[str], moved: set[str]) -> None:
    """Those that are transposed or unpacked first. The runtime folds the new nodes as it loads."""
    make, types = onnx.helper.make_node, onnx.TensorProto
    for index in reversed(range(len(body.node))):
        node = body.node[index]
        if node.op_type != "MatMulInteger" or not signed.intersection(node.input[3:]):
            continue
        added = [make("Constant", [], [half := f"{node.output[0]}/half"], value_int=128)]
        for place in (place for place in (1, 3) if node.input[place] not in moved):
            wide, shifted, byte = (f"{node.output[0]}/unsigned{place}/{n}" for n in range(3))
            added.append(make("Cast", [node.input[place]], [wide], to=types.INT64))
            added.append(make("Add", [wide, half], [shifted]))
            added.append(make("Cast", [shifted], [byte], to=types.UINT8))
            node.input[place] = byte
        for new in reversed(added):
            body.node.insert(index, new)


def _make_weights_unsigned(graph: onnx.GraphProto, folder: Path) -> None:
    """Add 128 to each int8 weight and to its zero point, which changes no sum."""
    signed = {t.name for t in graph.initializer if t.data_type == onnx.TensorProto.INT8}
    places = {"DequantizeLinear": (0, 2), "ConvInteger": (1, 3)}
    bodies = [a.g for node in graph.node for a in node.attribute if a.HasField("g")]
    moved = set()
    for node in (node for body in (graph, *bodies) for node in body.node):
        pair = [node.input[i] for i in places.get(node.op_type, ()) if i < len(node.input)]
        if len(pair) == 2 and signed.issuperset(pair):
            moved.update(pair)
    for body in (*bodies, graph):
        _shift_derived_weights(body, signed, moved)
    for tensor in graph.initializer:
        if tensor.name in moved:
            codes = numpy_helper.to_array(tensor, str(folder)).view(np.uint8) ^ np.uint8(128)
            tensor.CopyFrom(numpy_helper.from_array(np.asarray(codes), tensor.name))
