"""Metrics, which are numbers by name: their standard names, and how several batches' are pooled."""

from collections import defaultdict
from collections.abc import Sequence

Metrics = dict[str, float]

# The names that mean the same under every recipe. The terminal, the report and the warnings go by
# them, so a recipe gets those by logging these names. Its others are listed in its `Uses`.
_LOGGED_BY_MINIRL = [
    "step",
    "lr",
    "loss",
    "loss_scale",
    "grad_norm",
    "skipped",
    "step_seconds",
    "tokens_per_second",
    "peak_memory_gb",
    "reward",
    "completion_length",
    "cut_fraction",
    "fork_fraction",
    "unrated_fraction",
    "resampled_groups",
    "experts/evenness",
    "experts/busiest",
]
_LOGGED_BY_RECIPES = [
    "kl",
    "teacher_kl",
    "entropy",
    "perplexity",
    "sampler_gap",
    "equal_group_fraction",
    "rewards/accuracies",
    "rewards/margins",
    "rewards/chosen",
    "rewards/rejected",
    "logps/chosen",
    "logps/rejected",
    "reference_logps/chosen",
]
STANDARD_METRICS = frozenset(_LOGGED_BY_MINIRL + _LOGGED_BY_RECIPES)


def is_standard(name: str) -> bool:
    return name in STANDARD_METRICS or name.startswith(("eval/", "time/", "reward_varies/"))


class Mean(float):
    """A mean that knows how many values it is of. Arithmetic on it gives a plain number.

    In an evaluation it also has each row's sum and count, from which its standard error follows.
    """

    count: float
    rows: Sequence[Sequence[float]]

    def __new__(cls, value: float, count: float = 1, rows: Sequence[Sequence[float]] = ()) -> "Mean":
        mean = super().__new__(cls, value)
        mean.count = float(count)
        mean.rows = rows
        return mean


def pooled(batches: Sequence[tuple[int, Metrics]]) -> Metrics:
    """Return the metrics of all rows, given each batch's number of rows and its metrics.

    A `Mean` is weighted by its count. A plain number is taken for a mean over its batch's rows.
    """
    if len(batches) == 1:
        return {name: float(value) for name, value in batches[0][1].items()}
    sums: dict[str, float] = defaultdict(float)
    counts: dict[str, float] = defaultdict(float)
    for rows, metrics in batches:
        for name, value in metrics.items():
            if isinstance(value, Mean):
                sums[name] += float(value) * value.count
                counts[name] += value.count
            else:
                sums[name] += float(value) * rows
    all_rows = sum(rows for rows, _ in batches)
    return {name: total / (counts[name] or all_rows) for name, total in sums.items()}
