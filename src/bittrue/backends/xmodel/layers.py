"""Convolutions, linear layers and scales, with fixed or with float parameters."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bittrue.backends.xmodel.writer import Held, Writer
from bittrue.errors import Unwritable
from bittrue.ir.geometry import Convolution
from bittrue.ir.layout import NHWC, plain


@dataclass(frozen=True)
class Parameters:
    """Real values, the weight with its output channels first, and their fix positions if any."""

    weight: Tensor
    bias: Tensor | None
    weight_position: int | None = None
    bias_position: int | None = None

    def written(self, e: Writer, weight: Tensor) -> tuple[Held, Held | None]:
        """`weight` is this one in the file's layout."""
        held = e.fix(e.constant(weight, "weight"), self.weight_position)
        if self.bias is None:
            return held, None
        return held, e.fix(e.constant(self.bias, "bias"), self.bias_position)


def as_image(e: Writer, x: Held) -> Held:
    """A sequence becomes an image of one row."""
    if len(x.shape) not in (3, 4):
        raise Unwritable("a window over three dimensions, or over an input with no batch axis")
    return e.arranged(e.reshaped(x, planar(x.shape)) if len(x.shape) == 3 else x, NHWC)


def planar(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape if len(shape) == 4 else (*shape[:2], 1, *shape[2:])


def width_first(values: list[int]) -> list[int]:
    return [*values[::-1], 1][:2]


def sides(before: list[int], after: list[int]) -> list[int]:
    """Left, right, top and bottom."""
    return [*(n for pair in zip(before[::-1], after[::-1], strict=True) for n in pair), 0, 0][:4]


def _dense(weight: Tensor, groups: int) -> Tensor:
    """One group, with zeros between the channels of different ones."""
    blocks = torch.block_diag(*weight.flatten(1).chunk(groups))
    return blocks.view(len(weight), -1, *weight.shape[2:])


def convolution(
    e: Writer,
    x: Held,
    given: Parameters,
    geometry: Convolution,
    shape: tuple[int, ...],
    transposed: bool,
) -> Held:
    x, weight = as_image(e, x), given.weight.reshape(planar(given.weight.shape))
    depthwise = geometry.groups > 1 and weight.shape[:2] == (geometry.groups, 1)
    weight = weight.transpose(0, 1) if depthwise else _dense(weight, geometry.groups)
    after = [a - extra for a, extra in zip(geometry.after, geometry.output_padding, strict=True)]
    if min(after) < 0:
        raise Unwritable("a transposed convolution with more output_padding than padding")
    weights, bias = given.written(e, (weight.flip(2, 3) if transposed else weight).permute(NHWC))
    attributes = {
        "kernel": width_first(list(weight.shape[2:])),
        "stride": width_first(geometry.strides),
        "dilation": width_first(geometry.dilations),
        "pad": sides(geometry.before, after),
        "pad_mode": "FLOOR",
    }
    kind = f"{'transposed-' * transposed}{'depthwise-' * depthwise}conv2d"
    arguments = {"weights": weights, "bias": bias}
    y = e.op(kind, [x], planar(shape), name=e.scope, arguments=arguments, attributes=attributes)
    return y if len(shape) == 4 else e.reshaped(y, shape)


def linear(e: Writer, x: Held, given: Parameters) -> Held:
    weight, shape = given.weight, (*x.shape[:-1], len(given.weight))
    if image := x.image:  # the DPU cannot transpose, so the weight's columns move instead
        weight = weight.unflatten(1, image.shape[1:]).permute(NHWC).flatten(1)
        x = e.recut(image, x.shape, plain(2))
    x = e.reshaped(x, (1, *x.shape)) if len(x.shape) == 1 else e.arranged(x, plain(len(shape)))
    weights, bias = given.written(e, weight)
    y = e.op(
        "matmul",
        [x, weights],
        (*x.shape[:-1], shape[-1]),
        name=e.scope,
        arguments={"bias": bias},
        attributes={"transpose_a": False, "transpose_b": True},
    )
    return e.recut(y, shape, plain(len(shape)))


def scale(e: Writer, x: Held, given: Parameters) -> Held:
    rank = len(x.shape)
    x, (gain, bias) = (
        e.arranged(x, (0, *range(2, rank), 1)),
        given.written(e, given.weight.flatten()),
    )
    arguments = {"scale": gain, "bias": bias}
    return e.op("scale", [x], name=e.scope, arguments=arguments, attributes={"axis": rank - 1})


def flattened(e: Writer, x: Held, shape: tuple[int, ...]) -> Held:
    """A reshape, which remembers an image that it turns into rows."""
    y = e.reshaped(x, shape)
    is_rows = x.order == NHWC and len(shape) == 2 and shape[0] == x.shape[0]
    return replace(y, image=x) if is_rows else y
