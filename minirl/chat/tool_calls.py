"""From a sampled turn to a message with its tool calls.

transformers does the parsing, given a *response template* that describes the model's syntax. Few
tokenizers come with one, so this file has those of the common families. The right one is the first
that reads back a call which the model's chat template has written.
"""

import copy
import json
import re
from collections.abc import Callable
from typing import Any

from minirl.chat.messages import Message, parsed_arguments, turn
from minirl.chat.template import Options
from minirl.errors import InputError, first_line
from minirl.text import check_limits

Schema = dict[str, Any]  # a tool's JSON schema
ResponseTemplate = dict[str, Any]

# How a response template makes calls of what it has matched.
_NAME_THEN_ARGUMENTS = {
    "type": "function",
    "function": {"name": "{name}", "arguments": "{content}"},
}
_ONE_OBJECT = {"type": "function", "function": "{content}"}
_LIST_OF_OBJECTS = {
    "transform_each": True,
    "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}},
}


def _response_template(
    calls: dict[str, Any], thought: tuple[str, str] = ("<think>", "</think>"), **content: str
) -> ResponseTemplate:
    """Return a response template, given how the calls, the reasoning and the text are delimited."""
    repeats = "transform_each" not in calls
    defaults = {"content": "json", "repeats": repeats, "transform": _NAME_THEN_ARGUMENTS}
    fields = {
        "tool_calls": defaults | calls,
        "reasoning_content": {"open": thought[0], "close": thought[1]},
        "content": {"repeats": True, "content_args": {"strip": False}, **content},
    }
    return {"start_anchor_pattern": r"\A", "fields": fields}


def _xml_calls(opening: str, argument: str) -> dict[str, Any]:
    """Return the description of calls that have a tag for each argument, given two patterns."""
    # Values are read as they are written. The tool's schema says which of them are no strings.
    as_written = {"name": "text", "args": {"strip": False}}
    return {
        "open_pattern": opening,
        "close": "</tool_call>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": argument, "value_parser": as_written},
    }


def _deepseek(name: str) -> str:
    """Return the spelling of one of DeepSeek's tool tokens."""
    bar = "\N{FULLWIDTH VERTICAL LINE}"
    words = f"tool {name}".replace(" ", "\N{LOWER ONE EIGHTH BLOCK}")
    return f"<{bar}{words}{bar}>"


RESPONSE_TEMPLATES = {
    "Hermes, Qwen2.5 and Qwen3": _response_template(
        {"open": "<tool_call>", "close": "</tool_call>", "transform": _ONE_OBJECT}
    ),
    "Qwen3-Coder, Qwen3.5 and Nemotron": _response_template(
        _xml_calls(
            r"<tool_call>\s*(?:<function=(?P<name>[^>]*)>)?",
            r"<parameter=(?P<key>[^>]*)>\n?(?P<value>.*?)\n?</parameter>",
        )
    ),
    "GLM": _response_template(
        _xml_calls(
            r"<tool_call>\s*(?P<name>[^\s<]*)",
            r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
        )
    ),
    "Llama 3": _response_template(
        {
            "open_pattern": r'\A\s*(?:<\|python_tag\|>\s*)?(?=\{\s*"(?:name|type)")',
            "transform": _ONE_OBJECT,
        }
    ),
    "Mistral": _response_template(
        {
            "open_pattern": r"\[TOOL_CALLS\](?:(?P<name>[^\[]*)(?:\[CALL_ID\]\w*)?\[ARGS\])?",
            "close_pattern": r"(?=\[TOOL_CALLS\])",
        },
        ("[THINK]", "[/THINK]"),
    ),
    "Mistral 7B and NeMo": _response_template({"open": "[TOOL_CALLS]", **_LIST_OF_OBJECTS}),
    "gpt-oss": _response_template(
        {"open_pattern": r"to=functions\.(?P<name>[^\s<]*).*?<\|message\|>"},
        ("<|channel|>analysis<|message|>", "<|end|>"),
        open_pattern=r"<\|channel\|>(?:final|commentary)<\|message\|>",
        close="<|end|>",
    ),
    "Gemma 4": _response_template(
        {
            "open_pattern": r"<\|tool_call>(?:call:(?P<name>[^{]*))?",
            "close": "<tool_call|>",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        },
        ("<|channel>thought", "<channel|>"),
    ),
    "DeepSeek-V3": _response_template(
        {
            "open_pattern": (
                rf"(?:{_deepseek('calls begin')})?{_deepseek('call begin')}"
                rf"(?:function{_deepseek('sep')})?(?P<name>[^\s<]*)"
                rf"(?:{_deepseek('sep')}|\s*```json)?"
            ),
            "close_pattern": rf"```\Z|(?:```)?{_deepseek('call end')}(?:{_deepseek('calls end')})?",
        }
    ),
    "LFM2": _response_template(
        {
            "open": "<|tool_call_start|>",
            "close": "<|tool_call_end|>",
            "content": "python-call-list",
            **_LIST_OF_OBJECTS,
        }
    ),
}

# The call that a response template has to read back.
_PROBE_NAME = "find_ships"
_PROBE_ARGUMENTS: dict[str, Any] = {"city": "Leith, 7", "count": 3}
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": _PROBE_NAME,
        "description": "Finds ships.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "Where."},
                "count": {"type": "integer", "description": "How many."},
            },
            "required": list(_PROBE_ARGUMENTS),
        },
    },
}
_ADVICE = "Give the environment a `step` method, which needs no tool syntax, or set data.chat_template"


def tool_name(tool: Any) -> str | None:
    """Return the function's name in a schema or a call, or None if it is no such thing."""
    match tool:
        case {"type": "function", "function": {"name": str(name)}}:
            return name
    return None


class MalformedCall(Exception):
    """The model began a call that cannot be read."""


class ToolSyntax:
    """How one model writes tool calls. It is a part of `ChatFormat`.

    `call_text` is that class's method, and `stop_ids` has the token that ends a call, if one does.
    """

    def __init__(self, tokenizer: Any, call_text: Callable[..., tuple[str, list[int]]], options: Options) -> None:
        self._tokenizer = tokenizer
        options = options | {"tools": [_PROBE_TOOL]}
        try:
            text, self.stop_ids = call_text(_PROBE_NAME, _PROBE_ARGUMENTS, options)
            if _PROBE_ARGUMENTS["city"] not in text:
                raise InputError("it does not show a tool call")
        except InputError as error:
            problem = f"tools need a chat template that has them, and {error}"
            raise InputError(f"rollout: {problem}. {_ADVICE}") from error

        self._response_template = None  # which stands for the tokenizer's own
        if not getattr(tokenizer, "response_template", None):
            self._response_template = self._template_that_reads(text)

    def parse(self, ids: list[int], text: str, context: list[int], tools: list[Schema]) -> Message:
        """Return a sampled turn as a message. See `ChatFormat.parse`."""
        return self._parse(self._response_template, ids, text, context, tools)

    def standalone(self, header: str, end_ids: list[int]) -> ResponseTemplate:
        """Return the response template as other programs need it.

        They give it the whole prompt, which ends in `header`, and a reply with its end token.
        """
        if self._response_template is None:
            return self._tokenizer.response_template
        fields = copy.deepcopy(self._response_template["fields"])
        ends = self._tokenizer.convert_ids_to_tokens([*end_ids, *self.stop_ids])
        if "close" in fields["content"]:
            ends.append(fields["content"]["close"])
        fields["content"] |= {"join": "", "content_args": {"strip": True}, "close": list(dict.fromkeys(ends))}
        calls = fields["tool_calls"]
        if "close" not in calls:  # a call then goes on to the end of the turn
            patterns = [*map(re.escape, ends), calls.get("close_pattern")]
            calls["close_pattern"] = "|".join(filter(None, patterns))
        anchor = {"start_anchor": header} if header else {"start_anchor_pattern": r"\Z"}
        return {"defaults": {"role": "assistant"}, **anchor, "fields": fields}

    def _template_that_reads(self, text: str) -> ResponseTemplate:
        expected = [{"name": _PROBE_NAME, "arguments": _PROBE_ARGUMENTS}]
        for template in RESPONSE_TEMPLATES.values():
            try:
                message = self._parse(template, [], text, [], [_PROBE_TOOL])
            except MalformedCall:
                continue
            if [call["function"] for call in message.get("tool_calls", [])] == expected:
                return template
        raise InputError(
            f"rollout: the chat template writes a tool call as {text!r}, which minirl cannot "
            f"parse, and the tokenizer has no response_template. {_ADVICE}"
        )

    def _parse(
        self,
        template: ResponseTemplate | None,
        ids: list[int],
        text: str,
        context: list[int],
        tools: list[Schema],
    ) -> Message:
        tokenizer = self._tokenizer
        try:
            if template is None:
                parsed = tokenizer.parse_response(ids, prefix=context, tools=tools)
            else:
                # The generation prompt may have opened the model's thought for it.
                opened = re.search(r"<think>\s*\Z", tokenizer.decode(context[-8:]))
                prefix = opened[0] if opened else ""
                parsed = tokenizer.parse_response(text, template, prefix=prefix, tools=tools)
            calls = parsed.get("tool_calls") or []
            if not isinstance(calls, list):
                calls = [calls]
            calls = [_checked_call(call) for call in calls]
        except Exception as error:  # the text is arbitrary, and each parser fails in its own ways
            raise MalformedCall(first_line(error)) from error

        content = "".join(parsed.get("content") or "")
        message = parsed | turn("assistant", content.removesuffix(tokenizer.eos_token).strip())
        if calls:
            message["tool_calls"] = calls
        return message


def _checked_call(call: dict[str, Any]) -> dict[str, Any]:
    """Return a parsed call in the form that templates take, or raise if it cannot be made."""
    function = call.get("function", call)
    name = function["name"]
    arguments = function.get("arguments", function.get("parameters", {}))
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments)
    arguments = parsed_arguments(arguments)
    has_name = isinstance(name, str) and name.strip() and name.isprintable()
    if not has_name or arguments is None:
        raise ValueError("a call needs a name, and its arguments as an object")
    check_limits(arguments)
    return {"type": "function", "function": {"name": name.strip(), "arguments": arguments}}
