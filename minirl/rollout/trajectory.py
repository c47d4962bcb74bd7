"""A trajectory is all that became of one prompt. A group is the trajectories of one row."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from minirl.chat.messages import Content, Message, shared_length
from minirl.data.batch import Example, Fork
from minirl.engine.generator import Sample
from minirl.images import for_logs

Ending = Literal["end_token", "stop", "done", "max_new_tokens", "out_of_turns", "overlong", "failed"]


@dataclass(eq=False)
class Trajectory:
    row: Example
    # The prompt as the model saw it, as tokens and as text or messages. Tools and an environment
    # may have added to the row's.
    prompt: list[int]
    source: Content
    tools: list[dict[str, Any]] = field(default_factory=list)  # the schemas that an episode's prompt has

    # All tokens after the prompt. Those that the model did not sample are observations.
    tokens: list[int] = field(default_factory=list)
    sampled: list[bool] = field(default_factory=list)
    # [tokens, 3]: each sampled token's log-prob, a shared critic's value, and the entropy.
    scores: np.ndarray = field(default_factory=lambda: np.zeros((0, 3), np.float32))
    forks: list[Fork] = field(default_factory=list)  # where an agent's history was not the tokens so far

    text: str = ""  # of the model's last turn
    still_thinking: bool = False  # that turn ends inside its reasoning
    turns: list[Message] | None = None  # in an episode, all that followed the prompt
    ended: Ending = "failed"
    cut: bool = False  # it ran out of tokens
    counts: Counter[str] = field(default_factory=Counter)  # of turns, tool calls and faults

    environment: Any = None  # until it is closed
    own_reward: float | None = None  # the environment's, or the agent's
    own_reward_parts: dict[str, float] = field(default_factory=dict)  # where an agent named them
    rewards: dict[str, float] = field(default_factory=dict)  # by name, with NaN for no score
    penalty: float = 0.0  # for being cut off or too short
    reward: float = math.nan  # the weighted sum of the rewards, less the penalty

    # What reward functions have logged: values for this trajectory, and metrics of their call.
    extra: dict[str, Any] = field(default_factory=dict)
    logged: list[tuple[str, float]] = field(default_factory=list)

    def begin_segment(self, context: list[int]) -> None:
        """Make `context` all that the model saw before the next sample."""
        if self.tokens:
            self.forks.append(Fork(len(self.tokens), context))
        else:
            self.prompt = context

    def add_sample(self, sample: Sample) -> None:
        self.tokens += sample.tokens
        self.sampled += [True] * len(sample.tokens)
        self.scores = np.concatenate([self.scores, sample.scores])

    def add_observation(self, tokens: list[int]) -> None:
        self.tokens += tokens
        self.sampled += [False] * len(tokens)
        self.scores = np.pad(self.scores, ((0, len(tokens)), (0, 0)))

    @property
    def length(self) -> int:
        """The number of tokens that the model sampled."""
        return sum(self.sampled)

    @property
    def completion(self) -> Content:
        """What followed the prompt: an episode's turns, or else the text."""
        return self.text if self.turns is None else self.turns


Group = list[Trajectory]


def flattened(groups: Iterable[Group]) -> list[Trajectory]:
    return [trajectory for group in groups for trajectory in group]


def to_example(group: Group, is_trained: Callable[[Trajectory], bool] = lambda _: True) -> Example:
    """Return a group as a row to train on, with an empty mask for a trajectory unless it `is_trained`.

    A row has one prompt. Where each episode had its own, the row has the part that they share, and
    the rest of each opens its completion.
    """
    row = group[0].row
    prompts = [trajectory.prompt for trajectory in group if trajectory.tokens] or [row.prompt]
    shared = min(shared_length(prompts[0], prompt) for prompt in prompts)
    completions = []
    masks = []
    forks: list[list[Fork]] = []
    for trajectory in group:
        if not trajectory.tokens:  # its episode never began, and a completion cannot be empty
            completions.append([0])
            masks.append([False])
            forks.append([])
            continue
        own_prompt = trajectory.prompt[shared:] if shared else []
        mask = trajectory.sampled if is_trained(trajectory) else [False] * len(trajectory.tokens)
        completions.append(own_prompt + trajectory.tokens)
        masks.append([False] * len(own_prompt) + mask)
        own_forks = [Fork(len(own_prompt) + start, context) for start, context in trajectory.forks]
        forks.append(own_forks if shared else [Fork(0, trajectory.prompt), *own_forks])
    all_trained = all(all(mask) for mask in masks)
    return replace(
        row,
        prompt=prompts[0][: shared or 1],
        completions=completions,
        trained=None if all_trained else masks,
        forks=forks if any(forks) else None,
    )


def to_records(groups: Sequence[Group]) -> list[dict[str, Any]]:
    """Return a record of each trajectory for people to read, as in `samples.jsonl`."""
    records = []
    for number, group in enumerate(groups):
        for trajectory in group:
            record: dict[str, Any] = {
                "group": number,
                "prompt": for_logs(trajectory.source),
                "completion": for_logs(trajectory.completion),
                "ended": trajectory.ended,
            }
            if trajectory.extra or trajectory.own_reward_parts:
                record["extra"] = trajectory.own_reward_parts | trajectory.extra
            record["tokens"] = trajectory.length
            if trajectory.rewards:
                record["reward"] = _number(trajectory.reward)
                record["rewards"] = {name: _number(x) for name, x in trajectory.rewards.items()}
            records.append(record)
    return records


def _number(reward: float) -> float | None:
    return None if math.isnan(reward) else float(reward)


def varies(rewards: Any) -> bool:
    """Return whether the rewards differ in float32, as advantages are computed. NaN is no reward."""
    rewards = np.asarray(rewards, np.float32)
    return len(np.unique(rewards[~np.isnan(rewards)])) > 1


def has_signal(group: Group) -> bool:
    """Return whether some trajectory of the group is better than another."""
    return varies([trajectory.reward for trajectory in group])


def varying_share(groups: Sequence[Group], name: str) -> float | None:
    """Return the share of groups in which a reward varies, of those where it gave two scores.

    A lone trajectory is compared with the whole batch, which then counts as its group.
    """
    if len(groups[0]) == 1:
        groups = [flattened(groups)]
    varied = []
    for group in groups:
        rewards = [trajectory.rewards[name] for trajectory in group]
        if np.isfinite(rewards).sum() > 1:
            varied.append(varies(rewards))
    return float(np.mean(varied)) if varied else None
