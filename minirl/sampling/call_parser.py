"""From a sampled turn to a message with its tool calls."""

import json
import re
from contextlib import suppress
from typing import Any

from minirl.core.errors import InputError, first_line
from minirl.core.example import Message
from minirl.data.continuation import Continuation
from minirl.data.records import check_limits
from minirl.data.template import parsed_arguments
from minirl.data.turns import turn
from minirl.sampling.response_templates import RESPONSE_TEMPLATES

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


class CallParser:
    """Uses the tokenizer's response template, or else one of ours that reads back what the chat template writes."""

    def __init__(self, renderer: Continuation, options: dict[str, Any]) -> None:
        self._tokenizer, tools = renderer.tokenizer, [_PROBE_TOOL]
        advice = "Give the environment a `step` method, which needs no tool syntax, or set data.chat_template"
        try:
            text, self.stop_ids = renderer.call_text("find_ships", _PROBE, options | {"tools": tools})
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
