"""The further sets of `eval.sets`, each read as the kind of rows that it holds."""

import contextlib
import re
from dataclasses import replace
from typing import Any

from minirl.config.settings import Config, DataSettings
from minirl.core import console
from minirl.core.errors import InputError
from minirl.core.example import RowKind
from minirl.data import sources
from minirl.data.columns import Row
from minirl.data.pipeline import Splits, load
from minirl.data.preparation import read_rows
from minirl.data.turns import is_reply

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


def load_set(name: str, config: Config, tokenizer: Any, context_length: int, *, online: bool) -> Splits:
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
        return load(settings, kind, tokenizer, max_length=max_length, reserve=config.rollout.max_new_tokens)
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
