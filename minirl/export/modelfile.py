"""An Ollama Modelfile, whose Go template is derived from the model's Jinja template by rendering marked turns."""

import itertools
import json
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from minirl import console
from minirl.chat.format import ChatFormat
from minirl.chat.messages import turn
from minirl.chat.template import Template
from minirl.errors import InputError

_MARK = "Mark{}Here"  # plain letters, which no template escapes or trims
_MARKS = re.compile(_MARK.format(r"\d+"))
_START, _END = "start", "end"
_IMPORTING = (
    "where it cannot import safetensors of this architecture, convert the folder with llama.cpp's "
    "convert_hf_to_gguf.py, and name that file in the Modelfile's FROM line"
)
# By the roles before and after it, the text that a template puts between two turns' contents.
Joints = dict[tuple[str, str], str]


class _Prober:
    """Renders conversations as the run did: with its template options, and its system turn where there is none."""

    def __init__(self, tokenizer: Any, data: Mapping[str, Any]) -> None:
        self._template = Template(tokenizer)
        self._options = data.get("chat_template_kwargs", {})
        self._system = data.get("system")

    def pieces(self, roles: Sequence[str]) -> list[str] | None:
        """The texts around the turns' contents. None if the template refuses these roles, or moves a turn."""
        marks = [_MARK.format(number) for number in range(len(roles))]
        opening = [turn("system", self._system)] if self._system and roles[0] != "system" else []
        chat = opening + list(map(turn, roles, marks))
        try:
            text = self._template.render(chat, self._options, asking=True)
        except InputError:
            return None
        return _MARKS.split(text) if _MARKS.findall(text) == marks else None


def _joints(prober: _Prober) -> Joints:
    joints: Joints = {}
    for roles in (
        ["user", "assistant", "user"],
        ["system", "user"],
        ["assistant", "user"],
        ["system", "assistant", "user"],
    ):
        for pair, piece in zip(itertools.pairwise([_START, *roles, _END]), prober.pieces(roles) or (), strict=False):
            joints.setdefault(pair, piece)
    return joints


def _unfaithful(prober: _Prober, joints: Joints) -> list[str]:
    """The conversations that the joints do not render as the template does."""
    wrong = []
    for opening, rounds in itertools.product([[], ["system"]], [0, 1, 3]):
        roles = [*opening, *["user", "assistant"] * rounds, "user"]
        if opening and (_START, "system") not in joints:
            continue
        if prober.pieces(roles) != [joints.get(pair) for pair in itertools.pairwise([_START, *roles, _END])]:
            wrong.append(f"{len(roles)} turns{' with a system prompt' * bool(opening)}")
    return wrong


def _literal(text: str) -> str:
    """A Go string. Ollama's reader of Modelfiles drops the characters that do not print."""
    quoted = json.dumps(text, ensure_ascii=False)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in quoted)


def _go_template(joints: Joints) -> str:
    """A turn for which there is no joint is left out, as when Ollama cuts a long chat and a reply comes first."""

    def line(*actions: str) -> str:
        return "{{- " + " }}{{ ".join(actions) + " }}"

    lines = [line(f'$previous := "{_START}"')]
    if (_START, "system") in joints:  # Ollama gathers all system turns in .System
        lines.append(line("if .System", _literal(joints[_START, "system"]), ".System", '$previous = "system"', "end"))
    lines.append(line("range .Messages"))
    turns = [(pair, text) for pair, text in joints.items() if pair[1] in ("user", "assistant")]
    for number, ((previous, role), text) in enumerate(turns):
        lines.append(line(f'{"else " * bool(number)}if and (eq $previous "{previous}") (eq .Role "{role}")'))
        lines.append("  " + line(_literal(text), ".Content", "$previous = .Role"))
    lines += [line("end", "end"), line('if eq $previous "user"', _literal(joints["user", _END]), "end")]
    return "\n".join(lines)


def _chat_template(tokenizer: Any, data: Mapping[str, Any], added: str) -> str | None:
    """`added` is what Ollama puts before every prompt by itself."""
    joints = _joints(prober := _Prober(tokenizer, data))
    if ("user", _END) not in joints:
        console.warn(
            "there is no Modelfile, since the chat template does not render a user's and an assistant's turns in order"
        )
        return None
    if wrong := _unfaithful(prober, joints):
        console.warn(f"the Modelfile's template differs from the model's own for {', '.join(wrong)}")
    if (_START, "system") not in joints:
        console.note("the chat template takes no system turn, so in Ollama a system prompt is left out")
    if not all(text.startswith(added) for (previous, _), text in joints.items() if previous == _START):
        console.warn(f"Ollama will put {added} before each chat, and the chat template does not")
    return _go_template(
        {pair: text.removeprefix(added) if pair[0] == _START else text for pair, text in joints.items()}
    )


def _stops(tokenizer: Any, folder: Path, rollout: Mapping[str, Any]) -> list[str]:
    ids = [*ChatFormat(tokenizer).end_ids, *rollout.get("stop_token_ids", ())]
    for path in folder / "config.json", folder / "generation_config.json":
        named = json.loads(path.read_bytes()).get("eos_token_id") if path.exists() else None
        ids += named if isinstance(named, list) else [] if named is None else [named]
    texts = [tokenizer.decode([id], clean_up_tokenization_spaces=False) for id in ids if id < len(tokenizer)]
    return list(dict.fromkeys(filter(None, [*texts, *rollout.get("stop", ())])))


def _instruction(words: str, text: str) -> list[str]:
    """Return a line that gives `text`, or none. A Modelfile has no escapes, and drops characters that do not print."""
    if '"""' in text or not re.sub(r"[\n\t]", "", text).isprintable():
        console.warn(f"the Modelfile is left without `{words}` {text!r:.100}, which it cannot hold")
        return []
    return [f'{words} """{text}"""']


def advice(tokenizer: Any, folder: Path) -> list[str]:
    """Return how to get the export into Ollama."""
    lines = [f"for Ollama: {_IMPORTING}", f"  ollama create NAME -f {shlex.quote(str(folder / 'Modelfile'))}"]
    if re.search("tools|tool_call|think", str(tokenizer.chat_template)):
        lines.append(
            "  from 0.30 on, it takes this model's own chat template over the Modelfile's, unless its server has "
            "OLLAMA_GO_TEMPLATE=1"
        )
    return lines


def write(tokenizer: Any, record: Mapping[str, Any], folder: Path) -> bool:
    """Whether there is one. A model that was trained on plain text is given its prompt as it is, template or not."""
    config, bos = record["config"], tokenizer.bos_token or ""
    added = bos if json.loads((folder / "tokenizer_config.json").read_bytes()).get("add_bos_token") else ""
    if record["chat"]:
        template = _chat_template(tokenizer, config["data"], added)
    else:
        wanted = bos if tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id and not added else ""
        template = f"{{{{ {_literal(wanted)} }}}}" * bool(wanted) + "{{ .Prompt }}"
    if template is None:
        return False
    lines = ["FROM .", f'TEMPLATE """{template}"""']
    if record["chat"] and (system := config["data"].get("system")):  # it holds under the model's own template too
        lines += _instruction("SYSTEM", system)
    for stop in _stops(tokenizer, folder, config.get("rollout", {})):
        lines += _instruction("PARAMETER stop", stop)
    lines.append("PARAMETER repeat_penalty 1")  # Ollama's own penalty changes even a greedy reply
    (folder / "Modelfile").write_text("\n".join(lines) + "\n", "utf-8")
    return True
