"""Scoring trajectories: how rewards add up, and the reward that a Python function gives."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from minirl import console, plugins
from minirl.calls import CallFailed, call_here
from minirl.chat.messages import Content, turn
from minirl.config.job import AGENT_REWARD
from minirl.config.settings import Config, RewardSettings, RolloutSettings
from minirl.data.cache import Rows
from minirl.data.splits import Splits
from minirl.errors import InputError, MinirlError
from minirl.images import for_user_code
from minirl.rollout import answers
from minirl.rollout.trajectory import Trajectory, varies

LARGEST = 1e15  # its square fits float32


class Reward(NamedTuple):
    # Gives a number for each trajectory, or None for one that the reward does not apply to.
    score: Callable[[list[Trajectory]], Sequence[float | None]]
    weight: float = 1.0


def own_rewards(trajectories: list[Trajectory]) -> list[float | None]:
    """Return what the environments or the agents gave."""
    return [trajectory.own_reward for trajectory in trajectories]


def rate_those_that_gave_up(trajectories: list[Trajectory]) -> None:
    """Give each agent that raised at a limit 0, or the lowest reward of the others if that is less.

    Left unrated, running out of turns or tokens would cost the policy nothing.
    """
    given = [each.own_reward for each in trajectories if each.own_reward is not None]
    lowest_parts: dict[str, float] = {}
    for name, value in chain.from_iterable(each.own_reward_parts.items() for each in trajectories):
        lowest_parts[name] = min(value, lowest_parts.get(name, 0.0))
    for trajectory in trajectories:
        leaves_it_to_others = not given and len(trajectory.rewards) > 1
        if trajectory.counts["gave_up"] and AGENT_REWARD in trajectory.rewards and not leaves_it_to_others:
            trajectory.rewards[AGENT_REWARD] = min([0.0, *given])
            trajectory.own_reward_parts = lowest_parts


def give_rewards(trajectories: list[Trajectory], rewards: Mapping[str, Reward], settings: RolloutSettings) -> None:
    """Give each trajectory its `rewards` and its `penalty`. One whose episode failed gets no score."""
    for trajectory in trajectories:
        trajectory.rewards = dict.fromkeys(rewards, math.nan)
        if trajectory.cut:
            trajectory.penalty += settings.missing_end_penalty
        if trajectory.length < settings.min_length:
            trajectory.penalty += settings.short_penalty

    sound = [trajectory for trajectory in trajectories if trajectory.ended != "failed"]
    if not sound:
        return
    for name, reward in rewards.items():
        for trajectory, value in zip(sound, reward.score(sound), strict=True):
            if value is not None:
                _check_score(name, value, reward.weight, trajectory.text)
                trajectory.rewards[name] = value


def _check_score(name: str, value: float, weight: float, text: str) -> None:
    if not math.isfinite(value):
        raise MinirlError(f"rewards.{name} gave {value} for {text!r:.200}. To give no reward, return None")
    if abs(value * weight) > LARGEST:
        raise MinirlError(
            f"rewards.{name} gave {value:.3g} at weight {weight:g} for {text!r:.200}, and a reward "
            f"beyond {LARGEST:g} would overflow in training. Give a smaller one"
        )


def add_up_rewards(trajectories: list[Trajectory], rewards: Mapping[str, Reward]) -> None:
    """Give each of some trajectories that are compared with each other its total `reward`.

    A missing score counts as the mean of the others', so that it is neither a gain nor a loss. A
    trajectory with no score at all has NaN.
    """
    scores = np.array([list(trajectory.rewards.values()) for trajectory in trajectories])
    weighted = scores * [reward.weight for reward in rewards.values()]
    missing = np.isnan(weighted)
    means = np.nansum(weighted, 0) / (~missing).sum(0).clip(min=1)
    totals = np.where(missing, means, weighted).sum(1)
    totals[missing.all(1)] = math.nan

    spread = np.fmax.reduce(totals) - np.fmin.reduce(totals)
    if spread > 0.01 and not varies(totals):
        largest = int(np.abs(means).argmax())
        raise MinirlError(
            f"rewards.{list(rewards)[largest]} gives about {means[largest]:.3g}, at which float32 loses the "
            "differences between completions. Subtract a constant from it"
        )
    for trajectory, total in zip(trajectories, totals, strict=True):
        trajectory.reward = float(total) - trajectory.penalty


@dataclass(frozen=True)
class TrainerState:
    """The members of transformers' class of this name that reward functions use."""

    global_step: int = 0  # the steps done
    max_steps: int = 0
    epoch: float = 0.0


class MissingColumn(InputError):
    """A reward function needs an argument that the rows do not give."""


@dataclass
class _Log:
    """What one call logs. It refers to nothing else, so that a function can pickle its arguments."""

    metrics: list[tuple[str, float]] = field(default_factory=list)
    columns: dict[str, list[Any]] = field(default_factory=dict)

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.append((str(name), float(value)))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        plain = [x if isinstance(x, str | int | float | None) else str(x) for x in values]
        self.columns.setdefault(str(column), []).extend(plain)


class RewardFunction:
    """Calls the user's function with the keyword arguments that it accepts, as TRL does."""

    def __init__(
        self,
        name: str,
        config: Config,
        data: Splits,
        trainer_state: Callable[[], TrainerState],
        *,
        takes_doubtful_answers: bool = False,
    ) -> None:
        settings = config.rewards[name]
        self.key = f"rewards.{name}.function"
        self._timeout = config.rollout.timeout
        self._has_environments = config.rollout.environment is not None
        self._trainer_state = trainer_state
        self._takes_doubtful_answers = takes_doubtful_answers
        self._columns = column_names(data.train)
        self._is_builtin = settings.function in answers.BUILTIN_REWARDS
        self._function = self._load(settings)

        missing = self.missing_column(data)
        if missing:
            offered = ", ".join(sorted(self._offered(self._columns)))
            message = f"{self.key}: {settings.function} needs `{missing}`, "
            message += f"and the rows of {data.parts[0].name} give {offered}"
            if settings.args is None and not plugins.accepted(self._function, {"completions": None}):
                message += f". If it makes the reward function, give its arguments in rewards.{name}.args"
            raise MissingColumn(message)

    def _load(self, settings: RewardSettings) -> Callable[..., Any]:
        reference = str(settings.function)
        if self._is_builtin:
            try:
                found = answers.builtin(reference)
            except InputError as error:
                raise InputError(f"{self.key}: {error}") from error
        elif reference.isidentifier():
            builtins = ", ".join(answers.BUILTIN_REWARDS)
            raise InputError(f"{self.key} must be {builtins}, file.py:name or module:name, not {reference!r}")
        else:
            found = plugins.attribute(reference, self.key)
        if settings.args is None:
            return found

        what = f"{self.key}, called with its args,"
        try:
            made = call_here(what, partial(found, **copy.deepcopy(settings.args)), None)
        except CallFailed as failure:
            advice = "With args, it is called once, and must return the reward function"
            raise InputError(f"{failure}. {advice}") from failure.error
        if not callable(made):
            raise InputError(f"{self.key} has args, so it must return the reward function, not {made!r:.100}")
        return made

    def _offered(self, columns: set[str]) -> set[str]:
        """Return the names of the arguments that have a value for each completion."""
        offered = {"prompts", "completions", "completion_ids", *columns}
        if self._has_environments:
            offered.add("environments")
        return offered

    def missing_column(self, data: Splits) -> str | None:
        """Return an argument that the function needs and `data` does not give, if there is one."""
        offered = self._offered(column_names(data.train)) | {"trainer_state", "log_metric", "log_extra"}
        missing = plugins.missing_argument(self._function, offered)
        if self._is_builtin and not missing:
            answers.check_answers(
                (row.columns.get("answer") for row in chain(data.train, data.eval or ())),
                self.key,
                plain=self._function is answers.exact_answer,
                doubtful=self._takes_doubtful_answers,
            )
        return missing

    def __call__(self, trajectories: list[Trajectory]) -> list[float | None]:
        log = _Log()
        result = self._call(partial(self._function, **self._arguments(trajectories, log)))
        if isinstance(result, Iterator):  # the user's code has yet to run
            result = self._call(partial(list, result))
        scores = self._read(result)
        if len(scores) != len(trajectories):
            raise MinirlError(f"{self.key} returned {len(scores)} rewards for {len(trajectories)} completions")

        trajectories[0].logged += log.metrics
        for name, values in log.columns.items():
            if len(values) != len(trajectories):
                console.warn(f"{self.key}: log_extra leaves out {name}, which has not one value for each completion")
                continue
            for trajectory, value in zip(trajectories, values, strict=True):
                trajectory.extra[name] = value
        return scores

    def _arguments(self, trajectories: list[Trajectory], log: _Log) -> dict[str, Any]:
        names = self._columns.union(*(each.row.columns for each in trajectories))
        lists = {}
        for name in sorted(names):
            lists[name] = [each.row.columns.get(name) for each in trajectories]
        lists["prompts"] = [each.source for each in trajectories]
        lists["completions"] = [self._completion(each) for each in trajectories]
        lists["completion_ids"] = [each.tokens for each in trajectories]
        # The function gets copies, so that it can change them without changing anything else.
        arguments = {}
        decoded: dict[Any, Any] = {}
        for name, values in plugins.accepted(self._function, lists).items():
            arguments[name] = [for_user_code(copy.deepcopy(value), decoded) for value in values]

        objects: dict[str, Any] = {
            "trainer_state": self._trainer_state(),
            "log_metric": log.log_metric,
            "log_extra": log.log_extra,
        }
        if self._has_environments:
            objects["environments"] = [each.environment for each in trajectories]
        return arguments | plugins.accepted(self._function, objects)

    def _completion(self, trajectory: Trajectory) -> Content:
        """Return the completion in the form of its prompt, which is text or messages."""
        if self._is_builtin and trajectory.still_thinking:  # it has given no answer
            return ""
        if isinstance(trajectory.source, str):
            return trajectory.text
        return trajectory.turns or [turn("assistant", trajectory.text)]

    def _call(self, function: Callable[[], Any]) -> Any:
        try:
            return call_here(self.key, function, self._timeout)
        except CallFailed as failure:
            raise MinirlError(str(failure)) from failure.error

    def _read(self, result: Any) -> list[float | None]:
        # The items of these kinds are no rewards, or have no order.
        if not isinstance(result, Mapping | Set | str | bytes):
            with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
                return [None if score is None else float(score) for score in result]
        raise MinirlError(f"{self.key} must return a list of numbers or None, not {plugins.shown(result):.200}")


def column_names(rows: Rows) -> set[str]:
    """Return the names of the columns in the first rows, and in the first row of each source."""
    # A row's origin is its number in its source, which starts again with each source.
    source_starts = np.flatnonzero(np.diff(rows.column("origin")) <= 0)[:1000] + 1
    looked_at = rows.take([*range(min(len(rows), 1000)), *source_starts])
    return {name for row in looked_at for name in row.columns}
