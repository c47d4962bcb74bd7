"""`minirl check`: what the data holds, what would be trained on, and on request how the rewards fare."""

import argparse
import math
from itertools import groupby
from statistics import fmean
from typing import Any

import numpy as np
import torch

from minirl import console, seeds
from minirl.allocation import explaining_memory
from minirl.chat.messages import Content, transcript
from minirl.config.job import AGENT_REWARD
from minirl.data.batch import Example
from minirl.data.splits import PreparedSource
from minirl.errors import InputError
from minirl.eval import tables
from minirl.eval.early_stopping import EarlyStopping
from minirl.models.load import check_all, check_vocabulary, embeddings
from minirl.rollout.trajectory import Group, flattened, has_signal, varying_share
from minirl.runs import trackers
from minirl.runs.store import load_job
from minirl.text import normalise_name
from minirl.train.optimizer import optimizer_class
from minirl.train.setup import Setup
from minirl.train.trainer import Trainer

PERCENTILES = {"min": 0, "50%": 50, "90%": 90, "99%": 99, "max": 100}
SHOWN_ROWS = 3
SHOWN_TOKENS = 120
SHOWN_CHARACTERS = 400
SAMPLED_GROUPS = 8
GROUP_SIZE = 4  # for a recipe that has no groups of its own


def main(args: argparse.Namespace) -> None:
    job = load_job(args.config, args.overrides)
    if args.sample and not job.online:
        raise InputError(f"--sample is for the recipes that sample, and {job.name} does not")
    optimizer_class(job.config.optimizer.name)
    trackers.check_names(job.config)
    setup = Setup(job)
    check_all(setup.start, job.config.model, job.uses)

    setup.data = setup.load_data(quiet=True)
    describe_data(setup)
    _check_other_parts(setup)
    if args.sample:
        _try_rewards(setup)


def _check_other_parts(setup: Setup) -> None:
    """Make the remaining parts of the run that need no weights."""
    known = embeddings(setup.start)
    if setup.token_use.largest >= known:
        size = setup.token_use.size
        console.show(f"\nThe model has embeddings for {known:,} tokens. They will grow to {size:,}", "yellow")
    EarlyStopping(setup.config.eval, setup.data.eval)
    if setup.eval_sets or setup.job.online:
        for name, reward in setup.config.rewards.items():
            if reward.function and setup.rewarded_prompts:
                setup.reward(name)
    for key, name in setup.job.uses.frozen_models.items():
        source = setup.start.other(name, key)
        source.auto_class("teacher")  # which refuses any but a causal language model
        check_vocabulary(source, setup.chat.tokenizer, setup.max_length)
    if setup.agent:
        console.show("\nThe agent writes its own prompts from these rows. --sample shows them")
    if setup.environments:
        for trajectory in setup.environments.first_trajectories:
            console.show("\nAn episode's prompt, with its tools and the text from reset", "bold")
            _show_example(Example(trajectory.prompt), setup.chat.tokenizer)


# The data.


def describe_data(setup: Setup) -> None:
    data = setup.data
    limit = setup.max_length
    if setup.job.online:
        limit -= setup.config.rollout.max_new_tokens
    for source in data.sources:
        _describe_source(source, None if setup.config.rollout.agent else limit)
    for hint in dict.fromkeys(hint for source in data.sources for hint in source.hints):
        console.show(hint.strip(), "yellow")

    console.show(f"Training rows: {len(data.train):,}", "bold")
    if data.eval is not None:
        seen = len(data.eval) - len(setup.untrained(data.eval))
        outcome = ", which are left out" if seen else ""
        console.show(f"Evaluation rows: {len(data.eval):,}", "bold")
        console.show(f"  with a prompt that is also trained on: {_share(seen, len(data.eval))}{outcome}")

    trained = [part for part in data.parts if not part.held_out and not setup.config.rollout.agent]
    for part in trained:
        places = np.unique(np.linspace(0, len(part.rows) - 1, SHOWN_ROWS).astype(int))
        numbers = part.rows.column("origin")[places]
        by_number = dict(zip(numbers, part.rows.take(places.tolist()), strict=True))
        of_source = f" of {part.name}" if len(trained) > 1 else ""
        for number, example in by_number.items():
            console.show(f"\nRow {number}{of_source}", "bold")
            _show_example(example, setup.chat.tokenizer)


def _describe_source(source: PreparedSource, limit: int | None) -> None:
    """Without a `limit`, the rows are an agent's, and have no tokens."""
    rows = source.rows
    heading, *reasons = source.lines()
    console.show(heading, "bold")
    for reason in reasons:
        console.show(reason, "yellow")
    other_columns = dict.fromkeys(map(normalise_name, rows.take([0])[0].columns))
    if other_columns:
        console.show(f"  other columns: {', '.join(other_columns)}")

    sizes = {}
    for name, histogram in source.counts.sizes.items():
        sizes[name] = np.repeat([int(size) for size in histogram], list(histogram.values()))
    differences = sizes.pop("difference", None)
    if limit is not None:
        _describe_lengths(sizes, limit)

    duplicates = len(rows) - len(np.unique(rows.column("digest")))
    console.show(f"  duplicates of an earlier row: {_share(duplicates, len(rows))}")
    if differences is not None:
        identical = sum(count for reason, count in source.counts.reasons.items() if "identical" in reason)
        console.show(f"  identical pairs: {_share(identical, source.counts.read)}")
        console.show(f"  chosen is the longer reply: {_share((differences > 0).sum(), len(differences))}")
    if rows.labels is not None:
        desirable = _share(rows.labels.sum(), len(rows))
        undesirable = _share((~rows.labels).sum(), len(rows))
        console.show(f"  desirable: {desirable}, undesirable: {undesirable}")
    console.show("")


def _describe_lengths(sizes: dict[str, np.ndarray], limit: int) -> None:
    headings = "".join(f"{name:>8}" for name in PERCENTILES)
    console.show(f"  {'tokens, before any cut':<24}{headings}")
    for name, lengths in sizes.items():
        percentiles = np.percentile(lengths, list(PERCENTILES.values()), method="inverted_cdf")
        cells = "".join(f"{int(value):>8,}" for value in percentiles)
        console.show(f"    {name:<22}{cells}")
    lengths = sizes.get("together", sizes["prompt"])
    excess = lengths[lengths > limit] - limit
    by_how_much = f", by {excess.sum():,} tokens" if len(excess) else ""
    console.show(f"  over the limit of {limit:,} tokens: {_share(len(excess), len(lengths))}{by_how_much}")


def _share(count: int, total: int) -> str:
    return f"{count:,} of {total:,} ({count / total:.1%})"


def _show_example(example: Example, tokenizer: Any) -> None:
    console.show("  prompt")
    _show_tokens(example.prompt, tokenizer, trained=False)
    names = ["chosen", "rejected"]
    if len(example.completions) == 1:
        names = [{None: "completion", True: "desirable", False: "undesirable"}[example.label]]
    for number, ids in enumerate(example.completions):
        console.show(f"  {names[number]}")
        mask = example.trained[number] if example.trained else [True] * len(ids)
        for trained, pairs in groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1]):
            _show_tokens([id for id, _ in pairs], tokenizer, trained=trained)


def _show_tokens(ids: list[int], tokenizer: Any, *, trained: bool) -> None:
    half = SHOWN_TOKENS // 2
    pieces = [ids] if len(ids) <= SHOWN_TOKENS else [ids[:half], ids[-half:]]
    text = " ... ".join(_spelled(piece, tokenizer) for piece in pieces)
    label, style = ("TRAINED", "green") if trained else ("context", "dim")
    console.show(f"    {label} {len(ids):>5}  {text}", style)


def _spelled(ids: list[int], tokenizer: Any) -> str:
    """Return tokens with their text in quotes, where white space shows and nothing passes for a token."""
    added = tokenizer.added_tokens_decoder
    pieces = []
    for is_added, stretch in groupby(ids, key=lambda id: id in added and added[id].content.strip() != ""):
        if is_added:
            pieces += [repr(added[id].content)[1:-1] for id in stretch]
        else:
            pieces.append(repr(tokenizer.decode(list(stretch), clean_up_tokenization_spaces=False)))
    return " ".join(pieces)


# The rewards, tried on the starting model's samples.


def _try_rewards(setup: Setup) -> None:
    job = setup.job
    with explaining_memory(), torch.no_grad():
        samplers = Trainer(setup).run.samplers
        if not samplers:
            console.show(f"\n{job.name} samples nothing")
            return
        collector = samplers[0].collector
        rng = seeds.generator(job.config.seed)
        numbers = np.sort(rng.permutation(len(setup.data.train))[:SAMPLED_GROUPS])
        size = job.uses.group_size if job.uses.group_size > 1 else GROUP_SIZE
        groups = collector.collect(setup.data.train.take(numbers.tolist()), size, rng)
    for group in groups:
        _show_group(group)
    trajectories = flattened(groups)
    cut = sum(trajectory.cut for trajectory in trajectories)
    console.show(f"\n{cut} of {len(trajectories)} completions were cut off.")
    if collector.rewards:
        _summarise_rewards(groups, list(collector.rewards))


def _show_group(group: Group) -> None:
    shown_prompt = None
    for trajectory in group:
        if trajectory.source != shown_prompt:
            shown_prompt = trajectory.source
            console.show(f"\n{_clipped(shown_prompt)}", "bold")
        scores = []
        for name, score in trajectory.rewards.items():
            scores.append(f"{name} none" if math.isnan(score) else f"{name} {score:.4g}")
        if not math.isnan(trajectory.reward) and [trajectory.reward] != list(trajectory.rewards.values()):
            scores.append(f"total {trajectory.reward:.4g}")
        rewards = f"reward: {', '.join(scores)}; " if scores else ""
        console.show(f"  {rewards}{trajectory.length} tokens, ended: {trajectory.ended}", "cyan")
        console.show("    " + _clipped(trajectory.completion).replace("\n", "\n    "))


def _clipped(content: Content) -> str:
    """Return both ends of a long text, since a reward most often looks at the last words."""
    text = transcript(content).strip()
    half = SHOWN_CHARACTERS // 2
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"


def _summarise_rewards(groups: list[Group], names: list[str]) -> None:
    if len(names) > 1 and all(each.own_reward is None for each in flattened(groups)):
        names = [name for name in names if name != AGENT_REWARD]  # it leaves the scoring to the others
    shares = {name: varying_share(groups, name) for name in names}
    rows = []
    for name, share in shares.items():
        scores = [each.rewards[name] for each in flattened(groups) if not math.isnan(each.rewards[name])]
        figures = [fmean(scores), min(scores), max(scores)] if scores else [None] * 3
        varies_in = "n/a" if share is None else f"{share:.0%}"
        rows.append([name, str(len(scores)), *map(tables.number, figures), varies_in])
    tables.print_table(["reward", "n", "mean", "least", "most", "groups in which it varies"], rows)

    useful = sum(map(has_signal, groups))
    console.show(f"{useful} of {len(groups)} groups ({useful / len(groups):.0%}) would give a signal.", "bold")
    for name, share in shares.items():
        if not share:
            console.warn(f"the reward {name} did not vary within any group, so at first it would teach nothing")
