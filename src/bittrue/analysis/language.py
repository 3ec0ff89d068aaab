"""The measures of a language model: perplexity, divergence, and what it goes on to say."""

import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from bittrue.methods.measures import divergence


@dataclass(frozen=True)
class Continuation:
    """Greedy tokens after a prompt, as text."""

    prompt: str
    quantized: str
    float: str


@dataclass
class TextScores:
    """Each token but a text's first is scored, by the logits of the one before."""

    _sums: Tensor = field(default_factory=lambda: torch.zeros(4, dtype=torch.float64))

    def add(self, expected: Tensor, actual: Tensor, ids: Tensor, tokens: Tensor | None) -> None:
        if not expected.shape[:2] == actual.shape[:2] == ids.shape:
            return
        real = torch.ones_like(ids, dtype=torch.bool) if tokens is None else tokens
        for f, y, row, scored in zip(
            expected, actual, ids, real[:, :-1] & real[:, 1:], strict=True
        ):
            f, y, wanted = f[:-1][scored], y[:-1][scored], row[1:][scored].long()
            losses = [F.cross_entropy(x, wanted, reduction="sum") for x in (y, f)]
            self._sums += torch.tensor([len(wanted), *losses, divergence(f, y).sum()])

    @property
    def figures(self) -> tuple[float | None, float | None, float | None]:
        """The file's perplexity, the float model's, and the KL divergence in nats a token."""
        if not self._sums[0]:
            return None, None, None
        ours, theirs, kl = (self._sums[1:] / self._sums[0]).tolist()
        return math.exp(min(ours, 700)), math.exp(min(theirs, 700)), kl
