"""Telling a batch's tokens from its padding, whose results nobody reads."""

from collections.abc import Sequence

from torch import Tensor

from bittrue.graph.nodes import Graph


def tokens_of(graph: Graph, inputs: Sequence[Tensor]) -> Tensor | None:
    """(batch, length), true for a token. It goes by the names of Hugging Face and of PyTorch."""
    for name, x in zip(graph.inputs, inputs, strict=True):
        if x.dim() == 2 and name.endswith(("attention_mask", "key_padding_mask")):
            tokens = (x != 0) == name.endswith("attention_mask")
            return tokens if tokens.any() and bool(((x == 0) | (x == 1)).all()) else None
    return None


def token_rows(x: Tensor, tokens: Tensor | None) -> Tensor | None:
    """`tokens` for the leading axes of `x`, if those are its batch and its length."""
    if tokens is None or x.dim() < 2:
        return None
    if x.dim() == 2:
        return tokens.flatten() if len(x) == tokens.numel() else None
    return tokens if x.shape[:2] == tokens.shape else None


def without_padding(x: Tensor, tokens: Tensor | None) -> Tensor:
    return x if (rows := token_rows(x, tokens)) is None else x[rows]
