"""Turns a record in any known layout into a prompt and its replies."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from minirl import console
from minirl.chat import messages
from minirl.chat.messages import Content, Message, messages_of, structured, text_of, turn
from minirl.config.settings import DataSettings, RowKind
from minirl.data import dialects
from minirl.errors import InputError
from minirl.text import normalise_name

COLUMNS = frozenset(
    {"text", "prompt", "completion", "chosen", "rejected", "label", "messages", "conversations", "system", "tools"}
    | {"question", "instruction", "input", "output", "history", "preferred_output", "non_preferred_output"}
)
LABELS = dialects.TRUTH | {"desirable": True, "undesirable": False}
NEEDS = {
    "prompts": "`prompt`, `messages` or `text`",
    "completions": "`prompt` and `completion`, `messages` or `text`",
    "pairs": "`chosen` and `rejected`",
    "labelled": "`label` beside `prompt` and `completion` or `messages`, or else `chosen` and `rejected`",
}
_MEDIA = re.compile(r"(image|video|audio)s?(_(url|path)s?)?")
_MEDIA_FILE = re.compile(r"\A(data|https?):|\.(png|jpe?g|webp|gif|bmp|tiff?|mp[34]|mov|avi|webm|wav|flac|ogg)\Z", re.I)
_MEDIA_MARK = re.compile(r"<\|?(image|img|video|audio)|\[IMG\]")
_FIELD = re.compile(r"\{\{|\}\}|\{(\w[\w .-]*)\}")
_PART_OF_A_CHAT = re.compile(r"(\w+_)?history|reasoning(_content)?|thinking|system_(prompt|message)|tool_calls")


@dataclass
class Row:
    """A prompt with no reply, one, or the chosen and the rejected. All are strings, or all are message lists."""

    layout: str
    prompt: Content
    replies: list[Any]
    label: bool | None = None
    options: dict[str, Any] = field(default_factory=dict)  # for the chat template
    columns: dict[str, Any] = field(default_factory=dict)
    document: bool = False  # the reply is running text that answers nothing
    notes: list[str] = field(default_factory=list)
    refusal: str | None = None  # why it would be wrong to train on it as it was read


def column_names(settings: DataSettings) -> frozenset[str]:
    """Every column that could be read under these settings."""
    fields = _FIELD.findall(settings.prompt_template or "")
    named = [normalise_name(name) for name in (*settings.columns.values(), *fields) if name]
    return COLUMNS.union(named, (name.partition(".")[0] for name in named))


class _Columns:
    """A record under the user's mapping. It remembers what was read: that names the layout, and the rest is extra."""

    def __init__(self, values: dict[str, Any], settings: DataSettings, *, format_2: bool = False) -> None:
        self.values = values
        self.format_2 = format_2
        self.folded: dict[str, Any] = {}
        for name, value in values.items():
            if normalise_name(name) in self.folded and normalise_name(name) in column_names(settings):
                raise InputError(f"two columns are both named {normalise_name(name)!r}, but for case or spaces")
            self.folded[normalise_name(name)] = value
        self.mapped = {
            normalise_name(ours): self._named(name, "data.columns") for ours, name in settings.columns.items() if name
        }
        self.renamed = {normalise_name(name or ours) for ours, name in settings.columns.items()}
        self.given = {name: value for name, value in self.folded.items() if name not in self.renamed} | self.mapped
        self.in_prompt: set[str] = set()
        if settings.prompt_template is not None:
            self.given["prompt"] = _FIELD.sub(self._fill, settings.prompt_template)
        self.own_prompt = settings.prompt_template is not None or "prompt" in self.mapped
        self.layout: list[str] = []
        self.used: set[str] = set()

    def _named(self, name: str, key: str) -> Any:
        """Return a column, or a field inside one, as `reward_model.ground_truth` or `answers.0` names it."""
        if normalise_name(name) in self.folded:
            return self.folded[normalise_name(name)]
        column, *path = map(normalise_name, name.split("."))
        with suppress(LookupError, ValueError):
            value = self.folded[column]
            for step in path:
                value = structured(value, f"`{column}`") if isinstance(value, str) else value
                inside = dict(enumerate(value)) if isinstance(value, list) else value if isinstance(value, dict) else {}
                value = {normalise_name(str(each)): item for each, item in inside.items()}[step]
            return value
        raise InputError(f"{key} names the column {name!r}, but the row has {self.listing()}")

    def _fill(self, match: re.Match[str]) -> str:
        if not match[1]:
            return match[0][0]
        name = normalise_name(match[1])
        if "." in name and (self.format_2 or not {name, name.partition(".")[0]} & {*self.folded}):
            return match[0]
        self.in_prompt.add(name)
        value = self.mapped[name] if name in self.mapped else self._named(match[1], "data.prompt_template")
        return str(value) if isinstance(value, float) else text_of(value, f"`{match[1]}`")

    def listing(self) -> str:
        shown = [f"`{name:.40}`" + " (null)" * (value is None) for name, value in self.values.items()]
        return ", ".join(shown[:30]) or "no columns"

    def first(self, *names: str) -> str | None:
        return next((name for name in names if self.given.get(name) is not None), None)

    def take(self, name: str) -> Any:
        self.layout.append(name)
        return self.optional(name)

    def optional(self, name: str) -> Any:
        self.used.add(name)
        return self.given.get(name)

    def content(self, name: str) -> Content:
        if isinstance(value := self.take(name), InputError):
            raise value
        if (isinstance(value, list | dict) and name != "text") or name in ("messages", "conversations"):
            return messages_of(value, f"`{name}`")
        return text_of(value, f"`{name}`")

    def unread(self) -> list[str]:
        """Return the columns that were not read, though their names or their values are those of a conversation."""
        others = {name: value for name, value in self.given.items() if name not in self.used | self.in_prompt and value}
        return [
            name
            for name, value in others.items()
            if _PART_OF_A_CHAT.fullmatch(name) or (dialects.is_conversation(value) and name not in COLUMNS)
        ]

    def extra(self, kind: RowKind) -> dict[str, Any]:
        gone = ({"prompt"} if kind == "prompts" else self.used) - self.renamed
        both = self.folded | self.values
        return {name: value for name, value in both.items() if normalise_name(name) not in gone} | self.mapped


def without_class_label(first_rows: Sequence[dict[str, Any]], settings: DataSettings) -> DataSettings:
    """Return settings that leave `label` unread if it is a class, as in sentiment data, and no verdict on the reply.

    That can only be where the user has chosen the columns. Words such as `true` are verdicts, unless the completion is
    the label's own name. Of numbers, 0 and 1 are verdicts unless they stand beside a `text` or decide the completion.
    """
    mapping = {normalise_name(ours): normalise_name(name) for ours, name in settings.columns.items()}
    if "label" in mapping or not (settings.prompt_template is not None or {"prompt", "completion"} & {*mapping}):
        return settings
    rows = []
    for values in first_rows:
        with suppress(InputError):  # it is raised again where its row is known
            rows.append(_Columns(values, settings))
    rows = [row for row in rows if str(row.given.get("label", "")).strip() not in ("", "None")]
    if not rows:
        return settings
    labels = [str(row.given["label"]).strip().lower() for row in rows]
    pairs = {(label, str(row.given.get("completion"))) for label, row in zip(labels, rows, strict=True)}
    decides = len(pairs) == len(set(labels)) < len(rows)
    of_a_text = "text" in rows[0].folded and mapping.get("completion") != "text"
    in_words = any(label in LABELS and label.isalpha() for label in labels)
    is_class = not in_words and (decides or of_a_text or not set(labels) <= set(LABELS))
    if is_class or mapping.get("completion", "").startswith("label"):
        console.note("`label` is taken for a class, so every row is kept. For a verdict, set data.columns.label=label")
        return replace(settings, columns=settings.columns | {"label": ""})
    return settings


def normalise(values: dict[str, Any], kind: RowKind, settings: DataSettings, *, format_2: bool = False) -> Row:
    """The record as a recipe of this kind sees it. A run of `format_2` knew no dialects, and goes on without them."""
    columns = _Columns(values, settings, format_2=format_2)
    if columns.first("preferred_output"):
        request = structured(columns.take("input"), "`input`")
        if not isinstance(request, dict) or "messages" not in request:
            raise InputError("`preferred_output` needs `input.messages` beside it")
        columns.given |= {name: request[name] for name in ("messages", "tools") if name in request}
    if not format_2:
        columns.given = dialects.translated(columns.given, columns.in_prompt)

    names = _reply_columns(columns, kind)
    prompt, chat = _prompt(columns, names, kind)
    if kind == "prompts" and prompt is not None and not isinstance(columns.given.get("chosen"), list):
        names = []  # they stay as they are, for reward functions
    row = Row("", "", [columns.content(name) for name in names])
    if names == ["text"]:
        prompt, row.document = "", True
    # Beside running text, a label is as likely to be a topic or a sentiment as a verdict.
    judged = kind == "labelled" or (kind == "completions" and not row.document)
    if judged and len(names) < 2 and "label" in columns.given:
        row.label = _label(columns.take("label"))

    whole = not names and not {"messages", "conversations"}.isdisjoint(columns.layout)
    replies = 1 if whole else len(names)
    enough = {
        "prompts": prompt is not None or replies == 2,
        "completions": replies == 2 or (replies == 1 and prompt is not None),
        "pairs": replies == 2,
        "labelled": replies == 2 or (replies == 1 and prompt is not None and row.label is not None),
    }
    if not enough[kind]:
        raise InputError(
            f"this recipe needs {NEEDS[kind]}, but the row has {columns.listing()}. "
            "Map other names with data.columns, as data.columns.prompt=question"
        )

    if chat or settings.as_chat or any(isinstance(part, list) for part in (prompt, *row.replies)):
        if whole and isinstance(prompt, list):
            unanswered = kind == "prompts" and prompt and prompt[-1]["role"] != "assistant"
            row.prompt, row.replies = (prompt, []) if unanswered else messages.split_turns([prompt])
        else:
            row.prompt, row.replies = _conversation(prompt, row)
            answered = all(reply[0]["role"] == "assistant" for reply in row.replies if reply)
            if "prompt" in columns.layout and row.prompt and row.prompt == prompt and answered:
                _mark_prefill(row.prompt)
        if kind == "completions" and row.label is None and (whole or names in (["output"], ["text"])):
            _imitate_every_turn(row)
        _add_context(row, columns, settings)
        if messages.has_filled_arguments(values):
            row.notes.append("with null tool arguments left out, since Arrow cannot tell them from missing ones")
    else:
        row.prompt, row.replies = messages.split_text(row.replies) if prompt is None else (prompt, row.replies)
        if prompt and len(row.replies) == 2 and all(reply[: len(prompt)] == prompt for reply in row.replies):
            row.notes.append("with replies that both repeat the prompt")
        unread = [name for name in ("system", "tools") if columns.given.get(name) and name not in columns.in_prompt]
        if unread and not format_2:
            row.refusal = (
                f"the row has `{unread[0]}`, for which plain text has no place. Set data.as_chat=true, or leave it "
                f"unread with data.columns: {{{unread[0]}: ''}}"
            )
        for key in (key for key in ("system", "chat_template_kwargs") if getattr(settings, key)):
            row.notes.append(f"with `data.{key}`, which plain text does not use (see data.as_chat)")
    for name in columns.unread():
        if kind != "prompts" or name in dialects.HISTORY:  # the others are for reward functions
            row.notes.append(f"with `{name}`, which looks like a part of the conversation and is not read")
    row.layout = f"{'/'.join(columns.layout)}, {'plain' if isinstance(row.prompt, str) else 'chat'}"
    row.columns = columns.extra(kind)
    if media := _media(row, columns):
        row.refusal = (
            f"the row has `{media}`, and minirl trains on text alone. If the text stands without it, remove it"
        )
    if isinstance(row.prompt, list) and "tools" in columns.given:
        row.columns["tools"] = row.options.get("tools")  # parsed, so that a reward model's template can take them
    return row


def _reply_columns(columns: _Columns, kind: RowKind) -> list[str]:
    if columns.first("preferred_output"):
        return ["preferred_output", "non_preferred_output"]
    single = columns.first("completion") or (columns.first("instruction") and columns.first("output"))
    prefers_single = kind == "completions" or (kind == "labelled" and columns.first("label"))
    if "chosen" in columns.given and "rejected" in columns.given and not (single and prefers_single):
        return ["chosen", "rejected"]
    if single:
        return [single]
    if kind != "prompts" and columns.first("text") and not columns.first("messages", "conversations"):
        return [] if columns.own_prompt else ["text"]
    return []


def _prompt(columns: _Columns, replies: list[str], kind: RowKind) -> tuple[Content | None, bool]:
    """The prompt, if it has columns of its own, and whether its layout is chat by nature."""
    if replies == ["text"]:
        return None, False
    conversation = None if columns.own_prompt else columns.first("messages", "conversations")
    if conversation and not (replies and columns.first("prompt")):
        return columns.content(conversation), True
    if columns.first("prompt"):
        return columns.content("prompt"), False
    if columns.first("instruction"):
        parts = [text_of(columns.take("instruction"), "`instruction`"), columns.optional("input")]
        asked = "\n".join(text_of(part, "`input`") for part in parts if part not in (None, ""))
        history = structured(columns.optional("history"), "`history`") or []
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise InputError("`history` must be a list of [instruction, output] pairs")
        earlier = [turn(role, said) for pair in history for role, said in zip(("user", "assistant"), pair, strict=True)]
        return [*messages_of(earlier, "`history`"), turn("user", asked)], True
    if len(replies) == 2 and (name := columns.first("question", "input")):
        return columns.content(name), True
    if kind == "prompts" and not replies and columns.first("text"):
        return columns.content("text"), False
    return None, False


def _conversation(prompt: Content | None, row: Row) -> tuple[list[Message], list[list[Message]]]:
    """Any mix of strings and message lists as turns, each once."""
    replies = row.replies
    if not isinstance(prompt, list) and all(isinstance(reply, str) for reply in replies):
        start = prompt or ""
        texts = [start + reply for reply in replies] or [start]
        if all(map(messages.is_transcript, texts)):
            row.document = False
            return messages.split_turns([messages.transcript_turns(text) for text in texts])
        if prompt is None or row.document:
            raise InputError("data.as_chat is set, but the row has no prompt column to make a user turn of")
    asked = [turn("user", prompt)] if isinstance(prompt, str) else prompt or []
    sides = [[turn("assistant", reply)] if isinstance(reply, str) else reply for reply in replies]
    if not sides or (asked and all(not side or side[0]["role"] == "assistant" for side in sides)):
        return asked[:-1] if asked[-1:] in sides else asked, sides  # `messages` may hold one of the replies too
    if asked and any(side[:1] and side[0]["role"] == "assistant" for side in sides):
        raise InputError("one reply repeats the conversation and the other does not")
    shared, sides = messages.split_turns(sides)
    if isinstance(prompt, list) and prompt != shared[: len(prompt)] and shared != prompt[: len(shared)]:
        if not shared or prompt[-len(shared) :] != shared:
            raise InputError("the replies are whole conversations, but do not begin with the prompt's turns")
        shared = prompt
    return shared, sides


def _imitate_every_turn(row: Row) -> None:
    assert isinstance(row.prompt, list)
    roles = [message["role"] for message in row.prompt]
    first = roles.index("assistant") if "assistant" in roles else len(roles)
    row.prompt, row.replies = row.prompt[:first], [row.prompt[first:] + row.replies[0]]


def _mark_prefill(prompt: list[Message]) -> None:
    """A `prompt` that ends in the assistant's turn has begun the reply."""
    if prompt[-1]["role"] == "assistant":
        if "tool_calls" in prompt[-1]:
            raise InputError("`prompt` ends with a tool call, which cannot be continued. Add its result, or move it")
        prompt[-1] |= {"prefix": True}


def _add_context(row: Row, columns: _Columns, settings: DataSettings) -> None:
    assert isinstance(row.prompt, list)
    if system := columns.optional("system"):
        opening = turn("system", text_of(system, "`system`"))
        if not row.prompt or row.prompt[0]["role"] != "system":
            row.prompt = [opening, *row.prompt]
        elif row.prompt[0]["content"].strip() != opening["content"].strip():
            raise InputError("`system` differs from the conversation's own system turn")
    if settings.system and row.prompt and row.prompt[0]["role"] not in messages.SYSTEM:
        row.prompt = [turn("system", settings.system), *row.prompt]
    options = structured(columns.given.get("chat_template_kwargs"), "`chat_template_kwargs`") or {}
    tools = structured(columns.given.get("tools"), "`tools`") or []
    if "tools" not in columns.given and isinstance(functions := columns.given.get("functions"), list):  # OpenAI's once
        tools = [{"type": "function", "function": each} for each in functions if isinstance(each, dict)]
    if not isinstance(options, dict) or not isinstance(tools, list):
        raise InputError("`tools` must be a list, and `chat_template_kwargs` an object")
    row.options = settings.chat_template_kwargs | messages.without_nulls(options)
    if tools:  # in a JSON schema, these are the keys that can be null
        row.options["tools"] = messages.without_nulls(tools, lambda mapping, key: key not in ("default", "const"))


def _media(row: Row, columns: _Columns) -> str | None:
    """The column or key that holds images, video or sound. Its name is not enough: `image` may be a container's."""
    parts = [row.prompt, *row.replies]
    for holder in [columns.given, *(each for part in parts if isinstance(part, list) for each in part)]:
        for name in filter(_MEDIA.fullmatch, holder):
            items = [item for item in (holder[name] if isinstance(holder[name], list) else [holder[name]]) if item]
            files = any(not isinstance(item, str | int) or _MEDIA_FILE.search(str(item)) for item in items)
            if files or (items and (holder is not columns.given or _MEDIA_MARK.search(str(parts)))):
                return name
    return None


def _label(value: Any) -> bool:
    spelling = str(value).strip().lower()
    if spelling not in LABELS:
        shown = "null" if value is None else f"{value!r:.60}"
        raise InputError(f"`label` is {shown}, which is not true/false, yes/no or 1/0")
    return LABELS[spelling]
