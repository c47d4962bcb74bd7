"""Padding, label splits and statistics under a mask."""

import torch
from torch import Tensor


def shift_padding_left(tokens: Tensor, pad_id: int, *, mask: Tensor | None = None) -> Tensor:
    """Move all padding in `tokens` [..., T] to the left, keeping the order of the rest.

    `mask` is true for real tokens. Give it where `pad_id` can also be a real token.
    """
    real = tokens != pad_id if mask is None else mask.bool()
    # Each real token moves right by the number of pads after it. Pads all land in a spare last column.
    width = tokens.shape[-1]
    count = real.cumsum(-1)
    place = torch.where(real, count + (width - 1 - count[..., -1:]), width)
    shifted = tokens.new_full((*tokens.shape[:-1], width + 1), pad_id)
    return shifted.scatter(-1, place, tokens)[..., :width].contiguous()


def split_by_label(labels: Tensor) -> tuple[Tensor, Tensor]:
    """The indices of the true and of the false `labels` [B], in order, on their device."""
    if labels.dim() != 1:
        raise ValueError(f"labels must have one dimension, not shape {tuple(labels.shape)}")
    true = labels.bool()
    return true.nonzero()[:, 0], (~true).nonzero()[:, 0]


def _mean(x: Tensor, mask: Tensor, dim: int | None, *, correction: int = 0) -> Tensor:
    """Keeps the reduced dimensions. `where`, not a product, so that NaN outside the mask does no harm."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    mask = mask.bool().expand_as(x)
    total = torch.where(mask, x, 0).sum(dim, keepdim=True)
    return total / (mask.sum(dim, keepdim=True) - correction).clamp(min=1)


def _centre(x: Tensor, mask: Tensor, dim: int | None) -> tuple[Tensor, Tensor]:
    centred = torch.where(mask.bool(), x - _mean(x, mask, dim), 0)
    return centred, _mean(centred.square(), mask, dim, correction=1)


def masked_mean(x: Tensor, mask: Tensor, *, dim: int | None = None) -> Tensor:
    """The mean of `x` where `mask` is true, or 0 where it never is."""
    mean = _mean(x, mask, dim)
    return mean.squeeze() if dim is None else mean.squeeze(dim)


def masked_var(x: Tensor, mask: Tensor, *, dim: int | None = None) -> Tensor:
    """The unbiased variance of `x` where `mask` is true, or 0 with fewer than two entries."""
    _, variance = _centre(x, mask, dim)
    return variance.squeeze() if dim is None else variance.squeeze(dim)


def masked_whiten(x: Tensor, mask: Tensor, *, dim: int | None = None, keep_mean: bool = False) -> Tensor:
    """`x` with variance 1 and mean 0 (or its own, with `keep_mean`) inside `mask`, and 0 outside."""
    centred, variance = _centre(x, mask, dim)
    white = centred * torch.rsqrt(variance + 1e-8)
    return torch.where(mask.bool(), white + _mean(x, mask, dim), 0) if keep_mean else white
