"""From a source's rows to examples that fit, with an account of every row that was changed or left out."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from minirl.config.settings import DataSettings
from minirl.core.errors import InputError
from minirl.core.example import Content, Example, RowKind
from minirl.data.columns import Row, column_names, normalise
from minirl.data.records import check_limits
from minirl.data.rendering import Renderer, Tokens, is_reply
from minirl.data.sources import DataSource


@dataclass
class RowCounts:
    """Source rows by what became of them. It is cached as JSON, so all its keys are strings."""

    layout: str = ""
    read: int = 0
    reasons: dict[str, int] = field(default_factory=dict)
    first: dict[str, int] = field(default_factory=dict)  # each reason's first row
    sizes: dict[str, dict[str, int]] = field(default_factory=dict)  # histograms of lengths before truncation

    def add(self, reason: str) -> None:
        self.reasons[reason] = self.reasons.get(reason, 0) + 1
        self.first.setdefault(reason, self.read)

    def measure(self, tokens: Tokens) -> None:
        lengths = [len(completion) for completion in tokens.completions]
        sizes = {"prompt": len(tokens.prompt)}
        if lengths:
            sizes |= {"completion": max(lengths), "together": len(tokens.prompt) + max(lengths)}
        if len(lengths) == 2:
            sizes["difference"] = lengths[0] - lengths[1]
        for name, size in sizes.items():
            histogram = self.sizes.setdefault(name, {})
            histogram[str(size)] = histogram.get(str(size), 0) + 1

    def lines(self) -> list[str]:
        lines = [
            f"  {self.reasons[reason]:,} {reason} (first: row {row})" for reason, row in sorted(self.first.items())
        ]
        long = any(reason.endswith(" tokens") or "truncat" in reason for reason in self.reasons)
        return lines + ["  a higher data.max_length keeps more, up to the model's context"] * long


class Prepared(NamedTuple):
    example: Example
    origin: int  # the source row's number
    split_key: Content  # rows that share it stay on one side of an evaluation split


class _Dropped(Exception):
    """A row has nothing to train on, for the reason given."""


@contextmanager
def _at(where: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from error


def read_rows(source: DataSource, kind: RowKind, settings: DataSettings) -> Iterator[tuple[str, Row]]:
    """The source's first `settings.limit` rows in normal form, each with its place."""
    layout = None
    for record in islice(source.records(column_names(settings), settings.encoding), settings.limit):
        with _at(record.where):
            check_limits(record.values)
            row = normalise(record.values, kind, settings)
            # Otherwise a row that lacks its prompt would pass as a pair whose prompt is implicit.
            if row.layout != (layout := layout or row.layout):
                raise InputError(f"the row's layout is ({row.layout}), but earlier rows have ({layout})")
        row.notes += record.notes
        yield record.where, row


@dataclass
class Preparer:
    settings: DataSettings
    kind: RowKind
    renderer: Renderer
    max_length: int
    reserve: int
    counts: RowCounts = field(default_factory=RowCounts)

    def examples(self, source: DataSource) -> Iterator[Prepared]:
        for where, row in read_rows(source, self.kind, self.settings):
            self.counts.read += 1
            self.counts.layout = row.layout
            try:
                with _at(where):
                    tokens = self._tokenise(row)
                    self.counts.measure(tokens)
                    tokens = self._fit(tokens)
                    notes = self._notes(row)
            except _Dropped as reason:
                self.counts.add(f"dropped: {reason}")
                continue
            for note in notes:
                self.counts.add(note)
            split_key = row.prompt or (row.replies[0] if row.replies else "")
            for example in self._examples(row, tokens):
                yield Prepared(example, self.counts.read, split_key)

    def _tokenise(self, row: Row) -> Tokens:
        if self.kind == "prompts":
            if row.prompt == []:
                raise _Dropped("no turn before the reply")
            row.replies = []
            return Tokens(self.renderer.prompt(row.prompt, **row.options), [], [])
        if self.kind == "completions":
            if row.label is False:
                raise _Dropped("labelled undesirable")
            row.replies = row.replies[:1]
            if row.document:
                return self.renderer.document(row.replies[0])
        if any(isinstance(reply, list) and not any(map(is_reply, reply)) for reply in row.replies):
            raise _Dropped("no assistant turn to train on")
        tokens = self.renderer.tokens(row.prompt, row.replies, row.options)
        if _identical(tokens):
            raise _Dropped("chosen and rejected are identical")
        return tokens

    def _fit(self, tokens: Tokens) -> Tokens:
        prompt, limit = tokens.prompt, self.max_length
        longest = max(map(len, tokens.completions), default=self.reserve)
        if len(prompt) + longest <= limit:
            return tokens
        if self.settings.overlong == "error":
            raise InputError(
                f"{len(prompt):,} tokens of prompt and {longest:,} of completion are more than the limit of {limit:,}. "
                "Raise data.max_length, or set data.overlong to truncate or drop"
            )
        if self.settings.overlong == "drop":
            raise _Dropped(f"longer than {limit:,} tokens")
        if len(prompt) >= limit:
            raise _Dropped(f"the prompt alone fills {limit:,} tokens")

        # A completion cut short still teaches something; one without its question does not.
        share = min(max(limit // 4, 2), limit - 1) if tokens.completions else 0
        room = min(len(prompt), max(limit - longest, share))
        head = prompt[:1] if prompt[0] == self.renderer.bos and room > 1 else []
        masks = [mask[: limit - room] for mask in tokens.trained]
        if not all(map(any, masks)):
            raise _Dropped("no trained token is left after truncation")
        masks = [mask[: len(mask) - mask[::-1].index(True)] for mask in masks]
        completions = [ids[: len(mask)] for ids, mask in zip(tokens.completions, masks, strict=True)]
        cut = Tokens(head + prompt[len(prompt) - room + len(head) :], completions, masks)
        if _identical(cut):
            raise _Dropped("chosen and rejected are identical after truncation")
        parts = {"the prompt's start": room < len(prompt), "the completion's end": longest > limit - room}
        self.counts.add(f"truncated: {' and '.join(part for part, lost in parts.items() if lost)}")
        return cut

    def _notes(self, row: Row) -> list[str]:
        """What is trained on as it stands, but may not be what the user meant."""
        notes = list(row.notes)
        asked = [row.prompt] if isinstance(row.prompt, str) else [each["content"] for each in row.prompt[-1:]]
        if not any(asked) and not row.document:
            notes.append("with an empty prompt")
        if self.kind == "prompts" and row.prompt[-1:] == " ":
            notes.append("with a prompt that ends in a space, which most models continue badly")
        if any(map(_is_empty, row.replies)):
            notes.append("with an empty reply")
        if any(map(self.renderer.spells_special, [row.prompt, *row.replies])):
            notes.append("with a special token's spelling, kept as text")
        if isinstance(row.prompt, list):
            sides = row.replies or [[]]
            lost = dict.fromkeys(what for side in sides for what in self.renderer.omits(row.prompt + side, row.options))
            notes += [f"with {what} that the chat template leaves out" for what in lost]
        return notes

    def _examples(self, row: Row, tokens: Tokens) -> Iterator[Example]:
        def example(sides: slice, label: bool | None) -> Example:
            masks = tokens.trained[sides]
            trained = None if all(map(all, masks)) else masks
            return Example(tokens.prompt, tokens.completions[sides], trained, label, row.prompt, row.columns)

        if self.kind == "labelled" and len(tokens.completions) == 2:
            yield example(slice(0, 1), True)
            yield example(slice(1, 2), False)
        else:
            yield example(slice(None), row.label if self.kind == "labelled" else None)


def _identical(tokens: Tokens) -> bool:
    return len(tokens.completions) == 2 and tokens.completions[0] == tokens.completions[1]


def _is_empty(reply: Content) -> bool:
    if isinstance(reply, str):
        return not reply.strip()
    return any(is_reply(each) and not each["content"].strip() and "tool_calls" not in each for each in reply)
