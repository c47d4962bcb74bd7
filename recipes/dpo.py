"""DPO (Rafailov et al. 2023) and its family. The losses are in `minirl.ops.DPO_LOSSES`."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from minirl import ops
from minirl.recipe import Batch, Config, InputError, Metrics, Run, setting

ROWS = "pairs"
LR = 1e-6
EVAL_ROWS = 1024
NORMALIZED_BETA = 5.0  # as in Tulu 3 (Lambert et al. 2024)


@dataclass(frozen=True)
class Settings:
    beta: float | Literal["auto"] = setting(
        "auto", "How tightly the policy is held to the reference. `auto` is 0.1, or 5 for `sigmoid_norm`.", above=0
    )
    loss: str | dict[str, float] = setting(
        "sigmoid", "A loss, such as `ipo`, `orpo`, `simpo` or `cpo`, or several as `{sigmoid: 1, sft: 0.2}`.", least=0
    )
    label_smoothing: float = setting(0.0, "The chance that a label is wrong.", least=0, below=0.5)
    ld_alpha: float = setting(
        1.0, "LD-DPO: the weight of the longer reply's tokens beyond the other's.", least=0, most=1
    )
    simpo_gamma: float = setting(0.5, "SimPO's target margin.", least=0)
    discopop_tau: float = setting(0.05, "DiscoPOP's temperature.", above=0)

    def weights(self) -> dict[str, float]:
        """ORPO and CPO include an SFT term, unless its weight is given."""
        weights = {self.loss: 1.0} if isinstance(self.loss, str) else dict(self.loss)
        weights.setdefault("sft", weights.get("orpo", 0.0) + weights.get("cpo", 0.0))
        return {name: weight for name, weight in weights.items() if weight}

    def chosen_beta(self) -> float:
        """Return `beta` as a number. A reply's mean log-prob is far smaller than its sum, and needs a larger one."""
        if self.beta != "auto":
            return self.beta
        return NORMALIZED_BETA if self.weights().keys() - {"sft"} == {"sigmoid_norm"} else 0.1


def check(config: Config, settings: Settings) -> None:
    names, smoothed = set(settings.weights()), {name for name, loss in ops.DPO_LOSSES.items() if loss.takes_smoothing}
    if not names or names - {*ops.DPO_LOSSES, "sft"}:
        raise InputError(
            f"dpo.loss must be among {', '.join(ops.DPO_LOSSES)}, sft, with a weight; not {settings.loss!r}"
        )
    if "exo_pair" in names and not settings.label_smoothing:
        raise InputError("dpo.loss=exo_pair needs dpo.label_smoothing above 0, such as 0.001")
    if settings.label_smoothing and not names & smoothed:
        raise InputError(f"dpo.label_smoothing acts only on the losses {', '.join(sorted(smoothed))}")


class Recipe:
    def __init__(self, run: Run, settings: Settings) -> None:
        self.learner, self.settings, self.weights = run.learner, settings, settings.weights()
        self.sft_weight = self.weights.pop("sft", 0.0)
        self.policy = run.policy()
        self.beta = settings.chosen_beta()
        needs_reference = any(ops.DPO_LOSSES[name].needs_reference for name in self.weights)
        self.reference = run.reference(self.policy) if needs_reference else None

    def step(self, batch: Batch) -> Metrics:
        return self.learner.step(batch, partial(self.loss, batch), per="row")

    def evaluate(self, batch: Batch) -> Metrics:
        return self.learner.evaluate(batch, partial(self.loss, batch), per="row")

    def loss(self, whole: Batch, part: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        s, lengths = self.settings, part.lengths.view(-1, 2)
        # LD-DPO (Liu et al. 2024) gives less weight to the tokens that only the longer reply has.
        shared = lengths.amin(1).repeat_interleave(2)[:, None]
        weights = torch.where(part.mask.cumsum(1) <= shared, 1.0, s.ld_alpha)

        def sides(logps: Tensor) -> Tensor:
            return (logps * weights).sum(1).view(-1, 2)

        token_logps = self.policy.logprobs(part)
        logps = sides(token_logps)
        reference = None if self.reference is None else sides(self.reference.logprobs(part))
        losses = ops.dpo_loss(
            logps[:, 0],
            logps[:, 1],
            *(() if reference is None else reference.unbind(1)),
            beta=self.beta,
            loss=self.weights,
            label_smoothing=s.label_smoothing,
            lengths=(lengths[:, 0], lengths[:, 1]),
            simpo_gamma=s.simpo_gamma,
            discopop_tau=s.discopop_tau,
        )
        if self.sft_weight:  # scaled so that its mean over pairs is the mean over the whole step's chosen tokens
            losses = losses - self.sft_weight * token_logps[::2].sum(1) / whole.lengths[::2].float().mean()

        metrics = {"logps/chosen": logps[:, 0], "logps/rejected": logps[:, 1]}
        if reference is not None:
            rewards = self.beta * (logps - reference)
            metrics["reference_logps/chosen"] = reference[:, 0]
        else:
            rewards = self.beta * (logps if "cpo" in self.weights else logps / lengths)
        return losses, metrics | {
            "rewards/chosen": rewards[:, 0],
            "rewards/rejected": rewards[:, 1],
            "rewards/margins": rewards[:, 0] - rewards[:, 1],
            "rewards/accuracies": rewards[:, 0] > rewards[:, 1],
        }
