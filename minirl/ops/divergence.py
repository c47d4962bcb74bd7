"""The divergence between two models' whole next-token distributions, without a tensor of tokens x vocabulary."""

import math
from collections.abc import Callable, Iterator
from typing import Any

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
    kernel,
    operand_dtype,
    to_logits,
    wide_product,
)

_NEVER = -1e4  # the least log-prob. Its probability is 0, and 0 times it is not NaN
_Transforms = tuple[Transform, Transform]  # the student's and the teacher's


def jsd_from_logps(logps: Tensor, teacher_logps: Tensor, beta: float) -> Tensor:
    """`linear_jsd` for a model whose logits are all there already."""
    logps, teacher_logps = logps.clamp(min=_NEVER), teacher_logps.clamp(min=_NEVER)
    if beta in (0, 1):
        return _kl(logps, teacher_logps) if beta else _kl(teacher_logps, logps)
    mixture = _mixture(logps, teacher_logps, beta)
    return (1 - beta) * _kl(logps, mixture) + beta * _kl(teacher_logps, mixture)


def _kl(logps: Tensor, other: Tensor) -> Tensor:
    return (logps.exp() * (logps - other)).sum(-1)


def _mixture(logps: Tensor, teacher_logps: Tensor, beta: float) -> Tensor:
    return torch.logaddexp(logps + math.log1p(-beta), teacher_logps + math.log(beta))


def _kl_sums(raw: Tensor, other_raw: Tensor, transforms: _Transforms) -> Tensor:
    """[n, 5]: each side's largest logit and its sum of exp(z), and the sum of exp(z) (z - other z).

    Each z is measured from its side's largest, so that logits which are all far from 0 lose no digits.
    """
    logits, other = to_logits(raw, *transforms[0]), to_logits(other_raw, *transforms[1])
    top, other_top = (x.amax(1, keepdim=True).clamp(min=LOWEST) for x in (logits, other))
    probs, other_mass = logits.sub_(top).clamp_(min=_NEVER).exp(), other.sub_(other_top).clamp_(min=_NEVER).exp().sum(1)
    moment = logits.sub_(other).mul_(probs).sum(1)
    return torch.stack([top[:, 0], probs.sum(1), other_top[:, 0], other_mass, moment], 1)


def _logps(logits: Tensor, norm: Tensor) -> Tensor:
    """In place. `norm` [n, 2] has the largest logit, and the log of the sum of exp(z) measured from it."""
    return logits.sub_(norm[:, :1]).sub_(norm[:, 1:]).clamp_(min=_NEVER)


def _mixture_sums(raw: Tensor, teacher_raw: Tensor, transforms: _Transforms, sums: Tensor, beta: float) -> Tensor:
    """[n, 2]: this tile's part of the student's and the teacher's KL to the mixture."""
    logps = _logps(to_logits(raw, *transforms[0]), sums[:, :2])
    teacher_logps = _logps(to_logits(teacher_raw, *transforms[1]), sums[:, 2:4])
    mixture = _mixture(logps, teacher_logps, beta)
    return torch.stack([_kl(logps, mixture), _kl(teacher_logps, mixture)], 1)


def _jsd_gradient(
    raw: Tensor,
    teacher_raw: Tensor,
    transforms: _Transforms,
    sums: Tensor,
    scale: Tensor,
    beta: float,
    dtype: torch.dtype,
) -> Tensor:
    """The gradient of `raw`. For KL(p, r) it is p (log p - log r - KL), and a mixture's own change cancels."""
    logits = to_logits(raw, *transforms[0])
    slope, logps = cap_slope(logits, transforms[0]), _logps(logits, sums[:, :2])
    teacher_logps = _logps(to_logits(teacher_raw, *transforms[1]), sums[:, 2:4])
    if beta == 0:
        grad = logps.exp_().sub_(teacher_logps.exp_()).mul_(scale)
    else:
        target = teacher_logps if beta == 1 else _mixture(logps, teacher_logps, beta)
        grad = target.sub_(logps).add_(sums[:, 4:]).mul_(logps.exp_()).mul_(-scale if beta == 1 else (beta - 1) * scale)
    return (grad if slope is None else grad.mul_(slope)).to(dtype)


def _over_tiles(first: TiledHead, second: TiledHead, tiles: Tiles, work: Callable[..., Tensor]) -> Iterator[Tensor]:
    """For each block of the vocabulary, `work(rows, raw, other raw)` of all the tokens."""
    for vocab in tiles[1]:
        sides = [(head.hidden, head.block(vocab)) for head in (first, second)]
        yield torch.cat([work(rows, *(wide_product(x[rows], *block) for x, block in sides)) for rows in tiles[0]])


def _tiled_kl(
    first: TiledHead, second: TiledHead, transforms: _Transforms, tiles: Tiles, compiled: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """KL(first, second) [N], in one pass, and each side's `norm` for `_logps`."""
    sums = kernel(_kl_sums, compiled)
    blocks = torch.stack(list(_over_tiles(first, second, tiles, lambda _, *raws: sums(*raws, transforms))), 2)
    norms, offsets = [], []
    for tops, masses in (blocks[:, 0], blocks[:, 1]), (blocks[:, 2], blocks[:, 3]):
        top = tops.amax(1, keepdim=True)
        log_mass = ((tops - top).exp() * masses).sum(1, keepdim=True).log()
        norms.append(torch.cat([top, log_mass], 1))
        offsets.append((tops - top - log_mass).clamp(min=_NEVER))  # from a block's z to its log-probs
    kl = (offsets[0].exp() * (blocks[:, 4] + blocks[:, 1] * (offsets[0] - offsets[1]))).sum(1)
    return kl, norms[0], norms[1]


class _LinearJsd(torch.autograd.Function):
    """Saves five numbers for each token, and computes each tile again in backward."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        own_rows: Tensor | None,
        own: PatchedWeight | None,
        teacher: TiledHead,
        transforms: _Transforms,
        beta: float,
        tiles: Tiles,
        compiled: bool,
    ) -> Tensor:
        student = TiledHead(hidden, weight, bias, own_rows, own)
        if beta == 0:
            loss, teacher_norm, norm = _tiled_kl(teacher, student, transforms[::-1], tiles, compiled)
        else:
            loss, norm, teacher_norm = _tiled_kl(student, teacher, transforms, tiles, compiled)
        sums = torch.cat([norm, teacher_norm, loss[:, None]], 1)
        if 0 < beta < 1:  # a mixture needs both sides' norms first
            mixed = kernel(_mixture_sums, compiled)
            blocks = _over_tiles(
                student, teacher, tiles, lambda rows, *raws: mixed(*raws, transforms, sums[rows].clone(), beta)
            )
            kls = torch.stack(list(blocks)).sum(0)
            loss, sums[:, 4] = (1 - beta) * kls[:, 0] + beta * kls[:, 1], kls[:, 0]
        ctx.save_for_backward(hidden, weight, bias, sums, *teacher[:3])
        ctx.weight, ctx.own, ctx.teacher_own = weight, own, teacher.own
        ctx.options = transforms, beta, tiles, compiled
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, sums, teacher_hidden, teacher_weight, teacher_bias = ctx.saved_tensors
        teacher = TiledHead(teacher_hidden, teacher_weight, teacher_bias, None, ctx.teacher_own)
        transforms, beta, tiles, compiled = ctx.options
        scale, gradient = grad[:, None] * (transforms[0][0] / transforms[0][2]), kernel(_jsd_gradient, compiled)

        def in_block(vocab: slice, w: Tensor, b: Tensor | None) -> Callable[[slice], Tensor]:
            block = teacher.block(vocab)

            def in_tile(rows: slice) -> Tensor:
                raws = wide_product(hidden[rows], w, b), wide_product(teacher_hidden[rows], *block)
                return gradient(*raws, transforms, sums[rows].clone(), scale[rows].clone(), beta, hidden.dtype)

            return in_tile

        with torch.autocast(hidden.device.type, enabled=False):  # the logits must come out as they did in forward
            head = TiledHead(hidden, weight, bias, None, ctx.own)
            return *head.gradients(ctx.needs_input_grad, ctx.weight, tiles, in_block), *[None] * 6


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
    """The generalised Jensen-Shannon divergence (Agarwal et al. 2024) [...] of a student from a teacher, in nats.

    For the student's p and the teacher's q it is `beta * KL(q, m) + (1 - beta) * KL(p, m)`, where the mixture m is
    `beta * q + (1 - beta) * p`. A `beta` of 1 gives the reverse KL(p, q), and 0 the forward KL(q, p).

    Each side's logits are made as in `linear_logprobs`, from hidden states [..., H] and a head's weight [V, H]. The
    sides may differ in H, V and precision. Both distributions are over the smaller V, since the rest is padding. Only
    the student gets a gradient. Neither pass holds more than one tile of each side's logits.
    """
    if hidden.shape[:-1] != teacher_hidden.shape[:-1]:
        raise ValueError(f"hidden {tuple(hidden.shape)} and teacher_hidden {tuple(teacher_hidden.shape)} do not match")
    if not 0 <= beta <= 1:
        raise ValueError(f"beta must be from 0 to 1, not {beta}")
    if not temperature > 0:
        raise ValueError(f"temperature must be above 0, not {temperature}")
    shape = hidden.shape[:-1]
    student, teacher = (
        TiledHead.of(x.to(operand_dtype(x)).reshape(shape.numel(), x.shape[-1]), w, b)
        for x, w, b in ((hidden, weight, bias), (teacher_hidden.detach(), teacher_weight, teacher_bias))
    )
    if not shape.numel():
        return hidden.sum(-1).float()
    wider = max(student.hidden, teacher.hidden, key=lambda x: x.shape[1])
    tiles = choose_tiles(wider, min(len(student.weight), len(teacher.weight)), chunk_size, share=2)
    transforms = (logit_scale, softcap, temperature), (teacher_logit_scale, teacher_softcap, temperature)
    with torch.autocast(hidden.device.type, enabled=False):
        return _LinearJsd.apply(*student, teacher, transforms, beta, tiles, compile).reshape(shape)
