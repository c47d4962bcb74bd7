"""Loads a run's data: prepares each source, holds rows out, and mixes the sources by weight.

`load_splits` is the one way to get tokenised rows. `load_set` calls it for an entry of `eval.sets`.
"""

import inspect
import re
from collections.abc import Sequence
from dataclasses import fields, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from minirl import console
from minirl.chat.format import ChatFormat
from minirl.chat.messages import is_reply
from minirl.config.settings import Config, DataSettings, RolloutSettings, RowKind, SourceSettings
from minirl.data import cache
from minirl.data.cache import RowCounts, Rows
from minirl.data.columns import Columns
from minirl.data.layouts import Row
from minirl.data.prepare import Preparer, TaskColumns, TaskPreparer
from minirl.data.sources import DataSource, find_source, read_rows
from minirl.errors import InputError
from minirl.files import digest_file
from minirl.pins import Pins

# The cache's column in which no held-out row equals a training row: its prompt's hash, or its own.
SplitBy = Literal["split_key", "digest"]


class PreparedSource(NamedTuple):
    """One source's tokenised rows, and the account of how they were read."""

    name: str
    rows: Rows
    counts: RowCounts
    settings: DataSettings  # with the source's own keys in place
    weight: float
    held_out: bool
    hints: list[str]  # for the user

    @property
    def chat(self) -> bool:
        """Whether the rows are conversations. All rows of a source have one layout."""
        first_row = self.rows.take([0])[0]
        return not isinstance(first_row.source, str)

    def lines(self) -> list[str]:
        """Return the report of how many rows were kept, and of why others were not."""
        kept = len(np.unique(self.rows.column("origin")))
        head = f"{self.name}: {self.counts.read:,} rows read ({self.counts.layout}), {kept:,} kept"
        if kept != len(self.rows):
            noun = "labelled rows" if self.rows.kind == "labelled" else "rows"
            head += f", giving {len(self.rows):,} {noun}"
        if self.weight != 1:
            head += f", at weight {self.weight:g}"
        return [head, *self.counts.lines()]


class Splits(NamedTuple):
    """The rows to train on and to evaluate on, and the sources that they come from."""

    train: Rows
    eval: Rows | None
    # Each source's share of `train`, and of `eval`. Under `eval_fraction`, one source gives both.
    parts: list[PreparedSource]
    # Under `eval_fraction`, the numbers of the held-out rows in each source.
    held_out: Sequence[np.ndarray] = ()
    # The sources as they were read, before rows were held out of them or weighted.
    sources: Sequence[PreparedSource] = ()

    @property
    def chat(self) -> bool:
        """Whether any training rows are conversations."""
        return any(part.chat for part in self._training_parts())

    @property
    def marked_up(self) -> bool:
        """Whether the model learns a template's tokens, from turns or from text that has them."""
        modes = [part.settings.special_tokens for part in self._training_parts()]
        return self.chat or "tokens" in modes

    @property
    def has_images(self) -> bool:
        return any(part.counts.images for part in self.parts)

    def added_tokens(self) -> set[int]:
        """Return the tokenizer's added tokens that occur in the training rows."""
        ids: set[int] = set()
        for part in self._training_parts():
            ids.update(part.counts.added)
        return ids

    def _training_parts(self) -> list[PreparedSource]:
        return [part for part in self.parts if not part.held_out]


def load_splits(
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
    preparer: type[Preparer] = Preparer,
) -> Splits:
    """Return the data that `settings` name, as a recipe that takes this kind of rows needs it.

    `reserve` is the room to leave after a prompt, for generation. `columns` are those that the
    recipe reads, which count towards the fingerprint. `pins` holds the run's hub commits.
    `held_out` repeats the split of an earlier `Splits`. Unless `quiet`, the rows that were dropped
    or truncated are reported. `preparer` is the class that reads and tokenises the rows.
    """
    if kind != "prompts":
        reserve = 0
    if reserve >= max_length:
        raise InputError(
            f"rollout.max_new_tokens ({reserve}) leaves no room for a prompt within {max_length} "
            "tokens, the lower of data.max_length and the model's context"
        )

    # All sources are found before any is tokenised, so that a mistyped path fails at once.
    pins = pins or Pins()
    found = []
    for entry, own, is_held_out in _source_settings(settings):
        source = find_source(entry.path, own.subset, own.split, held_out=is_held_out, pins=pins)
        found.append((source, own, entry.weight, is_held_out))

    tokenising_key = _tokenising_key(chat, preparer)
    sources = []
    for source, own, weight, is_held_out in found:
        own_chat = chat.with_special_tokens(own.special_tokens)
        own_preparer = preparer(own, kind, own_chat, max_length, reserve, columns)
        rows, counts = _prepare(source, own_preparer, tokenising_key)
        sources.append(
            PreparedSource(source.name, rows, counts, own, weight, is_held_out, own_preparer.hints(rows, counts))
        )
    if not quiet:
        for prepared in sources:
            console.note("\n".join(prepared.lines() + prepared.hints))

    splits = _divide(sources, settings, seed, split_by, held_out)
    if settings.eval_fraction and splits.eval and not quiet:
        console.note(f"  {len(splits.train):,} to train on, {len(splits.eval):,} to evaluate on")
    return splits


# Preparing the sources


def _source_settings(settings: DataSettings) -> list[tuple[SourceSettings, DataSettings, bool]]:
    """Return each source's entry, its settings, and whether it is held out. Those come last."""
    wanted = [(entry, own, False) for entry, own in settings.sources()]
    if settings.eval_path is None and settings.eval_split is None:
        return wanted
    if settings.eval_fraction:
        choices = "data.eval_fraction, or data.eval_path and data.eval_split"
        raise InputError(f"set {choices}, but not both")

    # The training data's `split`, `limit` and weights do not apply to the held-out data.
    if settings.eval_path is None:
        for entry, own in settings.sources():
            own = replace(own, split=settings.eval_split, limit=settings.eval_limit)
            wanted.append((replace(entry, weight=1.0), own, True))
        return wanted
    subset = settings.subset if settings.eval_path == settings.path else None
    shared = replace(settings, subset=subset, split=settings.eval_split, limit=settings.eval_limit)
    return wanted + [(entry, own, True) for entry, own in shared.sources("eval_path")]


def _tokenising_key(chat: ChatFormat, preparer: type[Preparer]) -> list[Any]:
    """Return a key that changes with the tokenizer, and with the code that makes the tokens."""
    package = Path(__file__).parents[1]
    code = [
        *sorted(package.glob("data/*.py")),
        *sorted(package.glob("chat/*.py")),
        *sorted(package.glob("vision/*.py")),
        package / "images.py",
        package / "text.py",
        Path(inspect.getfile(preparer)),
    ]
    return [
        [digest_file(file) for file in code],
        [preparer.__qualname__, version("tokenizers"), version("transformers")],
        [chat.digest, chat.tokenizer.chat_template, chat.tokenizer.special_tokens_map],
    ]


def _prepare(source: DataSource, preparer: Preparer, tokenising_key: list[Any]) -> tuple[Rows, RowCounts]:
    """Return a source's rows and their counts, from the cache if they are there."""
    # The source's identity stands for `path`, `subset` and `split`, and weights are applied later.
    names = {each.name for each in fields(SourceSettings)} - {"path", "subset", "split", "weight"}
    key = [
        source.identity(),
        {name: getattr(preparer.settings, name) for name in names},
        [preparer.kind, preparer.max_length, preparer.reserve, preparer.columns],
        tokenising_key,
    ]
    template = preparer.chat.template
    if template.load_processor is not None:  # the rows may then name files beside their own
        key += [[str(file.absolute().parent) for file in source.files], preparer.settings.processor_kwargs]
    table = console.track(preparer.table(source), "Tokenising", None)
    rows, counts = cache.load_or_write(key, preparer.kind, table, preparer.counts, lambda: template.processor.digest)

    if not counts.read:
        raise InputError(f"{source.name} has no rows")
    if counts.unshown > counts.read / 2:
        head = (
            f"{source.name}: the chat template cannot show most of the {counts.read:,} rows. "
            "Choose a model or a data.chat_template that shows all of them"
        )
        raise InputError("\n".join([head, *counts.lines()]))
    if not rows:
        head = f"{source.name}: no row is left of {counts.read:,}"
        raise InputError("\n".join([head, *counts.lines()]))
    return rows, counts


# Holding rows out, and weighting


def split_key(rollout: RolloutSettings) -> SplitBy:
    """Return what a held-out row must not share with a training row.

    That is its prompt. In an environment or for an agent, though, rows with the same prompt are different tasks if
    their other columns differ.
    """
    return "digest" if rollout.environment or rollout.agent else "split_key"


def untrained(rows: Rows, trained: Rows, split_by: SplitBy) -> Rows:
    """Return the `rows` whose prompts are not among those of `trained`.

    Where all rows have one prompt, their replies tell them apart, so whole rows are compared.
    """
    column = "question" if split_by == "split_key" else "digest"
    if column == "question" and rows.kind == trained.kind != "prompts":
        questions = np.append(rows.column("question"), trained.column("question"))
        if len(np.unique(questions)) <= 1:
            column = "digest"
    is_trained = np.isin(rows.column(column), trained.column(column))
    return rows.select(~is_trained)


def _divide(
    sources: list[PreparedSource],
    settings: DataSettings,
    seed: int,
    split_by: SplitBy,
    held_out: Sequence[np.ndarray],
) -> Splits:
    """Return the splits. Rows are held out before weighting, so no copy of one is trained on."""
    parts = sources
    if settings.eval_fraction:
        held_out = held_out or _choose_held_out(sources, settings.eval_fraction, seed, split_by)
        parts = []
        for source, numbers in zip(sources, held_out, strict=True):
            parts += _split_source(source, numbers, settings.eval_limit)
    parts = [part._replace(rows=_weighted_rows(part, seed)) for part in parts]

    train_rows = Rows.concatenated([part.rows for part in parts if not part.held_out])
    eval_parts = [part.rows for part in parts if part.held_out]
    eval_rows = Rows.concatenated(eval_parts) if eval_parts else None
    return Splits(train_rows, eval_rows, parts, held_out, sources)


def _random_order(keys: np.ndarray, seed: int) -> np.ndarray:
    """Return the indices of `keys` in a random order.

    They are sorted by a hash, since a shuffle would depend on numpy's version and the file's order.
    """
    hashes = np.fromiter((cache.row_hash([seed, int(key)]) for key in keys), np.uint64)
    return np.argsort(hashes, kind="stable")


def _choose_held_out(sources: list[PreparedSource], fraction: float, seed: int, split_by: SplitBy) -> list[np.ndarray]:
    """Return the numbers of the rows to hold out of each source. Rows of one key stay together."""
    row_keys = np.concatenate([source.rows.column(split_by) for source in sources])
    keys, sizes = np.unique(row_keys, return_counts=True)
    if len(keys) < 2:
        raise InputError(
            f"data.eval_fraction splits by prompt, but the {len(row_keys):,} rows kept of "
            f"{sources[0].name} have only one"
        )

    # Keys are taken in a random order until they have enough rows, but one is left to train on.
    order = _random_order(keys, seed)
    wanted_rows = round(fraction * len(row_keys))
    enough_keys = int(np.searchsorted(sizes[order].cumsum(), wanted_rows)) + 1
    chosen = keys[order[: min(enough_keys, len(keys) - 1)]]

    numbers = []
    for source in sources:
        is_chosen = np.isin(source.rows.column(split_by), chosen)
        numbers.append(np.unique(source.rows.column("origin")[is_chosen]))
    return numbers


def _split_source(source: PreparedSource, held_out: np.ndarray, limit: int | None) -> list[PreparedSource]:
    """Return a source's part to train on and its part to evaluate on, each if it has any rows."""
    origins = source.rows.column("origin")
    train_rows = source.rows.select(~np.isin(origins, held_out))
    eval_rows = source.rows.select(np.isin(origins, held_out[:limit]))
    train_part = source._replace(rows=train_rows)
    eval_part = source._replace(rows=eval_rows, weight=1.0, held_out=True)
    return [part for part in (train_part, eval_part) if part.rows]


def _weighted_rows(part: PreparedSource, seed: int) -> Rows:
    """Return each row as often as the weight's whole part says, and a random share once more."""
    rows = part.rows
    if part.weight == 1:
        return rows
    total = round(part.weight * len(rows))
    if not total:
        cause = f"a weight of {part.weight:g} leaves none of its {len(rows):,} rows"
        raise InputError(f"{part.name}: {cause}")
    copies, remainder = divmod(total, len(rows))
    every_row = np.tile(np.arange(len(rows)), copies)
    once_more = np.sort(_random_order(rows.column("digest"), seed)[:remainder])
    return rows.select(np.concatenate([every_row, once_more]))


# Other data than the run's own

_INHERITED = ("as_chat", "system", "chat_template_kwargs", "processor_kwargs", "special_tokens", "max_length")
_INHERITED_IF_THEY_FIT = ("columns", "prompt_template")
_KINDS: tuple[RowKind, ...] = ("pairs", "completions", "prompts")


def inherited_settings(config: Config, **given: Any) -> DataSettings:
    """Return settings that read other rows in the way that a run reads its own, but for `given`.

    The run's `columns` and `prompt_template` apply only if the rows have the columns they name.
    """
    data = config.data
    inherited = {key: getattr(data, key) for key in _INHERITED}
    unmapped = DataSettings(**(inherited | given))
    keys = [key for key in _INHERITED_IF_THEY_FIT if getattr(data, key) and key not in given]
    mapped = replace(unmapped, **{key: getattr(data, key) for key in keys})
    columns_class = TaskColumns if config.rollout.agent else Columns
    if not keys or any(_first_row(mapped, kind, columns_class) for kind in _KINDS):
        return mapped
    entry, _ = unmapped.sources()[0]
    unused = " and ".join(f"data.{key}" for key in keys)
    console.note(f"{entry.path} has other columns, so it is read without {unused}")
    return unmapped


def load_set(name: str, config: Config, chat: ChatFormat, context_length: int, *, online: bool) -> Splits:
    """Return the rows of `eval.sets.<name>`, in `train`, read as the kind of rows that they are."""
    set_keys = vars(config.eval.sets[name])
    given = {key: value for key, value in set_keys.items() if value is not None}
    kind = given.pop("rows")
    reserve = config.rollout.max_new_tokens
    try:
        settings = inherited_settings(config, **given)
        if kind == "auto" and config.rollout.agent and not _first_row(settings, "completions"):
            kind = "prompts"  # an agent's tasks need not have any known column
        if kind == "auto":
            kind = _guess_kind(settings, has_rewards=bool(config.rewards))
        first_row = _first_row(settings, kind) if kind == "completions" else None
        if first_row and first_row.document:  # running text has no turns for the run's `as_chat`
            settings = replace(settings, as_chat=given.get("as_chat", False))

        max_length = context_length if settings.max_length == "auto" else settings.max_length
        if kind == "prompts" and not online and "max_length" not in given:
            max_length += reserve  # the run's limit is on its own rows, and not on sampled replies
        max_length = min(max_length, context_length)
        preparer = TaskPreparer if config.rollout.agent and kind == "prompts" else Preparer
        return load_splits(settings, kind, chat, max_length=max_length, reserve=reserve, preparer=preparer)
    except InputError as error:
        # Advice to set a key of `data` must name the set's own key.
        data_key = rf"\bdata\.({'|'.join(set_keys)})\b"
        message = re.sub(data_key, rf"eval.sets.{name}.\1", str(error))
        raise InputError(f"eval.sets.{name}: {message}") from error


def _first_row(settings: DataSettings, kind: RowKind, columns_class: type[Columns] = Columns) -> Row | None:
    """Return the data's first row, or None if it cannot be read as this kind."""
    entry, own = settings.sources()[0]
    source = find_source(entry.path, own.subset, own.split)
    try:
        return next(read_rows(source, kind, replace(own, as_chat=False), columns_class), None)
    except InputError:  # if the fault is not the kind's, it shows when all the rows are read
        return None


def _guess_kind(settings: DataSettings, *, has_rewards: bool) -> RowKind:
    """Return the richest kind of rows that the data's first row can be read as."""
    if _first_row(settings, "pairs"):
        return "pairs"
    row = _first_row(settings, "completions")
    if row is None:
        return "prompts"
    has_reply = any(isinstance(reply, str) or any(map(is_reply, reply)) for reply in row.replies)
    is_for_a_reward = has_rewards and re.search(r"\b(answer|solution)\b", row.layout)
    return "completions" if has_reply and not is_for_a_reward else "prompts"
