"""Reads a record in any known layout as a `Row`: a prompt and its replies.

A layout is a set of columns, such as `prompt`/`completion`, `messages`, `chosen`/`rejected` or
Alpaca's `instruction`/`input`/`output`. Which of them are read depends on the kind of rows that the
recipe takes, so one file of pairs also serves a recipe that needs only prompts.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from minirl.chat import messages
from minirl.chat.messages import Content, Message, messages_of, structured, text_of, turn
from minirl.config.settings import DataSettings, RowKind
from minirl.data import dialects, media
from minirl.data.columns import Columns
from minirl.data.dialects import CONVERSATION_COLUMNS
from minirl.errors import InputError
from minirl.images import WRITTEN
from minirl.text import normalise_name

LABELS = dialects.BOOLEANS | {"desirable": True, "undesirable": False}

_NEEDED_COLUMNS = {
    "prompts": "`prompt`, `messages` or `text`",
    "completions": "`prompt` and `completion`, `messages` or `text`",
    "pairs": "`chosen` and `rejected`",
    "labelled": "`label` beside `prompt` and `completion` or `messages`, or else `chosen` and `rejected`",
}
_OTHER_CONVERSATIONS = "the replies are whole conversations, but do not begin with the prompt's turns"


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
    names = set(media.IMAGE_COLUMNS)
    image = columns.values.get("image")
    if columns.values.get("images") and isinstance(image, str) and not media.is_media(image):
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
    unread = _find_media(row, columns)
    if unread:
        problem = "minirl takes no video or sound"
        if unread.startswith("image"):
            problem = f"images must be in `images`, as data.columns.images={unread} makes a column"
        columns.refuse(f"the row has `{unread}`, and {problem}. If the text stands without it, remove it")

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
    for name in filter(media.KEY.fullmatch, columns.values):
        if row.images and name.startswith("image"):  # the others then only say where they came from
            continue
        items = media.items_of(columns.values[name])
        if any(map(media.is_media, items)) or (items and media.PLACEHOLDER.search(str(parts))):
            return name
    for part in parts:
        for message in part if isinstance(part, list) else ():
            for key in filter(media.KEY.fullmatch, message):
                if media.items_of(message[key]) and not (key == "images" and columns.reads_images):
                    return key
    return None
