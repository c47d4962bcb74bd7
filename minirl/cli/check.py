"""`minirl check`: what the data holds, and what would be trained on."""

import argparse
from itertools import groupby
from typing import Any

import numpy as np

from minirl import config
from minirl.core import console
from minirl.core.example import Example
from minirl.data.pipeline import PreparedSource, Splits, divide, prepare, template_hint
from minirl.data.records import normalise_name
from minirl.sampling.function_reward import FunctionReward
from minirl.training.early_stopping import EarlyStopping
from minirl.training.optimizer import optimizer_class
from minirl.training.trainer import tokenizer_and_length

PERCENTILES = {"min": 0, "50%": 50, "90%": 90, "99%": 99, "max": 100}
SHOWN_ROWS = 3
SHOWN_CHARACTERS = 400


def main(args: argparse.Namespace) -> None:
    job = config.load(args.config, args.overrides)
    settings, reserve = job.config, job.config.rollout.max_new_tokens
    optimizer_class(settings.optimizer.name)
    tokenizer, length = tokenizer_and_length(settings)
    parts = prepare(settings.data, job.rows, tokenizer, max_length=length, reserve=reserve, columns=job.uses.columns)
    splits = divide(parts, settings.data, settings.seed)
    describe(parts, splits, tokenizer, length - reserve * job.online)
    EarlyStopping(settings.eval, splits.eval)
    for name, reward in settings.rewards.items():
        if reward.function:
            FunctionReward(reward.function, f"rewards.{name}.function", splits.train)


def describe(parts: list[PreparedSource], splits: Splits, tokenizer: Any, limit: int) -> None:
    train, held_out = splits
    for part in parts:
        _describe_source(part, limit)
    for line in template_hint(train, tokenizer):
        console.show(line.strip(), "yellow")

    console.show(f"Training rows: {len(train):,}", "bold")
    if held_out is not None:
        shared = np.isin(held_out.column("split_key"), train.column("split_key"))
        console.show(f"Evaluation rows: {len(held_out):,}", "bold")
        console.show(f"  with a prompt that is also trained on: {_share(shared.sum(), len(shared))}")

    indices = np.unique(np.linspace(0, len(train) - 1, SHOWN_ROWS).astype(int))
    for origin, example in zip(train.column("origin")[indices], train.take(indices.tolist()), strict=True):
        console.show(f"\nRow {origin}", "bold")
        _show_example(example, tokenizer)


def _describe_source(part: PreparedSource, limit: int) -> None:
    head, *reasons = part.lines()
    console.show(head, "bold")
    for line in reasons:
        console.show(line, "yellow")
    if extra := dict.fromkeys(map(normalise_name, part.rows.take([0])[0].columns)):
        console.show(f"  other columns: {', '.join(extra)}")

    sizes = {name: np.repeat(list(map(int, seen)), list(seen.values())) for name, seen in part.counts.sizes.items()}
    differences = sizes.pop("difference", None)
    console.show(f"  {'tokens, before any cut':<24}" + "".join(f"{name:>8}" for name in PERCENTILES))
    for name, lengths in sizes.items():
        values = np.percentile(lengths, list(PERCENTILES.values()), method="inverted_cdf")
        console.show(f"    {name:<22}" + "".join(f"{int(value):>8,}" for value in values))
    lengths = sizes.get("together", sizes["prompt"])
    over = lengths[lengths > limit] - limit
    excess = f", by {over.sum():,} tokens" if len(over) else ""
    console.show(f"  over the limit of {limit:,} tokens: {_share(len(over), len(lengths))}{excess}")

    rows = len(part.rows)
    console.show(f"  duplicates of an earlier row: {_share(rows - len(np.unique(part.rows.column('digest'))), rows)}")
    if differences is not None:
        identical = sum(count for reason, count in part.counts.reasons.items() if "identical" in reason)
        console.show(f"  identical pairs: {_share(identical, part.counts.read)}")
        console.show(f"  chosen is the longer reply: {_share((differences > 0).sum(), len(differences))}")
    if (labels := part.rows.labels) is not None:
        console.show(f"  desirable: {_share(labels.sum(), rows)}, undesirable: {_share((~labels).sum(), rows)}")
    console.show("")


def _share(count: int, total: int) -> str:
    return f"{count:,} of {total:,} ({count / total:.1%})"


def _show_example(example: Example, tokenizer: Any) -> None:
    def show(ids: list[int], trained: bool) -> None:
        text = tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        # Quoted and on one line, so that white space shows and no text can pass for one of our labels.
        half = SHOWN_CHARACTERS // 2
        quoted = repr(text) if len(text) <= SHOWN_CHARACTERS else f"{text[:half]!r} ... {text[-half:]!r}"
        console.show(
            f"    {'TRAINED' if trained else 'context'} {len(ids):>5}  {quoted}", "green" if trained else "dim"
        )

    console.show("  prompt")
    show(example.prompt, trained=False)
    single = {None: "completion", True: "desirable", False: "undesirable"}[example.label]
    names = ["chosen", "rejected"] if len(example.completions) == 2 else [single]
    for index, ids in enumerate(example.completions):
        console.show(f"  {names[index]}")
        mask = example.trained[index] if example.trained else [True] * len(ids)
        for trained, run in groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1]):
            show([token for token, _ in run], trained)
