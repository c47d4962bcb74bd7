"""The divergence between two models' next-token distributions, without holding all the logits.

As in `logprobs`, the logits exist one tile at a time. A distribution's *normaliser* [N, 2] holds
its largest logit, and the log of the sum of exp(z) with each logit z measured from that. With it,
any tile of logits can be turned into log-probs.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from minirl.ops.tiles import (
    LOWEST,
    LogitTransform,
    PatchedWeight,
    TiledHead,
    Tiles,
    choose_tiles,
    compile_if,
    softcap_slope,
    to_logits,
    wide_product,
)

_MIN_LOGP = -1e4  # its probability is 0, and unlike -inf, 0 times it is not NaN
_Transforms = tuple[LogitTransform, LogitTransform]  # of the two sides, in the order of their tiles


def linear_jsd(
    hidden: Tensor,
    weight: Tensor | PatchedWeight,
    teacher_hidden: Tensor,
    teacher_weight: Tensor | PatchedWeight,
    *,
    beta: float = 1.0,
    temperature: float = 1.0,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    teacher_bias: Tensor | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    chunk_size: int | None = None,
    compile: bool = False,
) -> Tensor:
    """Return the generalised Jensen-Shannon divergence [...] of a student from a teacher, in nats.

    For the student's p and the teacher's q it is `beta * KL(q, m) + (1 - beta) * KL(p, m)`, where
    the mixture m is `beta * q + (1 - beta) * p` (Agarwal et al. 2024). A `beta` of 1 gives the
    reverse KL(p, q), and 0 the forward KL(q, p).

    Each side's logits are made as in `linear_logprobs`, from hidden states [..., H] and a head's
    weight [V, H]. The sides may differ in H, V and precision. Both distributions are over the
    smaller V, since the rest is padding. Only the student gets a gradient. Neither pass holds more
    than one tile of each side's logits.
    """
    shape = hidden.shape[:-1]
    if shape != teacher_hidden.shape[:-1]:
        raise ValueError(f"hidden {tuple(hidden.shape)} and teacher_hidden {tuple(teacher_hidden.shape)} do not match")
    if not 0 <= beta <= 1:
        raise ValueError(f"beta must be from 0 to 1, not {beta}")
    if not temperature > 0:
        raise ValueError(f"temperature must be above 0, not {temperature}")
    if not shape.numel():
        return hidden.sum(-1).float()  # empty, and still part of the graph

    student = TiledHead.of(hidden, weight, bias)
    teacher = TiledHead.of(teacher_hidden.detach(), teacher_weight, teacher_bias)
    wider = max(student.hidden, teacher.hidden, key=lambda states: states.shape[1])
    vocab_size = min(len(student.weight), len(teacher.weight))
    tiles = choose_tiles(wider, vocab_size, chunk_size, alive=2)
    transforms = (
        LogitTransform(logit_scale, softcap, temperature),
        LogitTransform(teacher_logit_scale, teacher_softcap, temperature),
    )
    with torch.autocast(hidden.device.type, enabled=False):
        inputs = student.autograd_inputs()
        divergence = _LinearJsd.apply(*inputs, student, teacher, transforms, beta, tiles, compile)
    return divergence.reshape(shape)


def jsd_from_logps(logps: Tensor, teacher_logps: Tensor, beta: float) -> Tensor:
    """Return what `linear_jsd` does, from whole distributions [..., V] that exist already."""
    logps = logps.clamp(min=_MIN_LOGP)
    teacher_logps = teacher_logps.clamp(min=_MIN_LOGP)
    if beta == 0:
        return _kl(teacher_logps, logps)
    if beta == 1:
        return _kl(logps, teacher_logps)
    mixture = _mixture(logps, teacher_logps, beta)
    return (1 - beta) * _kl(logps, mixture) + beta * _kl(teacher_logps, mixture)


def _kl(logps: Tensor, other_logps: Tensor) -> Tensor:
    return (logps.exp() * (logps - other_logps)).sum(-1)


def _mixture(logps: Tensor, teacher_logps: Tensor, beta: float) -> Tensor:
    """Return the log-probs of the mixture in which the teacher has the share `beta`."""
    return torch.logaddexp(logps + math.log1p(-beta), teacher_logps + math.log(beta))


class _LinearJsd(torch.autograd.Function):
    """Saves five numbers for each token, and computes each tile again in backward.

    They are the columns of `sums`: the student's normaliser, the teacher's, and the student's KL
    to the teacher or to the mixture.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        patch_rows: Tensor | None,
        student: TiledHead,  # the four above, together
        teacher: TiledHead,
        transforms: _Transforms,
        beta: float,
        tiles: Tiles,
        compiled: bool,
    ) -> Tensor:
        if beta == 0:
            swapped = transforms[::-1]
            loss, teacher_norm, norm = _tiled_kl(teacher, student, swapped, tiles, compiled)
        else:
            loss, norm, teacher_norm = _tiled_kl(student, teacher, transforms, tiles, compiled)
        sums = torch.cat([norm, teacher_norm, loss[:, None]], 1)

        if 0 < beta < 1:  # a second pass, since the mixture needs both sides' normalisers
            mixture_kls = compile_if(compiled, _tile_mixture_kls)

            def for_tile(tokens: slice, raw: Tensor, teacher_raw: Tensor) -> Tensor:
                return mixture_kls(raw, teacher_raw, transforms, sums[tokens].clone(), beta)

            by_block = _map_tiles(for_tile, student, teacher, tiles)
            student_kl, teacher_kl = torch.stack(by_block).sum(0).unbind(1)
            loss = (1 - beta) * student_kl + beta * teacher_kl
            sums[:, 4] = student_kl

        teacher_tensors = (teacher.hidden, teacher.weight, teacher.bias)
        ctx.save_for_backward(hidden, weight, bias, sums, *teacher_tensors)
        ctx.leaf = weight
        ctx.patch = student.patch
        ctx.teacher_patch = teacher.patch
        ctx.transforms = transforms
        ctx.beta = beta
        ctx.tiles = tiles
        ctx.compiled = compiled
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, sums, teacher_hidden, teacher_weight, teacher_bias = ctx.saved_tensors
        student = TiledHead(hidden, weight, bias, ctx.patch)
        teacher = TiledHead(teacher_hidden, teacher_weight, teacher_bias, ctx.teacher_patch)
        tile_gradient = compile_if(ctx.compiled, _tile_gradient)
        # The transform's linear part is applied to this column, which is cheaper than to a tile.
        transform = ctx.transforms[0]
        scale = grad[:, None] * (transform.scale / transform.temperature)

        def for_block(vocab: slice, block_weight: Tensor, block_bias: Tensor | None) -> Callable[[slice], Tensor]:
            teacher_block = teacher.block(vocab)

            def for_tile(tokens: slice) -> Tensor:
                return tile_gradient(
                    wide_product(hidden[tokens], block_weight, block_bias),
                    wide_product(teacher_hidden[tokens], *teacher_block),
                    ctx.transforms,
                    sums[tokens].clone(),
                    scale[tokens].clone(),
                    ctx.beta,
                    hidden.dtype,
                )

            return for_tile

        # The logits must come out as they did in forward, or they will not match its saved sums.
        with torch.autocast(hidden.device.type, enabled=False):
            gradients = student.gradients(ctx.needs_input_grad, ctx.leaf, ctx.tiles, for_block)
        return *gradients, None, None, None, None, None, None


def _map_tiles(
    function: Callable[[slice, Tensor, Tensor], Tensor], head: TiledHead, other: TiledHead, tiles: Tiles
) -> list[Tensor]:
    """Return `function(tokens, raw, other_raw)` for all tokens, by block of the vocabulary."""
    by_block = []
    for vocab in tiles.vocab:
        blocks = (head.block(vocab), other.block(vocab))
        results = []
        for tokens in tiles.tokens:
            # The tiles get no names, so that they are freed before the next two are made.
            result = function(
                tokens,
                wide_product(head.hidden[tokens], *blocks[0]),
                wide_product(other.hidden[tokens], *blocks[1]),
            )
            results.append(result)
        by_block.append(torch.cat(results))
    return by_block


def _tiled_kl(
    head: TiledHead, other: TiledHead, transforms: _Transforms, tiles: Tiles, compiled: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return KL(head, other) [N] and each side's normaliser, from one pass over the tiles."""
    kl_sums = compile_if(compiled, _tile_kl_sums)

    def for_tile(tokens: slice, raw: Tensor, other_raw: Tensor) -> Tensor:
        return kl_sums(raw, other_raw, transforms)

    sums = torch.stack(_map_tiles(for_tile, head, other, tiles), 2)
    tops, masses, other_tops, other_masses, moments = sums.unbind(1)  # each [N, blocks]
    norm, offsets = _merge_blocks(tops, masses)
    other_norm, other_offsets = _merge_blocks(other_tops, other_masses)
    # In a block, p is exp(z + offset), and log p - log q is z - other z + offset - other offset.
    kl = (offsets.exp() * (moments + masses * (offsets - other_offsets))).sum(1)
    return kl, norm, other_norm


def _merge_blocks(tops: Tensor, masses: Tensor) -> tuple[Tensor, Tensor]:
    """Return the normaliser, and for each block the offset that turns its z into log-probs."""
    top = tops.amax(1, keepdim=True)
    log_mass = ((tops - top).exp() * masses).sum(1, keepdim=True).log()
    norm = torch.cat([top, log_mass], 1)
    offsets = (tops - top - log_mass).clamp(min=_MIN_LOGP)
    return norm, offsets


def _tile_kl_sums(raw: Tensor, other_raw: Tensor, transforms: _Transforms) -> Tensor:
    """Return [n, 5]: one tile's `top` and `mass` of each side, and its `moment`.

    `top` is the largest logit, `mass` the sum of exp(z), and `moment` that of exp(z) (z - other z).
    Each z is measured from its side's largest, so that logits which are all far from 0 lose no
    digits.
    """
    logits = to_logits(raw, transforms[0])
    other = to_logits(other_raw, transforms[1])
    top = logits.amax(1, keepdim=True).clamp(min=LOWEST)
    other_top = other.amax(1, keepdim=True).clamp(min=LOWEST)
    exps = logits.sub_(top).clamp_(min=_MIN_LOGP).exp()
    other_mass = other.sub_(other_top).clamp_(min=_MIN_LOGP).exp().sum(1)
    moment = logits.sub_(other).mul_(exps).sum(1)
    return torch.stack([top[:, 0], exps.sum(1), other_top[:, 0], other_mass, moment], 1)


def _to_logps(logits: Tensor, norm: Tensor) -> Tensor:
    """Return the log-probs of a tile of `logits`, which is overwritten."""
    return logits.sub_(norm[:, :1]).sub_(norm[:, 1:]).clamp_(min=_MIN_LOGP)


def _tile_mixture_kls(
    raw: Tensor,
    teacher_raw: Tensor,
    transforms: _Transforms,
    sums: Tensor,
    beta: float,
) -> Tensor:
    """Return [n, 2]: one tile's part of the student's and of the teacher's KL to the mixture."""
    logps = _to_logps(to_logits(raw, transforms[0]), sums[:, :2])
    teacher_logps = _to_logps(to_logits(teacher_raw, transforms[1]), sums[:, 2:4])
    mixture = _mixture(logps, teacher_logps, beta)
    return torch.stack([_kl(logps, mixture), _kl(teacher_logps, mixture)], 1)


def _tile_gradient(
    raw: Tensor,
    teacher_raw: Tensor,
    transforms: _Transforms,
    sums: Tensor,
    scale: Tensor,
    beta: float,
    dtype: torch.dtype,
) -> Tensor:
    """Return the gradient of the student's tile `raw`, times `scale`, in `dtype`.

    The derivative of the forward KL(q, p) is p - q. That of KL(p, r) is p (log p - log r - KL),
    where r is the teacher or the mixture. The mixture's own change cancels between the two terms.
    """
    logits = to_logits(raw, transforms[0])
    slope = softcap_slope(logits, transforms[0])
    logps = _to_logps(logits, sums[:, :2])
    teacher_logps = _to_logps(to_logits(teacher_raw, transforms[1]), sums[:, 2:4])
    if beta == 0:
        grad = logps.exp_().sub_(teacher_logps.exp_()).mul_(scale)
    else:
        target = teacher_logps if beta == 1 else _mixture(logps, teacher_logps, beta)
        # Working in the memory of `target` gives the negative, which the last factor undoes.
        grad = target.sub_(logps).add_(sums[:, 4:]).mul_(logps.exp_())
        grad = grad.mul_(-scale if beta == 1 else (beta - 1) * scale)
    if slope is not None:
        grad = grad.mul_(slope)
    return grad.to(dtype)
