"""Each output's signal and noise, summed over batches. The judge and the gradients share them."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from bittrue.graph.nodes import Graph
from bittrue.ir.values import as_pairs
from bittrue.methods.output_kinds import (
    AIMED_CLASS_KL,
    FEW_COLUMNS,
    LABELS,
    LANGUAGE,
    LIMITS,
    Kind,
    View,
    kind_of,
)
from bittrue.methods.samples import logits_of
from bittrue.model.padding import without_padding
from bittrue.model.quality import CLASSES, OutputQuality, Quality

_ENOUGH_ROWS = 4  # to tell a column's variation
_MASKED = 1e9
_LEAST_NOISE, _MOST_NOISE = 1e-15, 1e6


def divergence(expected: Tensor, actual: Tensor) -> Tensor:
    """For each token's logits, the KL divergence of their probabilities from the expected ones."""
    f, y = (x.flatten(0, -2).log_softmax(-1) for x in (expected, actual))
    return (
        (f.exp() * (f - y)).nan_to_num(0.0, 0.0, 0.0).sum(-1).where(~y.isnan().all(-1), torch.inf)
    )


def in_decibels(noise: float) -> float:
    """The SQNR of a noise that is given as a share of the signal."""
    return -10 * math.log10(
        _MOST_NOISE if math.isnan(noise) else min(max(noise, _LEAST_NOISE), _MOST_NOISE)
    )


class _Columns:
    def __init__(self, view: View) -> None:
        self.view, self.rows = view, 0
        self._float: Any = (
            0  # the sums of the values, of their squares, and of those that are not 0
        )
        self._error: Any = 0
        self._weights: Tensor | None = None

    def _taken(self, y: Tensor, expected: Tensor) -> Tensor:
        return self.view.of(y, expected).cpu().double()

    def see(self, expected: Tensor) -> Tensor:
        f = self._taken(expected, expected)
        if self.rows and f.shape[1] != self._float.shape[1]:  # its columns were no fixed axis
            f = f.reshape(-1, 1).expand(-1, self._float.shape[1])
        self._float += torch.stack([f.sum(0), f.square().sum(0), f.count_nonzero(0)])
        self.rows += len(f)
        return f

    def add(self, expected: Tensor, actual: Tensor) -> None:
        f, y = self.see(expected), self._taken(actual, expected)
        error = (y if y.shape == f.shape else y.reshape(-1, 1)) - f
        self._error += torch.stack([error.sum(0), error.square().sum(0)])

    def _signal(self, least_rows: int) -> Tensor:
        """Each column's, for one row."""
        mean, square, busy = self._float / max(self.rows, 1)
        signal = square
        if self.view.centred and self.rows >= least_rows:
            # A column that float32 can hardly tell from a constant is judged as one.
            signal = (square - mean**2).where(square - mean**2 > 1e-11 * square, square)
        if not self.view.by_column:
            return signal.mean().expand_as(signal)
        # One that is mostly zero, as after a ReLU, has shown too little of itself.
        return signal.where(busy > 0.5, signal.maximum(signal.mean()))

    def noise(self, unbiased: bool) -> float | None:
        """As a share of the signal. None if there is no signal."""
        if not self.rows or not (signal := self._signal(2)).any():
            return None
        mean, square = self._error / self.rows
        shares = (square - mean**2 * (unbiased and self.rows >= _ENOUGH_ROWS)) / signal
        if self.view.by_column:
            # A few rows show too little of some columns' variation, and this makes up for that.
            shares *= max(self.rows - 3, 0.3) / self.rows if self.rows > 1 else 1
            few = len(shares) <= FEW_COLUMNS
            shares = shares.max() if few else shares.clamp(max=max(float(shares.median()), 1))
        return float(shares.mean()) * 10 ** (self.view.stricter / 10)

    def scaled(self, y: Tensor, samples: int) -> Tensor:
        """An error's squares in this add up, over one sample, to about its share of the signal."""
        viewed, signal = self.view.of(y, y.detach()), self._signal(_ENOUGH_ROWS)
        energy = signal * len(signal) * self.rows / samples / 10 ** (self.view.stricter / 10)
        weight = energy.rsqrt().nan_to_num(0, 0, 0).to(viewed)
        return viewed * (weight if len(weight) == viewed.shape[1] else weight.mean())

    def loss(self, expected: Tensor, actual: Tensor) -> Tensor:
        """The noise as a share of the signal that has been seen, with a gradient."""
        of = self.view.taught or self.view.of
        error = of(actual, expected) - of(expected, expected)
        if self._weights is None:
            signal = self._signal(_ENOUGH_ROWS) / 10 ** (self.view.stricter / 10)
            if len(signal) > FEW_COLUMNS:  # a nearly constant one must not drown the others
                signal = signal.clamp(min=0.1 * float(signal.median()))
            self._weights = signal.reciprocal().nan_to_num(0, 0, 0).to(error)
        weights = self._weights if len(self._weights) == error.shape[1] else self._weights.mean()
        return (error.square().mean(0) * weights).mean()


class Measure:
    """One output's."""

    def __init__(self, name: str, kind: Kind) -> None:
        self.name, self.kind = name, kind
        self._columns = [_Columns(view) for view in kind.views]
        self._choices, self._same, self._kl = 0, 0, 0.0

    def add(self, expected: Tensor, actual: Tensor) -> None:
        if self.kind.chooses:
            same = (expected.argmax(-1) == actual.argmax(-1)) & ~actual.isnan().all(-1)
            self._choices, self._same = self._choices + same.numel(), self._same + int(same.sum())
        if self.kind.diverges:
            self._kl += float(divergence(expected, actual).sum())
        expected, actual = unmasked(expected, expected), unmasked(actual, expected)
        for columns in self._columns:
            columns.add(expected, actual)

    @cached_property
    def has_signal(self) -> bool:
        """Among what had been added when it was first asked."""
        return self.noise() is not None

    def noise(self, unbiased: bool = False) -> float | None:
        """If `unbiased`, without each column's mean error, which corrected biases would remove."""
        found = [x for columns in self._columns if (x := columns.noise(unbiased)) is not None]
        return max(found, key=lambda x: math.inf if math.isnan(x) else x, default=None)

    def scaled(self, y: Tensor, samples: int) -> list[Tensor]:
        """`y` is a float output that has a gradient, and `samples` counts it and those before."""
        y = unmasked(y, y.detach())
        for columns in self._columns:
            columns.see(y.detach())
        return [columns.scaled(y, samples) for columns in self._columns]

    def loss(self, expected: Tensor, actual: Tensor) -> Tensor:
        expected, actual = unmasked(expected, expected), unmasked(actual, expected)
        if self.kind is LANGUAGE:
            return divergence(expected, actual).mean()
        return torch.stack([columns.loss(expected, actual) for columns in self._columns]).mean()

    def result(self) -> OutputQuality | None:
        if (noise := self.noise()) is None:
            return None
        agreement = self._same / self._choices if self._choices else None
        agreement = 1 - noise if self.kind is LABELS else agreement
        kl = min(self._kl / self._choices, _MOST_NOISE) if self.kind.diverges else None
        figures = in_decibels(noise), LIMITS[self.kind.name][0], agreement, kl
        return OutputQuality(self.name, self.kind.name, *figures)


def unmasked(y: Tensor, expected: Tensor) -> Tensor:
    """Infinity, and what stands in for it, is no signal."""
    usable = expected.abs() < _MASKED if expected.is_floating_point() else None
    return y if usable is None or usable.all() else y.where(usable, 0)


class Measures:
    """Those of all of a model's outputs. Each one's kind is told from the first batch."""

    def __init__(self) -> None:
        self.each: dict[str, Measure] = {}
        self.samples = 0

    def _found(
        self, graph: Graph, inputs: Sequence[Tensor], tokens: Tensor | None, outputs: Sequence[Any]
    ) -> list[tuple[Measure, int, Tensor]]:
        logits, found = logits_of(graph), []
        for index, (name, y) in enumerate(zip(graph.output_names, outputs, strict=True)):
            node = graph[graph.outputs[index]]
            if not isinstance(y, Tensor) or node.name in graph.known or logits not in (None, index):
                continue
            if not (y := torch.atleast_1d(without_padding(as_pairs(y), tokens))).numel():
                continue
            if name not in self.each:
                kind = LANGUAGE if logits == index else LABELS
                if y.is_floating_point() and logits is None:
                    sizes = (*node.sizes, *[2] * outputs[index].is_complex()) or (1,)
                    given = unmasked(y.detach(), y.detach()).float()
                    kind = kind_of(
                        name, given, inputs, sizes, tokens is not None and len(sizes) == 3
                    )
                self.each[name] = Measure(name, kind)
            found.append((self.each[name], index, y))
        return found

    def add(
        self,
        graph: Graph,
        inputs: Sequence[Tensor],
        tokens: Tensor | None,
        rows: int,
        expected: Sequence[Any],
        actual: Sequence[Any],
    ) -> None:
        self.samples += rows
        for measure, index, f in self._found(graph, inputs, tokens, expected):
            y = as_pairs(torch.as_tensor(actual[index])).to(f.device)
            if y.numel() == (whole := as_pairs(expected[index])).numel():
                measure.add(f, without_padding(y.reshape(whole.shape), tokens).reshape(f.shape))

    def scaled(
        self,
        graph: Graph,
        inputs: Sequence[Tensor],
        tokens: Tensor | None,
        rows: int,
        outputs: Sequence[Any],
    ) -> list[Tensor]:
        """The outputs in units in which all count alike."""
        self.samples += rows
        found = [
            (m, y) for m, _, y in self._found(graph, inputs, tokens, outputs) if y.requires_grad
        ]
        return [x / len(found) ** 0.5 for m, y in found for x in m.scaled(y, self.samples)]

    def losses(
        self,
        graph: Graph,
        inputs: Sequence[Tensor],
        tokens: Tensor | None,
        expected: Sequence[Any],
        actual: Sequence[Any],
    ) -> list[Tensor]:
        """One for each output that `add` has found a signal in. `actual` may have gradients."""
        found = []
        for measure, index, f in self._found(graph, inputs, tokens, expected):
            y, whole = as_pairs(torch.as_tensor(actual[index])), as_pairs(expected[index])
            if measure.kind is not LABELS and measure.has_signal and y.numel() == whole.numel():
                y = without_padding(y.to(f.device).reshape(whole.shape), tokens).reshape(f.shape)
                found.append(measure.loss(f, y))
        return found

    def score(self, unbiased: bool = False, only: str | None = None) -> float:
        """One SQNR in dB, which the noisiest outputs decide."""
        chosen = (m for m in self.each.values() if only in (None, m.name))
        shares = [
            10 ** (-in_decibels(x) / 10) for m in chosen if (x := m.noise(unbiased)) is not None
        ]
        return in_decibels(sum(shares) / len(shares)) if shares else 0.0

    def margins(self, but: str | None = None) -> dict[str, float]:
        """The dB by which each output passes the closed loop's aim."""
        found = {}
        for x in self.quality(but).outputs:
            found[x.name] = x.sqnr - LIMITS[x.kind][1]
            if x.kind == CLASSES and x.kl is not None and x.good:
                found[x.name] = max(found[x.name], in_decibels(x.kl / AIMED_CLASS_KL))
        return found

    def quality(self, but: str | None = None) -> Quality:
        results = (m.result() for m in self.each.values() if m.name != but)
        return Quality(tuple(filter(None, results)), self.samples)
