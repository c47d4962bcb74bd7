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


def shorten_horizon(rewards: Tensor, mask: Tensor, *, discount: float, gamma: float = 1.0) -> Tensor:
    """Return rewards [B, T] whose returns under `gamma` are those of `rewards` under `gamma * discount`.

    One kind of reward can then have a short horizon, while `gae` carries the others through the whole row.
    """
    zeros = torch.zeros_like(rewards)
    returns, _ = gae(rewards, zeros, mask, gamma=gamma * discount, lam=1.0)
    return gae(zeros, -returns, mask, gamma=gamma, lam=0.0)[0]  # each return, minus gamma times the next token's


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
    rewards: Tensor, *, method: Literal["normalized", "batch_normalized", "mean", "leave_one_out"] = "normalized"
) -> Tensor:
    """Each of `rewards` [groups, size] against the others in its group. NaN is "no reward", and gives 0.

    `mean` subtracts the group's mean (Dr. GRPO, Liu et al. 2025). `normalized` then divides by the group's standard
    deviation (GRPO, Shao et al. 2024), and `batch_normalized` by that of all the rewards (Lite PPO, Liu et al. 2025).
    `leave_one_out` subtracts the mean of the others (RLOO, Ahmadian et al. 2024).
    """
    rewards = rewards.to(torch.promote_types(rewards.dtype, torch.float32))
    rated = ~rewards.isnan()
    # A power of two rounds nothing, and keeps the squares of huge rewards finite.
    unit = torch.ones_like(rewards[..., :1]).masked_fill((rewards.abs() > 2.0**50).any(-1, keepdim=True), 2.0**75)
    scaled = rewards / unit
    # Measured from the group's best, equal rewards are exactly 0, so no rounding error gets scaled up.
    scaled = scaled - torch.where(rated, scaled, -torch.inf).amax(-1, keepdim=True)
    centred = torch.where(rated, scaled - masked_mean(scaled, rated, dim=-1)[..., None], 0)
    if method == "mean":
        return centred * unit
    if method == "normalized":
        return centred / (masked_var(scaled, rated, dim=-1)[..., None].sqrt() + 1e-4 / unit)
    if method == "batch_normalized":
        largest = unit.amax()
        deviation = masked_var(rewards / largest, rated).sqrt()
        return centred * (unit / largest) / (deviation + 1e-4 / largest)
    if method == "leave_one_out":
        count = rated.sum(-1, keepdim=True)
        return centred * count / (count - 1).clamp(min=1) * unit
    raise ValueError(f"method must be normalized, batch_normalized, mean or leave_one_out, not {method!r}")
