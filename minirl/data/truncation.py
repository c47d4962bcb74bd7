"""Ways to make a long row fit."""

from bisect import bisect_left
from collections.abc import Callable, Iterator

from minirl.core.example import Message
from minirl.data.rendering import Renderer, Tokens
from minirl.data.turns import SYSTEM

Size = Callable[[list[Message]], int]  # a prompt's tokens


def without_old_turns(prompt: list[Message], size: Size, room: int) -> list[Message]:
    """The system turn and the latest exchanges that fit in `room`, but at least one."""
    head = next((index for index, each in enumerate(prompt) if each["role"] not in SYSTEM), len(prompt))
    starts = [head, *(index for index in range(head + 1, len(prompt)) if prompt[index]["role"] == "user")]
    first = bisect_left(starts[:-1], True, key=lambda start: size(prompt[:head] + prompt[start:]) <= room)
    return prompt[:head] + prompt[starts[first] :]


def without_first_words(prompt: list[Message], size: Size, room: int, least: int, renderer: Renderer) -> list[Message]:
    """The longest user or tool turn loses its start until the prompt fits in `room`, but keeps `least` tokens."""
    said = [index for index, each in enumerate(prompt) if each["role"] in ("user", "tool")]
    if not said:
        return prompt
    index = max(said, key=lambda index: len(prompt[index]["content"]))
    text = prompt[index]["content"]

    def cut(start: int) -> list[Message]:
        return [*prompt[:index], prompt[index] | {"content": text[start:]}, *prompt[index + 1 :]]

    starts = renderer.token_starts(text)
    starts = starts[: max(len(starts) - least, 0) + 1]
    return cut(starts[bisect_left(starts[:-1], True, key=lambda start: size(cut(start)) <= room)])


def without_first_tokens(tokens: Tokens, room: int, bos: int | None) -> Tokens:
    """For a prompt in plain text, which keeps its BOS."""
    prompt, room = tokens.prompt, min(len(tokens.prompt), room)
    head = prompt[:1] if prompt[0] == bos and room > 1 else []
    return tokens._replace(prompt=head + prompt[len(prompt) - room + len(head) :])


def without_last_tokens(tokens: Tokens, limit: int) -> Tokens:
    """Each completion up to its last trained token within `limit`. That may leave nothing of one."""
    masks = [mask[: limit - len(tokens.prompt)] for mask in tokens.trained]
    masks = [mask[: len(mask) - mask[::-1].index(True)] if any(mask) else [] for mask in masks]
    return Tokens(tokens.prompt, [ids[: len(mask)] for ids, mask in zip(tokens.completions, masks, strict=True)], masks)


def windows(document: Tokens, limit: int, bos: int | None) -> Iterator[Tokens]:
    """Rows that train each token once. Each starts with the token before it, after BOS if the text has one."""
    ids, start = document.prompt + document.completions[0], 1
    head = ids[:1] if ids[0] == bos and limit > 2 else []
    while start < len(ids):
        prompt = head * (start > 1) + [ids[start - 1]]
        part = ids[start : start + limit - len(prompt)]
        yield Tokens(prompt, [part], [[True] * len(part)])
        start += len(part)
