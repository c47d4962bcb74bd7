"""Reads a record in any known layout as a `Row`: a prompt and its replies.

A layout is a set of columns, such as `prompt`/`completion`, `messages`, `chosen`/`rejected` or
Alpaca's `instruction`/`input`/`output`. Which of them are read depends on the kind of rows that the
recipe takes, so one file of pairs also serves a recipe that needs only prompts.
"""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from minirl.chat import messages
from minirl.chat.messages import Content, Message, messages_of, structured, text_of, turn
from minirl.config.settings import DataSettings, RowKind
from minirl.data import dialects
from minirl.data.dialects import CONVERSATION_COLUMNS
from minirl.data.readers import Record, parse_cell
from minirl.errors import InputError
from minirl.images import BASE64_IMAGE, WRITTEN
from minirl.text import normalise_name

COLUMNS = frozenset(
    {"text", "prompt", "completion", "chosen", "rejected", "label", "messages", "conversations"}
    | {"system", "tools", "question", "instruction", "input", "output", "history"}
    | {"preferred_output", "non_preferred_output"}
)
LABELS = dialects.BOOLEANS | {"desirable": True, "undesirable": False}

_NEEDED_COLUMNS = {
    "prompts": "`prompt`, `messages` or `text`",
    "completions": "`prompt` and `completion`, `messages` or `text`",
    "pairs": "`chosen` and `rejected`",
    "labelled": "`label` beside `prompt` and `completion` or `messages`, or else `chosen` and `rejected`",
}
_OTHER_CONVERSATIONS = "the replies are whole conversations, but do not begin with the prompt's turns"
_TEMPLATE_FIELD = re.compile(r"\{\{|\}\}|\{(\w[\w .-]*)\}")  # a doubled brace, or `{name}`
_CHAT_COLUMN = re.compile(r"(\w+_)?history|reasoning(_content)?|thinking|system_(prompt|message)|tool_calls")

_IMAGE_COLUMNS = ("images", "image")
_MEDIA_KEY = re.compile(r"(image|video|audio)s?(_(url|path)s?)?")
_MEDIA_SUFFIXES = "png|jpe?g|jfif|webp|gif|bmp|tiff?|avif|heic|mp[34]|mov|avi|webm|wav|flac|ogg"
_MEDIA_FILE = re.compile(rf"\A((data|https?):|{BASE64_IMAGE})|\.({_MEDIA_SUFFIXES})\s*\Z", re.IGNORECASE)
_IMAGE_FILE = re.compile(r"\.(png|jpe?g|webp)\Z", re.IGNORECASE)
_MEDIA_PLACEHOLDER = re.compile(r"<\|?(image|img|video|audio)(\w*| \d+)\|?>|\[IMG\]|\\ufdd2")  # and no tag of HTML


@dataclass
class Row:
    """A prompt with no reply, with one, or with the chosen and the rejected one.

    The prompt and the replies are all strings, or all lists of messages.
    """

    prompt: Content
    replies: list[Any]
    where: str = ""  # the file and row, for messages
    layout: str = ""  # the columns that were read, and whether as chat: "prompt/completion, plain"
    label: bool | None = None
    options: dict[str, Any] = field(default_factory=dict)  # for the chat template
    columns: dict[str, Any] = field(default_factory=dict)  # the others, for recipes and rewards
    document: bool = False  # the reply is running text that answers nothing
    notes: list[str] = field(default_factory=list)  # to be counted and reported
    images: list[Any] = field(default_factory=list)  # as its column gives them, until they are placed
    folder: Path = Path()  # to which their paths are relative


def column_names(settings: DataSettings) -> frozenset[str]:
    """Return the normalised name of every column that could be read under these settings."""
    names = set(COLUMNS)
    fields = _TEMPLATE_FIELD.findall(settings.prompt_template or "")
    for name in filter(None, [*settings.columns.values(), *fields]):
        path = normalise_name(name)
        names |= {path, path.partition(".")[0]}
    return frozenset(names)


class Columns:
    """A record's columns under `data.columns` and `data.prompt_template`.

    It remembers which columns were read: they name the layout, and the rest go with the row.
    """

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
        name = next((name for name in _IMAGE_COLUMNS if _items_of(self.values.get(name))), None)
        if name is None:
            return []
        value = self.values[name]
        if isinstance(value, str) and value.lstrip().startswith("["):  # a list in a table's cell
            value = parse_cell(value)
        items = _items_of(value)
        if isinstance(value, list) and items and len(items) < len(value):
            raise InputError(f"`{name}` has an empty entry among its images")
        if self.record.among_images or any(map(_is_media_file, items)):
            return items
        is_file = any(os.path.isfile(self.record.folder / str(item)) for item in items)  # noqa: PTH113 - it never raises
        other_values = [each for key, each in self.values.items() if key != name]
        has_place = _MEDIA_PLACEHOLDER.search(str(other_values))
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


def unread_images(row: Row) -> dict[str, bool]:
    """Return the row's other columns that may hold images, each with whether it surely does."""
    found = {}
    for name, value in row.columns.items():
        for item in _items_of(value)[:1]:
            if isinstance(item, dict) and item.keys() == {"bytes", "path"}:  # as `datasets` stores one
                found[name] = True
            elif isinstance(item, str) and (name in _IMAGE_COLUMNS or _IMAGE_FILE.search(item[-8:])):
                found[name] = False
    return found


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


def parse_row(columns: Columns, kind: RowKind) -> Row:
    """Return a record's prompt and replies, as a recipe that takes this kind of rows sees them."""
    _unpack_openai_request(columns)
    columns.translate_dialects()

    reply_names = _reply_columns(columns, kind)
    prompt, is_chat_layout = _read_prompt(columns, reply_names, kind)
    # A prompt needs no replies, unless they are conversations that may hold more of its turns.
    replies_are_turns = isinstance(columns.values.get("chosen"), list)
    if kind == "prompts" and prompt is not None and not replies_are_turns:
        reply_names = []
    replies = [columns.content(name) for name in reply_names]
    row = Row("", replies, columns.record.where, notes=columns.notes, folder=columns.record.folder)
    row.images = columns.images() if columns.reads_images else []
    if reply_names == ["text"]:
        prompt = ""
        row.document = True

    # Beside running text, a label is as likely to be a topic or a sentiment as a verdict.
    takes_label = kind == "labelled" or (kind == "completions" and not row.document)
    if takes_label and len(replies) < 2 and "label" in columns.values:
        row.label = _parse_label(columns.take("label"))

    # With no column for the reply, a conversation is split into a prompt and a reply.
    is_whole_chat = not replies and any(name in columns.layout for name in CONVERSATION_COLUMNS)
    reply_count = 1 if is_whole_chat else len(replies)
    if not _suffices(kind, reply_count, prompt is not None, row.label is not None):
        raise InputError(
            f"this recipe needs {_NEEDED_COLUMNS[kind]}, but the row has {columns.listing()}. "
            "Map other names with data.columns, as data.columns.prompt=question"
        )

    has_turns = any(isinstance(part, list) for part in (prompt, *replies))
    is_chat = is_chat_layout or has_turns or columns.settings.as_chat or bool(row.images)
    if is_chat:
        if is_whole_chat and isinstance(prompt, list):
            _split_conversation(row, prompt, kind)
        else:
            _build_conversation(row, prompt, columns)
        is_transcript = is_whole_chat or reply_names in (["output"], ["text"])
        if kind == "completions" and row.label is None and is_transcript:
            _train_on_every_turn(row)
        _add_system_turn(row, columns)
        _add_template_options(row, columns)
    else:
        _build_plain_text(row, prompt, columns.settings)
    _check_nothing_is_lost(row, columns, kind)

    row.layout = f"{'/'.join(columns.layout)}, {'chat' if is_chat else 'plain'}"
    row.columns = columns.others(kind)
    if row.images:  # the preparer puts them back once it has read them
        row.columns = _without_images(row.columns, columns)
    if is_chat and "tools" in columns.values:
        # Parsed, so that a reward model's template can take them.
        row.columns["tools"] = row.options.get("tools")
        if structured(columns.values["tools"], "`tools`") == []:  # in an episode, it offers no tool
            row.columns["tools"] = []
    return row


def _without_images(others: dict[str, Any], columns: Columns) -> dict[str, Any]:
    """Return a row's other columns without those of its images."""
    names = set(_IMAGE_COLUMNS)
    image = columns.values.get("image")
    if columns.values.get("images") and isinstance(image, str) and not _is_media_file(image):
        names.remove("image")  # it is a container's, say
    names |= {normalise_name(columns.settings.columns.get(name, name)) for name in names}
    return {name: value for name, value in others.items() if normalise_name(name) not in names}


# Choosing the columns


def _unpack_openai_request(columns: Columns) -> None:
    """In OpenAI's layout for pairs, make columns of the `messages` and `tools` in `input`."""
    if not columns.first("preferred_output"):
        return
    request = structured(columns.take("input"), "`input`")
    if not isinstance(request, dict) or "messages" not in request:
        raise InputError("`preferred_output` needs `input.messages` beside it")
    columns.values |= {name: request[name] for name in ("messages", "tools") if name in request}


def _reply_columns(columns: Columns, kind: RowKind) -> list[str]:
    """Return the names of the columns that hold replies: none, one, or a pair."""
    if columns.first("preferred_output"):
        return ["preferred_output", "non_preferred_output"]

    single = columns.first("completion")
    if not single and columns.first("instruction"):
        single = columns.first("output")
    prefers_single = kind == "completions" or (kind == "labelled" and columns.first("label"))
    if single and prefers_single:
        return [single]
    if "chosen" in columns.values and "rejected" in columns.values:
        return ["chosen", "rejected"]
    if single:
        return [single]

    has_other_text = columns.user_chose_prompt or columns.first(*CONVERSATION_COLUMNS)
    if kind != "prompts" and columns.first("text") and not has_other_text:
        return ["text"]
    return []


def _read_prompt(columns: Columns, replies: list[str], kind: RowKind) -> tuple[Content | None, bool]:
    """Return the prompt, or None if it has no column, and whether its layout is always chat."""
    if replies == ["text"]:
        return None, False
    conversation = columns.first(*CONVERSATION_COLUMNS)
    prefers_prompt = columns.user_chose_prompt or (replies and columns.first("prompt"))
    if conversation and not prefers_prompt:
        return columns.content(conversation), True
    if columns.first("prompt"):
        return columns.content("prompt"), False
    if columns.first("instruction"):
        return _read_alpaca_prompt(columns), True
    question = columns.first("question", "input")
    if question and len(replies) == 2:
        return columns.content(question), True
    if kind == "prompts" and not replies and columns.first("text"):
        return columns.content("text"), False
    return None, False


def _read_alpaca_prompt(columns: Columns) -> list[Message]:
    """Return the turns of `history`, and then `instruction` and `input` as one turn."""
    parts = [text_of(columns.take("instruction"), "`instruction`"), columns.optional("input")]
    question = "\n".join(text_of(part, "`input`") for part in parts if part not in (None, ""))

    history = structured(columns.optional("history"), "`history`") or []
    malformed = "`history` must be a list of [instruction, output] pairs"
    if not isinstance(history, list):
        raise InputError(malformed)
    earlier = []
    for pair in history:
        if not isinstance(pair, list) or len(pair) != 2:
            raise InputError(malformed)
        earlier += [turn("user", pair[0]), turn("assistant", pair[1])]
    return [*messages_of(earlier, "`history`"), turn("user", question)]


def _parse_label(value: Any) -> bool:
    spelling = str(value).strip().lower()
    if spelling not in LABELS:
        shown = "null" if value is None else f"{value!r:.60}"
        raise InputError(f"`label` is {shown}, which is not true/false, yes/no or 1/0")
    return LABELS[spelling]


def _suffices(kind: RowKind, replies: int, has_prompt: bool, has_label: bool) -> bool:
    """Return whether a row has what this kind needs. A pair always does: it implies its prompt."""
    if replies == 2:
        return True
    if kind == "prompts":
        return has_prompt
    if kind == "completions":
        return has_prompt and replies == 1
    return kind == "labelled" and has_prompt and replies == 1 and has_label


# Putting the prompt and the replies together


def _build_plain_text(row: Row, prompt: Any, settings: DataSettings) -> None:
    """Set the row's prompt to `prompt`, or if that is None to the text that its replies share."""
    if prompt is None:
        row.prompt, row.replies = messages.split_text(row.replies)
    else:
        row.prompt = prompt
    if prompt and len(row.replies) == 2 and all(reply.startswith(prompt) for reply in row.replies):
        row.notes.append("with replies that both repeat the prompt")
    for key in ("system", "chat_template_kwargs"):
        if getattr(settings, key):
            row.notes.append(f"with `data.{key}`, which plain text does not use (see data.as_chat)")


def _split_conversation(row: Row, conversation: list[Message], kind: RowKind) -> None:
    """Make a conversation's last assistant turn the reply, and what precedes it the prompt."""
    if kind == "prompts" and conversation and conversation[-1]["role"] != "assistant":
        row.prompt = conversation  # it awaits its reply
    else:
        row.prompt, row.replies = messages.split_turns([conversation])


def _build_conversation(row: Row, prompt: Content | None, columns: Columns) -> None:
    """Turn a prompt and the row's replies, in any mix of strings and messages, into turns."""
    if not isinstance(prompt, list) and all(isinstance(reply, str) for reply in row.replies):
        start = prompt or ""
        texts = [start + reply for reply in row.replies] or [start]
        if all(map(messages.is_transcript, texts)):
            conversations = [messages.transcript_turns(text) for text in texts]
            row.prompt, row.replies = messages.split_turns(conversations)
            row.document = False
            return
        if prompt is None or row.document:
            need = "images need a conversation" if row.images or columns.record.among_images else "data.as_chat is set"
            raise InputError(f"{need}, but the row has no prompt column to make a user turn of")

    turns, row.replies = _without_repeated_turns(prompt, row.replies)
    if not turns and isinstance(prompt, list) and columns.keeps_unrepeated_prompt:
        turns = _unrepeated_prompt(prompt, row.replies)
    row.prompt = turns

    # A `prompt` that ends in the assistant's turn has begun the reply: it is a prefill.
    is_prompt_column = "prompt" in columns.layout and turns == prompt
    replies_follow = all(_opens_with_reply(reply) for reply in row.replies if reply)
    if is_prompt_column and replies_follow and turns and turns[-1]["role"] == "assistant":
        if "tool_calls" in turns[-1]:
            advice = "Add its result, or move it"
            raise InputError(f"`prompt` ends with a tool call, which cannot be continued. {advice}")
        turns[-1]["prefix"] = True


def _opens_with_reply(turns: list[Message]) -> bool:
    return bool(turns) and turns[0]["role"] == "assistant"


def _as_turns(content: Content, role: str) -> list[Message]:
    return [turn(role, content)] if isinstance(content, str) else content


def _without_repeated_turns(
    prompt: Content | None, replies: list[Content]
) -> tuple[list[Message], list[list[Message]]]:
    """Return the prompt's turns and each reply's, with no turn in both."""
    turns = [] if prompt is None else _as_turns(prompt, "user")
    sides = [_as_turns(reply, "assistant") for reply in replies]
    if not sides:
        return turns, sides
    if turns and all(_opens_with_reply(side) for side in sides if side):
        if turns[-1:] in sides:  # `messages` may hold one of the replies too
            return turns[:-1], sides
        return turns, sides
    if turns and any(map(_opens_with_reply, sides)):
        raise InputError("one reply repeats the conversation and the other does not")

    # The replies are whole conversations, and the prompt is what they share.
    shared, sides = messages.split_turns(sides)
    if not isinstance(prompt, list):
        return shared, sides
    common = min(len(prompt), len(shared))
    if prompt[:common] == shared[:common]:
        return shared, sides
    if prompt[-len(shared) :] == shared:  # they repeat only its end, as without the system turn
        return prompt, sides
    raise InputError(_OTHER_CONVERSATIONS)


def _unrepeated_prompt(prompt: list[Message], sides: list[list[Message]]) -> list[Message]:
    """Return the turns before two sides that share none: the prompt if they go on from it, as tool results do."""
    if not prompt or prompt[0] in [side[0] for side in sides if side]:
        return []
    if prompt[-1]["role"] == "user":
        raise InputError(_OTHER_CONVERSATIONS)
    return prompt


def _train_on_every_turn(row: Row) -> None:
    """Move the prompt's turns, from the assistant's first one on, into the reply."""
    assert isinstance(row.prompt, list)
    roles = [message["role"] for message in row.prompt]
    first = roles.index("assistant") if "assistant" in roles else len(roles)
    row.replies = [row.prompt[first:] + row.replies[0]]
    row.prompt = row.prompt[:first]


def _add_system_turn(row: Row, columns: Columns) -> None:
    """Open a conversation that has no system turn with the `system` column, or `data.system`."""
    assert isinstance(row.prompt, list)
    system = columns.optional("system")
    if system:
        system = text_of(system, "`system`")
        if not row.prompt or row.prompt[0]["role"] != "system":
            row.prompt = [turn("system", system), *row.prompt]
        elif row.prompt[0]["content"].strip() != system.strip():
            raise InputError("`system` differs from the conversation's own system turn")
    default = columns.settings.system
    if default and row.prompt and row.prompt[0]["role"] not in messages.SYSTEM:
        row.prompt = [turn("system", default), *row.prompt]


def _add_template_options(row: Row, columns: Columns) -> None:
    """Set `row.options` from `data.chat_template_kwargs`, the row's own, and its tools."""
    values = columns.values
    options = structured(values.get("chat_template_kwargs"), "`chat_template_kwargs`") or {}
    tools = structured(values.get("tools"), "`tools`") or []
    if "tools" not in values and isinstance(values.get("functions"), list):  # OpenAI's older name
        functions = [each for each in values["functions"] if isinstance(each, dict)]
        tools = [{"type": "function", "function": function} for function in functions]
    if not isinstance(options, dict) or not isinstance(tools, list):
        raise InputError("`tools` must be a list, and `chat_template_kwargs` an object")

    row.options = columns.settings.chat_template_kwargs | messages.without_nulls(options)
    if tools:
        meant = ("default", "const")  # in a JSON schema, only these keys can be null on purpose
        row.options["tools"] = messages.without_nulls(tools, lambda mapping, key: key not in meant)


# What the row does not hold of its record


def _check_nothing_is_lost(row: Row, columns: Columns, kind: RowKind) -> None:
    """Refuse a row that makes no sense without what was not read, and note the doubtful cases."""
    media = _find_media(row, columns)
    if media:
        problem = "minirl takes no video or sound"
        if media.startswith("image"):
            problem = f"images must be in `images`, as data.columns.images={media} makes a column"
        columns.refuse(f"the row has `{media}`, and {problem}. If the text stands without it, remove it")

    if columns.record.among_images and not row.images and isinstance(row.prompt, list):
        asked = [each for each in row.prompt if each["role"] == "user" and not each.get("images")]
        if any(WRITTEN in each["content"] for each in asked):
            columns.refuse(f"the row has `{WRITTEN}`, and no image for that place")

    if isinstance(row.prompt, str):
        for name in columns.needing_chat():
            columns.refuse(
                f"the row has `{name}`, for which plain text has no place. Set data.as_chat=true, "
                f"or leave it unread with data.columns: {{{name}: ''}}"
            )
    elif messages.has_filled_arguments(columns.record.values):
        reason = "since Arrow cannot tell them from missing ones"
        row.notes.append(f"with null tool arguments left out, {reason}")

    for name in columns.overlooked():
        # Beside a prompt, any such column but a history may be meant for a reward function.
        if kind != "prompts" or name in dialects.HISTORY_COLUMNS:
            doubt = "which looks like a part of the conversation and is not read"
            row.notes.append(f"with `{name}`, {doubt}")


def _find_media(row: Row, columns: Columns) -> str | None:
    """Return the name of a column, or of a turn's key, that holds media which is not read."""
    parts = [row.prompt, *row.replies]
    # A column's name is not enough, since `image` may be a container's.
    for name in filter(_MEDIA_KEY.fullmatch, columns.values):
        if row.images and name.startswith("image"):  # the others then only say where they came from
            continue
        items = _items_of(columns.values[name])
        if any(map(_is_media_file, items)) or (items and _MEDIA_PLACEHOLDER.search(str(parts))):
            return name
    for part in parts:
        for message in part if isinstance(part, list) else ():
            for key in filter(_MEDIA_KEY.fullmatch, message):
                if _items_of(message[key]) and not (key == "images" and columns.reads_images):
                    return key
    return None


def _items_of(value: Any) -> list[Any]:
    """Return the items that are not empty, of a list or of a single value."""
    items = value if isinstance(value, list) else [value]
    return [item for item in items if item]


def _is_media_file(item: Any) -> bool:
    return not isinstance(item, str | int) or bool(_MEDIA_FILE.search(str(item)))
