"""The attention function registered with transformers. It hands each call to the layout of the pass it is in."""

import contextlib
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

NAME = "minirl"
# Not cuDNN's, which makes a plan for each new shape.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
TILE_ENTRIES = 2**21  # the most scores, or entries of a mask, that a row keeps for backward in each layer
_TILE_QUERIES = 64, 1024

Biases = dict[tuple, Tensor]  # by their shape and window, for the layers of a pass to share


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


class Uncompiled:
    """Keeps a layout's attention out of compiled layers."""

    def __init__(self, layout: Attends) -> None:
        self.layout = layout

    @torch.compiler.disable
    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        return self.layout.attend(q, k, v, options)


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


def attend(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, biases: Biases) -> Tensor:
    """Causal attention [1, heads, Q, D], where the queries are the last of the keys, in memory linear in their number.

    Unless torch's kernel does that by itself, long rows go a tile of queries at a time, which backward computes again.
    """
    queries, keys = q.shape[2], k.shape[2]
    plain = queries == keys <= (options.window or keys)
    fused = options.softcap is None and options.sinks is None and k.shape == v.shape and not q.is_mps
    held = 1 if fused else q.shape[1]  # numbers for each query and key: the bias, or every head's score
    if (plain and fused) or held * queries * keys <= TILE_ENTRIES:
        shape = queries, keys, options.window
        if not plain and shape not in biases:
            biases[shape] = causal_bias(*shape, q)
        return _attend(q, k, v, None if plain else biases[shape], options)

    def tile(q: Tensor, k: Tensor, v: Tensor, stop: int) -> Tensor:
        start = 0 if options.window is None else max(0, stop - q.shape[2] - options.window + 1)
        bias = causal_bias(q.shape[2], stop - start, options.window, q)
        return _attend(q, k[:, :, start:stop], v[:, :, start:stop], bias, options)

    size = min(max(4 * TILE_ENTRIES // (held * min(keys, options.window or keys)), _TILE_QUERIES[0]), _TILE_QUERIES[1])
    outputs, stop = [], keys - queries
    for some in q.split(size, 2):
        stop += some.shape[2]
        outputs.append(checkpoint(tile, some, k, v, stop, use_reentrant=False, preserve_rng_state=False))
    return torch.cat(outputs, 2)


def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, options: AttentionOptions) -> Tensor:
    """Under an additive `bias` [Q, K], or causal without one."""
    batch, heads, length, _ = q.shape
    if options.softcap is None and options.sinks is None:
        return _fused(q, k, v, bias, options.scale)
    k, v = _for_each_head(k, v, heads)
    scores = scores_of(q, k, options)
    scores = scores + (causal_bias(length, length, None, scores) if bias is None else bias)
    if options.sinks is not None:
        scores = torch.cat([scores, options.sinks.float().view(1, -1, 1, 1).expand(batch, -1, length, 1)], dim=-1)
    return scores.softmax(-1)[..., : k.shape[2]].to(v.dtype) @ v


def scores_of(q: Tensor, k: Tensor, options: AttentionOptions) -> Tensor:
    scores = (q @ k.mT).float() * (q.shape[-1] ** -0.5 if options.scale is None else options.scale)
    return scores if options.softcap is None else (scores / options.softcap).tanh() * options.softcap


def _fused(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float | None) -> Tensor:
    if q.is_cuda:  # with grouped queries and a mask, or without flash attention, torch takes its math kernel
        k, v = _for_each_head(k, v, q.shape[1])
    elif q.is_mps and bias is None and not q.requires_grad:  # up to torch 2.12.1, `is_causal` sees later tokens there
        bias = causal_bias(q.shape[2], q.shape[2], None, q)
    with sdpa_kernel(_KERNELS) if q.is_cuda else contextlib.nullcontext():
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, bias, is_causal=bias is None, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
        )


def _for_each_head(k: Tensor, v: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    copies = heads // k.shape[1]
    return (k, v) if copies == 1 else (k.repeat_interleave(copies, dim=1), v.repeat_interleave(copies, dim=1))


def causal_bias(queries: int, keys: int, window: int | None, like: Tensor) -> Tensor:
    """[queries, keys], where the queries are the last of the keys."""
    hidden = like.new_full((queries, keys), -torch.inf)
    future = hidden.triu(keys - queries + 1)
    return future if window is None else future + hidden.tril(keys - queries - window)
