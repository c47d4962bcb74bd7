"""How much better a token or a completion was than expected."""

from typing import Literal

import torch
from torch import Tensor

from minirl.ops.masks import masked_mean, masked_var


def gae(rewards: Tensor, values: Tensor, mask: Tensor, *, gamma: float, lam: float) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimation (Schulman et al. 2015): `(advantages, returns)`, all [B, T].

    Positions outside `mask` are passed over wherever they are, and give 0. A row ends with its last real token.
    """
    mask = mask.bool()
    dtype = torch.promote_types(torch.promote_types(rewards.dtype, values.dtype), torch.float32)
    rewards, values = torch.where(mask, rewards, 0).to(dtype), torch.where(mask, values, 0).to(dtype)
    next_values = _shift(_discounted_sums(values, (~mask).to(dtype)), 1)
    errors = torch.where(mask, rewards + gamma * next_values - values, 0)
    advantages = torch.where(mask, _discounted_sums(errors, torch.ones_like(errors).masked_fill(mask, gamma * lam)), 0)
    return advantages, advantages + values


def _shift(x: Tensor, by: int) -> Tensor:
    return torch.nn.functional.pad(x, (0, by))[:, by:]


def _discounted_sums(x: Tensor, discounts: Tensor) -> Tensor:
    """`y[t] = x[t] + discounts[t] * y[t + 1]`. Each pass doubles the span summed, so a GPU needs few launches."""
    span = 1
    while span < x.shape[1]:
        x, discounts = x + discounts * _shift(x, span), discounts * _shift(discounts, span)
        span *= 2
    return x


def group_advantages(
    rewards: Tensor, *, method: Literal["normalized", "mean", "leave_one_out"] = "normalized"
) -> Tensor:
    """Each of `rewards` [groups, size] against the others in its group. NaN is "no reward", and gives 0.

    `normalized` divides by the group's deviation (GRPO, Shao et al. 2024), `mean` only subtracts its mean
    (Dr. GRPO, Liu et al. 2025), `leave_one_out` subtracts the mean of the others (RLOO, Ahmadian et al. 2024).
    """
    rewards = rewards.to(torch.promote_types(rewards.dtype, torch.float32))
    rated = ~rewards.isnan()
    # A power of two rounds nothing, and keeps the squares of huge rewards finite.
    unit = torch.ones_like(rewards[..., :1]).masked_fill((rewards.abs() > 2.0**50).any(-1, keepdim=True), 2.0**75)
    rewards = rewards / unit
    # Measured from the group's best, equal rewards are exactly 0, so no rounding error gets scaled up.
    rewards = rewards - torch.where(rated, rewards, -torch.inf).amax(-1, keepdim=True)
    centred = torch.where(rated, rewards - masked_mean(rewards, rated, dim=-1)[..., None], 0)
    if method == "mean":
        return centred * unit
    if method == "normalized":
        return centred / (masked_var(rewards, rated, dim=-1)[..., None].sqrt() + 1e-4 / unit)
    if method == "leave_one_out":
        count = rated.sum(-1, keepdim=True)
        return centred * count / (count - 1).clamp(min=1) * unit
    raise ValueError(f"method must be normalized, mean or leave_one_out, not {method!r}")
