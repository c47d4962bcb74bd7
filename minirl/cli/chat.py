"""A conversation in the terminal, with each reply shown as it is sampled."""

import contextlib
import itertools
import sys
from collections.abc import Iterator

import numpy as np

from minirl import calls, console, seeds
from minirl.chat.messages import Message, turn
from minirl.cli.speaker import LONG_REPLY, Speaker
from minirl.data.batch import Example
from minirl.engine.sampling import uniforms
from minirl.errors import InputError
from minirl.rollout.completer import Completer

CLEAR = "/clear"


def talk(speaker: Speaker) -> None:
    new_tokens = speaker.new_tokens(min(LONG_REPLY, speaker.context // 2))
    if new_tokens >= speaker.context:
        raise InputError(f"--max-new-tokens leaves no room for a prompt in the model's {speaker.context} tokens")
    engine = speaker.engine(speaker.source, max(speaker.example("Hello").prompt))
    completer, history = Completer(engine, speaker.sampling(new_tokens)), list[Message]()
    how = f"{CLEAR} starts anew" if speaker.chat else "Each line is continued as plain text"
    console.note(f"{how}, Ctrl-C stops a reply, and Ctrl-D leaves.")
    for number, line in enumerate(_lines()):
        if line.strip() == CLEAR:
            history.clear()
        elif example := _fitting(speaker, line, history, speaker.context - new_tokens):
            draws = uniforms(1, new_tokens, seeds.generator(speaker.args.seed, *[number] * bool(number)))[0]
            history += [
                turn("user", line),
                turn("assistant", _reply(completer, example, draws)),
            ]


def _lines() -> Iterator[str]:
    if typed := sys.stdin.isatty():
        with contextlib.suppress(ImportError):  # Windows edits lines by itself
            import readline  # noqa: F401
    with contextlib.suppress(EOFError):
        yield from filter(str.strip, map(input, itertools.repeat("\n> " if typed else "")))


def _fitting(speaker: Speaker, line: str, history: list[Message], room: int) -> Example | None:
    if len(speaker.example(line).prompt) > room:
        console.warn(f"that is more than the {room:,} tokens that the model has room for")
        return None
    while len((example := speaker.example(line, history)).prompt) > room:
        console.note("the conversation fills the model's context, so its oldest exchange is dropped")
        del history[:2]
    return example


def _reply(completer: Completer, example: Example, draws: np.ndarray) -> str:
    shown = ""

    def show(text: str) -> None:
        nonlocal shown
        console.out.print(console.plain(text[len(shown) :]), end="", soft_wrap=True)
        shown += text[len(shown) :]

    def on_tokens(so_far: list[int]) -> None:
        tokens[:] = so_far
        show(completer.text(example, tokens).rstrip("\ufffd"))  # a token may hold part of a character

    tokens: list[int] = []
    cut = False
    with contextlib.suppress(KeyboardInterrupt), completer.engine.session():
        cut = not calls.run(
            completer.engine.generate(example.prompt, completer.params, draws, on_tokens=on_tokens)
        ).stopped
    show(text := completer.text(example, tokens))
    console.show("")
    if cut:
        console.note("[cut off by --max-new-tokens]")
    return text
