"""Convolutions in one to three dimensions: plain, grouped and transposed."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bittrue.capture.graph import Graph, Node, Ref
from bittrue.numerics import pairs
from bittrue.numerics.engines.base import Window
from bittrue.operators.base import Encodings, per_axis
from bittrue.operators.emitter import Emitter
from bittrue.operators.standard_emitter import StandardEmitter
from bittrue.operators.weighted import Weighted


def _geometry(node: Node, dims: int) -> tuple[list[int], list[int]]:
    return per_axis(node.args["stride"], dims), per_axis(node.args["dilation"], dims)


def _spans(kernel: Sequence[int], dilations: Sequence[int]) -> list[int]:
    return [d * (k - 1) + 1 for k, d in zip(kernel, dilations, strict=True)]


def _undilated(codes: Tensor, dilations: Sequence[int], sizes: Sequence[int]) -> Tensor:
    """A kernel of these sizes, with zeros between its taps and after them."""
    spread = codes.new_zeros(*codes.shape[:2], *sizes)
    spans = _spans(codes.shape[2:], dilations)
    used = [slice(0, span, d) for span, d in zip(spans, dilations, strict=True)]
    spread[(slice(None), slice(None), *used)] = codes
    return spread


def _pads(node: Node, kernel: Any) -> list[int]:
    """All the leading pads, then all the trailing ones."""
    padding, dims = node.args["padding"], len(kernel)
    if padding == "same":
        total = [d * (k - 1) for k, d in zip(kernel, _geometry(node, dims)[1], strict=True)]
        return [t // 2 for t in total] + [t - t // 2 for t in total]
    return per_axis(0 if padding == "valid" else padding, dims) * 2


class _Convolution(Weighted):
    def refusal(self, node: Node, graph: Graph) -> str | None:
        if node.rank != graph[node.args["weight"]].rank:
            return "its input has no batch axis"
        return super().refusal(node, graph)

    def facts(self, node: Node, graph: Graph, lanes: int) -> dict[str, Any]:
        kernel = list(graph[node.args["weight"]].example[2:])
        dims, facts = len(kernel), self.channel_facts(node, graph, lanes)
        (strides, dilations), pads = _geometry(node, dims), _pads(node, kernel)
        spans = [d * (k - 1) for k, d in zip(kernel, dilations, strict=True)] * 2
        channels = graph[node.first].example[1]
        return facts | {
            "kernel": kernel,
            "stride": strides,
            "dilation": dilations,
            "square": len(set(kernel)) == 1,
            "equal_strides": len(set(strides)) == 1,
            "padding": pads[:dims],
            "trailing_padding": pads[dims:],
            "excess_padding": [max(p - span, 0) for p, span in zip(pads, spans, strict=True)],
            "output_padding": per_axis(node.args.get("output_padding", 0), dims),
            "taps": [k / s for k, s in zip(kernel, strides, strict=True)],
            "dilated_blocks": math.ceil(max(dilations) * channels / lanes),
            "weight_depth": math.prod(kernel) * facts["input_blocks"],
        }

    def standard_conv(
        self, e: StandardEmitter, x: str, encodings: Encodings, **attributes: Any
    ) -> str:
        weight = encodings.weight
        assert weight is not None
        dilations = attributes.get("dilations", [1])
        if e.qnn and max(dilations) > 1 and max(attributes["strides"]) > 1:
            # The HTP refuses most such depthwise layers, and rounds the others in another way.
            spans = _spans(weight.codes.shape[2:], dilations)
            weight = replace(weight, codes=_undilated(weight.codes, dilations, spans))
            attributes["dilations"] = [1] * len(spans)
        if weight.codes.shape[1:] == (1, 1, 1) and attributes["group"] > 1:
            # TIDL has no 1x1 depthwise kernel, and Qualcomm's emulator gets it wrong.
            weight = replace(weight, codes=F.pad(weight.codes, [1] * 4))
            attributes |= {"pads": [pad + 1 for pad in attributes["pads"]], "dilations": [1, 1]}
        inputs = x, e.weight(weight), e.bias(encodings)
        y = e.op("Conv", *inputs, kernel_shape=weight.codes.shape[2:], main=True, **attributes)
        return e.finish(y, encodings.output)

    def emit_conv(self, e: Emitter, codes: str, encodings: Encodings, **attributes: Any) -> str:
        weight, bias, grid = encodings.weight, encodings.bias, encodings.inputs[0]
        assert weight is not None and bias is not None
        attributes["kernel_shape"] = list(weight.codes.shape[2:])
        if encodings.output is None and max(weight.format.bits, grid.storage_bits) <= 8:
            stored, zero_point = e.stored_weight(weight)
            zero_points = e.constant(grid.zero_point, np.uint8), e.constant(zero_point)
            acc = e.op("ConvInteger", codes, stored, *zero_points, main=True, **attributes)
            column = bias.view(-1, *[1] * (weight.codes.dim() - 2))
            acc = e.op("Add", acc, e.constant(column, np.int32, f"{e.scope}.bias"))
            y = e.dequantize_channels(acc, weight.scale * grid.scale, None, e.scope, axis=1)
            # With one scale, the runtime would try to carry int32 on through a following move.
            return y if len(weight.scale) > 1 else e.barrier(y)
        # Depthwise kernels add in 32 bits on every CPU, and are faster with signed weights.
        depthwise = weight.codes.shape[:2] == (attributes["group"], 1) and attributes["group"] > 1
        safe = depthwise or (weight.format.bits == 8 and pairs.cannot_saturate(weight.codes))
        can_overflow = grid.storage_bits == 8 and pairs.can_overflow_on_arm(weight.codes)
        parameters = self.emit_parameters(e, encodings, not safe, can_overflow)
        y = e.op("Conv", e.dequantize(codes, grid), *parameters, main=True, **attributes)
        return y if encodings.output is None else e.quantize(y, encodings.output)


class Conv(_Convolution):
    names = ("conv1d", "conv2d", "conv3d")
    kernel = "conv"

    def apply(self, node: Node, x: Tensor, weight: Tensor) -> Tensor:
        a = node.args
        return getattr(F, node.op)(
            x, weight, None, a["stride"], a["padding"], a["dilation"], a["groups"]
        )

    def family(self, node: Node, graph: Graph) -> str:
        depthwise = graph[node.args["weight"]].example[:2] == (self.groups(node), 1)
        return "depthwise_conv" if depthwise and self.groups(node) > 1 else "conv"

    def depthwise_window(self, node: Node, graph: Graph) -> Window:
        if self.family(node, graph) != "depthwise_conv":
            return None
        kernel = graph[node.args["weight"]].example[2:]
        strides, dilations = _geometry(node, len(kernel))
        return _spans(kernel, dilations), strides

    def pads_with_zeros(self, node: Node, graph: Graph) -> bool:
        return any(self._attributes(node, graph)["pads"])

    def patches(self, node: Node, x: Tensor, shape: torch.Size, count: int) -> Tensor:
        dims = len(shape) - 2
        pads = _pads(node, shape[2:])
        x = F.pad(x, [pad for axis in reversed(range(dims)) for pad in pads[axis::dims]])
        for axis, (size, stride, dilation) in enumerate(
            zip(shape[2:], *_geometry(node, dims), strict=True)
        ):
            x = x.unfold(2 + axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
        x = x.movedim(1, 1 + dims)
        positions = x.shape[: 1 + dims]
        chosen = torch.randperm(positions.numel())[:count].sort().values
        picked = x[torch.unravel_index(chosen.to(x.device), positions)]
        return picked.reshape(len(chosen), self.groups(node), -1).transpose(0, 1)

    def _attributes(self, node: Node, graph: Graph) -> dict[str, Any]:
        kernel = graph[node.args["weight"]].example[2:]
        strides, dilations = _geometry(node, len(kernel))
        return {
            "strides": strides,
            "dilations": dilations,
            "pads": _pads(node, kernel),
            "group": self.groups(node),
        }

    def emit(self, e: Emitter, node: Node) -> str | None:
        if node.rank != e.graph[node.args["weight"]].rank:
            return None
        inputs = [e.read(node.args[key]) for key in ("input", "weight", "bias") if node.args[key]]
        return e.op("Conv", *inputs, main=True, **self._attributes(node, e.graph))

    def emit_integer(self, e: Emitter, node: Node, encodings: Encodings) -> str:
        codes = e.codes[node.first.name][0]
        return self.emit_conv(e, codes, encodings, **self._attributes(node, e.graph))

    def emit_standard(self, e: StandardEmitter, node: Node, encodings: Encodings) -> str:
        attributes = self._attributes(node, e.graph)
        return self.standard_conv(e, e.read(node.first), encodings, **attributes)


class ConvTranspose(_Convolution):
    """ONNX Runtime has no integer kernel for it, and is given an equal plain convolution.

    With stride s, every s-th output sees the same taps of the kernel. Each such phase becomes an
    output channel, and the phases are interleaved afterwards.
    """

    names = ("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
    kernel = "conv_transpose"

    def canonical(self, node: Node, weight: Tensor) -> Tensor:
        return weight.unflatten(0, (self.groups(node), -1)).transpose(1, 2).flatten(0, 1)

    native = canonical

    def pads_with_zeros(self, node: Node, graph: Graph) -> bool:
        return True

    def apply(self, node: Node, x: Tensor, weight: Tensor) -> Tensor:
        options = [
            node.args[k] for k in ("stride", "padding", "output_padding", "groups", "dilation")
        ]
        return getattr(F, node.op)(x, self.native(node, weight).contiguous(), None, *options)

    def _ending(self, node: Node, dims: int) -> tuple[list[int], list[int], list[int]]:
        """Taps of zero to append, trailing pads, and an output padding below the stride.

        PyTorch lets the output padding reach the dilation, which ONNX Runtime refuses.
        """
        strides, dilations = _geometry(node, dims)
        padding, extra = (per_axis(node.args[key], dims) for key in ("padding", "output_padding"))
        if (np.array(extra) < strides).all():
            return [0] * dims, padding, extra
        taps = np.ceil(np.divide(extra, dilations)).astype(int)
        return taps.tolist(), (taps * dilations + padding - extra).tolist(), [0] * dims

    def emit(self, e: Emitter, node: Node) -> str | None:
        dims = e.graph[node.args["weight"]].rank - 2
        (taps, trailing, extra), (strides, dilations) = (
            self._ending(node, dims),
            _geometry(node, dims),
        )
        x, *parameters = (e.read(node.args[k]) for k in ("input", "weight", "bias") if node.args[k])
        if any(taps):
            parameters[0] = e.op("Pad", parameters[0], e.ints([0] * (dims + 4) + taps))
        alone = node.rank == dims + 1  # it has no batch axis
        y = e.op(
            "ConvTranspose",
            e.op("Unsqueeze", x, e.ints([0])) if alone else x,
            *parameters,
            strides=strides,
            dilations=dilations,
            pads=per_axis(node.args["padding"], dims) + trailing,
            output_padding=extra,
            group=self.groups(node),
            main=True,
        )
        return e.op("Squeeze", y, e.ints([0])) if alone else y

    def emit_standard(self, e: StandardEmitter, node: Node, encodings: Encodings) -> str:
        weight, dims = encodings.weight, node.rank - 2
        assert weight is not None
        strides, dilations = _geometry(node, dims)
        padding, (taps, trailing, extra) = (
            per_axis(node.args["padding"], dims),
            self._ending(node, dims),
        )
        if e.qnn and (np.array(extra) > padding).any():
            # The emulator gets outputs that no tap reaches wrong, so taps of zero reach them.
            taps, extra = extra, [0] * dims
        codes = F.pad(weight.codes, [n for count in taps[::-1] for n in (0, count)])
        stored = e.weight(replace(weight, codes=self.native(node, codes)), axis=1)
        y = e.op(
            "ConvTranspose",
            *(e.read(node.first), stored, e.bias(encodings)),
            kernel_shape=codes.shape[2:],
            strides=strides,
            dilations=dilations,
            pads=padding + trailing,
            output_padding=extra,
            group=self.groups(node),
            main=True,
        )
        return e.finish(y, encodings.output)

    def emit_integer(self, e: Emitter, node: Node, encodings: Encodings) -> str:
        weight, bias, dims = encodings.weight, encodings.bias, node.rank - 2
        assert weight is not None and bias is not None
        strides, dilations = _geometry(node, dims)
        padding, extra = (per_axis(node.args[key], dims) for key in ("padding", "output_padding"))
        spans = _spans(weight.codes.shape[2:], dilations)
        taps = [math.ceil(span / s) for span, s in zip(spans, strides, strict=True)]
        spread = _undilated(weight.codes, dilations, np.multiply(taps, strides).tolist())
        spread = spread.view(
            *spread.shape[:2], *(n for pair in zip(taps, strides, strict=True) for n in pair)
        )
        tap_axes, phase_axes = list(range(2, 2 + 2 * dims, 2)), list(range(3, 3 + 2 * dims, 2))
        phased = spread.flip(tap_axes).permute(0, *phase_axes, 1, *tap_axes).flatten(0, dims)
        phases = math.prod(strides)
        scale = weight.scale.repeat_interleave(phases) if len(weight.scale) > 1 else weight.scale
        surplus = np.multiply(taps, strides) + padding - spans - extra
        longer = np.maximum(-(surplus // strides), 0)
        y = self.emit_conv(
            e,
            e.codes[node.first.name][0],
            replace(
                encodings,
                weight=replace(weight, codes=phased, scale=scale),
                bias=bias.repeat_interleave(phases),
            ),
            pads=[t - 1 for t in taps] + (longer + taps - 1).tolist(),
            group=self.groups(node),
        )
        y = _interleave(e, y, len(bias), strides)
        trailing = (surplus + longer * strides).tolist()
        if any(padding) or any(trailing):
            ends = e.ints([-n or 2**62 for n in trailing])
            y = e.op("Slice", y, e.ints(padding), ends, e.ints(range(2, node.rank)))
        return y


def _interleave(e: Emitter, y: str, channels: int, strides: list[int]) -> str:
    dims = len(strides)
    if max(strides) == 1:
        return y
    if dims == 2 and strides[0] == strides[1]:
        return e.op("DepthToSpace", y, blocksize=strides[0], mode="CRD")
    sizes = e.op("Shape", y, start=2)
    y = e.op("Reshape", y, e.ints([0, channels, *strides, sizes]))
    y = e.op("Transpose", y, perm=[0, 1, *(a for i in range(dims) for a in (2 + dims + i, 2 + i))])
    return e.op("Reshape", y, e.ints([0, channels, e.op("Mul", sizes, e.ints(strides))]))


class ChannelAffine(_Convolution):
    """A per-channel scale and shift with no layer to fold into, as a 1x1 depthwise convolution."""

    kernel = "conv"

    def weight(self, node: Node) -> Ref | None:
        return None

    def bias(self, node: Node) -> Ref | None:
        return None

    def operands(self, node: Node, graph: Graph) -> list[str]:
        return [name for name in node.inputs if name not in graph.constants]

    def apply(self, node: Node, x: Tensor, weight: Tensor) -> Tensor:
        return x * weight.view(-1, *[1] * (node.rank - 2))

    def family(self, node: Node, graph: Graph) -> str:
        return "depthwise_conv"

    def facts(self, node: Node, graph: Graph, lanes: int) -> dict[str, Any]:
        return {"rank": 4, "output_blocks": math.ceil(node.example[1] / lanes)}

    def emit_standard(self, e: StandardEmitter, node: Node, encodings: Encodings) -> str:
        x, channels = e.read(Ref(e.dequantized[0])), node.sizes[1]
        assert encodings.weight is not None
        if node.rank != 4:
            planar = e.op("Reshape", x, e.ints([0, channels, 1, -1]))
            x = e.on_grid(planar, encodings.inputs[0])
        weight = replace(encodings.weight, codes=encodings.weight.codes.view(-1, 1, 1, 1))
        y = self.standard_conv(
            e, x, replace(encodings, weight=weight), group=channels, pads=[0] * 4
        )
        return y if node.rank == 4 else e.reshape_result(y, encodings.output, node)

    def emit_integer(self, e: Emitter, node: Node, encodings: Encodings) -> str:
        codes, channels = e.codes[e.dequantized[0]][0], node.sizes[1]
        assert encodings.weight is not None
        shaped = encodings.weight.codes.view(-1, 1, *[1] * max(node.rank - 2, 1))
        encodings = replace(encodings, weight=replace(encodings.weight, codes=shaped))
        if node.rank > 2:
            return self.emit_conv(e, codes, encodings, group=channels)
        y = self.emit_conv(e, e.op("Unsqueeze", codes, e.ints([2])), encodings, group=channels)
        return e.op("Squeeze", y, e.ints([2]))


CHANNEL_AFFINE = ChannelAffine()
