"""Plays many episodes at once. Decoding goes on while their calls run, and no result depends on how long they take."""

import contextlib
import inspect
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, groupby, islice
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from minirl import console, plugins
from minirl.calls import Call, CallPool, preserved_process
from minirl.chat.format import ChatFormat
from minirl.config import Job
from minirl.config.settings import Config
from minirl.data.batch import Example
from minirl.data.splits import Splits
from minirl.engine.sampling import gumbel_noise
from minirl.engine.scheduler import Scheduler
from minirl.errors import InputError, MinirlError
from minirl.rollout.completer import Completer
from minirl.rollout.environments import KEY, Environments
from minirl.rollout.episode import Episode, Rules, Waiting

_TRIED_ROWS = 8  # at the start, until one's episode opens
# What Python raises in code that works only on the main thread, or on the thread that made its objects.
_WRONG_THREAD = {
    "ValueError": "signal only works in main thread",
    "RuntimeError": "There is no current event loop in thread",
    "ProgrammingError": "SQLite objects created in a thread can only be used in that same thread",
}

T = TypeVar("T")


class Player:
    def __init__(
        self, config: Config, tokenizer: Any, max_length: int, data: Splits, *, truncates: bool = False
    ) -> None:
        """Opens one episode in each environment, so that what is wrong with it shows before the weights load."""
        if not all(part.chat for part in data.parts):
            raise InputError("rollout: tools and environments need conversations. Set data.as_chat=true")
        renderer = ChatFormat(tokenizer, config.data.special_tokens)
        self.rules = Rules(
            config.rollout, Environments(config.rollout), renderer, max_length, truncates or config.data.truncates
        )
        environments, tried = self.rules.environments, dict[int, list[Example]]()
        several = None not in environments.factories and environments.factories
        for example in chain(data.train, data.eval or ()) if several else islice(data.train, _TRIED_ROWS):
            rows = tried.setdefault(id(environments.factory(example)), [])
            rows += [example] * (len(rows) < _TRIED_ROWS)
        self._parallel = config.rollout.parallel_calls
        self.first_prompts: list[Example] = []
        self.gives_reward = sum(self.on_the_right_thread(partial(self._try, rows)) for rows in tried.values()) > 0

    @classmethod
    def of(cls, job: Job, tokenizer: Any, max_length: int, data: Splits, *, format_2: bool = False) -> "Player | None":
        """None for a run without tools or an environment. One of `format_2` always truncated its prompts."""
        player = (
            cls(job.config, tokenizer, max_length, data, truncates=format_2)
            if job.config.rollout.has_episodes
            else None
        )
        if player and job.uses.rewards and not job.config.rewards and not player.gives_reward:
            raise InputError(f"rewards: {job.name} needs one, and the environment has no `step` or `get_reward`")
        return player

    def on_the_right_thread(self, work: Callable[[], T]) -> T:
        """`work` plays episodes. If the user's code turns out to need the main thread, it starts again there."""
        try:
            return work()
        except MinirlError as error:
            if not (self._parallel and _needs_main_thread(error)):
                raise
            console.warn(
                f"{error!s:.300}\nThese episodes are played again with one call at a time on the main thread, and so "
                "are all later ones. rollout.parallel_calls=false does that from the start"
            )
        self._parallel = False
        return work()

    def _try(self, examples: list[Example]) -> bool:
        failures = []
        for example in examples:
            episode = Episode(self.rules, example, np.zeros(self.rules.settings.max_new_tokens), quiet=True)
            with self._opened([episode]):
                if episode.failure is None:
                    contract = self.rules.environments.contract(episode.environment)
                    if contract.steps:
                        self.rules.renderer.observation(0, (), [], ["Hello"], example.chat_template_kwargs)
                    self.first_prompts.append(episode.example)
                    return contract.gives_reward
                failures.append(episode.failure)
        raise InputError(f"{KEY if self.rules.settings.environment else 'rollout.tools'}: {failures[0]}")

    @contextlib.contextmanager
    def _opened(self, episodes: list[Episode]) -> Iterator[CallPool]:
        """Resets that are not async are made in order, so that they may draw from the global generators."""
        pool = CallPool(self.rules.settings.timeout, parallel=self._parallel)
        with preserved_process(), contextlib.closing(pool):
            try:
                together = []
                for episode in episodes:
                    _finish(pool, [(episode, episode.make())])
                    if inspect.iscoroutinefunction(getattr(episode.environment, "reset", None)):
                        together.append((episode, episode.reset()))
                    elif episode.failure is None:
                        _finish(pool, [(episode, episode.reset())])
                _finish(pool, together)
                yield pool
            finally:
                _finish(pool, [(episode, episode.close()) for episode in episodes], whatever_happens=True)

    @contextlib.contextmanager
    def play(
        self, completer: Completer, examples: list[Example], draws: Tensor, seed: int, *, entropy: bool = False
    ) -> Iterator[list[Episode]]:
        """Gives the ended episodes. Their environments are closed afterwards, whatever has happened."""
        episodes = [Episode(self.rules, *each) for each in zip(examples, draws.numpy(), strict=True)]
        with self._opened(episodes) as pool:
            policy = completer.engine.policy
            completer = completer.ending_also_at(self.rules.tool_stop_ids or [])
            noise = gumbel_noise(seed, policy.model)
            params = replace(completer.params, return_entropy=entropy, noise=noise, exact=policy.is_exact())
            with preserved_process(), completer.engine.session(params) as scheduler:
                _finish(pool, [(each, each.play(completer)) for each in episodes if each.request], scheduler)
            yield episodes


def _needs_main_thread(error: BaseException | None) -> bool:
    """Whether this error, or one that led to it, is Python's own complaint. Text that only quotes one is not."""
    for _ in range(10):  # a chain of causes can be a ring
        if error is None:
            break
        if (start := _WRONG_THREAD.get(type(error).__name__)) and plugins.shown(error, str).startswith(start):
            return True
        error = error.__cause__ or error.__context__
    return False


def _finish(
    pool: CallPool,
    work: Iterable[tuple[Episode, Waiting]],
    scheduler: Scheduler | None = None,
    *,
    whatever_happens: bool = False,
) -> None:
    """Runs each episode's generator to its end."""
    running = {episode: episode.guarded(generator) for episode, generator in work}
    owners = {episode.request: episode for episode in running}
    queued = deque(list(group) for _, group in groupby(running, key=lambda episode: episode.example.prompt))
    begun: set[Episode] = set()

    def resume(episode: Episode, answer: Any) -> None:
        try:
            wanted = running[episode].send(answer)
        except StopIteration:
            begun.remove(episode)
            if scheduler and episode.request:
                scheduler.release(episode.request)
            return
        if isinstance(wanted, Call):
            pool.start(episode, wanted)
            return
        assert scheduler and episode.request
        if wanted:
            scheduler.extend(episode.request, wanted)
        else:
            scheduler.add(episode.request)

    while queued or begun:
        # An episode that waits for a call keeps its cache, so no more are begun than twice the slots.
        while queued and (scheduler is None or len(begun) < 2 * scheduler.slots.value):
            for episode in queued.popleft():
                begun.add(episode)
                resume(episode, None)
        for request in scheduler.step() if scheduler and scheduler.busy else ():
            resume(owners[request], None)
        for episode, result in pool.finished(wait=not (scheduler and scheduler.busy)):
            if result.error and pool.parallel and not whatever_happens and _needs_main_thread(result.error):
                cause = f"a tool or an environment needs the main thread: {plugins.describe(result.error)}"
                raise MinirlError(cause) from result.error
            if episode in begun:
                resume(episode, result)
