"""`Example`, a tokenised row, and `Batch`, the rows of one step with their micro-batches."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from heapq import heappop, heappush
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minirl.chat.messages import Content


class Fork(NamedTuple):
    """From `start` on, a completion's tokens follow `context`, and not what stands before them."""

    start: int
    context: list[int]


@dataclass(frozen=True)
class Example:
    """A prompt of at least one token, and its completions of at least one token each.

    Derive one example from another with `dataclasses.replace`, so that no field is left behind.
    """

    prompt: list[int]
    completions: list[list[int]] = field(default_factory=list)
    # For each completion, which of its tokens count, as a user's later turns do not. None: all.
    trained: list[list[bool]] | None = None
    label: bool | None = None
    # The prompt before it was tokenised, and the row's other columns.
    source: Content = ""
    columns: dict[str, Any] = field(default_factory=dict)
    # For a row that is only a prompt, the options with which it was rendered.
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    # For each completion, where an agent rewrote its history. None: nowhere.
    forks: list[list[Fork]] | None = None


class Segment(NamedTuple):
    """A completion's tokens from `start` up to `stop`, which the model saw after `prompt + lead`.

    `prompt` is the example's own wherever the context begins with that, so that it can be shared.
    """

    prompt: list[int]
    lead: list[int]
    start: int
    stop: int

    @property
    def own_length(self) -> int:
        """The number of tokens after the prompt."""
        return len(self.lead) + self.stop - self.start


def segments(example: Example, number: int) -> list[Segment]:
    """Return one of the example's completions, cut at its forks. Without any, it is one segment."""
    prompt = example.prompt
    length = len(example.completions[number])
    if not example.forks:
        return [Segment(prompt, [], 0, length)]
    forks = [Fork(0, prompt), *example.forks[number], Fork(length, [])]
    found = []
    for (start, context), (stop, _) in pairwise(forks):
        if start == stop:
            continue
        if context[: len(prompt)] == prompt:
            found.append(Segment(prompt, context[len(prompt) :], start, stop))
        else:
            found.append(Segment(context, [], start, stop))
    return found


def trained_masks(example: Example) -> list[list[bool]]:
    """Return which tokens count in each completion, also where `example.trained` is None."""
    return example.trained or [[True] * len(completion) for completion in example.completions]


def slice_completions(example: Example, start: int, stop: int) -> Example:
    """Return the example with only its completions from `start` up to `stop`."""
    trained = example.trained and example.trained[start:stop]
    forks = example.forks and example.forks[start:stop]
    return replace(example, completions=example.completions[start:stop], trained=trained, forks=forks)


def to_device(values: Any, device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """Return numbers from the host as a tensor on `device`."""
    tensor = torch.as_tensor(values, dtype=dtype, device="cpu")
    if device.type == "cuda":
        # Only a copy from pinned memory lets the host go on without waiting for the GPU.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


# A row, or some of its completions, with those completions' numbers in the whole batch.
_Piece = tuple[Example, range]


class Batch:
    """Rows with N completions in all, numbered row by row.

    A per-completion tensor is [N]. A per-token tensor is [N, T], indexed by the token it scores,
    and 0 outside `mask`. A part of a batch keeps the whole's T, so `x[part.index]` is the part's
    share of either kind.
    """

    def __init__(self, examples: Sequence[Example], device: torch.device | str = "cpu") -> None:
        self.examples = list(examples)
        self.device = torch.device(device)
        self._numbers: list[range] = []  # of each row's completions
        lengths: list[int] = []
        for example in self.examples:
            start = len(lengths)
            lengths.extend(map(len, example.completions))
            self._numbers.append(range(start, len(lengths)))
        self.width = max(lengths, default=0)

    def __len__(self) -> int:
        return len(self.examples)

    @cached_property
    def index(self) -> Tensor:
        """[N]: each completion's number in the whole batch."""
        index: list[int] = []
        for numbers in self._numbers:
            index.extend(numbers)
        return self.tensor(index, torch.long)

    @cached_property
    def mask(self) -> Tensor:
        """[N, T]: the tokens that count."""
        padded = []
        for example in self.examples:
            for mask in trained_masks(example):
                padding = [False] * (self.width - len(mask))
                padded.append([*mask, *padding])
        return self.tensor(padded, torch.bool).reshape(len(padded), self.width)

    @cached_property
    def lengths(self) -> Tensor:
        """[N]: how many tokens count."""
        return self.mask.sum(1)

    @cached_property
    def ends(self) -> Tensor:
        """[N, T]: the last token that counts in each completion, or in each of its segments."""
        ends = torch.zeros(len(self.index), self.width, dtype=torch.bool, device="cpu")
        row = 0
        for example in self.examples:
            for number, mask in enumerate(trained_masks(example)):
                for segment in segments(example, number):
                    counted = [t for t in range(segment.start, segment.stop) if mask[t]]
                    if counted:
                        ends[row, counted[-1]] = True
                row += 1
        return self.tensor(ends, torch.bool)

    @cached_property
    def labels(self) -> Tensor:
        """[N]: whether each completion is desirable. For `labelled` rows."""
        return self.tensor([example.label for example in self.examples], torch.bool)

    def tensor(self, values: Any, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return numbers from the host as a tensor on the batch's device."""
        return to_device(values, self.device, dtype)

    def tokens(self, *, padded: bool = False) -> int:
        """Return how many tokens a forward pass over the batch holds."""
        return _cost(self.examples, padded)

    def rows(self, rows: Iterable[int]) -> "Batch":
        """Return the part of the batch that holds these rows."""
        return self._part([(self.examples[row], self._numbers[row]) for row in rows])

    def split(self, tokens: int, *, whole_rows: bool, padded: bool, group_limit: int = 0) -> list["Batch"]:
        """Return micro-batches of at most `tokens` tokens, longest first.

        Without `whole_rows`, a row that is longer than both `tokens` and `group_limit` is cut
        between its completions. What is too long and cannot be cut runs alone. With `padded`,
        tokens are counted as a padded batch holds them.
        """
        pieces: list[_Piece] = []
        for example, numbers in zip(self.examples, self._numbers, strict=True):
            if whole_rows:
                pieces.append((example, numbers))
            else:
                pieces += _cut_row(example, numbers, max(tokens, group_limit), padded)
        pieces.sort(key=lambda piece: -_cost([piece[0]], padded))

        group = _group_neighbours if padded else _group_first_fit
        return [self._part(part) for part in group(pieces, tokens)]

    def _part(self, pieces: list[_Piece]) -> "Batch":
        part = Batch([example for example, _ in pieces], self.device)
        part.width = self.width
        part._numbers = [numbers for _, numbers in pieces]
        return part


def _cost(examples: list[Example], padded: bool) -> int:
    """Return the number of tokens in a forward pass over `examples`.

    Packed, a prompt is there once for all its completions. Padded, each segment has a row of its
    own with a copy of the prompt, and every row is as long as the longest.
    """
    packed = 0
    lengths = []
    for example in examples:
        packed += len(example.prompt)
        for number in range(len(example.completions)):
            for segment in segments(example, number):
                lengths.append(len(segment.prompt) + segment.own_length)
                packed += segment.own_length if segment.prompt is example.prompt else lengths[-1]
    return len(lengths) * max(lengths, default=0) if padded else packed


def _cut_row(example: Example, numbers: range, limit: int, padded: bool) -> list[_Piece]:
    """Return a row as runs of completions that fit in `limit` tokens, each with at least one."""
    pieces = []
    start = 0
    for index in range(1, len(numbers)):
        with_next = slice_completions(example, start, index + 1)
        if _cost([with_next], padded) > limit:
            pieces.append((slice_completions(example, start, index), numbers[start:index]))
            start = index
    pieces.append((slice_completions(example, start, len(numbers)), numbers[start:]))
    return pieces


def _group_neighbours(pieces: list[_Piece], tokens: int) -> list[list[_Piece]]:
    """Return sorted pieces grouped in order, so that a row is padded to rows of like length."""
    groups: list[list[_Piece]] = []
    for piece in pieces:
        last_group = groups[-1] if groups else []
        together = [example for example, _ in [*last_group, piece]]
        if last_group and _cost(together, padded=True) <= tokens:
            last_group.append(piece)
        else:
            groups.append([piece])
    return groups


def _group_first_fit(pieces: list[_Piece], tokens: int) -> list[list[_Piece]]:
    """Return the pieces grouped so that each is in the first group that had room for it.

    The pieces come longest first, so a group with room for one has room for every later one, until
    it is added to. Two heaps make use of that, where a scan of all groups would be quadratic.
    """
    groups: list[list[_Piece]] = []
    too_full: list[tuple[int, int]] = []  # (tokens held, group's index), the emptiest on top
    with_room: list[tuple[int, int]] = []  # (group's index, tokens held), the earliest on top
    for piece in pieces:
        size = _cost([piece[0]], padded=False)
        while too_full and too_full[0][0] + size <= tokens:
            held, index = heappop(too_full)
            heappush(with_room, (index, held))
        if not with_room:
            with_room.append((len(groups), 0))
            groups.append([])
        index, held = heappop(with_room)
        groups[index].append(piece)
        heappush(too_full, (held + size, index))
    return groups
