"""Whether a model got better: the records of an evaluation, and the table that is made of them."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rich.table import Table

from minirl.core import console
from minirl.core.intervals import Scores, paired_interval, rows_scored
from minirl.outputs.markdown import escaped

Record = dict[str, Any]
HEADINGS = ("set", "metric", "n", "before", "after", "change", "95% interval", "verdict")
_WORDS = {"run", "set", "metric", "reward", "verdict", "against the first"}  # the columns that hold no numbers
BETTER, WORSE, UNCLEAR = "better", "worse", "no clear difference"


@dataclass(frozen=True)
class Measured:
    """One model on one set."""

    units: Sequence[Hashable]  # of each row
    metrics: Mapping[str, Scores]
    identity: Mapping[str, Any]  # all that two runs must share for their figures to be compared, by name


def records(run: str, before: Mapping[str, Measured], after: Mapping[str, Measured] | None) -> list[Record]:
    """One for each set and metric. Without `after` nothing was trained, and so the change is known to be 0."""
    found = []
    for name, start in before.items():
        for metric, first in start.metrics.items():
            last = after[name].metrics[metric] if after else first
            low, high = (paired_interval(first, last, start.units) if after else (0.0, 0.0)) or (None, None)
            figures = {"before": _finite(first.figure), "after": _finite(last.figure), "low": low, "high": high}
            record = {"run": run, "set": name, "metric": metric, "n": int(rows_scored(first, last).sum())} | figures
            found.append(record | {"verdict": verdict(first, low, high)})
    return found


def _finite(figure: float) -> float | None:
    return figure if math.isfinite(figure) else None


def verdict(scores: Scores, low: float | None, high: float | None) -> str:
    if low is None or high is None or low <= 0 <= high:
        return UNCLEAR
    return BETTER if (low > 0) != scores.lower_is_better else WORSE


def number(value: float | None, sign: str = "") -> str:
    if value is None:
        return "n/a"
    if 1000 <= abs(value) < 1e7:
        return format(value, sign + ".1f")
    return format(value, sign + (".3f" if value == 0 or 0.01 <= abs(value) < 1000 else ".3g"))


def cells(record: Record) -> list[str]:
    """Under `HEADINGS`."""
    before, after, low, high = (record[key] for key in ("before", "after", "low", "high"))
    change = number(None if before is None or after is None else after - before, "+")
    interval = "n/a" if low is None else f"{number(low, '+')} to {number(high, '+')}"
    named = [record["set"], record["metric"], str(record["n"])]
    return [*named, number(before), number(after), change, interval, record["verdict"]]


def shown(found: Sequence[Record]) -> list[Record]:
    """Without the row of a set's only reward, where that repeats the total."""

    def place(record: Record, *, parent: bool) -> tuple:
        return record["run"], record["set"], record["metric"].rpartition("/")[0] if parent else record["metric"]

    figures = {place(record, parent=False): cells(record)[2:] for record in found}
    parts = Counter(place(record, parent=True) for record in found)
    return [r for r in found if parts[total := place(r, parent=True)] > 1 or figures.get(total) != cells(r)[2:]]


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """At its full width, whatever the terminal's, so that no figure is cut."""
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, justify="left" if heading in _WORDS else "right")
    for row in rows:
        table.add_row(*(console.plain(cell, {BETTER: "green", WORSE: "red"}.get(cell, "")) for cell in row))
    table.width = console.out.measure(table, options=console.out.options.update_width(10_000)).maximum
    console.out.print(table, crop=False)


def show(found: Sequence[Record]) -> None:
    print_table(HEADINGS, map(cells, shown(found)))


def markdown(found: Sequence[Record]) -> str:
    rows = [HEADINGS, *map(cells, shown(found))]
    lines = ["| " + " | ".join(map(escaped, row)) + " |" for row in rows]
    return "\n".join([lines[0], "|---" * len(HEADINGS) + "|", *lines[1:]])
