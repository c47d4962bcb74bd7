"""Conversations: one spelling for messages, and where a pair's shared prompt ends."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from minirl.errors import InputError
from minirl.text import MAX_TURNS, TOO_DEEP, Struct, check_limits, normalise_name

Message = dict[str, Any]
Content = str | list[Message]


def as_text(content: Content) -> str:
    """For a reader that knows no chat template: the turns' texts, each followed by a blank line."""
    return content if isinstance(content, str) else "".join(f"{m['content']}\n\n" for m in content if m.get("content"))


def transcript(content: Content) -> str:
    """For a person to read."""
    return content if isinstance(content, str) else "\n".join(map(_spoken, content))


def _spoken(message: Message) -> str:
    calls = message.get("tool_calls") if isinstance(message.get("tool_calls"), list) else None
    said = [message.get("content"), *(json.dumps(call, ensure_ascii=False, default=str) for call in calls or ())]
    return f"{message['role']}: {' '.join(filter(None, said))}"


ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")} | {
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "ipython"), "tool"),
    "human": "user",
}
SYSTEM = "system", "developer"
REASONING = "reasoning_content", "reasoning", "thinking"  # the names under which a turn may hold it
_TEXT_PARTS = "text", "input_text", "output_text"
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")
_REPLY = "\n\nAssistant:"


def text_of(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if type(value) is int:  # other numbers have lost their spelling: 1.50 is 1.5 by now
        return str(value)
    raise InputError(f"{what} must be text, not {json.dumps(value, default=str):.60}")


def structured(value: Any, what: str) -> Any:
    """A value that some files hold as a JSON string."""
    if isinstance(value, str):
        try:
            value = json.loads(value) if value.strip() else None
        except RecursionError:
            raise InputError(TOO_DEEP) from None
        except ValueError as error:
            raise InputError(f"{what} is a string, and not valid JSON: {error}") from None
        check_limits(value)
    return without_nulls(value, lambda mapping, key: isinstance(mapping, Struct))


def without_nulls(value: Any, is_filler: Callable[[dict, str], bool] = lambda mapping, key: True) -> Any:
    """Arrow gives every row every key of a column, and fills in nulls. They stay in files that are exported from it."""
    if isinstance(value, dict):
        kept = {key: item for key, item in value.items() if item is not None or not is_filler(value, key)}
        return {key: without_nulls(item, is_filler) for key, item in kept.items()}
    return [without_nulls(item, is_filler) for item in value] if isinstance(value, list) else value


def map_calls(message: Message, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Message:
    """With `change` applied to each call's name and arguments, which are in its `function` or in the call itself."""

    def changed(call: Any) -> Any:
        if not isinstance(call, dict):
            return call
        return call | {"function": change(call["function"])} if isinstance(call.get("function"), dict) else change(call)

    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(changed, calls))} if isinstance(calls, list) else message


def with_tool_calls(message: Message) -> Message:
    """With its calls as the list that templates take. OpenAI once wrote `function_call`, and tables hold JSON text."""
    rest = dict(message)
    if function := rest.pop("function_call", None):
        rest.setdefault("tool_calls", {"type": "function", "function": structured(function, "`function_call`")})
    if isinstance(rest.get("tool_calls"), str | dict):
        calls = structured(rest["tool_calls"], "`tool_calls`")
        rest["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls] if calls else []))
    return {key: value for key, value in rest.items() if value or key != "tool_calls"}


def calls_of(message: Message) -> list[dict[str, Any]]:
    """Each call's name and arguments."""
    calls = [call for call in with_tool_calls(message).get("tool_calls") or () if isinstance(call, dict)]
    return [call["function"] if isinstance(call.get("function"), dict) else call for call in calls]


def has_filled_arguments(value: Any, inside: bool = False) -> bool:
    """Whether a call's arguments have a null that Arrow may have filled in."""
    if isinstance(value, dict):
        filled = inside and isinstance(value, Struct) and None in value.values()
        return filled or any(has_filled_arguments(item, inside or key == "arguments") for key, item in value.items())
    return isinstance(value, list) and any(has_filled_arguments(item, inside) for item in value)


def is_reply(message: Message) -> bool:
    """Whether a turn is one to train on. OpenAI's format excludes a turn with `weight: 0`."""
    return message["role"] == "assistant" and message.get("weight") != 0


def is_prefill(messages: list[Message]) -> bool:
    """Whether the last turn is the start of the assistant's, to be continued."""
    return bool(messages) and messages[-1]["role"] == "assistant" and messages[-1].get("prefix") is True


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
    rest = {normalise_name(str(key)): value for key, value in item.items() if value is not None}
    speaker = str(rest.pop("role", rest.pop("from", ""))).strip().lower()
    if speaker not in ROLES:
        raise InputError(f"{what} has the role {speaker!r}, not one of system, user, assistant and tool")
    optional = any(rest.get(key) for key in ("tool_calls", "function_call", *REASONING))
    content = _content(rest.pop("content", rest.pop("value", "" if optional else None)), ROLES[speaker], what)
    if speaker == "function_call":
        calls = structured(content, what)
        calls = calls if isinstance(calls, list) else [calls]
        content, rest["tool_calls"] = "", [{"type": "function", "function": call} for call in calls]
    if not rest.get("tool_calls"):
        rest.pop("tool_calls", None)  # some templates ask only whether the key is there
    elif isinstance(calls := rest["tool_calls"], list):
        rest["tool_calls"] = list(map(_call, calls))
    return turn(ROLES[speaker], content) | rest


def _call(call: Any) -> Any:
    """Without nulls, apart from those among its arguments."""
    if not isinstance(call, dict):
        return call
    return {key: _call(item) if key == "function" else item for key, item in call.items() if item is not None}


def _content(content: Any, role: str, what: str) -> str:
    single = isinstance(content, dict) and (role != "tool" or content.get("type") in _TEXT_PARTS)
    parts = [content] if single else content if isinstance(content, list) else None
    if parts is not None and (text := text_parts(parts)) is not None:
        return text
    media = any(
        isinstance(part, dict) and re.search("image|video|audio", str(part.get("type"))) for part in parts or ()
    )
    if role == "tool" and not media and isinstance(content, dict | list | float | bool):
        return json.dumps(content, ensure_ascii=False, default=str)
    if parts is not None:
        raise InputError(f"{what} has a part that is not text. minirl trains on text alone")
    return text_of(content, f"the content of {what}")


def text_parts(parts: list[Any]) -> str | None:
    """Content that is a list of parts, if all are text."""
    texts = [_part_text(part) for part in parts]
    return None if None in texts else "".join(map(str, texts))


def _part_text(part: Any) -> str | None:
    if not isinstance(part, dict):
        return None
    keys = ("text", "value", "content") if part.get("type") in _TEXT_PARTS else ("text",)
    return next((part[key] for key in keys if isinstance(part.get(key), str)), None)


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


# How a model opens its reasoning, and how it goes on to its answer.
_THOUGHTS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",
}


def open_thought(text: str) -> str:
    """Return the tag of reasoning that `text` begins and does not end, if there is one."""
    return next((start for start, end in _THOUGHTS.items() if start in text.rpartition(end)[2]), "")


def final_text(completion: Content) -> str:
    """Return the last turn without its reasoning. A thought that never ends has given no answer."""
    text = completion if isinstance(completion, str) else completion[-1]["content"]
    for end in _THOUGHTS.values():
        text = text.rpartition(end)[2]
    return "" if open_thought(text) else text


def joined(prompt: list[Message], reply: list[Message]) -> list[Message]:
    """The whole conversation, in which a prefill and the reply's first turn are one turn."""
    if not (is_prefill(prompt) and reply):
        return prompt + reply
    start = {key: value for key, value in prompt[-1].items() if key != "prefix"}
    return [*prompt[:-1], start | reply[0] | {"content": start["content"] + reply[0]["content"]}, *reply[1:]]


def parsed_arguments(text: str) -> dict[str, Any] | None:
    """A call's arguments as OpenAI writes them, or None if they are no JSON object. A model may have written them."""
    with suppress(ValueError, RecursionError):
        if isinstance(arguments := json.loads(text.strip() or "{}"), dict):
            json.dumps(arguments, ensure_ascii=False).encode()  # fails on half of a character
            return arguments
    return None
