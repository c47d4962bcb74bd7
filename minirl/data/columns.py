"""A record's columns as the layouts see them, under `data.columns` and `data.prompt_template`."""

import os
import re
from contextlib import suppress
from typing import Any

from minirl.chat.messages import Content, messages_of, structured, text_of
from minirl.config.settings import DataSettings, RowKind
from minirl.data import dialects, media
from minirl.data.dialects import CONVERSATION_COLUMNS
from minirl.data.readers import Record, parse_cell
from minirl.errors import InputError
from minirl.text import normalise_name

COLUMNS = frozenset(
    {"text", "prompt", "completion", "chosen", "rejected", "label", "messages", "conversations"}
    | {"system", "tools", "question", "instruction", "input", "output", "history"}
    | {"preferred_output", "non_preferred_output"}
)

_TEMPLATE_FIELD = re.compile(r"\{\{|\}\}|\{(\w[\w .-]*)\}")  # a doubled brace, or `{name}`
_CHAT_COLUMN = re.compile(r"(\w+_)?history|reasoning(_content)?|thinking|system_(prompt|message)|tool_calls")


def column_names(settings: DataSettings) -> frozenset[str]:
    """Return the normalised name of every column that could be read under these settings."""
    names = set(COLUMNS)
    fields = _TEMPLATE_FIELD.findall(settings.prompt_template or "")
    for name in filter(None, [*settings.columns.values(), *fields]):
        path = normalise_name(name)
        names |= {path, path.partition(".")[0]}
    return frozenset(names)


class Columns:
    """Remembers which of a record's columns were read: they name the layout, and the rest go with the row."""

    reads_images = True
    keeps_unrepeated_prompt = True

    def __init__(self, record: Record, settings: DataSettings) -> None:
        self.record = record
        self.settings = settings
        self.notes = list(record.notes)
        self.layout: list[str] = []
        self._used: set[str] = set()
        self._in_prompt: set[str] = set()  # the fields of `data.prompt_template`
        if record.refusal:
            self.refuse(record.refusal)

        # The record's own columns, by their normalised names.
        self.original: dict[str, Any] = {}
        for name, value in record.values.items():
            name = normalise_name(name)
            if name in self.original and name in column_names(settings):
                raise InputError(f"two columns are both named {name!r}, but for case or spaces")
            self.original[name] = value

        # `{prompt: question}` makes `question` the prompt, and `{system: ""}` hides `system`.
        self._mapped: dict[str, Any] = {}
        self._hidden: set[str] = set()
        for ours, theirs in settings.columns.items():
            if theirs:
                self._mapped[normalise_name(ours)] = self._look_up(theirs, "data.columns")
            self._hidden.add(normalise_name(theirs or ours))

        # What the layouts see.
        self.values = dict(self.original)
        for name in self._hidden:
            self.values.pop(name, None)
        self.values |= self._mapped
        if settings.prompt_template is not None:
            self.values["prompt"] = _TEMPLATE_FIELD.sub(self._fill_field, settings.prompt_template)
        self.user_chose_prompt = settings.prompt_template is not None or "prompt" in self._mapped

    def _look_up(self, name: str, setting: str) -> Any:
        """Return a column, or a field inside one, as `meta.gold` or `answers.0` names it."""
        if normalise_name(name) in self.original:
            return self.original[normalise_name(name)]
        column, *path = map(normalise_name, name.split("."))
        with suppress(LookupError, ValueError):
            value = self.original[column]
            for step in path:
                if isinstance(value, str):
                    value = structured(value, f"`{column}`")
                value = _fields_of(value)[step]
            return value
        raise InputError(f"{setting} names the column {name!r}, but the row has {self.listing()}")

    def _fill_field(self, match: re.Match[str]) -> str:
        """Return the text for one match of `_TEMPLATE_FIELD` in `data.prompt_template`."""
        if not match[1]:
            return match[0][0]  # a doubled brace stands for one
        name = normalise_name(match[1])
        if not self.is_template_field(name):
            return match[0]
        self._in_prompt.add(name)
        value = self._mapped.get(name)
        if name not in self._mapped:
            value = self._look_up(match[1], "data.prompt_template")
        return str(value) if isinstance(value, float) else text_of(value, f"`{match[1]}`")

    def is_template_field(self, name: str) -> bool:
        """Return whether `{name}` is to be filled in. `{x.y}` is text if the row has no `x`."""
        return "." not in name or name in self.original or name.partition(".")[0] in self.original

    def translate_dialects(self) -> None:
        self.values = dialects.translate(self.values, self._in_prompt)

    def refuse(self, reason: str) -> None:
        """Stop at a row that could be read, but would not be trained on as its author meant it."""
        raise InputError(reason)

    def listing(self) -> str:
        """Return the record's column names, for a message."""
        shown = []
        for name, value in self.record.values.items():
            shown.append(f"`{name:.40}` (null)" if value is None else f"`{name:.40}`")
        return ", ".join(shown[:30]) or "no columns"

    def first(self, *names: str) -> str | None:
        """Return the first of `names` whose column is there and is not null."""
        for name in names:
            if self.values.get(name) is not None:
                return name
        return None

    def optional(self, name: str) -> Any:
        """Return a column that rows of one layout may have or lack."""
        self._used.add(name)
        return self.values.get(name)

    def take(self, name: str) -> Any:
        """Return a column that is a part of the layout."""
        self.layout.append(name)
        return self.optional(name)

    def content(self, name: str) -> Content:
        """Return a column that is a part of the layout, as text or as messages."""
        value = self.take(name)
        if isinstance(value, InputError):  # from `dialects.translate`
            raise value
        if name in CONVERSATION_COLUMNS or (isinstance(value, list | dict) and name != "text"):
            return messages_of(value, f"`{name}`")
        return text_of(value, f"`{name}`")

    def images(self) -> list[Any]:
        """Return the images in the row's `images` or `image`. A name such as `python:3.11` is no picture."""
        name = next((name for name in media.IMAGE_COLUMNS if media.items_of(self.values.get(name))), None)
        if name is None:
            return []
        value = self.values[name]
        if isinstance(value, str) and value.lstrip().startswith("["):  # a list in a table's cell
            value = parse_cell(value)
        items = media.items_of(value)
        if isinstance(value, list) and items and len(items) < len(value):
            raise InputError(f"`{name}` has an empty entry among its images")
        if self.record.among_images or any(map(media.is_media, items)):
            return items
        is_file = any(os.path.isfile(self.record.folder / str(item)) for item in items)  # noqa: PTH113 - it never raises
        other_values = [each for key, each in self.values.items() if key != name]
        has_place = media.PLACEHOLDER.search(str(other_values))
        return items if is_file or has_place else []

    def needing_chat(self) -> list[str]:
        """Return the columns that the row has, and for which only a conversation has a place."""
        present = [name for name in ("system", "tools") if self.values.get(name)]
        return [name for name in present if name not in self._in_prompt]

    def overlooked(self) -> list[str]:
        """Return the columns that were not read, though they look like a part of a conversation."""
        names = []
        for name, value in self.values.items():
            if name in self._used or name in self._in_prompt or not value:
                continue
            holds_turns = dialects.is_conversation(value) and name not in COLUMNS
            if holds_turns or _CHAT_COLUMN.fullmatch(name):
                names.append(name)
        return names

    def others(self, kind: RowKind) -> dict[str, Any]:
        """Return the columns that go with the row, under both their own and normalised names."""
        # Beside a prompt, even a reply that was read is kept, for a reward function to check.
        consumed = {"prompt"} if kind == "prompts" else self._used
        consumed = consumed - self._hidden
        both = self.original | self.record.values
        kept = {name: value for name, value in both.items() if normalise_name(name) not in consumed}
        return kept | self._mapped


def has_images(record: Record, settings: DataSettings) -> bool:
    """Return whether a record has images in a column. What else is wrong with it shows later."""
    with suppress(InputError):
        return bool(Columns(record, settings).images())
    return False


def _fields_of(value: Any) -> dict[str, Any]:
    """Return an object's values by their normalised keys, or a list's by their indices."""
    if isinstance(value, list):
        return {str(index): item for index, item in enumerate(value)}
    if isinstance(value, dict):
        return {normalise_name(str(key)): item for key, item in value.items()}
    return {}
