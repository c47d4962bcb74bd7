"""DPO's family of losses on pairs: small functions in one table."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor, sigmoid
from torch.nn.functional import logsigmoid


@dataclass(frozen=True)
class Pair:
    """Log-probs [B] of both sides, less the reference's where the loss has one, and the options."""

    chosen: Tensor
    rejected: Tensor
    lengths: tuple[Tensor, Tensor] | None
    beta: float
    smoothing: float
    simpo_gamma: float
    discopop_tau: float

    @property
    def margin(self) -> Tensor:
        return self.beta * (self.chosen - self.rejected)

    def per_token(self) -> tuple[Tensor, Tensor]:
        if self.lengths is None:
            raise ValueError("this loss needs `lengths`, the token counts of chosen and rejected")
        return self.chosen / self.lengths[0], self.rejected / self.lengths[1]

    def logistic(self, margin: Tensor) -> Tensor:
        """Cross-entropy against a label that is wrong with probability `smoothing` (cDPO, Mitchell 2023)."""
        return -(1 - self.smoothing) * logsigmoid(margin) - self.smoothing * logsigmoid(-margin)


def _sigmoid(p: Pair) -> Tensor:
    """DPO, Rafailov et al. 2023. Without a reference it is CPO's preference term, Xu et al. 2024."""
    return p.logistic(p.margin)


def _sigmoid_norm(p: Pair) -> Tensor:
    """Length-normalised DPO, Lambert et al. 2024."""
    chosen, rejected = p.per_token()
    return p.logistic(p.beta * (chosen - rejected))


def _hinge(p: Pair) -> Tensor:
    """SLiC, Zhao et al. 2023."""
    return torch.relu(1 - p.margin)


def _ipo(p: Pair) -> Tensor:
    """IPO, Azar et al. 2023, on mean log-probs."""
    chosen, rejected = p.per_token()
    return (chosen - rejected - 0.5 / p.beta).square()


def _robust(p: Pair) -> Tensor:
    """Robust DPO, Chowdhury et al. 2024: unbiased when labels are flipped with probability `smoothing`."""
    if not p.smoothing < 0.5:
        raise ValueError("robust needs label_smoothing below 0.5")
    return (p.smoothing * logsigmoid(-p.margin) - (1 - p.smoothing) * logsigmoid(p.margin)) / (1 - 2 * p.smoothing)


def _exo_pair(p: Pair) -> Tensor:
    """EXO, Ji et al. 2024: the reverse KL to the smoothed label."""
    if p.smoothing <= 0:
        raise ValueError("exo_pair needs label_smoothing above 0")
    win = sigmoid(p.margin) * (logsigmoid(p.margin) - math.log1p(-p.smoothing))
    return win + sigmoid(-p.margin) * (logsigmoid(-p.margin) - math.log(p.smoothing))


def _nca_pair(p: Pair) -> Tensor:
    """NCA, Chen et al. 2024."""
    chosen, rejected = p.beta * p.chosen, p.beta * p.rejected
    return -logsigmoid(chosen) - 0.5 * (logsigmoid(-chosen) + logsigmoid(-rejected))


def _bco_pair(p: Pair) -> Tensor:
    """BCO on pairs, Jung et al. 2024, with no baseline."""
    return -logsigmoid(p.beta * p.chosen) - logsigmoid(-p.beta * p.rejected)


def _sppo_hard(p: Pair) -> Tensor:
    """SPPO with hard labels, Wu et al. 2024."""
    return (p.chosen - 0.5 / p.beta).square() + (p.rejected + 0.5 / p.beta).square()


def _apo_zero(p: Pair) -> Tensor:
    """APO, D'Oosterlinck et al. 2024: chosen up, rejected down."""
    return sigmoid(-p.beta * p.chosen) + sigmoid(p.beta * p.rejected)


def _apo_down(p: Pair) -> Tensor:
    """APO, D'Oosterlinck et al. 2024: both down, rejected further."""
    return sigmoid(p.beta * p.chosen) + sigmoid(-p.margin)


def _discopop(p: Pair) -> Tensor:
    """DiscoPOP, Lu et al. 2024. The second term is one exponential, since its factors overflow apart."""
    gate = p.margin / p.discopop_tau
    return -sigmoid(-gate) * logsigmoid(p.margin) + (logsigmoid(gate) - p.margin).exp()


def _simpo(p: Pair) -> Tensor:
    """SimPO, Meng et al. 2024."""
    chosen, rejected = p.per_token()
    return p.logistic(p.beta * (chosen - rejected) - p.simpo_gamma)


def _orpo(p: Pair) -> Tensor:
    """ORPO's odds-ratio term, Hong et al. 2024, with `beta` as its weight."""

    def log_odds(logp: Tensor) -> Tensor:
        logp = logp.clamp(max=-1e-7)  # a certain completion has infinite odds
        return logp - (-logp.expm1()).log()

    chosen, rejected = p.per_token()
    return -p.beta * logsigmoid(log_odds(chosen) - log_odds(rejected))


class PairLoss(NamedTuple):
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
    """A loss per pair from summed log-probs [B]. `loss` is a name, or names with their weights.

    `lengths` are the token counts of chosen and rejected, for the losses on mean log-probs. `orpo` and `cpo` give
    the preference term alone: their SFT term is a mean over a whole step's tokens, so it is the caller's to add.
    """
    total = torch.zeros_like(chosen_logps)
    for name, weight in ({loss: 1.0} if isinstance(loss, str) else loss).items():
        if name not in DPO_LOSSES:
            raise ValueError(f"loss must be one of {', '.join(DPO_LOSSES)}, not {name!r}")
        chosen, rejected = chosen_logps, rejected_logps
        if DPO_LOSSES[name].needs_reference:
            if reference_chosen_logps is None or reference_rejected_logps is None:
                raise ValueError(f"the {name} loss needs the reference's log-probs")
            chosen, rejected = chosen - reference_chosen_logps, rejected - reference_rejected_logps
        pair = Pair(chosen, rejected, lengths, beta, label_smoothing, simpo_gamma, discopop_tau)
        total = total + weight * DPO_LOSSES[name].function(pair)
    return total
