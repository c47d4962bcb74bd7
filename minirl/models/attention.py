"""The attention function registered with transformers. It hands each call to the layout of the pass it is in."""

import contextlib
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

NAME = "minirl"
# Not cuDNN's, which makes a plan for each new shape.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Unsupported(Exception):
    """The model cannot take a fast path. The message completes "it ..."."""


class AttentionOptions(NamedTuple):
    """What a layer asks of its attention."""

    scale: float | None
    window: int | None
    softcap: float | None
    sinks: Tensor | None


class Attends(Protocol):
    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        """[B, heads, L, D] in, [B, L, heads, D] out."""
        ...


def _attention(
    module: torch.nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None = None, **kwargs: Any
) -> tuple[Tensor, None]:
    layout: Attends | None = kwargs.get("minirl_layout")
    if layout is None:
        raise Unsupported("does not pass extra arguments on to its attention")
    if attention_mask is not None or kwargs.get("position_bias") is not None:
        raise Unsupported("builds its own attention mask or bias")
    options = AttentionOptions(*map(kwargs.get, ("scaling", "sliding_window", "softcap", "s_aux")))
    # Under autocast the rotary embedding leaves q and k in float32.
    return layout.attend(q.to(v.dtype), k.to(v.dtype), v, options), None


def use_attention(model: Any, name: str) -> None:
    """Switch a transformers model to ours (`NAME`) or back to a stock one."""
    import transformers

    transformers.AttentionInterface.register(NAME, _attention)
    model.set_attn_implementation(name)


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, options: AttentionOptions) -> Tensor:
    """Attention [B, heads, Q, D] under an additive `bias` [..., Q, K], or causal without one."""
    batch, heads, length, dim = q.shape
    if options.softcap is None and options.sinks is None:
        return _fused(q, k, v, bias, options.scale)
    k, v = _for_each_head(k, v, heads)
    scores = (q @ k.mT).float() * (dim**-0.5 if options.scale is None else options.scale)
    if options.softcap is not None:
        scores = (scores / options.softcap).tanh() * options.softcap
    scores = scores + (causal_bias(length, length, None, scores) if bias is None else bias)
    if options.sinks is not None:
        scores = torch.cat([scores, options.sinks.float().view(1, -1, 1, 1).expand(batch, -1, length, 1)], dim=-1)
    return scores.softmax(-1)[..., : k.shape[2]].to(v.dtype) @ v


def _fused(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float | None) -> Tensor:
    batch, heads, length, dim = q.shape
    if length == 1 and bias is not None:
        # One query per head: those that share a key head stand in for a sequence, so keys are read once.
        q = q.reshape(batch, k.shape[1], -1, dim)
    elif q.is_cuda:  # with grouped queries and a mask, or without flash attention, torch takes its math kernel
        k, v = _for_each_head(k, v, heads)
    elif q.is_mps and bias is None and not q.requires_grad:  # up to torch 2.12.1, `is_causal` sees later tokens there
        bias = causal_bias(length, length, None, q)
    with sdpa_kernel(_KERNELS) if q.is_cuda else contextlib.nullcontext():
        out = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, bias, is_causal=bias is None, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
        )
    return out.reshape(batch, heads, length, -1)


def _for_each_head(k: Tensor, v: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    copies = heads // k.shape[1]
    return (k, v) if copies == 1 else (k.repeat_interleave(copies, dim=1), v.repeat_interleave(copies, dim=1))


def causal_bias(queries: int, keys: int, window: int | None, like: Tensor) -> Tensor:
    """[queries, keys], where the queries are the last of the keys."""
    hidden = like.new_full((queries, keys), -torch.inf)
    future = hidden.triu(keys - queries + 1)
    return future if window is None else future + hidden.tril(keys - queries - window)
