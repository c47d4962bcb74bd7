"""The losses of PPO and GRPO, of reward models, of KTO and BCO, and of DPO's family, in that order.

All are unreduced: they return a loss for each token, completion or pair, and the learner takes the
mean over the whole step.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Literal, NamedTuple

import torch
from torch import Tensor, sigmoid
from torch.nn.functional import logsigmoid

from minirl.ops.masks import masked_mean

# On sampled completions: PPO and GRPO.


def ppo_policy_loss(
    logps: Tensor,
    old_logps: Tensor,
    advantages: Tensor,
    *,
    clip: float = 0.2,
    clip_high: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Return PPO's clipped surrogate (Schulman et al. 2017) per token, and where it was clipped.

    The ratio is held within `[1 - clip, 1 + clip_high]`. `clip_high` (DAPO, Yu et al. 2025)
    defaults to `clip`.
    """
    if clip_high is None:
        clip_high = clip
    return _clipped_surrogate(logps - old_logps, advantages, 1 - clip, 1 + clip_high)


def _clipped_surrogate(log_ratio: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """Return the worse of the free and the clipped loss, and where the clipped one is worse."""
    # An infinite ratio would have a NaN gradient even where it is clipped.
    ratio = log_ratio.clamp(max=80).exp()
    free_loss = -advantages * ratio
    clipped_loss = -advantages * ratio.clamp(low, high)
    is_clipped = clipped_loss > free_loss
    return torch.where(is_clipped, clipped_loss, free_loss), is_clipped


def ppo_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, *, clip: float | None = 0.2) -> Tensor:
    """Return half the squared error of `values` per token.

    A value gets no credit for moving further than `clip` from `old_values`.
    """
    error = (values - returns).square()
    if clip is not None:
        clipped_values = values.clamp(old_values - clip, old_values + clip)
        clipped_error = (clipped_values - returns).square()
        error = torch.where(clipped_error > error, clipped_error, error)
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
    """Return GRPO's loss (Shao et al. 2024) per token [B, T], and where it was clipped.

    `advantages` is [B]. `cispo` (MiniMax 2025) weighs each token's log-prob by its ratio, cut at
    `1 + clip_high`, so that no token loses its gradient. The `sequence` ratio (GSPO, Zheng et al.
    2025) is the geometric mean of a row's ratios inside `mask`.

    The KL term's value estimates the reverse KL, of the policy from the reference. Its gradient
    does so only if the term is weighted by the token's ratio (DeepSeek-V3.2). `forward` leaves that
    weight out, as the GRPO paper does.
    """
    if kl not in ("reverse", "forward"):
        raise ValueError(f"kl must be reverse or forward, not {kl!r}")
    if loss not in ("clip", "cispo") or ratio not in ("token", "sequence"):
        raise ValueError(f"loss must be clip or cispo and ratio token or sequence, not {loss!r} and {ratio!r}")
    if clip_high is None:
        clip_high = clip

    log_ratio = logps - old_logps
    if ratio == "sequence":
        if mask is None:
            raise ValueError("a sequence's ratio needs the mask")
        log_ratio = masked_mean(log_ratio, mask, dim=1)[:, None].expand_as(log_ratio)

    advantages = advantages[:, None]
    if loss == "cispo":
        weights = log_ratio.detach().exp()
        losses = -advantages * weights.clamp(max=1 + clip_high) * logps
        is_clipped = weights > 1 + clip_high
    else:
        losses, is_clipped = _clipped_surrogate(log_ratio, advantages, 1 - clip, 1 + clip_high)

    if kl_coef:
        if reference_logps is None:
            raise ValueError("kl_coef needs reference_logps")
        # The estimator r - 1 - log r, which is never negative. `expm1` keeps a small KL's digits.
        log_r = reference_logps - logps
        divergence = log_r.expm1() - log_r
        if kl == "reverse":
            divergence = divergence * (logps - old_logps).exp()
        losses = losses + kl_coef * divergence
    return losses, is_clipped


def importance_weights(logps: Tensor, sampler_logps: Tensor, *, cap: float = 2.0) -> Tensor:
    """Return each token's probability under the policy over that under the sampler, at most `cap`.

    This is truncated importance sampling (Yao et al. 2025), and has no gradient. The weights are
    per token, since their product over a long completion varies so much that a few completions
    would decide the update.
    """
    return (logps - sampler_logps).detach().exp().clamp(max=cap)


# On the scores of pairs: reward models.


def reward_loss(
    chosen: Tensor,
    rejected: Tensor,
    *,
    margin: Tensor | float = 0.0,
    centering: float = 0.0,
) -> Tensor:
    """Return the Bradley-Terry loss of each pair of scores [B].

    `margin` is Llama 2's, and `centering` weighs the term of Eisenstein et al. 2023 that keeps the
    scores' mean near 0.
    """
    return -logsigmoid(chosen - rejected - margin) + centering * (chosen + rejected).square()


# On completions that are labelled desirable or not: KTO and BCO.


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
    """Return KTO's loss (Ethayarajh et al. 2024) of each completion, from summed log-probs [B].

    The baseline `kl` is detached and held at 0 or above. `apo_zero_unpaired` (D'Oosterlinck et al.
    2024) is the same loss with no baseline.
    """
    if loss not in ("kto", "apo_zero_unpaired"):
        raise ValueError(f"loss must be kto or apo_zero_unpaired, not {loss!r}")
    gain = logps - reference_logps
    if loss == "kto":
        baseline = kl.detach().clamp(min=0) if isinstance(kl, Tensor) else max(kl, 0.0)
        gain = gain - baseline
    desirable_loss = desirable_weight * sigmoid(-beta * gain)
    undesirable_loss = undesirable_weight * sigmoid(beta * gain)
    return torch.where(labels.bool(), desirable_loss, undesirable_loss)


def bco_loss(
    logps: Tensor,
    reference_logps: Tensor,
    labels: Tensor,
    *,
    baseline: Tensor | float = 0.0,
    beta: float = 0.1,
    undesirable_weights: Tensor | float = 1.0,
) -> Tensor:
    """Return BCO's loss (Jung et al. 2024) of each completion, from summed log-probs [B].

    The implicit reward, less the detached `baseline`, is a classifier's logit for the label.
    """
    if isinstance(baseline, Tensor):
        baseline = baseline.detach()
    logits = beta * (logps - reference_logps) - baseline
    desirable_loss = -logsigmoid(logits)
    undesirable_loss = -logsigmoid(-logits) * undesirable_weights
    return torch.where(labels.bool(), desirable_loss, undesirable_loss)


# On the log-probs of pairs: DPO and its family, as small functions in one table.


def dpo_loss(
    chosen_logps: Tensor,
    rejected_logps: Tensor,
    reference_chosen_logps: Tensor | None = None,
    reference_rejected_logps: Tensor | None = None,
    *,
    beta: float = 0.1,
    loss: str | Mapping[str, float] = "sigmoid",
    label_smoothing: float = 0.0,
    lengths: tuple[Tensor, Tensor] | None = None,
    simpo_gamma: float = 0.5,
    discopop_tau: float = 0.05,
) -> Tensor:
    """Return the loss of each pair, from summed log-probs [B].

    `loss` is a name in `DPO_LOSSES`, or several names with their weights. `lengths` are the token
    counts of chosen and rejected, for the losses on mean log-probs.

    `orpo` and `cpo` give the preference term alone. Their SFT term is a mean over a whole step's
    tokens, so it is the caller's to add.
    """
    weights = {loss: 1.0} if isinstance(loss, str) else loss
    total = torch.zeros_like(chosen_logps)
    for name, weight in weights.items():
        if name not in DPO_LOSSES:
            raise ValueError(f"loss must be one of {', '.join(DPO_LOSSES)}, not {name!r}")
        chosen = chosen_logps
        rejected = rejected_logps
        if DPO_LOSSES[name].needs_reference:
            if reference_chosen_logps is None or reference_rejected_logps is None:
                raise ValueError(f"the {name} loss needs the reference's log-probs")
            chosen = chosen - reference_chosen_logps
            rejected = rejected - reference_rejected_logps
        pair = Pair(chosen, rejected, lengths, beta, label_smoothing, simpo_gamma, discopop_tau)
        total = total + weight * DPO_LOSSES[name].function(pair)
    return total


@dataclass(frozen=True)
class Pair:
    """The input of a loss in `DPO_LOSSES`: both sides' log-probs, and the options of `dpo_loss`."""

    chosen: Tensor  # [B], less the reference's log-probs where the loss has a reference
    rejected: Tensor
    lengths: tuple[Tensor, Tensor] | None
    beta: float
    smoothing: float
    simpo_gamma: float
    discopop_tau: float

    @property
    def margin(self) -> Tensor:
        """The implicit reward of chosen less that of rejected."""
        return self.beta * (self.chosen - self.rejected)

    def per_token(self) -> tuple[Tensor, Tensor]:
        """Return `chosen` and `rejected` as means over their tokens."""
        if self.lengths is None:
            raise ValueError("this loss needs `lengths`, the token counts of chosen and rejected")
        chosen_length, rejected_length = self.lengths
        return self.chosen / chosen_length, self.rejected / rejected_length


def _logistic(margin: Tensor, smoothing: float) -> Tensor:
    """Return the cross-entropy to a label that is wrong with chance `smoothing` (Mitchell 2023)."""
    return -(1 - smoothing) * logsigmoid(margin) - smoothing * logsigmoid(-margin)


def _sigmoid(pair: Pair) -> Tensor:
    """DPO, Rafailov et al. 2023. With no reference, CPO's preference term, Xu et al. 2024."""
    return _logistic(pair.margin, pair.smoothing)


def _sigmoid_norm(pair: Pair) -> Tensor:
    """Length-normalised DPO, Lambert et al. 2024."""
    chosen, rejected = pair.per_token()
    return _logistic(pair.beta * (chosen - rejected), pair.smoothing)


def _hinge(pair: Pair) -> Tensor:
    """SLiC, Zhao et al. 2023."""
    return torch.relu(1 - pair.margin)


def _ipo(pair: Pair) -> Tensor:
    """IPO, Azar et al. 2023, on mean log-probs."""
    chosen, rejected = pair.per_token()
    return (chosen - rejected - 0.5 / pair.beta).square()


def _robust(pair: Pair) -> Tensor:
    """Robust DPO, Chowdhury et al. 2024: unbiased if labels are flipped with chance `smoothing`."""
    if not pair.smoothing < 0.5:
        raise ValueError("robust needs label_smoothing below 0.5")
    flipped = pair.smoothing * logsigmoid(-pair.margin)
    as_labelled = (1 - pair.smoothing) * logsigmoid(pair.margin)
    return (flipped - as_labelled) / (1 - 2 * pair.smoothing)


def _exo_pair(pair: Pair) -> Tensor:
    """EXO, Ji et al. 2024: the reverse KL to the smoothed label."""
    if pair.smoothing <= 0:
        raise ValueError("exo_pair needs label_smoothing above 0")
    chosen_wins = sigmoid(pair.margin) * (logsigmoid(pair.margin) - math.log1p(-pair.smoothing))
    rejected_wins = sigmoid(-pair.margin) * (logsigmoid(-pair.margin) - math.log(pair.smoothing))
    return chosen_wins + rejected_wins


def _nca_pair(pair: Pair) -> Tensor:
    """NCA, Chen et al. 2024."""
    chosen = pair.beta * pair.chosen
    rejected = pair.beta * pair.rejected
    return -logsigmoid(chosen) - 0.5 * (logsigmoid(-chosen) + logsigmoid(-rejected))


def _bco_pair(pair: Pair) -> Tensor:
    """BCO on pairs, Jung et al. 2024, with no baseline."""
    return -logsigmoid(pair.beta * pair.chosen) - logsigmoid(-pair.beta * pair.rejected)


def _sppo_hard(pair: Pair) -> Tensor:
    """SPPO with hard labels, Wu et al. 2024."""
    target = 0.5 / pair.beta
    return (pair.chosen - target).square() + (pair.rejected + target).square()


def _apo_zero(pair: Pair) -> Tensor:
    """APO, D'Oosterlinck et al. 2024: chosen goes up, and rejected down."""
    return sigmoid(-pair.beta * pair.chosen) + sigmoid(pair.beta * pair.rejected)


def _apo_down(pair: Pair) -> Tensor:
    """APO, D'Oosterlinck et al. 2024: both go down, and rejected further."""
    return sigmoid(pair.beta * pair.chosen) + sigmoid(-pair.margin)


def _discopop(pair: Pair) -> Tensor:
    """DiscoPOP, Lu et al. 2024: a gated blend of the logistic and the exponential loss."""
    gate = pair.margin / pair.discopop_tau
    logistic = -sigmoid(-gate) * logsigmoid(pair.margin)
    # This is sigmoid(gate) * exp(-margin) as one exponential, since the factors overflow apart.
    exponential = (logsigmoid(gate) - pair.margin).exp()
    return logistic + exponential


def _simpo(pair: Pair) -> Tensor:
    """SimPO, Meng et al. 2024."""
    chosen, rejected = pair.per_token()
    return _logistic(pair.beta * (chosen - rejected) - pair.simpo_gamma, pair.smoothing)


def _orpo(pair: Pair) -> Tensor:
    """ORPO's odds-ratio term, Hong et al. 2024, with `beta` as its weight."""
    chosen, rejected = pair.per_token()
    return -pair.beta * logsigmoid(_log_odds(chosen) - _log_odds(rejected))


def _log_odds(logp: Tensor) -> Tensor:
    """Return log(p / (1 - p))."""
    logp = logp.clamp(max=-1e-7)  # a certain completion has infinite odds
    return logp - (-logp.expm1()).log()


class PairLoss(NamedTuple):
    """A loss on pairs, and which of the inputs of `dpo_loss` it reads."""

    function: Callable[[Pair], Tensor]
    needs_reference: bool = True
    takes_smoothing: bool = False


DPO_LOSSES: Mapping[str, PairLoss] = MappingProxyType(
    {
        "sigmoid": PairLoss(_sigmoid, takes_smoothing=True),
        "sigmoid_norm": PairLoss(_sigmoid_norm, takes_smoothing=True),
        "hinge": PairLoss(_hinge),
        "ipo": PairLoss(_ipo),
        "robust": PairLoss(_robust, takes_smoothing=True),
        "exo_pair": PairLoss(_exo_pair, takes_smoothing=True),
        "nca_pair": PairLoss(_nca_pair),
        "bco_pair": PairLoss(_bco_pair),
        "sppo_hard": PairLoss(_sppo_hard),
        "apo_zero": PairLoss(_apo_zero),
        "apo_down": PairLoss(_apo_down),
        "discopop": PairLoss(_discopop),
        "simpo": PairLoss(_simpo, needs_reference=False, takes_smoothing=True),
        "orpo": PairLoss(_orpo, needs_reference=False),
        "cpo": PairLoss(_sigmoid, needs_reference=False, takes_smoothing=True),
    }
)
