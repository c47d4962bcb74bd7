"""The attention function registered with transformers. It hands each call to the layout of the pass it is in."""

import contextlib
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.attention import SDPBackend, sdpa_kernel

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
    size = min(max(4 * TILE_ENTRIES // (held * min(keys, options.window or keys)), _TILE_QUERIES[0]), _TILE_QUERIES[1])
    return _Tiled.apply(q, k, v, options.sinks, options, size)


class _Tiled(torch.autograd.Function):
    """The largest tile goes first, and none leaves a tensor behind, so each fits in what the one before has freed.

    Otherwise a CPU's heap, or CUDA's pool, would grow by every tile, and so with the square of the length.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, options: AttentionOptions, size: int
    ) -> Tensor:
        ctx.save_for_backward(q, k, v, sinks)
        ctx.options, ctx.tiles = options, _tiles(q.shape[2], k.shape[2], options.window, size)
        ctx.autocast = q.device.type, torch.get_autocast_dtype(q.device.type), torch.is_autocast_enabled(q.device.type)
        out = v.new_empty(*q.shape[:3], v.shape[3])
        for own, seen in ctx.tiles:
            out[own] = _attend_tile(q[own], k[seen], v[seen], options)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [x for x in ctx.saved_tensors if x is not None]
        totals = [torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32)) for x in inputs]

        def add_tile(places: tuple) -> None:
            leaves = q, k, v, *sinks = [x[at].detach().requires_grad_() for x, at in zip(inputs, places, strict=False)]
            with torch.enable_grad(), torch.autocast(*ctx.autocast):
                out = _attend_tile(q, k, v, ctx.options._replace(sinks=sinks[0] if sinks else None))
            for total, at, part in zip(totals, places, torch.autograd.grad(out, leaves, grad[places[0]]), strict=False):
                total[at].add_(part)

        for own, seen in ctx.tiles:
            add_tile((own, seen, seen, ...))
        return *(total.to(x.dtype) for total, x in zip(totals, inputs, strict=True)), *[None] * (6 - len(inputs))


def _tiles(queries: int, keys: int, window: int | None, size: int) -> list[tuple[Any, Any]]:
    """From the last on: the index of each tile's queries, and of the keys that they see."""
    tiles, before = [], keys - queries
    for stop in range(queries, 0, -size):
        start = max(0, stop - size)
        first = 0 if window is None else max(0, before + start - window + 1)
        tiles.append((np.s_[:, :, start:stop], np.s_[:, :, first : before + stop]))
    return tiles


def _attend_tile(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
    return _attend(q, k, v, causal_bias(q.shape[2], k.shape[2], options.window, q), options)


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
    bias = like.new_full((queries, keys), -torch.inf).triu_(keys - queries + 1)
    return bias if window is None else bias.add_(torch.full_like(bias, -torch.inf).tril_(keys - queries - window))
