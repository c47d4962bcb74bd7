"""The same few prompts, completed with the same random numbers before and after training."""

from dataclasses import replace
from typing import Any

from minirl.config.settings import RolloutSettings
from minirl.core import console
from minirl.core.example import transcript
from minirl.core.seeds import Stream
from minirl.data import Rows
from minirl.sampling.completer import Completer
from minirl.sampling.drawing import uniforms
from minirl.sampling.engine import Engine

OFFLINE = RolloutSettings(max_new_tokens=32, temperature=0.7)  # for recipes that do not sample


class Comparison:
    """Make it before training, and call `rows` after."""

    def __init__(
        self, engine: Engine, settings: RolloutSettings, data: Rows, *, count: int, max_length: int, seed: int
    ) -> None:
        new_tokens = min(settings.max_new_tokens, max_length - 1)
        distinct = {tuple(example.prompt): example for example in data.take(range(min(len(data), 8 * count)))}
        whole = [e for e in distinct.values() if len(e.prompt) + new_tokens <= max_length]
        cut = [replace(e, prompt=e.prompt[new_tokens - max_length :]) for e in distinct.values()]
        self._examples = (whole or cut)[:count]
        self._completer = Completer(engine, replace(settings, max_new_tokens=new_tokens))
        self._draws = uniforms(len(self._examples), new_tokens, seed, 0, Stream.COMPARISON)
        self._before = self._texts()

    def _texts(self) -> list[str]:
        return [completion.text for completion in self._completer(self._examples, self._draws)[0]]

    def rows(self) -> list[dict[str, Any]]:
        triples = zip(self._examples, self._before, self._texts(), strict=True)
        return [{"prompt": example.source, "before": before, "after": after} for example, before, after in triples]


def show(rows: list[dict[str, Any]]) -> None:
    for row in rows:
        prompt = transcript(row["prompt"]).strip()
        console.show(f"\n{prompt if len(prompt) < 300 else '...' + prompt[-297:]}", "bold")
        for when, style in ("before", "dim"), ("after", ""):
            console.show(f"  {when + ':':7} " + row[when].strip().replace("\n", "\n" + " " * 10), style)
    if rows:
        console.show("")
