"""From a source's rows to examples that fit, with an account of every row that was changed or left out."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any, NamedTuple

from minirl.chat.format import ChatFormat, Tokens
from minirl.chat.messages import (
    SYSTEM,
    Content,
    Message,
    calls_of,
    is_prefill,
    is_reply,
    joined,
    parsed_arguments,
    transcript,
    turn,
)
from minirl.config.settings import DataSettings, RowKind
from minirl.data.batch import Example
from minirl.data.layouts import Row, column_names, normalise, without_class_label
from minirl.data.readers import Record
from minirl.data.sources import DataSource
from minirl.errors import InputError
from minirl.text import check_limits


@dataclass
class RowCounts:
    """Source rows by what became of them. It is cached as JSON, so all its keys are strings."""

    layout: str = ""
    read: int = 0
    reasons: dict[str, int] = field(default_factory=dict)
    first: dict[str, int] = field(default_factory=dict)  # each reason's first row
    sizes: dict[str, dict[str, int]] = field(default_factory=dict)  # histograms of lengths before truncation
    cut: int = 0  # tokens of running text that were truncated or dropped
    unshown: int = 0  # rows that were dropped since the chat template leaves a part of them out
    added: list[int] = field(default_factory=list)  # the tokenizer's added tokens that the rows hold
    largest: int = 0  # the highest id in them
    calls: bool = False  # whether any row has a tool call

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
        if self.cut:
            total = sum(int(size) * count for size, count in self.sizes["together"].items())
            share = f"{self.cut:,} of the text's {total:,} tokens ({self.cut / total:.0%})"
            return [*lines, f"  {share} are cut. data.overlong=auto keeps them all"]
        long = any(reason.endswith(" tokens") or "truncat" in reason for reason in self.reasons)
        return lines + ["  a higher data.max_length keeps more, up to the model's context"] * long


Size = Callable[[list[Message]], int]  # a prompt's tokens


def without_old_turns(prompt: list[Message], size: Size, room: int) -> list[Message]:
    """The system turn and the latest exchanges that fit in `room`, but at least one."""
    head = next((index for index, each in enumerate(prompt) if each["role"] not in SYSTEM), len(prompt))
    starts = [head, *(index for index in range(head + 1, len(prompt)) if prompt[index]["role"] == "user")]
    first = bisect_left(starts[:-1], True, key=lambda start: size(prompt[:head] + prompt[start:]) <= room)
    return prompt[:head] + prompt[starts[first] :]


def without_first_words(prompt: list[Message], size: Size, room: int, least: int, chat: ChatFormat) -> list[Message]:
    """The longest user or tool turn loses its start until the prompt fits in `room`, but keeps `least` tokens."""
    said = [index for index, each in enumerate(prompt) if each["role"] in ("user", "tool")]
    if not said:
        return prompt
    index = max(said, key=lambda index: len(prompt[index]["content"]))
    text = prompt[index]["content"]

    def cut(start: int) -> list[Message]:
        return [*prompt[:index], prompt[index] | {"content": text[start:]}, *prompt[index + 1 :]]

    starts = chat.token_starts(text)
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


_FIRST_ROWS = 100  # that show what a column holds
# What a chat template may leave out of a row that still teaches what it was meant to.
_DISPENSABLE = re.compile(r"tools|the text beside a call|.*reasoning|the option .*")


class Prepared(NamedTuple):
    example: Example
    origin: int  # the source row's number
    split_key: Content  # rows that share it stay on one side of an evaluation split
    question: str  # the prompt's words, by which a held-out row is known to be trained on
    fingerprinted: Example | None = None  # what the data's fingerprint takes in the place of `example`


def trained_on(example: Example) -> dict[str, Any]:
    return {name: getattr(example, name) for name in ("prompt", "completions", "trained", "label")}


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
    records = islice(source.records(column_names(settings), settings.encoding), settings.limit)
    if kind == "completions" and (settings.columns or settings.prompt_template is not None):
        first = list(islice(records, _FIRST_ROWS))
        settings = without_class_label([record.values for record in first], settings)
        return normalised(chain(first, records), kind, settings)
    return normalised(records, kind, settings)


def normalised(
    records: Iterable[Record], kind: RowKind, settings: DataSettings, *, strict: bool = True, format_2: bool = False
) -> Iterator[tuple[str, Row]]:
    layout = None
    for record in records:
        with _at(record.where):
            check_limits(record.values)
            if strict and record.refusal:
                raise InputError(record.refusal)
            row = normalise(record.values, kind, settings, format_2=format_2)
            row.refusal = row.refusal or record.refusal
            if strict and row.refusal:
                raise InputError(row.refusal)
            # Otherwise a row that lacks its prompt would pass as a pair whose prompt is implicit.
            if row.layout != (layout := layout or row.layout):
                advice = ". Set data.as_chat=true" * (row.layout.partition(",")[0] == layout.partition(",")[0])
                raise InputError(f"the row's layout is ({row.layout}), but earlier rows have ({layout}){advice}")
        row.notes += record.notes
        yield record.where, row


@dataclass
class Preparer:
    settings: DataSettings
    kind: RowKind
    chat: ChatFormat
    max_length: int
    reserve: int
    counts: RowCounts = field(default_factory=RowCounts)

    def rows(self, source: DataSource) -> Iterator[tuple[str, Row]]:
        return read_rows(source, self.kind, self.settings)

    def examples(self, source: DataSource) -> Iterator[Prepared]:
        added: set[int] = set()
        for where, row in self.rows(source):
            self.counts.read += 1
            self.counts.layout = row.layout
            with _at(where):
                prepared = self.prepare(row)
            for example, *_ in prepared:
                ids = set(chain(example.prompt, *example.completions))
                added |= ids & self.chat.added
                self.counts.largest = max(self.counts.largest, *ids)
            yield from prepared
        self.counts.added = sorted(added)

    def prepare(self, row: Row) -> list[Prepared]:
        try:
            row = self._for_template(row)
            tokens = self._tokenise(row)
            lost = self._omitted(row)
            self._require_whole(lost)
            self.counts.measure(tokens)
            pieces = self._fit(row, tokens)
        except _Dropped as reason:
            self.counts.add(f"dropped: {reason}")
            return []
        for note in self._notes(row) + [f"with {what} that the chat template leaves out" for what in lost]:
            self.counts.add(note)
        split_key = row.prompt or (row.replies[0] if row.replies else "")
        keys = self.counts.read, split_key, self._question(split_key)
        return [Prepared(each, *keys) for piece in pieces for each in self._examples(row, piece)]

    def _for_template(self, row: Row) -> Row:
        if self.settings.special_tokens == "auto" and any(map(self.chat.is_rendered, [row.prompt, *row.replies])):
            raise InputError(
                "a chat template has rendered this text already. Set data.special_tokens=tokens to read its markup as "
                "tokens, or data.special_tokens=text to train on it as plain text"
            )
        if isinstance(row.prompt, str):
            return row
        renamed = self.chat.with_reasoning_renamed
        replies = [list(map(renamed, reply)) for reply in row.replies]
        return replace(row, prompt=list(map(renamed, row.prompt)), replies=replies)

    def _omitted(self, row: Row) -> list[str]:
        """Return what the chat template leaves out of the row."""
        if isinstance(row.prompt, str):
            return []
        sides = [joined(row.prompt, side) for side in row.replies or [[]]]
        return list(dict.fromkeys(what for side in sides for what in self.chat.omits(side, row.options)))

    def _require_whole(self, lost: list[str]) -> None:
        if needed := [what for what in lost if not _DISPENSABLE.fullmatch(what)]:
            self.counts.unshown += 1
            raise _Dropped(f"the chat template leaves out {' and '.join(needed)}")

    def _question(self, prompt: Content) -> str:
        """Return the same for a prompt as plain text and as a turn, whatever its spacing and `data.system`."""
        if isinstance(prompt, list):
            prompt = transcript([each for each in prompt if each != turn("system", self.settings.system or "")])
        return " ".join(prompt.removeprefix("user: ").split())

    def _tokenise(self, row: Row) -> Tokens:
        if self.kind == "prompts":
            if row.prompt == []:
                raise _Dropped("no turn before the reply")
            row.replies = []
            return Tokens(self.chat.prompt(row.prompt, **row.options), [], [])
        if self.kind == "completions":
            if row.label is False:
                raise _Dropped("labelled undesirable")
            row.replies = row.replies[:1]
            if row.document:
                return self.chat.document(row.replies[0])
        if any(isinstance(reply, list) and not any(map(is_reply, reply)) for reply in row.replies):
            raise _Dropped("no assistant turn to train on")
        tokens = self.chat.supervised(row.prompt, row.replies, row.options)
        if _identical(tokens):
            self._require_whole(self._omitted(row))  # that may be why
            raise _Dropped("chosen and rejected are identical")
        return tokens

    def _longest(self, tokens: Tokens) -> int:
        return max(map(len, tokens.completions), default=self.reserve)

    def _fit(self, row: Row, tokens: Tokens) -> list[Tokens]:
        limit, longest, overlong = self.max_length, self._longest(tokens), self.settings.overlong
        size = len(tokens.prompt) + longest
        if size <= limit:
            return [tokens]
        if overlong == "error":
            raise InputError(
                f"{len(tokens.prompt):,} tokens of prompt and {longest:,} of completion are more than the limit of "
                f"{limit:,}. Raise data.max_length, or set data.overlong to truncate, split or drop"
            )
        if row.document and self.kind == "completions":
            if overlong in ("auto", "split"):
                self.counts.add("split into several rows")
                return list(windows(tokens, limit, self.chat.bos))
            self.counts.cut += size if overlong == "drop" else size - limit
        if not self.settings.truncates:
            raise _Dropped(f"longer than {limit:,} tokens")

        # A completion cut short still teaches something; one without its question does not.
        share = min(max(limit // 4, 2), limit - 1) if tokens.completions else 0
        short, lost = self._shorten(row, tokens, max(limit - longest, share), share)
        cut = without_last_tokens(short, limit)
        if not all(cut.completions):
            raise _Dropped("no trained token is left after truncation")
        if _identical(cut):
            raise _Dropped("chosen and rejected are identical after truncation")
        lost += ["the completion's end"] * (cut.completions != short.completions)
        self.counts.add(f"truncated: {' and '.join(lost)}")
        return [cut]

    def _shorten(self, row: Row, tokens: Tokens, room: int, share: int) -> tuple[Tokens, list[str]]:
        """With a prompt that is nearer to `room` tokens, and what it lost. Its own words keep `share` tokens."""
        if isinstance(row.prompt, str) or len(tokens.prompt) <= room:
            return self._shorten_text(tokens, room)

        def size(prompt: list[Message]) -> int:
            return len(self.chat.prompt(prompt, **row.options))

        if not row.prompt:
            return tokens, []
        room -= len(tokens.prompt) - size(row.prompt)  # a template may open this reply otherwise than a sampled one
        recent = without_old_turns(row.prompt, size, room)
        if size(recent) >= self.max_length:
            raise _Dropped(f"the prompt alone fills {self.max_length:,} tokens")
        prompt = without_first_words(recent, size, room, max(share, 1), self.chat)
        short = self._tokenise(replace(row, prompt=prompt))
        if len(short.prompt) + (1 if short.completions else self.reserve) > self.max_length:
            raise _Dropped(f"the system turn and the template's markup leave no room within {self.max_length:,} tokens")
        return short, ["the oldest turns"] * (recent != row.prompt) + ["the start of a turn"] * (prompt != recent)

    def _shorten_text(self, tokens: Tokens, room: int) -> tuple[Tokens, list[str]]:
        if len(tokens.prompt) >= self.max_length:
            raise _Dropped(f"the prompt alone fills {self.max_length:,} tokens")
        lost = ["the prompt's start"] * (room < len(tokens.prompt))
        return without_first_tokens(tokens, room, self.chat.bos), lost

    def _notes(self, row: Row) -> list[str]:
        """What is trained on as it stands, but may not be what the user meant."""
        notes = list(row.notes)
        asked = [row.prompt] if isinstance(row.prompt, str) else [each["content"] for each in row.prompt[-1:]]
        if not any(asked) and not row.document:
            notes.append("with an empty prompt")
        continued = isinstance(row.prompt, str) or is_prefill(row.prompt)
        if self.kind == "prompts" and continued and asked[0].endswith(" "):
            notes.append("with a prompt that ends in a space, which most models continue badly")
        if any(map(_is_empty, row.replies)):
            notes.append("with an empty reply")
        if any(map(self.chat.spells_special, [row.prompt, *row.replies])):
            notes.append("with a special token's spelling, kept as text. data.special_tokens=tokens reads it as one")
        if isinstance(row.prompt, list):
            sides = [joined(row.prompt, side) for side in row.replies or [[]]]
            for name in self.chat.options_taken_as_true(row.options):
                notes.append(f"with {name}={row.options[name]!r}, which the chat template takes as true. Write false")
            self.counts.calls |= any(calls_of(each) for side in sides for each in side)
            arguments = (call.get("arguments") for side in sides for each in side for call in calls_of(each))
            if any(isinstance(given, str) and parsed_arguments(given) is None for given in arguments):
                notes.append("with tool arguments that are no JSON object, given to the template as text")
        return notes

    def _examples(self, row: Row, tokens: Tokens) -> Iterator[Example]:
        def example(sides: slice, label: bool | None) -> Example:
            masks = tokens.trained[sides]
            trained = None if all(map(all, masks)) else masks
            options = row.options if self.kind == "prompts" else {}
            return Example(tokens.prompt, tokens.completions[sides], trained, label, row.prompt, row.columns, options)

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
    return any(is_reply(each) and not each["content"].strip() and not calls_of(each) for each in reply)
