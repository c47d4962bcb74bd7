"""Messages in the one form that minirl uses, and how the forms found in data are read into it.

A message is a dict with a `role` and text as its `content`, as chat templates take it. Nothing here
needs a tokenizer.
"""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from minirl import images
from minirl.errors import InputError
from minirl.text import MAX_TURNS, TOO_DEEP, Struct, check_limits, normalise_name

Message = dict[str, Any]
Content = str | list[Message]  # plain text, or a conversation

# The role that each name of a speaker stands for.
ROLES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function": "tool",
    "ipython": "tool",
    "human": "user",
}
SYSTEM = ("system", "developer")
REASONING = ("reasoning_content", "reasoning", "thinking")  # the keys that may hold reasoning

# The tag with which a model opens its reasoning, and the one with which it goes on to its answer.
_THOUGHTS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",
}
_END_OF_CHANNEL = "<|end|>"  # gpt-oss ends its reasoning with this, before it opens its answer
THOUGHT_TAGS = (*_THOUGHTS, *_THOUGHTS.values(), _END_OF_CHANNEL)
_TEXT_PART_TYPES = ("text", "input_text", "output_text")
_IMAGE_PART_TYPES = ("image", "image_url", "input_image")
_IMAGE_KEYS = ("image", "image_url", "url", "path", "source", "value")
_TRANSCRIPT_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")
_TRANSCRIPT_REPLY = "\n\nAssistant:"
_BREAKS_WITHOUT_SPACE = "\n\u3002\uff01\uff1a\uff1f"  # a newline, and CJK punctuation


# Conversations


def turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def is_reply(message: Message) -> bool:
    """Return whether a turn is one to train on. OpenAI's format excludes one with `weight: 0`."""
    return message["role"] == "assistant" and message.get("weight") != 0


def is_prefill(messages: list[Message]) -> bool:
    """Return whether the last turn is the start of the assistant's, to be continued."""
    if not messages:
        return False
    return messages[-1]["role"] == "assistant" and messages[-1].get("prefix") is True


def joined(prompt: list[Message], reply: list[Message]) -> list[Message]:
    """Return the whole conversation, in which a prefill and the reply's first turn are one turn."""
    if not (is_prefill(prompt) and reply):
        return prompt + reply
    # A prefill is context in any case, so its weight says nothing of the reply.
    prefill = {key: value for key, value in prompt[-1].items() if key not in ("prefix", "weight")}
    merged = prefill | reply[0] | {"content": prefill["content"] + reply[0]["content"]}
    return [*prompt[:-1], merged, *reply[1:]]


def as_text(content: Content) -> str:
    """Return the turns' texts, each followed by a blank line, for a model without a template."""
    if isinstance(content, str):
        return content
    text = "".join(f"{message['content']}\n\n" for message in content if message.get("content"))
    return text.replace(images.MARK, "")


def transcript(content: Content) -> str:
    """Return a conversation as `role: text` lines, for a person to read."""
    if isinstance(content, str):
        return content
    lines = []
    for message in content:
        parts = [message.get("content")]
        calls = message.get("tool_calls")
        if isinstance(calls, list):
            parts += [json.dumps(call, ensure_ascii=False, default=str) for call in calls]
        text = " ".join(part for part in parts if part)
        lines.append(f"{message['role']}: {text}")
    return "\n".join(lines).replace(images.MARK, images.WRITTEN)


# Reasoning


def open_thought(text: str) -> str:
    """Return the tag of reasoning that `text` begins and does not end, or "" if there is none."""
    for opening, closing in _THOUGHTS.items():
        if opening in text.rpartition(closing)[2]:
            return opening
    return ""


def closing_tag(opening: str) -> str:
    return _THOUGHTS[opening]


def reasoning_of(message: Message) -> str:
    return next((message[key] for key in REASONING if isinstance(message.get(key), str)), "")


def with_reasoning_apart(text: str) -> Message:
    """Return a reply, with the reasoning that it begins with under `reasoning_content`."""
    start = text.lstrip()
    for opening, closing in _THOUGHTS.items():
        # A closing tag that opens the answer's channel also stands where there was no reasoning.
        if start.startswith(opening) or (start.startswith(closing) and "final" in closing):
            thought, _, answer = start.removeprefix(opening).partition(closing)
            reply = turn("assistant", answer.lstrip())
            thought = thought.partition(_END_OF_CHANNEL)[0].strip()
            return reply | {"reasoning_content": thought} if thought else reply
    return turn("assistant", text)


def final_text(completion: Content) -> str:
    """Return the last turn without its reasoning. A thought that never ends has given no answer."""
    text = completion if isinstance(completion, str) else completion[-1]["content"]
    for closing in _THOUGHTS.values():
        text = text.rpartition(closing)[2]
    return "" if open_thought(text) else text


# Tool calls


def with_tool_calls(message: Message) -> Message:
    """Return the message with its calls as the list that templates take.

    OpenAI's older format has a single `function_call`, and tables hold the calls as JSON text.
    """
    message = dict(message)
    function = message.pop("function_call", None)
    if function:
        call = {"type": "function", "function": structured(function, "`function_call`")}
        message.setdefault("tool_calls", call)
    if isinstance(message.get("tool_calls"), str | dict):
        calls = structured(message["tool_calls"], "`tool_calls`") or []
        message["tool_calls"] = [_call_without_nulls(call) for call in _as_list(calls)]
    if not message.get("tool_calls"):
        message.pop("tool_calls", None)
    return message


def calls_of(message: Message) -> list[dict[str, Any]]:
    """Return the name and the arguments of each of the message's calls."""
    functions = []
    for call in with_tool_calls(message).get("tool_calls", ()):
        if isinstance(call, dict):
            functions.append(call["function"] if _is_nested(call) else call)
    return functions


def map_calls(message: Message, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Message:
    """Return the message with `change` applied to the name and the arguments of each call."""

    def changed(call: Any) -> Any:
        if not isinstance(call, dict):
            return call
        if _is_nested(call):
            return call | {"function": change(call["function"])}
        return change(call)

    calls = message.get("tool_calls")
    if not isinstance(calls, list):
        return message
    return message | {"tool_calls": [changed(call) for call in calls]}


def parsed_arguments(text: str) -> dict[str, Any] | None:
    """Return a call's arguments from their JSON text, or None if that is no JSON object.

    A model may have written the text, so it can be anything.
    """
    try:
        arguments = json.loads(text.strip() or "{}")
        json.dumps(arguments, ensure_ascii=False).encode()  # fails on half of a surrogate pair
    except (ValueError, RecursionError):
        return None
    return arguments if isinstance(arguments, dict) else None


def has_filled_arguments(value: Any, inside: bool = False) -> bool:
    """Return whether a call's arguments have a null that Arrow may have filled in.

    `inside` says that `value` is itself among the arguments.
    """
    if isinstance(value, list):
        return any(has_filled_arguments(item, inside) for item in value)
    if not isinstance(value, dict):
        return False
    if inside and isinstance(value, Struct) and None in value.values():
        return True
    items = value.items()
    return any(has_filled_arguments(item, inside or key == "arguments") for key, item in items)


def _is_nested(call: dict[str, Any]) -> bool:
    """Return whether the name and the arguments are under `function`, not in the call itself."""
    return isinstance(call.get("function"), dict)


def _call_without_nulls(call: Any) -> Any:
    """Return the call without its null keys. A null among its arguments is a value, and stays."""
    if not isinstance(call, dict):
        return call
    call = {key: item for key, item in call.items() if item is not None}
    if "function" in call:
        call["function"] = _call_without_nulls(call["function"])
    return call


# Reading the values of a row. `what` names the value in an error.


def messages_of(value: Any, what: str) -> list[Message]:
    """Return the one or more messages that `value` has in TRL's, OpenAI's or ShareGPT's form."""
    items = _as_list(structured(value, what))
    if len(items) > MAX_TURNS:
        raise InputError(f"{what} has more than {MAX_TURNS:,} turns")
    return [_read_message(item, f"turn {number} of {what}") for number, item in enumerate(items, 1)]


def text_of(value: Any, what: str) -> str:
    """Return a string as it is and an integer as its digits, and refuse anything else."""
    if isinstance(value, str):
        return value
    if type(value) is int:  # other numbers have lost their spelling: 1.50 is 1.5 by now
        return str(value)
    raise InputError(f"{what} must be text, not {json.dumps(value, default=str):.60}")


def text_parts(parts: list[Any]) -> str | None:
    """Return the text of content that is a list of parts, or None unless all of them are text."""
    texts = []
    for part in parts:
        if not isinstance(part, dict):
            return None
        keys = ("text", "value", "content") if part.get("type") in _TEXT_PART_TYPES else ("text",)
        found = [part[key] for key in keys if isinstance(part.get(key), str)]
        if not found:
            return None
        texts.append(found[0])
    return "".join(texts)


def structured(value: Any, what: str) -> Any:
    """Return a value that some files hold as a JSON string, parsed and without Arrow's nulls."""
    if isinstance(value, str):
        try:
            value = json.loads(value) if value.strip() else None
        except RecursionError:
            raise InputError(TOO_DEEP) from None
        except ValueError as error:
            raise InputError(f"{what} is a string, and not valid JSON: {error}") from None
        check_limits(value)
    return without_nulls(value, lambda mapping, key: isinstance(mapping, Struct))


def without_nulls(value: Any, is_filler: Callable[[dict, str], bool] | None = None) -> Any:
    """Return `value` without its null keys: all of them, or those that `is_filler` picks.

    Arrow gives every row every key of a column, and fills in nulls. They stay in the files that are
    exported from it.
    """
    if isinstance(value, list):
        return [without_nulls(item, is_filler) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {}
    for key, item in value.items():
        if item is None and (is_filler is None or is_filler(value, key)):
            continue
        kept[key] = without_nulls(item, is_filler)
    return kept


def is_transcript(text: str) -> bool:
    """Return whether `text` is a conversation written as `Human: ... Assistant: ...`."""
    return text.lstrip().startswith("Human:") and _TRANSCRIPT_REPLY in text


def transcript_turns(text: str) -> list[Message]:
    """Return the turns of `Human: ... Assistant: ...` text."""
    parts = _TRANSCRIPT_SPEAKER.split(text)
    speakers = parts[1::2]
    texts = parts[2::2]
    turns = [turn(speaker, said.strip()) for speaker, said in zip(speakers, texts, strict=True)]
    return messages_of(turns, "the transcript")


def _read_message(item: Any, what: str) -> Message:
    if not isinstance(item, dict):
        raise InputError(f"{what} must be an object with a role and content, not {item!r:.60}")
    fields = {normalise_name(str(key)): value for key, value in item.items() if value is not None}

    # ShareGPT writes `from` and `value` for `role` and `content`.
    speaker = fields.pop("from", "")
    speaker = str(fields.pop("role", speaker)).strip().lower()
    if speaker not in ROLES:
        known = "system, user, assistant and tool"
        raise InputError(f"{what} has the role {speaker!r}, not one of {known}")
    role = ROLES[speaker]

    may_be_empty = any(fields.get(key) for key in ("tool_calls", "function_call", *REASONING))
    content = fields.pop("value", "" if may_be_empty else None)
    content, shown = _without_images(fields.pop("content", content))
    content = _read_content(content, role, what)
    if shown:
        fields["images"] = shown

    if speaker == "function_call":  # in ShareGPT, the text of such a turn is its calls
        functions = _as_list(structured(content, what))
        fields["tool_calls"] = [{"type": "function", "function": each} for each in functions]
        content = ""
    calls = fields.get("tool_calls")
    if not calls:
        fields.pop("tool_calls", None)  # some templates ask only whether the key is there
    elif isinstance(calls, list):
        fields["tool_calls"] = [_call_without_nulls(call) for call in calls]
    elif not isinstance(calls, str | dict | tuple):
        raise InputError(f"`tool_calls` must be a list of calls, and {what} has {calls!r:.60}")
    return turn(role, content) | fields


def _without_images(content: Any) -> tuple[Any, list[Any]]:
    """Return content with a mark for each image part, and those parts' images as they are given.

    A part that only holds an image's place gives None. `vision.pictures.placed` reads them all.
    """
    parts = []
    shown = []
    for part in _as_list(content):
        if isinstance(part, dict) and part.get("type") in _IMAGE_PART_TYPES:
            shown.append(next((part[key] for key in _IMAGE_KEYS if part.get(key) is not None), None))
            part = {"type": "text", "text": images.MARK}
        parts.append(part)
    return (parts if shown else content), shown


def _read_content(content: Any, role: str, what: str) -> str:
    """Return a turn's content as text. A tool's result may be any JSON value."""
    parts = None
    if isinstance(content, dict) and (role != "tool" or content.get("type") in _TEXT_PART_TYPES):
        parts = [content]
    elif isinstance(content, list):
        parts = content

    if parts is not None:
        text = text_parts(parts)
        if text is not None:
            return text
        if role != "tool" or any(_is_media(part) for part in parts):
            raise InputError(f"{what} has a part that is neither text nor an image. minirl takes no video or sound")
    if role == "tool" and isinstance(content, dict | list | float | bool):
        return json.dumps(content, ensure_ascii=False, default=str)
    return text_of(content, f"the content of {what}")


def _is_media(part: Any) -> bool:
    return isinstance(part, dict) and bool(re.search("image|video|audio", str(part.get("type"))))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


# The prompt that the sides of a pair share


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Return the length of the common prefix.

    It bisects, since comparing slices is far quicker than a Python loop over the items.
    """
    low = 0
    high = min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


def split_text(sides: list[str]) -> tuple[str, list[str]]:
    """Return the prompt that whole texts share, and what follows it in each."""
    first = sides[0]
    end = shared_length(first, sides[-1])
    last_reply = first.rfind(_TRANSCRIPT_REPLY, 0, end)
    if last_reply >= 0:
        end = last_reply + len(_TRANSCRIPT_REPLY)
    else:
        # Step back to a word's start. A space goes with the word after it, as in tokenizers.
        # Scripts without spaces break at punctuation.
        while end and first[end - 1] not in _BREAKS_WITHOUT_SPACE:
            if not any(side[end : end + 1].strip() for side in sides):
                break
            end -= 1
    return first[:end], [side[end:] for side in sides]


def split_turns(sides: list[list[Message]]) -> tuple[list[Message], list[list[Message]]]:
    """Return the turns that whole conversations share, and what follows them in each.

    Each side keeps at least its last assistant turn.
    """
    end = shared_length(sides[0], sides[-1])
    for side in sides:
        replies = [index for index, message in enumerate(side) if message["role"] == "assistant"]
        if replies:
            end = min(end, replies[-1])
    return sides[0][:end], [side[end:] for side in sides]
