"""A reward from a Python function."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from minirl import console, plugins
from minirl.calls import Call, TimedOut, call_here
from minirl.config.settings import RewardSettings, RolloutSettings
from minirl.data.cache import Rows
from minirl.data.splits import Splits
from minirl.errors import InputError, MinirlError
from minirl.rollout.answers import BUILTIN_REWARDS, builtin, check_answers, exact_answer
from minirl.rollout.completer import Completion


class LacksColumn(InputError):
    """A reward function needs an argument that the rows do not give."""


@dataclass(frozen=True)
class TrainerState:
    """The members of transformers' class that rewards use."""

    global_step: int = 0  # the steps done
    max_steps: int = 0
    epoch: float = 0.0


@dataclass
class RewardContext:
    """What reward functions may know of the run, and what they have logged since it was last taken."""

    trainer_state: Callable[[], TrainerState] = TrainerState
    format_2: bool = False  # the run began when doubtful answers were taken, and goes on with them unrated
    metrics: list[tuple[str, float]] = field(default_factory=list)
    columns: dict[str, list[Any]] = field(default_factory=dict)


@dataclass
class _Log:
    """Of one call. It refers to nothing else, so that a function can pickle its arguments for a pool of workers."""

    metrics: list[tuple[str, float]] = field(default_factory=list)
    columns: dict[str, list[Any]] = field(default_factory=dict)

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.append((str(name), float(value)))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        plain = (x if isinstance(x, str | int | float | None) else str(x) for x in values)
        self.columns.setdefault(str(column), []).extend(plain)


def _columns(rows: Rows) -> set[str]:
    # Row numbers start again with each source, and sources differ in their columns.
    starts = np.flatnonzero(np.diff(rows.column("origin")) <= 0)[:1000] + 1
    return {name for each in rows.take([*range(min(len(rows), 1000)), *starts]) for name in each.columns}


class FunctionReward:
    """Calls a function with the keywords that it accepts, as TRL does."""

    def __init__(
        self, name: str, settings: RewardSettings, data: Splits, rollout: RolloutSettings, context: RewardContext
    ) -> None:
        self.key, self.columns, self.context = f"rewards.{name}.function", _columns(data.train), context
        self.timeout, self.in_environment = rollout.timeout, rollout.environment is not None
        self.function = self._load(settings)
        self._builtin = settings.function in BUILTIN_REWARDS
        if lacking := self.lacks(data):
            offered = ", ".join(sorted(self._offered(self.columns)))
            raise LacksColumn(
                f"{self.key}: {settings.function} needs `{lacking}`, "
                + f"and the rows of {data.parts[0].name} give {offered}"
                + f". If it makes the reward function, give its arguments in rewards.{name}.args"
                * (settings.args is None and plugins.accepted(self.function, {"completions": 0}) == {})
            )

    def _offered(self, columns: set[str]) -> set[str]:
        return {"prompts", "completions", "completion_ids", *columns, *["environments"] * self.in_environment}

    def lacks(self, data: Splits) -> str | None:
        """An argument that the function needs and `data` does not give."""
        offered = {*self._offered(_columns(data.train)), "trainer_state", "log_metric", "log_extra"}
        lacking = plugins.lacking(self.function, offered)
        if self._builtin and not lacking:
            answers = (each.columns.get("answer") for each in chain(data.train, data.eval or ()))
            check_answers(answers, self.key, plain=self.function is exact_answer, doubtful=self.context.format_2)
        return lacking

    def _load(self, settings: RewardSettings) -> Callable[..., Any]:
        reference = str(settings.function)
        if reference not in BUILTIN_REWARDS and reference.isidentifier():
            raise InputError(
                f"{self.key} must be {', '.join(BUILTIN_REWARDS)}, file.py:name or module:name, not {reference!r}"
            )
        if reference in BUILTIN_REWARDS:
            try:
                found = builtin(reference)
            except InputError as error:
                raise InputError(f"{self.key}: {error}") from None
        else:
            found = plugins.attribute(reference, self.key)
        if settings.args is None:
            return found
        made, error = call_here(Call(self.key, partial(found, **copy.deepcopy(settings.args))), None)
        if error is not None:
            raise InputError(
                f"{self.key}, called with its args, raised {plugins.describe(error)}. "
                "With args, it is called once, and must return the reward function"
            ) from error
        if not callable(made):
            raise InputError(f"{self.key} has args, so it must return the reward function, not {made!r:.100}")
        return made

    def _arguments(self, completions: list[Completion], log: _Log) -> dict[str, Any]:
        names = sorted(self.columns.union(*(c.example.columns for c in completions)))
        lists: dict[str, Any] = {name: [c.example.columns.get(name) for c in completions] for name in names} | {
            "prompts": [c.example.source for c in completions],
            "completions": ["" if self._builtin and c.still_thinking else c.content for c in completions],
            "completion_ids": [c.ids for c in completions],
        }
        live = {"trainer_state": self.context.trainer_state(), "log_metric": log.log_metric, "log_extra": log.log_extra}
        live |= {"environments": [c.environment for c in completions]} if self.in_environment else {}
        # Copies, so that a function that changes them changes nothing else.
        copies = {name: list(map(copy.deepcopy, each)) for name, each in plugins.accepted(self.function, lists).items()}
        return copies | plugins.accepted(self.function, live)

    def _call(self, function: Callable[[], Any]) -> Any:
        result, error = call_here(Call(self.key, function), self.timeout)
        if isinstance(error, TimedOut):
            raise MinirlError(f"{self.key} gave {error}") from error
        if error is not None:
            raise MinirlError(f"{self.key} raised {plugins.describe(error)}") from error
        return result

    def __call__(self, completions: list[Completion]) -> list[float | None]:
        log = _Log()
        result = self._call(partial(self.function, **self._arguments(completions, log)))
        if isinstance(result, Iterator):  # the user's code has yet to run
            result = self._call(partial(list, result))
        try:
            if isinstance(result, Mapping | Set | str | bytes):  # their items are no rewards, or have no order
                raise TypeError
            rewards = [None if reward is None else float(reward) for reward in result]
        except (TypeError, ValueError, OverflowError, RuntimeError) as error:
            raise MinirlError(
                f"{self.key} must return a list of numbers or None, not {plugins.shown(result):.200}"
            ) from error
        if len(rewards) != len(completions):
            raise MinirlError(f"{self.key} returned {len(rewards)} rewards for {len(completions)} completions")
        self.context.metrics += log.metrics
        for name, values in log.columns.items():
            if len(values) == len(completions):
                self.context.columns[name] = values
            else:
                console.warn(f"{self.key}: log_extra leaves out {name}, which has not one value for each completion")
        return rewards
