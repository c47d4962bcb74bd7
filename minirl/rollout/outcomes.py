"""From prompts to what became of each: a completion or an episode, with its rewards."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from minirl.chat.messages import Content
from minirl.config.job import ENVIRONMENT_REWARD
from minirl.data.batch import Example
from minirl.engine.generator import Sample as Request
from minirl.errors import MinirlError
from minirl.rollout.completer import Completer, Completion
from minirl.rollout.function_reward import RewardContext
from minirl.rollout.player import Player
from minirl.runtime import Runtime

LARGEST = 1e15  # its square fits float32

# A number for each completion, or None for one that the reward does not apply to.
Reward = Callable[[list[Completion]], Sequence[float | None]]


class Outcome(NamedTuple):
    prompt: list[int]  # an environment may have added to the row's
    ids: list[int]
    sampled: np.ndarray  # which of the ids the model wrote
    scores: np.ndarray  # for each id: its log-prob, a shared critic's value, and the entropy
    cut: bool
    rewards: tuple[float, ...]  # NaN for None
    counts: Mapping[str, int]  # an episode's
    shown: dict[str, Any]  # for samples.jsonl

    @classmethod
    def of(cls, completion: Completion, request: Request | None, cut: bool, rewards: Any, counts: Any) -> "Outcome":
        """An episode that never opened has one token that does not count, since a completion cannot be empty."""
        said: Content = completion.text if completion.turns is None else completion.turns
        shown, ids = {"prompt": completion.example.source, "completion": said}, completion.ids or [0]
        request = request or Request([], np.zeros((1, 3), np.float32), False)
        size = len(ids)
        return cls(
            completion.example.prompt,
            ids,
            np.arange(size) < len(request.tokens),
            request.scores[:size],
            cut,
            rewards,
            counts,
            shown,
        )


class OutcomeMaker(NamedTuple):
    completer: Completer
    player: Player | None  # with tools or an environment
    rewards: dict[str, tuple[Reward, float]]  # by name, with their weights
    context: RewardContext
    runtime: Runtime

    @classmethod
    def of(
        cls,
        completer: Completer,
        player: Player | None,
        rewards: dict[str, tuple[Reward, float]],
        context: RewardContext,
        runtime: Runtime,
    ) -> "OutcomeMaker":
        """With the environment's own reward after the others, if it gives one."""
        if player and player.gives_reward:
            rewards = rewards | {ENVIRONMENT_REWARD: (lambda completions: [each.reward for each in completions], 1.0)}
        return cls(completer, player, rewards, context, runtime)

    def at(self, temperature: float | None) -> "OutcomeMaker":
        """The same at another temperature, where 0 is greedy. None changes nothing."""
        if temperature is None:
            return self
        return self._replace(completer=Completer(self.completer.engine, self.completer.settings.at(temperature)))

    def __call__(self, examples: list[Example], draws: np.ndarray, seed: int, entropy: bool) -> list[Outcome]:
        make = partial(self._outcomes, examples, draws, seed, entropy)
        return self.player.on_the_right_thread(make) if self.player else make()

    def _outcomes(self, examples: list[Example], draws: np.ndarray, seed: int, entropy: bool) -> list[Outcome]:
        with contextlib.ExitStack() as environments:
            with self.runtime.phase("rollout"):
                if self.player is None:
                    completions, requests = self.completer(examples, draws, entropy=entropy)
                    states: list[tuple] = [(request, not request.stopped, {}) for request in requests]
                    sound = list(range(len(examples)))
                else:
                    playing = self.player.play(self.completer, examples, draws, seed, entropy=entropy)
                    episodes = environments.enter_context(playing)
                    completions = [episode.completion() for episode in episodes]
                    states = [(episode.request, episode.cut, episode.counts) for episode in episodes]
                    sound = [number for number, episode in enumerate(episodes) if episode.failure is None]
            with self.runtime.phase("reward"):
                rewards = np.full((len(examples), len(self.rewards)), math.nan)
                self.context.columns.clear()
                for column, (name, (reward, weight)) in enumerate(self.rewards.items() if sound else ()):
                    rewards[sound, column] = _checked(name, reward, weight, [completions[number] for number in sound])
        outcomes = [
            Outcome.of(completion, request, cut, tuple(given), counts)
            for completion, (request, cut, counts), given in zip(completions, states, rewards, strict=True)
        ]
        for outcome in outcomes:
            outcome.shown["ended"] = self._ending(outcome)
        for name, values in self.context.columns.items():
            for number, value in zip(sound, values, strict=True):
                outcomes[number].shown.setdefault("extra", {})[name] = value
        return outcomes

    def _ending(self, outcome: Outcome) -> str:
        for name in "failed", "overlong", "out_of_turns":
            if outcome.counts.get(name):
                return name
        if outcome.cut:
            return "max_new_tokens"
        return "done" if self.player else "end_token" if outcome.ids[-1] in self.completer.end_ids else "stop"


def _checked(name: str, reward: Reward, weight: float, completions: list[Completion]) -> list[float]:
    """The rewards, with NaN in place of None."""
    values = reward(completions)
    for value, completion in zip(values, completions, strict=True):
        if value is not None and not math.isfinite(value):
            raise MinirlError(
                f"rewards.{name} gave {value} for {completion.text!r:.200}. To give no reward, return None"
            )
        if value is not None and abs(value * weight) > LARGEST:
            raise MinirlError(
                f"rewards.{name} gave {value:.3g} at weight {weight:g} for {completion.text!r:.200}, and a reward "
                f"beyond {LARGEST:g} would overflow in training. Give a smaller one"
            )
    return [math.nan if value is None else value for value in values]
