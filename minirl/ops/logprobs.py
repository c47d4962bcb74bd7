"""Log-probabilities of chosen tokens, without a tensor of tokens x vocabulary.

Autograd over a loop of chunks would save every chunk for backward. These functions save a few numbers per token,
and compute each chunk again, unless all of them together are small.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from minirl.ops import fusion
from minirl.ops.cpu.accumulation import grad_buffer
from minirl.ops.cpu.products import add_product
from minirl.ops.matmul import operand_dtype, wide_product

# Logits held at once: on a CPU as many as stay in its cache, elsewhere enough to hide kernel launches.
_CPU_TILE, _DEVICE_TILE = 2**21, 2**25
_KEPT = 2**25  # up to so many logits wait for backward, which saves one product in four
_ALIGNMENT = 128  # a tile's sides, for tensor cores
_LOWEST = torch.finfo(torch.float32).min


def _tile(like: Tensor) -> int:
    return _CPU_TILE if like.is_cpu else _DEVICE_TILE


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _chunks(total: int, size: int) -> list[slice]:
    if size < 1:
        raise ValueError(f"chunk_size must be at least 1, not {size}")
    return [slice(start, min(start + size, total)) for start in range(0, total, size)]


def _tiles(hidden: Tensor, vocab: int) -> tuple[list[slice], list[slice]]:
    """Blocks of tokens and of the vocabulary, near square."""

    def aligned(size: int) -> int:
        return max(1, size if hidden.is_cpu else size // _ALIGNMENT * _ALIGNMENT or size)

    tile, (tokens, width) = _tile(hidden), hidden.shape
    rows = max(1, min(tokens, aligned(int(tile**0.5))))
    columns = aligned(tile // max(rows, width))
    # Rows of logits that are no multiple of 8 long miss the fast kernels, so such a remainder is kept small.
    body = vocab if hidden.is_cpu or vocab % 8 == 0 else aligned(vocab)
    return _chunks(tokens, rows), _chunks(body, columns) + [slice(body, vocab)] * (body < vocab)


def _row_blocks(shape: torch.Size, size: int) -> Iterator[tuple[int | slice, ...]]:
    """Indices that cut leading dimensions `shape` into views of at most `size` rows. Reshaping could copy."""
    inner = shape[1:].numel()
    if inner <= size:
        yield from ((rows,) for rows in _chunks(shape[0], size // max(inner, 1)))
    else:
        yield from ((i, *rest) for i in range(shape[0]) for rest in _row_blocks(shape[1:], size))


class _SelectiveLogSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, index: Tensor, rows: int) -> Tensor:
        out = logits.new_empty(index.shape, dtype=_wide(logits.dtype))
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
    rows = chunk_size or max(1, _tile(logits) // logits.shape[-1])
    return _SelectiveLogSoftmax.apply(logits[None], index[None].long(), rows)[0]


def _target_columns(targets: Tensor, vocab: slice) -> tuple[Tensor, Tensor]:
    """For a block of the vocabulary: each target's column in it, and whether it is in it at all. Both [N, 1]."""
    column = (targets - vocab.start)[:, None]
    held = column.clamp(0, vocab.stop - vocab.start - 1)
    return held, held == column


_Transform = tuple[float, float | None, float]  # logit scale, soft cap, temperature


def _logits(raw: Tensor, scale: float, softcap: float | None, temperature: float) -> Tensor:
    """The logits that a head's output stands for. In place, except when compiled, where a copy costs nothing."""
    logits = raw.clone() if torch.compiler.is_compiling() else raw
    if softcap is not None:
        return logits.mul_(scale / softcap).tanh_().mul_(softcap / temperature)
    return logits if scale == temperature else logits.mul_(scale / temperature)


def _tile_sums(raw: Tensor, column: Tensor, transform: _Transform, with_entropy: bool) -> tuple[Tensor, ...]:
    """Each [n, 1]: the logit in `column`, the largest, and the sums of exp(z) and z exp(z) with z measured from it."""
    logits = _logits(raw, *transform)
    picked, top = logits.gather(1, column), logits.amax(1, keepdim=True).clamp(min=_LOWEST)
    logits.sub_(top)
    if not with_entropy:
        return picked, top, logits.exp_().sum(1, keepdim=True), torch.zeros_like(top)
    probs = logits.exp()
    return picked, top, probs.sum(1, keepdim=True), logits.mul_(probs).nansum(1, keepdim=True)  # -inf adds nothing


def _tile_gradient(
    raw: Tensor,
    transform: _Transform,
    column: Tensor,
    in_block: Tensor,
    sums: Tensor,
    grad_logprobs: Tensor,
    grad_entropy: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """The gradient of `raw`."""
    (_, softcap, temperature), (top, log_mass, entropy) = transform, sums.split(1, dim=1)
    logits = _logits(raw, *transform)
    cap_slope = None if softcap is None else 1 - (logits * (temperature / softcap)).square()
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
    return (grad if cap_slope is None else grad.mul_(cap_slope)).to(dtype)


def _kernel(function: Callable[..., Any], compiled: bool) -> Callable[..., Any]:
    return fusion.compiled(function) if compiled else function


class WithRows(NamedTuple):
    """A frozen head in which `rows` [n, H] stand in for those at `ids`, which rise."""

    weight: Tensor
    ids: list[int]
    device_ids: Tensor
    rows: Tensor

    def within(self, vocab: slice) -> tuple[slice, Tensor]:
        """Those of the rows that lie in a block of the vocabulary, and their places in it."""
        some = slice(bisect_left(self.ids, vocab.start), bisect_left(self.ids, vocab.stop))
        return some, self.device_ids[some] - vocab.start


def _block(weight: Tensor, vocab: slice, dtype: torch.dtype, own: WithRows | None) -> Tensor:
    block = weight[vocab].to(dtype)
    if own is None:
        return block
    some, places = own.within(vocab)
    return block.index_copy(0, places, own.rows[some].to(dtype)) if len(places) else block


class _LinearLogprobs(torch.autograd.Function):
    """Works on tiles of tokens x vocabulary, so that each block of the weight's gradient is written once."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        own_rows: Tensor | None,  # those of `own`, where autograd sees them
        own: WithRows | None,
        targets: Tensor,
        transform: _Transform,
        with_entropy: bool,
        tiles: tuple[list[slice], list[slice]],
        compiled: bool,
        keep: bool,
    ) -> tuple[Tensor, Tensor]:
        # A running softmax: the sums so far are rescaled whenever a tile brings a larger logit.
        top = hidden.new_full((len(hidden), 1), _LOWEST, dtype=_wide(hidden.dtype))
        mass, moment, picked = torch.zeros_like(top), torch.zeros_like(top), torch.full_like(top, torch.nan)
        sums, ctx.kept = _kernel(_tile_sums, compiled), {}
        for vocab in tiles[1] if len(hidden) else ():
            w, b = _block(weight, vocab, hidden.dtype, own), None if bias is None else bias[vocab]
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
        ctx.transform, ctx.tiles, ctx.compiled, ctx.device_type = (
            transform,
            tiles,
            compiled,
            hidden.device.type,
        )
        ctx.weight, ctx.own = weight, own
        ctx.set_materialize_grads(False)
        return (picked - top - log_mass)[:, 0], entropy[:, 0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_logprobs: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        # The logits must come out as they did in forward, or they will not match its saved sums.
        with torch.autocast(ctx.device_type, enabled=False):
            return _LinearLogprobs._gradients(ctx, grad_logprobs, grad_entropy)

    @staticmethod
    def _gradients(ctx: Any, grad_logprobs: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, sums = ctx.saved_tensors
        slope, gradient = ctx.transform[0] / ctx.transform[2], _kernel(_tile_gradient, ctx.compiled)
        grad_logprobs = torch.zeros_like(sums[:, :1]) if grad_logprobs is None else grad_logprobs[:, None] * slope
        grad_hidden = torch.zeros_like(hidden, dtype=sums.dtype) if ctx.needs_input_grad[0] else None
        total = grad_buffer(ctx.weight) if ctx.needs_input_grad[1] else None
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] and total is None else None
        grad_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        grad_rows = sums.new_zeros(ctx.own.rows.shape) if ctx.needs_input_grad[3] else None
        for vocab in ctx.tiles[1]:
            w, b = _block(weight, vocab, hidden.dtype, ctx.own), None if bias is None else bias[vocab]
            column, in_block = _target_columns(targets, vocab)
            sum_w, sum_b = None, sums.new_zeros(())
            some, places = (None, ()) if grad_rows is None else ctx.own.within(vocab)
            if ctx.needs_input_grad[1]:
                sum_w = sums.new_zeros(w.shape) if total is None else total[vocab]
            for rows in ctx.tiles[0]:
                tile_grad_entropy = None if grad_entropy is None else grad_entropy[rows, None] * slope
                tile = [x[rows].clone() for x in (column, in_block, sums, grad_logprobs)]
                raw = ctx.kept.pop((rows.start, vocab.start), None)  # it is overwritten, so it serves once
                raw = wide_product(hidden[rows], w, b) if raw is None else raw
                grad = gradient(raw, ctx.transform, *tile, tile_grad_entropy, hidden.dtype)
                if grad_hidden is not None:
                    add_product(grad_hidden[rows], grad, w.T)
                if sum_w is not None:
                    add_product(sum_w, grad.T, hidden[rows].T)
                if grad_rows is not None and len(places):
                    add_product(grad_rows[some], grad[:, places].T, hidden[rows].T)
                if grad_bias is not None:
                    sum_b = sum_b + grad.sum(0, dtype=sums.dtype)
            if grad_weight is not None and sum_w is not None:
                grad_weight[vocab] = sum_w
            if grad_bias is not None:
                grad_bias[vocab] = sum_b
        return grad_hidden, grad_weight, grad_bias, grad_rows, None, None, None, None, None, None, None


@overload
def linear_logprobs(
    hidden: Tensor,
    weight: Tensor | WithRows,
    targets: Tensor,
    *,
    return_entropy: Literal[False] = False,
    **options: Any,
) -> Tensor: ...
@overload
def linear_logprobs(
    hidden: Tensor, weight: Tensor | WithRows, targets: Tensor, *, return_entropy: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...
def linear_logprobs(  # type: ignore[misc]
    hidden: Tensor,
    weight: Tensor | WithRows,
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
    own, weight = (weight, weight.weight) if isinstance(weight, WithRows) else (None, weight)
    tokens = targets.numel()
    hidden = hidden.to(operand_dtype(hidden)).reshape(tokens, hidden.shape[-1])
    if chunk_size is None:
        tiles = _tiles(hidden, len(weight))
    else:
        tiles = _chunks(tokens, chunk_size), _chunks(len(weight), chunk_size)
    flat = hidden, weight, bias, None if own is None else own.rows, own, targets.reshape(tokens).long()
    keep = torch.is_grad_enabled() and chunk_size is None and tokens * len(weight) <= _KEPT
    with torch.autocast(hidden.device.type, enabled=False):
        logps, entropy = _LinearLogprobs.apply(
            *flat, (logit_scale, softcap, temperature), return_entropy, tiles, compile, keep
        )
    logps = logps.reshape(targets.shape)
    return (logps, entropy.reshape(targets.shape)) if return_entropy else logps
