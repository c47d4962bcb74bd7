"""The difference between two models on the same rows, with its 95% interval."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

_Z = 1.959963984540054  # 2.5% of a standard normal lies above


@dataclass(frozen=True)
class Scores:
    """One model's figure, row by row. The figure is sum(sums) / sum(weights), and a row of weight 0 has no say."""

    sums: np.ndarray
    weights: np.ndarray
    logarithmic: bool = False  # the figure is the exponential of that ratio, as a perplexity is
    lower_is_better: bool = False

    @classmethod
    def of(cls, values: ArrayLike, *, lower_is_better: bool = False) -> "Scores":
        """Rows that count equally. NaN marks a row to which the figure does not apply."""
        values = np.asarray(values, float)
        applies = ~np.isnan(values)
        return cls(np.where(applies, values, 0), applies.astype(float), lower_is_better=lower_is_better)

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


def t_quantile(freedom: int) -> float:
    """The 97.5% point of Student's t: exact for 1 and 2 degrees of freedom, and then by Fisher's series."""
    if freedom <= 2:
        return math.tan(0.475 * math.pi) if freedom == 1 else 0.95 * math.sqrt(2 / (1 - 0.95**2))
    z, square = _Z, _Z**2
    terms = (
        (square + 1) / 4,
        (5 * square**2 + 16 * square + 3) / 96,
        (3 * square**3 + 19 * square**2 + 17 * square - 15) / 384,
        (79 * square**4 + 776 * square**3 + 1482 * square**2 - 1920 * square - 945) / 92160,
    )
    return z * (1 + sum(term / freedom**power for power, term in enumerate(terms, 1)))


def rows_scored(before: Scores, after: Scores) -> np.ndarray:
    return (before.weights > 0) | (after.weights > 0)


def paired_interval(before: Scores, after: Scores, units: Sequence[Hashable]) -> tuple[float, float] | None:
    """A paired t interval for after - before, or None where the rows cannot give one.

    Rows of one unit, such as the pairs of one prompt, rise and fall together, and so count as one observation.
    """
    scored, difference = rows_scored(before, after), after.figure - before.figure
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
    half = t_quantile(max(effective - 1, 1) + len(unseen)) * differences.std(ddof=1) / math.sqrt(len(differences))
    centre = differences.mean()
    return float(min(centre - half, difference)), float(max(centre + half, difference))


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
