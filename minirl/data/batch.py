"""Prompts with their completions, and the ways to cut them up."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from heapq import heappop, heappush
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from minirl.chat.messages import Content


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


_Piece = tuple[Example, range]  # some of a row's completions, and their numbers


class Batch:
    """Rows with N completions in all, numbered row by row.

    A per-completion tensor is [N]. A per-token tensor is [N, T], indexed by the token it scores, and 0 outside
    `mask`. A part of a batch keeps the whole's T, so `x[part.index]` is the part's share of either kind.
    """

    def __init__(self, examples: Sequence[Example], device: torch.device | str = "cpu") -> None:
        self.examples = list(examples)
        self.device = torch.device(device)
        self.width = max((len(c) for e in self.examples for c in e.completions), default=0)
        edges = accumulate((len(e.completions) for e in self.examples), initial=0)
        self._numbers = [range(start, stop) for start, stop in pairwise(edges)]

    def __len__(self) -> int:
        return len(self.examples)

    @cached_property
    def index(self) -> Tensor:
        """[N]: each completion's number in the whole batch."""
        return self.tensor([n for numbers in self._numbers for n in numbers], torch.long)

    @cached_property
    def mask(self) -> Tensor:
        """[N, T]: the tokens that count."""
        flags = [
            [*(e.trained[i] if e.trained else [True] * len(c)), *[False] * (self.width - len(c))]
            for e in self.examples
            for i, c in enumerate(e.completions)
        ]
        return self.tensor(flags, torch.bool).reshape(len(flags), self.width)

    @cached_property
    def lengths(self) -> Tensor:
        """[N]: how many tokens count."""
        return self.mask.sum(1)

    @cached_property
    def labels(self) -> Tensor:
        """[N]: whether each completion is desirable. For `labelled` rows."""
        return self.tensor([e.label for e in self.examples], torch.bool)

    def tensor(self, values: Any, dtype: torch.dtype = torch.float32) -> Tensor:
        """Numbers from the host, on the batch's device."""
        return to_device(values, self.device, dtype)

    def _part(self, pieces: Iterable[_Piece]) -> "Batch":
        pieces = list(pieces)
        part = Batch([example for example, _ in pieces], self.device)
        part.width, part._numbers = self.width, [numbers for _, numbers in pieces]
        return part

    def rows(self, rows: Iterable[int]) -> "Batch":
        """The part that holds these rows."""
        return self._part((self.examples[row], self._numbers[row]) for row in rows)

    def split(self, tokens: int, *, whole_rows: bool, padded: bool, group_limit: int = 0) -> list["Batch"]:
        """Parts of at most `tokens` tokens, longest first. What is longer and cannot be cut runs alone.

        Without `whole_rows`, a row that is longer than both `tokens` and `group_limit` is cut between its completions.
        With `padded`, tokens are counted as a padded batch holds them.
        """
        pieces = []
        for example, numbers in zip(self.examples, self._numbers, strict=True):
            start = 0
            for stop in range(2, 0 if whole_rows else len(numbers) + 1):
                if _cost([_cut(example, start, stop)], padded) > max(tokens, group_limit):
                    pieces.append((_cut(example, start, stop - 1), numbers[start : stop - 1]))
                    start = stop - 1
            pieces.append((_cut(example, start, len(numbers)), numbers[start:]))
        pieces.sort(key=lambda piece: -_cost([piece[0]], padded))
        return [self._part(part) for part in (_neighbours if padded else _first_fit)(pieces, tokens)]

    def tokens(self, *, padded: bool = False) -> int:
        """How many tokens a forward pass holds."""
        return _cost(self.examples, padded)


def to_device(values: Any, device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """Numbers from the host as a tensor, without waiting for a GPU to catch up."""
    tensor = torch.as_tensor(values, dtype=dtype, device="cpu")
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def _cut(example: Example, start: int, stop: int) -> Example:
    trained = example.trained and example.trained[start:stop]
    return replace(example, completions=example.completions[start:stop], trained=trained)


def _neighbours(pieces: list[_Piece], tokens: int) -> list[list[_Piece]]:
    """In order, so that a padded row lies beside rows of like length."""
    parts: list[list[_Piece]] = []
    for piece in pieces:
        if parts and _cost([example for example, _ in [*parts[-1], piece]], padded=True) <= tokens:
            parts[-1].append(piece)
        else:
            parts.append([piece])
    return parts


def _first_fit(pieces: list[_Piece], tokens: int) -> list[list[_Piece]]:
    """Each into the first part that has room. The pieces come longest first."""
    parts: list[list[_Piece]] = []
    tight: list[tuple[int, int]] = []  # a heap of (tokens held, place)
    roomy: list[tuple[int, int]] = []  # a heap of (place, tokens held), where this piece and all later ones fit
    for piece in pieces:
        size = _cost([piece[0]], padded=False)
        while tight and tight[0][0] + size <= tokens:
            heappush(roomy, heappop(tight)[::-1])
        place, held = heappop(roomy) if roomy else (len(parts), 0)
        if place == len(parts):
            parts.append([])
        parts[place].append(piece)
        heappush(tight, (held + size, place))
    return parts


def _cost(examples: list[Example], padded: bool) -> int:
    if not padded:
        return sum(len(e.prompt) + sum(map(len, e.completions)) for e in examples)
    lengths = [len(e.prompt) + len(c) for e in examples for c in e.completions]
    return len(lengths) * max(lengths, default=0)
