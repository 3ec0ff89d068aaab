"""The covariance of the vectors that a layer multiplies, and theirs with the error in its output.

Tensors here have a leading axis for the groups of a convolution.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import grad

from bittrue.ir.geometry import Convolution, padded
from bittrue.quantized.layers import Layer

Inputs = tuple[Tensor, Tensor]  # of one sample: in the float model, and in the quantized one
_BAND = 384
_MOST_ENTRIES = 10**8  # in a layer's covariance, of which rounding holds several copies
_BATCH, _BATCH_VALUES = 2048, 2**22  # vectors that are multiplied at once, and their values
_LONG = 1024  # columns; a convolution with shorter rows makes do with fewer vectors
_WIDE = 128  # channels, from which products of shifted images are worth their copies


class Moments(NamedTuple):
    covariance: Tensor  # (groups, columns, columns)
    cross: Tensor  # (groups, columns, rows)
    vectors: int


class _Sums(NamedTuple):
    """Over the vectors v and the output errors e: those of v v', v e', v and e."""

    squares: Tensor
    cross: Tensor
    inputs: Tensor
    errors: Tensor
    vectors: int


def moments(layer: Layer, inputs: Iterable[Inputs], samples: int, most: int) -> Moments | None:
    """From about `most` vectors, or None if the layer is to keep nearest rounding. They are about
    their means, which bias correction takes care of.
    """
    first = next(rest := iter(inputs))
    if (patches := layer.operator.patches(layer.node, first[1], layer.raw.shape)) is None:
        return None
    positions = patches.shape[: 1 - layer.raw.dim()].numel() * samples
    columns = layer.raw.shape[1:].numel()
    if layer.operator.groups(layer.node) * columns**2 > _MOST_ENTRIES:
        return None
    if layer.format.bits >= 8 and not layer.step.token_bits and columns > max(positions, _LONG):
        return None  # so few vectors would gain next to nothing, for much work
    inputs = itertools.chain([first], rest)
    if layer.node.op != "linear":  # a transformer's few outlying tokens must not be missed
        most = min(most, max(most // 8, most * columns // _LONG))
    if _repeats(layer) and positions <= 1.5 * most:
        found = _of_images(layer, inputs)
    else:
        found = _of_vectors(layer, inputs, max(most // samples, 1))
    covariance, cross, total, missed, count = found
    if count < 2:
        return None
    covariance.baddbmm_(total.mT, total, beta=1 / count, alpha=-1 / count**2)
    covariance.diagonal(dim1=1, dim2=2).clamp_(min=0)
    return Moments(covariance, (cross - total.mT @ missed / count) / count, count)


def _repeats(layer: Layer) -> bool:
    """Whether it is a wide convolution whose neighbouring vectors hold the same pixels."""
    shape = layer.raw.shape
    if shape[2:].numel() == 1 or shape[1] < _WIDE:
        return False
    geometry = Convolution.of(layer.node, shape[2:])
    return geometry.groups == max(geometry.strides) == 1


def _picked(layer: Layer, inputs: Iterable[Inputs], count: int) -> Iterator[Inputs]:
    """Batches of `count` vectors from each sample, (vectors, *kernel, channels)."""
    shape, waiting = layer.raw.shape, []
    for pair in inputs:
        exact, given = (layer.operator.patches(layer.node, x, shape) for x in pair)
        assert exact is not None and given is not None
        positions = given.shape[: 1 - len(shape)]
        chosen = torch.randperm(positions.numel())[:count].sort().values.to(given.device)
        waiting.append([x[torch.unravel_index(chosen, positions)] for x in (exact, given)])
        held = sum(len(x) for x, _ in waiting)
        if held >= _BATCH or held * waiting[0][0].shape[1:].numel() >= _BATCH_VALUES:
            yield torch.cat([x for x, _ in waiting]), torch.cat([x for _, x in waiting])
            waiting = []
    if waiting:
        yield torch.cat([x for x, _ in waiting]), torch.cat([x for _, x in waiting])


def _of_vectors(layer: Layer, inputs: Iterable[Inputs], count: int) -> _Sums:
    """The channels are innermost while it adds up, as they are in memory."""
    groups, (rows, channels) = layer.operator.groups(layer.node), layer.raw.shape[:2]
    taps = layer.raw.shape[2:].numel()
    weight = layer.weight.movedim(1, -1).reshape(groups, rows // groups, -1)
    squares = weight.new_zeros(groups, taps * channels, taps * channels)
    cross, centre, seen = weight.new_zeros(weight.mT.shape), None, 0
    total, missed = (weight.new_zeros(groups, 1, size) for size in weight.shape[:0:-1])
    for pair in _picked(layer, inputs, count):
        exact, given = (
            x.reshape(len(x), taps, groups, channels).movedim(2, 0).flatten(2).contiguous()
            for x in pair
        )
        errors = exact.sub_(given) @ weight.mT
        # Taking off an estimate of the mean keeps float32 sums sound.
        centre = given.mean(1, keepdim=True) if centre is None else centre
        vectors, seen = given.sub_(centre), seen + given.shape[1]
        for start in range(0, vectors.shape[2], _BAND):  # the upper half is enough
            band = slice(start, start + _BAND)
            squares[:, band, start:].baddbmm_(vectors[..., band].mT, vectors[..., start:])
        cross.baddbmm_(vectors.mT, errors)
        total, missed = total + vectors.sum(1, keepdim=True), missed + errors.sum(1, keepdim=True)
    for start in range(0, squares.shape[1], _BAND):
        band, below = slice(start, start + _BAND), slice(start + _BAND, None)
        squares[:, below, band] = squares[:, band, below].mT
    order = torch.arange(taps * channels, device=weight.device).view(taps, -1).T.flatten()
    squares = (
        squares.index_select(1, order).gather(2, order.expand_as(squares)) if taps > 1 else squares
    )
    return _Sums(squares, cross[:, order], total[:, :, order], missed, seen)


def _of_images(layer: Layer, inputs: Iterable[Inputs]) -> _Sums:
    """The sums over every position, with no vector ever made."""
    weight, by_shape = layer.weight, defaultdict(list)
    geometry, taps = Convolution.of(layer.node, weight.shape[2:]), weight.shape[2:].numel()
    squares = weight.new_zeros(taps, taps, weight.shape[1], weight.shape[1])
    cross, total = weight.new_zeros(weight.shape), weight.new_zeros(1, *weight.shape[1:])
    missed, seen = weight.new_zeros(len(weight)), 0
    for pair in inputs:
        by_shape[pair[0].shape[1:]].append(pair)
    for pairs in by_shape.values():
        exact, given = (torch.cat(each) for each in zip(*pairs, strict=True))
        errors = geometry.convolve(exact.sub_(given), weight)
        cross += _correlated(geometry, given, errors, weight)
        ones = errors.new_ones(1, 1, *errors.shape[2:])
        total += _correlated(geometry, given.sum(0, keepdim=True), ones, weight[:1])
        missed, seen = (
            missed + errors.transpose(0, 1).flatten(1).sum(1),
            seen + errors[:, 0].numel(),
        )
        _add_squares(squares, given, geometry, weight.shape[2:], errors.shape[2:])
    for a, b in itertools.combinations(range(taps), 2):
        squares[b, a] = squares[a, b].T
    whole = squares.permute(2, 0, 3, 1).reshape(1, *[total.numel()] * 2)
    return _Sums(whole, cross.flatten(1).T[None], total.view(1, 1, -1), missed.view(1, 1, -1), seen)


def _correlated(geometry: Convolution, x: Tensor, y: Tensor, like: Tensor) -> Tensor:
    """The sum of each vector of `x` times the output `y` at its position, shaped like a weight."""
    x, dims = padded(x, geometry.before, geometry.after), len(geometry.strides)
    gradient = getattr(grad, f"conv{dims}d_weight")
    return gradient(x, like.shape, y, dilation=geometry.dilations)


def _add_squares(
    squares: Tensor, x: Tensor, geometry: Convolution, kernel: Sequence[int], sizes: Sequence[int]
) -> None:
    """Add to `squares[a, b]`, for the taps a <= b, the products of the pixels that they read.

    Taps that are equally far apart multiply the same pixels, but for those at the borders. So the
    image is cut where some tap begins or ends, and each piece is multiplied once: for a 3x3
    kernel that is 13 products of images in place of 45.
    """
    x = x.movedim((0, 1), (-2, -1)).contiguous()
    places = itertools.product(
        *(range(0, k * d, d) for k, d in zip(kernel, geometry.dilations, strict=True))
    )
    starts = [[p - pad for p, pad in zip(place, geometry.before, strict=True)] for place in places]
    readers = defaultdict(list)
    for (a, first), (b, second) in itertools.combinations_with_replacement(enumerate(starts), 2):
        shift = tuple(q - p for p, q in zip(first, second, strict=True))
        box = [
            (max(p, 0, -s), min(p + size, length, length - s))
            for p, s, size, length in zip(first, shift, sizes, x.shape, strict=False)
        ]
        if all(low < high for low, high in box):
            readers[shift].append((a, b, box))
    for shift, found in readers.items():
        cuts = [
            sorted(set().union(*ends)) for ends in zip(*(box for *_, box in found), strict=True)
        ]
        for piece in itertools.product(*map(itertools.pairwise, cuts)):
            left, right = (
                x[tuple(slice(low + s, high + s) for (low, high), s in zip(piece, by, strict=True))]
                for by in ([0] * len(shift), shift)
            )
            product = left.flatten(0, -2).T @ right.flatten(0, -2)
            for a, b, box in found:
                if all(low <= p < high for (low, high), (p, _) in zip(box, piece, strict=True)):
                    squares[a, b] += product
