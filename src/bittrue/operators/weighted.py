"""What convolutions and linear layers have in common."""

import math
import threading
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bittrue.capture.graph import Graph, Node, Ref
from bittrue.numerics import integer
from bittrue.numerics.engines.base import Sums, Window
from bittrue.numerics.formats import Grid
from bittrue.operators.base import Encodings, IntegerKernel, Operator, Role
from bittrue.operators.emitter import Emitter

# Sixteen-bit codes are multiplied a byte at a time, and either byte lies on this grid.
_BYTES = Grid(1.0, 0, -256, 255)


class _DirectSums:
    """Keeps out Winograd and FFT convolutions, whose intermediate values are not integers.

    The flags are the process's, so the first thread in sets them and the last one out resets them.
    """

    def __init__(self) -> None:
        self._lock, self._users, self._flags = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._flags.enter_context(torch.backends.nnpack.flags(enabled=False))
                self._flags.enter_context(torch.backends.cudnn.flags(enabled=False))
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._flags.close()


_DIRECT_SUMS = _DirectSums()


class Weighted(Operator):
    """A weight's *canonical* layout is (output channels, input channels of a group, *kernel)."""

    role = Role.WEIGHTED

    def weight(self, node: Node) -> Ref | None:
        return node.args["weight"]

    def bias(self, node: Node) -> Ref | None:
        return node.args.get("bias")

    def channel_axis(self, node: Node) -> int:
        """The channel axis of both the input and the output."""
        return 1

    def groups(self, node: Node) -> int:
        return node.args.get("groups", 1)

    def channel_facts(self, node: Node, graph: Graph, lanes: int) -> dict[str, Any]:
        axis = self.channel_axis(node)
        counts = graph[node.first].example[axis], node.example[axis]
        return {
            "input_blocks": math.ceil(counts[0] / lanes),
            "output_blocks": math.ceil(counts[1] / lanes),
            "groups": self.groups(node),
        }

    def pads_with_zeros(self, node: Node, graph: Graph) -> bool:
        """Whether some outputs see fewer inputs than others, so that no bias undoes a shift."""
        return False

    def depthwise_window(self, node: Node, graph: Graph) -> Window:
        return None

    def canonical(self, node: Node, weight: Tensor) -> Tensor:
        return weight

    def native(self, node: Node, weight: Tensor) -> Tensor:
        return weight

    def apply(self, node: Node, x: Tensor, weight: Tensor) -> Tensor:
        """The layer with a canonical weight and no bias."""
        raise NotImplementedError

    def patches(self, node: Node, x: Tensor, shape: torch.Size, count: int) -> Tensor | None:
        """About `count` of the vectors that a weight row multiplies: (groups, vectors, length)."""
        return None

    def refusal(self, node: Node, graph: Graph) -> str | None:
        if not graph.is_constant([self.weight(node), self.bias(node)]):
            return "its weight depends on the input"
        return None

    def integer(self, node: Node, graph: Graph, encodings: Encodings) -> IntegerKernel:
        weight, bias, source = encodings.weight, encodings.bias, encodings.inputs[0]
        assert weight is not None and bias is not None
        axis = -1 if self.kernel == "linear" else 1  # a squeezed batch of one has an axis fewer
        wide = source.storage_bits > 8
        parts = self._exact_parts(node, weight.codes, _BYTES if wide else source)
        scale = weight.scale.expand(len(bias)).contiguous()
        rows = weight.codes.flatten(1).sum(1).double()
        sums = Sums(source, scale, bias, rows, self.depthwise_window(node, graph))
        engine, out = encodings.engine, encodings.output
        finish = engine.dequantizer(sums) if out is None else engine.requantizer(sums, out)

        def accumulate(x: Tensor) -> Tensor:
            with _DIRECT_SUMS:
                results = [
                    self.apply(node, x if span is None else x.narrow(axis, *span), part)
                    for span, part in parts
                ]
            if len(results) == 1:
                return results[0].movedim(axis, -1)
            whole = torch.stack([result.movedim(axis, -1) for result in results])
            return whole.int().sum(0, dtype=torch.int32)

        def run(codes: list[Tensor]) -> Tensor:
            if not wide:
                return finish(accumulate(codes[0])).movedim(-1, axis)
            high = (codes[0] / 256).floor_()
            acc = accumulate(high).double() * 256 + accumulate(codes[0] - 256 * high)
            return finish(acc).movedim(-1, axis)

        return run

    def _exact_parts(
        self, node: Node, codes: Tensor, grid: Grid
    ) -> list[tuple[tuple[int, int] | None, Tensor]]:
        """Split the weight until no float32 sum over one part can lose a bit."""

        def fits(part: Tensor) -> bool:
            return integer.largest_sum(part.flatten(1), grid) <= integer.EXACT_SUM

        def split(start: int, part: Tensor) -> list[tuple[tuple[int, int] | None, Tensor]]:
            width = part.shape[1]
            if fits(part):
                layout = torch.channels_last if part.dim() == 4 else torch.contiguous_format
                span = None if width == codes.shape[1] else (start, width)
                return [(span, part.contiguous(memory_format=layout))]
            if width > 1 and self.groups(node) == 1:
                half = math.ceil(width / 2)
                return split(start, part[:, :half]) + split(start + half, part[:, half:])
            rows = part.flatten(1)
            odd = ((rows != 0).cumsum(1) % 2).view(part.shape)
            return split(start, part * odd) + split(start, part * (1 - odd))

        return split(0, codes)

    def emit_parameters(
        self,
        e: Emitter,
        encodings: Encodings,
        can_saturate: bool = True,
        can_overflow: bool = False,
    ) -> list[str]:
        """The dequantized weight and bias."""
        weight, bias, x = encodings.weight, encodings.bias, encodings.inputs[0]
        assert weight is not None and bias is not None
        stored, zero_point = e.stored_weight(weight, can_saturate, can_overflow)
        real = e.dequantize_channels(stored, weight.scale, zero_point, weight.name)
        name = f"{e.scope}.bias"
        codes = e.constant(bias, np.int32, name)
        if encodings.output is not None:
            return [real, e.dequantize_channels(codes, weight.scale * x.scale, None, name)]
        # Deriving the scale saves four bytes a channel. The runtime folds it when it loads.
        unit = e.op("Mul", e.scales[real], e.constant(x.scale, np.float32))
        return [real, e.op("DequantizeLinear", codes, unit, axis=0)]
