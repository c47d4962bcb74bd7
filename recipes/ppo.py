"""PPO for language models (Schulman et al. 2017; Ziegler et al. 2019)."""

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
    mode: Literal["shared", "separate"] = setting("shared", "A head on the policy, or a model of its own.")
    name: str | None = setting(None, "Where a separate critic starts. Default: the policy's backbone.", path=True)
    lr: float | None = setting(None, "The critic's peak learning rate. Default: `optimizer.lr`.", least=0)
    warmup_steps: int = setting(0, "First steps of the run, in which only the critic learns.", least=0)


@dataclass(frozen=True)
class Settings:
    group_size: int = setting(1, "Completions per prompt. Above 1, a score counts against the others' mean.", least=1)
    epochs: int = setting(1, "Passes over each rollout.", least=1)
    minibatches: int = setting(1, "Updates in each pass.", least=1)
    kl_coef: float = setting(0.05, "Weight of the per-token KL penalty. 0 holds no reference.", least=0)
    kl_target: float | None = setting(None, "Adapt `kl_coef` to reach this KL, in nats per completion.", above=0)
    kl_horizon: int = setting(10_000, "Completions over which an adaptive `kl_coef` moves by up to 20%.", least=1)
    gamma: float = setting(1.0, "Discount per token.", least=0, most=1)
    lam: float | Literal["auto"] = setting(
        "auto",
        "GAE's lambda. `auto` lets the score reach every token, and the KL penalty only near ones.",
        least=0,
        most=1,
    )
    clip: float = setting(0.2, "How far the probability ratio may move from 1.", above=0)
    value_clip: float | None = setting(0.2, "How far a value may move. `null` does not clip.", above=0)
    value_coef: float = setting(0.1, "Weight of the value loss.", least=0)
    whiten_advantages: bool = setting(True, "Give the step's advantages mean 0 and variance 1.")
    whiten_rewards: bool = setting(False, "Give the step's per-token rewards variance 1.")
    critic: CriticSettings = field(default_factory=CriticSettings)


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
    return Uses(frozen_copy=settings.kl_coef > 0, critic=settings.critic.name or settings.critic.mode == "separate")


class Recipe:
    def __init__(self, run: Run, settings: Settings) -> None:
        self.run, self.settings = run, settings
        self.policy = run.policy()
        self.sampler = run.sampler(self.policy)
        self.reference = run.frozen_copy(self.policy) if settings.kl_coef else None
        start = run.source(settings.critic.name, "ppo.critic.name") if settings.critic.name else None
        self.critic = run.critic(self.policy, settings.critic.mode, start=start, lr=settings.critic.lr)
        run.state.update(kl_coef=settings.kl_coef, first_kl_coef=settings.kl_coef)

    def step(self, prompts: Batch) -> Metrics:
        s, learner = self.settings, self.run.learner
        if not s.kl_target or self.run.state["first_kl_coef"] != s.kl_coef:  # a branch may have changed it
            self.run.state.update(kl_coef=s.kl_coef, first_kl_coef=s.kl_coef)
        rollout = self.sampler.rollout(prompts, group_size=s.group_size, mask_unrated=True)
        if rollout.unrated:
            return rollout.metrics
        batch, mask, kl_coef = rollout.batch, rollout.batch.mask, self.run.state["kl_coef"]
        kl, kl_metrics = self.kl(batch, rollout.logps)
        rewards = self.token_rewards(rollout, kl_coef * kl)
        metrics = rollout.metrics | kl_metrics | {"kl_coef": kl_coef}
        if self.run.step <= s.critic.warmup_steps:
            return self.warm_up_critic(rollout, rewards) | metrics
        # Below 1, the score reaches an early token only through the critic, and a new critic knows nothing.
        lam = 1.0 if s.lam == "auto" else s.lam

        def critic_loss(part: Batch, values: Tensor) -> Tensor:
            returns = ops.gae(rewards[part.index], values.detach(), part.mask, gamma=s.gamma, lam=lam)[1]
            return s.value_coef * ops.ppo_value_loss(values, values.detach(), returns, clip=s.value_clip)

        # With one update the critic has not moved since the rollout, so one pass gives its values and its gradient.
        critic, values = self.critic, rollout.values
        if critic is not None and s.epochs == s.minibatches == 1:
            values, critic = learner.score_and_learn(batch, critic.values, critic_loss, per="token"), None
        elif critic is not None:
            values = learner.score(batch, critic.values)
        assert values is not None
        advantages, returns = ops.gae(rewards, values, mask, gamma=s.gamma, lam=lam)
        if s.whiten_advantages:
            advantages = ops.masked_whiten(advantages, mask)
        self.sampler.log_advantages((advantages * mask).sum(1) / mask.sum(1).clamp(min=1))
        importance = self.sampler.correction(rollout)

        def loss(part: Batch, old_logps: Tensor | None) -> tuple[Tensor, dict[str, Tensor]]:
            out = self.policy.outputs(part)
            new_values = out.values if critic is None else critic.values(part)
            new_values = values[part.index] if new_values is None else new_values
            gap = {"sampler_gap": (out.logps - rollout.logps[part.index]).abs()} if old_logps is None else {}
            old_logps = out.logps.detach() if old_logps is None else old_logps
            weighted = advantages[part.index] * importance(part, old_logps)
            policy_loss, clipped = ops.ppo_policy_loss(out.logps, old_logps, weighted, clip=s.clip)
            value_loss = ops.ppo_value_loss(new_values, values[part.index], returns[part.index], clip=s.value_clip)
            return policy_loss + s.value_coef * value_loss, {
                "policy_loss": policy_loss,
                "value_loss": value_loss,
                "entropy": out.entropy,
                "ratio": (out.logps - old_logps).exp(),
                "clip_fraction": clipped,
                **gap,
            }

        updates = self.run.train_on(rollout, loss, per="token", epochs=s.epochs, minibatches=s.minibatches)
        if s.kl_target is not None:  # Ziegler et al.'s proportional controller
            error = min(max(kl_metrics["kl"] / s.kl_target - 1, -0.2), 0.2)
            self.run.state["kl_coef"] = kl_coef * (1 + error * min(len(rollout.rewards) / s.kl_horizon, 1))
        return updates | metrics

    def token_rewards(self, rollout: Rollout, penalties: Tensor) -> Tensor:
        """Return [N, T]: every token pays its KL penalty, and the last also gets the score."""
        s, mask = self.settings, rollout.batch.mask
        scores = rollout.rewards.nan_to_num()
        if s.group_size > 1:
            scores = ops.group_advantages(rollout.rewards.view(-1, s.group_size), method="leave_one_out").flatten()
        if s.lam == "auto":  # summed over a long completion, the penalties' noise would drown the score
            penalties = ops.shorten_horizon(penalties, mask, discount=KL_DISCOUNT, gamma=s.gamma)
        last = mask.cumsum(1).argmax(1, keepdim=True)  # an episode's observations leave gaps in the mask
        rewards = (-penalties).scatter_add(1, last, scores[:, None])
        return ops.masked_whiten(rewards, mask, keep_mean=True) if s.whiten_rewards else rewards

    def warm_up_critic(self, rollout: Rollout, rewards: Tensor) -> Metrics:
        """Fit the critic to the sampled returns, and leave the policy as it is (VAPO, Yue et al. 2025)."""
        s = self.settings
        _, returns = ops.gae(rewards, torch.zeros_like(rewards), rollout.batch.mask, gamma=s.gamma, lam=1.0)

        def loss(part: Batch, old_logps: Tensor | None) -> tuple[Tensor, dict[str, Tensor]]:
            values = (self.critic or self.policy).values(part)
            value_loss = ops.ppo_value_loss(values, values, returns[part.index], clip=None)
            return s.value_coef * value_loss, {"value_loss": value_loss}

        return self.run.train_on(rollout, loss, per="token", epochs=s.epochs, minibatches=s.minibatches)

    def evaluate(self, prompts: Batch) -> Metrics:
        rollout = self.sampler.rollout(prompts)
        return rollout.metrics | self.kl(rollout.batch, rollout.logps)[1]

    def kl(self, batch: Batch, logps: Tensor) -> tuple[Tensor, Metrics]:
        """The sampled log-ratio to the reference per token, and its mean per completion."""
        if self.reference is None:
            return torch.zeros_like(logps), {}
        kl = logps - self.run.learner.score(batch, self.reference.logprobs)
        return kl, {"kl": ops.masked_mean(kl.sum(1), batch.lengths > 0).item()}
