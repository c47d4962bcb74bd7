"""Other tools' spellings of a conversation, translated into OpenAI's, which is the one that the layouts know."""

import ast
import json
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from minirl.chat import messages
from minirl.chat.messages import REASONING, Message, messages_of, structured, text_of, text_parts, turn
from minirl.errors import InputError
from minirl.text import normalise_name

TRUTH = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", "0.0"), False),
}
HISTORY = "history", "chat_history", "conversation_history"
_CONVERSATIONS = "messages", "conversations"
_MAY_HOLD_TURNS = "prompt", "question", "completion", "chosen", "rejected", "preferred_output", "non_preferred_output"
# The marks on a turn that say whether to train on it, each with the value that means that it is trained.
_MARKS = {
    **dict.fromkeys(("weight", "loss", "train", "training", "trainable", "learn", "compute_loss"), True),
    **dict.fromkeys(("loss_mask", "step_loss_mask", "loss_weight", "loss_scale"), True),
    **dict.fromkeys(("masked", "mask", "ignore", "no_loss"), False),
}
_SPAN_MARKS = "train_detail", "training_detail"
_CALLS = "tool_use", "tool_call", "function_call"
_RESULTS = "tool_result", "tool_response", "function_call_output"
_THOUGHTS = "thinking", "reasoning", "reasoning_text", "thought"


def translated(columns: dict[str, Any], in_prompt: Collection[str]) -> dict[str, Any]:
    """Return a row's columns in OpenAI's spelling. `in_prompt` has those that a template has put into the prompt.

    A column that is no conversation has the error in its place, which matters only if the layout reads it.
    """
    columns = dict(columns)
    for name in *_CONVERSATIONS, *_MAY_HOLD_TURNS:
        value = columns.get(name)
        if isinstance(value, list | dict) or (value is not None and name in _CONVERSATIONS):
            try:
                columns[name] = _conversation(value, f"`{name}`")
            except InputError as error:
                columns[name] = error
    if isinstance(columns.get("system"), list):
        columns["system"] = text_parts(columns["system"]) or columns["system"]
    if isinstance(tools := columns.get("tools"), list | str):
        with suppress(InputError):  # only a conversation reads them, and it then says what is wrong
            if isinstance(tools := structured(tools, "`tools`"), list):
                columns["tools"] = list(map(_tool, tools))
    _give_both_sides_the_question(columns)
    for name in (name for name in HISTORY if name in columns and name not in in_prompt):
        _put_history_first(columns, name)
    return columns


def _conversation(value: Any, what: str) -> list[Message]:
    value = structured(value, what)
    found: list[Any] = []
    for number, item in enumerate(value if isinstance(value, list) else [value], 1):
        if not isinstance(item, dict):
            found.append(item)
            continue
        item = {normalise_name(str(key)): each for key, each in item.items() if each is not None}
        where, kind = f"turn {number} of {what}", _kind(item.get("role", item.get("from", item.get("type"))))
        item = _with_weight(item, where)
        if kind in _CALLS and item.get("from") != "function_call":
            _add_calls(found, item, where)
        elif kind in _RESULTS:
            found.append(_result(item))
        else:
            found += _without_blocks(item, where)
    return messages_of(found, what)


def _kind(name: Any) -> str:
    return normalise_name(str(name))


def _with_weight(item: dict[str, Any], where: str) -> dict[str, Any]:
    """Return the turn, with `weight: 0` if any mark says that it is context."""
    parts = (
        [part for part in item["content"] if isinstance(part, dict)] if isinstance(item.get("content"), list) else []
    )
    if messages.ROLES.get(_kind(item.get("role", item.get("from"))), "assistant") != "assistant":
        return item
    wanted = {_is_trained(each, where) for each in parts} or {True}
    if len(wanted) > 1 or any(item.get(name) for name in _SPAN_MARKS):
        raise InputError(
            f"{where} marks some of its text to be trained on, and minirl trains a turn whole or not at all"
        )
    return item if _is_trained(item, where) and wanted == {True} else item | {"weight": 0}


def _is_trained(holder: dict[str, Any], where: str) -> bool:
    trained = True
    for name in (name for name in _MARKS if holder.get(name) is not None):
        if (value := TRUTH.get(str(holder[name]).strip().lower())) is None:
            raise InputError(f"{where} has `{name}: {holder[name]!s:.40}`. minirl trains a turn or not, as 1 or 0 says")
        trained &= value == _MARKS[name]
    return trained


def _add_calls(found: list[Any], item: dict[str, Any], where: str) -> None:
    """A call that is a turn of its own belongs to the assistant's turn before it, if there is one."""
    given = (
        item if "name" in item and "content" not in item else structured(item.get("content", item.get("value")), where)
    )
    calls = list(map(_call, given if isinstance(given, list) else [given]))
    if not all(isinstance(call, dict) and "function" in call for call in calls):
        raise InputError(f"{where} is a tool call, and names no function")
    weight = {"weight": 0} if item.get("weight") == 0 else {}
    last = found[-1] if found and isinstance(found[-1], dict) else {}
    if messages.ROLES.get(_kind(last.get("role", last.get("from")))) == "assistant":
        if (last.get("weight") == 0) != bool(weight):
            raise InputError(f"{where} is a call of the turn before it, and only one of the two is marked as context")
        found[-1] = last | {"tool_calls": [*last.get("tool_calls", ()), *calls]}
    else:
        found.append(turn("assistant", "") | {"tool_calls": calls} | weight)


def _first(holder: dict[str, Any], *names: str) -> Any:
    return next((holder[name] for name in names if holder.get(name) is not None), None)


def _call(call: Any) -> Any:
    if not isinstance(call, dict):
        return call
    inner = _first(call, "function", "tool_call")
    inner = inner if isinstance(inner, dict) else call
    if (name := _first(inner, "name", "toolName")) is None or (call.get("type") == "function" and inner is not call):
        return call
    arguments = _first(inner, "arguments", "input", "args", "parameters")
    function = {"name": name, "arguments": {} if arguments is None else arguments}
    id = _first(call, "call_id", "id", "toolCallId")
    return ({} if id is None else {"id": id}) | {"type": "function", "function": function}


def _result(result: dict[str, Any]) -> Message:
    content = _first(result, "content", "value", "output", "result")
    keys = {
        "tool_call_id": _first(result, "tool_call_id", "tool_use_id", "call_id", "toolCallId"),
        "name": _first(result, "name", "toolName"),
    }
    return {"role": "tool", "content": "" if content is None else content} | keys


def _without_blocks(item: dict[str, Any], where: str) -> list[Message]:
    """Return the turn with text as its content, after a turn for each result of a tool that was among its parts."""
    item = dict(item)
    for name in (name for name in REASONING if isinstance(item.get(name), list | dict)):
        item[name] = _thought(item[name], f"`{name}` in {where}")
    if isinstance(item.get("tool_calls"), list):
        item["tool_calls"] = list(map(_call, item["tool_calls"]))
    if not isinstance(parts := item.get("content"), list):
        return [item]

    def of(kinds: Collection[str]) -> list[dict[str, Any]]:
        return [part for part in parts if isinstance(part, dict) and _kind(part.get("type")) in kinds]

    calls, results, thoughts = of(_CALLS), of(_RESULTS), of(_THOUGHTS)
    if of(["redacted_thinking"]):
        raise InputError(f"{where} has reasoning that was redacted. Remove that part to train on the rest")
    item["content"] = [part for part in parts if part not in (*calls, *results, *thoughts)]
    if calls:
        item["tool_calls"] = [*item.get("tool_calls", ()), *map(_call, calls)]
    if thoughts:
        item[REASONING[0]] = item.get(REASONING[0], "") + _thought(thoughts, f"the reasoning in {where}")
    return [*map(_result, results), *([item] if item["content"] or not results else [])]


def _thought(value: Any, what: str) -> str:
    if isinstance(value, list):
        return "".join(_thought(part, what) for part in value)
    if isinstance(value, dict):
        return _thought(_first(value, "text", "value", "content", *_THOUGHTS), what)
    return text_of(value, what)


def _tool(tool: Any) -> Any:
    if not isinstance(tool, dict) or "function" in tool or "name" not in tool:
        return tool
    renamed = {"input_schema": "parameters", "inputSchema": "parameters"}
    function = {renamed.get(key, key): value for key, value in tool.items() if key not in ("type", "cache_control")}
    return {"type": "function", "function": function}


def _give_both_sides_the_question(columns: dict[str, Any]) -> None:
    """Where one side of a pair is a whole conversation and the other is only a reply, it answers the same turns."""
    for name, other in ("chosen", "rejected"), ("rejected", "chosen"):
        whole, reply = columns.get(name), columns.get(other)
        if not (isinstance(whole, list) and whole and whole[0]["role"] != "assistant"):
            continue
        if reply is None or isinstance(reply, InputError):
            continue
        if isinstance(reply, str) and messages.is_transcript(reply):
            columns[other] = messages.transcript_turns(reply)
            continue
        reply = reply if isinstance(reply, list) else [turn("assistant", text_of(reply, f"`{other}`"))]
        if reply and reply[0]["role"] == "assistant":
            asked = [place for place, each in enumerate(whole) if each["role"] == "user"]
            if not asked:
                raise InputError(f"`{name}` is a conversation with no user's turn, and `{other}` is only a reply")
            columns[other] = whole[: asked[-1] + 1] + reply


def _put_history_first(columns: dict[str, Any], name: str) -> None:
    """Earlier exchanges go before the prompt, which makes the row a conversation. Alpaca's layout reads its own."""
    prompt = next((each for each in ("prompt", "question") if columns.get(each) is not None), None)
    if prompt is None or isinstance(columns[prompt], InputError):
        return
    if (earlier := _history(columns[name], f"`{name}`")) is None:
        return
    asked = columns[prompt]
    asked = asked if isinstance(asked, list) else [turn("user", text_of(asked, f"`{prompt}`"))]
    if asked[: len(earlier)] != earlier:
        opening = [each for each in asked[:1] if each["role"] in messages.SYSTEM]
        asked = opening + earlier + asked[len(opening) :]
    columns[prompt] = asked
    del columns[name]


def _history(value: Any, what: str) -> list[Message] | None:
    """Return the turns in a list of messages or of [question, reply] pairs, and None for any other value."""
    if isinstance(value, str) and value.lstrip().startswith("["):  # a table's cell
        for parse in json.loads, ast.literal_eval:
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                value = parse(value.strip())
                break
    if value is None:
        return []
    if not isinstance(value, list):
        return None
    if is_conversation(value):
        return _conversation(value, what)
    value = [_exchange(item) if isinstance(item, dict) else item for item in value]
    if all(isinstance(pair, list | tuple) and list(map(type, pair)) == [str, str] for pair in value):
        return [turn(role, said) for pair in value for role, said in zip(("user", "assistant"), pair, strict=True)]
    return None


def _exchange(item: dict[str, Any]) -> Any:
    asked = _first(item, "user", "human", "question", "query", "prompt", "instruction", "input")
    return asked, _first(item, "assistant", "bot", "answer", "response", "completion", "output")


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) and {"role", "from"} & {*item} for item in value[:1])
