"""Write an export's Modelfile for Ollama.

Ollama's templates are in Go, and a Jinja template cannot be translated in general. But most put a
fixed text between two turns, which depends only on their roles. These *separators* come from the
`ChatFormat`, and the Go template joins the turns with them.
"""

import json
import re
import shlex
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from minirl import console
from minirl.chat.format import ChatFormat
from minirl.export import ollama_tools
from minirl.export.ollama_tools import ToolMarkup, go_line, go_string

# These stand in for a role before the first turn and after the last.
_START = "start"
_END = "end"
# Between them, these conversations have every pair of neighbours that Ollama sends.
_SAMPLE_ROLES = (
    ["user", "assistant", "user"],
    ["system", "user"],
    ["assistant", "user"],
    ["system", "assistant", "user"],
)

Separators = dict[tuple[str, str], str]  # by the roles before and after each
BetweenTurns = Callable[[list[str]], list[str] | None]  # `ChatFormat.between_turns`, for one run


def write(tokenizer: Any, record: Mapping[str, Any], folder: Path) -> bool:
    """Write the Modelfile of the run that `record` describes, and return whether it can have one.

    A model that was trained on plain text gets its prompt as it is, even if it has a chat template.
    """
    chat = ChatFormat(tokenizer)
    config = record["config"]
    automatic_bos = ""  # what Ollama puts before every prompt by itself
    if json.loads((folder / "tokenizer_config.json").read_bytes()).get("add_bos_token"):
        automatic_bos = tokenizer.bos_token or ""

    if record["chat"]:
        template = _chat_template(chat, config["data"], automatic_bos)
    else:
        template = _plain_template(tokenizer, automatic_bos)
    if template is None:
        return False

    lines = ["FROM .", f'TEMPLATE """{template}"""']
    if record["chat"] and config["data"].get("system"):
        # This holds even where Ollama takes the model's own template.
        lines += _instruction("SYSTEM", config["data"]["system"])
    for stop in _stop_texts(chat, folder, config.get("rollout", {})):
        lines += _instruction("PARAMETER stop", stop)
    lines.append("PARAMETER repeat_penalty 1")  # Ollama's own penalty changes even a greedy reply
    (folder / "Modelfile").write_text("\n".join(lines) + "\n", "utf-8")
    return True


def advice(tokenizer: Any, folder: Path) -> list[str]:
    """Return lines that say how to get the export into Ollama."""
    lines = [
        "for Ollama: where it cannot import safetensors of this architecture, convert the folder "
        "with llama.cpp's convert_hf_to_gguf.py, and name that file in the Modelfile's FROM line",
        f"  ollama create NAME -f {shlex.quote(str(folder / 'Modelfile'))}",
    ]
    if re.search("tools|tool_call|think", str(tokenizer.chat_template)):
        lines.append(
            "  from 0.30 on, it takes this model's own chat template over the Modelfile's, "
            "unless its server has OLLAMA_GO_TEMPLATE=1"
        )
    return lines


def _instruction(keyword: str, text: str) -> list[str]:
    """Return the line that gives `text`, or no line if a Modelfile cannot hold that text.

    A Modelfile has no escapes, and its reader drops the characters that do not print.
    """
    if '"""' in text or not re.sub(r"[\n\t]", "", text).isprintable():
        console.warn(f"the Modelfile is left without `{keyword}` {text!r:.100}, which it cannot hold")
        return []
    return [f'{keyword} """{text}"""']


def _stop_texts(chat: ChatFormat, folder: Path, rollout: Mapping[str, Any]) -> list[str]:
    """Return the texts of the model's end tokens, and of the stops that the run sampled with."""
    configs = []
    for path in (folder / "config.json", folder / "generation_config.json"):
        if path.exists():
            configs.append(SimpleNamespace(**json.loads(path.read_bytes())))
    texts = []
    for id in [*chat.stop_ids(*configs), *rollout.get("stop_token_ids", ())]:
        if id < len(chat.tokenizer):
            texts.append(chat.tokenizer.decode([id], clean_up_tokenization_spaces=False))
    texts += rollout.get("stop", ())
    return [text for text in dict.fromkeys(texts) if text]


# The template


def _plain_template(tokenizer: Any, automatic_bos: str) -> str:
    """Return a Go template for plain text: the prompt, after BOS if Ollama leaves that out."""
    starts_with_bos = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
    if starts_with_bos and not automatic_bos:
        return "{{ " + go_string(tokenizer.bos_token) + " }}{{ .Prompt }}"
    return "{{ .Prompt }}"


def _chat_template(chat: ChatFormat, data: Mapping[str, Any], automatic_bos: str) -> str | None:
    """Return a Go template that renders chats as the run did, or None if there can be none."""
    options = data.get("chat_template_kwargs", {})
    between_turns = partial(chat.between_turns, options=options, system=data.get("system"))
    separators = _find_separators(between_turns)
    if ("user", _END) not in separators:
        console.warn(
            "there is no Modelfile, since the chat template does not render a user's and an assistant's turns in order"
        )
        return None

    differing = ", ".join(_differing_chats(between_turns, separators))
    if differing:
        console.warn(f"the Modelfile's template differs from the model's own for {differing}")
    if (_START, "system") not in separators:
        console.note("the chat template takes no system turn, so in Ollama a system prompt is left out")

    openings = {pair: text for pair, text in separators.items() if pair[0] == _START}
    if not all(text.startswith(automatic_bos) for text in openings.values()):
        console.warn(f"Ollama will put {automatic_bos} before each chat, and the chat template does not")
    for pair, text in openings.items():
        separators[pair] = text.removeprefix(automatic_bos)

    tools = ollama_tools.find(chat, options, data.get("system"), automatic_bos)
    if tools is None and "tools" in str(chat.tokenizer.chat_template):
        console.warn("the Modelfile's template has no tools, since the chat template does not write them as plain JSON")
    return _go_template(separators, tools)


def _neighbours(roles: list[str]) -> list[tuple[str, str]]:
    return list(pairwise([_START, *roles, _END]))


def _find_separators(between_turns: BetweenTurns) -> Separators:
    separators: Separators = {}
    for roles in _SAMPLE_ROLES:
        texts = between_turns(roles)
        if texts is not None:
            for pair, text in zip(_neighbours(roles), texts, strict=True):
                separators.setdefault(pair, text)
    return separators


def _differing_chats(between_turns: BetweenTurns, separators: Separators) -> list[str]:
    """Return a description of each chat that the separators render otherwise than the template."""
    openings: dict[str, list[str]] = {"": []}
    if (_START, "system") in separators:
        openings[" with a system prompt"] = ["system"]
    differing = []
    for description, opening in openings.items():
        for rounds in (0, 1, 3):
            roles = opening + ["user", "assistant"] * rounds + ["user"]
            if between_turns(roles) != [separators.get(pair) for pair in _neighbours(roles)]:
                differing.append(f"{len(roles)} turns{description}")
    return differing


def _go_template(separators: Separators, tools: ToolMarkup | None) -> str:
    """Return a Go template that writes each turn after its separator.

    A turn that has none is left out, as when Ollama cuts a long chat and a reply comes first.
    """
    lines = [go_line(f'$previous := "{_START}"')]
    if tools:
        separators = separators | tools.separators | {("tools", "user"): ""}
        lines.append(go_line("if .Tools", '$previous = "tools"', "if .System", *tools.openings[True]))
        lines.append(go_line("else", *tools.openings[False], "end", "end"))
    if (_START, "system") in separators:  # Ollama gathers all system turns in .System
        opening = go_string(separators[_START, "system"])
        condition = f'if and .System (eq $previous "{_START}")'
        lines.append(go_line(condition, opening, ".System", '$previous = "system"', "end"))

    lines.append(go_line("range .Messages", "$shown := true"))
    keyword = "if"
    for (previous, role), text in separators.items():
        if role in ("user", "assistant", "tool"):
            lines.append(go_line(f'{keyword} and (eq $previous "{previous}") (eq .Role "{role}")', go_string(text)))
            keyword = "else if"
    lines.append(go_line("else", "$shown = false", "end"))
    lines.append(go_line("if $shown", ".Content", "$previous = .Role"))
    if tools:
        lines.append(tools.calls)
    lines.append(go_line("end", "end"))

    for (previous, role), generation_prompt in separators.items():
        if role == _END:
            lines.append(go_line(f'if eq $previous "{previous}"', go_string(generation_prompt), "end"))
    return "\n".join(lines)
