"""Whether a model got better: the records of an evaluation, and the table that is made of them."""

import math
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rich.table import Table

from minirl import console
from minirl.config.settings import OWN_SET
from minirl.eval.statistics import Interval, Scores, comparable, compare, significant


def _one_line(text: object) -> str:
    return re.sub(r"[\n\u2028\u2029]", lambda match: ascii(match[0])[1:-1], console.escaped(str(text)))


def escaped(text: object) -> str:
    """An underscore inside a word starts no emphasis. Addresses would become links."""
    return re.sub(
        r"[\\|*<>\[\]`&~$#]|@(?!\d+\b)|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", r"\\\g<0>", _one_line(text)
    )


def code(text: object) -> str:
    line = _one_line(text)
    fence = "`" * (max(map(len, re.findall("`+", line)), default=0) + 1)
    return f"{fence} {line} {fence}" if "`" in line else f"{fence}{line}{fence}"


Record = dict[str, Any]
HEADINGS = ("set", "metric", "n", "before", "after", "change", "95% interval", "verdict")
_WORDS = {"run", "set", "metric", "reward", "verdict", "against the first", "got worse on"}  # columns without numbers
BETTER, WORSE, UNCLEAR = "better", "worse", "no clear difference"
UNRATED = "unrated"  # the metric for the share of completions that have no score
_MANY_CUT = 0.1


@dataclass(frozen=True)
class Measured:
    """One model on one set."""

    units: Sequence[Hashable]  # of each row
    metrics: Mapping[str, Scores]
    identity: Mapping[str, Any]  # all that two runs must share for their figures to be compared, by name
    left_out: int = 0  # rows that were trained on
    cut: float = 0.0  # the share of the sampled replies that ran out of tokens


def records(
    run: str, before: Mapping[str, Measured], after: Mapping[str, Measured] | None, chosen: int | None = None
) -> list[Record]:
    """One for each set and metric. Without `after` nothing was trained, and so the change is known to be 0.

    `chosen` is the step that `after` is of, if it was picked as the best on the run's own held-out rows.
    """
    found, changes = [], []
    for name, start in before.items():
        end = after[name] if after else start
        notes = _notes(start, end, chosen if name == OWN_SET else None)
        for metric, scores in start.metrics.items():
            if _says_nothing(metric, scores, end.metrics[metric]):
                continue
            first, last = comparable(scores, end.metrics[metric])
            interval = compare(scores, end.metrics[metric], start.units) if after else Interval(0.0, 0.0, 1.0)
            changes.append((scores, interval))
            record: Record = {"run": run, "set": name, "metric": metric, "n": int((first.weights > 0).sum())}
            record |= {"before": _finite(first.figure), "after": _finite(last.figure)}
            record |= {"low": interval and interval.low, "high": interval and interval.high}
            found.append(record | ({"notes": notes} if notes else {}))
    return [record | {"verdict": verdict} for record, verdict in zip(found, judged(changes), strict=True)]


def _says_nothing(metric: str, before: Scores, after: Scores) -> bool:
    """A reward may leave the same rows unrated all along, as where it is for one task of several."""
    *_, last = parts = metric.removeprefix("greedy/").split("/")
    if parts[0] != UNRATED:
        return False
    return bool((before.sums == after.sums).all()) and (last != UNRATED or not before.sums.any())


def _notes(start: Measured, end: Measured, chosen: int | None) -> list[str]:
    notes = []
    if start.left_out:
        notes.append(f"{start.left_out:,} rows are left out, since their prompts were trained on")
    if max(start.cut, end.cut) >= _MANY_CUT:
        shares = (
            f"{start.cut:.0%} of replies"
            if start is end
            else f"{start.cut:.0%} of replies before and {end.cut:.0%} after"
        )
        notes.append(f"{shares} were cut off by rollout.max_new_tokens")
    if chosen is not None:
        notes.append(f"step {chosen} was chosen as the best on these rows, which flatters its figures")
    return notes


def _finite(figure: float) -> float | None:
    return figure if math.isfinite(figure) else None


def judged(changes: Sequence[tuple[Scores, Interval | None]]) -> list[str]:
    """Return the verdicts of one table, which are corrected for their number. A line that repeats another is one."""
    distinct = list(dict.fromkeys(interval for _, interval in changes if interval))
    clear = dict(zip(distinct, significant([interval.p_value for interval in distinct]), strict=True))
    return [
        UNCLEAR
        if not (interval and clear[interval])
        else BETTER
        if (interval.low > 0) != scores.lower_is_better
        else WORSE
        for scores, interval in changes
    ]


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


def footnotes(found: Sequence[Record]) -> list[str]:
    """Return what a reader of the table has to know besides."""
    several = len({record["run"] for record in found}) > 1
    lines = [f"{r['run']}, " * several + f"{r['set']}: {note}" for r in found for note in r.get("notes", ())]
    if any(r["verdict"] == UNCLEAR and r["low"] is not None and r["low"] * r["high"] > 0 for r in found):
        lines.append(
            "an interval without 0 is not enough, since verdicts allow for the other lines and for lost scores"
        )
    return list(dict.fromkeys(lines))


def show_footnotes(found: Sequence[Record]) -> None:
    for line in footnotes(found):
        console.show(line, "yellow")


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
    show_footnotes(found)


def markdown(found: Sequence[Record]) -> str:
    rows = [HEADINGS, *map(cells, shown(found))]
    lines = ["| " + " | ".join(map(escaped, row)) + " |" for row in rows]
    notes = [f"\n- {escaped(line)}" for line in footnotes(found)]
    return "\n".join([lines[0], "|---" * len(HEADINGS) + "|", *lines[1:], *notes])
