"""The further sets of `eval.sets`, each read as the kind of rows that it holds."""

import contextlib
import re
from dataclasses import replace
from typing import Any

import numpy as np

from minirl.config.settings import Config, DataSettings
from minirl.core import console
from minirl.core.errors import InputError
from minirl.core.example import RowKind
from minirl.data import sources
from minirl.data.columns import Row
from minirl.data.pipeline import Splits, load, split_key
from minirl.data.preparation import read_rows
from minirl.data.store import Rows
from minirl.data.turns import is_reply

# How rows are put to the model. The other keys of `data` say how its own files are read.
_INHERITED = "as_chat", "system", "chat_template_kwargs", "special_tokens", "max_length"


def load_set(name: str, config: Config, tokenizer: Any, context_length: int, trained: Rows) -> Splits:
    given = {key: value for key, value in vars(config.eval.sets[name]).items() if value is not None}
    rows, inherited = given.pop("rows"), {key: getattr(config.data, key) for key in _INHERITED}
    try:
        settings = DataSettings(**inherited | given)
        kind, text = (
            _kind(settings, rewarded=bool(config.rewards)) if rows in ("auto", "completions") else (rows, False)
        )
        if text:
            settings = replace(settings, as_chat=given.get("as_chat", False), overlong=given.get("overlong", "split"))
        options = {"max_length": min(settings.max_length, context_length), "reserve": config.rollout.max_new_tokens}
        loaded = load(settings, kind if rows == "auto" else rows, tokenizer, **options)  # type: ignore[arg-type]
    except InputError as error:
        message = re.sub(r"\bdata\.(?=[a-z_]+\b)(?!jsonl?|csv|tsv|txt|parquet)", f"eval.sets.{name}.", str(error))
        raise InputError(f"eval.sets.{name}: {message}") from error
    if config.data.prompt_template and not settings.prompt_template and not text:
        console.note(f"  data.prompt_template is not applied. To apply it, set eval.sets.{name}.prompt_template")
    key = split_key(config.rollout)
    if seen := np.isin(loaded.train.column(key), trained.column(key)).sum():
        console.warn(f"eval.sets.{name}: {seen:,} of its {len(loaded.train):,} rows have a prompt that is trained on")
    return loaded


def _kind(settings: DataSettings, *, rewarded: bool) -> tuple[RowKind, bool]:
    """By the first row. Also whether that is running text."""
    entry, own = settings.sources()[0]
    source = sources.find(entry.path, own.subset, own.split)

    def first(kind: RowKind) -> Row | None:
        with contextlib.suppress(InputError):  # a fault that is not of the row's kind shows when the set is read
            return next((row for _, row in read_rows(source, kind, replace(own, as_chat=False))), None)
        return None

    if first("pairs"):
        return "pairs", False
    row = first("completions")
    if row is None or not any(isinstance(reply, str) or any(map(is_reply, reply)) for reply in row.replies):
        return "prompts", False
    checked_by_a_reward = rewarded and re.search(r"\b(answer|solution)\b", row.layout)
    return "prompts" if checked_by_a_reward else "completions", row.document
