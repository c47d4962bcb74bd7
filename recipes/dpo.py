"""DPO (Rafailov et al. 2023) and its family, whose losses are in `minirl.ops.DPO_LOSSES`.

A completion's implicit reward is `beta` times its log-prob under the policy less that under the
reference. The losses raise the reward of the chosen completion above that of the rejected one.
"""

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
BETA = 0.1
NORMALIZED_BETA = 5.0  # as in Tulu 3 (Lambert et al. 2024)


@dataclass(frozen=True)
class Settings:
    beta: float | Literal["auto"] = setting(
        "auto",
        "How tightly the policy is held to the reference. `auto` is 0.1, or 5 for `sigmoid_norm`.",
        above=0,
    )
    loss: str | dict[str, float] = setting(
        "sigmoid",
        "A loss, such as `ipo`, `orpo`, `simpo` or `cpo`, or several as `{sigmoid: 1, sft: 0.2}`.",
        least=0,
    )
    label_smoothing: float = setting(0.0, "The chance that a label is wrong.", least=0, below=0.5)
    ld_alpha: float = setting(
        1.0,
        "LD-DPO: the weight of the longer reply's tokens beyond the other's.",
        least=0,
        most=1,
    )
    simpo_gamma: float = setting(0.5, "SimPO's target margin.", least=0)
    discopop_tau: float = setting(0.05, "DiscoPOP's temperature.", above=0)

    def loss_weights(self) -> dict[str, float]:
        """Return each loss's weight, if above 0. ORPO and CPO bring an SFT term by default."""
        weights = {self.loss: 1.0} if isinstance(self.loss, str) else dict(self.loss)
        weights.setdefault("sft", weights.get("orpo", 0.0) + weights.get("cpo", 0.0))
        return {name: weight for name, weight in weights.items() if weight}

    def resolved_beta(self) -> float:
        """Return `beta` as a number."""
        if self.beta != "auto":
            return self.beta
        # A reply's mean log-prob is far smaller than its sum, and needs a larger factor.
        pair_losses = set(self.loss_weights()) - {"sft"}
        return NORMALIZED_BETA if pair_losses == {"sigmoid_norm"} else BETA


def check(config: Config, settings: Settings) -> None:
    names = set(settings.loss_weights())
    known = [*ops.DPO_LOSSES, "sft"]
    if not names or not names.issubset(known):
        raise InputError(f"dpo.loss must be among {', '.join(known)}, with a weight; not {settings.loss!r}")
    if "exo_pair" in names and not settings.label_smoothing:
        raise InputError("dpo.loss=exo_pair needs dpo.label_smoothing above 0, such as 0.001")
    smoothed = sorted(name for name, loss in ops.DPO_LOSSES.items() if loss.takes_smoothing)
    if settings.label_smoothing and names.isdisjoint(smoothed):
        raise InputError(f"dpo.label_smoothing acts only on the losses {', '.join(smoothed)}")


class Recipe:
    def __init__(self, run: Run, settings: Settings) -> None:
        self.learner = run.learner
        self.settings = settings
        self.beta = settings.resolved_beta()
        self.loss_weights = settings.loss_weights()
        self.sft_weight = self.loss_weights.pop("sft", 0.0)
        self.policy = run.policy()
        needs_reference = any(ops.DPO_LOSSES[name].needs_reference for name in self.loss_weights)
        self.reference = run.reference(self.policy) if needs_reference else None

    def step(self, batch: Batch) -> Metrics:
        return self.learner.step(batch, partial(self.loss, batch), per="row")

    def evaluate(self, batch: Batch) -> Metrics:
        return self.learner.evaluate(batch, partial(self.loss, batch), per="row")

    def loss(self, batch: Batch, part: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the loss of each pair in `part`, a micro-batch of `batch`, and its metrics."""
        lengths = part.lengths.view(-1, 2)  # a pair's completions are neighbours, chosen first
        token_weights = self.token_weights(part)
        token_logps = self.policy.logprobs(part)
        logps = (token_logps * token_weights).sum(1).view(-1, 2)
        reference_logps = None
        if self.reference is not None:
            reference_logps = (self.reference.logprobs(part) * token_weights).sum(1).view(-1, 2)

        losses = ops.dpo_loss(
            logps[:, 0],
            logps[:, 1],
            None if reference_logps is None else reference_logps[:, 0],
            None if reference_logps is None else reference_logps[:, 1],
            beta=self.beta,
            loss=self.loss_weights,
            label_smoothing=self.settings.label_smoothing,
            lengths=(lengths[:, 0], lengths[:, 1]),
            simpo_gamma=self.settings.simpo_gamma,
            discopop_tau=self.settings.discopop_tau,
        )
        if self.sft_weight:
            # This divisor makes the mean over pairs a mean over the whole step's chosen tokens.
            mean_length = batch.lengths[::2].float().mean()
            losses = losses - self.sft_weight * token_logps[::2].sum(1) / mean_length
        return losses, self.metrics(logps, reference_logps, lengths)

    def token_weights(self, part: Batch) -> Tensor:
        """Return each token's weight [N, T] under LD-DPO (Liu et al. 2024).

        It is 1 up to the length of the pair's shorter reply, and `ld_alpha` beyond that.
        """
        shorter = part.lengths.view(-1, 2).amin(1).repeat_interleave(2)
        is_shared = part.mask.cumsum(1) <= shorter[:, None]
        return torch.where(is_shared, 1.0, self.settings.ld_alpha)

    def metrics(
        self,
        logps: Tensor,
        reference_logps: Tensor | None,
        lengths: Tensor,
    ) -> dict[str, Tensor]:
        """Return each pair's log-probs and implicit rewards, from tensors [pairs, 2]."""
        metrics = {"logps/chosen": logps[:, 0], "logps/rejected": logps[:, 1]}
        if reference_logps is not None:
            rewards = self.beta * (logps - reference_logps)
            metrics["reference_logps/chosen"] = reference_logps[:, 0]
        elif "cpo" in self.loss_weights:
            rewards = self.beta * logps
        else:  # SimPO and ORPO work on mean log-probs
            rewards = self.beta * (logps / lengths)
        chosen, rejected = rewards.unbind(1)
        return metrics | {
            "rewards/chosen": chosen,
            "rewards/rejected": rejected,
            "rewards/margins": chosen - rejected,
            "rewards/accuracies": chosen > rejected,
        }
