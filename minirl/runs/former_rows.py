"""Reads the data of a run that began in format 1 or 2, both of which read some rows wrongly.

Such a run's fingerprint, its order of rows and its held-out split rest on that reading, so it is
kept here, as subclasses of `Preparer` for `load_splits`. A run of format 2 goes on as it was. One
of format 1 keeps the rows that it had, and each is trained on as format 2 reads it.
"""

import gzip
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import charset_normalizer

from minirl.chat.format import ChatFormat, Side
from minirl.chat.messages import Message, is_reply, shared_length, without_nulls
from minirl.chat.template import MARK, PROBE, Template
from minirl.data.batch import Example
from minirl.data.cache import TRAINED_FIELDS, RowCounts, TableRow
from minirl.data.columns import Columns
from minirl.data.layouts import Row
from minirl.data.prepare import Preparer
from minirl.data.readers import SEVERAL_LISTS
from minirl.data.sources import DataSource, parse_records
from minirl.errors import InputError

# Format 2


def _find_encoding(path: Path) -> str:
    """Return a file's encoding as formats 1 and 2 guessed it."""
    content = path.read_bytes()
    if content.startswith(b"\x1f\x8b"):
        content = gzip.decompress(content)
    matches = charset_normalizer.from_bytes(
        content,
        cp_isolation=["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"],
        steps=1,
        chunk_size=4096,
        preemptive_behaviour=False,
    )
    best = matches.best()
    return best.encoding if best else "utf-8"


class _Format2Columns(Columns):
    reads_images = False
    keeps_unrepeated_prompt = False

    def is_template_field(self, name: str) -> bool:
        """Format 2 left `{x.y}` in the prompt as text."""
        return "." not in name

    def translate_dialects(self) -> None:
        """Format 2 knew no dialects."""

    def needing_chat(self) -> list[str]:
        """Format 2 ignored `system` and `tools` beside plain text."""
        return []


class Format2Preparer(Preparer):
    """Prepares rows as format 2 did."""

    columns_class: ClassVar[type[Columns]] = _Format2Columns

    def read(self, source: DataSource) -> Iterator[Row]:
        """Format 2 guessed encodings otherwise, took every `label` for a verdict, and read a file's first list."""
        records = (each for each in source.records(self.settings, _find_encoding) if each.refusal != SEVERAL_LISTS)
        return parse_records(records, self.kind, self.settings, self.columns_class)

    def adapt(self, row: Row) -> Row:
        """Format 2 neither renamed reasoning nor refused text that was rendered already.

        To it, an empty list of tools was the same as none.
        """
        if isinstance(row.prompt, list) and row.columns.get("tools") == []:
            return replace(row, columns=row.columns | {"tools": None})
        return row

    def require_shown(self, omitted: list[str]) -> None:
        """Format 2 trained on rows that the template shows only in part. The report counts them."""


# Format 1

_REFUSED_TODAY = "refused today"  # a note on a row, which `Format1Preparer` takes off again
# The cache's columns on which a run's fingerprint and its held-out split rest.
_IDENTITY = ("origin", "split_key", "question", "digest")


class _Format1Columns(_Format2Columns):
    def refuse(self, reason: str) -> None:
        """Format 1 trained on such rows."""
        self.notes.append(_REFUSED_TODAY)


class Format1Preparer(Format2Preparer):
    """Keeps the rows that format 1 kept, under their old hashes, with the tokens of format 2."""

    columns_class = _Format1Columns

    def table_rows(self, row: Row) -> list[TableRow]:
        is_refused = _REFUSED_TODAY in row.notes
        row = replace(row, notes=[note for note in row.notes if note != _REFUSED_TODAY])
        original = self._original.table_rows(_without_null_values(row))
        if not original:
            return []
        mended = self._mended_table_rows(row)
        if is_refused or len(mended) != len(original):
            reason = "though a new run would not take them"
            self.counts.add(f"kept as this run began with them, {reason}")
            return original

        if list(map(_trained_on, original)) != list(map(_trained_on, mended)):
            reason = "since minirl has mended how it reads them"
            self.counts.add(f"now read differently than when this run began, {reason}")
        for old, new in zip(original, mended, strict=True):
            new.update({name: old[name] for name in _IDENTITY})
        return mended

    @cached_property
    def _original(self) -> Preparer:
        """Format 1's own preparer. It decides which rows are kept, so it shares the counts."""
        arguments = self._arguments()
        arguments["chat"] = _Format1ChatFormat(self.chat.tokenizer)
        return _OriginalPreparer(**arguments)

    def _mended_table_rows(self, row: Row) -> list[TableRow]:
        """Return the row as format 2 prepares it, or nothing if format 2 refuses it."""
        arguments = self._arguments()
        arguments["counts"] = RowCounts()
        preparer = Format2Preparer(**arguments)
        try:
            return preparer.table_rows(row)
        except InputError:
            return []

    def _arguments(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


def _trained_on(table_row: TableRow) -> list[Any]:
    return [table_row[name] for name in TRAINED_FIELDS]


def _without_null_values(row: Row) -> Row:
    """Return a row as format 1 saw it: with no nulls, and with no tools from `functions`."""
    options = without_nulls(row.options)
    columns = row.columns
    if isinstance(row.prompt, list) and "tools" in columns:
        columns = columns | {"tools": options.get("tools")}
    elif "functions" in columns:
        options.pop("tools", None)
    prompt = without_nulls(row.prompt)
    replies = without_nulls(row.replies)
    return replace(row, prompt=prompt, replies=replies, options=options, columns=columns)


class _OriginalPreparer(Format2Preparer):
    def shorten_prompt(self, row: Row, example: Example, room: int, least: int) -> tuple[Example, list[str]]:
        """Format 1 cut a conversation's first tokens off, markup and all."""
        return self.shorten_tokens(example, room)


class _Format1Template(Template):
    def _formed(self, messages: list[Message]) -> list[Message]:
        """Format 1 gave every template its content as plain strings."""
        return messages


class _Format1ChatFormat(ChatFormat):
    """Finds the trained tokens of a conversation as format 1 did."""

    _template_class = _Format1Template

    def _find_terminator(self) -> list[int]:
        """Format 1 knew no terminator of several tokens."""
        return super()._find_terminator()[:1]

    def _turns(self, messages: list[Message]) -> list[Message]:
        """Format 1 knew no prefill, and adapted no turn to the template."""
        turns = [dict(message) for message in messages]
        for turn in turns:
            turn.pop("prefix", None)
        return self._escape(turns)

    def _chat_side(self, prompt: list[Message], reply: list[Message], options: dict[str, Any]) -> Side:
        """Return the tokens of a prompt and one reply, up to the end of its last trained turn."""
        messages = list(prompt)
        replies = []  # the indices of the turns to train on
        for turn in reply:
            if is_reply(turn):
                replies.append(len(messages))
                turn = turn | {"content": self._without_end(turn["content"])}
            messages.append(turn)
        messages = self._turns(messages)[: replies[-1] + 1]
        text = self.template.render(messages, options)
        spans = [self._reply_span(messages, index, text, options) for index in replies]

        encoding = self._encode(text)
        ids = encoding.ids
        ends = [end for _, end in encoding.offsets]

        def find_terminator(index: int, stop: int) -> int | None:
            """Return the index of a control token that follows `stop`, white space aside."""
            while index < len(ids) and ids[index] not in self.controls:
                if text[stop : ends[index]].strip():
                    return None
                index += 1
            return index if index < len(ids) else None

        trained = [False] * len(ids)
        for start, stop in spans:
            first = bisect_right(ends, start)
            last = bisect_right(ends, stop)
            terminator = find_terminator(last, stop)
            if terminator is not None:
                last = terminator + 1
            trained[first:last] = [True] * (last - first)

        before = text[: spans[0][0]]
        if terminator is not None:
            return Side(ids[:last], trained[:last], before)
        # No control token ends the last turn, so EOS does.
        ids = [*self._encode(text[:stop]).ids, self.eos]
        return Side(ids, trained[:first] + [True] * (len(ids) - first), before)

    def _reply_span(self, messages: list[Message], index: int, text: str, options: dict[str, Any]) -> tuple[int, int]:
        """Return the span of turn `index` in `text`: what changes when the turn is replaced."""
        probed = self.template.render([*messages[:index], PROBE, *messages[index + 1 :]], options)
        start = shared_length(text, probed)
        if index:
            prompt = self.template.render(messages[:index], options, asking=True)
            if text.startswith(prompt):
                start = min(start, len(prompt))
        after_probe = probed.rpartition(MARK)[2]
        stop = len(text) - shared_length(text[::-1], after_probe[::-1])
        return start, max(start, stop)
