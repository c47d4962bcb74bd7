"""What is reported of each kind of held-out row, as scores for each row."""

from collections.abc import Mapping, Sequence

import numpy as np

from minirl.eval.statistics import Scores
from minirl.eval.tables import UNRATED
from minirl.rollout.rewards import Reward
from minirl.rollout.trajectory import Group

PASS = 1.0  # the least reward that counts as a pass


def of_groups(groups: Sequence[Group], rewards: Mapping[str, Reward]) -> dict[str, Scores]:
    """Return the total reward, each reward, pass@k, and the shares that have no score."""
    # [rows, completions, rewards]
    given = np.array([[list(each.rewards.values()) for each in group] for group in groups])
    missing = np.isnan(given)
    unrated = missing.all(2)
    weights = [reward.weight for reward in rewards.values()]
    penalties = np.array([[each.penalty for each in group] for group in groups])
    penalties[unrated] = np.nan

    scores = {"reward": Scores.of_terms(np.dstack([given * weights, -penalties]))}
    sought = {}  # the columns of the rewards that are no penalties
    for column, (name, reward) in enumerate(rewards.items()):
        scores[f"reward/{name}"] = Scores.of_terms(given[..., [column]], lower_is_better=reward.weight < 0)
        if reward.weight > 0:
            sought[name] = column

    k = given.shape[1]
    if k > 1 and sought:
        scores[f"pass@{k}"] = _passes(given[..., list(sought.values())])
    if k > 1 and len(sought) > 1:
        for name, column in sought.items():
            scores[f"pass@{k}/{name}"] = _passes(given[..., [column]])

    scores[UNRATED] = Scores.of(unrated.mean(1), lower_is_better=True)
    if len(rewards) > 1:
        for column, name in enumerate(rewards):
            scores[f"{UNRATED}/{name}"] = Scores.of(missing[..., column].mean(1), lower_is_better=True)
    return scores


def _passes(rewards: np.ndarray) -> Scores:
    """Return whether any completion of a row earns every reward that applies to the row."""
    applies = np.isfinite(rewards).any(1, keepdims=True)
    earns_all = ((rewards >= PASS) | ~applies).all(2)
    passed = earns_all.any(1)[:, None, None]
    result = np.where(applies.any(2, keepdims=True), passed, np.nan)
    # These terms of 0 say which rewards had a say, so that only rows with the same are compared.
    markers = np.where(applies, 0, np.nan)
    return Scores.of_terms(np.dstack([result, markers]))


def accuracy(chosen: np.ndarray, rejected: np.ndarray) -> Scores:
    """Return whether chosen scores above rejected. A tie counts as half."""
    return Scores.of((np.sign(chosen - rejected) + 1) / 2)


def perplexity(logps: np.ndarray, tokens: np.ndarray) -> Scores:
    return Scores(-logps, tokens, logarithmic=True, lower_is_better=True)


def of_pairs(logps: np.ndarray, tokens: np.ndarray) -> dict[str, Scores]:
    """Return the scores of pairs. Both arrays have each chosen and rejected completion in turn."""
    chosen = logps[::2]
    rejected = logps[1::2]
    return {
        "accuracy": accuracy(chosen, rejected),
        "margin": Scores.of(chosen - rejected),
        "perplexity": perplexity(chosen, tokens[::2]),
    }


def of_labelled(logps: np.ndarray, tokens: np.ndarray, labels: np.ndarray, origins: np.ndarray) -> dict[str, Scores]:
    """Return the scores of labelled rows. Neighbours with one origin were a pair in the data."""
    scores = {}
    begins_pair = labels[:-1] & ~labels[1:] & (origins[:-1] == origins[1:])
    if begins_pair.any():
        partners = np.where(np.append(begins_pair, False), np.roll(logps, -1), np.nan)
        scores["accuracy"] = accuracy(logps, partners)
    desirable_share = labels.mean()
    if 0 < desirable_share < 1:  # the mean over the desirable rows, less that over the others
        scores["margin"] = Scores.of(np.where(labels, logps / desirable_share, -logps / (1 - desirable_share)))
    if labels.any():
        scores["perplexity"] = perplexity(logps * labels, tokens * labels)
    return scores
