"""The built-in reward functions, which check a completion's answer."""

import re
from decimal import Decimal
from typing import Any

from minirl.core.example import Content

_NUMBER = r"(?:(?<![\w)])-)?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?"


def final_number(text: str) -> Decimal | None:
    """The first number after the last `####` or `\\boxed{`, or else the last number."""
    *before, rest = re.split(r"####|\\boxed\{", text.replace("\N{MINUS SIGN}", "-").replace("{,}", ","))
    numbers = re.findall(_NUMBER, rest)
    return Decimal(re.sub("[$,]", "", numbers[0 if before else -1])) if numbers else None


def exact_answer(completions: list[Content], answer: list[Any]) -> list[float | None]:
    """1 where the completion's final number is that of the `answer` column, and else 0."""
    rewards: list[float | None] = []
    for completion, truth in zip(completions, answer, strict=True):
        wanted = Decimal(str(truth)) if type(truth) in (int, float) else final_number(str(truth))
        if truth is not None and wanted is None:
            raise ValueError(f"the answer {truth!r} holds no number")
        text = completion if isinstance(completion, str) else completion[-1]["content"]
        rewards.append(None if truth is None else float(final_number(text) == wanted))
    return rewards


BUILTIN_REWARDS = {"exact_answer": exact_answer}  # by the name that `rewards.NAME.function` takes
