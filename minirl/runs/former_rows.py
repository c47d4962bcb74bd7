"""Rows of a run that began in format 1 or 2, which read some rows wrongly.

Its fingerprint, its order of rows and its evaluation split rest on that reading, so it is kept here. A run of format 2
goes on as it was. One of format 1 goes on with the rows that it had, and each is trained on as format 2 reads it.
"""

import gzip
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import charset_normalizer

from minirl.chat.format import ChatFormat, Side, Tokens
from minirl.chat.messages import Message, is_reply, shared_length, without_nulls
from minirl.chat.template import MARK, PROBE, Template
from minirl.data.layouts import Row, column_names
from minirl.data.prepare import Prepared, Preparer, RowCounts, normalised, trained_on
from minirl.data.sources import DataSource
from minirl.errors import InputError


def _encoding(path: Path) -> str:
    encodings = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
    content = path.read_bytes()
    content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    options: dict[str, Any] = {"steps": 1, "chunk_size": 4096, "preemptive_behaviour": False}
    match = charset_normalizer.from_bytes(content, cp_isolation=encodings, **options).best()
    return match.encoding if match else "utf-8"


class Format2Preparer(Preparer):
    strict = True

    def rows(self, source: DataSource) -> Iterator[tuple[str, Row]]:
        settings = self.settings
        records = islice(source.records(column_names(settings), settings.encoding, _encoding), settings.limit)
        return normalised(records, self.kind, settings, strict=self.strict, format_2=True)

    def _for_template(self, row: Row) -> Row:
        return row

    def _require_whole(self, lost: list[str]) -> None:
        """Such rows were trained on, and the notes count them."""


class _FormerTemplate(Template):
    def _formed(self, messages: list[Message]) -> list[Message]:
        return messages


class _FormerChatFormat(ChatFormat):
    _template_class = _FormerTemplate

    def _find_terminator(self) -> list[int]:
        return super()._find_terminator()[:1]

    def _turns(self, messages: list[Message]) -> list[Message]:
        return self._escape([{key: value for key, value in each.items() if key != "prefix"} for each in messages])

    def _chat_side(self, prompt: list[Message], reply: list[Message], options: dict[str, Any]) -> Side:
        reply = [each | {"content": self._without_end(each["content"])} if is_reply(each) else each for each in reply]
        messages = self._turns(prompt + reply)
        wanted = [index for index in range(len(prompt), len(messages)) if is_reply(messages[index])]
        messages = messages[: wanted[-1] + 1]
        text = self.template.render(messages, options)
        spans = [self._span(messages, index, text, options) for index in wanted]
        encoding = self._encode(text)
        ids, ends = encoding.ids, [end for _, end in encoding.offsets]
        trained = [False] * len(ids)
        for start, stop in spans:
            first, last = bisect_right(ends, start), bisect_right(ends, stop)
            closer = last
            while closer < len(ids) and ids[closer] not in self.controls and not text[stop : ends[closer]].strip():
                closer += 1
            closed = closer < len(ids) and ids[closer] in self.controls
            last = closer + 1 if closed else last
            trained[first:last] = [True] * (last - first)
        before = text[: spans[0][0]]
        if closed:
            return Side(ids[:last], trained[:last], before)
        ids = self._encode(text[:stop]).ids
        return Side([*ids, self.eos], [*trained[:first], *[True] * (len(ids) + 1 - first)], before)

    def _span(self, messages: list[Message], index: int, text: str, options: dict[str, Any]) -> tuple[int, int]:
        probe = self.template.render([*messages[:index], PROBE, *messages[index + 1 :]], options)
        start = shared_length(text, probe)
        if index and text.startswith(asking := self.template.render(messages[:index], options, asking=True)):
            start = min(start, len(asking))
        return start, max(start, len(text) - shared_length(text[::-1], probe.rpartition(MARK)[2][::-1]))


class _FormerPreparer(Format2Preparer):
    def _shorten(self, row: Row, tokens: Tokens, room: int, share: int) -> tuple[Tokens, list[str]]:
        return self._shorten_text(tokens, room)


class Format1Preparer(Format2Preparer):
    strict = False  # rows that are refused now were trained on then

    @cached_property
    def _former(self) -> Preparer:
        renderer = _FormerChatFormat(self.chat.tokenizer)
        return _FormerPreparer(self.settings, self.kind, renderer, self.max_length, self.reserve, self.counts)

    def prepare(self, row: Row) -> list[Prepared]:
        then = replace(row, **{name: without_nulls(getattr(row, name)) for name in ("prompt", "replies", "options")})
        if isinstance(row.prompt, list) and "tools" in row.columns:
            then.columns = row.columns | {"tools": then.options.get("tools")}
        elif "functions" in row.columns:
            then.options.pop("tools", None)
        former = self._former.prepare(then)
        try:
            mended = Format2Preparer(
                self.settings, self.kind, self.chat, self.max_length, self.reserve, RowCounts()
            ).prepare(row)
        except InputError:
            mended = []
        if former and (row.refusal or len(mended) != len(former)):
            self.counts.add("kept as this run began with them, though a new run would not take them")
            return former
        pairs = list(zip(former, mended, strict=False))
        if any(trained_on(was.example) != trained_on(now.example) for was, now in pairs):
            self.counts.add("now read differently than when this run began, since minirl has mended how it reads them")
        return [was._replace(example=now.example, fingerprinted=was.example) for was, now in pairs]
