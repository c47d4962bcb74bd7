"""From a sampled turn to a message with its tool calls."""

import json
import re
from contextlib import suppress
from typing import Any

from minirl.chat.messages import Message, parsed_arguments, turn
from minirl.errors import InputError, first_line
from minirl.text import check_limits

_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_WHOLE = {"type": "function", "function": "{content}"}
_EACH = {
    "transform_each": True,
    "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}},
}
_AS_WRITTEN = {"name": "text", "args": {"strip": False}}  # the tool's schema says which values are no strings


def _template(
    calls: dict[str, Any], thought: tuple[str, str] = ("<think>", "</think>"), **reply: str
) -> dict[str, Any]:
    fields = {
        "tool_calls": {"content": "json", "repeats": "transform_each" not in calls, "transform": _NAMED} | calls,
        "reasoning_content": {"open": thought[0], "close": thought[1]},
        "content": {"repeats": True, "content_args": {"strip": False}} | reply,
    }
    return {"start_anchor_pattern": r"\A", "fields": fields}


def _tags(opening: str, argument: str) -> dict[str, Any]:
    tags = {"tag_pattern": argument, "value_parser": _AS_WRITTEN}
    return {"open_pattern": opening, "close": "</tool_call>", "content": "xml-inline", "content_args": tags}


def _deepseek(name: str) -> str:
    return f"<\N{FULLWIDTH VERTICAL LINE}tool\u2581{name.replace(' ', chr(0x2581))}\N{FULLWIDTH VERTICAL LINE}>"


RESPONSE_TEMPLATES = {
    "Hermes, Qwen2.5 and Qwen3": _template({"open": "<tool_call>", "close": "</tool_call>", "transform": _WHOLE}),
    "Qwen3-Coder, Qwen3.5 and Nemotron": _template(
        _tags(
            r"<tool_call>\s*(?:<function=(?P<name>[^>]*)>)?",
            r"<parameter=(?P<key>[^>]*)>\n?(?P<value>.*?)\n?</parameter>",
        )
    ),
    "GLM": _template(
        _tags(
            r"<tool_call>\s*(?P<name>[^\s<]*)",
            r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
        )
    ),
    "Llama 3": _template(
        {"open_pattern": r'\A\s*(?:<\|python_tag\|>\s*)?(?=\{\s*"(?:name|type)")', "transform": _WHOLE}
    ),
    "Mistral": _template(
        {
            "open_pattern": r"\[TOOL_CALLS\](?:(?P<name>[^\[]*)(?:\[CALL_ID\]\w*)?\[ARGS\])?",
            "close_pattern": r"(?=\[TOOL_CALLS\])",
        },
        ("[THINK]", "[/THINK]"),
    ),
    "Mistral 7B and NeMo": _template({"open": "[TOOL_CALLS]"} | _EACH),
    "gpt-oss": _template(
        {"open_pattern": r"to=functions\.(?P<name>[^\s<]*).*?<\|message\|>"},
        ("<|channel|>analysis<|message|>", "<|end|>"),
        open_pattern=r"<\|channel\|>(?:final|commentary)<\|message\|>",
        close="<|end|>",
    ),
    "Gemma 4": _template(
        {
            "open_pattern": r"<\|tool_call>(?:call:(?P<name>[^{]*))?",
            "close": "<tool_call|>",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        },
        ("<|channel>thought", "<channel|>"),
    ),
    "DeepSeek-V3": _template(
        {
            "open_pattern": rf"(?:{_deepseek('calls begin')})?{_deepseek('call begin')}"
            rf"(?:function{_deepseek('sep')})?(?P<name>[^\s<]*)(?:{_deepseek('sep')}|\s*```json)?",
            "close_pattern": rf"```\Z|(?:```)?{_deepseek('call end')}(?:{_deepseek('calls end')})?",
        }
    ),
    "LFM2": _template(
        {"open": "<|tool_call_start|>", "close": "<|tool_call_end|>", "content": "python-call-list"} | _EACH
    ),
}


_PROBE: dict[str, Any] = {"city": "Leith, 7", "count": 3}
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "find_ships",
        "description": "Finds ships.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "Where."},
                "count": {"type": "integer", "description": "How many."},
            },
            "required": list(_PROBE),
        },
    },
}


class MalformedCall(Exception):
    """The model began a call that cannot be read."""


class ToolSyntax:
    """Uses the tokenizer's response template, or else one of ours that reads back what the chat template writes."""

    def __init__(self, tokenizer: Any, call_text: Any, options: dict[str, Any]) -> None:
        self._tokenizer, tools = tokenizer, [_PROBE_TOOL]
        advice = "Give the environment a `step` method, which needs no tool syntax, or set data.chat_template"
        try:
            text, self.stop_ids = call_text("find_ships", _PROBE, options | {"tools": tools})
            if _PROBE["city"] not in text:
                raise InputError("it does not show a tool call")
        except InputError as error:
            raise InputError(f"rollout: tools need a chat template that has them, and {error}. {advice}") from error
        self._template: dict[str, Any] | None = None
        if getattr(self._tokenizer, "response_template", None):
            return
        for self._template in RESPONSE_TEMPLATES.values():
            with suppress(MalformedCall):
                calls = self.parse([], text, [], tools).get("tool_calls", [])
                if [call["function"] for call in calls] == [{"name": "find_ships", "arguments": _PROBE}]:
                    return
        raise InputError(
            f"rollout: the chat template writes a tool call as {text!r}, which minirl cannot parse, and the tokenizer "
            f"has no response_template. {advice}"
        )

    def parse(self, ids: list[int], text: str, context: list[int], tools: list[dict[str, Any]]) -> Message:
        """`text` is that of `ids` without their terminator, and `context` has the tokens before them."""
        try:
            if self._template is None:
                parsed = self._tokenizer.parse_response(ids, prefix=context, tools=tools)
            else:  # a template may have opened the model's thought for it
                opened = re.search(r"<think>\s*\Z", self._tokenizer.decode(context[-8:]))
                parsed = self._tokenizer.parse_response(
                    text, self._template, prefix=opened[0] if opened else "", tools=tools
                )
            calls = parsed.get("tool_calls") or []
            calls = [_normal(call) for call in (calls if isinstance(calls, list) else [calls])]
        except Exception as error:  # the text is arbitrary, and each parser has its own ways to fail
            raise MalformedCall(first_line(error)) from error
        content = "".join(parsed.get("content") or "").removesuffix(self._tokenizer.eos_token).strip()
        return parsed | turn("assistant", content) | ({"tool_calls": calls} if calls else {})


def _normal(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function", call)
    name, arguments = function["name"], function.get("arguments", function.get("parameters", {}))
    arguments = parsed_arguments(arguments if isinstance(arguments, str) else json.dumps(arguments))
    if not isinstance(name, str) or not name.strip() or not name.isprintable() or arguments is None:
        raise ValueError("a call needs a name, and its arguments as an object")
    check_limits(arguments)
    return {"type": "function", "function": {"name": name.strip(), "arguments": arguments}}
