"""An episode that the user's agent plays, by sending requests to an endpoint of its own.

The agent has the loop, the tools and the history. What it asked and what the model sampled become
one trajectory, with a segment for each history that does not extend another.
"""

import asyncio
import contextlib
import itertools
import math
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from minirl import console, plugins, seeds
from minirl.calls import Caller, CallFailed
from minirl.chat.format import ChatFormat
from minirl.chat.messages import Message, calls_of, transcript
from minirl.config.job import AGENT_REWARD
from minirl.config.settings import AGENT_TIMEOUT, RolloutSettings
from minirl.data.batch import Example
from minirl.data.splits import Splits
from minirl.endpoint.dialogue import OVERLONG, Dialogue, ServedModel, Turn, latest_messages
from minirl.endpoint.protocol import OnText, Refusal, Reply, Request
from minirl.engine.generator import Generator
from minirl.engine.sampling import SamplingParams, uniforms
from minirl.errors import InputError
from minirl.rollout.episode import counted
from minirl.rollout.rewards import column_names
from minirl.rollout.trajectory import Ending, Trajectory

KEY = "rollout.agent"
# What is counted in each episode beside `episode.COUNTS`, and logged as `episodes/NAME`.
AGENT_COUNTS = "forks", "refused_requests", "repeated_requests", "disconnects", "no_requests", "gave_up"
_OUT_OF_TURNS = "max_turns_exceeded"
_LIMITS: dict[str, Ending] = {OVERLONG: "overlong", _OUT_OF_TURNS: "out_of_turns"}  # by an error's code
_QUIET_SECONDS = 0.5  # without a further agent's first request, after which sampling begins anyway


class Agent:
    """The user's function, and what all of its episodes share."""

    def __init__(
        self, settings: RolloutSettings, chat: ChatFormat, data: Splits, max_length: int, batch_size: Callable[[], int]
    ) -> None:
        from minirl.endpoint.server import Server

        assert settings.agent is not None
        self.settings = settings
        self.function = plugins.attribute(settings.agent, KEY)
        self.warn_once = console.WarnOnce()
        self._server_class = Server
        self._chat = chat
        self._max_length = max_length
        self._batch_size = batch_size
        if not chat.tokenizer.chat_template:
            raise InputError(f"{KEY} sends conversations, and the model has no chat template. Set data.chat_template")
        self.check_columns(data)

    def check_columns(self, data: Splits) -> None:
        """Refuse rows that lack an argument of the function."""
        offered = {"base_url", "api_key", *column_names(data.train)}
        if transcript(data.train.take([0])[0].source):
            offered.add("prompt")
        missing = plugins.missing_argument(self.function, offered)
        if missing:
            listed = ", ".join(sorted(offered))
            raise InputError(f"{KEY} needs `{missing}`, and for the rows of {data.parts[0].name} it is given {listed}")
        if len(plugins.accepted(self.function, {"base_url": None, "api_key": None})) < 2:
            raise InputError(f"{KEY} must take the arguments `base_url` and `api_key`, to give them to its client")

    async def play(
        self, rows: list[Example], draws: np.ndarray, generator: Generator, params: SamplingParams, end_ids: list[int]
    ) -> list[Trajectory]:
        """Return a trajectory for each row. Its draws seed all that is sampled for it."""
        # The generator keeps twice as many caches, so each agent can have a second conversation.
        at_once = min(len(rows), self._batch_size()) if self.settings.parallel_calls else 1
        rollout = _Rollout(
            ServedModel(generator, self._chat, end_ids, self._max_length, self._most_caches), params, at_once
        )
        episodes = {}
        for row, own_draws in zip(rows, draws, strict=True):
            episodes[f"sk-{secrets.token_hex(24)}"] = _AgentEpisode(self, rollout, row, own_draws)
        server = self._server_class("policy", lambda key, refusal: episodes[str(key)].count_refusal(refusal))
        running = asyncio.Semaphore(at_once)

        async def play_one(key: str, base_url: str) -> Trajectory:
            async with running:
                server.answers[key] = episodes[key].answer
                try:
                    return await episodes[key].play(base_url, key)
                finally:
                    del server.answers[key]

        with server.for_local_clients():
            async with server.listening() as base_url:
                playing: asyncio.Future[Any] = asyncio.gather(*(play_one(key, base_url) for key in episodes))
                try:
                    await asyncio.wait([playing, rollout.fault], return_when=asyncio.FIRST_COMPLETED)
                    if rollout.fault.done():
                        rollout.fault.result()
                    return playing.result()
                finally:
                    playing.cancel()
                    await asyncio.gather(playing, return_exceptions=True)

    def _most_caches(self) -> int:
        return 2 * self._batch_size()


class _Rollout:
    """What the episodes of one rollout share."""

    def __init__(self, model: ServedModel, params: SamplingParams, at_once: int) -> None:
        self.model = model
        self.params = params
        # It is given an error of minirl's own, which must end the run and not only an episode.
        self.fault: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._at_once = at_once
        self._asking: set[object] = set()
        self._has_begun = asyncio.Event()

    async def begin_together(self, episode: object) -> None:
        """Wait for the other agents' first requests, since only prompts that come together are shared."""
        if self._has_begun.is_set():
            return
        self._asking.add(episode)
        count = len(self._asking)
        if count == self._at_once:
            self._has_begun.set()

        def begin_if_quiet() -> None:
            if len(self._asking) == count:
                self._has_begun.set()

        asyncio.get_running_loop().call_later(_QUIET_SECONDS, begin_if_quiet)
        await self._has_begun.wait()


class _OwnTime:
    """A clock that stands still while an agent waits for the model, so that a busy device times none out."""

    def __init__(self) -> None:
        self._requests = 0
        # The seconds that it has stood still, and since when it does now. Other threads read both at once.
        self._stopped: tuple[float, float | None] = (0.0, None)

    def __call__(self) -> float:
        lost, since = self._stopped
        return (time.monotonic() if since is None else since) - lost

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        if not self._requests:
            self._stopped = self._stopped[0], time.monotonic()
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1
            if not self._requests:
                self._stopped = time.monotonic() - self(), None


class _Exchange(NamedTuple):
    """An answered request."""

    after: int  # how many replies the episode had got when it came
    asked: list[Message]  # the first's whole conversation, and of later ones what follows the last reply
    tools: list[dict[str, Any]]
    turn: Turn


class _AgentEpisode:
    def __init__(self, agent: Agent, rollout: _Rollout, row: Example, draws: np.ndarray) -> None:
        self._agent = agent
        self._rollout = rollout
        self._seed = seeds.from_draws(draws)
        self._dialogue = Dialogue(rollout.model, row.chat_template_kwargs)
        self._trajectory = Trajectory(row, row.prompt, row.source, turns=[])
        self._counts = self._trajectory.counts

        self._exchanges: list[_Exchange] = []
        self._taken: set[tuple[str, int]] = set()  # each request's hash, and its number among equal ones
        self._answering: set[Any] = set()  # tasks
        self._is_over = False
        self._limit: Ending | None = None  # that the latest request or reply ran into
        self._own_time = _OwnTime()

    # The agent's call

    async def play(self, base_url: str, api_key: str) -> Trajectory:
        agent = self._agent
        row = self._trajectory.row
        offered = row.columns | {"prompt": row.source, "base_url": base_url, "api_key": api_key}
        call = partial(agent.function, **plugins.arguments_for(agent.function, offered))
        result = None
        failure = None
        with contextlib.closing(Caller(agent.settings.timeout or AGENT_TIMEOUT, clock=self._own_time)) as caller:
            try:
                result = await caller.call("the agent", call)
            except CallFailed as error:
                failure = error
            finally:
                self._is_over = True
                for task in self._answering:
                    task.cancel()
                self._rollout.model.release(self._dialogue)
        self._write_turns()
        self._trajectory.ended = self._conclude(result, failure)
        self._trajectory.cut |= self._limit == "overlong"
        return self._trajectory

    def _conclude(self, result: Any, failure: CallFailed | None) -> Ending:
        """Take the agent's reward, or count why there is none, and return how the episode ended."""
        if failure is not None:
            if failure.timed_out or self._limit is None or not self._exchanges:
                return self._fail("timeouts" if failure.timed_out else "errors", str(failure))
            self._count("gave_up", f"{failure}. It had just met a limit ({self._limit}), so it gets the lowest reward")
            return self._limit
        if not self._exchanges:
            advice = "If it keeps its key or its client in a global, set rollout.parallel_calls=false"
            return self._fail("no_requests", f"the agent returned without a reply under its own api_key. {advice}")
        try:
            self._take_reward(result)
        except Exception as error:
            return self._fail("errors", f"the agent returned {plugins.shown(result):.200}: {error}")
        return self._limit or "done"

    def _take_reward(self, result: Any) -> None:
        """Named numbers are added up, and each is logged."""
        named = result if isinstance(result, Mapping) else {AGENT_REWARD: result}
        given = {str(name): value for name, value in named.items() if value is not None}
        if any(isinstance(value, str | bytes) or not math.isfinite(value) for value in given.values()):
            raise ValueError("it must return a finite number, a dict of such numbers, or None")
        parts = {name: float(value) for name, value in given.items()}
        if parts:
            self._trajectory.own_reward = sum(parts.values())
        if isinstance(result, Mapping):
            self._trajectory.own_reward_parts = parts

    def _count(self, kind: str, text: str, cause: str = "") -> None:
        self._counts[kind] += 1
        self._agent.warn_once((kind, cause), counted(kind, text))

    def _fail(self, kind: str, text: str) -> Ending:
        self._count(kind, text)
        self._counts["failed"] = 1
        return "failed"

    # Its requests

    async def answer(self, request: Request, on_text: OnText | None) -> Reply:
        """Sample a reply. It is not told to `on_text` as it grows, so the agent sees all or nothing."""
        max_turns = self._agent.settings.max_turns
        if self._is_over:
            raise Refusal("The key's episode is over", code="invalid_api_key", status=401)
        if len(self._taken) == max_turns:
            raise Refusal(f"The episode has used its rollout.max_turns={max_turns} requests", code=_OUT_OF_TURNS)
        turn = self._dialogue.begin(request)
        after = len(self._exchanges)

        # The draws follow from what is asked, and not from the order in which requests arrive.
        number = next(n for n in itertools.count() if (turn.key, n) not in self._taken)
        rng = seeds.generator(*self._seed, int(turn.key[:8], 16), number)
        room = min(self._rollout.params.max_new_tokens, self._dialogue.room(turn))
        with self._in_flight((turn.key, number)), self._own_time.stopped():
            await self._rollout.begin_together(self)
            reply = await self._dialogue.answer(turn, request, self._rollout.params, uniforms(1, room, rng)[0])

        asked = latest_messages(request.messages) if after else request.messages
        self._exchanges.append(_Exchange(after, asked, request.tools, turn))
        self._counts["repeated_requests"] += number > 0
        # A reply that only met the agent's own `max_tokens` is as the agent meant it.
        asked_limit = request.token_limit or math.inf
        is_cut = reply.is_cut and room < asked_limit
        self._trajectory.cut |= is_cut
        if self._limit != "out_of_turns":
            self._limit = "max_new_tokens" if is_cut else None
        return reply

    @contextlib.contextmanager
    def _in_flight(self, request: tuple[str, int]) -> Iterator[None]:
        """Count a request as a turn. One that is given up leaves no trace but a count."""
        task = asyncio.current_task()
        self._answering.add(task)
        self._taken.add(request)
        try:
            yield
        except asyncio.CancelledError:
            self._taken.remove(request)
            if not self._is_over:
                self._count("disconnects", "the agent hung up before its reply came, which is not trained on")
            raise
        except Exception as error:
            if not self._rollout.fault.done():
                self._rollout.fault.set_exception(error)
            raise Refusal("The run has stopped", code="server_error", status=500) from error
        finally:
            self._answering.remove(task)

    def count_refusal(self, refusal: Refusal) -> None:
        if self._is_over or refusal.status >= 500:
            return
        text = f"the endpoint refused a request of the agent: {refusal}"
        limit = _LIMITS.get(refusal.code)
        if limit is None:
            self._count("refused_requests", text, f"{refusal.code} {refusal.param}")
            return
        self._limit = limit
        if not self._counts[limit]:
            self._count(limit, text)

    # The trajectory

    def _write_turns(self) -> None:
        """Write the episode's tokens for training, and its messages for rewards and readers."""
        trajectory = self._trajectory
        exchanges = sorted(self._exchanges, key=lambda each: (each.after, each.turn.key, each.turn.sample.tokens))
        if not exchanges:
            return
        turns = [exchange.turn for exchange in exchanges]
        for first, *others in _segments(turns):
            trajectory.begin_segment(first.context())
            trajectory.add_sample(first.sample)
            for turn in others:
                trajectory.add_observation(turn.added)
                trajectory.add_sample(turn.sample)

        trajectory.source = exchanges[0].asked
        trajectory.turns = [turns[0].reply]
        for exchange in exchanges[1:]:
            trajectory.turns += [*exchange.asked, exchange.turn.reply]
        trajectory.tools = exchanges[0].tools
        last = turns[-1].reply
        trajectory.text = last["content"]
        trajectory.still_thinking = "reasoning_content" in last and not last["content"]

        self._counts["turns"] = len(turns)
        self._counts["forks"] = len(trajectory.forks)
        self._counts["tool_calls"] = sum(len(calls_of(turn.reply)) for turn in turns)
        self._counts["malformed_calls"] = sum(turn.is_malformed for turn in turns)


def _segments(turns: list[Turn]) -> list[list[Turn]]:
    """Return the turns in chains, each turn once, in an order that no timing can change.

    Of several turns that extend one, the first in that order goes on with its chain.
    """

    def tokens(turn: Turn) -> tuple[int, list[int], list[int]]:
        return len(turn.path()), turn.added, turn.sample.tokens

    chains = []
    by_last_turn: dict[Turn | None, list[Turn]] = {}
    for turn in sorted(turns, key=tokens):
        chain = by_last_turn.pop(turn.parent, None)
        if chain is None:
            chain = []
            chains.append(chain)
        chain.append(turn)
        by_last_turn[turn] = chain
    return sorted(chains, key=lambda chain: (len(chain[0].context()), chain[0].context(), list(map(tokens, chain))))
