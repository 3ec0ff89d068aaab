"""Operators with weights."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bittrue.importers.onnx_model.operators.table import Ints, converts
from bittrue.importers.onnx_model.operators.windows import AUTO_PADS, Window, amounts, halves

_BOTH = "weight bias"

converts("MatMul", weights="a weight")(lambda a, weight: a @ weight)
converts("Einsum", weights="xs")(lambda *xs, equation: torch.einsum(equation, *xs))
converts("bittrue.Linear", weights=_BOTH)(lambda x, weight, bias=None: F.linear(x, weight, bias))


@converts("Gemm", weights=_BOTH)
def _gemm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    x, weight = x.t() if transA else x, weight if transB else weight.t()
    if alpha == beta == 1 and (bias is None or bias.shape == weight.shape[:1]):
        return F.linear(x, weight, bias)
    y = F.linear(x, weight) if alpha == 1 else alpha * F.linear(x, weight)
    return (y if bias is None or not beta else y + beta * bias).to(x.dtype)


@converts("Conv", weights=_BOTH, auto_pad=AUTO_PADS)
def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    auto_pad: str = "NOTSET",
    group: int = 1,
    kernel_shape: Ints | None = None,  # the weight has it too
) -> Tensor:
    w = Window.of(x.shape[2:], weight.shape[2:], strides, dilations, pads, auto_pad)
    padding = w.before
    if not all(isinstance(n, int) for n in w.before + w.after) or w.before != w.after:
        x, padding = F.pad(x, amounts(w.before, w.after)), [0] * len(padding)
    conv = getattr(F, f"conv{len(padding)}d")
    return conv(x, weight, bias, w.strides, padding, w.dilations, group)


@converts("ConvTranspose", weights=_BOTH, auto_pad=AUTO_PADS)
def _conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    auto_pad: str = "NOTSET",
    group: int = 1,
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
) -> Tensor:
    sizes, rank = x.shape[2:], x.dim() - 2
    w = Window.of(sizes, weight.shape[2:], strides, dilations, pads, "NOTSET")
    before, after, extra = w.before, w.after, output_padding or [0] * rank
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape or [n * s for n, s in zip(sizes, w.strides, strict=True)]
        lists = sizes, w.strides, w.spans, extra, wanted[-rank:]
        totals = [s * (n - 1) + span + e - m for n, s, span, e, m in zip(*lists, strict=True)]
        extra = [e + max(-total, 0) for e, total in zip(extra, totals, strict=True)]
        before, after = halves([max(total, 0) for total in totals], auto_pad == "SAME_UPPER")
    conv = getattr(F, f"conv_transpose{rank}d")
    if before == after:
        return conv(x, weight, bias, w.strides, before, extra, group, w.dilations)
    y = conv(x, weight, bias, w.strides, 0, extra, group, w.dilations)
    return y[(..., *(slice(a, -b or None) for a, b in zip(before, after, strict=True)))]


@converts("BatchNormalization", weights=_BOTH, training_mode=(0,))
def _batch_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Tensor:
    return F.batch_norm(x, running_mean, running_var, weight, bias, eps=epsilon)


@converts("InstanceNormalization", weights=_BOTH)
def _instance_norm(x: Tensor, weight: Tensor, bias: Tensor, epsilon: float = 1e-5) -> Tensor:
    return F.instance_norm(x, weight=weight, bias=bias, eps=epsilon)


@converts("GroupNormalization", weights=_BOTH, stash_type=(1,))
def _group_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    if (repeats := x.shape[1] // len(weight)) > 1:  # one for each group, before opset 21
        weight, bias = weight.repeat_interleave(repeats), bias.repeat_interleave(repeats)
    return F.group_norm(x, num_groups, weight, bias, epsilon)


def _affine(norm: Any, x: Tensor, axis: int, epsilon: float, *terms: Tensor | None) -> Tensor:
    shape = x.shape[axis:]
    if all(term is None or term.shape == shape for term in terms):
        return norm(x, shape, *terms, eps=epsilon)
    y = norm(x, shape, eps=epsilon) * terms[0]
    return y if len(terms) == 1 or terms[1] is None else y + terms[1]


@converts("LayerNormalization", weights=_BOTH, most_outputs=3, stash_type=(1,))
def _layer_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    outputs: int,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    y = _affine(F.layer_norm, x, axis, epsilon, weight, bias)
    if outputs == 1:
        return [y]
    axes = list(range(axis % x.dim(), x.dim()))
    variance, mean = torch.var_mean(x.float(), axes, correction=0, keepdim=True)
    return [y, mean, (variance + epsilon).rsqrt()]


@converts("RMSNormalization", weights="weight", stash_type=(1,))
def _rms_norm(
    x: Tensor, weight: Tensor, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return _affine(F.rms_norm, x, axis, epsilon, weight)


@converts("LpNormalization", p=(1, 2))
def _unit_length(x: Tensor, axis: int = -1, p: int = 2) -> Tensor:
    return F.normalize(x, p, axis, eps=torch.finfo(x.dtype).tiny)


@converts("LRN")
def _local_response(
    x: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    if size % 2:
        return F.local_response_norm(x, size, alpha, beta, bias)
    # An even window reaches further back in PyTorch, and further on in ONNX.
    return F.local_response_norm(x.flip(1), size, alpha, beta, bias).flip(1)
