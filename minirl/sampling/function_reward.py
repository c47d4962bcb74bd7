"""A reward from a Python function."""

import asyncio
import copy
import inspect
from typing import Any

import numpy as np

from minirl.core import plugins
from minirl.core.errors import InputError, MinirlError
from minirl.data import Rows
from minirl.sampling.builtin_rewards import BUILTIN_REWARDS
from minirl.sampling.completer import Completion


class FunctionReward:
    """Calls a function with the keywords that it accepts, as TRL does."""

    def __init__(self, reference: str, key: str, rows: Rows) -> None:
        # Row numbers start again with each source, and sources differ in their columns.
        starts = np.flatnonzero(np.diff(rows.column("origin")) <= 0)[:1000] + 1
        columns = {name for each in rows.take([*range(min(len(rows), 1000)), *starts]) for name in each.columns}
        self.key, self.columns = key, columns
        if reference not in BUILTIN_REWARDS and reference.isidentifier():
            raise InputError(
                f"{key} must be {', '.join(BUILTIN_REWARDS)}, file.py:name or module:name, not {reference!r}"
            )
        self.function = BUILTIN_REWARDS.get(reference) or plugins.attribute(reference, key)
        parameters = inspect.signature(self.function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self.accepted = None if any(p.kind is p.VAR_KEYWORD for p in parameters) else {p.name for p in named}
        offered = {"prompts", "completions", "completion_ids", *columns}
        if lacking := [p.name for p in named if p.default is p.empty and p.name not in offered]:
            raise InputError(
                f"{key}: {reference} needs `{lacking[0]}`, and the data gives {', '.join(sorted(offered))}"
            )

    def __call__(self, completions: list[Completion]) -> list[float | None]:
        names = sorted(self.columns.union(*(c.example.columns for c in completions)))
        arguments: dict[str, Any] = {name: [c.example.columns.get(name) for c in completions] for name in names} | {
            "prompts": [c.example.source for c in completions],
            "completions": [
                c.text if isinstance(c.example.source, str) else [{"role": "assistant", "content": c.text}]
                for c in completions
            ],
            "completion_ids": [c.ids for c in completions],
        }
        wanted = {  # copies, so that a function that changes them changes nothing else
            name: [copy.deepcopy(value) for value in values]
            for name, values in arguments.items()
            if self.accepted is None or name in self.accepted
        }
        try:
            result = self.function(**wanted)
            result = asyncio.run(result) if inspect.iscoroutine(result) else result
        except Exception as error:
            raise MinirlError(f"{self.key} raised {plugins.describe(error)}") from error
        try:
            rewards = [None if reward is None else float(reward) for reward in result]
        except (TypeError, ValueError) as error:
            raise MinirlError(f"{self.key} must return a list of numbers or None, not {result!r:.200}") from error
        if len(rewards) != len(completions):
            raise MinirlError(f"{self.key} returned {len(rewards)} rewards for {len(completions)} completions")
        return rewards
