"""Completions of many prompts as JSON Lines, and on request with the rewards of the model's run."""

import contextlib
import json
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from minirl import config, console, seeds
from minirl.cli.speaker import LONG_REPLY, Speaker
from minirl.config import Job, saved
from minirl.config.overrides import as_pairs, escaped
from minirl.config.settings import DataSettings, RolloutSettings
from minirl.data import splits
from minirl.data.splits import Splits
from minirl.errors import InputError
from minirl.rollout.completer import Completer
from minirl.rollout.function_reward import FunctionReward, LacksColumn, RewardContext
from minirl.rollout.groups import sample_groups, samples
from minirl.rollout.model_reward import ModelReward
from minirl.rollout.outcomes import OutcomeMaker, Reward
from minirl.rollout.player import Player
from minirl.runs.run_folder import is_run
from minirl.runtime import BatchSize

_CHUNK = 256  # completions that are written at a time, so that an interruption loses no more


def write(speaker: Speaker) -> None:
    args = speaker.args
    overrides = as_pairs(args.prompts if args.file else ())
    job, new_tokens = _job(speaker, overrides), min(LONG_REPLY, speaker.context // 2)
    if job:
        chosen = "rollout" in speaker.config or "rollout.max_new_tokens" in dict(overrides)
        new_tokens = speaker.new_tokens(job.config.rollout.max_new_tokens if chosen else new_tokens)
        shortest = min(job.config.rollout.min_length, new_tokens)
        settings = replace(job.config.rollout, max_new_tokens=new_tokens, min_length=shortest).at(args.temperature)
    else:
        settings = speaker.sampling(speaker.new_tokens(new_tokens))
    prompts = _read(speaker, job, dict(overrides), settings.max_new_tokens)
    chunks, written = _records(_maker(speaker, job, settings, prompts), prompts, args.count, args.seed), 0
    for records in chunks:
        with _opened(args.out) as file:
            strict = json.loads(json.dumps(records, default=str), parse_constant=lambda _: None)  # JSON has no NaN
            file.write("".join(json.dumps(record) + "\n" for record in strict))
        written += len(records)
        console.note(f"{written:,} of {len(prompts.train) * args.count:,} completions")
    if args.out:
        console.show(str(args.out))


def _job(speaker: Speaker, overrides: list[tuple[str, Any]]) -> Job | None:
    """The settings for the prompts, the sampling and the rewards, if the run or the command gives any."""
    for key, _ in overrides:
        if key.partition(".")[0] not in ("data", "rollout", "rewards") or key in ("data.path", "rollout.temperature"):
            raise InputError(f"{key} is not for generate, which takes --temperature and data, rollout and rewards keys")
    if not speaker.record and is_run(run := Path(speaker.args.model).expanduser().parent):
        console.note(f"for the run's own rewards and prompt settings, name its folder: {run}")
    if not (overrides or "rollout" in speaker.config):
        return None
    # The run's own recipe is not imported.
    tree: dict[str, Any] = {
        "model": {"name": escaped(speaker.args.model)},
        "data": {"path": "-"},
    }
    if "model" in speaker.config:
        tree["model"] |= {"frozen_precision": speaker.config["model"]["frozen_precision"]}
    tree |= {key: speaker.config[key] for key in ("rollout", "rewards") if key in speaker.config}
    tree["data"] = speaker.config.get("data", {}) | {"path": "-", "eval_path": None, "chat_template": None}
    if not speaker.args.rewards:
        tree = _without_code(tree, {key for key, value in overrides if value not in (None, "", "null")})
    saved.require_files({"paths": (speaker.record or {}).get("paths", []), "config": tree}, overrides)
    return config.load_sampling(tree, overrides)


def _without_code(tree: dict[str, Any], overridden: set[str]) -> dict[str, Any]:
    """Anyone may have written a run's record, so the code that it names runs only if the command asks for it."""
    rollout = tree.get("rollout", {})
    left_out = [
        f"rollout.{key}" for key in ("tools", "environment") if rollout.get(key) and f"rollout.{key}" not in overridden
    ]
    asked = {key.split(".")[1] for key in overridden if key.startswith("rewards.")}
    rewards = {name: each for name, each in tree.get("rewards", {}).items() if name in asked}
    if left_out:
        console.warn(
            f"without the run's {' and '.join(left_out)}, each completion is one turn. --rewards plays whole episodes"
        )
    elif not asked and tree.get("rewards"):
        console.note("--rewards scores the completions with the run's rewards, which runs their code")
    return tree | {"rewards": rewards, "rollout": rollout | {"tools": [], "environment": None}}


@contextlib.contextmanager
def _opened(path: Path | None) -> Iterator[Any]:
    if path is None:
        yield sys.stdout
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="utf-8") as file:
            yield file
    except OSError as error:
        raise InputError(f"--out: cannot write {path}: {error.strerror}") from error


def _read(speaker: Speaker, job: Job | None, overrides: dict[str, Any], new_tokens: int) -> Splits:
    """Unless it is asked for, no prompt is cut short, since a completion must answer what stands beside it."""
    if new_tokens >= speaker.context:
        raise InputError(f"--max-new-tokens leaves no room for a prompt in the model's {speaker.context} tokens")
    with tempfile.TemporaryDirectory() as scratch:
        if (path := speaker.args.file) is None:
            path = Path(scratch, "prompts.jsonl")
            path.write_text("".join(json.dumps({"prompt": each}) + "\n" for each in speaker.args.prompts))
        data = job.config.data if job else DataSettings(**speaker.config.get("data", {}) | {"path": str(path)})
        asked = {key.split(".")[1] for key in overrides if key.startswith("data.")}
        given = {"as_chat": speaker.chat, "overlong": "error"} | {key: getattr(data, key) for key in asked}
        settings = splits.like(data, path=str(path), **given)
        return splits.load_splits(
            settings, "prompts", speaker.chat_format, max_length=speaker.context, reserve=new_tokens
        )


def _maker(speaker: Speaker, job: Job | None, settings: RolloutSettings, prompts: Splits) -> OutcomeMaker:
    context, runtime, player = RewardContext(), speaker.runtime, None
    rewards: dict[str, tuple[Reward, float]] = {}
    for name, reward in job.config.rewards.items() if job else ():
        try:
            rewards[name] = _reward(speaker, job, name, prompts, context), reward.weight  # type: ignore[arg-type]
        except LacksColumn as error:
            console.warn(f"{error}. That reward is left out")
    if job:
        playing = replace(job, config=replace(job.config, rollout=settings))
        player = Player.of(playing, speaker.tokenizer, speaker.context, prompts)
    engine = speaker.engine(speaker.source, max(part.counts.largest for part in prompts.parts))
    return OutcomeMaker.of(Completer(engine, settings), player, rewards, context, runtime)


def _reward(speaker: Speaker, job: Job, name: str, prompts: Splits, context: RewardContext) -> Reward:
    run, runtime, reward = job.config, speaker.runtime, job.config.rewards[name]
    if reward.model is None:
        return FunctionReward(name, reward, prompts, run.rollout, context)
    source = speaker.source.other(reward.model, f"rewards.{name}.model")
    size = BatchSize("the reward's batch", 4096, runtime.device)
    return ModelReward(
        source, reward.label, run.model, runtime, size, run.data.special_tokens, truncates=run.data.truncates
    )


def _records(maker: OutcomeMaker, prompts: Splits, count: int, seed: int) -> Iterator[list[dict[str, Any]]]:
    rows, generator, size = prompts.train, seeds.generator(seed), max(1, _CHUNK // count)
    seeds.seed_globals(maker.runtime.device, seed)
    for start in range(0, len(rows), size):
        groups = sample_groups(maker, rows.take(range(start, min(start + size, len(rows)))), count, generator)
        records = []
        for sample in samples(groups, maker.rewards):
            columns = groups[sample["group"]].example.columns
            others = {name: value for name, value in columns.items() if (name, value) != ("prompt", sample["prompt"])}
            record = sample | {"group": start + sample["group"]}
            for name, value in others.items():
                free = name
                while free in record or (free != name and free in others):
                    free = f"data_{free}"
                record[free] = value
            records.append(record)
        yield records
