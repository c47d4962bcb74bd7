"""Log-probabilities of chosen tokens, without a tensor of tokens x vocabulary.

Autograd over a loop of chunks would save every chunk for backward. These functions save a few numbers per token,
and compute each chunk again, unless all of them together are small.
"""

from collections.abc import Callable, Iterator
from typing import Any, Literal, overload

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from minirl.ops.tiles import (
    LOWEST,
    PatchedWeight,
    TiledHead,
    Tiles,
    Transform,
    cap_slope,
    choose_tiles,
    chunks,
    kernel,
    operand_dtype,
    tile_size,
    to_logits,
    wide,
    wide_product,
)

_KEPT = 2**25  # up to so many logits wait for backward, which saves one product in four


def _row_blocks(shape: torch.Size, size: int) -> Iterator[tuple[int | slice, ...]]:
    """Indices that cut leading dimensions `shape` into views of at most `size` rows. Reshaping could copy."""
    inner = shape[1:].numel()
    if inner <= size:
        yield from ((rows,) for rows in chunks(shape[0], size // max(inner, 1)))
    else:
        yield from ((i, *rest) for i in range(shape[0]) for rest in _row_blocks(shape[1:], size))


class _SelectiveLogSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, index: Tensor, rows: int) -> Tensor:
        out = logits.new_empty(index.shape, dtype=wide(logits.dtype))
        for block in _row_blocks(index.shape, rows):
            out[block] = logits[block].log_softmax(-1, dtype=out.dtype).gather(-1, index[block][..., None])[..., 0]
        ctx.save_for_backward(logits, index)
        ctx.rows = rows
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        logits, index = ctx.saved_tensors
        grad_logits = torch.empty_like(logits)
        for block in _row_blocks(index.shape, ctx.rows):
            scale = grad[block][..., None]
            piece = logits[block].softmax(-1, dtype=grad.dtype).mul_(-scale)
            grad_logits[block] = piece.scatter_add_(-1, index[block][..., None], scale)
        return grad_logits, None, None


def selective_log_softmax(logits: Tensor, index: Tensor, *, chunk_size: int | None = None) -> Tensor:
    """`log_softmax(logits)` [..., V] at `index` [...], `chunk_size` tokens at a time, in float32 or wider."""
    if logits.shape[:-1] != index.shape:
        raise ValueError(f"logits {tuple(logits.shape)} need an index of shape {tuple(logits.shape[:-1])}")
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"chunk_size must be at least 1, not {chunk_size}")
    rows = chunk_size or max(1, tile_size(logits) // logits.shape[-1])
    return _SelectiveLogSoftmax.apply(logits[None], index[None].long(), rows)[0]


def _target_columns(targets: Tensor, vocab: slice) -> tuple[Tensor, Tensor]:
    """For a block of the vocabulary: each target's column in it, and whether it is in it at all. Both [N, 1]."""
    column = (targets - vocab.start)[:, None]
    held = column.clamp(0, vocab.stop - vocab.start - 1)
    return held, held == column


def _tile_sums(raw: Tensor, column: Tensor, transform: Transform, with_entropy: bool) -> tuple[Tensor, ...]:
    """Each [n, 1]: the logit in `column`, the largest, and the sums of exp(z) and z exp(z) with z measured from it."""
    logits = to_logits(raw, *transform)
    picked, top = logits.gather(1, column), logits.amax(1, keepdim=True).clamp(min=LOWEST)
    logits.sub_(top)
    if not with_entropy:
        return picked, top, logits.exp_().sum(1, keepdim=True), torch.zeros_like(top)
    probs = logits.exp()
    return picked, top, probs.sum(1, keepdim=True), logits.mul_(probs).nansum(1, keepdim=True)  # -inf adds nothing


def _tile_gradient(
    raw: Tensor,
    transform: Transform,
    column: Tensor,
    in_block: Tensor,
    sums: Tensor,
    grad_logprobs: Tensor,
    grad_entropy: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """The gradient of `raw`."""
    top, log_mass, entropy = sums.split(1, dim=1)
    logits = to_logits(raw, *transform)
    slope = cap_slope(logits, transform)
    logits.sub_(top)
    if grad_entropy is None:
        grad = logits.exp_().mul_(-grad_logprobs / log_mass.exp())
    else:  # dH/dz = -p (log p + H)
        factor = (logits.sub_(log_mass).clamp_(min=-1e4) + entropy).mul_(-grad_entropy).sub_(grad_logprobs)
        grad = logits.exp_().mul_(factor)
    if torch.compiler.is_compiling():  # a scatter would end the fused kernel
        grad = grad + torch.where(
            torch.arange(grad.shape[1], device=grad.device) == column, grad_logprobs * in_block, 0
        )
    else:
        grad.scatter_add_(1, column, grad_logprobs * in_block)
    return (grad if slope is None else grad.mul_(slope)).to(dtype)


class _LinearLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        own_rows: Tensor | None,
        own: PatchedWeight | None,
        targets: Tensor,
        transform: Transform,
        with_entropy: bool,
        tiles: Tiles,
        compiled: bool,
        keep: bool,
    ) -> tuple[Tensor, Tensor]:
        # A running softmax: the sums so far are rescaled whenever a tile brings a larger logit.
        top = hidden.new_full((len(hidden), 1), LOWEST, dtype=wide(hidden.dtype))
        mass, moment, picked = torch.zeros_like(top), torch.zeros_like(top), torch.full_like(top, torch.nan)
        sums, ctx.kept = kernel(_tile_sums, compiled), {}
        for vocab in tiles[1] if len(hidden) else ():
            w, b = TiledHead(hidden, weight, bias, own_rows, own).block(vocab)
            column, in_block = _target_columns(targets, vocab)
            pieces = []
            for rows in tiles[0]:
                raw = wide_product(hidden[rows], w, b)
                if keep:
                    ctx.kept[rows.start, vocab.start] = raw if compiled else raw.clone()
                pieces.append(sums(raw, column[rows].clone(), transform, with_entropy))
            tile_picked, tile_top, tile_mass, tile_moment = map(torch.cat, zip(*pieces, strict=True))
            picked, new_top = torch.where(in_block, tile_picked, picked), torch.maximum(top, tile_top)
            old, new = top - new_top, tile_top - new_top
            decay, share = old.exp(), new.exp()
            moment = decay * moment + decay * mass * old + share * tile_moment + share * tile_mass * new
            mass, top = decay * mass + share * tile_mass, new_top
        log_mass = mass.log()
        entropy = log_mass - moment / mass
        ctx.save_for_backward(hidden, weight, bias, targets, torch.cat([top, log_mass, entropy], 1))
        ctx.transform, ctx.tiles, ctx.compiled, ctx.weight, ctx.own = transform, tiles, compiled, weight, own
        ctx.set_materialize_grads(False)
        return (picked - top - log_mass)[:, 0], entropy[:, 0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_logprobs: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, sums = ctx.saved_tensors
        slope, gradient = ctx.transform[0] / ctx.transform[2], kernel(_tile_gradient, ctx.compiled)
        scaled = torch.zeros_like(sums[:, :1]) if grad_logprobs is None else grad_logprobs[:, None] * slope

        def in_block(vocab: slice, w: Tensor, b: Tensor | None) -> Callable[[slice], Tensor]:
            columns = _target_columns(targets, vocab)

            def in_tile(rows: slice) -> Tensor:
                tile_grad_entropy = None if grad_entropy is None else grad_entropy[rows, None] * slope
                tile = [x[rows].clone() for x in (*columns, sums, scaled)]
                raw = ctx.kept.pop((rows.start, vocab.start), None)  # it is overwritten, so it serves once
                raw = wide_product(hidden[rows], w, b) if raw is None else raw
                return gradient(raw, ctx.transform, *tile, tile_grad_entropy, hidden.dtype)

            return in_tile

        # The logits must come out as they did in forward, or they will not match its saved sums.
        with torch.autocast(hidden.device.type, enabled=False):
            head = TiledHead(hidden, weight, bias, None, ctx.own)
            return *head.gradients(ctx.needs_input_grad, ctx.weight, ctx.tiles, in_block), *[None] * 7


@overload
def linear_logprobs(
    hidden: Tensor,
    weight: Tensor | PatchedWeight,
    targets: Tensor,
    *,
    return_entropy: Literal[False] = False,
    **options: Any,
) -> Tensor: ...
@overload
def linear_logprobs(
    hidden: Tensor, weight: Tensor | PatchedWeight, targets: Tensor, *, return_entropy: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...
def linear_logprobs(  # type: ignore[misc]
    hidden: Tensor,
    weight: Tensor | PatchedWeight,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    return_entropy: bool = False,
    chunk_size: int | None = None,
    compile: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Log-probs of `targets` [...] from `hidden` [..., H] and a head's `weight` [V, H], and the entropy on request.

    The logits are `(hidden @ weight.T + bias) * logit_scale`, then `softcap * tanh(. / softcap)`, then divided by
    `temperature`. They are never rounded to half precision: on CUDA, products take `hidden`'s precision (or
    autocast's) and give float32, and all else runs in float32 or wider. At most `chunk_size` tokens x `chunk_size`
    logits are held at once. Without `chunk_size`, a call with no more than 2**25 logits keeps them until backward.
    A target outside the vocabulary gives NaN. `compile` fuses the work between the products with torch.compile.
    """
    if hidden.shape[:-1] != targets.shape:
        raise ValueError(f"hidden {tuple(hidden.shape)} needs targets of shape {tuple(hidden.shape[:-1])}")
    if not temperature > 0:
        raise ValueError(f"temperature must be above 0, not {temperature}")
    tokens = targets.numel()
    head = TiledHead.of(hidden.to(operand_dtype(hidden)).reshape(tokens, hidden.shape[-1]), weight, bias)
    tiles, transform = choose_tiles(head.hidden, len(head.weight), chunk_size), (logit_scale, softcap, temperature)
    keep = torch.is_grad_enabled() and chunk_size is None and tokens * len(head.weight) <= _KEPT
    with torch.autocast(hidden.device.type, enabled=False):
        logps, entropy = _LinearLogprobs.apply(
            *head, targets.reshape(tokens).long(), transform, return_entropy, tiles, compile, keep
        )
    logps = logps.reshape(targets.shape)
    return (logps, entropy.reshape(targets.shape)) if return_entropy else logps
