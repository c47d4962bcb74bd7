"""GRPO (Shao et al. 2024): a prompt's completions are each other's baseline, so there is no critic.

A step samples a group of completions for each prompt, compares each reward with its group's, and
updates the policy by PPO's clipped loss. The settings also give RLOO, Dr. GRPO, DAPO, GSPO and
CISPO.
"""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from minirl import ops
from minirl.recipe import Batch, Config, InputError, Metrics, Rollout, Run, Uses, setting

ROWS = "prompts"
LR = 1e-6
EVAL_ROWS = 1024
CISPO_CLIP_HIGH = 4.0  # a cut at 5, as in ScaleRL (Khatri et al. 2025), only to tame outliers


@dataclass(frozen=True)
class Settings:
    group_size: int = setting(8, "Completions per prompt.", least=2)
    advantage: Literal["normalized", "batch_normalized", "mean", "leave_one_out"] = setting(
        "normalized",
        "`mean` subtracts the group's mean reward. `normalized` then divides by the group's "
        "standard deviation, and `batch_normalized` by the whole step's. `leave_one_out` subtracts "
        "the mean of the others (RLOO).",
    )
    normalize: Literal["token", "sequence", "constant"] = setting(
        "token",
        "Divide the loss by the step's tokens, by each completion's, or by `rollout.max_new_tokens`.",
    )
    clip: float = setting(0.2, "How far the probability ratio may fall below 1.", above=0)
    clip_high: float | Literal["auto"] | None = setting(
        "auto",
        "How far it may rise above 1. `null` is `clip`, as is `auto`, except that it is 4 for `cispo`.",
        above=0,
    )
    loss: Literal["clip", "cispo"] = setting(
        "clip",
        "`cispo` cuts the ratio at 1 + `clip_high`, and keeps the gradient.",
    )
    ratio: Literal["token", "sequence"] = setting(
        "token",
        "Each token's own, or the completion's, which is GSPO.",
    )
    mask_truncated: bool = setting(False, "Leave completions that were cut off out of the loss.")
    resample: int = setting(
        0,
        "Rounds of new prompts, to replace groups whose rewards are all equal.",
        least=0,
        most=100,
    )
    kl_coef: float = setting(
        0.0,
        "Weight of the KL term in the loss. 0 holds no reference.",
        least=0,
    )
    kl: Literal["reverse", "forward"] = setting(
        "reverse",
        "The KL whose gradient that term has. `forward` is the GRPO paper's.",
        formerly="forward",
    )
    epochs: int = setting(1, "Passes over each rollout.", least=1)
    minibatches: int = setting(1, "Updates in each pass. A group stays in one.", least=1)

    def resolved_clip_high(self) -> float | None:
        """Return `clip_high` as a number, or None where it is the same as `clip`."""
        if self.clip_high != "auto":
            return self.clip_high
        return CISPO_CLIP_HIGH if self.loss == "cispo" else None


def check(config: Config, settings: Settings) -> None:
    if settings.minibatches > config.train.batch_size:
        raise InputError("grpo.minibatches is above train.batch_size, so some would be empty")


def uses(settings: Settings) -> Uses:
    return Uses(
        frozen_copy=settings.kl_coef > 0,
        group_size=settings.group_size,
        metrics=("clip_fraction",),
    )


class Recipe:
    def __init__(self, run: Run, settings: Settings) -> None:
        self.run = run
        self.settings = settings
        self.policy = run.policy()
        self.sampler = run.sampler(self.policy)
        self.reference = run.frozen_copy(self.policy) if settings.kl_coef else None

    def step(self, prompts: Batch) -> Metrics:
        settings = self.settings

        # 1. Sample a group of completions for each prompt, and reward them.
        rollout = self.sampler.rollout(
            prompts,
            group_size=settings.group_size,
            entropy=not settings.kl_coef,  # groups may then be skipped, and still count in it
            resample=settings.resample,
            mask_truncated=settings.mask_truncated,
        )

        # 2. Score them under the reference, if there is a KL term.
        reference_logps, kl_metrics = self.score_reference(rollout)

        # 3. A completion's advantage is how its reward compares with its group's.
        rewards = rollout.rewards.view(-1, settings.group_size)
        advantages = ops.group_advantages(rewards, method=settings.advantage)
        self.sampler.log_advantages(advantages.flatten())

        # 4. Update. Without a KL term, a group of equal rewards has no gradient, and is not fed.
        is_equal = (advantages == 0).all(1).tolist()
        equal_groups = {row for row, equal in enumerate(is_equal) if equal}
        skip = set() if settings.kl_coef else equal_groups
        update_metrics = self.update(rollout, advantages.flatten(), reference_logps, skip)

        # If groups were skipped, only the sampler's entropy covers them, so it is the one logged.
        metrics = update_metrics | rollout.metrics if skip else rollout.metrics | update_metrics
        return metrics | kl_metrics | {"equal_group_fraction": len(equal_groups) / len(prompts)}

    def evaluate(self, prompts: Batch) -> Metrics:
        rollout = self.sampler.rollout(prompts)
        _, kl_metrics = self.score_reference(rollout)
        return rollout.metrics | kl_metrics

    def score_reference(self, rollout: Rollout) -> tuple[Tensor | None, Metrics]:
        """Return the reference's log-probs [N, T], and the mean KL of a completion as a metric."""
        if self.reference is None:
            return None, {}
        reference_logps = self.run.learner.score(rollout.batch, self.reference.logprobs)
        kl = (rollout.logps - reference_logps).sum(1).mean().item()
        return reference_logps, {"kl": kl}

    def update(
        self,
        rollout: Rollout,
        advantages: Tensor,
        reference_logps: Tensor | None,
        skip: set[int],
    ) -> Metrics:
        """Take the step's updates on `advantages` [N], and return their mean metrics."""
        settings = self.settings
        # Rounding, top-k and top-p make the sampler differ from the policy. This corrects for that.
        importance_of = self.sampler.correction(rollout)

        def loss(part: Batch, old_logps: Tensor | None) -> tuple[Tensor, dict[str, Tensor]]:
            outputs = self.policy.outputs(part)
            is_first_update = old_logps is None
            if old_logps is None:  # the policy has not moved, so its own log-probs are the old ones
                old_logps = outputs.logps.detach()
            losses, is_clipped = ops.grpo_loss(
                outputs.logps,
                old_logps,
                advantages[part.index],
                reference_logps=None if reference_logps is None else reference_logps[part.index],
                kl_coef=settings.kl_coef,
                kl=settings.kl,
                clip=settings.clip,
                clip_high=settings.resolved_clip_high(),
                loss=settings.loss,
                ratio=settings.ratio,
                mask=part.mask,
            )
            losses = losses * importance_of(part, old_logps)
            metrics = {"entropy": outputs.entropy, "clip_fraction": is_clipped}
            if is_first_update:
                metrics["sampler_gap"] = (outputs.logps - rollout.logps[part.index]).abs()
            return self.normalize(losses, part), metrics

        return self.run.train_on(
            rollout,
            loss,
            per="token" if settings.normalize == "token" else "completion",
            epochs=settings.epochs,
            minibatches=settings.minibatches,
            skip=skip,
        )

    def normalize(self, losses: Tensor, part: Batch) -> Tensor:
        """Return the losses that the learner averages: [N, T] for `token`, and otherwise [N]."""
        if self.settings.normalize == "token":
            return losses
        means = ops.masked_mean(losses, part.mask, dim=1)
        if self.settings.normalize == "sequence":
            return means
        # Dr. GRPO divides each completion's sum by a constant, so that its length gives no bias.
        return means * part.lengths / self.run.config.rollout.max_new_tokens
