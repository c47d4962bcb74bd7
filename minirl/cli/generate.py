"""`minirl generate`: a chat, a file of completions, or a run's model before and after, side by side."""

import argparse
import contextlib
import gc
import json
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from rich.table import Table

from minirl import calls, console, seeds
from minirl.allocation import tune_allocators
from minirl.chat.messages import Message, calls_of, transcript, turn
from minirl.chat.tool_calls import MalformedCall
from minirl.cli.named_model import NamedModel
from minirl.config import Job
from minirl.config.overrides import as_pairs
from minirl.config.settings import DataSettings, SourceSettings
from minirl.data.batch import Example
from minirl.data.media import IMAGE_COLUMNS
from minirl.data.prepare import without_old_turns
from minirl.data.splits import inherited_settings
from minirl.engine.sampling import uniforms
from minirl.errors import InputError
from minirl.images import for_logs
from minirl.models.source import ModelSource
from minirl.rollout.collect import Collector
from minirl.rollout.rewards import MissingColumn
from minirl.rollout.trajectory import Trajectory, flattened, to_records
from minirl.runs.store import is_run
from minirl.train.setup import Setup, image_use

SHORT_REPLY = 64  # tokens side by side, where --max-new-tokens is not given
CLEAR = "/clear"
_CHUNK = 256  # completions that are written at a time, so that an interruption loses no more
_EPISODE_KEYS = ("tools", "environment", "agent")  # those of `rollout` that name code


def main(args: argparse.Namespace) -> None:
    _check_arguments(args)
    tune_allocators()
    with contextlib.ExitStack() as reading:
        model = NamedModel(args, reading)
        if args.file or args.out:
            _write_completions(model)
            return
        _tell_of_tools(model)
        if args.words:
            _side_by_side(model)
        else:
            _chat(model)


def _check_arguments(args: argparse.Namespace) -> None:
    has_no_room = args.max_new_tokens is not None and args.max_new_tokens < 1
    if has_no_room or not args.temperature >= 0 or not 0 <= args.seed < 2**32:
        raise InputError("--max-new-tokens must be at least 1, --temperature at least 0, and --seed from 0 to 2**32")
    if not 1 <= args.count <= 1024:
        raise InputError("-n must be from 1 to 1024")
    if args.count > 1 and not args.temperature:
        raise InputError("-n is above 1, and at --temperature 0 all would be the same")
    if args.file and not all("=" in word for word in args.words):
        raise InputError("give prompts on the command line or in --prompts FILE, but not both")
    if not args.words and not args.file and (args.out or args.count > 1):
        raise InputError("--out and -n need prompts")
    if args.images and (args.file or args.out or args.chat is False):
        raise InputError("--image does not go with --prompts, --out or --no-chat. A file's rows can have an `image`")
    if args.rewards and not args.file and not args.out:
        raise InputError("--rewards needs --prompts FILE or --out")
    if args.out and args.out.exists():
        raise InputError(f"--out: {args.out} exists")


# A run's tools. Anyone may have written its record, so the code that it names runs only on request.


def _code_of_episodes(model: NamedModel) -> list[str]:
    rollout = model.saved_config.get("rollout", {})
    return [f"rollout.{key}" for key in _EPISODE_KEYS if rollout.get(key)]


def _tell_of_tools(model: NamedModel) -> None:
    """Say what the prompts on the command line, or the chat, have of the run's episodes."""
    args = model.args
    code = _code_of_episodes(model)
    if code == ["rollout.agent"]:
        advice = f"To try the agent on it, run minirl serve {args.model}, or give its rows with --prompts FILE --tools"
        if args.tools:
            raise InputError(f"--tools: the run has an agent, which takes rows. {advice}")
        console.warn(f"the model was trained inside an agent, whose prompts and tools it does not get here. {advice}")
    elif args.tools and not code:
        raise InputError(f"--tools: {args.model} is no run with rollout.tools or rollout.environment")
    elif code and not args.tools:
        shown = "The model sees its tools, but no call is made" if model.tools else "Each reply is one turn"
        console.warn(f"the run's {' and '.join(code)} are not loaded. {shown}. --tools runs their code")
    elif model.tools and not args.tools:
        console.note("the model sees the tools of the run's data, and no call is made")


def _collector(model: NamedModel, source: ModelSource, new_tokens: int, rows: list[Example]) -> Collector:
    """Return what completes rows like these: in single turns, or with --tools in whole episodes."""
    largest_token = max(max(row.prompt) for row in rows)
    images = image_use(model.chat, is_certain=True) if model.args.images else None
    if not model.args.tools:
        return model.plain_collector(source, new_tokens, largest_token, images)
    job = model.job({"rollout": model.saved_config["rollout"]})
    setup = _setup_for_prompts(model, job, new_tokens, source, ["Hello"])
    try:
        first_episodes = setup.environments.first_trajectories if setup.environments else []
    except InputError as error:
        raise InputError(f"{error}\nIf it needs the columns of a row, give rows with --prompts FILE") from error
    largest_token = max([largest_token, *(max(each.prompt) for each in first_episodes)])
    return setup.collector(model.policy(setup, largest_token, images or setup.images), rewards={})


# Prompts on the command line.


def _side_by_side(model: NamedModel) -> None:
    args = model.args
    sources = {"completion": model.source}
    if model.record:
        try:
            sources = {"before": model.start(), "after": model.source}
        except InputError as error:
            if args.base:
                raise
            console.warn(f"there is nothing to show from before training. {error}")

    prompts = [prompt for prompt in args.words for _ in range(args.count)]
    rows = [model.example(model.question(prompt)) for prompt in prompts]
    new_tokens = args.max_new_tokens or (model.new_tokens() if args.tools or model.tools else SHORT_REPLY)
    if max(len(row.prompt) for row in rows) + new_tokens > model.context:
        raise InputError(f"the prompt and --max-new-tokens are more than the model's {model.context} tokens")

    def complete(source: ModelSource) -> list[str]:
        collector = _collector(model, source, new_tokens, rows)
        trajectories = flattened(collector.collect(rows, 1, seeds.generator(args.seed)))
        return [_shown(trajectory) for trajectory in trajectories]

    columns = []
    for source in sources.values():
        columns.append(complete(source))
        gc.collect()  # one model is in memory at a time
    table = Table("prompt", *sources, show_lines=True, expand=True)
    for column in table.columns:
        column.ratio = 1
        column.overflow = "fold"
    for texts in zip(prompts, *columns, strict=True):
        table.add_row(*(console.plain(text.strip()) for text in texts))
    console.out.print(table)


def _shown(trajectory: Trajectory) -> str:
    text = transcript(trajectory.completion)
    return f"{text.rstrip()} [cut off]" if trajectory.cut else text


# A conversation in the terminal.


def _chat(model: NamedModel) -> None:
    new_tokens = model.new_tokens()
    collector = _collector(model, model.source, new_tokens, [model.example("Hello")])
    how = f"{CLEAR} starts anew" if model.as_chat else "Each line is continued as plain text"
    console.note(f"{how}, Ctrl-C stops a reply, and Ctrl-D leaves.")
    history: list[Message] = []
    unanswered: list[str] = []  # the names in the model's calls, whose results are typed in turn
    for number, line in enumerate(_typed_lines()):
        if line.strip() == CLEAR:
            history.clear()
            unanswered.clear()
            continue
        room = model.context - new_tokens
        if len(model.example(line).prompt) > room:
            console.warn(f"that is more than the {room:,} tokens that the model has room for")
            continue
        if unanswered:
            history.append(turn("tool", line) | {"name": unanswered.pop(0)})
        else:
            asked = line if history else model.question(line)
            history += [turn("user", asked)] if isinstance(asked, str) else asked
        if not unanswered:
            history = _that_fits(model, history, room) if model.as_chat else history[-1:]
            row = model.example(history if model.as_chat else line)
            if len(row.prompt) > room:
                console.warn(f"the conversation fills the model's context. {CLEAR} starts anew")
                continue
            # The first reply is the one that the same prompt gets on the command line.
            rng = seeds.generator(model.args.seed, number) if number else seeds.generator(model.args.seed)
            if model.args.tools:
                history += _play_episode(collector, row, rng)
                continue
            history.append(_reply(model, collector, row, uniforms(1, new_tokens, rng)[0]))
            unanswered = [call["name"] for call in calls_of(history[-1])]
        if unanswered:
            console.note(f"type the result of {unanswered[0]}")


def _that_fits(model: NamedModel, history: list[Message], room: int) -> list[Message]:
    recent = without_old_turns(history, lambda turns: len(model.example(turns).prompt), room)
    if recent != history:
        console.note("the conversation fills the model's context, so its oldest exchange is dropped")
    return recent


def _play_episode(collector: Collector, row: Example, rng: np.random.RandomState) -> list[Message]:
    """Print and return the turns in which the model answers with its tools. Ctrl-C gives them up."""
    with contextlib.suppress(KeyboardInterrupt):
        ((trajectory,),) = collector.collect([row], 1, rng)
        if trajectory.turns:
            console.show(_shown(trajectory))
            return trajectory.turns
    return [turn("assistant", "")]


def _reply(model: NamedModel, collector: Collector, row: Example, draws: np.ndarray) -> Message:
    """Print a reply as it is sampled, and return it with its calls, if it can make any."""
    text = _stream_reply(collector, row, draws)
    if model.tools:
        with contextlib.suppress(MalformedCall, InputError):
            ids = model.chat.tokenizer.encode(text, add_special_tokens=False)
            return model.chat.parse(ids, text, row.prompt, model.tools)
    return turn("assistant", text)


def _typed_lines() -> Iterator[str]:
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        with contextlib.suppress(ImportError):  # Windows edits lines by itself
            import readline  # noqa: F401
    with contextlib.suppress(EOFError):
        while True:
            line = input("\n> " if is_terminal else "")
            if line.strip():
                yield line


def _stream_reply(collector: Collector, row: Example, draws: np.ndarray) -> str:
    """Print a reply as it is sampled, and return it. Ctrl-C ends it early."""
    end_ids = collector.turn_end_ids()
    context = row.prompt if isinstance(row.source, str) else ()
    text = ""
    printed = 0

    def print_up_to(end: int) -> None:
        nonlocal printed
        console.out.print(console.plain(text[printed:end]), end="", soft_wrap=True)
        printed = max(printed, end)

    def on_tokens(tokens: list[int]) -> None:
        nonlocal text
        text = collector.chat.decode(tokens, end_ids, context)
        print_up_to(len(text.rstrip("\ufffd")))  # a token may hold only a part of a character

    is_cut = False
    generator = collector.generator
    with contextlib.suppress(KeyboardInterrupt), generator.session():
        sample = calls.run(generator.generate(row.prompt, collector.params(), draws, on_tokens=on_tokens))
        on_tokens(sample.tokens)
        is_cut = not sample.stopped
    print_up_to(len(text))
    console.show("")
    if is_cut:
        console.note("[cut off by --max-new-tokens]")
    return text


# A file of completions, on request with the rewards of the model's run.


def _write_completions(model: NamedModel) -> None:
    args = model.args
    overrides = as_pairs(args.words if args.file else ())
    job = model.job(_saved_sections(model, overrides), overrides)
    has_own_length = "rollout" in model.saved_config or "rollout.max_new_tokens" in dict(overrides)
    new_tokens = model.new_tokens(job.config.rollout.max_new_tokens if has_own_length else None)

    setup = _setup_for_prompts(model, job, new_tokens, model.source, args.file or args.words, overrides)
    rows = setup.data.train
    rewards = {}
    for name in job.config.rewards:
        try:
            rewards[name] = setup.reward(name)
        except MissingColumn as error:
            console.warn(f"{error}. That reward is left out")
    largest_token = max(part.counts.largest for part in setup.data.parts)
    collector = setup.collector(model.policy(setup, largest_token, setup.images), rewards)

    rng = seeds.generator(args.seed)
    seeds.seed_globals(model.runtime.device, args.seed)
    size = max(1, _CHUNK // args.count)
    for start in range(0, len(rows), size):
        stop = min(start + size, len(rows))
        groups = collector.collect(rows.take(range(start, stop)), args.count, rng)
        records = []
        for record in to_records(groups):
            row = groups[record["group"]][0].row
            records.append(_with_columns(record | {"group": start + record["group"]}, row.columns))
        _append(args.out, records)
        console.note(f"{stop * args.count:,} of {len(rows) * args.count:,} completions")
    if args.out:
        console.show(str(args.out))


def _setup_for_prompts(
    model: NamedModel,
    job: Job,
    new_tokens: int,
    source: ModelSource,
    prompts: str | list[str],
    overrides: Sequence[tuple[str, Any]] = (),
) -> Setup:
    """Return a setup whose data is `prompts`, which are the path of a file or else texts."""
    with tempfile.TemporaryDirectory() as scratch:
        path = prompts
        if not isinstance(path, str):
            path = f"{scratch}/prompts.jsonl"
            Path(path).write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
        data = _prompt_settings(model, job, path, overrides)
        setup = model.setup(job.changed({"data": data}), new_tokens, source)
        setup.data = setup.load_data()
    return setup


def _saved_sections(model: NamedModel, overrides: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return the run's `rollout` and `rewards`, without the code that the command has not asked for."""
    for key, _ in overrides:
        if key.partition(".")[0] not in ("data", "rollout", "rewards") or key in ("data.path", "rollout.temperature"):
            raise InputError(f"{key} is not for generate, which takes --temperature and data, rollout and rewards keys")
    parent = Path(model.args.model).expanduser().parent
    if not model.record and is_run(parent):
        console.note(f"for the run's own rewards and prompt settings, name its folder: {parent}")
    rollout = model.saved_config.get("rollout", {})
    rewards = model.saved_config.get("rewards", {})
    if model.args.rewards:
        return {"rollout": rollout, "rewards": rewards}

    overridden = [key for key, value in overrides if value not in (None, "", "null")]
    asked_for = {key.split(".")[1] for key in overridden if key.startswith("rewards.")}
    left_out = [] if model.args.tools else [key for key in _code_of_episodes(model) if key not in overridden]
    if left_out:
        advice = "--tools plays whole episodes, and --rewards scores them too"
        console.warn(f"without the run's {' and '.join(left_out)}, each completion is one turn. {advice}")
    elif rewards and not asked_for:
        console.note("--rewards scores the completions with the run's rewards, which runs their code")
    if not model.args.tools:
        rollout = rollout | {"tools": [], "environment": None, "agent": None}
    return {"rollout": rollout, "rewards": {name: reward for name, reward in rewards.items() if name in asked_for}}


def _prompt_settings(model: NamedModel, job: Job, path: str, overrides: Sequence[tuple[str, Any]]) -> DataSettings:
    """Return the settings under which the prompts at `path` are read."""
    data = job.config.data
    # Unless that is asked for, no prompt is cut: a completion must answer what stands beside it.
    given: dict[str, Any] = {"as_chat": model.as_chat, "overlong": "error"}
    if job.config.rollout.agent:  # it gets its rows as it did in training
        given["as_chat"] = data.as_chat
    if model.tools and model.as_chat and not job.config.rollout.has_episodes:
        given["chat_template_kwargs"] = data.chat_template_kwargs | {"tools": model.tools}
    for key, _ in overrides:
        if key.startswith("data."):
            name = key.split(".")[1]
            given[name] = getattr(data, name)
    settings = inherited_settings(job.config, path=path, **given)
    # That holds for this source alone. Reward models and episodes truncate as the run's did.
    source = SourceSettings(path=path, overlong=settings.overlong)
    return replace(settings, path=[source], overlong=data.overlong)


def _with_columns(record: dict[str, Any], columns: dict[str, Any]) -> dict[str, Any]:
    """Return the record with the row's other columns. One whose name is taken gets a prefix."""
    record = dict(record)
    others = {name: value for name, value in columns.items() if (name, value) != ("prompt", record["prompt"])}
    for name in IMAGE_COLUMNS:  # the prompt has those
        if for_logs(others.get(name)) != others.get(name):
            del others[name]
    for name, value in others.items():
        free_name = name
        while free_name in record or (free_name != name and free_name in others):
            free_name = f"data_{free_name}"
        record[free_name] = value
    return record


def _append(path: Path | None, records: list[dict[str, Any]]) -> None:
    # Strict JSON has no NaN, so it becomes null.
    strict = json.loads(json.dumps(records, default=str), parse_constant=lambda _: None)
    text = "".join(json.dumps(record) + "\n" for record in strict)
    if path is None:
        sys.stdout.write(text)
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise InputError(f"--out: cannot write {path}: {error.strerror}") from error
