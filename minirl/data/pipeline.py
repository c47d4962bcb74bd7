"""From the data settings to the rows to train and evaluate on."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minirl.config.settings import DataSettings
from minirl.core import console, paths, text
from minirl.core.errors import InputError, first_line
from minirl.core.example import RowKind
from minirl.core.files import digest_file
from minirl.data import sources, store
from minirl.data.preparation import Preparer, RowCounts
from minirl.data.rendering import Renderer
from minirl.data.store import Rows


class Splits(NamedTuple):
    train: Rows
    eval: Rows | None


class PreparedSource(NamedTuple):
    """One source, prepared."""

    name: str
    rows: Rows
    counts: RowCounts

    def lines(self) -> list[str]:
        kept = len(np.unique(self.rows.column("origin")))
        head = f"{self.name}: {self.counts.read:,} rows read ({self.counts.layout}), {kept:,} kept"
        return [head + (f", giving {len(self.rows):,} labelled rows" * (kept != len(self.rows))), *self.counts.lines()]


def template_hint(rows: Rows, tokenizer: Any) -> list[str]:
    if tokenizer.chat_template and isinstance(rows.take([0])[0].source, str):
        return ["  the rows are plain text, so the model's chat template is not used. data.as_chat=true applies it"]
    return []


def load(
    settings: DataSettings,
    kind: RowKind,
    tokenizer: Any,
    *,
    max_length: int,
    reserve: int = 0,
    seed: int = 0,
    columns: Sequence[str] = (),
) -> Splits:
    """The data as a recipe of this kind needs it. `reserve` is the room to leave after a prompt, for generation.

    `columns` count towards the fingerprint. Gives `tokenizer` the chat template that the settings name, and reports
    what was dropped or truncated.
    """
    parts = prepare(settings, kind, tokenizer, max_length=max_length, reserve=reserve, columns=columns)
    for part in parts:
        console.note("\n".join(part.lines() + template_hint(part.rows, tokenizer)))
    data = divide(parts, settings, seed)
    if settings.eval_fraction and data.eval:
        console.note(f"  {len(data.train):,} to train on, {len(data.eval):,} to evaluate on")
    return data


def prepare(
    settings: DataSettings, kind: RowKind, tokenizer: Any, *, max_length: int, reserve: int, columns: Sequence[str]
) -> list[PreparedSource]:
    """The training source, and the evaluation source if there is one."""
    reserve = reserve if kind == "prompts" else 0
    if reserve >= max_length:
        raise InputError(
            f"rollout.max_new_tokens ({reserve}) leaves no room for a prompt within {max_length} tokens, "
            "the lower of data.max_length and the model's context"
        )
    wanted = [(sources.find(settings.path, settings.subset, settings.split), settings)]
    if settings.eval_path is not None or settings.eval_split is not None:
        if settings.eval_fraction:
            raise InputError("set data.eval_fraction, or data.eval_path and data.eval_split, but not both")
        path = settings.path if settings.eval_path is None else settings.eval_path
        subset = settings.subset if path == settings.path else None
        held_out = sources.find(path, subset, settings.eval_split, held_out=True)
        wanted.append((held_out, replace(settings, limit=settings.eval_limit)))
    if settings.chat_template is not None:
        tokenizer.chat_template = _chat_template(settings.chat_template)
    renderer = Renderer(tokenizer)
    code = [
        [digest_file(file) for file in [*sorted(Path(__file__).parent.glob("*.py")), Path(text.__file__)]],
        [version("tokenizers"), version("transformers")],
        [renderer.digest, tokenizer.chat_template, tokenizer.special_tokens_map],
    ]

    parts = []
    for source, own in wanted:
        preparer = Preparer(own, kind, renderer, max_length, reserve)
        reading = [
            own.limit,
            own.columns,
            own.prompt_template,
            own.as_chat,
            own.overlong,
            own.encoding,
            max_length,
            reserve,
        ]
        examples = console.track(preparer.examples(source), "Tokenising", None)
        part = PreparedSource(
            source.name, *store.cached([source.identity(), reading, code], kind, columns, examples, preparer.counts)
        )
        if not part.counts.read:
            raise InputError(f"{source.name} has no rows")
        if not part.rows:
            raise InputError(
                "\n".join([f"{source.name}: no row is left of {part.counts.read:,}", *part.counts.lines()])
            )
        parts.append(part)
    return parts


def divide(parts: list[PreparedSource], settings: DataSettings, seed: int) -> Splits:
    rows = parts[0].rows
    if not settings.eval_fraction:
        return Splits(rows, parts[1].rows if len(parts) > 1 else None)
    keys, key_of, sizes = np.unique(rows.column("split_key"), return_inverse=True, return_counts=True)
    if len(keys) < 2:
        raise InputError(
            f"data.eval_fraction splits by prompt, but the {len(rows):,} rows kept of {parts[0].name} have only one"
        )
    # A hash, where a shuffle would depend on numpy's version and on the order of the file.
    ranks = np.fromiter((store.row_hash([seed, int(key)]) for key in keys), np.uint64, len(keys))
    order = np.argsort(ranks, kind="stable")
    count = np.searchsorted(sizes[order].cumsum(), round(settings.eval_fraction * len(rows))) + 1
    held = np.isin(key_of, order[: min(int(count), len(keys) - 1)])
    origins = rows.column("origin")
    first = np.unique(origins[held])[: settings.eval_limit]
    return Splits(rows.select(~held), rows.select(np.isin(origins, first)))


def _chat_template(name: str) -> Any:
    path = Path(paths.locate(name))
    if "{{" in name or "{%" in name:
        raise InputError("data.chat_template takes a file or a model's name. Save the template as a .jinja file")
    if path.is_file():
        try:
            return text.read_text(path)
        except (OSError, UnicodeError) as error:
            raise InputError(f"data.chat_template: cannot read {name}: {first_line(error)}") from error
    if path.suffix in (".jinja", ".jinja2", ".j2", ".txt"):
        raise InputError(f"data.chat_template: there is no file {name}")
    from transformers import AutoTokenizer

    try:
        template = AutoTokenizer.from_pretrained(paths.locate(name), trust_remote_code=False).chat_template
    except Exception as error:  # the hub client, the network and the loaders each have errors of their own
        raise InputError(f"data.chat_template: {name} is neither a file nor a model: {first_line(error)}") from error
    if not template:
        raise InputError(f"data.chat_template: {name} has no chat template")
    return template
