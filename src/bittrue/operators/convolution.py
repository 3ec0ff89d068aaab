"""Convolutions in one to three dimensions: plain, grouped and transposed."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bittrue.graph.float_run import Constants
from bittrue.graph.nodes import Graph, Node
from bittrue.ir import ops
from bittrue.ir.geometry import Convolution, padded, swapped_channels
from bittrue.ir.groups import CONVOLUTIONS
from bittrue.ir.values import Ref
from bittrue.operators.base import Maker
from bittrue.operators.weighted import Weighted


def _geometry(node: Node, graph: Graph) -> Convolution:
    return Convolution.of(node, graph[node.args["weight"]].example[2:])


class _Convolution(Weighted):
    def refusal(self, node: Node, graph: Graph) -> str | None:
        if node.rank != graph[node.args["weight"]].rank:
            return "its input has no batch axis"
        return super().refusal(node, graph)

    def facts(self, node: Node, graph: Graph, lanes: int) -> dict[str, Any]:
        kernel = list(graph[node.args["weight"]].example[2:])
        geometry, facts = _geometry(node, graph), self.channel_facts(node, graph, lanes)
        strides, dilations, pads = (
            geometry.strides,
            geometry.dilations,
            geometry.before + geometry.after,
        )
        spans = [d * (k - 1) for k, d in zip(kernel, dilations, strict=True)] * 2
        channels = graph[node.first].example[1]
        return facts | {
            "kernel": kernel,
            "stride": strides,
            "dilation": dilations,
            "square": len(set(kernel)) == 1,
            "equal_strides": len(set(strides)) == 1,
            "padding": geometry.before,
            "trailing_padding": geometry.after,
            "excess_padding": [max(p - span, 0) for p, span in zip(pads, spans, strict=True)],
            "output_padding": geometry.output_padding,
            "taps": [k / s for k, s in zip(kernel, strides, strict=True)],
            "dilated_blocks": math.ceil(max(dilations) * channels / lanes),
            "weight_depth": math.prod(kernel) * facts["input_blocks"],
        }


class Conv(_Convolution):
    names = tuple(sorted(CONVOLUTIONS))
    kernel = "conv"

    def apply(self, node: Node, x: Tensor, weight: Tensor) -> Tensor:
        return Convolution.of(node, weight.shape[2:]).convolve(x, weight)

    def family(self, node: Node, graph: Graph) -> str:
        depthwise = graph[node.args["weight"]].example[:2] == (self.groups(node), 1)
        return "depthwise_conv" if depthwise and self.groups(node) > 1 else "conv"

    def pads_with_zeros(self, node: Node, graph: Graph) -> bool:
        return any(_geometry(node, graph).after)

    def patches(self, node: Node, x: Tensor, shape: torch.Size) -> Tensor:
        geometry = Convolution.of(node, shape[2:])
        x = padded(x, geometry.before, geometry.after) if any(geometry.after) else x
        for axis, (size, stride, dilation) in enumerate(
            zip(shape[2:], geometry.strides, geometry.dilations, strict=True)
        ):
            x = x.unfold(2 + axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
        return x.movedim(1, -1)

    def lower(self, node: Node, graph: Graph, operands: list[str], constants: Constants) -> Maker:
        return partial(ops.Conv, geometry=_geometry(node, graph))


class ConvTranspose(_Convolution):
    names = ("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
    kernel = "conv_transpose"

    def canonical(self, node: Node, weight: Tensor) -> Tensor:
        return swapped_channels(weight, self.groups(node))

    native = canonical

    def pads_with_zeros(self, node: Node, graph: Graph) -> bool:
        return True

    def apply(self, node: Node, x: Tensor, weight: Tensor) -> Tensor:
        return Convolution.of(node, weight.shape[2:]).convolve_transposed(x, weight)

    def lower(self, node: Node, graph: Graph, operands: list[str], constants: Constants) -> Maker:
        return partial(ops.ConvTranspose, geometry=_geometry(node, graph))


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
        channels = node.example[1]
        return {"rank": 4, "groups": channels, "output_blocks": math.ceil(channels / lanes)}

    def lower(self, node: Node, graph: Graph, operands: list[str], constants: Constants) -> Maker:
        return ops.ChannelScale


CHANNEL_AFFINE = ChannelAffine()
