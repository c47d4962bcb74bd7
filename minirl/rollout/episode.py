"""One episode, written as generators. They yield what they wait for: a call of the user's code, or the model's turn."""

import copy
import math
from collections import Counter
from collections.abc import Callable, Generator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from minirl import console, plugins
from minirl.calls import Call, Result, TimedOut
from minirl.chat.format import ChatFormat
from minirl.chat.messages import Message, calls_of, is_prefill, text_parts, turn
from minirl.chat.tool_calls import MalformedCall
from minirl.config.settings import RolloutSettings
from minirl.data.batch import Example
from minirl.data.prepare import without_old_turns
from minirl.engine.scheduler import Sequence as Request
from minirl.errors import InputError
from minirl.rollout.completer import Completer, Completion
from minirl.rollout.environments import Environments
from minirl.seeds import seed_globals

COUNTS = "tool_calls", "malformed_calls", "unknown_tools", "errors", "timeouts", "failed", "overlong", "out_of_turns"
_UNKNOWN = "unknown"  # the name under which a call that reached no tool is answered

# A call is answered by its `Result`. Tokens are to be appended, and are answered when the next turn has been sampled.
Waiting = Generator[Call | list[int], Any, Any]


@dataclass
class Rules:
    """What all of a run's episodes share."""

    settings: RolloutSettings
    environments: Environments
    renderer: ChatFormat
    max_length: int
    truncates: bool  # a prompt that has grown too long may lose its oldest turns
    tool_stop_ids: list[int] | None = None  # once an episode has tools
    _said: set[tuple[str, str]] = field(default_factory=set)

    def warn_once(self, what: str, kind: str, text: str) -> None:
        if (what, kind) not in self._said:
            self._said.add((what, kind))
            console.warn(f"{text:.600}. The run goes on, and episodes/{kind} counts these")


class _Broken(Exception):
    """The environment has failed, so the episode ends, and says nothing about the policy."""


class Episode:
    def __init__(self, rules: Rules, example: Example, draws: np.ndarray, *, quiet: bool = False) -> None:
        self.rules, self.example, self._draws, self._quiet = rules, example, draws, quiet
        self.environment: Any = None
        self.request: Request | None = None  # once it is open
        self.turns: list[Message] = []
        self.text = ""  # of the last turn
        self.still_thinking = False
        self.reward: float | None = None  # the environment's
        self.cut = False  # it ran out of tokens
        self.failure: str | None = None  # why the environment gives no verdict on it
        self.counts: Counter[str] = Counter()

    def completion(self) -> Completion:
        ids = self.request.tokens if self.request else []
        return Completion(self.example, ids, self.text, self.turns, self.environment, self.reward, self.still_thinking)

    def _fault(self, what: str, kind: str, text: str) -> str:
        self.counts[kind] += 1
        if not self._quiet:
            self.rules.warn_once(what, kind, text)
        return text

    def _error(self, what: str, error: BaseException) -> str:
        if isinstance(error, TimedOut):
            return self._fault(what, "timeouts", f"{what} gave {error}")
        return self._fault(what, "errors", f"{what} raised {plugins.describe(error)}")

    def _ask(
        self, method: str, function: Callable[[], Any], read: Callable[[Any], Any] = lambda x: x, discard: Any = None
    ) -> Waiting:
        """A call to the environment that the episode cannot do without."""
        what = f"the environment's {method}"
        value, error = yield Call(what, function, discard)
        if error is not None:
            raise _Broken(self._error(what, error))
        try:
            return read(value)
        except Exception as wrong:
            raise _Broken(
                self._fault(what, "errors", f"{what} returned {plugins.shown(value):.200}: {wrong}")
            ) from None

    def guarded(self, work: Waiting) -> Waiting:
        try:
            yield from work
        except _Broken as failure:
            self.failure, self.reward, self.counts["failed"] = str(failure), None, 1

    def make(self) -> Waiting:
        # Its own numbers, whatever was made before it and in whichever process.
        seed_globals(torch.device("cpu"), *(self._draws[:4] * 2**24).astype(int).tolist())
        if (factory := self.rules.environments.factory(self.example)) is not None:
            self.environment = yield from self._ask("constructor", factory, discard=lambda late: late.close())

    def reset(self) -> Waiting:
        """Renders the prompt, with the tools and with what the environment adds to it."""
        rules, environment, example = self.rules, self.environment, self.example
        schemas, added = rules.environments.contract(environment).schemas, ""
        self._options = example.chat_template_kwargs | ({"tools": schemas} if schemas else {})
        if schemas and rules.tool_stop_ids is None:
            rules.tool_stop_ids = rules.renderer.tool_stop_ids(example.chat_template_kwargs)
        if environment is not None:
            reset = partial(environment.reset, **rules.environments.reset_arguments(environment, example))
            added = yield from self._ask("reset", reset, _addition)

        def with_text(text: str) -> list[Message]:
            prompt: Any = copy.deepcopy(example.source)
            prompt[-2 if is_prefill(prompt) and prompt[1:] else -1]["content"] += text
            return prompt

        def tokens(prompt: list[Message]) -> list[int]:
            return rules.renderer.prompt(prompt, **self._options)

        room, ids = rules.max_length - len(self._draws), None
        if len(added) < rules.max_length * rules.renderer.longest_token:
            prompt = with_text(rules.renderer.as_text(added))
            ids = tokens(without_old_turns(prompt, lambda x: len(tokens(x)), room) if rules.truncates else prompt)
        if ids is None or len(ids) >= rules.max_length:
            text = f"a prompt fills data.max_length={rules.max_length} once it has its tools and the text from reset"
            raise _Broken(self._fault("prompt", "overlong", text))
        self.example = replace(example, prompt=ids, source=with_text(added))
        self.request = Request(ids, self._draws[: rules.max_length - len(ids)], keep=True)

    def play(self, completer: Completer) -> Waiting:
        rules, request, following = self.rules, self.request, list[int]()
        assert request is not None
        for number in range(1, rules.settings.max_turns + 1):
            yield following
            self.counts["turns"] = number
            self.cut = not request.stopped
            observations = yield from self._act(request, completer)
            if not observations:
                break
            if number == rules.settings.max_turns:
                self.counts["out_of_turns"] += 1
                break
            if (following := self._following(request, observations, completer.end_ids)) == []:
                self.cut = True
                self._fault("observation", "overlong", "an observation leaves no room within rollout.max_new_tokens")
                break
            self.turns += observations
        if hasattr(self.environment, "get_reward"):
            self._add((yield from self._ask("get_reward", self.environment.get_reward, _reward)))

    def _act(self, request: Request, completer: Completer) -> Waiting:
        """Reads the model's turn, and gives the turns that answer it. With none, the episode is over."""
        contract, ids = self.rules.environments.contract(self.environment), request.tokens[request.turn :]
        self.text = completer.text(self.example, ids)
        self.still_thinking = completer.still_thinking(self.example, request, self.text)
        self.turns.append(turn("assistant", self.text))
        self._add(0.0 if contract.steps else None)
        if contract.schemas:
            context = request.prompt + request.tokens[: request.turn]
            try:
                self.turns[-1] = self.rules.renderer.parse(ids, self.text, context, contract.schemas)
            except MalformedCall as error:
                if not self.cut:
                    self.counts["malformed_calls"] += 1
                    return [_tool_turn(_UNKNOWN, {"error": f"The tool call could not be parsed: {error}"})]
        if self.cut:
            return []
        if calls := calls_of(self.turns[-1]):
            return (yield from self._use_tools(calls))
        if not contract.steps:
            return []
        observation, reward, done = yield from self._ask("step", partial(self.environment.step, self.text), _step)
        self._add(reward)
        return [] if done else [turn("user", observation)]

    def _use_tools(self, calls: list[dict[str, Any]]) -> Waiting:
        """One after another, since a call may rest on the one before."""
        tools, results = self.rules.environments.tools(self.environment), []
        for call in calls:
            self.counts["tool_calls"] += 1
            if (name := call["name"]) not in tools:
                self.counts["unknown_tools"] += 1
                results.append(_tool_turn(_UNKNOWN, {"error": f"Tool {name} not found."}))
                continue
            result: Result = yield Call(f"the tool {name}", partial(tools[name], **copy.deepcopy(call["arguments"])))
            try:
                if result.error is not None:
                    raise result.error
                results.append(_tool_turn(name, result.value))
            except BaseException as error:
                self._error(f"the tool {name}", error)
                cause = "Timed out." if type(error) is TimedOut else plugins.shown(error, str)
                results.append(_tool_turn(name, {"error": cause}))
            if self.environment is not None and (yield from self._ask("done", partial(_is_done, self.environment))):
                return []
        return results

    def _following(self, request: Request, observations: list[Message], ends: list[int]) -> list[int]:
        """The observations' tokens, or none if they would leave no room to sample."""
        renderer, room = self.rules.renderer, len(request.draws) - len(request.tokens)
        texts, tools = [each["content"] for each in observations], [e["name"] for e in observations if "name" in e]
        if sum(map(len, texts)) >= room * renderer.longest_token:
            return []
        try:
            tokens = renderer.observation(request.tokens[-1], ends, tools, texts, self._options)
        except InputError as error:  # as for several calls at once, under a template that takes one
            raise _Broken(self._fault("template", "errors", str(error))) from None
        return tokens if len(tokens) < room else []

    def _add(self, reward: float | None) -> None:
        self.reward = self.reward if reward is None else (self.reward or 0.0) + reward

    def close(self) -> Waiting:
        if hasattr(self.environment, "close"):
            _, error = yield Call(what := "the environment's close", self.environment.close)
            if error is not None:
                self._error(what, error)


def _text(value: Any) -> str:
    """A list of text parts is joined, as a template would. Half of a character could not be tokenised."""
    parts = text_parts(value) if isinstance(value, list) and value else None
    return (str(value) if parts is None else parts).encode(errors="replace").decode()


def _tool_turn(name: str, result: Any) -> Message:
    return {"role": "tool", "name": name, "content": _text(result)}


def _addition(value: Any) -> str:
    if value is not None and not isinstance(value, str) and (not isinstance(value, list) or text_parts(value) is None):
        raise TypeError("it must return text or None")
    return _text(value or "")


def _reward(value: Any) -> float | None:
    if value is not None and not math.isfinite(value := float(value)):
        raise ValueError("a reward must be a finite number or None")
    return value


def _step(value: Any) -> tuple[str, float | None, bool]:
    if not isinstance(value, tuple | list) or len(value) != 3:
        raise TypeError("it must return (observation, reward, done)")
    return _text("" if value[0] is None else value[0]), _reward(value[1]), bool(value[2])


def _is_done(environment: Any) -> bool:
    done = getattr(environment, "done", False)
    return not callable(done) and bool(done)
