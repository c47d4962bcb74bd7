"""The commands that take only a few lines. Each imports what it needs, as torch takes seconds."""

import argparse
import contextlib
import json
import os
from pathlib import Path

from minirl import console
from minirl.errors import InputError
from minirl.files import shipped_config, shipped_configs


def run(args: argparse.Namespace) -> None:
    from minirl.allocation import tune_allocators
    from minirl.api.run import train
    from minirl.runs.store import load_job

    tune_allocators()
    train(load_job(args.config, args.overrides))


def evaluate(args: argparse.Namespace) -> None:
    from minirl.allocation import tune_allocators
    from minirl.api.evaluate import find, measure
    from minirl.eval import tables

    tune_allocators()
    overrides = [word for word in args.words if "=" in word and not os.path.exists(word)]  # noqa: PTH110
    names = dict.fromkeys(word for word in args.words if word not in overrides)
    if not names:
        raise InputError("name a run's folder or a config to evaluate")
    if args.trust_remote_code:
        overrides.append("model.trust_remote_code=true")

    records = []
    scores = {}
    with contextlib.ExitStack() as reading:
        runs = [find(name, overrides, reading) for name in names]  # so that a mistake shows at once
        for each in runs:
            own_records, scores[each.name] = measure(each)
            records += own_records
    # This also warns of runs that cannot be compared.
    ranking = list(tables.ranking(records, scores)) if len(runs) > 1 else []

    if args.json:
        console.show(json.dumps(records))
        return
    rows = [tables.cells(record) for record in tables.shown(records)]
    if len(runs) > 1:
        tables.print_table(tables.RANKING_HEADINGS, ranking)
    elif runs[0].weights:
        tables.print_table(tables.HEADINGS, rows)
    else:
        tables.print_table(["set", "metric", "n", "value"], [row[:4] for row in rows])
    tables.show_footnotes(records)


def report(args: argparse.Namespace) -> None:
    from minirl.runs.report import write_report

    out = args.out or args.runs[0] / "report.html"
    write_report(args.runs, out)
    console.show(str(out))


def ls(args: argparse.Namespace) -> None:
    for name, path in shipped_configs().items():
        summary = path.read_text("utf-8").splitlines()[0].removeprefix("# ")
        console.show(f"{name:22}{summary}")


def cp(args: argparse.Namespace) -> None:
    source = shipped_config(args.name)
    if source is None:
        raise InputError(f"there is no shipped config {args.name}. `minirl ls` lists them")
    target = Path(args.path or ".")
    if target.is_dir() or args.path.endswith(("/", os.sep)):
        target /= f"{source.parent.name}-{source.name}"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("xb") as file:
            file.write(source.read_bytes())
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror}") from error
    console.show(str(target))
