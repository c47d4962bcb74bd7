"""The same few prompts, completed with the same random numbers before and after training."""

from dataclasses import replace
from functools import partial
from typing import Any

from minirl import console
from minirl.chat.messages import transcript
from minirl.config.settings import RolloutSettings
from minirl.data.cache import Rows
from minirl.engine.generator import Engine
from minirl.engine.sampling import uniforms
from minirl.rollout.completer import Completer, Completion
from minirl.rollout.player import Player
from minirl.seeds import Stream, generator

OFFLINE = RolloutSettings(max_new_tokens=256, temperature=0.7)  # for recipes that do not sample
_SHOWN = 600  # characters of a completion in the terminal. The report has all


class Comparison:
    """Make it before training, and call `rows` after."""

    def __init__(
        self,
        engine: Engine,
        settings: RolloutSettings,
        data: Rows,
        player: Player | None,
        *,
        count: int,
        max_length: int,
        seed: int,
    ) -> None:
        new_tokens, rows = min(settings.max_new_tokens, max_length - 1), data.take(range(min(len(data), 8 * count)))
        distinct = rows if player else list({tuple(example.prompt): example for example in rows}.values())
        whole = [e for e in distinct if len(e.prompt) + new_tokens <= max_length]
        cut = [replace(e, prompt=e.prompt[new_tokens - max_length :]) for e in distinct]
        self._examples, self._player, self._seed = (whole or cut)[:count], player, seed
        self._completer = Completer(engine, replace(settings, max_new_tokens=new_tokens))
        self._draws = uniforms(len(self._examples), new_tokens, generator(seed, 0, Stream.COMPARISON))
        self._before = self._completions()

    def _completions(self) -> list[tuple[Completion, bool]]:
        """Each with whether it was cut off."""
        if self._player is None:
            pairs = zip(*self._completer(self._examples, self._draws), strict=True)
            return [(completion, not request.stopped) for completion, request in pairs]
        return self._player.on_the_right_thread(partial(self._episodes, self._player))

    def _episodes(self, player: Player) -> list[tuple[Completion, bool]]:
        with player.play(self._completer, self._examples, self._draws, self._seed) as episodes:
            return [(episode.completion(), episode.cut) for episode in episodes]

    def rows(self) -> list[dict[str, Any]]:
        def text(completion: Completion) -> str:
            return completion.text if completion.turns is None else transcript(completion.turns)

        return [
            {"prompt": old.example.source, "before": text(old), "after": text(new)}
            | {"cut": ["before"] * old_cut + ["after"] * new_cut}
            for (old, old_cut), (new, new_cut) in zip(self._before, self._completions(), strict=True)
        ]


def show(rows: list[dict[str, Any]]) -> None:
    for row in rows:
        prompt = transcript(row["prompt"]).strip()
        console.show(f"\n{prompt if len(prompt) < 300 else '...' + prompt[-297:]}", "bold")
        for when, style in ("before", "dim"), ("after", ""):
            text = row[when].strip()
            text = f"{text[:_SHOWN]}... [the report has the rest]" if len(text) > _SHOWN else text
            text += " [cut off]" * (when in row["cut"])
            console.show(f"  {when + ':':7} " + text.replace("\n", "\n" + " " * 10), style)
    if rows:
        console.show("")
