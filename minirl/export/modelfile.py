"""An Ollama Modelfile, whose Go template is derived from the model's Jinja template by rendering marked turns."""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from minirl.core import console
from minirl.data import Renderer
from minirl.data.turns import turn

_MARK = "Mark{}Here"  # plain letters, which no template escapes or trims
_MARKS = re.compile(_MARK.format(r"\d+"))
_START, _END = "start", "end"
# By the roles before and after it, the text that a template puts between two turns' contents.
Joints = dict[tuple[str, str], str]


class _Prober:
    """Renders conversations as the run did: with its template options, and its system turn where there is none."""

    def __init__(self, tokenizer: Any, data: Mapping[str, Any]) -> None:
        self._tokenizer, self._options, self._system = (
            tokenizer,
            data.get("chat_template_kwargs", {}),
            data.get("system"),
        )

    def pieces(self, roles: Sequence[str]) -> list[str] | None:
        """The texts around the turns' contents. None if the template refuses these roles, or moves a turn."""
        marks = [_MARK.format(number) for number in range(len(roles))]
        opening = [turn("system", self._system)] if self._system and roles[0] != "system" else []
        chat = opening + list(map(turn, roles, marks))
        try:
            text = self._tokenizer.apply_chat_template(
                chat, tokenize=False, add_generation_prompt=True, **self._options
            )
        except jinja2.TemplateError:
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
    ids = [*Renderer(tokenizer).end_ids, *rollout.get("stop_token_ids", ())]
    for path in folder / "config.json", folder / "generation_config.json":
        named = json.loads(path.read_bytes()).get("eos_token_id") if path.exists() else None
        ids += named if isinstance(named, list) else [] if named is None else [named]
    texts = [tokenizer.decode([id], clean_up_tokenization_spaces=False) for id in ids if id < len(tokenizer)]
    return list(dict.fromkeys(filter(None, [*texts, *rollout.get("stop", ())])))


def _split_otherwise(folder: Path) -> bool:
    """Ollama knows a byte-level tokenizer by its own splitting pattern. GPT-2's and SmolLM2's have none."""
    path = folder / "tokenizer.json"
    first = (json.loads(path.read_bytes()).get("pre_tokenizer") if path.exists() else None) or {}
    kinds = {step.get("type") for step in first.get("pretokenizers", [first])}
    return "ByteLevel" in kinds and "Split" not in kinds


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
    stops = [f'PARAMETER stop """{stop}"""' for stop in _stops(tokenizer, folder, config.get("rollout", {}))]
    if _split_otherwise(folder):
        console.note("to split text at punctuation as this tokenizer does, Ollama's server needs OLLAMA_NEW_ENGINE=1")
    # Ollama penalises repeats unless it is told not to, and that changes even a greedy reply.
    lines = ["FROM .", f'TEMPLATE """{template}"""', *stops, "PARAMETER repeat_penalty 1"]
    (folder / "Modelfile").write_text("\n".join(lines) + "\n", "utf-8")
    return True
