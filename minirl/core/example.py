"""One row of data, as tokens."""

from dataclasses import dataclass, field
from typing import Any, Literal

Message = dict[str, Any]
Content = str | list[Message]

# What a recipe asks of the data:
#   prompts      a prompt alone
#   completions  a prompt and one completion to imitate
#   pairs        a prompt, the chosen completion and the rejected one
#   labelled     a prompt, one completion, and whether it is desirable
RowKind = Literal["prompts", "completions", "pairs", "labelled"]


@dataclass(frozen=True)
class Example:
    """A prompt of at least one token, and its completions of at least one token each."""

    prompt: list[int]
    completions: list[list[int]] = field(default_factory=list)
    # For each completion, which of its tokens count. None: all. Users' later turns do not.
    trained: list[list[bool]] | None = None
    label: bool | None = None
    # The prompt before it was tokenised, and the row's other columns.
    source: Content = ""
    columns: dict[str, Any] = field(default_factory=dict)


def as_text(content: Content) -> str:
    """For a reader that knows no chat template: the turns' texts, each followed by a blank line."""
    return content if isinstance(content, str) else "".join(f"{m['content']}\n\n" for m in content if m.get("content"))


def transcript(content: Content) -> str:
    """For a person to read."""
    return content if isinstance(content, str) else "\n".join(f"{m['role']}: {m.get('content', '')}" for m in content)
