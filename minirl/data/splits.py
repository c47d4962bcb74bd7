"""The further sets of `eval.sets`, each read as the kind of rows that it holds."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from minirl import console, text
from minirl.chat.format import ChatFormat
from minirl.chat.messages import is_reply
from minirl.config.settings import Config, DataSettings, ReadingSettings, RolloutSettings, RowKind, SourceSettings
from minirl.data import cache, sources
from minirl.data.cache import Rows
from minirl.data.layouts import Row
from minirl.data.prepare import Preparer, RowCounts, read_rows
from minirl.errors import InputError
from minirl.files import digest_file
from minirl.pins import Pins
from minirl.runs.former_rows import Format1Preparer, Format2Preparer

_READING = [name for name in ReadingSettings.__annotations__ if name not in ("subset", "split")]
SplitBy = Literal["split_key", "digest"]  # what no held-out row shares with a training row: its prompt, or all of it


def split_key(rollout: RolloutSettings) -> SplitBy:
    """In an environment, rows with the same prompt are different tasks if their other columns differ."""
    return "digest" if rollout.environment else "split_key"


def untrained(rows: Rows, trained: Rows, split_by: SplitBy) -> Rows:
    """Return the `rows` whose prompts were not trained on. Where all have one prompt, whole rows are compared."""
    by_prompt = split_by == "split_key"
    if by_prompt and rows.kind == trained.kind != "prompts":
        by_prompt = len(np.unique(np.append(rows.column("question"), trained.column("question")))) > 1
    key = "question" if by_prompt else "digest"
    return rows.select(~np.isin(rows.column(key), trained.column(key)))


class PreparedSource(NamedTuple):
    """One source, prepared."""

    name: str
    rows: Rows
    counts: RowCounts
    settings: DataSettings  # with the source's own keys
    weight: float
    held_out: bool

    @property
    def chat(self) -> bool:
        return not isinstance(self.rows.take([0])[0].source, str)

    def lines(self) -> list[str]:
        kept = len(np.unique(self.rows.column("origin")))
        head = f"{self.name}: {self.counts.read:,} rows read ({self.counts.layout}), {kept:,} kept"
        if kept != len(self.rows):
            head += f", giving {len(self.rows):,} {'labelled ' * (self.rows.labels is not None)}rows"
        return [head + f", at weight {self.weight:g}" * (self.weight != 1), *self.counts.lines()]

    def hints(self, tokenizer: Any) -> list[str]:
        if self.chat or not tokenizer.chat_template or self.settings.special_tokens == "tokens":
            return []
        advice = "" if self.counts.layout.startswith("text,") else ". data.as_chat=true applies it"
        return [f"  the rows are plain text, so the model's chat template is not used{advice}"]


class Splits(NamedTuple):
    train: Rows
    eval: Rows | None
    parts: list[PreparedSource]  # each with its rows among `train` or, if it is held out, among `eval`
    held_out: Sequence[np.ndarray] = ()  # under `eval_fraction`, the numbers of those rows in each source

    @property
    def chat(self) -> bool:
        return any(part.chat for part in self.parts if not part.held_out)

    @property
    def marked_up(self) -> bool:
        """Whether the model is to learn a template's tokens, from turns or from text that has them already."""
        return self.chat or any(part.settings.special_tokens == "tokens" for part in self.parts if not part.held_out)

    def added_tokens(self) -> set[int]:
        return {id for part in self.parts if not part.held_out for id in part.counts.added}


def load(
    settings: DataSettings,
    kind: RowKind,
    chat: ChatFormat,
    *,
    max_length: int,
    reserve: int = 0,
    seed: int = 0,
    columns: Sequence[str] = (),
    pins: Pins | None = None,
    split_by: SplitBy = "split_key",
    held_out: Sequence[np.ndarray] = (),
    quiet: bool = False,
) -> Splits:
    """The data as a recipe of this kind needs it. `reserve` is the room to leave after a prompt, for generation.

    `columns` count towards the fingerprint. `held_out` repeats the split of an earlier `Splits`. Unless it is `quiet`,
    it reports what was dropped or truncated.
    """
    parts = prepare(settings, kind, chat, max_length=max_length, reserve=reserve, columns=columns, pins=pins)
    for part in () if quiet else parts:
        console.note("\n".join(part.lines() + part.hints(chat.tokenizer)))
    data = divide(parts, settings, seed, split_by, held_out)
    if settings.eval_fraction and data.eval and not quiet:
        console.note(f"  {len(data.train):,} to train on, {len(data.eval):,} to evaluate on")
    return data


def prepare(
    settings: DataSettings,
    kind: RowKind,
    chat: ChatFormat,
    *,
    max_length: int,
    reserve: int,
    columns: Sequence[str],
    pins: Pins | None = None,
) -> list[PreparedSource]:
    """The training sources, and then those for evaluation."""
    reserve, pins = reserve if kind == "prompts" else 0, pins or Pins()
    if reserve >= max_length:
        raise InputError(
            f"rollout.max_new_tokens ({reserve}) leaves no room for a prompt within {max_length} tokens, "
            "the lower of data.max_length and the model's context"
        )
    wanted = [(entry, own, False) for entry, own in settings.sources()] + [
        (*each, True) for each in _held_out(settings)
    ]
    found = [sources.find(e.path, own.subset, own.split, held_out=held, pins=pins) for e, own, held in wanted]
    code = [
        [
            digest_file(file)
            for file in [
                *sorted(Path(__file__).parent.glob("*.py")),
                *sorted(Path(__file__).parents[1].glob("chat/*.py")),
                Path(text.__file__),
            ]
        ],
        [version("tokenizers"), version("transformers"), pins.format_1, pins.format_2],
        [chat.digest, chat.tokenizer.chat_template, chat.tokenizer.special_tokens_map],
    ]

    reader = Format1Preparer if pins.format_1 else Format2Preparer if pins.format_2 else Preparer
    parts = []
    for source, (entry, own, held_out) in zip(found, wanted, strict=True):
        preparer = reader(own, kind, chat.with_special_tokens(own.special_tokens), max_length, reserve)
        key = [source.identity(), [getattr(own, name) for name in _READING], max_length, reserve, code]
        examples = console.track(preparer.examples(source), "Tokenising", None)
        rows, counts = cache.cached(key, kind, columns, examples, preparer.counts)
        if not counts.read:
            raise InputError(f"{source.name} has no rows")
        if counts.unshown > counts.read / 2:
            advice = "Choose a model or a data.chat_template that shows all of them"
            head = f"{source.name}: the chat template cannot show most of the {counts.read:,} rows. {advice}"
            raise InputError("\n".join([head, *counts.lines()]))
        if not rows:
            raise InputError("\n".join([f"{source.name}: no row is left of {counts.read:,}", *counts.lines()]))
        parts.append(PreparedSource(source.name, rows, counts, own, entry.weight, held_out))
    return parts


def _held_out(settings: DataSettings) -> list[tuple[SourceSettings, DataSettings]]:
    """The sources that `eval_path` or `eval_split` names. A `limit` or `split` in `path` is not theirs."""
    if settings.eval_path is None and settings.eval_split is None:
        return []
    if settings.eval_fraction:
        raise InputError("set data.eval_fraction, or data.eval_path and data.eval_split, but not both")
    theirs = {"split": settings.eval_split, "limit": settings.eval_limit}
    if settings.eval_path is None:
        return [(replace(entry, weight=1.0), replace(own, **theirs)) for entry, own in settings.sources()]  # type: ignore[arg-type]
    subset = settings.subset if settings.eval_path == settings.path else None
    return replace(settings, subset=subset, **theirs).sources("eval_path")  # type: ignore[arg-type]


def divide(
    parts: list[PreparedSource],
    settings: DataSettings,
    seed: int,
    split_by: SplitBy = "split_key",
    numbers: Sequence[np.ndarray] = (),
) -> Splits:
    """Rows are held out before they are weighted, so that no copy of one is trained on."""
    if settings.eval_fraction:
        numbers = numbers or _rows_to_hold_out(parts, settings, seed, split_by)
        halves = (_halves(part, own, settings.eval_limit) for part, own in zip(parts, numbers, strict=True))
        parts = [part for pair in halves for part in pair if part.rows]
    parts = [part._replace(rows=_weighted(part, seed)) for part in parts]
    train, held_out = ([part.rows for part in parts if part.held_out == held] for held in (False, True))
    return Splits(Rows.concatenated(train), Rows.concatenated(held_out) if held_out else None, parts, numbers)


def _ranked(keys: np.ndarray, seed: int) -> np.ndarray:
    """A random order. By a hash, where a shuffle would depend on numpy's version and on the order of the file."""
    return np.argsort(np.fromiter((cache.row_hash([seed, int(key)]) for key in keys), np.uint64), kind="stable")


def _rows_to_hold_out(
    parts: list[PreparedSource], settings: DataSettings, seed: int, split_by: SplitBy
) -> list[np.ndarray]:
    """Return the rows' numbers in each source."""
    every = np.concatenate([part.rows.column(split_by) for part in parts])
    keys, sizes = np.unique(every, return_counts=True)
    if len(keys) < 2:
        raise InputError(
            f"data.eval_fraction splits by prompt, but the {len(every):,} rows kept of {parts[0].name} have only one"
        )
    order = _ranked(keys, seed)
    count = np.searchsorted(sizes[order].cumsum(), round(settings.eval_fraction * len(every))) + 1
    chosen = keys[order[: min(int(count), len(keys) - 1)]]
    return [np.unique(part.rows.column("origin")[np.isin(part.rows.column(split_by), chosen)]) for part in parts]


def _halves(part: PreparedSource, held_out: np.ndarray, limit: int | None) -> tuple[PreparedSource, PreparedSource]:
    origins = part.rows.column("origin")
    return (
        part._replace(rows=part.rows.select(~np.isin(origins, held_out))),
        part._replace(rows=part.rows.select(np.isin(origins, held_out[:limit])), weight=1.0, held_out=True),
    )


def _weighted(part: PreparedSource, seed: int) -> Rows:
    """Each row as many times as the weight's whole part, and a share of the rows once more."""
    rows = part.rows
    if part.weight == 1:
        return rows
    if not (total := round(part.weight * len(rows))):
        raise InputError(f"{part.name}: a weight of {part.weight:g} leaves none of its {len(rows):,} rows")
    times, more = divmod(total, len(rows))
    some = np.sort(_ranked(rows.column("digest"), seed)[:more])
    return rows.select(np.concatenate([np.tile(np.arange(len(rows)), times), some]))


_INHERITED = "as_chat", "system", "chat_template_kwargs", "special_tokens", "max_length"
_KINDS: tuple[RowKind, ...] = "pairs", "completions", "prompts"


def like(data: DataSettings, **given: Any) -> DataSettings:
    """Settings for other rows than a run's. Its `columns` and `prompt_template` apply where they fit the rows."""
    plain = DataSettings(**{key: getattr(data, key) for key in _INHERITED} | given)
    mapping = {
        key: value for key in ("columns", "prompt_template") if (value := getattr(data, key)) and key not in given
    }
    if not mapping or any(_first(replace(plain, **mapping), kind) for kind in _KINDS):
        return replace(plain, **mapping)
    console.note(
        f"{plain.sources()[0][0].path} has other columns, so it is read without data.{' and data.'.join(mapping)}"
    )
    return plain


def load_set(name: str, config: Config, chat: ChatFormat, context_length: int, *, online: bool) -> Splits:
    given = {key: value for key, value in vars(config.eval.sets[name]).items() if value is not None}
    kind = given.pop("rows")
    try:
        settings = like(config.data, **given)
        kind = _kind(settings, rewarded=bool(config.rewards)) if kind == "auto" else kind
        if kind == "completions" and (row := _first(settings, kind)) and row.document:
            settings = replace(settings, as_chat=given.get("as_chat", False))
        max_length = context_length if settings.max_length == "auto" else settings.max_length
        if kind == "prompts" and not online and "max_length" not in given:
            max_length += config.rollout.max_new_tokens  # it bounds the rows that are trained on, and not the replies
        max_length = min(max_length, context_length)
        return load(settings, kind, chat, max_length=max_length, reserve=config.rollout.max_new_tokens)
    except InputError as error:
        message = re.sub(rf"\bdata\.({'|'.join(vars(config.eval.sets[name]))})\b", rf"eval.sets.{name}.\1", str(error))
        raise InputError(f"eval.sets.{name}: {message}") from error


def _first(settings: DataSettings, kind: RowKind) -> Row | None:
    """None if it is no row of that kind. Any other fault shows when all the rows are read."""
    entry, own = settings.sources()[0]
    source = sources.find(entry.path, own.subset, own.split)
    with contextlib.suppress(InputError):
        return next((row for _, row in read_rows(source, kind, replace(own, as_chat=False))), None)
    return None


def _kind(settings: DataSettings, *, rewarded: bool) -> RowKind:
    if _first(settings, "pairs"):
        return "pairs"
    row = _first(settings, "completions")
    if row is None or not any(isinstance(reply, str) or any(map(is_reply, reply)) for reply in row.replies):
        return "prompts"
    for_a_reward_to_check = rewarded and re.search(r"\b(answer|solution)\b", row.layout)
    return "prompts" if for_a_reward_to_check else "completions"
