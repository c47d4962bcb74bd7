"""The completions of one prompt, with their total rewards."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from minirl.core.example import Example
from minirl.data.turns import shared_length
from minirl.sampling.drawing import next_uniforms
from minirl.sampling.outcomes import Outcome, OutcomeMaker


def varies(rewards: Any) -> bool:
    """In float32, as advantages are computed. NaN is no reward."""
    rewards = np.asarray(rewards, np.float32)
    return len(np.unique(rewards[~np.isnan(rewards)])) > 1


class Group(NamedTuple):
    example: Example
    outcomes: list[Outcome]
    rewards: np.ndarray  # the totals

    @property
    def teaches(self) -> bool:
        return varies(self.rewards)

    def as_example(self, *, without_cut: bool = False) -> Example:
        """Where an environment gives each episode its own prompt, what they do not share opens their completions."""
        opened = [outcome.prompt for outcome in self.outcomes if outcome.sampled.any()] or [self.example.prompt]
        shared, completions, trained = min(shared_length(opened[0], prompt) for prompt in opened), [], []
        for outcome in self.outcomes:
            own = outcome.prompt[shared:] if outcome.sampled.any() else []
            completions.append(own + outcome.ids)
            trained.append([False] * len(own) + (outcome.sampled & (not (without_cut and outcome.cut))).tolist())
        masks = None if all(map(all, trained)) else trained
        return replace(self.example, prompt=opened[0][:shared], completions=completions, trained=masks)


def samples(groups: Sequence[Group], names: Iterable[str]) -> list[dict[str, Any]]:
    """A record for each completion, for people to read. `names` are the rewards'."""

    def number(reward: float) -> float | None:
        return None if math.isnan(reward) else float(reward)

    names, records = list(names), []
    for place, group in enumerate(groups):
        for outcome, total in zip(group.outcomes, group.rewards, strict=True):
            each = dict(zip(names, map(number, outcome.rewards), strict=True))
            rewards = {"reward": number(total), "rewards": each} if names else {}
            records.append({"group": place, **outcome.shown, "tokens": int(outcome.sampled.sum()), **rewards})
    return records


def varying_share(groups: Sequence[Group], column: int) -> float | None:
    """Of the groups in which a reward applies at least twice, the share in which it is not always the same.

    Where a prompt has one completion, the batch is what a completion is compared with, and so counts as the group.
    """
    given = [[outcome.rewards[column] for outcome in group.outcomes] for group in groups]
    given = given if len(given[0]) > 1 else [[reward for (reward,) in given]]
    compared = [varies(rewards) for rewards in given if np.isfinite(rewards).sum() > 1]
    return float(np.mean(compared)) if compared else None


def sample_groups(
    maker: OutcomeMaker, examples: list[Example], size: int, generator: np.random.RandomState, *, entropy: bool = False
) -> list[Group]:
    """Each process samples a share of the groups, and gets all."""
    runtime, settings = maker.runtime, maker.completer.settings
    draws = next_uniforms(len(examples) * size, settings.max_new_tokens, generator)
    seed = int(generator.randint(2**31)) if maker.player else 0
    own = [n for n in range(len(draws)) if n // size % runtime.world_size == runtime.rank]
    outcomes = maker([examples[n // size] for n in own], draws[own], seed, entropy) if own else []
    outcomes = [outcome for _, outcome in sorted(runtime.all_gather(list(zip(own, outcomes, strict=True))))]

    each = np.array([outcome.rewards for outcome in outcomes])
    total = np.nansum(each * [weight for _, weight in maker.rewards.values()], axis=1)
    total[np.isnan(each).all(1)] = math.nan
    cut, lengths = np.array([(outcome.cut, outcome.sampled.sum()) for outcome in outcomes]).T
    total -= settings.missing_end_penalty * cut + settings.short_penalty * (lengths < settings.min_length)
    return [
        Group(example, outcomes[start : start + size], total[start : start + size])
        for example, start in zip(examples, range(0, len(outcomes), size), strict=True)
    ]
