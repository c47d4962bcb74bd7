"""The parts of a Modelfile's Go template that write tools, calls and results.

They are cut out of made-up conversations, for chat templates that write schemas and arguments as
plain JSON, as those of Qwen2.5, Qwen3 and Hermes do.
"""

import json
import re
from typing import Any, NamedTuple

from minirl.chat.format import ChatFormat
from minirl.chat.messages import Message, turn
from minirl.chat.template import Options
from minirl.errors import InputError


def go_string(text: str) -> str:
    """Return a Go literal, with the characters escaped that a Modelfile's reader would drop."""
    quoted = json.dumps(text, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in quoted)


def go_line(*actions: str) -> str:
    return "{{- " + " }}{{ ".join(actions) + " }}"


def _joined(variable: str, over: str, joint: str, *actions: str) -> list[str]:
    """Return the actions of a loop that writes `joint` between its rounds."""
    name = f"$joint{variable.split('$')[-1]}"
    return [f'{name} := ""', f"range {variable} := {over}", name, *actions, f"{name} = {go_string(joint)}", "end"]


# Ollama writes JSON without spaces, which would be other tokens than the model was trained on.
_PROPERTY = [
    "if or $value.Items $value.AnyOf $value.Properties (ne (len $value.Type) 1)",
    "json $value",
    "else",
    go_string('{"type": '),
    "json (index $value.Type 0)",
    "if $value.Enum",
    go_string(', "enum": ['),
    *_joined("$item", "$value.Enum", ", ", "json $item"),
    '"]"',
    "end",
    "if $value.Description",
    go_string(', "description": '),
    "json $value.Description",
    "end",
    '"}"',
    "end",
]
_SCHEMA = [
    go_string('{"type": "function", "function": {"name": '),
    "json $tool.Function.Name",
    go_string(', "description": '),
    "json $tool.Function.Description",
    go_string(', "parameters": {"type": "object", "properties": {'),
    *_joined("$key, $value", "$tool.Function.Parameters.Properties", ", ", "json $key", '": "', *_PROPERTY),
    '"}"',
    "if $tool.Function.Parameters.Required",
    go_string(', "required": ['),
    *_joined("$item", "$tool.Function.Parameters.Required", ", ", "json $item"),
    '"]"',
    "end",
    '"}}}"',
]
_ARGUMENTS = ['"{"', *_joined("$key, $value", ".Function.Arguments", ", ", "json $key", '": "', "json $value"), '"}"']


class ToolMarkup(NamedTuple):
    openings: dict[bool, list[str]]  # the actions up to the first user's text, with a system turn or not
    calls: str  # the lines that write a turn's calls, after its text
    separators: dict[tuple[str, str], str]  # as the Modelfile has them, before and after a tool's turn


def find(chat: ChatFormat, options: Options, system: str | None, automatic_bos: str) -> ToolMarkup | None:
    """Return how the chat template writes tools, or None if Go cannot do it in the same way."""
    tools = [_tool(0), _tool(1)]
    schemas = [json.dumps(tool) for tool in tools]

    def around(messages: list[Message], pieces: list[str]) -> list[str]:
        """Return the texts before, between and after the pieces, which must come in this order."""
        text = chat.template.render(chat.template.adapted(messages), options | {"tools": tools}, asking=True)
        pattern = "|".join(map(re.escape, pieces))
        if re.findall(pattern, text) != pieces:
            raise InputError("the template writes tools in its own way")
        return re.split(pattern, text)

    def opening(first: list[Message], pieces: list[str]) -> list[str]:
        *texts, last, _ = around([*first, turn("user", "Question")], [*pieces, *schemas, "Question"])
        *before, between = texts
        before[0] = before[0].removeprefix(automatic_bos)
        actions = [go_string(before[0]), *([".System", go_string(before[1])] if pieces else [])]
        return [*actions, *_joined("$tool", ".Tools", between, *_SCHEMA), go_string(last)]

    question = turn("user", "Question")
    results = [turn("tool", f"Result{n}") | {"name": f"call{n}", "tool_call_id": f"call{n:05}"} for n in range(2)]
    calls = ["called0", '{"key": 0}', "called1", '{"key": 1}']
    try:
        openings = {
            False: opening([turn("system", system)] if system else [], []),
            True: opening([turn("system", "Instructions")], ["Instructions"]),
        }
        whole = [question, _calling("Thinking"), *results, turn("assistant", "Answer"), question]
        pieces = ["Question", "Thinking", *calls, "Result0", "Result1", "Answer", "Question"]
        _, to_text, after_text, inner, between, _, to_result, to_next, to_answer, *_ = around(whole, pieces)
        _, to_call, *_ = around([question, _calling(""), *results, *whole[-2:]], pieces[:1] + pieces[2:])
        to_end = around([question, _calling(""), *results], ["Result1"])[1]
        to_user = around([question, _calling(""), *results, turn("user", "More")], ["Result1", "More"])[1]
    except InputError:
        return None

    # Ollama reads a reply's calls by the first text of this loop, so that is no string in an action.
    start = to_call.removeprefix(to_text)
    if not to_call.startswith(to_text) or not all(text.endswith(start) for text in (after_text, between)):
        return None
    if "{{" in start or not start.replace("\n", "").isprintable():
        return None
    lines = [
        go_line('$joint := ""', "if .Content", f"$joint = {go_string(after_text.removesuffix(start))}", "end"),
        go_line("if .ToolCalls", "range .ToolCalls", "$joint") + start + "{{ .Function.Name }}",
        go_line(go_string(inner), *_ARGUMENTS, f"$joint = {go_string(between.removesuffix(start))}", "end", "end"),
    ]
    # A call's own ending is written with what follows it.
    separators = {
        ("assistant", "tool"): to_result,
        ("tool", "tool"): to_next,
        ("tool", "assistant"): to_answer,
        ("tool", "user"): to_user,
        ("tool", "end"): to_end,
    }
    return ToolMarkup(openings, "\n".join(lines), separators)


def _tool(number: int) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"key": {"type": "integer", "description": "A key."}}}
    return {"type": "function", "function": {"name": f"tool{number}", "description": "Does.", "parameters": parameters}}


def _calling(text: str) -> Message:
    calls = []
    for number in range(2):
        function = {"name": f"called{number}", "arguments": {"key": number}}
        calls.append({"id": f"call{number:05}", "type": "function", "function": function})
    return turn("assistant", text) | {"tool_calls": calls}
