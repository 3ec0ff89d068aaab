"""Maximum and average pooling, and means."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bittrue.capture.graph import Graph, Node
from bittrue.numerics.engines.base import Pooling
from bittrue.numerics.engines.hexagon import pools_by_convolution
from bittrue.numerics.formats import Format
from bittrue.operators.adaptive import pooled_by_axis
from bittrue.operators.base import Encodings, IntegerKernel, IntegerWeight, Operator, Role, per_axis
from bittrue.operators.emitter import Emitter
from bittrue.operators.standard_emitter import StandardEmitter


@dataclass(frozen=True)
class _Window:
    kernel: list[int]
    strides: list[int]
    before: list[int]
    after: list[int]  # includes what `ceil_mode` adds
    counts_padding: bool
    # Padding that the ONNX operator cannot express, and that is added to its input instead.
    outer: tuple[int, ...] = ()

    @property
    def has_padding(self) -> bool:
        return any(self.before + self.after)

    @property
    def is_even(self) -> bool:
        """Whether all windows have one divisor."""
        return self.counts_padding or not self.has_padding

    def padded(self, e: Emitter, x: str, fill: str) -> str:
        if not self.outer:
            return x
        dims = len(self.kernel)
        return e.op("Pad", x, e.ints([0, 0, *self.outer[:dims], 0, 0, *self.outer[dims:]]), fill)

    def attributes(self) -> dict[str, list[int]]:
        return {
            "kernel_shape": self.kernel,
            "strides": self.strides,
            "pads": self.before + self.after,
        }


def _window(node: Node, graph: Graph) -> _Window | None:
    """The pooling as a sliding window with explicit padding, if it is one."""
    dims, args = int(node.op[-2]), node.args
    sizes, results = graph[node.first].sizes[2:], node.sizes[2:]
    static = [
        (i, o)
        for i, o in zip(sizes, results, strict=True)
        if isinstance(i, int) and isinstance(o, int)
    ]
    if node.rank != dims + 2 or len(node.inputs) > 1 or args.get("divisor_override"):
        return None
    if node.op.startswith("adaptive"):
        if len(static) < dims or any(not o or i % o for i, o in static):
            return None
        kernel = [i // o for i, o in static]
        return _Window(kernel, kernel, [0] * dims, [0] * dims, False)
    return None if args["ceil_mode"] and len(static) < dims else _sliding(node, static)


def _sliding(node: Node, static: list[tuple[int, int]]) -> _Window:
    """`static` has each axis's input and output size, or is empty for a window for any size."""
    dims, args = int(node.op[-2]), node.args
    kernel = per_axis(args["kernel_size"], dims)
    strides, padding = per_axis(args["stride"] or kernel, dims), per_axis(args["padding"], dims)
    after = padding
    if args["ceil_mode"]:
        spans = [
            d * (k - 1) + 1
            for k, d in zip(kernel, per_axis(args.get("dilation", 1), dims), strict=True)
        ]
        # Rounding up adds a window, unless that would start beyond the input.
        after = [min(p + s, n) - 1 for p, s, n in zip(padding, strides, spans, strict=True)]
        for axis, (i, o) in enumerate(static):
            after[axis] = max(
                (o - 1) * strides[axis] + spans[axis] - i - padding[axis], padding[axis]
            )
    if args.get("divisor_override"):  # all padding counts, so that there is one divisor to undo
        return _Window(kernel, strides, [0] * dims, [0] * dims, False, (*padding, *after))
    counts_padding = bool(args.get("count_include_pad")) and any(padding)
    if counts_padding and after != padding:  # only the padding that was asked for counts
        beyond = [a - p for a, p in zip(after, padding, strict=True)]
        return _Window(kernel, strides, [0] * dims, beyond, False, (*padding, *padding))
    if any(a >= k for a, k in zip(after, kernel, strict=True)):  # a dilated maximum
        return _Window(kernel, strides, [0] * dims, [0] * dims, False, (*padding, *after))
    return _Window(kernel, strides, padding, after, counts_padding)


def _in_batch(e: Emitter, node: Node, pool: Callable[[str], str]) -> str:
    """ONNX pools take a batch axis, which PyTorch's can do without."""
    x = e.read(node.first)
    if node.rank == int(node.op[-2]) + 2:
        return pool(x)
    return e.op("Squeeze", pool(e.op("Unsqueeze", x, e.ints([0]))), e.ints([0]))


def _global_average(codes: Tensor, axes: list[int], keep: bool, encodings: Encodings) -> Tensor:
    kernel, total = [codes.shape[axis] for axis in axes], codes.int().sum(axes, keepdim=keep)
    return encodings.engine.global_average(total, kernel, encodings.inputs[0], encodings.out)


def _global_facts(node: Node, graph: Graph, axes: list[int]) -> dict[str, Any]:
    source = graph[node.first]
    kernel = [source.example[axis] for axis in axes]
    counted = [axis - source.rank for axis in axes]
    whole = {"global": True, "kernel": kernel, "area": math.prod(kernel), "axis": counted}
    return whole | {"rank": source.rank}


def _window_facts(node: Node, window: _Window | None) -> dict[str, Any]:
    if window is None:
        return {"global": False, "even_windows": False}
    dims = len(window.kernel)
    return {
        "global": False,
        "kernel": window.kernel,
        "area": math.prod(window.kernel),
        "stride": window.strides,
        "dilation": per_axis(node.args.get("dilation", 1), dims),
        "square": len(set(window.kernel)) == 1,
        "equal_strides": len(set(window.strides)) == 1,
        "padding": list(window.outer[:dims] or window.before),
        "trailing_padding": window.after,
        "equal_padding": len(set(zip(window.before, window.after, strict=True))) == 1,
        "even_windows": window.is_even,
    }


class MaxPool(Operator):
    names = ("max_pool1d", "max_pool2d", "max_pool3d")
    role = Role.MOVE
    kernel = "max_pool"

    def facts(self, node: Node, graph: Graph, lanes: int) -> dict[str, Any]:
        return _window_facts(node, _window(node, graph))

    def keeps_channels(self, node: Node, graph: Graph) -> bool:
        return node.rank == int(node.op[-2]) + 2

    def emit(self, e: Emitter, node: Node) -> str | None:
        if len(node.inputs) > 1:
            return None
        window = _window(node, e.graph) or _sliding(node, [])
        dilations = per_axis(node.args["dilation"], len(window.kernel))
        lowest = 0 if node.first.name in e.as_codes else -np.inf

        def pool(x: str) -> str:
            x = window.padded(e, x, e.constant(lowest, e.type_of(e.graph[node.first])))
            return e.op("MaxPool", x, dilations=dilations, main=True, **window.attributes())

        return _in_batch(e, node, pool)


class AveragePool(Operator):
    names = tuple(f"{kind}avg_pool{dims}d" for kind in ("", "adaptive_") for dims in (1, 2, 3))
    role = Role.ARITHMETIC
    kernel = "average_pool"

    def _is_global(self, node: Node, graph: Graph) -> bool:
        dims, window = int(node.op[-2]), _window(node, graph)
        if node.op.startswith("adaptive") or window is None:
            return node.op.startswith("adaptive") and node.sizes[2:] == (1,) * dims
        padded = any((*window.before, *window.after, *window.outer))
        return not padded and list(graph[node.first].sizes[2:]) == window.kernel

    def facts(self, node: Node, graph: Graph, lanes: int) -> dict[str, Any]:
        if self._is_global(node, graph):
            return _global_facts(node, graph, list(range(2, node.rank)))
        return _window_facts(node, _window(node, graph))

    def refusal(self, node: Node, graph: Graph) -> str | None:
        if node.args.get("divisor_override"):
            return "the runtime has no integer kernel for divisor_override"
        regular = self._is_global(node, graph) or _window(node, graph)
        return None if regular else "the runtime has no integer kernel for windows of uneven size"

    def keeps_channels(self, node: Node, graph: Graph) -> bool:
        return True

    def integer(self, node: Node, graph: Graph, encodings: Encodings) -> IntegerKernel:
        window, axes = _window(node, graph), list(range(2, node.rank))

        def run(codes: list[Tensor]) -> Tensor:
            x = codes[0]
            if window and window.outer:
                x = F.pad(x, [pad for pad in window.outer[: len(axes)][::-1] for _ in range(2)])
            if window is None or (list(x.shape[2:]) == window.kernel and not window.has_padding):
                return _global_average(x, axes, True, encodings)
            count = _window_sum(torch.ones_like(x[:1, :1]), window, float(window.counts_padding))
            add_up = partial(_window_sum, window=window, padding=0.0)
            pooling = Pooling(window.kernel, window.strides, window.has_padding, add_up, count)
            return encodings.engine.window_average(x, pooling, encodings.inputs[0], encodings.out)

        return run

    def emit(self, e: Emitter, node: Node) -> str | None:
        if self._is_global(node, e.graph):
            return e.op("GlobalAveragePool", e.read(node.first), main=True)
        found, divisor = _window(node, e.graph), node.args.get("divisor_override")
        if found is None and node.op.startswith("adaptive"):
            return pooled_by_axis(e, node, average=True)
        if len(node.inputs) > 1:
            return None
        window = found or _sliding(node, [])
        y = _in_batch(e, node, lambda x: _average(e, window.padded(e, x, ""), window))
        if not divisor:
            return y
        return e.op("Mul", y, e.constant(math.prod(window.kernel) / divisor, np.float32))

    def emit_integer(self, e: Emitter, node: Node, encodings: Encodings) -> str:
        window, (codes, grid) = _window(node, e.graph), e.codes[node.first.name]
        if window is None or not window.outer or grid.storage_bits > 8:
            return super().emit_integer(e, node, encodings)
        codes = window.padded(e, codes, e.constant(grid.zero_point, np.uint8))
        return e.quantize(_average(e, e.dequantize(codes, grid), window), encodings.out)

    def emit_standard(self, e: StandardEmitter, node: Node, encodings: Encodings) -> str:
        window, channels = _window(node, e.graph), node.example[1]
        plain = e.qnn and window and window.is_even and not self._is_global(node, e.graph)
        if not (
            window
            and plain
            and pools_by_convolution(window.kernel, window.strides, window.has_padding)
        ):
            return super().emit_standard(e, node, encodings)
        ones, scale = (
            torch.ones(channels, 1, *window.kernel),
            torch.tensor([1 / math.prod(window.kernel)]),
        )
        weight = e.weight(IntegerWeight(f"{e.scope}/ones", ones, scale, 0, Format(8, "symmetric")))
        y = e.op(
            "Conv", e.read(node.first), weight, group=channels, main=True, **window.attributes()
        )
        return e.finish(y, encodings.output)


def _average(e: Emitter, x: str, window: _Window) -> str:
    counted = int(window.counts_padding)
    return e.op("AveragePool", x, count_include_pad=counted, main=True, **window.attributes())


def _window_sum(x: Tensor, window: _Window, padding: float) -> Tensor:
    """The runtime adds floats here, so the order of the additions is part of the result."""
    pads = [
        pad for pair in zip(window.before[::-1], window.after[::-1], strict=True) for pad in pair
    ]
    x = F.pad(x, pads, value=padding)
    for axis, (size, stride) in enumerate(zip(window.kernel, window.strides, strict=True)):
        x = x.unfold(2 + axis, size, stride)
    taps = (
        x[(slice(None),) * (x.dim() - len(tap)) + tap]
        for tap in itertools.product(*map(range, window.kernel))
    )
    total = next(taps).clone()
    for tap in taps:
        total += tap
    return total


def reduced_axes(node: Node, graph: Graph) -> list[int]:
    rank = graph[node.first].rank
    return sorted(axis % rank for axis in node.args.get("dim") or range(rank)) if rank else []


class Mean(Operator):
    names = ("mean",)
    role = Role.ARITHMETIC
    kernel = "average_pool"

    def refusal(self, node: Node, graph: Graph) -> str | None:
        return None if graph[node.first].rank else "its input is a scalar"

    def facts(self, node: Node, graph: Graph, lanes: int) -> dict[str, Any]:
        return _global_facts(node, graph, reduced_axes(node, graph))

    def keeps_channels(self, node: Node, graph: Graph) -> bool:
        return min(reduced_axes(node, graph)) > 1

    def integer(self, node: Node, graph: Graph, encodings: Encodings) -> IntegerKernel:
        axes, keep = reduced_axes(node, graph), node.args.get("keepdim", False)
        return lambda codes: _global_average(codes[0], axes, keep, encodings)

    def emit(self, e: Emitter, node: Node) -> str:
        axes, keep = e.ints(reduced_axes(node, e.graph)), int(node.args.get("keepdim", 0))
        return e.op("ReduceMean", e.read(node.first, node.dtype), axes, keepdims=keep, main=True)

    def emit_integer(self, e: Emitter, node: Node, encodings: Encodings) -> str:
        # ReduceMean has no integer kernel, and GlobalAveragePool has.
        codes, grid = e.codes[node.first.name]
        axes = reduced_axes(node, e.graph)
        kept = [axis for axis in range(e.graph[node.first].rank) if axis not in axes]
        if kept != [0, 1]:
            codes = e.op("Flatten", e.op("Transpose", codes, perm=kept + axes), axis=len(kept))
            codes = e.op("Unsqueeze", codes, e.ints([0]))
        pooled = e.op("GlobalAveragePool", e.dequantize(codes, grid), main=True)
        return e.reshape_like(e.quantize(pooled, encodings.out), node)

    def emit_standard(self, e: StandardEmitter, node: Node, encodings: Encodings) -> str:
        rank = e.graph[node.first].rank
        if rank < 3 or reduced_axes(node, e.graph) != list(range(2, rank)):
            return super().emit_standard(e, node, encodings)
        pooled = e.op("GlobalAveragePool", e.read(node.first), main=True)
        codes = e.finish(e.corrected(pooled, node), encodings.output)
        return codes if node.rank == rank else e.reshape_result(codes, encodings.out, node)


class Sum(Operator):
    names = ("sum",)
    inert = True

    def emit(self, e: Emitter, node: Node) -> str:
        axes, keep = e.ints(reduced_axes(node, e.graph)), int(node.args.get("keepdim", 0))
        return e.op("ReduceSum", e.read(node.first, node.dtype), axes, keepdims=keep, main=True)


class Extreme(Operator):
    names = ("amax", "amin")
    role = Role.MOVE

    def family(self, node: Node, graph: Graph) -> str:
        return "extreme"

    def emit(self, e: Emitter, node: Node) -> str:
        kind = "ReduceMax" if node.op == "amax" else "ReduceMin"
        axes, keep = e.ints(reduced_axes(node, e.graph)), int(node.args["keepdim"])
        return e.op(kind, e.read(node.first), axes, keepdims=keep, main=True)
