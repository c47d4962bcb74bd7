"""The one way from prompts to trajectories: play an episode for each, and score it."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from minirl import calls, seeds
from minirl.chat.format import ChatFormat
from minirl.config.settings import RolloutSettings
from minirl.data.batch import Example
from minirl.engine.generator import Generator
from minirl.engine.sampling import SamplingParams, uniforms
from minirl.errors import MinirlError
from minirl.rollout.agent import Agent
from minirl.rollout.environments import Environments
from minirl.rollout.episode import Episode, opened
from minirl.rollout.rewards import Reward, add_up_rewards, give_rewards, rate_those_that_gave_up
from minirl.rollout.trajectory import Group, Trajectory
from minirl.runtime import Runtime


@dataclass(frozen=True)
class Collector:
    """Turns rows into rewarded trajectories, for training, evaluation and the commands alike."""

    generator: Generator
    chat: ChatFormat
    settings: RolloutSettings
    end_ids: list[int]  # the tokens at which the model ends a turn
    runtime: Runtime
    environments: Environments | None = None  # with tools or an environment
    rewards: dict[str, Reward] = field(default_factory=dict)
    agent: Agent | None = None
    # Gives the context in which a process can sample and score by itself, even with sharded models.
    whole_models: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext

    @property
    def has_episodes(self) -> bool:
        """Whether the user's code runs between turns, so that batches depend on its timing."""
        return self.environments is not None or self.agent is not None

    def at(self, temperature: float | None) -> "Collector":
        """Return this collector at another temperature, where 0 is greedy. None changes nothing."""
        return replace(self, settings=self.settings.at(temperature))

    def collect(self, rows: list[Example], n: int, rng: np.random.RandomState, *, entropy: bool = False) -> list[Group]:
        """Return `n` rewarded trajectories for each row.

        Every random number is drawn here in advance, so a trajectory does not depend on which others
        are decoded with it, or on the process that plays it. Each process plays a share of the
        groups, and gets all of them.
        """
        draws = uniforms(len(rows) * n, self.settings.max_new_tokens, rng)
        noise_seed = int(rng.randint(2**31)) if self.has_episodes else 0

        runtime = self.runtime
        # Trajectory `i` belongs to row `i // n`, and the processes take the rows in turn.
        own = [i for i in range(len(draws)) if (i // n) % runtime.world_size == runtime.rank]
        played = self.play([rows[i // n] for i in own], draws[own], noise_seed, entropy=entropy)
        if calls.signalled.is_set() and (self.agent or any(each.counts["errors"] for each in played)):
            # Ctrl-C reaches the programs that episodes start too, and an agent may hide their end.
            raise MinirlError("the episodes were interrupted")
        by_number = dict(runtime.all_gather(list(zip(own, played, strict=True))))

        rate_those_that_gave_up(list(by_number.values()))
        groups = []
        for start in range(0, len(draws), n):
            group = [by_number[i] for i in range(start, start + n)]
            add_up_rewards(group, self.rewards)
            groups.append(group)
        return groups

    def play(
        self, rows: list[Example], draws: np.ndarray, noise_seed: int, *, entropy: bool = False
    ) -> list[Trajectory]:
        """Return one scored trajectory for each row, played in this process with the row's draws.

        All processes call this together, even one that has no rows.
        """
        with self.whole_models():
            if not rows:
                return []
            if self.agent is not None:
                return self._play_agent(self.agent, rows, draws, self.params(noise_seed, entropy=entropy))
            attempt = partial(self._play, rows, draws, noise_seed, entropy)
            return self.environments.on_the_right_thread(attempt) if self.environments else attempt()

    def _play(self, rows: list[Example], draws: np.ndarray, noise_seed: int, entropy: bool) -> list[Trajectory]:
        episodes = []
        task_seeds: dict[int, int] = {}  # the episodes of a group get the same
        for row, own_draws in zip(rows, draws, strict=True):
            task_seed = task_seeds.setdefault(id(row), seeds.from_draws(own_draws)[0])
            episodes.append(Episode(row, own_draws, self.chat, self.environments, task_seed=task_seed))
        trajectories = [episode.trajectory for episode in episodes]

        # The environments stay open for the rewards, which may look into them.
        with contextlib.ExitStack() as environments:
            with self.runtime.phase("rollout"):
                environments.enter_context(opened(episodes))
                params = self.params(noise_seed, entropy=entropy)
                end_ids = self.turn_end_ids()
                with calls.preserved_process(), self.generator.session():
                    calls.run_all(each.play(self.generator, params, end_ids) for each in episodes)
            with self.runtime.phase("reward"):
                give_rewards(trajectories, self.rewards, self.settings)
        return trajectories

    def _play_agent(
        self, agent: Agent, rows: list[Example], draws: np.ndarray, params: SamplingParams
    ) -> list[Trajectory]:
        with self.runtime.phase("rollout"), calls.preserved_process(), self.generator.session():
            trajectories = calls.run(agent.play(rows, draws, self.generator, params, self.turn_end_ids()))
        with self.runtime.phase("reward"):
            give_rewards(trajectories, self.rewards, self.settings)
        return trajectories

    def params(self, noise_seed: int = 0, *, entropy: bool = False) -> SamplingParams:
        """Return the settings as the generator takes them."""
        settings = self.settings
        return SamplingParams(
            max_new_tokens=settings.max_new_tokens,
            temperature=settings.temperature,
            top_k=settings.top_k,
            top_p=settings.top_p,
            stop_token_ids=self.turn_end_ids() + settings.stop_token_ids,
            stop=settings.stop,
            tokenizer=self.chat.tokenizer,
            return_entropy=entropy,
            # Which episodes are decoded together depends on how long their calls take. With Gumbel
            # noise, the rounding that follows from that does not change a token.
            noise_seed=noise_seed if self.has_episodes else None,
        )

    def turn_end_ids(self) -> list[int]:
        """Return the tokens that end a turn and are no part of its text."""
        added = self.chat.tokenizer.added_tokens_decoder
        special_stops = [id for id in self.settings.stop_token_ids if id in added and added[id].special]
        call_ends = self.environments.tool_stop_ids if self.environments else []
        return self.end_ids + special_stops + call_ends
