"""A reward from a Python function."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from minirl.config.settings import RewardSettings, RolloutSettings
from minirl.core import plugins
from minirl.core.calls import Call, TimedOut, call_here
from minirl.core.errors import InputError, MinirlError
from minirl.data import Rows
from minirl.sampling.builtin_rewards import BUILTIN_REWARDS, check_plain_answers, exact_answer
from minirl.sampling.completer import Completion

_OUR_METRICS = "step", "lr", "loss", "grad_norm", "reward", "kl", "entropy", "turns", "completion_length", "skipped"
_OUR_SECTIONS = "eval/", "time/", "reward/", "episodes/"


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
    metrics: list[tuple[str, float]] = field(default_factory=list)
    columns: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))

    def log_metric(self, name: str, value: float) -> None:
        if name in _OUR_METRICS or name.startswith(_OUR_SECTIONS):
            raise ValueError(f"log_metric: {name} would hide one of the run's own metrics. Choose another name")
        self.metrics.append((name, float(value)))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self.columns[str(column)] += [x if isinstance(x, str | int | float | None) else str(x) for x in values]


class FunctionReward:
    """Calls a function with the keywords that it accepts, as TRL does."""

    def __init__(
        self, name: str, settings: RewardSettings, rows: Rows, rollout: RolloutSettings, context: RewardContext
    ) -> None:
        # Row numbers start again with each source, and sources differ in their columns.
        starts = np.flatnonzero(np.diff(rows.column("origin")) <= 0)[:1000] + 1
        columns = {name for each in rows.take([*range(min(len(rows), 1000)), *starts]) for name in each.columns}
        self.key, self.columns, self.context = f"rewards.{name}.function", columns, context
        self.timeout, self.in_environment = rollout.timeout, rollout.environment is not None
        self.function = self._load(settings)
        offered = {"prompts", "completions", "completion_ids", *columns}
        offered |= {"environments"} if self.in_environment else set()
        if lacking := plugins.lacking(self.function, {*offered, "trainer_state", "log_metric", "log_extra"}):
            raise InputError(
                f"{self.key}: {settings.function} needs `{lacking}`, and the data gives {', '.join(sorted(offered))}"
                + f". If it makes the reward function, give its arguments in rewards.{name}.args"
                * (settings.args is None and plugins.accepted(self.function, {"completions": 0}) == {})
            )
        if self.function is exact_answer:
            check_plain_answers((example.columns.get("answer") for example in rows), self.key)

    def _load(self, settings: RewardSettings) -> Callable[..., Any]:
        reference = str(settings.function)
        if reference not in BUILTIN_REWARDS and reference.isidentifier():
            raise InputError(
                f"{self.key} must be {', '.join(BUILTIN_REWARDS)}, file.py:name or module:name, not {reference!r}"
            )
        found = plugins.attribute(BUILTIN_REWARDS.get(reference, reference), self.key)
        if settings.args is None:
            return found
        made, error = call_here(Call(self.key, partial(found, **copy.deepcopy(settings.args))), None)
        if error is not None:
            raise InputError(f"{self.key}, called with its args, raised {plugins.describe(error)}") from error
        if not callable(made):
            raise InputError(f"{self.key} has args, so it must return the reward function, not {made!r:.100}")
        return made

    def _arguments(self, completions: list[Completion]) -> dict[str, Any]:
        names = sorted(self.columns.union(*(c.example.columns for c in completions)))
        lists: dict[str, Any] = {name: [c.example.columns.get(name) for c in completions] for name in names} | {
            "prompts": [c.example.source for c in completions],
            "completions": [c.content for c in completions],
            "completion_ids": [c.ids for c in completions],
        }
        context = self.context
        live = {"trainer_state": context.trainer_state(), "log_metric": context.log_metric}
        live |= {"log_extra": context.log_extra}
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
        result = self._call(partial(self.function, **self._arguments(completions)))
        if isinstance(result, Iterator):  # the user's code has yet to run
            result = self._call(partial(list, result))
        elif inspect.isasyncgen(result):
            result = self._call(partial(_listed, result))
        try:
            if isinstance(result, Mapping | Set | str | bytes):  # their items are no rewards, or have no order
                raise TypeError
            rewards = [None if reward is None else float(reward) for reward in result]
        except (TypeError, ValueError, OverflowError, RuntimeError) as error:
            raise MinirlError(f"{self.key} must return a list of numbers or None, not {result!r:.200}") from error
        if len(rewards) != len(completions):
            raise MinirlError(f"{self.key} returned {len(rewards)} rewards for {len(completions)} completions")
        return rewards


async def _listed(items: Any) -> list[Any]:
    return [item async for item in items]
