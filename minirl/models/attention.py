"""The attention function that minirl registers with transformers, and attention over one row.

A model on this attention hands each call to the layout of the pass that it is in, which knows where
the rows begin and end. So rows can be packed, or read a cache, with no mask and no change to the
model's code.
"""

import contextlib
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.attention import SDPBackend, sdpa_kernel

NAME = "minirl"  # in transformers' registry of attention functions
TILE_ENTRIES = 2**21  # the most scores, or entries of a mask, that a row keeps in each layer

_TILE_QUERIES = 64, 1024  # the fewest and the most queries in a tile
# Not cuDNN's kernel, which makes a plan for each new shape.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

Biases = dict[tuple, Tensor]  # causal biases by shape and window, for a pass's layers to share


class Unsupported(Exception):
    """The model cannot take a fast path. The message completes "because it ..."."""


class AttentionOptions(NamedTuple):
    """What a layer asks of its attention."""

    scale: float | None
    window: int | None
    softcap: float | None
    sinks: Tensor | None


class Attends(Protocol):
    """What a pass is given as `minirl_layout`, and every layer's attention then calls."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        """Return [B, L, heads, D] from queries, keys and values that are [B, heads, L, D]."""
        ...


class Uncompiled:
    """A layout whose attention stays out of compiled layers."""

    def __init__(self, layout: Attends) -> None:
        self.layout = layout

    @torch.compiler.disable
    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        return self.layout.attend(q, k, v, options)


def use_attention(model: Any, name: str) -> None:
    """Switch a transformers model to minirl's attention, which is `NAME`, or to a stock one."""
    import transformers

    transformers.AttentionInterface.register(NAME, _attention)
    if getattr(model.config, "vision_config", None) is not None and hasattr(model.config, "text_config"):
        model.set_attn_implementation({"": name, "text_config": name})  # the image encoder keeps its own
    else:
        model.set_attn_implementation(name)


def _attention(
    module: torch.nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Return the layout's attention, in the form that transformers expects."""
    layout: Attends | None = kwargs.get("minirl_layout")
    if layout is None:
        raise Unsupported("does not pass extra arguments on to its attention")
    if attention_mask is not None or kwargs.get("position_bias") is not None:
        raise Unsupported("builds its own attention mask or bias")
    options = AttentionOptions(
        scale=kwargs.get("scaling"),
        window=kwargs.get("sliding_window"),
        softcap=kwargs.get("softcap"),
        sinks=kwargs.get("s_aux"),
    )
    # Under autocast, the rotary embedding leaves q and k in float32.
    return layout.attend(q.to(v.dtype), k.to(v.dtype), v, options), None


def attend(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, biases: Biases) -> Tensor:
    """Return causal attention [1, heads, Q, D], where the queries are the last of the keys.

    Its memory is linear in the row's length. Where torch's kernel does not see to that by itself, a
    long row goes a tile of queries at a time, and the backward pass computes each tile again.
    """
    queries = q.shape[2]
    keys = k.shape[2]
    window = options.window or keys
    plainly_causal = queries == keys and keys <= window
    has_kernel = _is_plain_softmax(options) and k.shape == v.shape and not q.is_mps
    # What is held for each pair of a query and a key: the bias, or every head's score.
    per_pair = 1 if has_kernel else q.shape[1]

    if (plainly_causal and has_kernel) or per_pair * queries * keys <= TILE_ENTRIES:
        if plainly_causal:
            return _attend(q, k, v, None, options)
        shape = queries, keys, options.window
        if shape not in biases:
            biases[shape] = causal_bias(*shape, q)
        return _attend(q, k, v, biases[shape], options)

    # Only one tile exists at a time, so it may be larger than what every layer keeps.
    fewest, most = _TILE_QUERIES
    fitting = 4 * TILE_ENTRIES // (per_pair * min(keys, window))
    tile_size = min(max(fitting, fewest), most)
    return _TiledAttention.apply(q, k, v, options.sinks, options, tile_size)


def attend_both_ways(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, spans: list[tuple[int, int]]
) -> Tensor:
    """Return the causal attention `out`, but with the queries of each span seeing all of that span."""
    past = k.shape[2] - q.shape[2]
    pieces = []
    done = 0
    for start, stop in spans:
        first_key = 0 if options.window is None else max(0, past + start - options.window + 1)
        keys = np.s_[:, :, first_key : past + stop]
        bias = q.new_zeros(stop - start, past + stop - first_key)
        if options.window is not None:
            bias = torch.full_like(bias, -torch.inf).tril_(past + start - first_key - options.window)
        pieces += [out[:, :, done:start], _attend(q[:, :, start:stop], k[keys], v[keys], bias, options)]
        done = stop
    return torch.cat([*pieces, out[:, :, done:]], 2)


class _TiledAttention(torch.autograd.Function):
    """Attention by tiles of queries, which keeps only its inputs for the backward pass.

    The largest tile goes first and none leaves a tensor behind, so each fits in what the one before
    has freed. Otherwise a CPU's heap, or CUDA's pool, would grow with the square of the length.
    """

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        options: AttentionOptions,
        tile_size: int,
    ) -> Tensor:
        ctx.save_for_backward(q, k, v, sinks)
        ctx.options = options
        ctx.tiles = _tiles(q.shape[2], k.shape[2], options.window, tile_size)
        device = q.device.type
        ctx.autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        out = v.new_empty(*q.shape[:3], v.shape[3])
        for queries, keys in ctx.tiles:
            out[queries] = _attend_tile(q[queries], k[keys], v[keys], options)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [x for x in ctx.saved_tensors if x is not None]  # q, k, v, and perhaps the sinks
        has_sinks = len(inputs) == 4
        totals = []
        for x in inputs:
            totals.append(torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32)))

        def add_tile(queries: Any, keys: Any) -> None:
            """Add one tile's gradients. As a function, it frees its tensors when it returns."""
            indices = [queries, keys, keys, ...][: len(inputs)]
            leaves = []
            for x, index in zip(inputs, indices, strict=True):
                leaves.append(x[index].detach().requires_grad_())
            q, k, v = leaves[:3]
            options = ctx.options._replace(sinks=leaves[3] if has_sinks else None)
            with torch.enable_grad(), torch.autocast(*ctx.autocast):
                out = _attend_tile(q, k, v, options)
            gradients = torch.autograd.grad(out, leaves, grad[queries])
            for total, index, gradient in zip(totals, indices, gradients, strict=True):
                total[index].add_(gradient)

        for queries, keys in ctx.tiles:
            add_tile(queries, keys)
        grads = [total.to(x.dtype) for total, x in zip(totals, inputs, strict=True)]
        sinks_grad = grads[3] if has_sinks else None
        return *grads[:3], sinks_grad, None, None


def _tiles(queries: int, keys: int, window: int | None, size: int) -> list[tuple[Any, Any]]:
    """Return the index of each tile's queries, and of the keys they see, from the last tile on."""
    past = keys - queries
    tiles = []
    for stop in range(queries, 0, -size):
        start = max(0, stop - size)
        first_key = 0 if window is None else max(0, past + start - window + 1)
        tiles.append((np.s_[:, :, start:stop], np.s_[:, :, first_key : past + stop]))
    return tiles


def _attend_tile(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
    return _attend(q, k, v, causal_bias(q.shape[2], k.shape[2], options.window, q), options)


def _is_plain_softmax(options: AttentionOptions) -> bool:
    return options.softcap is None and options.sinks is None


def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, options: AttentionOptions) -> Tensor:
    """Return attention under an additive `bias` [Q, K], or causal attention without one."""
    if _is_plain_softmax(options):
        return _torch_attention(q, k, v, bias, options.scale)
    batch, heads, length, _ = q.shape
    k, v = _repeat_for_each_head(k, v, heads)
    scores = scores_of(q, k, options)
    if bias is None:
        bias = causal_bias(length, length, None, scores)
    scores = scores + bias
    if options.sinks is not None:  # a sink is one more key, which takes weight and has no value
        sinks = options.sinks.float().view(1, -1, 1, 1).expand(batch, -1, length, 1)
        scores = torch.cat([scores, sinks], dim=-1)
    weights = scores.softmax(-1)[..., : k.shape[2]]
    return weights.to(v.dtype) @ v


def scores_of(q: Tensor, k: Tensor, options: AttentionOptions) -> Tensor:
    """Return the scaled and soft-capped products of queries and keys, in float32."""
    scale = q.shape[-1] ** -0.5 if options.scale is None else options.scale
    scores = (q @ k.mT).float() * scale
    if options.softcap is None:
        return scores
    return (scores / options.softcap).tanh() * options.softcap


def _torch_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float | None) -> Tensor:
    """Return attention by torch's own kernels, steered around their slow or wrong cases."""
    if q.is_cuda:
        # With grouped queries and a mask, or without flash attention, torch takes its math kernel.
        k, v = _repeat_for_each_head(k, v, q.shape[1])
    elif q.is_mps and bias is None and not q.requires_grad:
        # Up to torch 2.12.1, `is_causal` sees later tokens there.
        bias = causal_bias(q.shape[2], q.shape[2], None, q)
    grouped = q.shape[1] != k.shape[1]
    with sdpa_kernel(_KERNELS) if q.is_cuda else contextlib.nullcontext():
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, bias, is_causal=bias is None, scale=scale, enable_gqa=grouped
        )


def _repeat_for_each_head(k: Tensor, v: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    """Return keys and values with a head for each of the query's `heads`."""
    copies = heads // k.shape[1]
    if copies == 1:
        return k, v
    return k.repeat_interleave(copies, dim=1), v.repeat_interleave(copies, dim=1)


def causal_bias(queries: int, keys: int, window: int | None, like: Tensor) -> Tensor:
    """Return [queries, keys]: 0 where a query sees a key, else -inf. Queries are the last keys."""
    past = keys - queries
    bias = like.new_full((queries, keys), -torch.inf).triu_(past + 1)
    if window is not None:
        bias.add_(torch.full_like(bias, -torch.inf).tril_(past - window))
    return bias
