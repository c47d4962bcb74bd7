"""Advantages: how much better a token or a completion was than expected."""

from typing import Literal

import torch
from torch import Tensor

from minirl.ops.masks import masked_mean, masked_var

_EPSILON = 1e-4  # added to a standard deviation before dividing by it
_HUGE_REWARD = 2.0**50  # above this, a sum of squares could overflow float32
_HUGE_UNIT = 2.0**75  # what such rewards are divided by. A power of two rounds nothing


def gae(
    rewards: Tensor, values: Tensor, mask: Tensor, *, gamma: float, lam: float, ends: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return `(advantages, returns)` by generalised advantage estimation (Schulman et al. 2015).

    All tensors are [B, T]. Positions outside `mask` are passed over wherever they are, and give 0.
    A row ends with its last real token. It may also end at the real tokens that `ends` marks, and
    what follows such a token then begins anew.
    """
    mask = mask.bool()
    ends = torch.zeros_like(mask) if ends is None else ends.bool()
    dtype = torch.promote_types(rewards.dtype, values.dtype)
    dtype = torch.promote_types(dtype, torch.float32)
    rewards = torch.where(mask, rewards, 0).to(dtype)
    values = torch.where(mask, values, 0).to(dtype)

    # A discount of 1 in the gaps and 0 elsewhere fills each gap with the next real token's value.
    filled_values = _discounted_sums(values, (~mask).to(dtype))
    next_values = _shift_left(filled_values, 1).masked_fill(ends, 0)
    td_errors = torch.where(mask, rewards + gamma * next_values - values, 0)

    discounts = torch.ones_like(td_errors).masked_fill(mask, gamma * lam).masked_fill(ends, 0)
    advantages = torch.where(mask, _discounted_sums(td_errors, discounts), 0)
    return advantages, advantages + values


def shorten_horizon(
    rewards: Tensor, mask: Tensor, *, discount: float, gamma: float = 1.0, ends: Tensor | None = None
) -> Tensor:
    """Return rewards [B, T] whose returns are those of `rewards`, further discounted.

    Their returns under `gamma` are the given rewards' under `gamma * discount`. One kind of reward
    can then have a short horizon, while `gae` carries the others through the whole row.
    """
    zeros = torch.zeros_like(rewards)
    returns, _ = gae(rewards, zeros, mask, gamma=gamma * discount, lam=1.0, ends=ends)
    # A reward is its token's return less gamma times the next one's: the TD error of `-returns`.
    shortened, _ = gae(zeros, -returns, mask, gamma=gamma, lam=0.0, ends=ends)
    return shortened


def _discounted_sums(x: Tensor, discounts: Tensor) -> Tensor:
    """Return `y` [B, T] with `y[t] = x[t] + discounts[t] * y[t + 1]`.

    Each pass doubles the span that is summed, so a GPU needs log T rounds of launches and not T.
    """
    span = 1
    while span < x.shape[1]:
        x = x + discounts * _shift_left(x, span)
        discounts = discounts * _shift_left(discounts, span)
        span *= 2
    return x


def _shift_left(x: Tensor, by: int) -> Tensor:
    """Return `y` [B, T] with `y[t] = x[t + by]`, and 0 past the end."""
    return torch.nn.functional.pad(x, (0, by))[:, by:]


def group_advantages(
    rewards: Tensor,
    *,
    method: Literal["normalized", "batch_normalized", "mean", "leave_one_out"] = "normalized",
) -> Tensor:
    """Return the advantage of each of `rewards` [groups, size] over the others in its group.

    NaN stands for no reward, and gives 0.

    - `mean` subtracts the group's mean (Dr. GRPO, Liu et al. 2025).
    - `normalized` then divides by the group's standard deviation (GRPO, Shao et al. 2024).
    - `batch_normalized` divides by that of all the rewards instead (Lite PPO, Liu et al. 2025), so a
      group whose rewards hardly differ is not magnified.
    - `leave_one_out` subtracts the mean of the others (RLOO, Ahmadian et al. 2024).
    """
    rewards = rewards.to(torch.promote_types(rewards.dtype, torch.float32))
    rated = ~rewards.isnan()

    # Each group is measured in a unit that keeps the squares of its rewards finite. It is mostly 1.
    huge = (rewards.abs() > _HUGE_REWARD).any(-1, keepdim=True)
    unit = torch.ones_like(rewards[..., :1]).masked_fill(huge, _HUGE_UNIT)
    scaled = rewards / unit

    # Measured from the group's best, equal rewards are exactly 0, so no rounding is scaled up.
    best = torch.where(rated, scaled, -torch.inf).amax(-1, keepdim=True)
    scaled = scaled - best
    mean = masked_mean(scaled, rated, dim=-1)[..., None]
    centred = torch.where(rated, scaled - mean, 0)

    if method == "mean":
        return centred * unit
    if method == "normalized":
        deviation = masked_var(scaled, rated, dim=-1)[..., None].sqrt()
        return centred / (deviation + _EPSILON / unit)
    if method == "batch_normalized":
        batch_unit = unit.amax()
        deviation = masked_var(rewards / batch_unit, rated).sqrt()
        return centred * (unit / batch_unit) / (deviation + _EPSILON / batch_unit)
    if method == "leave_one_out":
        count = rated.sum(-1, keepdim=True)
        return centred * count / (count - 1).clamp(min=1) * unit
    raise ValueError(f"method must be normalized, batch_normalized, mean or leave_one_out, not {method!r}")
