"""`minirl check`: what the data holds, and what would be trained on."""

import argparse
from itertools import groupby
from typing import Any

import numpy as np

from minirl import config, console
from minirl.chat.format import ChatFormat
from minirl.cli.trial import try_rewards
from minirl.data.batch import Example
from minirl.data.cache import Rows
from minirl.data.splits import PreparedSource, SplitBy, Splits, load_set, split_key, untrained
from minirl.errors import InputError
from minirl.models import load
from minirl.models.source import ModelSource
from minirl.pins import Pins
from minirl.rollout.function_reward import FunctionReward, RewardContext
from minirl.rollout.player import Player
from minirl.runs import trackers
from minirl.text import normalise_name
from minirl.train.early_stopping import EarlyStopping
from minirl.train.lengths import with_lengths
from minirl.train.optimizer import optimizer_class
from minirl.train.tokenizing import Tokenizing

PERCENTILES = {"min": 0, "50%": 50, "90%": 90, "99%": 99, "max": 100}
SHOWN_ROWS = 3
SHOWN_TOKENS = 120


def main(args: argparse.Namespace) -> None:
    job = config.load(args.config, args.overrides)
    if args.sample and not job.online:
        raise InputError(f"--sample is for the recipes that sample, and {job.name} does not")
    _check(job)
    if args.sample:
        try_rewards(job)


def _check(job: config.Job) -> None:
    settings = job.config
    optimizer_class(settings.optimizer.name)
    trackers.check_names(settings)
    start = ModelSource.start(settings.model, Pins())
    load.check_all(start, settings.model, job.uses)
    job = with_lengths(job, start.pins)
    settings, reserve = job.config, job.config.rollout.max_new_tokens
    tokenizing = Tokenizing(job, start)
    tokenizer, length = tokenizing.tokenizer, tokenizing.max_length
    splits = tokenizing.load_data(quiet=True)
    describe(splits, tokenizing.chat, length - reserve * job.online, split_key(settings.rollout))
    if (tokens := tokenizing.use(splits)).largest >= (known := load.embeddings(start)):
        console.show(f"\nThe model has embeddings for {known:,} tokens. They will grow to {tokens.size:,}", "yellow")
    EarlyStopping(settings.eval, splits.eval)
    sets = [
        load_set(name, settings, tokenizing.chat, tokenizing.context_length, online=job.online)
        for name in settings.eval.sets
    ]
    prompts = [splits.train] if job.online else [each.train for each in sets if each.train.kind == "prompts"]
    for name, reward in settings.rewards.items():
        if reward.function and prompts:
            rewarded = splits if job.online else Splits(Rows.concatenated(prompts), None, [])
            FunctionReward(name, reward, rewarded, settings.rollout, RewardContext())
    for key, name in job.uses.frozen_models.items():
        other = ModelSource(name, key, settings.model.trust_remote_code)
        other.auto_class("teacher")
        load.check_vocabulary(other, tokenizer, length)
    if player := Player.of(job, tokenizer, length, splits):
        for example in player.first_prompts:
            console.show("\nAn episode's prompt, with its tools and the text from reset", "bold")
            _show_example(example, tokenizer)


def describe(splits: Splits, chat: ChatFormat, limit: int, split_by: SplitBy = "split_key") -> None:
    parts, tokenizer = splits.sources, chat.tokenizer
    train, held_out = splits.train, splits.eval
    for part in parts:
        _describe_source(part, limit)
    for line in dict.fromkeys(line for part in parts for line in part.hints(chat)):
        console.show(line.strip(), "yellow")

    console.show(f"Training rows: {len(train):,}", "bold")
    if held_out is not None:
        shared = len(held_out) - len(untrained(held_out, train, split_by))
        console.show(f"Evaluation rows: {len(held_out):,}", "bold")
        console.show(
            f"  with a prompt that is also trained on: {_share(shared, len(held_out))}"
            + ", which are left out" * bool(shared)
        )

    trained = [part for part in splits.parts if not part.held_out]
    for part in trained:
        indices = np.unique(np.linspace(0, len(part.rows) - 1, SHOWN_ROWS).astype(int))
        rows = dict(zip(part.rows.column("origin")[indices], part.rows.take(indices.tolist()), strict=True))
        for origin, example in rows.items():
            console.show(f"\nRow {origin}" + f" of {part.name}" * (len(trained) > 1), "bold")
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


def _spelt(ids: list[int], tokenizer: Any) -> str:
    """Text is quoted, so that white space shows and none of it can pass for an added token or for one of our labels."""
    added, pieces = tokenizer.added_tokens_decoder, []
    for is_token, run in groupby(ids, key=lambda id: id in added and added[id].content.strip() != ""):
        if is_token:
            pieces += [repr(added[id].content)[1:-1] for id in run]
        else:
            pieces.append(repr(tokenizer.decode(list(run), clean_up_tokenization_spaces=False)))
    return " ".join(pieces)


def _show_example(example: Example, tokenizer: Any) -> None:
    def show(ids: list[int], trained: bool) -> None:
        half = SHOWN_TOKENS // 2
        ends = [ids] if len(ids) <= SHOWN_TOKENS else [ids[:half], ids[-half:]]
        text = " ... ".join(_spelt(each, tokenizer) for each in ends)
        console.show(f"    {'TRAINED' if trained else 'context'} {len(ids):>5}  {text}", "green" if trained else "dim")

    console.show("  prompt")
    show(example.prompt, trained=False)
    single = {None: "completion", True: "desirable", False: "undesirable"}[example.label]
    names = ["chosen", "rejected"] if len(example.completions) == 2 else [single]
    for index, ids in enumerate(example.completions):
        console.show(f"  {names[index]}")
        mask = example.trained[index] if example.trained else [True] * len(ids)
        for trained, run in groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1]):
            show([token for token, _ in run], trained)
