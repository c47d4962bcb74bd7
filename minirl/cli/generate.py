"""`minirl generate`: a chat, a file of completions, or a run's model before and after, side by side."""

import argparse
import contextlib
import gc
import json
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from rich.table import Table

from minirl import calls, config, console, seeds
from minirl.chat.format import ChatFormat
from minirl.chat.messages import Content, Message, turn
from minirl.config import Job
from minirl.config.overrides import as_pairs, escaped
from minirl.config.settings import DataSettings, SourceSettings
from minirl.data.batch import Example
from minirl.data.splits import like
from minirl.engine.sampling import uniforms
from minirl.errors import InputError
from minirl.models.load import load_model
from minirl.models.policy import Policy
from minirl.models.source import ModelSource, context_length
from minirl.models.vocabulary import TokenUse
from minirl.rollout.collect import Collector
from minirl.rollout.rewards import MissingColumn
from minirl.rollout.trajectory import flattened, to_records
from minirl.runs.checkpoints import is_checkpoint
from minirl.runs.record import Record, require_files
from minirl.runs.store import is_run, origin_of
from minirl.runs.trained_model import start_of, trained_model
from minirl.runtime import Runtime, tune_allocators
from minirl.train.setup import Setup

# Tokens in a reply, where --max-new-tokens is not given.
SHORT_REPLY = 64
LONG_REPLY = 512
CLEAR = "/clear"
_CHUNK = 256  # completions that are written at a time, so that an interruption loses no more


def main(args: argparse.Namespace) -> None:
    _check_arguments(args)
    tune_allocators()
    with contextlib.ExitStack() as reading:
        model = NamedModel(args, reading)
        if args.file or args.out:
            _write_completions(model)
        elif args.words:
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
    if args.rewards and not args.file and not args.out:
        raise InputError("--rewards needs --prompts FILE or --out")
    if args.out and args.out.exists():
        raise InputError(f"--out: {args.out} exists")


class NamedModel:
    """The model that the command names, with what its run says of how to prompt it, if it has one."""

    def __init__(self, args: argparse.Namespace, reading: contextlib.ExitStack) -> None:
        self.args = args
        self.record: Record = {}
        self.source = ModelSource(args.model, "MODEL_OR_RUN", args.trust_remote_code, base_name=args.base)
        path = Path(args.model).expanduser()
        if is_run(path) or is_checkpoint(path):
            folder, self.record = trained_model(path, reading)
            self.source = origin_of(self.record).source(str(folder.resolve()), "MODEL_OR_RUN", args.trust_remote_code)
            if self.source.adapter_config:
                self.source = self.source.on(self.start())
        if self.source.is_classifier():
            raise InputError(f"{args.model} is a reward model, which scores text and cannot write any")

        self.saved_config: dict[str, Any] = self.record.get("config", {})
        self._data: dict[str, Any] = self.saved_config.get("data", {})
        tokenizer = self.source.tokenizer()
        self.chat = ChatFormat(tokenizer, self._data.get("special_tokens", "text"))
        self.context = context_length(self.source.config()) or sys.maxsize
        self.as_chat: bool = args.chat
        if args.chat is None:
            self.as_chat = self.record["chat"] if self.record else bool(tokenizer.chat_template)
        if self.as_chat and not tokenizer.chat_template:
            raise InputError(f"--chat: {args.model} has no chat template")

        self.runtime = Runtime(args.device)
        if self.runtime.precision == "bf16-mixed":  # nothing trains, so no float32 copy is needed
            self.runtime = Runtime(args.device, "bf16")

    def start(self) -> ModelSource:
        return start_of(self.record, self.args.trust_remote_code, self.args.base)

    def example(self, prompt: str, history: Sequence[Message] = ()) -> Example:
        """Return a prompt as tokens, rendered as the run's data was."""
        if re.search("[\ud800-\udfff]", prompt):
            raise InputError(f"the prompt has bytes that are not UTF-8: {prompt!a:.100}")
        content: Content = prompt
        if self.as_chat:
            system = [turn("system", self._data["system"])] if self._data.get("system") else []
            content = [*system, *history, turn("user", prompt)]
        return Example(self.chat.prompt(content, **self._data.get("chat_template_kwargs", {})), source=content)

    def new_tokens(self, default: int | None = None) -> int:
        """Return the most tokens in a reply, which must leave room for a prompt."""
        new_tokens = self.args.max_new_tokens or default or min(LONG_REPLY, self.context // 2)
        if new_tokens >= self.context:
            raise InputError(f"--max-new-tokens leaves no room for a prompt in the model's {self.context} tokens")
        return new_tokens

    def job(self, sections: dict[str, Any], overrides: Sequence[tuple[str, Any]] = ()) -> Job:
        """Return a job that only samples. The run's own recipe is not imported."""
        model: dict[str, Any] = {"name": escaped(self.args.model)}
        trained = self.saved_config.get("model")
        if trained:
            model["frozen_precision"] = trained["frozen_precision"]
        if trained and trained["quantize"] != "none":  # the base is loaded as it was trained on
            model |= {"quantize": trained["quantize"], "lora": {"rank": trained["lora"]["rank"]}}
        data = self._data | {"path": "-", "eval_path": None, "chat_template": None}
        tree = {"model": model, "data": data, "train": {"micro_batch_tokens": 4096}, **sections}
        require_files(tree, self.record.get("paths", []), overrides)
        return config.load_sampling(tree, overrides)

    def setup(self, job: Job, new_tokens: int, source: ModelSource) -> Setup:
        rollout = job.config.rollout
        min_length = min(rollout.min_length, new_tokens)
        rollout = replace(rollout, max_new_tokens=new_tokens, min_length=min_length, batch_size=32)
        changes = {
            "rollout": rollout.at(self.args.temperature),
            "rollout.max_new_tokens": new_tokens,
            "data.max_length": self.context,
        }
        setup = Setup(job.changed(changes), runtime=self.runtime, start=source)
        setup.chat = self.chat.with_special_tokens(job.config.data.special_tokens)
        return setup

    def policy(self, setup: Setup, largest_token: int) -> Policy:
        tokenizer = self.chat.tokenizer
        tokens = TokenUse(largest_token, len(tokenizer))
        return load_model(setup.start, "policy", self.runtime, setup.config.model, tokenizer=tokenizer, tokens=tokens)

    def plain_collector(self, source: ModelSource, new_tokens: int, largest_token: int) -> Collector:
        """Return what completes single turns. Of the run's sampling settings, only the stops apply."""
        rollout = self.saved_config.get("rollout", {})
        stops = {key: rollout[key] for key in ("stop", "stop_token_ids") if key in rollout}
        setup = self.setup(self.job({"rollout": stops}), new_tokens, source)
        return setup.collector(self.policy(setup, largest_token))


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
    rows = [model.example(prompt) for prompt in prompts]
    new_tokens = args.max_new_tokens or SHORT_REPLY
    if max(len(row.prompt) for row in rows) + new_tokens > model.context:
        raise InputError(f"the prompt and --max-new-tokens are more than the model's {model.context} tokens")

    def complete(source: ModelSource) -> list[str]:
        collector = model.plain_collector(source, new_tokens, max(max(row.prompt) for row in rows))
        trajectories = flattened(collector.collect(rows, 1, seeds.generator(args.seed)))
        return [f"{each.text.rstrip()} [cut off]" if each.cut else each.text for each in trajectories]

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


# A conversation in the terminal.


def _chat(model: NamedModel) -> None:
    new_tokens = model.new_tokens()
    collector = model.plain_collector(model.source, new_tokens, max(model.example("Hello").prompt))
    how = f"{CLEAR} starts anew" if model.as_chat else "Each line is continued as plain text"
    console.note(f"{how}, Ctrl-C stops a reply, and Ctrl-D leaves.")
    history: list[Message] = []
    for number, line in enumerate(_typed_lines()):
        if line.strip() == CLEAR:
            history.clear()
            continue
        room = model.context - new_tokens
        if len(model.example(line).prompt) > room:
            console.warn(f"that is more than the {room:,} tokens that the model has room for")
            continue
        while len(model.example(line, history).prompt) > room:
            console.note("the conversation fills the model's context, so its oldest exchange is dropped")
            del history[:2]
        # The first reply is the one that the same prompt gets on the command line.
        rng = seeds.generator(model.args.seed, number) if number else seeds.generator(model.args.seed)
        reply = _stream_reply(collector, model.example(line, history), uniforms(1, new_tokens, rng)[0])
        history += [turn("user", line), turn("assistant", reply)]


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

    with tempfile.TemporaryDirectory() as scratch:
        path = args.file
        if path is None:
            path = Path(scratch, "prompts.jsonl")
            path.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in args.words))
        data = _prompt_settings(model, job.config.data, str(path), overrides)
        setup = model.setup(job.changed({"data": data}), new_tokens, model.source)
        rows = setup.data.train
    rewards = {}
    for name in job.config.rewards:
        try:
            rewards[name] = setup.reward(name)
        except MissingColumn as error:
            console.warn(f"{error}. That reward is left out")
    largest_token = max(part.counts.largest for part in setup.data.parts)
    collector = setup.collector(model.policy(setup, largest_token), rewards)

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


def _saved_sections(model: NamedModel, overrides: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return the run's `rollout` and `rewards`, without the code that the command has not asked for.

    Anyone may have written a run's record, so the code that it names must not run unbidden.
    """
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
    in_the_run = [f"rollout.{key}" for key in ("tools", "environment") if rollout.get(key)]
    left_out = " and ".join(key for key in in_the_run if key not in overridden)
    if left_out:
        console.warn(f"without the run's {left_out}, each completion is one turn. --rewards plays whole episodes")
    elif rewards and not asked_for:
        console.note("--rewards scores the completions with the run's rewards, which runs their code")
    return {
        "rollout": rollout | {"tools": [], "environment": None},
        "rewards": {name: reward for name, reward in rewards.items() if name in asked_for},
    }


def _prompt_settings(
    model: NamedModel, data: DataSettings, path: str, overrides: list[tuple[str, Any]]
) -> DataSettings:
    """Return the settings under which the prompts at `path` are read."""
    # Unless that is asked for, no prompt is cut: a completion must answer what stands beside it.
    given = {"as_chat": model.as_chat, "overlong": "error"}
    for key, _ in overrides:
        if key.startswith("data."):
            name = key.split(".")[1]
            given[name] = getattr(data, name)
    settings = like(data, path=path, **given)
    # That holds for this source alone. Reward models and episodes truncate as the run's did.
    source = SourceSettings(path=path, overlong=settings.overlong)
    return replace(settings, path=[source], overlong=data.overlong)


def _with_columns(record: dict[str, Any], columns: dict[str, Any]) -> dict[str, Any]:
    """Return the record with the row's other columns. One whose name is taken gets a prefix."""
    record = dict(record)
    others = {name: value for name, value in columns.items() if (name, value) != ("prompt", record["prompt"])}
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
