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
    advantages = torch.zeros_like(values)
    next_value = next_advantage = values.new_zeros(len(values))
    for t in reversed(range(values.shape[1])):
        advantage = rewards[:, t] + gamma * next_value - values[:, t] + gamma * lam * next_advantage
        next_advantage = torch.where(mask[:, t], advantage, next_advantage)
        next_value = torch.where(mask[:, t], values[:, t], next_value)
        advantages[:, t] = torch.where(mask[:, t], advantage, 0)
    return advantages, advantages + values


def group_advantages(
    rewards: Tensor, *, method: Literal["normalized", "mean", "leave_one_out"] = "normalized"
) -> Tensor:
    """Each of `rewards` [groups, size] against the others in its group. NaN is "no reward", and gives 0.

    `normalized` divides by the group's deviation (GRPO, Shao et al. 2024), `mean` only subtracts its mean
    (Dr. GRPO, Liu et al. 2025), `leave_one_out` subtracts the mean of the others (RLOO, Ahmadian et al. 2024).
    """
    rewards = rewards.to(torch.promote_types(rewards.dtype, torch.float32))
    rated = ~rewards.isnan()
    # Measured from the group's best, equal rewards are exactly 0, so no rounding error gets scaled up.
    rewards = rewards - torch.where(rated, rewards, -torch.inf).amax(-1, keepdim=True)
    centred = torch.where(rated, rewards - masked_mean(rewards, rated, dim=-1)[..., None], 0)
    if method == "mean":
        return centred
    if method == "normalized":
        return centred / (masked_var(rewards, rated, dim=-1)[..., None].sqrt() + 1e-4)
    if method == "leave_one_out":
        count = rated.sum(-1, keepdim=True)
        return centred * count / (count - 1).clamp(min=1)
    raise ValueError(f"method must be normalized, mean or leave_one_out, not {method!r}")
