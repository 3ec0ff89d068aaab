"""Attention and rotary embeddings, which are single operators from opset 23 on."""

import torch
import torch.nn.functional as F
from torch import Tensor

from bittrue.importers.onnx_model.operators.table import Unsupported, converts, wide


def _heads(x: Tensor, count: int) -> Tensor:
    return x if x.dim() == 4 else x.unflatten(2, (count, -1)).transpose(1, 2)


@converts("Attention", most_outputs=3, softcap=(0,), softmax_precision=(1,))
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
    qk_matmul_output_mode: int = 0,  # of a fourth output, which is refused
) -> list[Tensor]:
    query, k, v = _heads(q, q_num_heads), _heads(k, kv_num_heads), _heads(v, kv_num_heads)
    earlier = 0
    if past_key is not None and past_value is not None:
        earlier, k, v = (
            past_key.shape[2],
            torch.cat([past_key, k], 2),
            torch.cat([past_value, v], 2),
        )
    if mask is not None and mask.shape[-1] != k.shape[2]:
        raise Unsupported("a mask that is shorter than the keys")
    if is_causal and (mask is not None or past_key is not None):
        seen = q.new_ones(query.shape[2], k.shape[2], dtype=torch.bool).tril(earlier)
        if mask is not None:
            seen = mask & seen if mask.dtype == torch.bool else mask.masked_fill(~seen, -torch.inf)
        mask, is_causal = seen, 0
    grouped = bool(query.shape[1] != k.shape[1])
    y = F.scaled_dot_product_attention(
        wide(query),
        wide(k),
        wide(v),
        wide(mask),
        is_causal=bool(is_causal),
        scale=scale,
        enable_gqa=grouped,
    ).to(q.dtype)
    return [y if q.dim() == 4 else y.transpose(1, 2).flatten(2), k, v]


@converts("RotaryEmbedding")
def _rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = _heads(x, num_heads)
    width = rotary_embedding_dim or heads.shape[-1]
    cos, sin = (t if positions is None else t[positions] for t in (cos, sin))
    cos, sin, turned = (
        cos[:, None, :, : width // 2],
        sin[:, None, :, : width // 2],
        heads[..., :width],
    )
    a, b = (turned[..., ::2], turned[..., 1::2]) if interleaved else turned.chunk(2, -1)
    pair = [a * cos - b * sin, a * sin + b * cos]
    y = torch.stack(pair, -1).flatten(-2) if interleaved else torch.cat(pair, -1)
    y = y if width == heads.shape[-1] else torch.cat([y, heads[..., width:]], -1)
    return y if x.dim() == 4 else y.transpose(1, 2).flatten(2)
