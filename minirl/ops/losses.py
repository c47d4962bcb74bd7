"""Losses on single completions and on rewards. All are unreduced; those on pairs are in `preference`."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from minirl.ops.masks import masked_mean


def kto_loss(
    logps: Tensor,
    reference_logps: Tensor,
    labels: Tensor,
    *,
    kl: Tensor | float = 0.0,
    beta: float = 0.1,
    desirable_weight: float = 1.0,
    undesirable_weight: float = 1.0,
    loss: Literal["kto", "apo_zero_unpaired"] = "kto",
) -> Tensor:
    """KTO (Ethayarajh et al. 2024) on summed log-probs [B]. The baseline `kl` is detached and held at 0 or above.

    `apo_zero_unpaired` (D'Oosterlinck et al. 2024) is the same with no baseline.
    """
    if loss not in ("kto", "apo_zero_unpaired"):
        raise ValueError(f"loss must be kto or apo_zero_unpaired, not {loss!r}")
    gain = logps - reference_logps
    if loss == "kto":
        gain = gain - (kl.detach().clamp(min=0) if isinstance(kl, Tensor) else max(kl, 0.0))
    return torch.where(
        labels.bool(), desirable_weight * torch.sigmoid(-beta * gain), undesirable_weight * torch.sigmoid(beta * gain)
    )


def bco_loss(
    logps: Tensor,
    reference_logps: Tensor,
    labels: Tensor,
    *,
    baseline: Tensor | float = 0.0,
    beta: float = 0.1,
    undesirable_weights: Tensor | float = 1.0,
) -> Tensor:
    """BCO (Jung et al. 2024) on summed log-probs [B]: the reward, less `baseline`, is a logit for the label."""
    logits = beta * (logps - reference_logps) - (baseline.detach() if isinstance(baseline, Tensor) else baseline)
    return torch.where(labels.bool(), -logsigmoid(logits), -logsigmoid(-logits) * undesirable_weights)


def reward_loss(chosen: Tensor, rejected: Tensor, *, margin: Tensor | float = 0.0, centering: float = 0.0) -> Tensor:
    """Bradley-Terry on scores [B], with Llama 2's margin and the centring term of Eisenstein et al. 2023."""
    return -logsigmoid(chosen - rejected - margin) + centering * (chosen + rejected).square()


def ppo_policy_loss(
    logps: Tensor, old_logps: Tensor, advantages: Tensor, *, clip: float = 0.2, clip_high: float | None = None
) -> tuple[Tensor, Tensor]:
    """PPO's clipped surrogate (Schulman et al. 2017) per token, and where the clip took effect.

    The ratio is held within `[1 - clip, 1 + clip_high]`; `clip_high` (DAPO, Yu et al. 2025) defaults to `clip`.
    """
    return _clipped_surrogate(logps - old_logps, advantages, clip, clip_high)


def _clipped_surrogate(
    log_ratio: Tensor, advantages: Tensor, clip: float, clip_high: float | None
) -> tuple[Tensor, Tensor]:
    ratio = log_ratio.clamp(max=80).exp()  # an infinite ratio has a NaN gradient even where it is clipped
    free = -advantages * ratio
    held = -advantages * ratio.clamp(1 - clip, 1 + (clip if clip_high is None else clip_high))
    clipped = held > free
    return torch.where(clipped, held, free), clipped


def importance_weights(logps: Tensor, sampler_logps: Tensor, *, cap: float = 2.0) -> Tensor:
    """Return each token's probability under the policy over that under the sampler, at most `cap`, with no gradient.

    This is truncated importance sampling (Yao et al. 2025). The weights are per token, since their product over a long
    completion varies so much that a few completions would decide the update.
    """
    return (logps - sampler_logps).detach().exp().clamp(max=cap)


def ppo_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, *, clip: float | None = 0.2) -> Tensor:
    """Half the squared error per token, with no credit for moving further than `clip` from `old_values`."""
    error = (values - returns).square()
    if clip is not None:
        held = (values.clamp(old_values - clip, old_values + clip) - returns).square()
        error = torch.where(held > error, held, error)
    return 0.5 * error


def grpo_loss(
    logps: Tensor,
    old_logps: Tensor,
    advantages: Tensor,
    *,
    reference_logps: Tensor | None = None,
    kl_coef: float = 0.0,
    kl: Literal["reverse", "forward"] = "reverse",
    clip: float = 0.2,
    clip_high: float | None = None,
    loss: Literal["clip", "cispo"] = "clip",
    ratio: Literal["token", "sequence"] = "token",
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """GRPO (Shao et al. 2024) per token [B, T] from `advantages` [B], and where the clip took effect.

    `cispo` (MiniMax 2025) weighs each token's log-prob by its ratio, cut at `1 + clip_high`, so none loses its
    gradient. The `sequence` ratio (GSPO, Zheng et al. 2025) is the geometric mean of a row's ratios inside `mask`.

    The KL term's value estimates the reverse KL, of the policy from the reference. Its gradient does so only if the
    term is weighted by the token's ratio (DeepSeek-V3.2). `forward` leaves that out, as the GRPO paper does.
    """
    if kl not in ("reverse", "forward"):
        raise ValueError(f"kl must be reverse or forward, not {kl!r}")
    if loss not in ("clip", "cispo") or ratio not in ("token", "sequence"):
        raise ValueError(f"loss must be clip or cispo and ratio token or sequence, not {loss!r} and {ratio!r}")
    change = logps - old_logps
    if ratio == "sequence":
        if mask is None:
            raise ValueError("a sequence's ratio needs the mask")
        change = masked_mean(change, mask, dim=1)[:, None].expand_as(change)
    if loss == "cispo":
        weights, limit = change.detach().exp(), 1 + (clip if clip_high is None else clip_high)
        losses, clipped = -advantages[:, None] * weights.clamp(max=limit) * logps, weights > limit
    else:
        losses, clipped = _clipped_surrogate(change, advantages[:, None], clip, clip_high)
    if kl_coef:
        if reference_logps is None:
            raise ValueError("kl_coef needs reference_logps")
        gap = reference_logps - logps
        divergence = gap.expm1() - gap
        if kl == "reverse":
            divergence = divergence * (logps - old_logps).exp()
        losses = losses + kl_coef * divergence
    return losses, clipped
