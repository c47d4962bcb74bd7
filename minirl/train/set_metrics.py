"""What is reported of each kind of held-out row."""

from collections.abc import Mapping, Sequence

import numpy as np

from minirl.eval.statistics import Scores
from minirl.eval.tables import UNRATED
from minirl.rollout.groups import Group

PASS = 1.0  # the least reward that counts as a pass


def of_groups(groups: Sequence[Group], weights: Mapping[str, float]) -> dict[str, Scores]:
    """`weights` are the rewards', by name."""
    each = np.array([[outcome.rewards for outcome in group.outcomes] for group in groups])  # [rows, k, rewards]
    missing = np.isnan(each)
    penalties = np.where(missing.all(2), np.nan, [group.penalties for group in groups])
    metrics = {"reward": Scores.of_terms(np.dstack([each * list(weights.values()), -penalties]))}
    for column, (name, weight) in enumerate(weights.items()):
        metrics[f"reward/{name}"] = Scores.of_terms(each[..., [column]], lower_is_better=weight < 0)
    sought = {name: column for column, (name, weight) in enumerate(weights.items()) if weight > 0}
    if (k := each.shape[1]) > 1 and sought:
        metrics[f"pass@{k}"] = _passes(each[..., list(sought.values())])
        if len(sought) > 1:
            metrics |= {f"pass@{k}/{name}": _passes(each[..., [column]]) for name, column in sought.items()}
    metrics[UNRATED] = Scores.of(missing.all(2).mean(1), lower_is_better=True)
    for column, name in enumerate(weights if len(weights) > 1 else ()):
        metrics[f"{UNRATED}/{name}"] = Scores.of(missing[..., column].mean(1), lower_is_better=True)
    return metrics


def _passes(rewards: np.ndarray) -> Scores:
    """Whether any completion of a row earns every reward that applies to the row."""
    applies = np.isfinite(rewards).any(1, keepdims=True)
    passed = ((rewards >= PASS) | ~applies).all(2).any(1)[:, None, None]
    # The terms of 0 say which rewards had a say, so that only rows with the same ones are compared.
    terms = [np.where(applies.any(2, keepdims=True), passed, np.nan), np.where(applies, 0, np.nan)]
    return Scores.of_terms(np.dstack(terms))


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
