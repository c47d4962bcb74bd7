"""Statistics under a mask, and selecting by one.

The statistics are computed in float32 or wider. They select with `torch.where` and never multiply
by the mask, so that a NaN outside it does no harm.
"""

import torch
from torch import Tensor


def masked_mean(x: Tensor, mask: Tensor, *, dim: int | None = None) -> Tensor:
    """Return the mean of `x` where `mask` is true, or 0 where it never is."""
    mean = _mean(x, mask, dim)
    return mean.squeeze() if dim is None else mean.squeeze(dim)


def masked_var(x: Tensor, mask: Tensor, *, dim: int | None = None) -> Tensor:
    """Return the unbiased variance of `x` where `mask` is true, or 0 for under two entries."""
    _, variance = _centred_and_variance(x, mask, dim)
    return variance.squeeze() if dim is None else variance.squeeze(dim)


def masked_whiten(x: Tensor, mask: Tensor, *, dim: int | None = None, keep_mean: bool = False) -> Tensor:
    """Return `x` with mean 0 and variance 1 inside `mask`, and 0 outside it.

    With `keep_mean`, only the variance changes.
    """
    centred, variance = _centred_and_variance(x, mask, dim)
    whitened = centred * torch.rsqrt(variance + 1e-8)
    if keep_mean:
        return torch.where(mask.bool(), whitened + _mean(x, mask, dim), 0)
    return whitened


def _mean(x: Tensor, mask: Tensor, dim: int | None, *, correction: int = 0) -> Tensor:
    """Return the masked sum over the count less `correction`, keeping the reduced dimensions."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    mask = mask.bool().expand_as(x)
    total = torch.where(mask, x, 0).sum(dim, keepdim=True)
    count = mask.sum(dim, keepdim=True)
    return total / (count - correction).clamp(min=1)


def _centred_and_variance(x: Tensor, mask: Tensor, dim: int | None) -> tuple[Tensor, Tensor]:
    """Return `x` less its masked mean, which is 0 outside the mask, and its unbiased variance."""
    centred = torch.where(mask.bool(), x - _mean(x, mask, dim), 0)
    variance = _mean(centred.square(), mask, dim, correction=1)
    return centred, variance


def shift_padding_left(tokens: Tensor, pad_id: int, *, mask: Tensor | None = None) -> Tensor:
    """Return `tokens` [..., T] with all padding moved to the left, and the rest in its order.

    `mask` is true for real tokens. Give it where `pad_id` can also be a real token.
    """
    real = tokens != pad_id if mask is None else mask.bool()
    width = tokens.shape[-1]
    real_so_far = real.cumsum(-1)
    pads = width - real_so_far[..., -1:]
    # The real tokens follow the row's pads. The pads themselves all land in a spare last column.
    destination = torch.where(real, pads + real_so_far - 1, width)
    shifted = tokens.new_full((*tokens.shape[:-1], width + 1), pad_id)
    shifted = shifted.scatter(-1, destination, tokens)
    return shifted[..., :width].contiguous()


def split_by_label(labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the indices of the true and of the false `labels` [B], in order, on their device."""
    if labels.dim() != 1:
        raise ValueError(f"labels must have one dimension, not shape {tuple(labels.shape)}")
    is_true = labels.bool()
    return is_true.nonzero()[:, 0], (~is_true).nonzero()[:, 0]
