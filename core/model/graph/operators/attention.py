"""The Attention and RotaryEmbedding operators. Older opsets spell both out."""

from math import inf

import torch
from torch import Tensor
from torch.nn import functional

from covey.core.model.graph.operators.tensors import Operators, bounded


def _heads(x: Tensor, count: int) -> Tensor:
    """[batch, heads, length, features], from that or from [batch, length, heads * features]."""
    return x if x.ndim == 4 else torch.unflatten(x, 2, (count, -1)).transpose(1, 2)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The softmax is in float32, whatever `softmax_precision` asks for."""
    is_flat, past = query.ndim == 3, 0
    query = _heads(query, q_num_heads)
    key, value = _heads(key, kv_num_heads), _heads(value, kv_num_heads)
    if past_key is not None and past_value is not None:
        key, value = torch.cat([past_key, key], 2), torch.cat([past_value, value], 2)
        past = past_key.shape[2]
    queries, keys, sharing = query.shape[2], key.shape[2], query.shape[1] // key.shape[1]
    bounded([*query.shape[:2], keys, max(queries, key.shape[3], value.shape[3])])
    bounded([*query.shape[:3], value.shape[3]])
    product = query @ key.repeat_interleave(sharing, 1).transpose(2, 3)
    product = product * (query.shape[3] ** -0.5 if scale is None else scale)
    masked = capped = softcap * torch.tanh(product / softcap) if softcap else product
    if mask is not None:
        bias = torch.where(mask, 0.0, -inf) if mask.dtype == torch.bool else mask
        masked = masked + functional.pad(bias, (0, keys - bias.shape[-1]), value=-inf).expand_as(
            masked
        )
    if is_causal:
        masked = masked + torch.full((queries, keys), -inf).triu(past + 1)
    sees_nothing = masked.isneginf().all(-1, keepdim=True)
    shares = masked.masked_fill(sees_nothing, 0).softmax(-1).masked_fill(sees_nothing, 0)
    y = shares @ value.repeat_interleave(sharing, 1)
    scores = (product, capped, masked, shares)[qk_matmul_output_mode]
    return y.transpose(1, 2).flatten(2) if is_flat else y, key, value, scores


def _rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = _heads(x, num_heads)
    size = rotary_embedding_dim or heads.shape[3]
    if positions is not None:
        bounded([*positions.shape, *cos.shape[1:]])
        cos, sin = cos[positions], sin[positions]
    pair_axis = -1 if interleaved else -2
    pairs = torch.unflatten(heads[..., :size], 3, (-1, 2) if interleaved else (2, -1))
    first, second = pairs.unbind(pair_axis)
    cos, sin = cos[:, None].expand_as(first), sin[:, None].expand_as(first)
    turned = torch.stack([cos * first - sin * second, sin * first + cos * second], pair_axis)
    y = torch.cat([turned.flatten(3), heads[..., size:]], 3)
    return y if x.ndim == 4 else y.transpose(1, 2).flatten(2)


OPERATORS: Operators = {"Attention": _attention, "RotaryEmbedding": _rotary_embedding}
