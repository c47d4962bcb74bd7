"""GRPO (Shao et al. 2024): completions of the same prompt are each other's baseline, so there is no critic."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from minirl import ops
from minirl.recipe import Batch, Config, InputError, Metrics, Run, Uses, setting

ROWS = "prompts"
LR = 1e-6
EVAL_ROWS = 1024
CISPO_CLIP_HIGH = 4.0  # a cut at 5, as in ScaleRL (Khatri et al. 2025). It is there to tame outliers only


@dataclass(frozen=True)
class Settings:
    group_size: int = setting(8, "Completions per prompt.", least=2)
    advantage: Literal["normalized", "batch_normalized", "mean", "leave_one_out"] = setting(
        "normalized",
        "`mean` subtracts the group's mean reward. `normalized` then divides by the group's standard deviation, and "
        "`batch_normalized` by the whole step's. `leave_one_out` subtracts the mean of the others (RLOO).",
    )
    normalize: Literal["token", "sequence", "constant"] = setting(
        "token", "Divide the loss by the step's tokens, by each completion's, or by `rollout.max_new_tokens`."
    )
    clip: float = setting(0.2, "How far the probability ratio may fall below 1.", above=0)
    clip_high: float | Literal["auto"] | None = setting(
        "auto", "How far it may rise above 1. `null` is `clip`, as is `auto`, except that it is 4 for `cispo`.", above=0
    )
    loss: Literal["clip", "cispo"] = setting(
        "clip", "`cispo` cuts the ratio at 1 + `clip_high`, and keeps the gradient."
    )
    ratio: Literal["token", "sequence"] = setting("token", "Each token's own, or the completion's, which is GSPO.")
    mask_truncated: bool = setting(False, "Leave completions that were cut off out of the loss.")
    resample: int = setting(
        0, "Rounds of new prompts, to replace groups whose rewards are all equal.", least=0, most=100
    )
    kl_coef: float = setting(0.0, "Weight of the KL term in the loss. 0 holds no reference.", least=0)
    kl: Literal["reverse", "forward"] = setting(
        "reverse", "The KL whose gradient that term has. `forward` is the GRPO paper's.", formerly="forward"
    )
    epochs: int = setting(1, "Passes over each rollout.", least=1)
    minibatches: int = setting(1, "Updates in each pass. A group stays in one.", least=1)

    def upper_clip(self) -> float | None:
        if self.clip_high == "auto":
            return CISPO_CLIP_HIGH if self.loss == "cispo" else None
        return self.clip_high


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
        importance = self.sampler.correction(rollout)

        def loss(part: Batch, old_logps: Tensor | None) -> tuple[Tensor, dict[str, Tensor]]:
            out = self.policy.outputs(part)
            gap = {"sampler_gap": (out.logps - rollout.logps[part.index]).abs()} if old_logps is None else {}
            old_logps = out.logps.detach() if old_logps is None else old_logps
            losses, clipped = ops.grpo_loss(
                out.logps,
                old_logps,
                advantages[part.index],
                reference_logps=None if reference_logps is None else reference_logps[part.index],
                kl_coef=s.kl_coef,
                kl=s.kl,
                clip=s.clip,
                clip_high=s.upper_clip(),
                loss=s.loss,
                ratio=s.ratio,
                mask=part.mask,
            )
            losses = losses * importance(part, old_logps)
            if s.normalize != "token":
                losses = ops.masked_mean(losses, part.mask, dim=1)
            if s.normalize == "constant":  # Dr. GRPO
                losses = losses * part.lengths / self.run.config.rollout.max_new_tokens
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
