"""Rollouts: a batch of prompts, completed and rewarded."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from minirl.config.settings import RolloutSettings
from minirl.core import console
from minirl.core.batch import Batch, Metrics
from minirl.core.errors import MinirlError
from minirl.core.example import Example
from minirl.core.runtime import Runtime
from minirl.sampling.completer import Completer, Completion
from minirl.sampling.engine import Engine, uniforms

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
    logps: list[float]
    values: list[float] | None
    rewards: tuple[float, ...]


class Sampler:
    def __init__(
        self,
        engine: Engine,
        settings: RolloutSettings,
        rewards: dict[str, tuple[Reward, float]],
        runtime: Runtime,
        seed: Callable[[], tuple[int, ...]],
    ) -> None:
        """`rewards` come by name, with their weights. `seed` gives that of the current step."""
        if settings.top_k is not None or settings.top_p < 1:
            console.warn("rollout.top_k and rollout.top_p change what is sampled, which biases the KL and the gradient")
        self.completer = Completer(engine, settings)
        self._settings, self._rewards, self._runtime, self._seed = settings, rewards, runtime, seed
        self._samples: list[dict[str, Any]] = []

    def take_samples(self) -> list[dict[str, Any]]:
        """A few completions of the last rollout, to log once."""
        samples, self._samples = self._samples, []
        return samples

    def rollout(self, prompts: Batch, *, group_size: int = 1) -> Rollout:
        """`group_size` completions for each prompt. The same step always draws the same random numbers."""
        runtime, settings = self._runtime, self._settings
        draws = uniforms(len(prompts) * group_size, settings.max_new_tokens, *self._seed())
        own = [n for n in range(len(draws)) if n // group_size % runtime.world_size == runtime.rank]
        examples = [prompts.examples[n // group_size] for n in own]
        gathered = runtime.all_gather(list(zip(own, self._outcomes(examples, draws[own]) if own else [], strict=True)))
        outcomes = [outcome for _, outcome in sorted(gathered)]

        groups = (outcomes[start : start + group_size] for start in range(0, len(outcomes), group_size))
        examples = [replace(e, completions=[o.ids for o in g]) for e, g in zip(prompts.examples, groups, strict=True)]
        batch = Batch(examples, prompts.device)
        each = np.array([outcome.rewards for outcome in outcomes])
        total = np.nansum(each * [weight for _, weight in self._rewards.values()], axis=1)
        total[np.isnan(each).all(1)] = math.nan
        lengths, cut = np.array([len(o.ids) for o in outcomes]), np.array([not o.finished for o in outcomes])
        total -= settings.missing_end_penalty * cut + settings.short_penalty * (lengths < settings.min_length)

        logged = {"reward": total} | {f"reward/{name}": each[:, i] for i, name in enumerate(self._rewards)}
        metrics = {name: float(np.nanmean(x)) for name, x in logged.items() if not np.isnan(x).all()}
        metrics |= {"completion_length": float(lengths.mean()), "cut_fraction": float(cut.mean())}
        if np.isnan(total).any():
            metrics["unrated_fraction"] = float(np.isnan(total).mean())
        self._samples = [
            {"prompt": example.source, "completion": outcomes[n].text, "reward": total[n]}
            for example, n in zip(examples[:LOGGED_SAMPLES], range(0, len(outcomes), group_size), strict=False)
        ]

        def tensor(rows: list[Any]) -> Tensor:
            return batch.tensor([row[: batch.width] for row in rows])

        values = None if outcomes[0].values is None else tensor([o.values for o in outcomes])
        return Rollout(batch, tensor([o.logps for o in outcomes]), values, batch.tensor(total), metrics)

    def _outcomes(self, examples: list[Example], draws: Tensor) -> list[_Outcome]:
        with self._runtime.phase("rollout"):
            completions, generation = self.completer(examples, draws)
        with self._runtime.phase("reward"):
            rewards = [_checked(name, reward, completions) for name, (reward, _) in self._rewards.items()]
        values = [None] * len(examples) if generation.values is None else generation.values.tolist()
        columns: Any = generation.finished.tolist(), generation.logprobs.tolist(), values, zip(*rewards, strict=True)
        return [_Outcome(c.ids, c.text, *rest) for c, *rest in zip(completions, *columns, strict=True)]


def _checked(name: str, reward: Reward, completions: list[Completion]) -> list[float]:
    """The rewards, with NaN in place of None."""
    values = reward(completions)
    for value, completion in zip(values, completions, strict=True):
        if value is not None and not math.isfinite(value):
            raise MinirlError(
                f"rewards.{name} gave {value} for {completion.text!r:.200}. To give no reward, return None"
            )
    return [math.nan if value is None else value for value in values]
