"""Log-probs of chosen tokens, without a tensor of tokens x vocabulary.

`linear_logprobs` starts from hidden states, and `selective_log_softmax` from logits that exist
already. Autograd over a loop of chunks would save every chunk for backward. These functions save a
few numbers per token and compute each chunk again, unless all the chunks together are small.
"""

from collections.abc import Callable, Iterator
from typing import Any, Literal, overload

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from minirl.ops.tiles import (
    LOWEST,
    LogitTransform,
    PatchedWeight,
    TiledHead,
    Tiles,
    at_least_float32,
    choose_tiles,
    chunks,
    compile_if,
    softcap_slope,
    tile_size,
    to_logits,
    wide_product,
)

_MAX_KEPT_LOGITS = 2**25  # up to so many wait for backward, which saves one product in four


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
    hidden: Tensor,
    weight: Tensor | PatchedWeight,
    targets: Tensor,
    *,
    return_entropy: Literal[True],
    **options: Any,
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
    """Return the log-probs of `targets` [...], from `hidden` [..., H] and a head's `weight` [V, H].

    With `return_entropy`, return the entropies too. A target outside the vocabulary gives NaN.

    The logits are `(hidden @ weight.T + bias) * logit_scale`, then `softcap * tanh(. / softcap)`,
    then divided by `temperature`. They are never rounded to half precision: on CUDA, products take
    `hidden`'s precision (or autocast's) and give float32, and all else runs in float32 or wider.

    At most `chunk_size` x `chunk_size` logits are held at once. Without `chunk_size`, a call with
    no more than 2**25 logits keeps them until backward. `compile` fuses the work between the
    products with torch.compile.
    """
    if hidden.shape[:-1] != targets.shape:
        raise ValueError(f"hidden {tuple(hidden.shape)} needs targets of shape {tuple(hidden.shape[:-1])}")
    if not temperature > 0:
        raise ValueError(f"temperature must be above 0, not {temperature}")

    head = TiledHead.of(hidden, weight, bias)
    vocab_size = len(head.weight)
    tiles = choose_tiles(head.hidden, vocab_size, chunk_size)
    transform = LogitTransform(logit_scale, softcap, temperature)
    is_small = targets.numel() * vocab_size <= _MAX_KEPT_LOGITS
    keep_tiles = torch.is_grad_enabled() and chunk_size is None and is_small
    with torch.autocast(hidden.device.type, enabled=False):
        logps, entropy = _LinearLogprobs.apply(
            *head.autograd_inputs(),
            head,
            targets.reshape(targets.numel()).long(),
            transform,
            tiles,
            return_entropy,
            compile,
            keep_tiles,
        )
    logps = logps.reshape(targets.shape)
    return (logps, entropy.reshape(targets.shape)) if return_entropy else logps


class _LinearLogprobs(torch.autograd.Function):
    """A softmax that runs over the blocks of the vocabulary, with four numbers for each token.

    `top` is the largest logit so far. With each logit z measured from it, `mass` is the sum of
    exp(z) and `moment` the sum of z exp(z), which gives the entropy. `picked` is the target's
    logit.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        patch_rows: Tensor | None,
        head: TiledHead,  # the four above, together
        targets: Tensor,
        transform: LogitTransform,
        tiles: Tiles,
        with_entropy: bool,
        compiled: bool,
        keep_tiles: bool,
    ) -> tuple[Tensor, Tensor]:
        tile_sums = compile_if(compiled, _tile_sums)
        top = hidden.new_full((len(hidden), 1), LOWEST, dtype=at_least_float32(hidden.dtype))
        mass = torch.zeros_like(top)
        moment = torch.zeros_like(top)
        picked = torch.full_like(top, torch.nan)
        ctx.kept_tiles = {}

        vocab_blocks = tiles.vocab if len(hidden) else []
        for vocab in vocab_blocks:
            block_weight, block_bias = head.block(vocab)
            column, in_block = _target_columns(targets, vocab)
            sums = []
            for tokens in tiles.tokens:
                raw = wide_product(hidden[tokens], block_weight, block_bias)
                if keep_tiles:  # unless it is compiled, `tile_sums` overwrites `raw`
                    ctx.kept_tiles[tokens.start, vocab.start] = raw if compiled else raw.clone()
                sums.append(tile_sums(raw, column[tokens].clone(), transform, with_entropy))
            by_kind = zip(*sums, strict=True)
            block_picked, block_top, block_mass, block_moment = map(torch.cat, by_kind)
            picked = torch.where(in_block, block_picked, picked)

            # Measure the sums so far and this block's from the larger of their tops, and add them.
            new_top = torch.maximum(top, block_top)
            shift = top - new_top
            block_shift = block_top - new_top
            factor = shift.exp()
            block_factor = block_shift.exp()
            moment = factor * moment + factor * mass * shift
            moment = moment + block_factor * block_moment + block_factor * block_mass * block_shift
            mass = factor * mass + block_factor * block_mass
            top = new_top

        log_mass = mass.log()
        entropy = log_mass - moment / mass
        ctx.save_for_backward(hidden, weight, bias, targets, torch.cat([top, log_mass, entropy], 1))
        ctx.leaf = weight
        ctx.patch = head.patch
        ctx.transform = transform
        ctx.tiles = tiles
        ctx.compiled = compiled
        ctx.set_materialize_grads(False)  # an entropy that nothing uses then costs nothing
        return (picked - top - log_mass)[:, 0], entropy[:, 0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_logps: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, sums = ctx.saved_tensors
        tile_gradient = compile_if(ctx.compiled, _tile_gradient)
        if grad_logps is None:  # only the entropy was used
            grad_logps = sums.new_zeros(len(sums))
        # The transform's linear part is applied to these columns, which is cheaper than to a tile.
        slope = ctx.transform.scale / ctx.transform.temperature
        scaled_grad_logps = grad_logps[:, None] * slope

        def for_block(vocab: slice, block_weight: Tensor, block_bias: Tensor | None) -> Callable[[slice], Tensor]:
            column, in_block = _target_columns(targets, vocab)

            def for_tile(tokens: slice) -> Tensor:
                # A kept tile is overwritten here, so it serves only the first backward pass.
                raw = ctx.kept_tiles.pop((tokens.start, vocab.start), None)
                if raw is None:
                    raw = wide_product(hidden[tokens], block_weight, block_bias)
                return tile_gradient(
                    raw,
                    ctx.transform,
                    column[tokens].clone(),
                    in_block[tokens].clone(),
                    sums[tokens].clone(),
                    scaled_grad_logps[tokens].clone(),
                    None if grad_entropy is None else grad_entropy[tokens, None] * slope,
                    hidden.dtype,
                )

            return for_tile

        head = TiledHead(hidden, weight, bias, ctx.patch)
        # The logits must come out as they did in forward, or they will not match its saved sums.
        with torch.autocast(hidden.device.type, enabled=False):
            gradients = head.gradients(ctx.needs_input_grad, ctx.leaf, ctx.tiles, for_block)
        return *gradients, None, None, None, None, None, None, None


def _target_columns(targets: Tensor, vocab: slice) -> tuple[Tensor, Tensor]:
    """Return each target's column in a block of the vocabulary, and whether it is in the block.

    Both are [N, 1]. A target that lies elsewhere gets the nearest column, which is safe to index.
    """
    column = (targets - vocab.start)[:, None]
    clamped = column.clamp(0, vocab.stop - vocab.start - 1)
    return clamped, clamped == column


def _tile_sums(
    raw: Tensor,
    column: Tensor,
    transform: LogitTransform,
    with_entropy: bool,
) -> tuple[Tensor, ...]:
    """Return one tile's `picked`, `top`, `mass` and `moment`, each [n, 1]."""
    logits = to_logits(raw, transform)
    picked = logits.gather(1, column)
    top = logits.amax(1, keepdim=True).clamp(min=LOWEST)
    logits.sub_(top)
    if not with_entropy:
        mass = logits.exp_().sum(1, keepdim=True)
        return picked, top, mass, torch.zeros_like(top)
    exps = logits.exp()
    mass = exps.sum(1, keepdim=True)
    moment = logits.mul_(exps).nansum(1, keepdim=True)  # a logit of -inf gives NaN, and must add 0
    return picked, top, mass, moment


def _tile_gradient(
    raw: Tensor,
    transform: LogitTransform,
    column: Tensor,
    in_block: Tensor,
    sums: Tensor,
    grad_logps: Tensor,
    grad_entropy: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """Return the gradient of the tile `raw` in `dtype`.

    For a logit with probability p, the log-prob's derivative is -p, plus 1 at the target. That of
    the entropy H is -p (log p + H).
    """
    top, log_mass, entropy = sums.split(1, dim=1)
    logits = to_logits(raw, transform)
    slope = softcap_slope(logits, transform)
    logits.sub_(top)
    if grad_entropy is None:
        grad = logits.exp_().mul_(-grad_logps / log_mass.exp())
    else:
        logps = logits.sub_(log_mass).clamp_(min=-1e4)  # finite, so that p log p is 0 and not NaN
        factor = (logps + entropy).mul_(-grad_entropy).sub_(grad_logps)
        grad = logps.exp_().mul_(factor)

    if torch.compiler.is_compiling():  # a scatter would end the fused kernel
        is_target = torch.arange(grad.shape[1], device=grad.device) == column
        grad = grad + torch.where(is_target, grad_logps * in_block, 0)
    else:
        grad.scatter_add_(1, column, grad_logps * in_block)
    if slope is not None:
        grad = grad.mul_(slope)
    return grad.to(dtype)


def selective_log_softmax(logits: Tensor, index: Tensor, *, chunk_size: int | None = None) -> Tensor:
    """Return `log_softmax(logits)` [..., V] at `index` [...], in float32 or wider.

    It works on `chunk_size` tokens at a time.
    """
    if logits.shape[:-1] != index.shape:
        raise ValueError(f"logits {tuple(logits.shape)} need an index of shape {tuple(logits.shape[:-1])}")
    if chunk_size is None:
        chunk_size = max(1, tile_size(logits) // logits.shape[-1])
    if chunk_size < 1:
        raise ValueError(f"chunk_size must be at least 1, not {chunk_size}")
    # A leading dimension is added, so that a single token's logits have one to cut too.
    return _SelectiveLogSoftmax.apply(logits[None], index[None].long(), chunk_size)[0]


class _SelectiveLogSoftmax(torch.autograd.Function):
    """Saves only its inputs, and computes each chunk's softmax again in backward."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, index: Tensor, chunk_size: int) -> Tensor:
        logps = logits.new_empty(index.shape, dtype=at_least_float32(logits.dtype))
        for chunk in _token_chunks(index.shape, chunk_size):
            column = index[chunk][..., None]
            picked = logits[chunk].log_softmax(-1, dtype=logps.dtype).gather(-1, column)
            logps[chunk] = picked[..., 0]
        ctx.save_for_backward(logits, index)
        ctx.chunk_size = chunk_size
        return logps

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        logits, index = ctx.saved_tensors
        grad_logits = torch.empty_like(logits)
        for chunk in _token_chunks(index.shape, ctx.chunk_size):
            column = index[chunk][..., None]
            scale = grad[chunk][..., None]
            grad_chunk = logits[chunk].softmax(-1, dtype=grad.dtype).mul_(-scale)
            grad_logits[chunk] = grad_chunk.scatter_add_(-1, column, scale)
        return grad_logits, None, None


def _token_chunks(shape: torch.Size, size: int) -> Iterator[tuple[int | slice, ...]]:
    """Yield indices that cut the leading dimensions `shape` into views of at most `size` tokens.

    Flattening those dimensions first would be simpler, but it could copy all the logits.
    """
    inner = shape[1:].numel()
    if inner <= size:
        for rows in chunks(shape[0], size // max(inner, 1)):
            yield (rows,)
        return
    for row in range(shape[0]):
        for rest in _token_chunks(shape[1:], size):
            yield (row, *rest)
