"""The arena that a file needs on tflite-micro, with the reference kernels or with CMSIS-NN."""

import math
import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from bittrue.backends.litert import flatbuffer
from bittrue.backends.litert.flatbuffer import schema
from bittrue.backends.litert.session import micro_interpreter
from bittrue.errors import QuantizationError
from bittrue.terminal import captured

_ALIGNMENT = 16
_TYPES = schema.TensorType
_BYTES = {_TYPES.INT8: 1, _TYPES.UINT8: 1, _TYPES.BOOL: 1, _TYPES.INT16: 2, _TYPES.INT64: 8}
_PLANNING = 96  # bytes for each tensor and operator, while the interpreter plans the arena
Buffer = tuple[int, int, int]  # its bytes, and the first and the last operator that need it


def arena_size(path: Path) -> int:
    """In bytes: what the interpreter keeps on this 64-bit host, and the most that is in use."""
    model = flatbuffer.unpacked(path)
    try:
        with captured(2) as printed:
            micro_interpreter(model, path.read_bytes()).print_allocations()
    except RuntimeError:
        raise QuantizationError(
            f"tflite-micro cannot load {path.name!r} ({' '.join(printed.getvalue().split())[:200]}"
            '), so its arena is unknown. Quantize for the target "litert-micro".'
        ) from None
    used, kept = (
        int(re.findall(rf"allocation {part} (\d+)", printed.getvalue())[0])
        for part in ("head", "tail")
    )
    graphs = model.subgraphs
    planning = _PLANNING * sum(len(graph.tensors) + len(graph.operators) for graph in graphs)
    preparing = max((_unpacked(graph, op) for graph in graphs for op in graph.operators), default=0)
    return _rounded_up(kept + max(used, planning, preparing, planned_size(model)), 1024) + 1024


def planned_size(model: Any) -> int:
    """Of the tensors and the scratch memory, on the core that needs most."""
    lives = _Lives(model)
    return max(_extent([*lives.tensors, *lives.scratch(helium)]) for helium in (False, True))


def in_use_by_layer(path: Path) -> list[tuple[str, int]]:
    """The most bytes of tensors and scratch memory, for each run of one layer's operators."""
    graph, found = (model := flatbuffer.unpacked(path)).subgraphs[0], list[tuple[str, int]]()
    lives, layers = _Lives(model), flatbuffer.layers_in(model)
    sizes = lives.peaks(lives.tensors)
    names = (layers[graph.tensors[op.outputs[0]].name.decode()] for op in graph.operators)
    for name, run in groupby(zip(names, sizes, strict=True), lambda pair: pair[0]):
        found.append((name, max(size for _, size in run)))
    return found


def scratch_sizes(model: Any) -> list[int]:
    """For each operator of the main graph. That of a loop includes the tensors inside it."""
    return (lives := _Lives(model)).peaks(lives.inner)


def bytes_of(tensor: Any) -> int:
    return math.prod(map(int, tensor.shape)) * _BYTES.get(tensor.type, 4)


def _unpacked(graph: Any, op: Any) -> int:
    """While a kernel is prepared, it holds two copies of a zero point for each of its scales."""
    found = (graph.tensors[index].quantization for index in (*op.inputs, *op.outputs))
    scales = [0 if each is None or each.scale is None else len(each.scale) for each in found]
    return 2 * (4 * sum(scales) + 2 * _PLANNING * len(scales))


def _rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class _Lives:
    """When each tensor is needed, counted in operators. A loop's test and body count once."""

    def __init__(self, model: Any) -> None:
        self._model, self._now = model, -1
        self._operators: list[tuple[Any, Any]] = []  # with their graphs
        self._spans: list[slice] = []  # of the main graph's operators
        self._by_graph: dict[int, list[Buffer]] = {}
        self._mark(0)
        self.inner = [x for index in sorted(self._by_graph)[1:] for x in self._by_graph[index]]
        self.tensors = self._by_graph[0] + self.inner

    def _mark(self, index: int) -> None:
        graph = self._model.subgraphs[index]
        lives = {int(x): [self._now, self._now] for x in graph.inputs}
        for op in graph.operators:
            self._operators.append((graph, op))
            self._now = first = len(self._operators) - 1
            if flatbuffer.kind_of(self._model, op) == "WHILE":
                for part in (
                    op.builtinOptions.condSubgraphIndex,
                    op.builtinOptions.bodySubgraphIndex,
                ):
                    self._mark(part)
            lives |= {int(x): [first, self._now] for x in op.outputs}
            for x in filter(lives.__contains__, map(int, op.inputs)):
                lives[x][1] = self._now
            self._spans += [slice(first, self._now + 1)] * (not index)
        for x in map(int, graph.outputs):
            lives[x][1] = self._now + (not index)
        pairs = sorted(lives.items())
        self._by_graph[index] = [(bytes_of(graph.tensors[x]), *life) for x, life in pairs]  # type: ignore[misc]

    def scratch(self, helium: bool) -> Iterator[Buffer]:
        for at, (graph, op) in enumerate(self._operators):
            tensors = [graph.tensors[index] for index in (*op.inputs, *op.outputs)]
            sizes = _asked(flatbuffer.kind_of(self._model, op), tensors, op.builtinOptions, helium)
            yield from ((size, at, at) for size in sizes)

    def peaks(self, buffers: list[Buffer]) -> list[int]:
        """The most that these and the scratch memory take in each operator of the main graph."""
        changes = np.zeros((2, len(self._operators) + 3), np.int64)
        for helium, row in enumerate(changes):
            for size, first, last in (*buffers, *self.scratch(bool(helium))):
                row[[first + 1, last + 2]] += size, -size
        sizes = changes.cumsum(1).max(0)[1:]
        return [int(sizes[span].max()) for span in self._spans]


def _extent(buffers: list[Buffer]) -> int:
    """As tflite-micro's GreedyMemoryPlanner lays them out: the largest first, each lowest."""
    sized = [(_rounded_up(size, _ALIGNMENT), *life) for size, *life in reversed(buffers) if size]
    during: dict[int, list[tuple[int, int]]] = {}
    end = 0
    for size, first, last in sorted(sized, key=lambda buffer: -buffer[0]):
        times, start = range(first, last + 1), 0
        for low, high in sorted({taken for at in times for taken in during.get(at, ())}):
            if low - start >= size:
                break
            start = max(start, high)
        for at in times:
            during.setdefault(at, []).append((start, start + size))
        end = max(end, start + size)
    return end


def _asked(kind: str, tensors: list[Any], options: Any, helium: bool) -> list[int]:
    """The scratch memory of one operator, by CMSIS-NN's `*_get_buffer_sizes_*.c`.

    Without Helium it is that of a core with DSP instructions, which is no less than a plain one's.
    """
    x, *others, y = (list(map(int, tensor.shape)) for tensor in tensors)
    is_wide = tensors[-1].type == _TYPES.INT16

    def columns(weight: list[int]) -> int:
        count = math.prod(weight[1:])
        if is_wide:
            return 8 * _rounded_up(count, 8) if helium else 4 * count
        return 4 * _rounded_up(count, 16 if helium else 4)

    if kind == "CONV_2D" and tensors[1].type == _TYPES.INT4:  # the reference kernel unpacks it
        return [max(columns(others[0]), math.prod(others[0]))]
    if kind == "CONV_2D":  # Arm's own compiler takes columns for a 1x1 kernel too
        return [0 if helium and not is_wide and others[0][1:3] == [1, 1] else columns(others[0])]
    if kind == "DEPTHWISE_CONV_2D" and not is_wide and x[3] == y[3]:
        return [math.prod(others[0][1:3]) * (4 * 124 if helium else 2 * x[3])]
    if kind == "TRANSPOSE_CONV":
        weight, image = others[:2]
        if is_wide:
            return [8 * math.prod(y)]
        if max(options.strideH, options.strideW) <= 2 and image[3] > 16:
            return [columns(weight), math.prod(weight)]
        width = (image[2] - 1) * options.strideW + max(weight[2], options.strideH)
        return [4 * width * y[3] * max(weight[1], options.strideH)]
    if kind == "MEAN":  # the reference kernel's sums
        return [4 * math.prod(y)]
    channels = {"AVERAGE_POOL_2D": not helium, "BATCH_MATMUL": helium}
    return [4 * y[-1] * channels.get(kind, False)]
