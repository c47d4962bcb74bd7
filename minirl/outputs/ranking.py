"""Several runs in order of their figures, each compared with the first."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from minirl.core import console
from minirl.core.intervals import Scores, paired_interval
from minirl.outputs import verdicts
from minirl.outputs.verdicts import Measured, Record

HEADINGS = ("set", "metric", "rank", "run", *verdicts.HEADINGS[2:], "against the first")


def rows(found: Sequence[Record], final: Mapping[str, Mapping[str, Measured]]) -> Iterator[list[str]]:
    """`final` has each run's trained model, by set. Runs are ranked only where they were measured in the same way."""

    def scores(record: Record) -> Scores:
        return final[record["run"]][record["set"]].metrics[record["metric"]]

    def standing(record: Record) -> float:
        return np.inf if record["after"] is None else record["after"] * (1 if scores(record).lower_is_better else -1)

    wanted = {(record["set"], record["metric"]) for record in verdicts.shown(found)}
    contests: dict[tuple[str, str], dict[tuple, list[Record]]] = defaultdict(lambda: defaultdict(list))
    for record in (record for record in found if (record["set"], record["metric"]) in wanted):
        tokens = scores(record).weights.tobytes() if scores(record).logarithmic else None
        contests[record["set"], record["metric"]][final[record["run"]][record["set"]].identity, tokens].append(record)
    for name in dict.fromkeys(name for (name, _), leagues in contests.items() if len(leagues) > 1):
        console.warn(f"the runs differ in the rows, rewards or tokens of {name}, and only those that agree are ranked")
    for league in (league for leagues in contests.values() for league in leagues.values()):
        first, *_ = ordered = sorted(league, key=standing)
        for record in ordered:
            units = final[record["run"]][record["set"]].units
            low, high = paired_interval(scores(first), scores(record), units) or (None, None)
            against = "" if record is first else verdicts.verdict(scores(record), low, high)
            rank = str(1 + sum(standing(other) < standing(record) for other in ordered)) if len(ordered) > 1 else "-"
            name, metric, *figures = verdicts.cells(record)
            yield [name, metric, rank, record["run"], *figures, against]
