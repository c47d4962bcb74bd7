"""GRPO (Shao et al. 2024): completions of the same prompt are each other's baseline, so there is no critic."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from minirl import ops
from minirl.recipe import Batch, Config, InputError, Metrics, Run, Uses, setting

ROWS = "prompts"
LR = 1e-6
EVAL_ROWS = 1024


@dataclass(frozen=True)
class Settings:
    group_size: int = setting(8, "Completions per prompt.", least=2)
    advantage: Literal["normalized", "mean", "leave_one_out"] = setting(
        "normalized",
        "`normalized` subtracts the group's mean reward and divides by its standard deviation, `mean` only "
        "subtracts, and `leave_one_out` subtracts the mean of the others (RLOO).",
    )
    normalize: Literal["token", "sequence"] = setting("token", "Weigh every token, or every completion, the same.")
    clip: float = setting(0.2, "How far the probability ratio may fall below 1.", above=0)
    clip_high: float | None = setting(None, "How far it may rise above 1. Default: `clip`.", above=0)
    loss: Literal["clip", "cispo"] = setting(
        "clip", "`cispo` cuts the ratio at 1 + `clip_high`, and keeps the gradient."
    )
    ratio: Literal["token", "sequence"] = setting("token", "Each token's own, or the completion's, which is GSPO.")
    mask_truncated: bool = setting(False, "Leave completions that were cut off out of the loss.")
    resample: int = setting(
        0, "Rounds of new prompts, to replace groups whose rewards are all equal.", least=0, most=100
    )
    kl_coef: float = setting(0.0, "Weight of the KL term in the loss. 0 holds no reference.", least=0)
    epochs: int = setting(1, "Passes over each rollout.", least=1)
    minibatches: int = setting(1, "Updates in each pass. A group stays in one.", least=1)


def check(config: Config, settings: Settings) -> None:
    if settings.minibatches > config.train.batch_size:
        raise InputError("grpo.minibatches is above train.batch_size, so some would be empty")


def uses(settings: Settings) -> Uses:
    return Uses(frozen_copy=settings.kl_coef > 0)


class Recipe:
    def __init__(self, run: Run, settings: Settings) -> None:
        self.run, self.settings = run, settings
        self.policy = run.policy()
        self.sampler = run.sampler(self.policy)
        self.reference = run.frozen_copy(self.policy) if settings.kl_coef else None

    def step(self, prompts: Batch) -> Metrics:
        s = self.settings
        rollout = self.sampler.rollout(
            prompts,
            group_size=s.group_size,
            entropy=not s.kl_coef,
            resample=s.resample,
            mask_truncated=s.mask_truncated,
        )
        grouped = ops.group_advantages(rollout.rewards.view(-1, s.group_size), method=s.advantage)
        advantages = grouped.flatten()
        self.sampler.log_advantages(advantages)
        reference_logps, kl = self.score_reference(rollout.batch, rollout.logps)

        def loss(part: Batch, old_logps: Tensor | None) -> tuple[Tensor, dict[str, Tensor]]:
            out = self.policy.outputs(part)
            losses, clipped = ops.grpo_loss(
                out.logps,
                out.logps.detach() if old_logps is None else old_logps,
                advantages[part.index],
                reference_logps=None if reference_logps is None else reference_logps[part.index],
                kl_coef=s.kl_coef,
                clip=s.clip,
                clip_high=s.clip_high,
                loss=s.loss,
                ratio=s.ratio,
                mask=part.mask,
            )
            if s.normalize == "sequence":
                losses = ops.masked_mean(losses, part.mask, dim=1)
            gap = {"sampler_gap": (out.logps - rollout.logps[part.index]).abs()} if old_logps is None else {}
            return losses, {"entropy": out.entropy, "clip_fraction": clipped, **gap}

        per: Literal["token", "completion"] = "token" if s.normalize == "token" else "completion"
        equal = {row for row, same in enumerate((grouped == 0).all(1).tolist()) if same}
        skip = () if s.kl_coef else equal  # they have no gradient, and the sampler has their entropy
        metrics = self.run.train_on(rollout, loss, per=per, epochs=s.epochs, minibatches=s.minibatches, skip=skip)
        metrics = metrics | rollout.metrics if skip else rollout.metrics | metrics
        return metrics | kl | {"equal_group_fraction": len(equal) / len(prompts)}

    def evaluate(self, prompts: Batch) -> Metrics:
        rollout = self.sampler.rollout(prompts)
        return rollout.metrics | self.score_reference(rollout.batch, rollout.logps)[1]

    def score_reference(self, batch: Batch, logps: Tensor) -> tuple[Tensor | None, Metrics]:
        if self.reference is None:
            return None, {}
        reference_logps = self.run.learner.score(batch, self.reference.logprobs)
        return reference_logps, {"kl": (logps - reference_logps).sum(1).mean().item()}
