"""`nn.MultiheadAttention` with fewer heads than fill its embedding. Pickled models name the class, so it stays here."""

from __future__ import annotations

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SIGNATURE = inspect.signature(F.multi_head_attention_forward)


class NarrowAttention(nn.MultiheadAttention):
    """`nn.MultiheadAttention` whose heads together may be narrower than its embedding.

    It has the same arguments, results and `state_dict` keys.
    """

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        lengths: list[int] = []
        if not torch.jit.is_scripting() and query.is_nested:  # nn.TransformerEncoder drops the padding of a batch
            lengths = [len(sequence) for sequence in query.unbind()]
            query = key = value = query.to_padded_tensor(0.0)
            ends = torch.tensor(lengths, device=query.device)
            key_padding_mask = torch.arange(query.shape[1], device=query.device) >= ends[:, None]
        weights: list[Tensor | None] = [self.in_proj_weight, self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
        projected = _project(query, key, value, weights, self.in_proj_bias)
        mixed, shares = _attend(
            projected,
            self.num_heads,
            self.batch_first,
            self.bias_k,
            self.bias_v,
            self.add_zero_attn,
            self.dropout if self.training else 0.0,
            key_padding_mask,
            attn_mask,
            is_causal,
            need_weights,
            average_attn_weights,
        )
        output = F.linear(mixed, self.out_proj.weight, self.out_proj.bias)
        if not torch.jit.is_scripting() and len(lengths) > 0:
            output = torch.nested.as_nested_tensor([rows[:length] for rows, length in zip(output, lengths)])
        return output, shares


def opened_attention(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    """`F.multi_head_attention_forward` as separate calls, which a `TorchFunctionMode` can see."""
    bound = SIGNATURE.bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    weights = [given[f"{part}_proj_weight"] for part in ("in", "q", "k", "v")]
    if given["use_separate_proj_weight"]:
        weights[0] = None
    projected = _project(given["query"], given["key"], given["value"], weights, given["in_proj_bias"])
    mixed, shares = _attend(
        projected,
        given["num_heads"],
        False,
        given["bias_k"],
        given["bias_v"],
        given["add_zero_attn"],
        given["dropout_p"] if given["training"] else 0.0,
        given["key_padding_mask"],
        given["attn_mask"],
        given["is_causal"],
        given["need_weights"],
        given["average_attn_weights"],
    )
    return F.linear(mixed, given["out_proj_weight"], given["out_proj_bias"]), shares


def can_open(func: Any, kwargs: dict[str, Any]) -> bool:
    return func is F.multi_head_attention_forward and kwargs.get("static_k") is kwargs.get("static_v") is None


def _project(
    query: Tensor, key: Tensor, value: Tensor, weights: list[Tensor | None], bias: Tensor | None
) -> list[Tensor]:
    """`weights` are the fused one, or None and the three separate ones."""
    fused, each = weights[0], []
    if fused is None:
        for weight in weights[1:]:
            assert weight is not None
            each.append(weight)
    elif query is key and key is value:
        return list(F.linear(query, fused, bias).chunk(3, -1))
    else:
        each = list(fused.chunk(3))
    if bias is None:
        return [F.linear(source, weight) for source, weight in zip([query, key, value], each)]
    return [F.linear(source, weight, shift) for source, weight, shift in zip([query, key, value], each, bias.chunk(3))]


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    if mask.is_floating_point():
        return mask.to(like.dtype)
    return torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, float("-inf"))


def _attend(
    projected: list[Tensor],
    heads: int,
    batch_first: bool,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero: bool,
    dropout: float,
    padding: Tensor | None,
    mask: Tensor | None,
    is_causal: bool,
    need_weights: bool,
    average: bool,
) -> tuple[Tensor, Tensor | None]:
    batched = projected[0].dim() == 3
    if not batched:
        projected = [part.unsqueeze(0) for part in projected]
    elif not batch_first:
        projected = [part.transpose(0, 1) for part in projected]
    q, k, v = projected[0], projected[1], projected[2]
    batch, keys = q.shape[0], k.shape[1]
    if bias_k is not None and bias_v is not None:
        k, v = torch.cat([k, bias_k.expand(batch, 1, -1)], 1), torch.cat([v, bias_v.expand(batch, 1, -1)], 1)
    if add_zero:
        k, v = F.pad(k, [0, 0, 0, 1]), F.pad(v, [0, 0, 0, 1])
    added = k.shape[1] - keys
    q, k, v = [part.unflatten(2, [heads, -1]).transpose(1, 2) for part in [q, k, v]]

    is_causal = is_causal and padding is None and not need_weights  # otherwise it is only a hint about the mask
    bias: Tensor | None = None
    if mask is not None and not is_causal:
        bias = _additive(mask if mask.dim() == 2 else mask.unflatten(0, [batch, -1]), q)
    if padding is not None:
        hidden = _additive(padding, q).reshape(batch, 1, 1, keys)
        bias = hidden if bias is None else bias + hidden
    if bias is not None and added > 0:
        bias = F.pad(bias, [0, added])

    shares: Tensor | None = None
    if need_weights:
        logits = (q * q.shape[3] ** -0.5) @ k.transpose(2, 3)
        each = F.dropout((logits if bias is None else logits + bias).softmax(3), dropout)
        mixed, each = each @ v, each if batched else each[0]
        shares = each.mean(-3) if average else each
    else:
        mixed = F.scaled_dot_product_attention(q, k, v, bias, dropout, is_causal)
    mixed = mixed.transpose(1, 2).flatten(2)
    if not batched:
        return mixed[0], shares
    return mixed if batch_first else mixed.transpose(0, 1), shares
