"""Rollouts: a batch of prompts, completed and rewarded."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from minirl.config.settings import RolloutSettings
from minirl.core import console, seeds
from minirl.core.batch import Batch
from minirl.core.errors import MinirlError
from minirl.core.example import Example
from minirl.core.metrics import Mean, Metrics
from minirl.core.runtime import Runtime
from minirl.sampling.completer import Completer, Completion
from minirl.sampling.drawing import next_uniforms
from minirl.sampling.engine import Engine

LOGGED_SAMPLES = 4  # per step

# A number for each completion, or None for one that the reward does not apply to.
Reward = Callable[[list[Completion]], Sequence[float | None]]


class Rollout(NamedTuple):
    batch: Batch  # the prompts, with their completions
    logps: Tensor  # [N, T], the sampler's
    values: Tensor | None  # [N, T], a shared critic's
    rewards: Tensor  # [N], after penalties. NaN where no reward applied
    metrics: Metrics


class _Outcome(NamedTuple):
    ids: list[int]
    text: str
    finished: bool
    logps: np.ndarray
    values: np.ndarray
    entropy: np.ndarray
    rewards: tuple[float, ...]


class Sampler:
    def __init__(
        self,
        engine: Engine,
        settings: RolloutSettings,
        rewards: dict[str, tuple[Reward, float]],
        runtime: Runtime,
        seed: int,
    ) -> None:
        """`rewards` come by name, with their weights."""
        if settings.top_k is not None or settings.top_p < 1:
            console.warn("rollout.top_k and rollout.top_p change what is sampled, which biases the KL and the gradient")
        self.completer = Completer(engine, settings)
        self._settings, self._rewards, self._runtime, self._seed = settings, rewards, runtime, seed
        self.begin(0)

    def begin(self, step: int) -> None:
        """The same step always draws the same random numbers. Each of its rollouts takes the next ones."""
        self._generator = seeds.generator(self._seed, step, seeds.Stream.ROLLOUT)
        self._samples: list[dict[str, Any]] = []

    def take_samples(self) -> list[dict[str, Any]]:
        """A few completions of the step's first rollout, to log once."""
        samples, self._samples = self._samples, []
        return samples

    def rollout(self, prompts: Batch, *, group_size: int = 1, entropy: bool = False) -> Rollout:
        """`group_size` completions for each prompt. With `entropy`, the metrics have its mean over their tokens."""
        runtime, settings = self._runtime, self._settings
        draws = next_uniforms(len(prompts) * group_size, settings.max_new_tokens, self._generator)
        own = [n for n in range(len(draws)) if n // group_size % runtime.world_size == runtime.rank]
        examples = [prompts.examples[n // group_size] for n in own]
        outcomes = self._outcomes(examples, draws[own], entropy) if own else []
        outcomes = [outcome for _, outcome in sorted(runtime.all_gather(list(zip(own, outcomes, strict=True))))]

        groups = (outcomes[start : start + group_size] for start in range(0, len(outcomes), group_size))
        examples = [replace(e, completions=[o.ids for o in g]) for e, g in zip(prompts.examples, groups, strict=True)]
        batch = Batch(examples, prompts.device)
        each = np.array([outcome.rewards for outcome in outcomes])
        total = np.nansum(each * [weight for _, weight in self._rewards.values()], axis=1)
        total[np.isnan(each).all(1)] = math.nan
        lengths, cut = np.array([len(o.ids) for o in outcomes]), np.array([not o.finished for o in outcomes])
        total -= settings.missing_end_penalty * cut + settings.short_penalty * (lengths < settings.min_length)

        logged = {"reward": total} | {f"reward/{name}": each[:, i] for i, name in enumerate(self._rewards)}
        logged |= {"completion_length": lengths, "cut_fraction": cut}
        logged |= {"entropy": np.concatenate([outcome.entropy for outcome in outcomes])} if entropy else {}
        metrics: Metrics = {
            name: Mean(np.nanmean(x, dtype=float), count)
            for name, x in logged.items()
            if (count := np.isfinite(x).sum())
        }
        if np.isnan(total).any():  # where an evaluation's chunk lacks a plain number, it counts as 0
            metrics["unrated_fraction"] = float(np.isnan(total).mean())
        self._samples = self._samples or [
            {"prompt": example.source, "completion": outcomes[n].text, "reward": total[n]}
            for example, n in zip(examples[:LOGGED_SAMPLES], range(0, len(outcomes), group_size), strict=False)
        ]

        def tensor(rows: list[np.ndarray]) -> Tensor:
            return batch.tensor(np.stack([np.pad(row, (0, batch.width - len(row))) for row in rows]))

        values = None if self.completer.engine.policy.value_head is None else tensor([o.values for o in outcomes])
        return Rollout(batch, tensor([o.logps for o in outcomes]), values, batch.tensor(total), metrics)

    def _outcomes(self, examples: list[Example], draws: Tensor, entropy: bool) -> list[_Outcome]:
        with self._runtime.phase("rollout"):
            completions, requests = self.completer(examples, draws, entropy=entropy)
        with self._runtime.phase("reward"):
            rewards = [_checked(name, reward, completions) for name, (reward, _) in self._rewards.items()]
        rows = zip(completions, requests, zip(*rewards, strict=True), strict=True)
        return [_Outcome(c.ids, c.text, r.stopped, *r.scores[: len(c.ids)].T, given) for c, r, given in rows]  # type: ignore[call-arg]


def _checked(name: str, reward: Reward, completions: list[Completion]) -> list[float]:
    """The rewards, with NaN in place of None."""
    values = reward(completions)
    for value, completion in zip(values, completions, strict=True):
        if value is not None and not math.isfinite(value):
            raise MinirlError(
                f"rewards.{name} gave {value} for {completion.text!r:.200}. To give no reward, return None"
            )
    return [math.nan if value is None else value for value in values]
