"""How the common families write a tool call, as templates for transformers' `parse_response`."""

from typing import Any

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
