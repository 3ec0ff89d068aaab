"""Equal operators in place of those that CMSIS-NN or ESP-NN refuse or get wrong.

Firmware links one of these libraries in place of tflite-micro's reference kernels, and most of
their faults are silent. The files that are named are those of CMSIS-NN 99f736a6, of tflite-micro
90b983c2b under `kernels/cmsis_nn`, and of ESP-NN d45b843.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from bittrue.backends.litert.flatbuffer import schema
from bittrue.backends.litert.writer import MOST_JOINED, Operator, Tensor, numbers
from bittrue.backends.protocol import registering
from bittrue.errors import Unwritable

_RANK = 4
_LONGEST = 2**16 - 1  # both libraries keep a tensor's sizes in uint16_t
_LONGEST_DEPTHWISE = 2**15 - 1  # arm_depthwise_conv_s8.c keeps a place in the image in int16_t


@dataclass
class _Rewrite:
    """Collects the operators that stand for one, whose result the last of them gives."""

    op: Operator
    made: list[Operator] = field(default_factory=list)

    def add(
        self, kind: str, inputs: Sequence[Tensor], shape: Sequence[int], **options: Any
    ) -> Tensor:
        """The result has the first input's type, or for the operator's own kind its result's."""
        like = self.op.output if kind == self.op.kind else inputs[0]
        y = replace(like, name=self.op.output.name, shape=list(shape), data=None)
        y.maker = Operator(kind, list(inputs), y, options)
        self.made.append(y.maker)
        return y

    def again(self, inputs: Sequence[Tensor], shape: Sequence[int], **changes: Any) -> Tensor:
        return self.add(self.op.kind, inputs, shape, **self.op.options | changes)

    def reshaped(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        if x.shape == list(shape):
            return x
        if x.data is not None:
            return replace(x, shape=list(shape), data=x.data.reshape(shape))
        return self.add("RESHAPE", [x, numbers(shape)], shape)

    def sliced(self, x: Tensor, axis: int, start: int, stop: int) -> Tensor:
        starts = [start * (a == axis) for a in range(len(x.shape))]
        stops = [stop if a == axis else size for a, size in enumerate(x.shape)]
        limits = map(numbers, (starts, stops, [1] * len(stops)))
        return self.add("STRIDED_SLICE", [x, *limits], np.subtract(stops, starts).tolist())

    def padded(self, x: Tensor, axis: int, before: int, after: int) -> Tensor:
        amounts = [(before, after) if a == axis else (0, 0) for a in range(len(x.shape))]
        shape = [size + sum(pair) for size, pair in zip(x.shape, amounts, strict=True)]
        return self.add("PAD", [x, numbers(amounts)], shape) if before or after else x

    def joined(self, parts: list[Tensor]) -> Tensor:
        """Along the channels."""
        if len(parts) > MOST_JOINED:
            starts = range(0, len(parts), MOST_JOINED)
            return self.joined([self.joined(parts[i : i + MOST_JOINED]) for i in starts])
        shape = [*parts[0].shape[:3], sum(x.shape[3] for x in parts)]
        return self.add("CONCATENATION", parts, shape, axis=3) if parts[1:] else parts[0]


_Form = Callable[[_Rewrite], Tensor | None]  # None: the operator is right as it is
_FORMS: dict[str, _Form] = {}
_rewrites = partial(registering, _FORMS)


def for_every_kernel(op: Operator) -> list[Operator]:
    """Operators that the reference kernels, CMSIS-NN and ESP-NN all compute as `op` is meant."""
    rewrite = _Rewrite(op)
    if op.kind not in _FORMS or (y := _FORMS[op.kind](rewrite)) is None:
        return [op]
    rewrite.reshaped(y, op.output.shape)
    rewrite.made[-1].output, op.output.maker = op.output, rewrite.made[-1]
    return [new for each in rewrite.made for new in for_every_kernel(each)]


def by_bytes(op: Operator) -> list[Operator]:
    """gather.cc takes no 16-bit codes, so each byte of a table's is gathered on its own."""
    if op.kind != "GATHER" or op.output.type != "INT16":
        return [op]
    (table, indices), y, made = op.inputs, op.output, list[Operator]()
    if table.data is None:
        raise Unwritable("a GATHER of 16 bits for a microcontroller")

    def add(kind: str, inputs: list[Tensor], result: Tensor, **options: Any) -> Tensor:
        result.maker = Operator(kind, inputs, result, options)
        made.append(result.maker)
        return result

    def part(codes: np.ndarray, factor: int, zero_point: int) -> Tensor:
        narrow: Any = {"type": "INT8", "scales": [y.scales[0] * factor], "zero_point": zero_point}
        rows = replace(table, data=(codes + zero_point).astype(np.int8), **narrow)
        return add(
            "QUANTIZE",
            [add("GATHER", [rows, indices], replace(y, **narrow), **op.options)],
            replace(y),
        )

    add(
        "ADD",
        [part(table.data >> 8, 256, 0), part(table.data & 255, 1, -128)],
        y,
        potScaleInt16=False,
    )
    return made


def _check_sizes(op: Operator, most: int = _LONGEST) -> None:
    x, y = op.inputs[2 if op.kind == "TRANSPOSE_CONV" else 0], op.output
    for size, limit in zip((*x.shape, *y.shape), (_LONGEST, most, most, _LONGEST) * 2, strict=True):
        if size > limit:
            raise Unwritable(
                f"a {op.kind} with an axis of {size:,} for a microcontroller, whose optimized "
                f"kernels count to {limit:,}"
            )


@_rewrites("MAX_POOL_2D AVERAGE_POOL_2D TRANSPOSE_CONV")
def _window(r: _Rewrite) -> None:
    _check_sizes(r.op)


@_rewrites("DEPTHWISE_CONV_2D")
def _depthwise(r: _Rewrite) -> None:
    _check_sizes(r.op, _LONGEST_DEPTHWISE)


@_rewrites("CONV_2D")
def _convolution(r: _Rewrite) -> Tensor | None:
    x, weight, _ = r.op.inputs
    if x.shape[3] > weight.shape[3]:
        return _by_groups(r)
    if (
        x.shape[3] > _LONGEST
        and weight.shape[1:3] == [1, 1]
        and x.shape[:3] == r.op.output.shape[:3]
    ):
        return _in_rows(r)
    _check_sizes(r.op)
    if (count := math.prod(weight.shape[1:])) > _LONGEST:
        if x.type == "INT16":  # arm_nn_mat_mult_kernel_s16.c
            raise Unwritable(f"a sum of {count:,} products of 16 bits, for a microcontroller")
        if math.prod(r.op.output.shape[1:3]) % 2:
            return _in_pairs(r)
    is_row = x.shape[1] == weight.shape[1] == r.op.options["dilationWFactor"] == 1
    return _framed_row(r) if is_row and weight.shape[2] > 1 else None


def _by_groups(r: _Rewrite) -> Tensor:
    """Only arm_convolve_s8.c has groups: at other widths they are ignored, and ESP-NN aborts."""
    (x, weight, bias), shape = r.op.inputs, r.op.output.shape
    width, count = weight.shape[3], shape[3] * weight.shape[3] // x.shape[3]

    def rows(whole: Tensor, group: int) -> Tensor:
        assert whole.data is not None
        kept = slice(group * count, (group + 1) * count)
        data = whole.data[kept]
        return replace(whole, shape=list(data.shape), scales=whole.scales[kept], data=data)

    def convolved(group: int) -> Tensor:
        part = r.sliced(x, 3, group * width, (group + 1) * width)
        return r.again([part, rows(weight, group), rows(bias, group)], [*shape[:3], count])

    return r.joined([convolved(group) for group in range(x.shape[3] // width)])


def _in_rows(r: _Rewrite) -> Tensor:
    """A linear layer with more inputs than a kernel can count reads them as a column of pixels."""
    x, weight, bias = r.op.inputs
    assert weight.data is not None
    height, samples = math.ceil(x.shape[3] / _LONGEST), math.prod(x.shape[:3])
    width, extra = math.ceil(x.shape[3] / height), -x.shape[3] % height
    data = np.pad(weight.data, [(0, 0)] * 3 + [(0, extra)]).reshape(-1, height, 1, width)
    x = r.reshaped(r.padded(x, 3, 0, extra), [samples, height, 1, width])
    inputs = x, replace(weight, shape=list(data.shape), data=data), bias
    return r.again(inputs, [samples, 1, 1, len(data)], padding=schema.Padding.VALID)


def _in_pairs(r: _Rewrite) -> Tensor:
    """arm_convolve_s8.c takes two pixels at a time, and counts a lone one's products in 16 bits.

    So one more column is computed, and dropped.
    """
    (x, weight, bias), shape = r.op.inputs, list(r.op.output.shape)
    for axis, letter in (1, "H"), (2, "W"):
        stride, dilation = (r.op.options[k] for k in (f"stride{letter}", f"dilation{letter}Factor"))
        missing = (
            (shape[axis] - 1) * stride + (weight.shape[axis] - 1) * dilation + 1 - x.shape[axis]
        )
        before = max(missing, 0) // 2
        x = r.padded(x, axis, before, max(missing - before + stride * (axis == 2), 0))
    shape[2] += 1
    return r.sliced(
        r.again([x, weight, bias], shape, padding=schema.Padding.VALID), 2, 0, shape[2] - 1
    )


def _framed_row(r: _Rewrite) -> Tensor | None:
    """With Helium, arm_convolve_1_x_n_s8.c needs the last window to end at the last sample.

    Its padding is right only at a stride of 1, and in a row that is at least as long as the kernel.
    """
    (x, weight, bias), shape, stride = r.op.inputs, r.op.output.shape, r.op.options["strideW"]
    read = (shape[2] - 1) * stride + weight.shape[2]
    missing = read - x.shape[2]
    if not missing or (stride == 1 and x.shape[2] >= weight.shape[2]):
        return None
    before = max(missing, 0) // 2
    x = r.padded(x, 2, before, missing - before) if missing > 0 else r.sliced(x, 2, 0, read)
    return r.again([x, weight, bias], shape, padding=schema.Padding.VALID)


@_rewrites("TRANSPOSE")
def _transpose(r: _Rewrite) -> Tensor | None:
    """transpose.cc leaves the result unwritten above four axes.

    arm_transpose_s8.c swaps the last two of two or four axes with 16-bit offsets of eight rows.
    """
    x, order = r.op.inputs[0], r.op.inputs[1].numbers
    is_swap = order in ([1, 0], [0, 1, 3, 2])
    is_large = is_swap and (x.shape[-2] > _LONGEST or 7 * x.shape[-1] > _LONGEST)
    if len(order) <= _RANK and not is_large:
        return None
    sizes, now = x.shape, [axis for axis, size in enumerate(x.shape) if size > 1]
    wanted = [axis for axis in order if axis in now]
    for at, axis in enumerate(wanted):  # each step brings a run of axes forward
        if (start := now.index(axis)) == at:
            continue
        stop = start + 1
        while stop < len(now) and now[stop] == wanted[at + stop - start]:
            stop += 1
        runs = now[:at], now[at:start], now[start:stop], now[stop:]
        a, b, c, d = (math.prod(sizes[each] for each in run) for run in runs)
        x = r.again([r.reshaped(x, [a, b, c, d]), numbers([0, 2, 1, 3])], [a, c, b, d])
        now = [*runs[0], *runs[2], *runs[1], *runs[3]]
    return x


def _merged(keys: Sequence[Any], *shapes: Sequence[int]) -> list[list[int]]:
    """The shapes, with each run of axes that have one key as a single axis."""
    runs = [[axis for axis, _ in run] for _, run in groupby(enumerate(keys), lambda pair: pair[1])]
    return [[math.prod(shape[axis] for axis in run) for run in runs] for shape in shapes]


@_rewrites("PAD PADV2")
def _pad(r: _Rewrite) -> Tensor | None:
    """pad.cc disregards all but the last four axes, so one axis is padded at a time."""
    x, amounts, *filler = r.op.inputs
    if len(x.shape) <= _RANK:
        return None
    shape, filler = list(x.shape), [r.reshaped(each, [1]) for each in filler]
    for axis, pair in enumerate(amounts.numbers):
        if any(pair):
            outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
            x, shape[axis] = r.reshaped(x, [outer, shape[axis], inner]), shape[axis] + sum(pair)
            x = r.again([x, numbers([(0, 0), pair, (0, 0)]), *filler], [outer, shape[axis], inner])
    return x


@_rewrites("STRIDED_SLICE")
def _slice(r: _Rewrite) -> Tensor | None:
    """strided_slice_common.cc refuses five axes, so one axis is sliced at a time."""
    x, *limits = r.op.inputs
    if len(shape := list(x.shape)) <= _RANK:
        return None
    for axis, (start, stop, step) in enumerate(
        zip(*(each.numbers for each in limits), strict=True)
    ):
        if (kept := r.op.output.shape[axis]) != shape[axis]:
            outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
            x, shape[axis] = r.reshaped(x, [outer, shape[axis], inner]), kept
            along = [0, start, 0], [outer, stop, inner], [1, step, 1]
            x = r.again([x, *map(numbers, along)], [outer, kept, inner])
    return x


@_rewrites("ADD MUL MAXIMUM MINIMUM")
def _elementwise(r: _Rewrite) -> Tensor | None:
    """maximum_minimum.cc, add.cc and mul.cc abort above four axes."""
    whole = r.op.output.shape
    if len(whole) <= _RANK:
        return None
    axes = [axis for axis, size in enumerate(whole) if size > 1] or [0]
    given = [[1] * (len(whole) - len(x.shape)) + x.shape for x in r.op.inputs]
    a, b, y = ([shape[axis] for axis in axes] for shape in (*given, whole))
    *shapes, result = _merged([(m > 1, n > 1) for m, n in zip(a, b, strict=True)], a, b, y)
    if len(result) > _RANK:
        raise Unwritable(f"a {r.op.kind} that broadcasts over five axes, for a microcontroller")
    return r.again(list(map(r.reshaped, r.op.inputs, shapes)), result)


@_rewrites("RSQRT")
def _inverse_root(r: _Rewrite) -> Tensor | None:
    """elementwise.cc takes `sqrt(input scale) * output scale` in float32, and later in float64.

    The two agree at an input scale of 1, so a reshape on each side gives the codes other scales.
    """
    x, y = r.op.inputs[0], r.op.output
    if x.type != "INT16" or x.scales == [1.0]:
        return None
    unit = r.add("RESHAPE", [x, numbers(x.shape)], x.shape)
    root = r.again([unit], y.shape)
    unit.scales = [1.0]
    root.scales = [float(np.sqrt(np.float32(x.scales[0])) * np.float32(y.scales[0]))]
    return r.add("RESHAPE", [root, numbers(y.shape)], y.shape)


@_rewrites("BATCH_MATMUL")
def _product(r: _Rewrite) -> Tensor | None:
    """batch_matmul.cc refuses five axes."""
    (a, b), whole = r.op.inputs, r.op.output.shape
    if len(whole) <= _RANK:
        return None
    axes = [axis for axis, size in enumerate(whole[:-2]) if size > 1] or [0]
    batches = [[shape[axis] for axis in axes] for shape in (a.shape, b.shape, whole)]
    merged = _merged([(m > 1, n > 1) for m, n in zip(*batches[:2], strict=True)], *batches)
    if len(merged[2]) > _RANK - 2:
        raise Unwritable("a product that broadcasts over three axes, for a microcontroller")
    inputs = [r.reshaped(x, batch + x.shape[-2:]) for x, batch in zip((a, b), merged, strict=False)]
    return r.again(inputs, merged[2] + whole[-2:])
