"""Conversations: one spelling for messages, and where a pair's shared prompt ends."""

import json
import re
from collections.abc import Sequence
from typing import Any

from minirl.core.errors import InputError
from minirl.core.example import Message
from minirl.data.records import MAX_TURNS, TOO_DEEP, check_limits, normalise_name

ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")} | {
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "ipython"), "tool"),
    "human": "user",
}
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")
_REPLY = "\n\nAssistant:"


def text_of(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if type(value) is int:  # other numbers have lost their spelling: 1.50 is 1.5 by now
        return str(value)
    raise InputError(f"{what} must be text, not {json.dumps(value, default=str):.60}")


def structured(value: Any, what: str) -> Any:
    """A value that some files hold as a JSON string, without the nulls that Arrow fills missing keys with."""
    if isinstance(value, str):
        try:
            value = json.loads(value) if value.strip() else None
        except RecursionError:
            raise InputError(TOO_DEEP) from None
        except ValueError as error:
            raise InputError(f"{what} is a string, and not valid JSON: {error}") from None
        check_limits(value)
    return _without_nulls(value)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def messages_of(value: Any, what: str) -> list[Message]:
    """One message or a list of them, in TRL's, OpenAI's or ShareGPT's spelling."""
    value = structured(value, what)
    items = value if isinstance(value, list) else [value]
    if len(items) > MAX_TURNS:
        raise InputError(f"{what} has more than {MAX_TURNS:,} turns")
    return [_message(item, f"turn {number} of {what}") for number, item in enumerate(items, 1)]


def _message(item: Any, what: str) -> Message:
    if not isinstance(item, dict):
        raise InputError(f"{what} must be an object with a role and content, not {item!r:.60}")
    rest = {normalise_name(str(key)): value for key, value in item.items()}
    speaker = str(rest.pop("role", rest.pop("from", ""))).strip().lower()
    if speaker not in ROLES:
        raise InputError(f"{what} has the role {speaker!r}, not one of system, user, assistant and tool")
    content = rest.pop("content", rest.pop("value", "" if rest.get("tool_calls") else None))
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise InputError(f"{what} has a part that is not text")
        content = "".join(part["text"] for part in content)
    if speaker == "function_call":
        calls = structured(content, what)
        calls = calls if isinstance(calls, list) else [calls]
        content, rest["tool_calls"] = "", [{"type": "function", "function": call} for call in calls]
    if not rest.get("tool_calls"):
        rest.pop("tool_calls", None)  # some templates ask only whether the key is there
    return turn(ROLES[speaker], text_of(content, f"the content of {what}")) | rest


def is_transcript(text: str) -> bool:
    return text.lstrip().startswith("Human:") and _REPLY in text


def transcript_turns(text: str) -> list[Message]:
    """The turns of `Human: ... Assistant: ...` text."""
    _, *parts = _SPEAKER.split(text)
    turns = [turn(speaker, said.strip()) for speaker, said in zip(parts[::2], parts[1::2], strict=True)]
    return messages_of(turns, "the transcript")


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the common prefix, by bisection, since comparing slices is far quicker than a Python loop."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


def split_text(sides: list[str]) -> tuple[str, list[str]]:
    """The prompt that whole texts share, and what follows it in each."""
    first = sides[0]
    end = shared_length(first, sides[-1])
    if (reply := first.rfind(_REPLY, 0, end)) >= 0:
        end = reply + len(_REPLY)
    else:
        # A space goes with the word after it, as in tokenizers. Scripts without spaces break at punctuation.
        while end and first[end - 1] not in "\n\u3002\uff01\uff1a\uff1f":
            if not any(side[end : end + 1].strip() for side in sides):
                break
            end -= 1
    return first[:end], [side[end:] for side in sides]


def split_turns(sides: list[list[Message]]) -> tuple[list[Message], list[list[Message]]]:
    """The turns that whole conversations share, leaving each its last assistant turn at least."""
    end = shared_length(sides[0], sides[-1])
    for side in sides:
        end = min([end, *[index for index, message in enumerate(side) if message["role"] == "assistant"][-1:]])
    return sides[0][:end], [side[end:] for side in sides]
