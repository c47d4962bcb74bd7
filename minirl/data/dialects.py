"""Translates other tools' spellings of a conversation into OpenAI's, which the layouts know.

That covers Anthropic's content blocks, OpenAI's Responses items, calls and results as turns of
their own, marks that exclude a turn from the loss, and a history beside the prompt.
"""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

from minirl.chat import messages
from minirl.chat.messages import Message, messages_of, structured, text_of, turn
from minirl.data.readers import parse_cell
from minirl.errors import InputError
from minirl.text import normalise_name

BOOLEANS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", "0.0"), False),
}

CONVERSATION_COLUMNS = ("messages", "conversations")
HISTORY_COLUMNS = ("history", "chat_history", "conversation_history")
_TEXT_OR_TURNS_COLUMNS = (
    *("prompt", "question", "completion"),
    *("chosen", "rejected", "preferred_output", "non_preferred_output"),
)

# The keys that say whether to train on a turn, each with the value that means "train".
_LOSS_MARKS = {
    **dict.fromkeys(("weight", "loss", "train", "training", "trainable", "learn"), True),
    **dict.fromkeys(("compute_loss", "loss_mask", "step_loss_mask"), True),
    **dict.fromkeys(("loss_weight", "loss_scale"), True),
    **dict.fromkeys(("masked", "mask", "ignore", "no_loss"), False),
}
_SPAN_MARKS = ("train_detail", "training_detail")  # these say it of spans within a turn

# The `role` or `type` of a turn, or of a block in its content.
_CALL_TYPES = ("tool_use", "tool_call", "function_call")
_RESULT_TYPES = ("tool_result", "tool_response", "function_call_output")
_REASONING_TYPES = ("thinking", "reasoning", "reasoning_text", "thought")


def translate(columns: dict[str, Any], in_prompt: Collection[str]) -> dict[str, Any]:
    """Return a row's columns in OpenAI's spelling.

    `in_prompt` names those that `data.prompt_template` has put into the prompt already. A column
    that is no valid conversation gets the error as its value, since that matters only if the
    layout goes on to read it.
    """
    columns = dict(columns)
    for name in (*CONVERSATION_COLUMNS, *_TEXT_OR_TURNS_COLUMNS):
        value = columns.get(name)
        if value is None:
            continue
        if isinstance(value, list | dict) or name in CONVERSATION_COLUMNS:
            try:
                columns[name] = _translate_conversation(value, f"`{name}`")
            except InputError as error:
                columns[name] = error

    if isinstance(columns.get("system"), list):
        columns["system"] = messages.text_parts(columns["system"]) or columns["system"]

    if isinstance(columns.get("tools"), list | str):
        with suppress(InputError):  # only a conversation reads them, and it then says what is wrong
            tools = structured(columns["tools"], "`tools`")
            if isinstance(tools, list):
                columns["tools"] = [_translate_tool(tool) for tool in tools]

    _complete_bare_reply(columns, "rejected", other="chosen")
    _complete_bare_reply(columns, "chosen", other="rejected")
    for name in HISTORY_COLUMNS:
        if name in columns and name not in in_prompt:
            _prepend_history(columns, name)
    return columns


def is_conversation(value: Any) -> bool:
    """Return whether a value looks like a list of messages."""
    if not isinstance(value, list) or not value:
        return False
    return isinstance(value[0], dict) and ("role" in value[0] or "from" in value[0])


def _first_value(mapping: dict[str, Any], *keys: str) -> Any:
    """Return the first value under `keys` that is not null, or None."""
    for key in keys:
        if mapping.get(key) is not None:
            return mapping[key]
    return None


# Turns


def _translate_conversation(value: Any, what: str) -> list[Message]:
    value = structured(value, what)
    items = value if isinstance(value, list) else [value]
    turns: list[Any] = []
    for number, item in enumerate(items, 1):
        if not isinstance(item, dict):
            turns.append(item)  # `messages_of` says what is wrong with it
            continue
        where = f"turn {number} of {what}"
        item = {normalise_name(str(key)): each for key, each in item.items() if each is not None}
        kind = normalise_name(str(_first_value(item, "role", "from", "type")))
        item = _with_weight(item, where)
        # ShareGPT's `from: function_call` is a spelling that `messages_of` knows.
        if kind in _CALL_TYPES and item.get("from") != "function_call":
            _append_calls(turns, item, where)
        elif kind in _RESULT_TYPES:
            turns.append(_translate_result(item))
        else:
            turns += _translate_blocks(item, where)
    return messages_of(turns, what)


def _role(item: dict[str, Any]) -> str | None:
    """Return a turn's role in OpenAI's spelling, or None if it has no known one."""
    speaker = item.get("role", item.get("from"))
    return messages.ROLES.get(normalise_name(str(speaker)))


def _with_weight(item: dict[str, Any], where: str) -> dict[str, Any]:
    """Return the turn, with `weight: 0` if a mark on it or its blocks excludes it from the loss."""
    if _role(item) not in ("assistant", None):  # a call that is a turn of its own has no known role
        return item
    content = item.get("content")
    blocks = content if isinstance(content, list) else []
    block_marks = {_is_trained(block, where) for block in blocks if isinstance(block, dict)}
    if len(block_marks) > 1 or any(item.get(name) for name in _SPAN_MARKS):
        cause = "minirl trains a turn whole or not at all"
        raise InputError(f"{where} marks some of its text to be trained on, and {cause}")
    if _is_trained(item, where) and False not in block_marks:
        return item
    return item | {"weight": 0}


def _is_trained(item: dict[str, Any], where: str) -> bool:
    """Return whether no mark on a turn, or on a block, excludes it from the loss."""
    trained = True
    for name, means_train in _LOSS_MARKS.items():
        mark = item.get(name)
        if mark is None:
            continue
        value = BOOLEANS.get(str(mark).strip().lower())
        if value is None:
            advice = "minirl trains a turn or not, as 1 or 0 says"
            raise InputError(f"{where} has `{name}: {mark!s:.40}`. {advice}")
        if value != means_train:
            trained = False
    return trained


def _translate_blocks(item: dict[str, Any], where: str) -> list[Message]:
    """Return a turn with only text as its content, after a turn for each tool result it held."""
    item = dict(item)
    for name in messages.REASONING:
        if isinstance(item.get(name), list | dict):
            item[name] = _reasoning_text(item[name], f"`{name}` in {where}")
    if isinstance(item.get("tool_calls"), list):
        item["tool_calls"] = [_translate_call(call) for call in item["tool_calls"]]
    if not isinstance(item.get("content"), list):
        return [item]

    calls = []
    results = []
    reasoning = []
    content = []
    for block in item["content"]:
        kind = normalise_name(str(block.get("type"))) if isinstance(block, dict) else None
        if kind == "redacted_thinking":
            advice = "Remove that part to train on the rest"
            raise InputError(f"{where} has reasoning that was redacted. {advice}")
        if kind in _CALL_TYPES:
            calls.append(_translate_call(block))
        elif kind in _RESULT_TYPES:
            results.append(_translate_result(block))
        elif kind in _REASONING_TYPES:
            reasoning.append(block)
        else:
            content.append(block)

    item["content"] = content
    if calls:
        item["tool_calls"] = [*item.get("tool_calls", ()), *calls]
    if reasoning:
        key = messages.REASONING[0]
        item[key] = item.get(key, "") + _reasoning_text(reasoning, f"the reasoning in {where}")
    if results and not content:  # Anthropic's results come in a user's turn that says nothing else
        return results
    return [*results, item]


def _reasoning_text(value: Any, what: str) -> str:
    if isinstance(value, list):
        return "".join(_reasoning_text(part, what) for part in value)
    if isinstance(value, dict):
        inner = _first_value(value, "text", "value", "content", *_REASONING_TYPES)
        return _reasoning_text(inner, what)
    return text_of(value, what)


# Tools, their calls and their results


def _translate_tool(tool: Any) -> Any:
    """Return a tool's definition as `{"type": "function", "function": {...}}`."""
    if not isinstance(tool, dict) or "function" in tool or "name" not in tool:
        return tool
    function = {}
    for key, value in tool.items():
        if key in ("input_schema", "inputSchema"):
            function["parameters"] = value
        elif key not in ("type", "cache_control"):
            function[key] = value
    return {"type": "function", "function": function}


def _translate_call(call: Any) -> Any:
    """Return a call in OpenAI's spelling. One that names no function is returned as it is."""
    if not isinstance(call, dict):
        return call
    function = _first_value(call, "function", "tool_call")
    if not isinstance(function, dict):
        function = call
    elif call.get("type") == "function":
        return call
    name = _first_value(function, "name", "toolName")
    if name is None:
        return call

    arguments = _first_value(function, "arguments", "input", "args", "parameters")
    if arguments is None:
        arguments = {}
    translated = {"type": "function", "function": {"name": name, "arguments": arguments}}
    call_id = _first_value(call, "call_id", "id", "toolCallId")
    return translated if call_id is None else {"id": call_id} | translated


def _append_calls(turns: list[Any], item: dict[str, Any], where: str) -> None:
    """Add a turn that is only calls to the assistant's turn before it, or make it a new one."""
    if "name" in item and "content" not in item:
        given = item
    else:
        given = structured(item.get("content", item.get("value")), where)
    listed = given if isinstance(given, list) else [given]
    calls = [_translate_call(call) for call in listed]
    if not all(isinstance(call, dict) and "function" in call for call in calls):
        raise InputError(f"{where} is a tool call, and names no function")

    is_context = item.get("weight") == 0
    previous = turns[-1] if turns else None
    if isinstance(previous, dict) and _role(previous) == "assistant":
        if (previous.get("weight") == 0) != is_context:
            cause = "only one of the two is marked as context"
            raise InputError(f"{where} is a call of the turn before it, and {cause}")
        turns[-1] = previous | {"tool_calls": [*previous.get("tool_calls", ()), *calls]}
        return
    reply = turn("assistant", "") | {"tool_calls": calls}
    if is_context:
        reply["weight"] = 0
    turns.append(reply)


def _translate_result(result: dict[str, Any]) -> Message:
    content = _first_value(result, "content", "value", "output", "result")
    call_id = _first_value(result, "tool_call_id", "tool_use_id", "call_id", "toolCallId")
    return {
        "role": "tool",
        "content": "" if content is None else content,
        "tool_call_id": call_id,
        "name": _first_value(result, "name", "toolName"),
    }


# Columns that only make a conversation together


def _complete_bare_reply(columns: dict[str, Any], name: str, other: str) -> None:
    """If one side of a pair is only a reply, give it the turns that the `other` side answers."""
    conversation = columns.get(other)
    if not isinstance(conversation, list) or not conversation:
        return
    if conversation[0]["role"] == "assistant":
        return

    reply = columns.get(name)
    if reply is None or isinstance(reply, InputError):
        return
    if isinstance(reply, str) and messages.is_transcript(reply):
        columns[name] = messages.transcript_turns(reply)
        return
    if not isinstance(reply, list):
        reply = [turn("assistant", text_of(reply, f"`{name}`"))]
    if not reply or reply[0]["role"] != "assistant":
        return

    questions = [index for index, each in enumerate(conversation) if each["role"] == "user"]
    if not questions:
        cause = f"`{other}` is a conversation with no user's turn, and `{name}` is only a reply"
        raise InputError(cause)
    columns[name] = conversation[: questions[-1] + 1] + reply


def _prepend_history(columns: dict[str, Any], name: str) -> None:
    """Move the earlier exchanges in column `name` before the prompt, which becomes a conversation.

    Alpaca's layout has neither of these prompt columns, and reads its own history.
    """
    prompt_name = "question" if columns.get("prompt") is None else "prompt"
    prompt = columns.get(prompt_name)
    if prompt is None or isinstance(prompt, InputError):
        return
    history = _history_turns(columns[name], f"`{name}`")
    if history is None:
        return

    if not isinstance(prompt, list):
        prompt = [turn("user", text_of(prompt, f"`{prompt_name}`"))]
    if prompt[: len(history)] != history:
        start = 1 if prompt and prompt[0]["role"] in messages.SYSTEM else 0
        prompt = prompt[:start] + history + prompt[start:]
    columns[prompt_name] = prompt
    del columns[name]


def _history_turns(value: Any, what: str) -> list[Message] | None:
    """Return the turns in a list of messages or of exchanges, or None for any other value."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = parse_cell(value)
    if value is None:
        return []
    if not isinstance(value, list):
        return None
    if is_conversation(value):
        return _translate_conversation(value, what)

    turns = []
    for item in value:
        pair = _question_and_reply(item) if isinstance(item, dict) else item
        if not isinstance(pair, list | tuple) or list(map(type, pair)) != [str, str]:
            return None
        turns += [turn("user", pair[0]), turn("assistant", pair[1])]
    return turns


def _question_and_reply(exchange: dict[str, Any]) -> tuple[Any, Any]:
    question_keys = ("user", "human", "question", "query", "prompt", "instruction", "input")
    reply_keys = ("assistant", "bot", "answer", "response", "completion", "output")
    return _first_value(exchange, *question_keys), _first_value(exchange, *reply_keys)
