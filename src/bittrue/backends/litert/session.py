"""Running a file on LiteRT's default or reference kernels, or on tflite-micro."""

import io
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from bittrue.backends.litert import flatbuffer
from bittrue.backends.litert.flatbuffer import INDEX_KEY, schema
from bittrue.backends.protocol import Mode, RuntimeFailure, check_shapes, required
from bittrue.errors import first_line
from bittrue.files.ownership import TARGET_KEY
from bittrue.ir import ops
from bittrue.ir.program import Program
from bittrue.terminal import captured

Invoke = Callable[[Sequence[np.ndarray]], list[np.ndarray]]
_MOVES = {"RESHAPE", "TRANSPOSE", "STRIDED_SLICE", "CONCATENATION", "QUANTIZE", "DEQUANTIZE"}
_NOT_RUN = "an NPU; Vela is said to follow these kernels"


def metadata(path: Path) -> dict[str, str]:
    return flatbuffer.entries(flatbuffer.unpacked(path))


class Session:
    emulated = False

    def __init__(
        self, path: Path, mode: Mode = "litert", expose: Sequence[str] = (), blame: bool = False
    ) -> None:
        self.path, self.mode, self.runtime = path, mode, str(mode)
        self.model = model = flatbuffer.unpacked(path)
        self.metadata, graph = flatbuffer.entries(model), model.subgraphs[0]
        self.not_run = _NOT_RUN if "ethos" in self.metadata.get(TARGET_KEY, "") else None
        try:
            shapes, self._results, inner, *self._long = json.loads(self.metadata[INDEX_KEY])
            self._stored = [list(map(int, graph.tensors[i].shape)) for i in graph.inputs]
            self.shapes: list[Any] = [
                stored if shape else [] for stored, shape in zip(self._stored, shapes, strict=True)
            ]
        except (KeyError, ValueError, RecursionError):
            remedy = "Verify the file that bittrue wrote, before Vela or another tool rewrites it."
            raise RuntimeFailure.of(repr(str(path)), "has no index of bittrue's", remedy) from None
        self.inputs = [graph.tensors[i].name.decode() for i in graph.inputs]
        self.outputs = [graph.tensors[i].name.decode() for i in graph.outputs]
        types = (graph.tensors[i].type for i in graph.inputs)
        self._shortened = [i for i, kind in enumerate(types) if kind == schema.TensorType.INT32]
        self._inner = {name: inner[name] for name in expose if name in inner}
        self._wanted = [*map(int, graph.outputs), *(entry[0] for entry in self._inner.values())]
        self.outputs += list(self._inner)
        graph.outputs = self._shown = list(dict.fromkeys(self._wanted))
        content = flatbuffer.packed(model) if expose else path.read_bytes()
        with self._explained("load"):
            if mode == "tflite-micro":
                self._invoke = _on_micro(micro_interpreter(model, content), len(self._shown))
            else:
                self._invoke = _on_litert(content, mode == "litert-reference")

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        """The runtimes print from C, and tflite-micro gives its reasons only there."""
        printed = io.StringIO()
        try:
            quiet = action == "load" or self.mode == "tflite-micro"
            with captured(2) if quiet else nullcontext(printed) as printed:
                yield
        except (RuntimeError, ValueError) as error:
            said = printed.getvalue().strip() if self.mode == "tflite-micro" else ""
            reason = f"({' '.join(said.split())[:300] or first_line(error)})"
            start = f"The runtime {self.runtime!r} cannot {action} {str(self.path)!r}"
            raise RuntimeFailure.of(
                start, reason, "Replace that layer, and export again."
            ) from error

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        check_shapes(self, inputs)
        given = [
            np.ascontiguousarray(x).reshape(s) for x, s in zip(inputs, self._stored, strict=True)
        ]
        for slot in self._shortened:
            given[slot] = given[slot].astype(np.int32, casting="same_kind")
        with self._explained("run"):
            found = dict(zip(self._shown, self._invoke(given), strict=True))
        found |= {index: found[index].astype(np.int64) for index in found.keys() & self._long}
        results = [found[index] for index in self._wanted]
        for slot, shape in enumerate(self._results):
            results[slot] = results[slot] if shape else results[slot].reshape(())
        for slot, (_, shape, order, offset) in enumerate(self._inner.values(), len(self._results)):
            y = results[slot].reshape([shape[axis] for axis in order]).transpose(np.argsort(order))
            results[slot] = np.array(
                y if offset is None else y.astype(np.int32) + offset, order="C"
            )
        return results


def _on_litert(content: bytes, reference: bool) -> Invoke:
    litert = required("ai_edge_litert.interpreter", "The runtime LiteRT", "litert")
    kernels = litert.OpResolverType.BUILTIN_REF if reference else litert.OpResolverType.AUTO
    runtime = litert.Interpreter(model_content=content, experimental_op_resolver_type=kernels)
    runtime.allocate_tensors()
    sources, results = (
        [entry["index"] for entry in side]
        for side in (runtime.get_input_details(), runtime.get_output_details())
    )

    def invoke(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        for index, x in zip(sources, inputs, strict=True):
            runtime.set_tensor(index, x)
        runtime.invoke()
        return list(map(runtime.get_tensor, results))

    return invoke


def micro_interpreter(model: Any, content: bytes) -> Any:
    micro = required(
        "tflite_micro.python.tflite_micro.runtime", "The runtime tflite-micro", "micro"
    )
    tensors = [tensor for graph in model.subgraphs for tensor in graph.tensors]
    room = sum(
        8 * int(np.prod(t.shape)) if not t.buffer else 16 * int(max(t.shape)) for t in tensors
    )
    return micro.Interpreter.from_bytes(
        content, arena_size=min(room + 512 * len(tensors) + 2**16, 2**30)
    )


def _on_micro(runtime: Any, count: int) -> Invoke:
    def invoke(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        for index, x in enumerate(inputs):
            runtime.set_input(x, index)
        runtime.invoke()
        return [np.array(runtime.get_output(index)) for index in range(count)]

    return invoke


def float_ops(
    run: Session, program: Program, inputs: Sequence[np.ndarray]
) -> list[tuple[str, str]]:
    graph, found = run.model.subgraphs[0], []
    layers = flatbuffer.layers_in(run.model)
    entries = {s.name for s in program.stages if isinstance(s.ops[-1], ops.Quantize)}
    for operator in graph.operators:
        kind, result = flatbuffer.kind_of(run.model, operator), graph.tensors[operator.outputs[0]]
        layer = layers[result.name.decode()]
        if result.type == schema.TensorType.FLOAT32 and kind not in _MOVES and layer not in entries:
            found.append((kind, layer))
    return found
