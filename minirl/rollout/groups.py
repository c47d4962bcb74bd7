"""The completions of one prompt, with their total rewards."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from minirl.chat.messages import shared_length
from minirl.data.batch import Example
from minirl.engine.sampling import uniforms
from minirl.errors import MinirlError
from minirl.rollout.outcomes import Outcome, OutcomeMaker


def varies(rewards: Any) -> bool:
    """In float32, as advantages are computed. NaN is no reward."""
    rewards = np.asarray(rewards, np.float32)
    return len(np.unique(rewards[~np.isnan(rewards)])) > 1


class Group(NamedTuple):
    example: Example
    outcomes: list[Outcome]
    rewards: np.ndarray  # the totals
    penalties: np.ndarray  # that have been taken off them

    @property
    def teaches(self) -> bool:
        return varies(self.rewards)

    def as_example(self, *, without_cut: bool = False, without_unrated: bool = False) -> Example:
        """Where an environment gives each episode its own prompt, what they do not share opens their completions."""
        opened = [outcome.prompt for outcome in self.outcomes if outcome.sampled.any()] or [self.example.prompt]
        shared, completions, trained = min(shared_length(opened[0], prompt) for prompt in opened), [], []
        for outcome, total in zip(self.outcomes, self.rewards, strict=True):
            counts = not (without_cut and outcome.cut) and not (without_unrated and math.isnan(total))
            own = outcome.prompt[shared:] if outcome.sampled.any() else []
            completions.append(own + outcome.ids)
            trained.append([False] * len(own) + (outcome.sampled & counts).tolist())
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
    draws = uniforms(len(examples) * size, settings.max_new_tokens, generator)
    seed = int(generator.randint(2**31)) if maker.player else 0
    own = [n for n in range(len(draws)) if n // size % runtime.world_size == runtime.rank]
    outcomes = maker([examples[n // size] for n in own], draws[own], seed, entropy) if own else []
    outcomes = [outcome for _, outcome in sorted(runtime.all_gather(list(zip(own, outcomes, strict=True))))]

    groups = []
    for example, start in zip(examples, range(0, len(outcomes), size), strict=True):
        members = outcomes[start : start + size]
        cut, lengths = np.array([(outcome.cut, outcome.sampled.sum()) for outcome in members]).T
        penalties = settings.missing_end_penalty * cut + settings.short_penalty * (lengths < settings.min_length)
        groups.append(Group(example, members, totals(members, maker) - penalties, penalties))
    return groups


def totals(outcomes: Sequence[Outcome], maker: OutcomeMaker) -> np.ndarray:
    """Return the weighted sums of the rewards of completions that are compared with each other, or NaN for no score.

    A missing score counts as the mean of the others', so that it is neither a gain nor a loss.
    """
    weighted = np.array([outcome.rewards for outcome in outcomes]) * [weight for _, weight in maker.rewards.values()]
    missing = np.isnan(weighted)
    means = np.nansum(weighted, 0) / (~missing).sum(0).clip(min=1)
    sums = np.where(missing.all(1), math.nan, np.where(missing, means, weighted).sum(1))
    if not varies(sums) and np.fmax.reduce(sums) - np.fmin.reduce(sums) > 0.01:
        largest = int(np.abs(means).argmax())
        raise MinirlError(
            f"rewards.{list(maker.rewards)[largest]} gives about {means[largest]:.3g}, at which float32 loses the "
            "differences between completions. Subtract a constant from it"
        )
    return sums
