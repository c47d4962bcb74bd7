"""An episode: the model takes turns with its tools or its environment, and a trajectory grows.

Episodes are coroutines, so decoding goes on for some while others wait for the user's code. A plain
completion is the shortest episode, of one turn.
"""

import asyncio
import contextlib
import copy
import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch

from minirl import calls, plugins, seeds
from minirl.calls import Caller, CallFailed, Discard
from minirl.chat.format import ChatFormat
from minirl.chat.messages import SYSTEM, Content, Message, calls_of, is_prefill, messages_of, text_parts, turn
from minirl.chat.tool_calls import MalformedCall, tool_name
from minirl.data.batch import Example
from minirl.data.prepare import without_old_turns
from minirl.data.splits import Splits
from minirl.engine.generator import Generator, Sample
from minirl.engine.sampling import SamplingParams
from minirl.errors import InputError, MinirlError
from minirl.images import pictures_of
from minirl.rollout.environments import KEY, Environments, EnvironmentSpec, needs_main_thread
from minirl.rollout.rewards import column_names
from minirl.rollout.trajectory import Ending, Trajectory

# What is counted in each episode, and logged as `episodes/NAME`.
COUNTS = "tool_calls", "malformed_calls", "unknown_tools", "errors", "timeouts", "failed", "overlong", "out_of_turns"
_UNKNOWN_TOOL = "unknown"  # the name under which a call that reached no tool is answered
_SMALLEST_IMAGE = 16  # pixels a side. A smaller array is more likely the cells of a board
_TRIED_ROWS = 8  # at the start of a run, until the episode of one begins


def counted(kind: str, text: str) -> str:
    """Return the warning of a fault that is counted as `episodes/KIND`."""
    return f"{text:.600}. The run goes on, and episodes/{kind} counts these"


class _EnvironmentFailed(Exception):
    """The episode cannot go on, and says nothing about the policy."""


class Episode:
    """Plays one row, and fills its `trajectory`. It is interactive if it has tools or an environment."""

    def __init__(
        self,
        row: Example,
        draws: np.ndarray,
        chat: ChatFormat,
        environments: Environments | None,
        *,
        task_seed: int = 0,
        quiet: bool = False,
    ) -> None:
        """`draws` has a random number for each token that may follow the prompt.

        `task_seed` is for an environment that draws its own task.
        """
        self.trajectory = Trajectory(row, row.prompt, row.source)
        self.failure: str | None = None  # why the environment could not see it through
        self._draws = draws
        self._chat = chat
        self._task_seed = task_seed
        self._quiet = quiet
        self._template_options = row.chat_template_kwargs
        self.is_interactive = environments is not None
        if environments is not None:
            self._environments = environments
            self._caller = Caller(environments.settings.timeout, parallel=environments.parallel)
            self.trajectory.turns = []

    @property
    def environment(self) -> Any:
        return self.trajectory.environment

    async def play(self, generator: Generator, params: SamplingParams, end_ids: list[int]) -> None:
        """Fill the trajectory, turn by turn. `end_ids` are the stops that are no part of a text."""
        if self.failure is not None:
            return
        with self._until_failure():
            await self._take_turns(generator, params, end_ids)
            if hasattr(self.environment, "get_reward"):
                reward = await self._ask("get_reward", self.environment.get_reward, _read_reward)
                self._add_reward(reward)
            self.trajectory.ended = self._ending(end_ids)

    async def _take_turns(self, generator: Generator, params: SamplingParams, end_ids: list[int]) -> None:
        trajectory = self.trajectory
        sample = None  # the latest, whose cache the next turn extends
        try:
            while True:
                context = trajectory.prompt + trajectory.tokens
                draws = self._draws[len(trajectory.tokens) :]
                sample = await generator.generate(context, params, draws, sample, keep=self.is_interactive)
                self._add_turn(sample, context, end_ids)
                if not self.is_interactive:
                    return
                observations = await self._respond(sample, context)
                if not observations or not self._observe(observations, end_ids):
                    return
        finally:
            if sample is not None:
                generator.release(sample)

    def _add_turn(self, sample: Sample, context: list[int], end_ids: list[int]) -> None:
        trajectory = self.trajectory
        source = trajectory.source
        prefill = None
        if isinstance(source, list) and is_prefill(source) and not trajectory.tokens:
            prefill = source[-1]["content"]
        trajectory.add_sample(sample)
        trajectory.cut = not sample.stopped
        trajectory.counts["turns"] += 1
        # Plain text is decoded after its prompt, since some tokenizers would drop a first space.
        before = context if isinstance(source, str) else ()
        trajectory.text = self._chat.decode(sample.tokens, end_ids, before)
        trajectory.still_thinking = self._chat.ends_in_thought(trajectory.text, context, prefill)

    def _ending(self, end_ids: list[int]) -> Ending:
        trajectory = self.trajectory
        if trajectory.counts["overlong"]:
            return "overlong"
        if trajectory.counts["out_of_turns"]:
            return "out_of_turns"
        if trajectory.cut:
            return "max_new_tokens"
        if self.is_interactive:
            return "done"
        return "end_token" if trajectory.tokens[-1] in end_ids else "stop"

    async def _respond(self, sample: Sample, context: list[int]) -> list[Message]:
        """Read the model's turn, and return the turns that answer it. With none, the episode is over."""
        trajectory = self.trajectory
        spec = self._environments.spec(self.environment)
        assert trajectory.turns is not None
        trajectory.turns.append(turn("assistant", trajectory.text))
        if spec.has_step:  # the episode has a reward then, even if it never reaches `step`
            self._add_reward(0.0)
        if spec.schemas:  # even if the row offers none, so that a call is answered
            try:
                trajectory.turns[-1] = self._chat.parse(sample.tokens, trajectory.text, context, trajectory.tools)
            except MalformedCall as error:
                if not trajectory.cut:
                    trajectory.counts["malformed_calls"] += 1
                    return [_tool_error(_UNKNOWN_TOOL, f"The tool call could not be parsed: {error}")]
        if trajectory.cut:
            return []

        tool_calls = calls_of(trajectory.turns[-1])
        if tool_calls:
            return await self._use_tools(tool_calls)
        if not spec.has_step:
            return []
        step = partial(self.environment.step, trajectory.text)
        observation, reward, done = await self._ask("step", step, _read_step)
        self._add_reward(reward)
        if done:
            return []
        return [turn("user", observation)] if isinstance(observation, str) else observation

    async def _use_tools(self, tool_calls: list[dict[str, Any]]) -> list[Message]:
        """Return the calls' results. They are made in order, since one may rest on the one before."""
        tools = self._environments.tools(self.environment, self.trajectory.tools)
        counts = self.trajectory.counts
        results = []
        for call in tool_calls:
            name = call["name"]
            counts["tool_calls"] += 1
            if name not in tools:
                counts["unknown_tools"] += 1
                results.append(_tool_error(_UNKNOWN_TOOL, f"Tool {name} not found."))
                continue
            arguments = copy.deepcopy(call["arguments"])  # the tool may change them
            results.append(await self._use_tool(name, tools[name], arguments))
            if self.environment is not None and await self._ask("done", partial(_is_done, self.environment)):
                return []
        return results

    async def _use_tool(self, name: str, tool: Callable[..., Any], arguments: dict[str, Any]) -> Message:
        """Return the tool's result as a turn. If it fails, the model is told so, and goes on."""
        what = f"the tool {name}"
        try:
            result = await self._call(what, partial(tool, **arguments))
            try:
                return _tool_turn(name, result)
            except Exception as error:  # the result cannot be written out
                raise CallFailed(what, error) from error
        except CallFailed as failure:
            self._count_failure(what, failure)
            cause = "Timed out." if failure.timed_out else plugins.shown(failure.error, str)
            return _tool_error(name, cause)

    def _observe(self, observations: list[Message], end_ids: list[int]) -> bool:
        """Add the observations to the trajectory, and return whether the model gets another turn."""
        trajectory = self.trajectory
        if trajectory.counts["turns"] == self._environments.settings.max_turns:
            trajectory.counts["out_of_turns"] += 1
            return False

        room = len(self._draws) - len(trajectory.tokens)
        tokens = None
        if _characters(observations) < room * self._chat.longest_token:  # or it is not worth tokenising
            last = trajectory.tokens[-1]
            try:
                tokens = self._chat.observation(last, end_ids, observations, self._template_options)
            except InputError as error:  # as for several calls, under a template that takes one
                self._fail("template", "errors", str(error))
        if not tokens or len(tokens) >= room:
            trajectory.cut = True
            self._count("observation", "overlong", "an observation leaves no room within rollout.max_new_tokens")
            return False

        assert trajectory.turns is not None
        trajectory.turns += observations
        trajectory.add_observation(tokens)
        return True

    def _add_reward(self, reward: float | None) -> None:
        if reward is not None:
            self.trajectory.own_reward = (self.trajectory.own_reward or 0.0) + reward

    # Before and after play.

    async def make_environment(self) -> None:
        # The user's code gets the episode's own random numbers, whatever was made before it.
        seeds.seed_globals(torch.device("cpu"), *seeds.from_draws(self._draws))
        factory = self._environments.factory(self.trajectory.row)
        if factory is not None:
            with self._until_failure():
                made = await self._ask("constructor", factory, discard=lambda late: late.close())
                self.trajectory.environment = made

    async def reset(self) -> None:
        """Reset the environment, and render the prompt with the tools and with what `reset` gave."""
        environments = self._environments
        row = self.trajectory.row
        spec = environments.spec(self.environment)
        if spec.schemas:
            self.trajectory.tools = environments.schemas(spec, row)
            self._template_options = row.chat_template_kwargs | {"tools": self.trajectory.tools or None}
            environments.tool_stop_ids = self._chat.tool_stop_ids(row.chat_template_kwargs)
        with self._until_failure():
            addition: Content = ""
            if self.environment is not None:
                arguments = environments.reset_arguments(self.environment, row, self._task_seed)
                reset = partial(self.environment.reset, **arguments)
                addition = await self._ask("reset", reset, _read_reset)
            self._render_prompt(addition)

    def _render_prompt(self, addition: Content) -> None:
        trajectory = self.trajectory
        max_length = self._environments.max_length

        def render(messages: list[Message]) -> list[int]:
            return self._chat.prompt(messages, **self._template_options)

        prompt = None
        if _characters(addition) < max_length * self._chat.longest_token:  # or it is not worth tokenising
            messages = _with_addition(trajectory.row.source, addition, self._chat.escape_observation)
            if self._environments.truncates:
                room = max_length - len(self._draws)
                messages = without_old_turns(messages, lambda turns: len(render(turns)), room)
            try:
                prompt = render(messages)
            except InputError as error:  # as for turns in an order that the template does not take
                self._fail("template", "errors", str(error))
        if prompt is None or len(prompt) >= max_length:
            text = f"a prompt fills data.max_length={max_length} once it has its tools and the text from reset"
            self._fail("prompt", "overlong", text)
        trajectory.prompt = prompt
        trajectory.source = _with_addition(trajectory.row.source, addition)
        self._draws = self._draws[: max_length - len(prompt)]

    async def close(self) -> None:
        what = "the environment's close"
        try:
            if hasattr(self.environment, "close"):
                await self._caller.call(what, self.environment.close)
        except CallFailed as failure:
            self._count_failure(what, failure)
        finally:
            self._caller.close()
            self.trajectory.environment = None

    # Calling the user's code, and what its faults lead to.

    async def _call(self, what: str, function: Callable[[], Any], discard: Discard | None = None) -> Any:
        try:
            return await self._caller.call(what, function, discard)
        except CallFailed as failure:
            if self._caller.parallel and needs_main_thread(failure.error):
                cause = plugins.describe(failure.error)
                raise MinirlError(f"a tool or an environment needs the main thread: {cause}") from failure.error
            raise

    async def _ask(
        self,
        method: str,
        function: Callable[[], Any],
        read: Callable[[Any], Any] = lambda value: value,
        discard: Discard | None = None,
    ) -> Any:
        """Return what `read` makes of a call to the environment that the episode cannot do without."""
        what = f"the environment's {method}"
        try:
            value = await self._call(what, function, discard)
        except CallFailed as failure:
            self._count_failure(what, failure)
            raise _EnvironmentFailed(str(failure)) from None
        try:
            return read(value)
        except Exception as error:
            self._fail(what, "errors", f"{what} returned {plugins.shown(value):.200}: {error}")

    def _count(self, what: str, kind: str, text: str) -> None:
        self.trajectory.counts[kind] += 1
        if not self._quiet:
            self._environments.warn_once((what, kind), counted(kind, text))

    def _count_failure(self, what: str, failure: CallFailed) -> None:
        self._count(what, "timeouts" if failure.timed_out else "errors", str(failure))

    def _fail(self, what: str, kind: str, text: str) -> NoReturn:
        self._count(what, kind, text)
        raise _EnvironmentFailed(text) from None

    @contextlib.contextmanager
    def _until_failure(self) -> Iterator[None]:
        """End the episode without a reward if its environment fails inside."""
        try:
            yield
        except _EnvironmentFailed as failure:
            self.failure = str(failure)
            self.trajectory.own_reward = None
            self.trajectory.counts["failed"] = 1


@contextlib.contextmanager
def opened(episodes: list[Episode]) -> Iterator[None]:
    """Make and reset the episodes' environments, and close them afterwards whatever has happened."""
    interactive = [episode for episode in episodes if episode.is_interactive]
    if not interactive:
        yield
        return
    with calls.preserved_process():
        try:
            calls.run(_open(interactive))
            yield
        finally:
            calls.run_all(episode.close() for episode in interactive)


async def _open(episodes: list[Episode]) -> None:
    """Make and reset the environments in order, so that they may draw global random numbers.

    Only the resets that are async run at the same time.
    """
    async_resets = []
    for episode in episodes:
        await episode.make_environment()
        if inspect.iscoroutinefunction(getattr(episode.environment, "reset", None)):
            async_resets.append(episode)
        elif episode.failure is None:
            await episode.reset()
    await asyncio.gather(*(episode.reset() for episode in async_resets))


def try_environments(environments: Environments, data: Splits) -> None:
    """Begin an episode in each environment, so that what is wrong shows before the weights load.

    This also tells `environments` how their episodes begin, and whether any gives a reward.
    """
    if not all(part.chat for part in data.parts):
        raise InputError("rollout: tools and environments need conversations. Set data.as_chat=true")
    rows: Iterable[Example] = islice(data.train, _TRIED_ROWS)
    rows_have_tools = "tools" in column_names(data.train)
    if environments.are_several or rows_have_tools:
        rows = chain(data.train, data.eval or ())
    by_factory: dict[int, list[Example]] = defaultdict(list)
    offers: dict[int, dict[tuple, Example]] = defaultdict(dict)  # a row for each choice of tools
    for row in rows:
        factory = id(environments.factory(row))
        if len(by_factory[factory]) < _TRIED_ROWS:
            by_factory[factory].append(row)
        offers[factory].setdefault(tuple(map(tool_name, row.columns.get("tools") or ())), row)

    for factory, own_rows in by_factory.items():
        attempt = partial(_first_to_begin, environments, own_rows)
        trajectory, spec = environments.on_the_right_thread(attempt)
        for row in offers[factory].values():
            environments.schemas(spec, row)  # which refuses a tool that is not there
        environments.first_trajectories.append(trajectory)
        environments.gives_reward |= spec.gives_reward


def _first_to_begin(environments: Environments, rows: list[Example]) -> tuple[Trajectory, EnvironmentSpec]:
    """Return the first of the rows' episodes that opens, and what its environment offers."""
    chat = environments.chat
    failures = []
    for row in rows:
        draws = np.zeros(environments.settings.max_new_tokens)
        episode = Episode(row, draws, chat, environments, quiet=True)
        with opened([episode]):
            if episode.failure is not None:
                failures.append(episode.failure)
                continue
            spec = environments.spec(episode.environment)
            if spec.has_step:  # this raises if the template cannot show a user's turn after the model's
                chat.observation(0, (), [turn("user", "Hello")], row.chat_template_kwargs)
            return episode.trajectory, spec
    key = KEY if environments.settings.environment else "rollout.tools"
    raise InputError(f"{key}: {failures[0]}")


def _with_addition(source: Any, addition: Content, escape: Callable[[str], str] = str) -> list[Message]:
    """Return a copy of a conversation with what `reset` gave, before any prefill.

    Text and images go at the end of the last turn. Messages follow that turn, or replace it if it is empty,
    and a system turn among them takes the place of the conversation's own.
    """
    messages = copy.deepcopy(source)
    prefill = [messages.pop()] if is_prefill(messages) and len(messages) > 1 else []
    if isinstance(addition, str):
        messages[-1]["content"] += escape(addition)
        return messages + prefill
    added = [each | {"content": escape(each["content"])} for each in addition]
    if len(added) == 1 and "images" in added[0] and added[0]["role"] == messages[-1]["role"]:
        last = messages.pop()
        added[0] |= {"content": last["content"] + added[0]["content"], "images": pictures_of([last, *added])}
    elif not messages[-1]["content"]:
        messages.pop()
    if added[0]["role"] in SYSTEM:
        messages = [added.pop(0), *(each for each in messages if each["role"] not in SYSTEM)]
    return messages + added + prefill


def _characters(content: Content) -> int:
    return len(content) if isinstance(content, str) else sum(len(each["content"]) for each in content)


def _as_text(value: Any) -> str:
    """Return a result as text that can be tokenised. Text parts are joined, as a template would."""
    parts = text_parts(value) if isinstance(value, list) and value else None
    text = str(value) if parts is None else parts
    return text.encode(errors="replace").decode()


def _image_in(value: Any) -> Any:
    """Return the image that a value is or holds as a part, or None. A path or a link is only text."""
    match value:
        case np.ndarray(dtype=np.uint8, shape=(height, width, 3 | 4)) if min(height, width) >= _SMALLEST_IMAGE:
            return value
        case {"type": "image", "data": str(data), "mimeType": str()}:  # MCP's
            return f"data:;base64,{data}"
        case {"type": "image", "image": inner} | {"type": "image_url", "image_url": {"url": inner}}:
            return inner if str(inner).startswith("data:") else _image_in(inner)
    return value if hasattr(value, "getexif") else None


def _turn_with_images(value: Any) -> Message | None:
    """Return a user turn for an image, or for a list or a dict with images in it. For all else, None."""
    items = list(value) if isinstance(value, list | tuple) else [value]
    if isinstance(value, dict) and _image_in(value) is None:
        others = {key: item for key, item in value.items() if _image_in(item) is None}
        items = [item for key, item in value.items() if key not in others] + ([others] if others else [])
    if all(_image_in(item) is None for item in items):
        return None
    parts = []
    for item in items:
        image = _image_in(item)
        text = {"type": "text", "text": text_parts([item]) or str(item)}
        parts.append(text if image is None else {"type": "image", "image": image})
    return _read_messages([{"role": "user", "content": parts}])[0]


def _read_messages(items: list[Any]) -> list[Message]:
    messages = [each | {"content": _as_text(each["content"])} for each in messages_of(items, "the messages")]
    if not any(message.get("images") for message in messages):
        return messages
    from minirl.vision import pictures

    return pictures.placed(messages, [], Path())


def _tool_turn(name: str, result: Any) -> Message:
    return (_turn_with_images(result) or turn("tool", _as_text(result))) | {"role": "tool", "name": name}


def _tool_error(name: str, message: str) -> Message:
    return _tool_turn(name, {"error": message})


def _read_observation(value: Any) -> Content:
    """Return messages and images as messages, and anything else as text."""
    items = list(value) if isinstance(value, list | tuple) else [value]
    if items and all(isinstance(each, dict) and "role" in each for each in items):
        return _read_messages(items)
    shown = _turn_with_images(value)
    if shown:
        return [shown]
    return "" if value is None or (isinstance(value, list) and not value) else _as_text(value)


def _read_reset(value: Any) -> Content:
    match value:
        case (observation, dict(info)) if isinstance(value, tuple) and "role" not in info:  # Gymnasium's
            return _read_observation(observation)
    read = _read_observation(value)
    is_parts = isinstance(value, list) and text_parts(value) is not None
    if isinstance(read, str) and value is not None and not isinstance(value, str) and not is_parts:
        raise TypeError("it must return text, messages or None, or else (observation, info)")
    return read


def _read_reward(value: Any) -> float | None:
    if value is None:
        return None
    if not math.isfinite(float(value)):
        raise ValueError("a reward must be a finite number or None")
    return float(value)


def _read_step(value: Any) -> tuple[Content, float | None, bool]:
    match value:
        case (observation, reward, done) | (observation, reward, done, dict()):
            return _read_observation(observation), _read_reward(reward), bool(done)
        case (observation, reward, terminated, truncated, dict()):
            return _read_observation(observation), _read_reward(reward), bool(terminated or truncated)
    raise TypeError("it must return (observation, reward, done), or (observation, reward, terminated, truncated, info)")


def _is_done(environment: Any) -> bool:
    done = getattr(environment, "done", False)
    return not callable(done) and bool(done)
