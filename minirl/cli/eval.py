"""`minirl eval`: whether a run's model got better, or which of several runs is best."""

import argparse
import contextlib
import json
import os

from minirl import console
from minirl.api import evaluate
from minirl.errors import InputError
from minirl.eval import tables
from minirl.runtime import tune_allocators


def main(args: argparse.Namespace) -> None:
    tune_allocators()
    overrides = [word for word in args.words if "=" in word and not os.path.exists(word)]  # noqa: PTH110
    if not (names := list(dict.fromkeys(word for word in args.words if word not in overrides))):
        raise InputError("name a run's folder or a config to evaluate")
    overrides += ["model.trust_remote_code=true"] * args.trust_remote_code
    with contextlib.ExitStack() as reading:
        subjects = [evaluate.find(name, overrides, reading) for name in names]  # so that a mistake shows at once
        results = {subject.name: evaluate.measure(subject) for subject in subjects}
    records = [record for result in results.values() for record in result.records]
    final = {name: result.final for name, result in results.items()}
    ranked = tables.ranking(records, final) if len(results) > 1 else []  # warns of runs that cannot be compared
    if args.json:
        console.show(json.dumps(records))
        return
    if len(results) > 1:
        tables.print_table(tables.RANKING_HEADINGS, ranked)
    elif subjects[0].weights:
        tables.print_table(tables.HEADINGS, map(tables.cells, tables.shown(records)))
    else:
        tables.print_table(["set", "metric", "n", "value"], (tables.cells(r)[:4] for r in tables.shown(records)))
    tables.show_footnotes(records)
