"""Several runs in order of their figures, each compared with the first."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from minirl import console
from minirl.config.settings import OWN_SET
from minirl.eval import tables
from minirl.eval.statistics import Scores, comparable, compare
from minirl.eval.tables import Measured, Record

HEADINGS = ("set", "metric", "rank", "run", *tables.HEADINGS[2:], "against the first", "got worse on")


def rows(found: Sequence[Record], final: Mapping[str, Mapping[str, Measured]]) -> Iterator[list[str]]:
    """`final` has each run's trained model, by set. Runs are ranked only where they were measured in the same way."""

    def scores(record: Record) -> Scores:
        return final[record["run"]][record["set"]].metrics[record["metric"]]

    def identity(record: Record) -> tuple[tuple[str, str], ...]:
        tokens = scores(record).weights.tobytes().hex() if scores(record).logarithmic else None
        aspects = {**final[record["run"]][record["set"]].identity, "tokens": tokens}
        return tuple((aspect, repr(value)) for aspect, value in aspects.items())

    wanted = {(record["set"], record["metric"]) for record in tables.shown(found)}
    contests: dict[tuple[str, str], dict[tuple, list[Record]]] = defaultdict(lambda: defaultdict(list))
    for record in (record for record in found if (record["set"], record["metric"]) in wanted):
        contests[record["set"], record["metric"]][identity(record)].append(record)
    differing: dict[str, set[str]] = defaultdict(set)
    for (name, _), (one, *others) in contests.items():
        differing[name] |= {aspect for other in others for aspect, _ in set(one) ^ set(other)}
    for name, aspects in ((name, aspects) for name, aspects in differing.items() if aspects):
        advice = ". Another seed holds out other rows: give all the same ones, as data.eval_path=FILE"
        console.warn(
            f"on {name} the runs differ in their {' and '.join(['rows'] if 'rows' in aspects else sorted(aspects))}, "
            f"and only those that agree are ranked{advice * ('rows' in aspects and name == OWN_SET)}"
        )
    lines, changes = [], []
    for league in (league for leagues in contests.values() for league in leagues.values()):
        standings = [_standing(each) for each in comparable(*map(scores, league))]
        first = league[int(np.argmin(standings))]
        for standing, record in sorted(zip(standings, league, strict=True), key=lambda pair: pair[0]):
            units = final[record["run"]][record["set"]].units
            changes.append((scores(record), None if record is first else compare(scores(record), scores(first), units)))
            rank = str(1 + sum(other < standing for other in standings)) if len(league) > 1 else "-"
            name, metric, *figures = tables.cells(record)
            lines.append(
                ([name, metric, rank, record["run"], *figures], record is first, _losses(found, record["run"]))
            )
    seen_from_below = {tables.BETTER: tables.WORSE, tables.WORSE: tables.BETTER}
    for (cells, is_first, losses), verdict in zip(lines, tables.judged(changes), strict=True):
        yield [*cells, "" if is_first else seen_from_below.get(verdict, verdict), losses]


def _losses(found: Sequence[Record], run: str) -> str:
    """Return the metrics on which a run is clearly worse than its start, which a good rank on another must not hide."""
    worse = [record for record in tables.shown(found) if (record["run"], record["verdict"]) == (run, tables.WORSE)]
    return ", ".join(r["metric"] if r["set"] == OWN_SET else f"{r['set']}/{r['metric']}" for r in worse)


def _standing(scores: Scores) -> float:
    """The lowest comes first."""
    return np.inf if np.isnan(scores.figure) else scores.figure * (1 if scores.lower_is_better else -1)
