"""How near a file's first output is to the float model's, by the measure of its task."""

import re
from dataclasses import dataclass, field

import torch
from torch import Tensor

from bittrue.graph.nodes import Graph
from bittrue.model.padding import token_rows, without_padding

_EMBEDDINGS = re.compile("hidden_state|embed|pooler")


@dataclass
class FirstOutput:
    """Scores of classes are judged by their top class, and embeddings by their direction."""

    graph: Graph
    index: int  # of the output
    classes: list[Tensor] = field(default_factory=list)  # (2, samples): float's, and the file's
    _tokens: list[Tensor] = field(default_factory=list)  # the same, where each token has scores
    _cosines: list[Tensor] = field(default_factory=list)

    def add(self, expected: Tensor, actual: Tensor, tokens: Tensor | None) -> None:
        if expected.dim() not in (2, 3) or expected.shape[-1] < 2:
            return
        if not expected.is_floating_point():
            return
        if actual.shape != expected.shape:
            actual = torch.full_like(expected, torch.nan)
        name = self.graph.output_names[self.index]
        embeds, scores = bool(_EMBEDDINGS.search(name)), "logits" in name
        if embeds or (self.graph.is_transformer and not scores):
            a, b = (_pooled(y, tokens) for y in (expected, actual))
            self._cosines.append(torch.cosine_similarity(a, b).nan_to_num(0.0))
        if expected.dim() == 2 and not embeds:
            self.classes.append(_top(expected, actual))
        elif scores:
            pair = (without_padding(y, tokens).flatten(0, -2) for y in (expected, actual))
            self._tokens.append(_top(*pair))

    @property
    def agreement(self) -> float | None:
        if not (found := self.classes or self._tokens):
            return None
        return float(torch.eq(*torch.cat(found, 1)).double().mean())

    @property
    def cosines(self) -> tuple[float | None, float | None]:
        """The mean and the least."""
        if not self._cosines:
            return None, None
        every = torch.cat(self._cosines)
        return float(every.mean()), float(every.min())


def _top(expected: Tensor, actual: Tensor) -> Tensor:
    return torch.stack([expected.argmax(1), actual.argmax(1).where(~actual.isnan().all(1), -1)])


def _pooled(y: Tensor, tokens: Tensor | None) -> Tensor:
    """One vector for each sample: the sum over its tokens, if it has those."""
    if y.dim() == 2:
        return y
    return (y if (rows := token_rows(y, tokens)) is None else y * rows[..., None]).sum(1)
