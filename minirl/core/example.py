"""One row of data, as tokens."""

import json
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
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)  # with which a prompt alone was rendered


def as_text(content: Content) -> str:
    """For a reader that knows no chat template: the turns' texts, each followed by a blank line."""
    return content if isinstance(content, str) else "".join(f"{m['content']}\n\n" for m in content if m.get("content"))


def transcript(content: Content) -> str:
    """For a person to read."""
    return content if isinstance(content, str) else "\n".join(map(_spoken, content))


def _spoken(message: Message) -> str:
    calls = message.get("tool_calls") if isinstance(message.get("tool_calls"), list) else None
    said = [message.get("content"), *(json.dumps(call, ensure_ascii=False, default=str) for call in calls or ())]
    return f"{message['role']}: {' '.join(filter(None, said))}"
