"""What XIR's operators compute, by the definitions in AMD's library.

What comes before a `fix` is computed in float64, which holds the DPU's sums exactly.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

# From an operator's inputs, with its attributes and other arguments as keywords.
Kernel = Callable[..., Tensor]
# A pool divides by its area and a factor multiplies that back, which must not move a tie.
_BELOW_A_TIE = 1e-11


def _constant(*, data: bytes, shape: list[int], data_type: str) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, data_type.lower()).reshape(shape).copy())


def _fix(x: Tensor, *, fix_point: int, bit_width: int, **_: Any) -> Tensor:
    codes, end = (x.double() * 2.0**fix_point + (0.5 + _BELOW_A_TIE)).floor(), 2 ** (bit_width - 1)
    return (codes.clamp(-end, end - 1) * 2.0**-fix_point).float()


def _on_images(function: Kernel) -> Kernel:
    """The function takes and gives channels first."""
    return lambda x, **a: function(x.permute(0, 3, 1, 2), **a).permute(0, 2, 3, 1)


def _convolution(
    x: Tensor, *, depthwise: bool, transposed: bool, weights: Tensor, bias: Any = None, **a: Any
) -> Tensor:
    weight = weights.double().permute((3, 0, 1, 2) if depthwise else (0, 3, 1, 2))
    x, strides, pads = x.double(), a["stride"][::-1], a["pad"]
    if transposed:  # a convolution of the input with zeros between its pixels
        sizes = [(n - 1) * stride + 1 for n, stride in zip(x.shape[2:], strides, strict=True)]
        spread = x.new_zeros(*x.shape[:2], *sizes)
        spread[:, :, :: strides[0], :: strides[1]] = x
        reach = [d * (k - 1) for k, d in zip(a["kernel"], a["dilation"], strict=True)]
        x, strides, pads = spread, [1, 1], [reach[i // 2] - pad for i, pad in enumerate(pads)]
    groups, bias = x.shape[1] if depthwise else 1, None if bias is None else bias.double()
    return F.conv2d(F.pad(x, pads), weight, bias, strides, 0, a["dilation"][::-1], groups)


def _max_pool(x: Tensor, *, kernel: Any, stride: Any, pad: Any, **_: Any) -> Tensor:
    return F.max_pool2d(F.pad(x, pad, value=-math.inf), kernel[::-1], stride[::-1])


def _average_pool(x: Tensor, *, kernel: Any, stride: Any, pad: Any, **a: Any) -> Tensor:
    mean = partial(F.avg_pool2d, kernel_size=kernel[::-1], stride=stride[::-1])
    counted = F.pad(torch.ones_like(x[:1, :1]).double(), pad, value=float(a["count_include_pad"]))
    return mean(F.pad(x.double(), pad)) / mean(counted)


def _resize(x: Tensor, *, mode: str, align_corners: bool, size: Any = None, **a: Any) -> Tensor:
    if size is None:
        size = torch.tensor(x.shape[2:]) * torch.tensor(a["scale"][::-1])
    if mode == "NEAREST":
        return F.interpolate(x.contiguous(), size.int().tolist())
    return F.interpolate(x.double(), size.int().tolist(), None, "bilinear", align_corners)


def _pad(x: Tensor, *, paddings: list[int], mode: str, constant_values: list[float]) -> Tensor:
    options: Any = {"constant_values": constant_values[0]} if mode == "CONSTANT" else {}
    pairs, kind = np.reshape(paddings, (-1, 2)), mode.lower()
    return torch.from_numpy(np.pad(x.numpy(), pairs, kind, **options))  # type: ignore[call-overload]


def _matmul(a: Tensor, b: Tensor, *, transpose_b: bool, bias: Any = 0, **_: Any) -> Tensor:
    return a.double() @ (b.mT if transpose_b else b).double() + bias


def _reduction(function: Kernel) -> Kernel:
    return lambda x, axis, keep_dims: function(x.double(), axis, keep_dims)


def _in_float32(function: Kernel) -> Kernel:
    return lambda x: function(x.float())


KERNELS: dict[str, Kernel] = {
    "const": _constant,
    "fix": _fix,
    "matmul": _matmul,
    "scale": lambda x, scale, axis, bias=0: x.double() * scale + bias,
    "maxpool2d": _on_images(_max_pool),
    "avgpool2d": _on_images(_average_pool),
    "resize": _on_images(_resize),
    "pixel-shuffle": _on_images(
        lambda x, scale, upscale: (F.pixel_shuffle if upscale else F.pixel_unshuffle)(x, scale)
    ),
    "pad": _pad,
    "reshape": lambda x, shape: x.reshape(shape),
    "transpose": lambda x, order: x.permute(order),
    "strided_slice": lambda x, begin, end, strides: x[tuple(map(slice, begin, end, strides))],
    "concat": lambda *parts, axis: torch.cat(parts, axis),
    "softmax": lambda x, axis: x.float().softmax(axis),
    "relu": F.relu,
    "relu6": F.relu6,
    "leaky-relu": lambda x, alpha: F.leaky_relu(x, alpha),
    "hard-sigmoid": lambda x: F.relu6(x.double() + 3) / 6,
    "swish": _in_float32(F.silu),
    "gelu": _in_float32(F.gelu),
    "reduction_mean": _reduction(torch.mean),
    "reduction_sum": _reduction(torch.sum),
    "reduction_max": _reduction(torch.amax),
}
KERNELS |= {name: _in_float32(getattr(torch, name)) for name in ("sigmoid", "tanh", "exp", "neg")}
KERNELS |= {
    name: lambda *inputs, name=name: reduce(getattr(torch, name), inputs)
    for name in ("add", "sub", "mul", "div", "min", "max")
}
KERNELS |= {
    f"{'transposed-' * transposed}{'depthwise-' * depthwise}conv2d": _on_images(
        partial(_convolution, depthwise=depthwise, transposed=transposed)
    )
    for transposed in (False, True)
    for depthwise in (False, True)
}
