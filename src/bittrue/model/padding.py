"""Telling a batch's tokens from its padding, whose results nobody reads."""

from collections.abc import Sequence

from torch import Tensor

from bittrue.capture.seq2seq import TOKEN_MASK, TOKENS
from bittrue.graph.nodes import Graph


def tokens_of(graph: Graph, inputs: Sequence[Tensor]) -> Tensor | None:
    """(batch, length), true for a token. It goes by the names of Hugging Face and of PyTorch."""
    given = dict(zip(graph.inputs, inputs, strict=True))
    if graph.is_language and TOKENS in given:  # the outputs are the decoder's
        return given[TOKEN_MASK] != 0 if TOKEN_MASK in given else _before_filler(given[TOKENS])
    for name, x in given.items():
        if x.dim() == 2 and name.endswith(("attention_mask", "key_padding_mask")):
            tokens = (x != 0) == name.endswith("attention_mask")
            return tokens if tokens.any() and bool(((x == 0) | (x == 1)).all()) else None
    return None


def _before_filler(ids: Tensor) -> Tensor:
    """A row that has ended is filled up with copies of one token."""
    ends = (ids == ids[:, -1:]).flip(1).int().cumprod(1).flip(1).bool()
    ends[:, 0] = False
    return ~ends | (ends.sum(1, keepdim=True) < 2)


def token_rows(x: Tensor, tokens: Tensor | None) -> Tensor | None:
    """`tokens` for the leading axes of `x`, if those are its batch and its length."""
    if tokens is None or x.dim() < 2:
        return None
    if x.dim() == 2:
        return tokens.flatten() if len(x) == tokens.numel() else None
    return tokens if x.shape[:2] == tokens.shape else None


def without_padding(x: Tensor, tokens: Tensor | None) -> Tensor:
    return x if (rows := token_rows(x, tokens)) is None else x[rows]
