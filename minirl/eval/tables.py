"""Whether a model got better, and which of several runs is best.

`records` turns two models' scores into one record for each set and metric, which is what
evaluation.json holds. The table of one run and the ranking of several are views of those records.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from rich.table import Table

from minirl import console
from minirl.config.job import AGENT_REWARD
from minirl.config.settings import OWN_SET
from minirl.eval.statistics import Interval, Scores, comparable, compare, significant

Record = dict[str, Any]

BETTER = "better"
WORSE = "worse"
UNCLEAR = "no clear difference"
UNRATED = "unrated"  # the metric for the share of completions that have no score

_RESULT_HEADINGS = ("n", "before", "after", "change", "95% interval", "verdict")
HEADINGS = ("set", "metric", *_RESULT_HEADINGS)
RANKING_HEADINGS = (
    "set",
    "metric",
    "rank",
    "run",
    *_RESULT_HEADINGS,
    "against the first",
    "got worse on",
)
_TEXT_COLUMNS = {"run", "set", "metric", "reward", "verdict", "against the first", "got worse on"}
_VERDICT_COLOURS = {BETTER: "green", WORSE: "red"}
_MANY_CUT = 0.1  # the share of cut-off replies that is worth a footnote


@dataclass(frozen=True)
class Measured:
    """One model's scores on one set."""

    units: Sequence[Hashable]  # each row's unit: rows that share one count as one observation
    metrics: Mapping[str, Scores]
    identity: Mapping[str, Any]  # all that two runs must share to be ranked together, by name
    left_out: int = 0  # the rows that were left out, since they were trained on
    cut: float = 0.0  # the share of the sampled replies that ran out of tokens


# The records of one run


def records(
    run: str,
    before: Mapping[str, Measured],
    after: Mapping[str, Measured] | None,
    chosen: int | None = None,
) -> list[Record]:
    """Return a record for each set and metric, with both values, the interval and the verdict.

    Without `after` nothing was trained, and so the change is known to be 0. `chosen` is the step
    that `after` is of, if it was picked as the best on the run's own held-out rows.
    """
    table = []
    changes = []
    for set_name, start in before.items():
        end = after[set_name] if after else start
        notes = _notes(start, end, chosen if set_name == OWN_SET else None)
        for metric, first in start.metrics.items():
            last = end.metrics[metric]
            if _is_uninformative(metric, first, last):
                continue
            interval = compare(first, last, start.units) if after else Interval(0.0, 0.0, 1.0)
            record: Record = {"run": run, "set": set_name, "metric": metric}
            record |= _figures(first, last, interval)
            if notes:
                record["notes"] = notes
            table.append(record)
            changes.append((first, interval))

    for record, verdict in zip(table, _verdicts(changes), strict=True):
        record["verdict"] = verdict
    return table


def _figures(before: Scores, after: Scores, interval: Interval | None) -> Record:
    """Return a record's numbers, over the rows on which both models were rated."""
    before, after = comparable(before, after)
    return {
        "n": int((before.weights > 0).sum()),
        "before": _finite_or_none(before.figure),
        "after": _finite_or_none(after.figure),
        "low": None if interval is None else interval.low,
        "high": None if interval is None else interval.high,
    }


def _finite_or_none(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _is_uninformative(metric: str, before: Scores, after: Scores) -> bool:
    """Return whether `metric` is not worth a line, as a share of unrated completions may be."""
    parts = metric.removeprefix("greedy/").split("/")
    if parts[-1] == AGENT_REWARD and math.isnan(before.figure) and math.isnan(after.figure):
        return True  # the agent leaves the scoring to `rewards`
    if parts[0] != UNRATED or (before.sums != after.sums).any():
        return False
    # One reward may leave the same rows unrated all along, as where it is for one task of several.
    # Completions that no reward rates are worth a line even then.
    is_of_one_reward = parts[-1] != UNRATED
    return is_of_one_reward or not before.sums.any()


def _notes(start: Measured, end: Measured, chosen: int | None) -> list[str]:
    """Return what qualifies all of one set's figures."""
    notes = []
    if start.left_out:
        notes.append(f"{start.left_out:,} rows are left out, since their prompts were trained on")
    if max(start.cut, end.cut) >= _MANY_CUT:
        shares = f"{start.cut:.0%} of replies"
        if end is not start:
            shares += f" before and {end.cut:.0%} after"
        notes.append(f"{shares} were cut off by rollout.max_new_tokens")
    if chosen is not None:
        choice = f"step {chosen} was chosen as the best on these rows"
        notes.append(f"{choice}, which flatters its figures")
    return notes


def _verdicts(changes: Sequence[tuple[Scores, Interval | None]]) -> list[str]:
    """Return the verdicts of one table's lines, corrected for the number of lines.

    A line that repeats another, as a set's only reward repeats the total, is not another test.
    """
    intervals = [interval for _, interval in changes if interval is not None]
    distinct = list(dict.fromkeys(intervals))
    passed = significant([interval.p_value for interval in distinct])
    is_clear = dict(zip(distinct, passed, strict=True))

    verdicts = []
    for scores, interval in changes:
        if interval is None or not is_clear[interval]:
            verdicts.append(UNCLEAR)
        elif interval.low > 0:
            verdicts.append(WORSE if scores.lower_is_better else BETTER)
        else:
            verdicts.append(BETTER if scores.lower_is_better else WORSE)
    return verdicts


# Records as text


def number(value: float | None, sign: str = "") -> str:
    """Return `value` as a table shows it. With `sign="+"`, a positive value has its sign too."""
    if value is None:
        return "n/a"
    if 1000 <= abs(value) < 1e7:  # three digits would hide the change in a large perplexity
        return format(value, sign + ".1f")
    if value == 0 or 0.01 <= abs(value) < 1000:
        return format(value, sign + ".3f")
    return format(value, sign + ".3g")


def cells(record: Record) -> list[str]:
    """Return a record's cells, under `HEADINGS`."""
    return [record["set"], record["metric"], *_result_cells(record)]


def _result_cells(record: Record) -> list[str]:
    before = record["before"]
    after = record["after"]
    change = None if before is None or after is None else after - before
    interval = "n/a"
    if record["low"] is not None:
        interval = f"{number(record['low'], '+')} to {number(record['high'], '+')}"
    figures = [number(before), number(after), number(change, "+")]
    return [str(record["n"]), *figures, interval, record["verdict"]]


def shown(table: Sequence[Record]) -> list[Record]:
    """Return the records without that of a set's only reward, where it repeats the total."""

    def key_of_total(record: Record) -> tuple[str, str, str]:
        return record["run"], record["set"], record["metric"].rpartition("/")[0]

    results = {}
    for record in table:
        results[record["run"], record["set"], record["metric"]] = _result_cells(record)
    part_counts = Counter(map(key_of_total, table))

    kept = []
    for record in table:
        total = key_of_total(record)
        repeats_total = part_counts[total] == 1 and results.get(total) == _result_cells(record)
        if not repeats_total:
            kept.append(record)
    return kept


def footnotes(table: Sequence[Record]) -> list[str]:
    """Return what a reader of the table has to know besides its figures."""
    several_runs = len({record["run"] for record in table}) > 1
    lines = []
    for record in table:
        where = f"{record['run']}, {record['set']}" if several_runs else record["set"]
        lines += [f"{where}: {note}" for note in record.get("notes", ())]
    if any(map(_only_looks_clear, table)):
        reason = "verdicts allow for the other lines and for lost scores"
        lines.append(f"an interval without 0 is not enough, since {reason}")
    return list(dict.fromkeys(lines))


def _only_looks_clear(record: Record) -> bool:
    """Return whether a record has no verdict although its interval excludes 0."""
    excludes_zero = record["low"] is not None and record["low"] * record["high"] > 0
    return excludes_zero and record["verdict"] == UNCLEAR


def show(table: Sequence[Record]) -> None:
    """Print one run's table and its footnotes."""
    print_table(HEADINGS, map(cells, shown(table)))
    show_footnotes(table)


def show_footnotes(table: Sequence[Record]) -> None:
    for line in footnotes(table):
        console.show(line, "yellow")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table at its full width, whatever the terminal's, so that no figure is cut."""
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, justify="left" if heading in _TEXT_COLUMNS else "right")
    for row in rows:
        table.add_row(*[console.plain(cell, _VERDICT_COLOURS.get(cell, "")) for cell in row])
    unlimited = console.out.options.update_width(10_000)
    table.width = console.out.measure(table, options=unlimited).maximum
    console.out.print(table, crop=False)


# The ranking of several runs

_FinalScores = Mapping[str, Mapping[str, Measured]]  # of each run's trained model, by run and set
_Conditions = frozenset[tuple[str, str]]  # how a run was measured, as (aspect, its value as text)


def ranking(table: Sequence[Record], final: _FinalScores) -> list[list[str]]:
    """Return rows under `RANKING_HEADINGS`: the runs in order, each compared with the first.

    `table` has the records of all the runs, and `final` the scores of each run's trained model, by
    set. Runs are ranked together only where they were measured in the same way, and a warning names
    what differs.
    """
    rows = []  # each as (record, rank, whether it is the first of its group)
    leads = []  # for each row, the first run's lead over it
    for group in _comparable_groups(table, final):
        measured = [final[record["run"]][record["set"]] for record in group]
        scores = [each.metrics[group[0]["metric"]] for each in measured]
        keys = [_sort_key(each) for each in comparable(*scores)]
        order = sorted(range(len(group)), key=keys.__getitem__)
        first = order[0]
        for index in order:
            runs_ahead = sum(key < keys[index] for key in keys)  # so that ties share a rank
            rank = str(runs_ahead + 1) if len(group) > 1 else "-"
            lead = None
            if index != first:
                lead = compare(scores[index], scores[first], measured[index].units)
            rows.append((group[index], rank, index == first))
            leads.append((scores[index], lead))

    # The verdicts are on the first run's lead, and each row shows its own side of that.
    opposite = {BETTER: WORSE, WORSE: BETTER, UNCLEAR: UNCLEAR}
    lines = []
    for (record, rank, is_first), verdict in zip(rows, _verdicts(leads), strict=True):
        names = [record["set"], record["metric"], rank, record["run"]]
        against_first = "" if is_first else opposite[verdict]
        regressions = _regressions(table, record["run"])
        lines.append([*names, *_result_cells(record), against_first, regressions])
    return lines


def _comparable_groups(table: Sequence[Record], final: _FinalScores) -> list[list[Record]]:
    """Return the records in groups of one set, one metric and one way of measuring it."""
    # A line that is shown for any run is ranked for all of them.
    wanted = {(record["set"], record["metric"]) for record in shown(table)}
    by_line: dict[tuple[str, str], dict[_Conditions, list[Record]]] = {}
    for record in table:
        line = (record["set"], record["metric"])
        if line in wanted:
            conditions = _conditions(final[record["run"]][record["set"]], record["metric"])
            by_conditions = by_line.setdefault(line, {})
            by_conditions.setdefault(conditions, []).append(record)

    groups: list[list[Record]] = []
    differing: dict[str, set[str]] = {}  # the aspects in which the runs differ, by set
    for (set_name, _), by_conditions in by_line.items():
        groups += by_conditions.values()
        aspects = differing.setdefault(set_name, set())
        first, *others = by_conditions
        for other in others:
            aspects.update(aspect for aspect, _ in first ^ other)

    for set_name, aspects in differing.items():
        if aspects:
            _warn_of_differences(set_name, aspects)
    return groups


def _conditions(measured: Measured, metric: str) -> _Conditions:
    """Return all that another run must share with this one for the two to be ranked on `metric`."""
    scores = measured.metrics[metric]
    # A perplexity is per token, so it compares only models that split the text alike.
    tokens = scores.weights.tobytes().hex() if scores.logarithmic else None
    aspects = {**measured.identity, "tokens": tokens}
    return frozenset((aspect, repr(value)) for aspect, value in aspects.items())


def _warn_of_differences(set_name: str, aspects: set[str]) -> None:
    # Where the rows differ, so does much that follows from them, which is not worth naming.
    what = "rows" if "rows" in aspects else " and ".join(sorted(aspects))
    text = f"on {set_name} the runs differ in their {what}, and only those that agree are ranked"
    if "rows" in aspects and set_name == OWN_SET:
        advice = "give all the same ones, as data.eval_path=FILE"
        text += f". Another seed holds out other rows: {advice}"
    console.warn(text)


def _sort_key(scores: Scores) -> float:
    """Return a number that is lowest for the best model. One with no value comes last."""
    if np.isnan(scores.figure):
        return np.inf
    return scores.figure if scores.lower_is_better else -scores.figure


def _regressions(table: Sequence[Record], run: str) -> str:
    """Return the metrics on which a run is clearly worse than its start, as one cell.

    Every row of the run has it, since a good rank on one metric must not hide a loss on another.
    """
    names = []
    for record in shown(table):
        if record["run"] == run and record["verdict"] == WORSE:
            prefix = "" if record["set"] == OWN_SET else f"{record['set']}/"
            names.append(prefix + record["metric"])
    return ", ".join(names)
