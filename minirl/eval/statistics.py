"""The difference between two models on the same rows, with its 95% interval."""

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

LEVEL = 0.05  # the chance of a false verdict


@dataclass(frozen=True)
class Scores:
    """One model's figure, row by row. The figure is sum(sums) / sum(weights), and a row of weight 0 has no say."""

    sums: np.ndarray
    weights: np.ndarray
    logarithmic: bool = False  # the figure is the exponential of that ratio, as a perplexity is
    lower_is_better: bool = False
    terms: np.ndarray | None = None  # [rows, samples, terms], for a sum of rewards. NaN where one gave no score

    @classmethod
    def of(cls, values: ArrayLike, *, lower_is_better: bool = False) -> "Scores":
        """Rows that count equally. NaN marks a row to which the figure does not apply."""
        values = np.asarray(values, float)
        applies = ~np.isnan(values)
        return cls(np.where(applies, values, 0), applies.astype(float), lower_is_better=lower_is_better)

    @classmethod
    def of_terms(cls, terms: np.ndarray, *, lower_is_better: bool = False) -> "Scores":
        """Each row's mean, over its samples that have any score, of the sum of their terms."""
        with np.errstate(invalid="ignore"):
            means = np.nansum(terms, (1, 2)) / np.isfinite(terms).any(2).sum(1)
        return replace(cls.of(means, lower_is_better=lower_is_better), terms=terms)

    def _figure(self, sums: Any, weights: Any) -> Any:
        with np.errstate(all="ignore"):
            return np.exp(sums / weights) if self.logarithmic else sums / weights

    @property
    def figure(self) -> float:
        return float(self._figure(self.sums.sum(), self.weights.sum()))

    def without_each(self, units: list[int], rows: np.ndarray) -> np.ndarray:
        """The figure with each unit left out in turn. `units` numbers those of the chosen `rows`."""
        return self._figure(*(each.sum() - np.bincount(units, each[rows]) for each in (self.sums, self.weights)))


def standard_error(rows: Sequence[Sequence[float]]) -> float:
    """Of sum(totals) / sum(counts), from each row's total and count. NaN for fewer than two rows."""
    totals, counts = np.array([row for row in rows if row[1]], float).reshape(-1, 2).T
    if len(totals) < 2:
        return math.nan
    with np.errstate(all="ignore"):
        return float(np.std(totals - counts * totals.sum() / counts.sum(), ddof=1) / counts.mean() / len(totals) ** 0.5)


def t_tails(t: float, freedom: int) -> float:
    """Return the chance that Student's t is further from 0 than `t`, by the finite series for whole degrees."""
    angle, odd = math.atan(abs(t) / math.sqrt(freedom)), freedom % 2
    steps = np.arange(2 + odd, freedom - 1, 2)
    series = (freedom > 1) * (1 + np.cumprod((steps - 1) / steps * math.cos(angle) ** 2).sum())
    inside = 2 / math.pi * (angle + math.sin(angle) * math.cos(angle) * series) if odd else math.sin(angle) * series
    return max(1 - float(inside), 0.0)


@functools.cache
def t_quantile(freedom: int) -> float:
    """Return the 97.5% point of Student's t."""
    low, high = 0.0, 13.0
    while high - low > 1e-9:
        middle = (low + high) / 2
        low, high = (middle, high) if t_tails(middle, freedom) > LEVEL else (low, middle)
    return high


def significant(p_values: Sequence[float]) -> list[bool]:
    """Return which of several tests count, such that the chance of any false one is `LEVEL` (Holm 1979)."""
    passed = [False] * len(p_values)
    for rank, index in enumerate(np.argsort(p_values, kind="stable")):
        if p_values[index] > LEVEL / (len(p_values) - rank):
            break
        passed[index] = True
    return passed


def comparable(*models: Scores) -> list[Scores]:
    """Return the scores on only what was rated for every one of the models, and by the same rewards."""
    every = [each.terms for each in models if each.terms is not None]
    if not every:
        rated = np.all([each.weights > 0 for each in models], 0)
        return [replace(each, sums=np.where(rated, each.sums, 0), weights=each.weights * rated) for each in models]
    alike = np.all([np.isnan(terms) == np.isnan(every[0]) for terms in every], (0, 3))[..., None]
    lower = models[0].lower_is_better
    return [Scores.of_terms(np.where(alike, terms, np.nan), lower_is_better=lower) for terms in every]


class Interval(NamedTuple):
    low: float
    high: float
    p_value: float  # of the change, if the truth is that there is none


def compare(before: Scores, after: Scores, units: Sequence[Hashable]) -> Interval | None:
    """Return the interval of after - before on what both were rated on, or None where that cannot give one.

    A model could gain there only by going unrated where it would be wrong. So if any score was lost, a gain must also
    hold with every missing score taken as the worst that was seen.
    """
    first, last = comparable(before, after)
    interval = paired_interval(first, last, units)
    if interval is None or before.terms is None or after.terms is None:
        return interval

    def is_gain(change: Interval | None) -> bool:
        return change is not None and (change.high < 0 if before.lower_is_better else change.low > 0)

    if not (is_gain(interval) and (np.isnan(after.terms) > np.isnan(before.terms)).any()):
        return interval
    both = np.concatenate([before.terms, after.terms], 1)
    worst = (np.fmax if before.lower_is_better else np.fmin).reduce(both, (0, 1))
    fill = np.where(np.isnan(both).all(1, keepdims=True), np.nan, worst)
    first, last = (Scores.of_terms(np.where(np.isnan(terms), fill, terms)) for terms in (before.terms, after.terms))
    cautious = paired_interval(first, last, units)
    return interval._replace(p_value=max(interval.p_value, cautious.p_value) if cautious and is_gain(cautious) else 1.0)


def paired_interval(before: Scores, after: Scores, units: Sequence[Hashable]) -> Interval | None:
    """A paired t interval for after - before, which are `comparable`, or None where the rows cannot give one.

    Rows of one unit, such as the pairs of one prompt, rise and fall together, and so count as one observation.
    """
    scored, difference = before.weights > 0, after.figure - before.figure
    places: dict[Hashable, int] = {}
    index = [places.setdefault(unit, len(places)) for unit, kept in zip(units, scored, strict=True) if kept]
    if len(places) < 2 or not math.isfinite(difference):
        return None
    # The jackknife's value for each unit. Where the figure is a plain mean of rows, it is that row's own difference.
    left_out = after.without_each(index, scored) - before.without_each(index, scored)
    if not np.isfinite(left_out).all():
        return None
    differences = difference + (len(places) - 1) * (left_out.mean() - left_out)
    unseen = [] if before.logarithmic else _unseen(before, after, differences)
    sizes = np.bincount(index, (before.weights + after.weights)[scored])
    effective = int(sizes.sum() ** 2 / (sizes**2).sum() + 1e-6)  # Kish's: units of uneven size count as fewer
    differences = np.append(differences, unseen)
    freedom = max(effective - 1, 1) + len(unseen)
    centre, error = float(differences.mean()), float(differences.std(ddof=1)) / math.sqrt(len(differences))
    half = t_quantile(freedom) * error
    low, high = min(centre - half, difference), max(centre + half, difference)
    p_value = t_tails(centre / error, freedom) if error else 0.0
    return Interval(low, high, max(p_value, 2 * LEVEL) if low <= 0 <= high else p_value)


def _unseen(before: Scores, after: Scores, differences: np.ndarray) -> list[float]:
    """One win and one loss more, where scores take few values, as pass or fail does.

    A small sample of those often shows no loss at all, and its spread alone would claim a certainty that it lacks.
    This is Bonett and Price's adjustment for paired proportions, at the scores' own scale.
    """
    values = np.concatenate([each.sums[each.weights > 0] / each.weights[each.weights > 0] for each in (before, after)])
    few_values, few_changes = (len(np.unique(each.round(9))) <= len(each) / 2 for each in (values, differences))
    if not few_values and not few_changes:
        return []
    # Scores that vary widely from row to row say nothing of how far one row may move.
    width = float(0 if few_values else np.abs(differences).max().round(9)) or float(np.ptp(values)) or 1.0
    return [-width, width]
