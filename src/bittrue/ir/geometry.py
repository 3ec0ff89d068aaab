"""What the arguments of convolutions, pools and clamps mean, written out in full."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bittrue.ir.values import AtenCall, Shaped
from bittrue.numerics.formats import Bounds


def per_axis(value: Any, count: int) -> list[Any]:
    """A stride, padding or similar, which ATen allows to be given once for all axes."""
    values = list(value) if isinstance(value, list | tuple) else [value]
    return values * count if len(values) == 1 else values


def spans(kernel: Sequence[int], dilations: Sequence[int]) -> list[int]:
    return [d * (k - 1) + 1 for k, d in zip(kernel, dilations, strict=True)]


def padded(x: Tensor, before: Sequence[int], after: Sequence[int], value: float = 0) -> Tensor:
    """Along the last axes."""
    pairs = zip(before[::-1], after[::-1], strict=True)
    return F.pad(x, [pad for pair in pairs for pad in pair], value=value)


def undilated(codes: Tensor, dilations: Sequence[int], sizes: Sequence[int]) -> Tensor:
    """A kernel of these sizes, with zeros between its taps and after them."""
    spread = codes.new_zeros(*codes.shape[:2], *sizes)
    used = zip(spans(codes.shape[2:], dilations), dilations, strict=True)
    spread[(slice(None), slice(None), *(slice(0, span, d) for span, d in used))] = codes
    return spread


def swapped_channels(weight: Tensor, groups: int) -> Tensor:
    """From a transposed convolution's layout to output channels first, and back."""
    return weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)


@dataclass(frozen=True)
class Convolution:
    strides: list[int]
    dilations: list[int]
    before: list[int]
    after: list[int]
    groups: int
    output_padding: list[int]

    @classmethod
    def of(cls, call: AtenCall, kernel: Sequence[int]) -> "Convolution":
        args, dims = call.args, len(kernel)
        strides, dilations = (per_axis(args[key], dims) for key in ("stride", "dilation"))
        if (padding := args["padding"]) == "same":
            total = [span - 1 for span in spans(kernel, dilations)]
            before, after = [t // 2 for t in total], [t - t // 2 for t in total]
        else:
            before = after = per_axis(0 if padding == "valid" else padding, dims)
        extra = per_axis(args.get("output_padding", 0), dims)
        return cls(strides, dilations, before, after, args["groups"], extra)

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        if self.after != self.before:
            more = [a - b for a, b in zip(self.after, self.before, strict=True)]
            x = padded(x, [0] * len(more), more)
        function = getattr(F, f"conv{len(self.strides)}d")
        return function(x, weight, None, self.strides, self.before, self.dilations, self.groups)

    def convolve_transposed(self, x: Tensor, weight: Tensor) -> Tensor:
        options = self.strides, self.before, self.output_padding, self.groups, self.dilations
        native = swapped_channels(weight, self.groups).contiguous()
        return getattr(F, f"conv_transpose{len(self.strides)}d")(x, native, None, *options)

    def __str__(self) -> str:
        words = [f"strides {self.strides}", f"pads {self.before + self.after}"]
        words += [f"dilations {self.dilations}"] * (max(self.dilations) > 1)
        words += [f"output padding {self.output_padding}"] * any(self.output_padding)
        return f"({', '.join(words + [f'{self.groups} groups'] * (self.groups > 1))})"


@dataclass(frozen=True)
class Window:
    kernel: list[int]
    strides: list[int]
    before: list[int]
    after: list[int]  # includes what `ceil_mode` adds
    counts_padding: bool
    # Padding that a pool's own options cannot express, and that is added to its input instead.
    outer: tuple[int, ...] = ()

    @property
    def has_padding(self) -> bool:
        return any(self.before + self.after)

    @property
    def is_even(self) -> bool:
        """Whether all windows have one divisor."""
        return self.counts_padding or not self.has_padding

    def __str__(self) -> str:
        words = f"{self.kernel}, strides {self.strides}, pads {self.before + self.after}"
        return f"({words}{f' after {list(self.outer)}' * bool(self.outer)})"


def pooling_window(call: AtenCall, source: Shaped) -> Window | None:
    """The pooling as a sliding window with explicit padding, if it is one."""
    dims, args = int(call.op[-2]), call.args
    sizes, results = source.sizes[2:], call.sizes[2:]
    static = [
        (i, o)
        for i, o in zip(sizes, results, strict=True)
        if isinstance(i, int) and isinstance(o, int)
    ]
    if call.rank != dims + 2 or len(call.inputs) > 1 or args.get("divisor_override"):
        return None
    if call.op.startswith("adaptive"):
        if len(static) < dims or any(not o or i % o for i, o in static):
            return None
        kernel = [i // o for i, o in static]
        return Window(kernel, kernel, [0] * dims, [0] * dims, False)
    return None if args["ceil_mode"] and len(static) < dims else sliding_window(call, static)


def sliding_window(call: AtenCall, static: list[tuple[int, int]]) -> Window:
    """`static` has each axis's input and output size, or is empty for a window for any size."""
    dims, args = int(call.op[-2]), call.args
    kernel = per_axis(args["kernel_size"], dims)
    strides, padding = per_axis(args["stride"] or kernel, dims), per_axis(args["padding"], dims)
    after = padding
    if args["ceil_mode"]:
        reach = spans(kernel, per_axis(args.get("dilation", 1), dims))
        # Rounding up adds a window, unless that would start beyond the input.
        after = [min(p + s, n) - 1 for p, s, n in zip(padding, strides, reach, strict=True)]
        for axis, (i, o) in enumerate(static):
            after[axis] = max(
                (o - 1) * strides[axis] + reach[axis] - i - padding[axis], padding[axis]
            )
    if args.get("divisor_override"):  # all padding counts, so that there is one divisor to undo
        return Window(kernel, strides, [0] * dims, [0] * dims, False, (*padding, *after))
    counts_padding = bool(args.get("count_include_pad")) and any(padding)
    if counts_padding and after != padding:  # only the padding that was asked for counts
        beyond = [a - p for a, p in zip(after, padding, strict=True)]
        return Window(kernel, strides, [0] * dims, beyond, False, (*padding, *padding))
    if any(a >= k for a, k in zip(after, kernel, strict=True)):  # a dilated maximum
        return Window(kernel, strides, [0] * dims, [0] * dims, False, (*padding, *after))
    return Window(kernel, strides, padding, after, counts_padding)


def pools_everything(call: AtenCall, source: Shaped) -> bool:
    dims, window = int(call.op[-2]), pooling_window(call, source)
    if call.op.startswith("adaptive") or window is None:
        return call.op.startswith("adaptive") and call.sizes[2:] == (1,) * dims
    unpadded = not (window.has_padding or any(window.outer))
    return unpadded and list(source.sizes[2:]) == window.kernel


def reduced_axes(call: AtenCall, source: Shaped) -> list[int]:
    rank = source.rank
    return sorted(axis % rank for axis in call.args.get("dim") or range(rank)) if rank else []


def epsilon(norm: AtenCall) -> float:
    return torch.finfo(torch.float32).eps if norm.args["eps"] is None else norm.args["eps"]


def clamp_bounds(call: AtenCall) -> Bounds:
    if call.op in ("relu", "relu6"):
        return 0.0, 6.0 if call.op == "relu6" else math.inf
    low, high = (call.args.get(key, call.args.get(f"{key}_val")) for key in ("min", "max"))
    return -math.inf if low is None else float(low), math.inf if high is None else float(high)


def pad_amounts(call: AtenCall) -> list[tuple[int, int]]:
    """Before and after each axis. A negative amount cuts."""
    flat = [*call.args["pad"], *[0] * 2 * call.rank]
    return [(flat[2 * axis], flat[2 * axis + 1]) for axis in reversed(range(call.rank))]


def folded_norm(call: AtenCall) -> tuple[Tensor, Tensor]:
    """A batch norm's gain and shift."""
    weight, bias, mean, variance = map(
        call.known, ("weight", "bias", "running_mean", "running_var")
    )
    gain = (1 if weight is None else weight) / (variance + call.args["eps"]).sqrt()
    return gain, (0 if bias is None else bias) - mean * gain
