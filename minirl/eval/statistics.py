"""The difference between two models on the same rows, with its 95% interval.

The file has three parts: one model's per-row scores, the paired interval for the change between
two models, and Student's t, which is written out so that SciPy is not needed.
"""

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

LEVEL = 0.05  # the significance level: the chance of a false verdict


@dataclass(frozen=True)
class Scores:
    """One model's metric, row by row.

    The metric's value is sum(sums) / sum(weights), so a row of weight 0 does not count.
    """

    sums: np.ndarray
    weights: np.ndarray
    logarithmic: bool = False  # the value is the exponential of that ratio, as a perplexity is
    lower_is_better: bool = False
    # [rows, samples, terms], if the metric is a sum of rewards. NaN where a reward gave no score.
    terms: np.ndarray | None = None

    @classmethod
    def of(cls, values: ArrayLike, *, lower_is_better: bool = False) -> "Scores":
        """Return scores in which all rows count equally, except those whose value is NaN."""
        values = np.asarray(values, float)
        rated = ~np.isnan(values)
        sums = np.where(rated, values, 0)
        return cls(sums, rated.astype(float), lower_is_better=lower_is_better)

    @classmethod
    def of_terms(cls, terms: np.ndarray, *, lower_is_better: bool = False) -> "Scores":
        """Return each row's mean total reward, over those of its samples that have any score."""
        rated_samples = np.isfinite(terms).any(axis=2).sum(axis=1)
        with np.errstate(invalid="ignore"):  # a row with no rated sample becomes NaN
            means = np.nansum(terms, axis=(1, 2)) / rated_samples
        scores = cls.of(means, lower_is_better=lower_is_better)
        return replace(scores, terms=terms)

    @property
    def figure(self) -> float:
        """The metric's value over all rows, which is NaN if no row is rated."""
        return float(self._ratio(self.sums.sum(), self.weights.sum()))

    def only(self, rows: np.ndarray) -> "Scores":
        """Return these scores with no weight on the rows that the mask `rows` leaves out."""
        return replace(self, sums=np.where(rows, self.sums, 0), weights=self.weights * rows)

    def leave_one_out(self, units: list[int], rows: np.ndarray) -> np.ndarray:
        """Return the metric's value with each unit left out in turn.

        `rows` is a mask, and `units` has the number of the unit of each row that it selects.
        """
        sums = self.sums.sum() - np.bincount(units, self.sums[rows])
        weights = self.weights.sum() - np.bincount(units, self.weights[rows])
        return self._ratio(sums, weights)

    def _ratio(self, sums: Any, weights: Any) -> Any:
        with np.errstate(all="ignore"):
            ratio = sums / weights
            return np.exp(ratio) if self.logarithmic else ratio


def standard_error(rows: Sequence[Sequence[float]]) -> float:
    """Return the standard error of sum(totals) / sum(counts), from each row's (total, count).

    It is NaN for fewer than two rows. A row whose count is 0 is left out.
    """
    counted = [(total, count) for total, count in rows if count]
    if len(counted) < 2:
        return math.nan
    totals, counts = np.array(counted, float).T
    with np.errstate(all="ignore"):
        # The delta method: a ratio varies as its rows' residuals do, over the mean count.
        residuals = totals - counts * totals.sum() / counts.sum()
        return float(np.std(residuals, ddof=1) / counts.mean() / len(totals) ** 0.5)


class Interval(NamedTuple):
    """The 95% interval of a change, and the change's p-value if the truth is that there is none."""

    low: float
    high: float
    p_value: float


def comparable(*models: Scores) -> list[Scores]:
    """Return each model's scores on only what was rated for all of them, by the same rewards."""
    all_terms = [scores.terms for scores in models if scores.terms is not None]
    if not all_terms:
        rated = np.all([scores.weights > 0 for scores in models], axis=0)
        return [scores.only(rated) for scores in models]

    # A total that lacks a term is no match for one that has it, so such a sample is dropped whole.
    missing = [np.isnan(terms) for terms in all_terms]
    same_rewards = np.all([each == missing[0] for each in missing], axis=(0, 3))  # [rows, samples]
    kept = [np.where(same_rewards[..., None], terms, np.nan) for terms in all_terms]
    return [Scores.of_terms(terms, lower_is_better=models[0].lower_is_better) for terms in kept]


def compare(before: Scores, after: Scores, units: Sequence[Hashable]) -> Interval | None:
    """Return the interval of after - before on what both were rated on, or None if there is none.

    `units` names the unit of each row. Rows of one unit, such as the pairs of one prompt, rise and
    fall together, and so count as one observation.

    A model could gain merely by going unrated where it would be wrong. So if any score was lost, a
    gain must also hold with every missing score taken as the worst that was seen.
    """
    rated_before, rated_after = comparable(before, after)
    interval = _paired_interval(rated_before, rated_after, units)
    if interval is None or before.terms is None or after.terms is None:
        return interval

    lower_is_better = before.lower_is_better
    lost = np.isnan(after.terms) & ~np.isnan(before.terms)
    if not lost.any() or not _is_gain(interval, lower_is_better):
        return interval

    filled_before, filled_after = _fill_with_worst(before.terms, after.terms, lower_is_better)
    pessimistic = _paired_interval(filled_before, filled_after, units)
    if pessimistic is None or not _is_gain(pessimistic, lower_is_better):
        return interval._replace(p_value=1.0)
    return interval._replace(p_value=max(interval.p_value, pessimistic.p_value))


def _is_gain(change: Interval, lower_is_better: bool) -> bool:
    return change.high < 0 if lower_is_better else change.low > 0


def _fill_with_worst(before: np.ndarray, after: np.ndarray, lower_is_better: bool) -> list[Scores]:
    """Return both models' scores, with each missing term set to the worst that its reward gave."""
    both = np.concatenate([before, after], axis=1)
    worse_of = np.fmax if lower_is_better else np.fmin
    worst = worse_of.reduce(both, axis=(0, 1))
    # A reward that never rates a row does not apply to it, and so nothing is missing there.
    never_rated = np.isnan(both).all(axis=1, keepdims=True)
    fill = np.where(never_rated, np.nan, worst)
    return [Scores.of_terms(np.where(np.isnan(terms), fill, terms)) for terms in (before, after)]


def _paired_interval(before: Scores, after: Scores, units: Sequence[Hashable]) -> Interval | None:
    """Return the paired t interval of after - before, or None where the rows cannot give one.

    The two must be rated on the same rows, as `comparable` leaves them.
    """
    rated = before.weights > 0
    unit_numbers: dict[Hashable, int] = {}
    unit_of_row = []
    for unit, is_rated in zip(units, rated, strict=True):
        if is_rated:
            unit_of_row.append(unit_numbers.setdefault(unit, len(unit_numbers)))

    unit_count = len(unit_numbers)
    change = after.figure - before.figure
    if unit_count < 2 or not math.isfinite(change):
        return None

    # A perplexity is no mean of rows, so a row has no difference of its own. The jackknife gives
    # each unit a pseudo-value, which for a plain mean of rows is just that row's difference.
    left_out = after.leave_one_out(unit_of_row, rated) - before.leave_one_out(unit_of_row, rated)
    if not np.isfinite(left_out).all():
        return None
    differences = change + (unit_count - 1) * (left_out.mean() - left_out)

    imagined = [] if before.logarithmic else _imagined_win_and_loss(before, after, differences)
    differences = np.append(differences, imagined)

    # Kish's effective sample size: units of uneven size count as fewer.
    sizes = np.bincount(unit_of_row, (before.weights + after.weights)[rated])
    effective_count = int(sizes.sum() ** 2 / (sizes**2).sum() + 1e-6)
    freedom = max(effective_count - 1, 1) + len(imagined)

    centre = float(differences.mean())
    error = float(differences.std(ddof=1)) / math.sqrt(len(differences))
    half_width = t_quantile(freedom) * error
    p_value = t_tails(centre / error, freedom) if error else 0.0

    # The imagined rows pull the centre towards 0, and the interval must still hold the change.
    low = min(centre - half_width, change)
    high = max(centre + half_width, change)
    if low <= 0 <= high:  # an interval that holds 0 never gives a verdict
        p_value = max(p_value, 2 * LEVEL)
    return Interval(low, high, p_value)


def _imagined_win_and_loss(before: Scores, after: Scores, differences: np.ndarray) -> list[float]:
    """Return two more differences if the scores take few values, as pass or fail does.

    A small sample of such scores often shows no loss at all, and its spread alone would claim a
    certainty that it lacks. This is Bonett and Price's adjustment for paired proportions, at the
    scores' own scale.
    """
    values = np.concatenate([_rated_values(before), _rated_values(after)])
    if _has_few_values(values):
        largest_move = 0.0
    elif _has_few_values(differences):
        # Scores that vary widely from row to row say nothing of how far one row may move.
        largest_move = float(np.abs(differences).max().round(9))
    else:
        return []
    width = largest_move or float(np.ptp(values)) or 1.0
    return [-width, width]


def _rated_values(scores: Scores) -> np.ndarray:
    rated = scores.weights > 0
    return scores.sums[rated] / scores.weights[rated]


def _has_few_values(values: np.ndarray) -> bool:
    return len(np.unique(values.round(9))) <= len(values) / 2


def significant(p_values: Sequence[float]) -> list[bool]:
    """Return which of several tests pass, such that the chance of any false one is `LEVEL`.

    This is Holm's step-down procedure (1979).
    """
    passed = [False] * len(p_values)
    for rank, index in enumerate(np.argsort(p_values, kind="stable")):
        if p_values[index] > LEVEL / (len(p_values) - rank):
            break
        passed[index] = True
    return passed


def t_tails(t: float, freedom: int) -> float:
    """Return the chance that Student's t, with `freedom` degrees, is further from 0 than `t`.

    For whole degrees of freedom the distribution is a finite series, with one form for odd degrees
    and one for even.
    """
    angle = math.atan(abs(t) / math.sqrt(freedom))
    odd = freedom % 2 == 1
    if freedom == 1:
        series = 0.0
    else:
        steps = np.arange(3 if odd else 2, freedom - 1, 2)
        series = 1 + np.cumprod((steps - 1) / steps * math.cos(angle) ** 2).sum()

    sine = math.sin(angle)
    inside = 2 / math.pi * (angle + sine * math.cos(angle) * series) if odd else sine * series
    return max(1 - float(inside), 0.0)


@functools.cache
def t_quantile(freedom: int) -> float:
    """Return the 97.5% point of Student's t, found by bisection."""
    low = 0.0
    high = 13.0  # the point is furthest out, at 12.7, for one degree of freedom
    while high - low > 1e-9:
        middle = (low + high) / 2
        if t_tails(middle, freedom) > LEVEL:
            low = middle
        else:
            high = middle
    return high
