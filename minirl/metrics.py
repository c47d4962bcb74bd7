"""Numbers by name, and how those of several batches are pooled."""

from collections import defaultdict
from collections.abc import Iterable

Metrics = dict[str, float]


class Mean(float):
    """A mean that knows how many values it is of. Arithmetic on it gives a plain number."""

    count: float

    def __new__(cls, value: float, count: float = 1) -> "Mean":
        mean = super().__new__(cls, value)
        mean.count = float(count)
        return mean


def pooled(batches: Iterable[tuple[int, Metrics]]) -> Metrics:
    """The metrics of all rows, from each batch's number of rows and metrics. A plain number is a mean over rows."""
    sums: dict[str, float] = defaultdict(float)
    counts: dict[str, float] = defaultdict(float)
    every = list(batches)
    for rows, metrics in every:
        for name, value in metrics.items():
            sums[name] += float(value) * getattr(value, "count", rows)
            counts[name] += getattr(value, "count", 0)
    total = sum(rows for rows, _ in every)
    return {
        name: float(every[0][1][name]) if len(every) == 1 else x / (counts[name] or total) for name, x in sums.items()
    }
