"""PPO for language models (Schulman et al. 2017; Ziegler et al. 2019).

A step has four stages:

1. Sample completions, each of which gets a score from the rewards.
2. Score every token: it pays for its KL from the reference, and the last also gets that score.
3. Estimate every token's advantage from those rewards and the critic's values.
4. Update the policy by the clipped surrogate loss, and the critic by its squared error.

Tensors are [N, T] for N completions of up to T tokens, unless a docstring says otherwise.
"""

from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from minirl import ops
from minirl.recipe import Batch, Config, InputError, Metrics, Rollout, Run, Uses, setting

ROWS = "prompts"
LR = 3e-6
EVAL_ROWS = 1024
KL_DISCOUNT = 0.95  # under `lam: auto`, a token answers for the KL of about the next 20


@dataclass(frozen=True)
class CriticSettings:
    mode: Literal["shared", "separate"] = setting(
        "shared",
        "A head on the policy, or a model of its own.",
    )
    name: str | None = setting(
        None,
        "Where a separate critic starts. Default: the policy's backbone.",
        path=True,
    )
    lr: float | None = setting(
        None,
        "The critic's peak learning rate. Default: `optimizer.lr`.",
        least=0,
    )
    warmup_steps: int = setting(
        0,
        "First steps of the run, in which only the critic learns.",
        least=0,
    )


@dataclass(frozen=True)
class Settings:
    group_size: int = setting(
        1,
        "Completions per prompt. Above 1, a score counts against the others' mean.",
        least=1,
    )
    epochs: int = setting(1, "Passes over each rollout.", least=1)
    minibatches: int = setting(1, "Updates in each pass.", least=1)
    kl_coef: float = setting(
        0.05,
        "Weight of the per-token KL penalty. 0 holds no reference.",
        least=0,
    )
    kl_target: float | None = setting(
        None,
        "Adapt `kl_coef` to reach this KL, in nats per completion.",
        above=0,
    )
    kl_horizon: int = setting(
        10_000,
        "Completions over which an adaptive `kl_coef` moves by up to 20%.",
        least=1,
    )
    gamma: float = setting(1.0, "Discount per token.", least=0, most=1)
    lam: float | Literal["auto"] = setting(
        "auto",
        "GAE's lambda. `auto` lets the score reach every token, and the KL penalty only near ones.",
        least=0,
        most=1,
    )
    clip: float = setting(0.2, "How far the probability ratio may move from 1.", above=0)
    value_clip: float | None = setting(
        0.2,
        "How far a value may move. `null` does not clip.",
        above=0,
    )
    value_coef: float = setting(0.1, "Weight of the value loss.", least=0)
    whiten_advantages: bool = setting(True, "Give the step's advantages mean 0 and variance 1.")
    whiten_rewards: bool = setting(False, "Give the step's per-token rewards variance 1.")
    critic: CriticSettings = field(default_factory=CriticSettings)

    def resolved_lam(self) -> float:
        """Return `lam` as a number.

        `auto` is 1. Below that, the score reaches an early token only through the critic, and a new
        critic knows nothing.
        """
        return 1.0 if self.lam == "auto" else self.lam


def check(config: Config, settings: Settings) -> None:
    if settings.minibatches > config.train.batch_size:
        raise InputError("ppo.minibatches is above train.batch_size, so some would be empty")
    if settings.critic.name and settings.critic.mode == "shared":
        raise InputError("ppo.critic.name needs ppo.critic.mode=separate")
    if config.eval.patience and config.eval.every <= settings.critic.warmup_steps:
        raise InputError("eval.patience would run out while only the critic learns. Raise eval.every past its warm-up")
    if settings.kl_target and not settings.kl_coef:
        raise InputError("ppo.kl_target adapts ppo.kl_coef by a factor, so that cannot start at 0")


def uses(settings: Settings) -> Uses:
    return Uses(
        frozen_copy=settings.kl_coef > 0,
        critic=settings.critic.name or settings.critic.mode == "separate",
        group_size=settings.group_size,
        metrics=("policy_loss", "value_loss", "ratio", "clip_fraction", "kl_coef"),
    )


class Recipe:
    def __init__(self, run: Run, settings: Settings) -> None:
        self.run = run
        self.settings = settings
        self.policy = run.policy()
        self.sampler = run.sampler(self.policy)
        self.reference = run.frozen_copy(self.policy) if settings.kl_coef else None
        critic = settings.critic
        start = run.source(critic.name, "ppo.critic.name") if critic.name else None
        # This is None for a shared critic, whose values come with the policy's outputs.
        self.critic = run.critic(self.policy, critic.mode, start=start, lr=critic.lr)
        run.state.update(kl_coef=settings.kl_coef, first_kl_coef=settings.kl_coef)

    def step(self, prompts: Batch) -> Metrics:
        settings = self.settings
        kl_coef = self.current_kl_coef()

        # 1. Sample.
        rollout = self.sampler.rollout(prompts, group_size=settings.group_size, mask_unrated=True)
        if rollout.unrated:  # no completion has a score, so there is nothing to learn from
            return rollout.metrics

        # 2. Score.
        kl, kl_metrics = self.kl_to_reference(rollout)
        rewards = self.token_rewards(rollout, penalties=kl_coef * kl)
        metrics = rollout.metrics | kl_metrics | {"kl_coef": kl_coef}
        if self.run.step <= settings.critic.warmup_steps:
            return self.warm_up_critic(rollout, rewards) | metrics

        # 3. Estimate the advantages.
        values = self.estimate_values(rollout, rewards)
        advantages, returns = self.advantages_and_returns(rewards, values, rollout.batch)

        # 4. Update.
        update_metrics = self.update(rollout, values, advantages, returns)
        if settings.kl_target is not None:
            self.adapt_kl_coef(kl_metrics["kl"] / settings.kl_target, len(rollout.rewards))
        return update_metrics | metrics

    def evaluate(self, prompts: Batch) -> Metrics:
        rollout = self.sampler.rollout(prompts)
        _, kl_metrics = self.kl_to_reference(rollout)
        return rollout.metrics | kl_metrics

    # Scoring.

    def kl_to_reference(self, rollout: Rollout) -> tuple[Tensor, Metrics]:
        """Return each token's log-ratio to the reference, and the mean KL as a metric."""
        if self.reference is None:
            return torch.zeros_like(rollout.logps), {}
        kl = rollout.logps - self.run.learner.score(rollout.batch, self.reference.logprobs)
        mean_kl = ops.masked_mean(kl.sum(1), rollout.batch.lengths > 0)
        return kl, {"kl": mean_kl.item()}

    def token_rewards(self, rollout: Rollout, penalties: Tensor) -> Tensor:
        """Return each token's reward: minus its KL penalty, plus the score at the last token."""
        settings = self.settings
        mask = rollout.batch.mask
        ends = rollout.batch.ends  # where an agent rewrote its history, each segment has one
        scores = rollout.rewards.nan_to_num()
        if settings.group_size > 1:
            groups = rollout.rewards.view(-1, settings.group_size)
            scores = ops.group_advantages(groups, method="leave_one_out").flatten()
        if settings.lam == "auto":
            # Summed over a long completion, the penalties' noise would drown the score.
            gamma = settings.gamma
            penalties = ops.shorten_horizon(penalties, mask, discount=KL_DISCOUNT, gamma=gamma, ends=ends)
        rewards = scores[:, None] * ends - penalties
        if settings.whiten_rewards:
            rewards = ops.masked_whiten(rewards, mask, keep_mean=True)
        return rewards

    # Advantages.

    def critic_learns_early(self) -> bool:
        """Return whether `estimate_values` also computes a separate critic's gradient.

        With one update a step, the critic does not move before that update. One pass then gives
        both its values and its gradient.
        """
        return self.settings.epochs == self.settings.minibatches == 1

    def estimate_values(self, rollout: Rollout, rewards: Tensor) -> Tensor:
        """Return the critic's value of each token, before this step's updates."""
        settings = self.settings
        learner = self.run.learner
        if self.critic is None:  # a shared critic gave its values while the policy sampled
            assert rollout.values is not None
            return rollout.values
        if not self.critic_learns_early():
            return learner.score(rollout.batch, self.critic.values)

        def critic_loss(part: Batch, values: Tensor) -> Tensor:
            old_values = values.detach()
            _, returns = self.gae(rewards[part.index], old_values, part)
            value_loss = ops.ppo_value_loss(values, old_values, returns, clip=settings.value_clip)
            return settings.value_coef * value_loss

        return learner.score_and_learn(rollout.batch, self.critic.values, critic_loss, per="token")

    def advantages_and_returns(
        self,
        rewards: Tensor,
        values: Tensor,
        batch: Batch,
    ) -> tuple[Tensor, Tensor]:
        """Return the advantages for the policy, and the returns for the critic."""
        mask = batch.mask
        advantages, returns = self.gae(rewards, values, batch)
        if self.settings.whiten_advantages:
            advantages = ops.masked_whiten(advantages, mask)
        mean_advantages = (advantages * mask).sum(1) / mask.sum(1).clamp(min=1)
        self.sampler.log_advantages(mean_advantages)
        return advantages, returns

    def gae(self, rewards: Tensor, values: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        gamma = self.settings.gamma
        lam = self.settings.resolved_lam()
        return ops.gae(rewards, values, batch.mask, gamma=gamma, lam=lam, ends=batch.ends)

    # Updates.

    def update(
        self,
        rollout: Rollout,
        old_values: Tensor,
        advantages: Tensor,
        returns: Tensor,
    ) -> Metrics:
        """Take the step's updates of the policy and the critic, and return their mean metrics."""
        settings = self.settings
        # Rounding, top-k and top-p make the sampler differ from the policy. This corrects for that.
        importance_of = self.sampler.correction(rollout)

        def loss(part: Batch, old_logps: Tensor | None) -> tuple[Tensor, dict[str, Tensor]]:
            index = part.index
            outputs = self.policy.outputs(part)
            if self.critic is None:
                values = outputs.values
            elif self.critic_learns_early():  # it has its gradient, so this loss is only logged
                values = old_values[index]
            else:
                values = self.critic.values(part)
            assert values is not None

            is_first_update = old_logps is None
            if old_logps is None:  # the policy has not moved, so its own log-probs are the old ones
                old_logps = outputs.logps.detach()
            weighted_advantages = advantages[index] * importance_of(part, old_logps)
            policy_loss, is_clipped = ops.ppo_policy_loss(
                outputs.logps,
                old_logps,
                weighted_advantages,
                clip=settings.clip,
            )
            value_loss = ops.ppo_value_loss(
                values,
                old_values[index],
                returns[index],
                clip=settings.value_clip,
            )

            metrics = {
                "policy_loss": policy_loss,
                "value_loss": value_loss,
                "entropy": outputs.entropy,
                "ratio": (outputs.logps - old_logps).exp(),
                "clip_fraction": is_clipped,
            }
            if is_first_update:
                metrics["sampler_gap"] = (outputs.logps - rollout.logps[index]).abs()
            return policy_loss + settings.value_coef * value_loss, metrics

        return self.run.train_on(rollout, loss, per="token", epochs=settings.epochs, minibatches=settings.minibatches)

    def warm_up_critic(self, rollout: Rollout, rewards: Tensor) -> Metrics:
        """Fit only the critic, to the sampled returns (VAPO, Yue et al. 2025)."""
        settings = self.settings
        critic = self.critic or self.policy  # the policy's `values` train its value head alone
        batch = rollout.batch
        no_values = torch.zeros_like(rewards)
        _, returns = ops.gae(rewards, no_values, batch.mask, gamma=settings.gamma, lam=1.0, ends=batch.ends)

        def loss(part: Batch, old_logps: Tensor | None) -> tuple[Tensor, dict[str, Tensor]]:
            values = critic.values(part)
            value_loss = ops.ppo_value_loss(values, values, returns[part.index], clip=None)
            return settings.value_coef * value_loss, {"value_loss": value_loss}

        return self.run.train_on(rollout, loss, per="token", epochs=settings.epochs, minibatches=settings.minibatches)

    # The KL coefficient. It is in `run.state`, so that an adapted one survives a resume.

    def current_kl_coef(self) -> float:
        """Return the adapted coefficient, or the configured one if that is fixed or is new."""
        state = self.run.state
        configured = self.settings.kl_coef
        changed = state["first_kl_coef"] != configured  # as it may be in a branch of another run
        if changed or not self.settings.kl_target:
            state.update(kl_coef=configured, first_kl_coef=configured)
        return state["kl_coef"]

    def adapt_kl_coef(self, kl_over_target: float, completions: int) -> None:
        """Move the coefficient by the proportional controller of Ziegler et al. 2019."""
        error = min(max(kl_over_target - 1, -0.2), 0.2)
        share_of_horizon = min(completions / self.settings.kl_horizon, 1)
        self.run.state["kl_coef"] *= 1 + error * share_of_horizon
