"""What is reported of each kind of held-out row."""

from collections.abc import Mapping, Sequence

import numpy as np

from minirl.core.intervals import Scores
from minirl.sampling.groups import Group

PASS = 1.0  # the least reward that counts as a pass


def _means(values: np.ndarray) -> np.ndarray:
    """Over each row's completions. NaN for a row in which none has a value."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, 1) / np.isfinite(values).sum(1)


def of_groups(groups: Sequence[Group], weights: Mapping[str, float]) -> dict[str, Scores]:
    """`weights` are the rewards', by name."""
    each = np.array([[outcome.rewards for outcome in group.outcomes] for group in groups])  # [rows, k, rewards]
    metrics = {"reward": Scores.of(_means(np.array([group.rewards for group in groups])))}
    for column, (name, weight) in enumerate(weights.items()):
        metrics[f"reward/{name}"] = Scores.of(_means(each[..., column]), lower_is_better=weight < 0)
    sought = {name: column for column, (name, weight) in enumerate(weights.items()) if weight > 0}
    if (k := each.shape[1]) > 1 and sought:
        metrics[f"pass@{k}"] = _passes(each[..., list(sought.values())])
        if len(sought) > 1:
            metrics |= {f"pass@{k}/{name}": _passes(each[..., [column]]) for name, column in sought.items()}
    return metrics


def _passes(rewards: np.ndarray) -> Scores:
    """Whether any completion of a row earns every reward that applies to it."""
    rated = np.isfinite(rewards).any(2)
    passed = rated & ~(rewards < PASS).any(2)
    return Scores.of(np.where(rated.any(1), passed.any(1), np.nan))


def accuracy(chosen: np.ndarray, rejected: np.ndarray) -> Scores:
    """A tie counts as half."""
    return Scores.of((np.sign(chosen - rejected) + 1) / 2)


def perplexity(logps: np.ndarray, tokens: np.ndarray) -> Scores:
    return Scores(-logps, tokens, logarithmic=True, lower_is_better=True)


def of_pairs(logps: np.ndarray, tokens: np.ndarray) -> dict[str, Scores]:
    """Each has the chosen and the rejected completion in turn."""
    chosen, rejected = logps[::2], logps[1::2]
    return {
        "accuracy": accuracy(chosen, rejected),
        "margin": Scores.of(chosen - rejected),
        "perplexity": perplexity(chosen, tokens[::2]),
    }


def of_labelled(logps: np.ndarray, tokens: np.ndarray, labels: np.ndarray, origins: np.ndarray) -> dict[str, Scores]:
    """Neighbours of one origin were a pair in the data."""
    metrics = {}
    if (paired := np.append(labels[:-1] & ~labels[1:] & (origins[:-1] == origins[1:]), False)).any():
        metrics["accuracy"] = accuracy(logps, np.where(paired, np.roll(logps, -1), np.nan))
    if 0 < (share := labels.mean()) < 1:  # the mean over desirable rows, less that over the others
        metrics["margin"] = Scores.of(np.where(labels, logps / share, -logps / (1 - share)))
    if labels.any():
        metrics["perplexity"] = perplexity(logps * labels, tokens * labels)
    return metrics
