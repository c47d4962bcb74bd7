"""Tokenises a source's rows into examples that fit the length limit.

No row is changed or left out in silence: each such row is counted under its reason, and the counts
are reported to the user.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import ClassVar

from minirl import images
from minirl.chat import messages
from minirl.chat.format import ChatFormat, Tokens
from minirl.chat.messages import SYSTEM, Content, Message, calls_of, is_reply
from minirl.config.settings import DataSettings, RowKind
from minirl.data import cache
from minirl.data.batch import Example, slice_completions, trained_masks
from minirl.data.cache import RowCounts, Rows, TableRow
from minirl.data.columns import Columns
from minirl.data.dialects import CONVERSATION_COLUMNS
from minirl.data.layouts import Row
from minirl.data.media import unread_images
from minirl.data.sources import DataSource, errors_at, read_rows
from minirl.errors import InputError

# What a chat template may leave out of a row that still teaches what it was meant to.
_DISPENSABLE = re.compile(r"tools|the text beside a call|.*reasoning|the option .*")

CountTokens = Callable[[list[Message]], int]  # of a prompt, once it is rendered


class _Dropped(Exception):
    """A row has nothing to train on, for the reason given."""


@dataclass
class Preparer:
    """Makes examples of one source's rows, and keeps the `counts` of what became of them."""

    settings: DataSettings
    kind: RowKind
    chat: ChatFormat
    max_length: int
    reserve: int  # the room to leave after a prompt that has no completion
    columns: Sequence[str] = ()  # that the recipe reads, so they count towards the fingerprint
    counts: RowCounts = field(default_factory=RowCounts)

    columns_class: ClassVar[type[Columns]] = Columns

    def table(self, source: DataSource) -> Iterator[TableRow]:
        """Yield the source's examples as the token cache stores them."""
        added: set[int] = set()
        for row in self.read(source):
            self.counts.read += 1
            self.counts.layout = row.layout
            with errors_at(row.where):
                table_rows = self.table_rows(row)
            for table_row in table_rows:
                ids = set(chain(table_row["prompt"], *table_row["completions"]))
                added |= ids & self.chat.added
                self.counts.largest = max(self.counts.largest, *ids)
                yield table_row
        self.counts.added = sorted(added)

    def read(self, source: DataSource) -> Iterator[Row]:
        return read_rows(source, self.kind, self.settings, self.columns_class)

    def table_rows(self, row: Row) -> list[TableRow]:
        """Return one row's examples, each with the keys by which the row is held out."""
        row = self.adapt(row)
        examples = self.examples(row)
        split_key = row.prompt or ""
        if not row.prompt and row.replies and self.kind != "prompts":
            split_key = row.replies[0]  # or all running text would fall on one side
        keys = {
            "origin": self.counts.read,
            "split_key": cache.row_hash(split_key),
            "question": cache.row_hash(self._question(split_key)),
        }
        return [cache.table_row(example, self.kind, self.columns) | keys for example in examples]

    def _question(self, prompt: Content) -> str:
        """Return a prompt's words, alike as text and as a turn, with or without `data.system`."""
        if isinstance(prompt, list):
            default_system = messages.turn("system", self.settings.system or "")
            shown = "".join(f" {picture}" for picture in images.pictures_of(prompt))
            prompt = messages.transcript([turn for turn in prompt if turn != default_system]) + shown
        return " ".join(prompt.removeprefix("user: ").split())

    def adapt(self, row: Row) -> Row:
        """Return the row with its images read, and its reasoning under the key that the chat template reads.

        Text that holds a template's markup is refused, unless the user has said how to read it.
        """
        if any(turn.get("images") for turn in chain.from_iterable(_conversations(row))) or row.images:
            row = self._with_pictures(row)
        elif self.chat.reads_images:
            for name, is_sure in unread_images(row.columns).items():
                advice = f"data.columns.images={name} reads it"
                if is_sure:
                    raise InputError(
                        f"`{name}` holds an image that the model would not see. {advice}, or else remove it"
                    )
                self.counts.add(f"with `{name}`, which is not read as an image. {advice}")
        texts = [row.prompt, *row.replies]
        if self.settings.special_tokens == "auto" and any(map(self.chat.is_rendered, texts)):
            raise InputError(
                "a chat template has rendered this text already. Set data.special_tokens=tokens to "
                "read its markup as tokens, or data.special_tokens=text to train on it "
                "as plain text"
            )
        if isinstance(row.prompt, str):
            return row

        def renamed(turns: list[Message]) -> list[Message]:
            return [self.chat.with_reasoning_renamed(turn) for turn in turns]

        return replace(row, prompt=renamed(row.prompt), replies=list(map(renamed, row.replies)))

    def _with_pictures(self, row: Row) -> Row:
        """Return the row with its images read, and placed in its turns."""
        if not self.chat.reads_images:
            model = self.chat.tokenizer.name_or_path
            raise InputError(
                f"the row has an image, and {model} reads text alone. If the text stands without it, remove it"
            )
        from minirl.vision import pictures

        given = [pictures.read(each, row.folder) for each in row.images]
        sides = [pictures.placed(row.prompt + reply, given, row.folder) for reply in row.replies or [[]]]
        for picture in images.pictures_of(chain.from_iterable(sides)):
            is_beside_data = picture.path is None or Path(picture.path).is_relative_to(row.folder.absolute())
            self.counts.by_working_directory |= not is_beside_data or row.folder == Path()
        for message in chain.from_iterable(sides):
            if "images" in message:  # so that the rows in the cache stay small
                message["images"] = [picture.stored() for picture in message["images"]]
        self.counts.images = True

        prompt = sides[0][: len(row.prompt)]
        replies = [side[len(prompt) :] for side in sides if row.replies]
        shown = images.pictures_of(sides[0]) or images.pictures_of(sides[-1])
        columns = row.columns | {"images": shown, "image": row.columns.get("image") or shown[0]}
        return replace(row, prompt=prompt, replies=replies, columns=columns)

    def examples(self, row: Row) -> list[Example]:
        """Return an adapted row's examples: none if it is dropped, and several if it is split."""
        if self.kind == "prompts":
            row = replace(row, replies=[])
        elif self.kind == "completions":
            row = replace(row, replies=row.replies[:1])  # of a pair, the chosen one
        try:
            example = self._tokenise(row)
            omitted = self._omitted(row)
            self.require_shown(omitted)
            self.counts.measure(example)
            examples = self._fit(row, example)
        except _Dropped as reason:
            self.counts.add(f"dropped: {reason}")
            self.counts.dropped_images += [each.path for each in images.pictures_of(chain(*_conversations(row)))]
            return []

        self._count_doubts(row)
        for what in omitted:
            self.counts.add(f"with {what} that the chat template leaves out")
        if self.kind == "labelled" and len(row.replies) == 2:
            examples = _as_labelled(examples[0])
        return [_without_full_masks(example) for example in examples]

    # Tokenising

    def _tokenise(self, row: Row) -> Example:
        """Return the whole row as one example, however long it is."""
        tokens = self._tokens(row)
        example = Example(
            prompt=tokens.prompt,
            completions=tokens.completions,
            trained=tokens.trained,
            label=row.label if self.kind == "labelled" else None,
            source=row.prompt,
            columns=row.columns,
            chat_template_kwargs=row.options if self.kind == "prompts" else {},
        )
        if _is_identical_pair(example):
            self.require_shown(self._omitted(row))  # the template may have left out the difference
            raise _Dropped("chosen and rejected are identical")
        return example

    def _tokens(self, row: Row) -> Tokens:
        if self.kind == "prompts":
            if row.prompt == []:
                raise _Dropped("no turn before the reply")
            return Tokens(self.chat.prompt(row.prompt, **row.options), [], [])
        if self.kind == "completions" and row.label is False:
            raise _Dropped("labelled undesirable")
        if self.kind == "completions" and row.document:
            return self.chat.document(row.replies[0])
        for reply in row.replies:
            if isinstance(reply, list) and not any(map(is_reply, reply)):
                raise _Dropped("no assistant turn to train on")
        return self.chat.supervised(row.prompt, row.replies, row.options)

    def _omitted(self, row: Row) -> list[str]:
        """Return the names of what the chat template leaves out of the row."""
        omitted = []
        for conversation in _conversations(row):
            omitted += self.chat.omits(conversation, row.options)
        return list(dict.fromkeys(omitted))

    def require_shown(self, omitted: list[str]) -> None:
        """Drop the row if it needs any of what the chat template leaves out."""
        needed = [what for what in omitted if not _DISPENSABLE.fullmatch(what)]
        if needed:
            self.counts.unshown += 1
            raise _Dropped(f"the chat template leaves out {' and '.join(needed)}")

    # Fitting the length limit

    def _fit(self, row: Row, example: Example) -> list[Example]:
        """Return the example as it is if it fits, or else as `data.overlong` wants it."""
        limit = self.max_length
        overlong = self.settings.overlong
        longest = max(map(len, example.completions), default=self.reserve)
        length = len(example.prompt) + longest
        if length <= limit:
            return [example]
        if overlong == "error":
            raise InputError(
                f"{len(example.prompt):,} tokens of prompt and {longest:,} of completion are more "
                f"than the limit of {limit:,}. Raise data.max_length, or set data.overlong to "
                "truncate, split or drop"
            )
        if row.document and self.kind == "completions":
            if overlong in ("auto", "split"):
                self.counts.add("split into several rows")
                return _split_document(example, limit, self.chat.bos)
            self.counts.cut += length if overlong == "drop" else length - limit
        if not self.settings.truncates:
            raise _Dropped(f"longer than {limit:,} tokens")
        return [self._truncate(row, example, longest)]

    def _truncate(self, row: Row, example: Example, longest: int) -> Example:
        """Return the example without its prompt's start, and if need be its completions' ends."""
        limit = self.max_length
        # A completion that is cut short still teaches something, and one without its question does
        # not. So the prompt gives way first, but only down to a quarter of the limit.
        least = 0
        if example.completions:
            least = min(max(limit // 4, 2), limit - 1)
        shortened, lost = self.shorten_prompt(row, example, max(limit - longest, least), least)

        truncated = _without_last_tokens(shortened, limit)
        if not all(truncated.completions):
            raise _Dropped("no trained token is left after truncation")
        if _is_identical_pair(truncated):
            raise _Dropped("chosen and rejected are identical after truncation")
        if truncated.completions != shortened.completions:
            lost.append("the completion's end")
        self.counts.add(f"truncated: {' and '.join(lost)}")
        return truncated

    def shorten_prompt(self, row: Row, example: Example, room: int, least: int) -> tuple[Example, list[str]]:
        """Return the example with a prompt that is nearer to `room` tokens, and what it has lost.

        A conversation is cut in its turns and rendered again, so that its markup stays whole. The
        turn that is cut keeps `least` tokens.
        """
        if isinstance(row.prompt, str) or len(example.prompt) <= room:
            return self.shorten_tokens(example, room)
        if not row.prompt:
            return example, []

        def count_tokens(prompt: list[Message]) -> int:
            return len(self.chat.prompt(prompt, **row.options))

        # A template may open this reply with other tokens than it would a sampled one.
        room -= len(example.prompt) - count_tokens(row.prompt)
        recent = without_old_turns(row.prompt, count_tokens, room)
        if count_tokens(recent) >= self.max_length:
            raise _Dropped(f"the prompt alone fills {self.max_length:,} tokens")
        prompt = self._without_first_words(recent, count_tokens, room, max(least, 1))

        shortened = self._tokenise(replace(row, prompt=prompt))
        after_prompt = 1 if shortened.completions else self.reserve
        if len(shortened.prompt) + after_prompt > self.max_length:
            markup = "the images" if images.pictures_of(prompt) else "the system turn and the template's markup"
            raise _Dropped(f"{markup} leave no room within {self.max_length:,} tokens")
        lost = []
        if recent != row.prompt:
            lost.append("the oldest turns")
        if prompt != recent:
            lost.append("the start of a turn")
        return replace(shortened, source=row.prompt), lost

    def shorten_tokens(self, example: Example, room: int) -> tuple[Example, list[str]]:
        """Return the example with a prompt of BOS and its last tokens, and what it has lost."""
        prompt = example.prompt
        if len(prompt) >= self.max_length:
            raise _Dropped(f"the prompt alone fills {self.max_length:,} tokens")
        if len(prompt) <= room:
            return example, []
        bos = prompt[:1] if prompt[0] == self.chat.bos and room > 1 else []
        start = len(prompt) - (room - len(bos))
        return replace(example, prompt=bos + prompt[start:]), ["the prompt's start"]

    def _without_first_words(
        self, prompt: list[Message], count_tokens: CountTokens, room: int, least: int
    ) -> list[Message]:
        """Return the prompt with the start of its longest user or tool turn cut off.

        Just enough is cut for the prompt to fit in `room`, but the turn keeps `least` tokens, and its images.
        """
        cuttable = [index for index, turn in enumerate(prompt) if turn["role"] in ("user", "tool")]
        if not cuttable:
            return prompt
        longest = max(cuttable, key=lambda index: len(prompt[index]["content"]))
        text = prompt[longest]["content"]

        def cut_at(start: int) -> list[Message]:
            turns = list(prompt)
            turns[longest] = prompt[longest] | {
                "content": images.MARK * text.count(images.MARK, 0, start) + text[start:]
            }
            return turns

        starts = self.chat.token_starts(text)
        most_cut = max(len(starts) - least, 0)
        return _first_that_fits(starts[: most_cut + 1], cut_at, count_tokens, room)

    # Reporting

    def hints(self, rows: Rows, counts: RowCounts) -> list[str]:
        """Return a line for the user if the model has a chat template that the rows do not use."""
        has_markup = not isinstance(rows.take([0])[0].source, str) or self.settings.special_tokens == "tokens"
        if has_markup or not self.chat.tokenizer.chat_template:
            return []
        hint = "  the rows are plain text, so the model's chat template is not used"
        if not counts.layout.startswith("text,"):  # running text has no turns to render
            hint += ". data.as_chat=true applies it"
        return [hint]

    def _count_doubts(self, row: Row) -> None:
        """Count what is trained on as it stands, but may not be what the user meant."""
        add = self.counts.add
        for note in row.notes:
            add(note)

        last_text = _last_text(row.prompt)
        if not last_text and not row.document:
            add("with an empty prompt")
        is_continued = isinstance(row.prompt, str) or messages.is_prefill(row.prompt)
        if self.kind == "prompts" and is_continued and last_text.endswith(" "):
            add("with a prompt that ends in a space, which most models continue badly")
        if any(map(_is_empty_reply, row.replies)):
            add("with an empty reply")
        if any(map(self.chat.spells_special, [row.prompt, *row.replies])):
            advice = "data.special_tokens=tokens reads it as one"
            add(f"with a special token's spelling, kept as text. {advice}")
        if isinstance(row.prompt, str):
            return

        for name in self.chat.options_taken_as_true(row.options):
            option = f"{name}={row.options[name]!r}"
            add(f"with {option}, which the chat template takes as true. Write false")
        calls = []
        for turn in chain.from_iterable(_conversations(row)):
            calls += calls_of(turn)
        if calls:
            self.counts.calls = True
        as_text = [call["arguments"] for call in calls if isinstance(call.get("arguments"), str)]
        if any(messages.parsed_arguments(text) is None for text in as_text):
            add("with tool arguments that are no JSON object, given to the template as text")


class TaskColumns(Columns):
    """The columns of an agent's row, which needs no prompt."""

    def translate_dialects(self) -> None:
        super().translate_dialects()
        if not self.first("prompt", "instruction", "text", *CONVERSATION_COLUMNS):
            self.values["prompt"] = ""

    def needing_chat(self) -> list[str]:
        return []


class TaskPreparer(Preparer):
    """Prepares an agent's rows. It writes its own prompts, so theirs are optional and are not tokenised."""

    columns_class = TaskColumns

    def _tokens(self, row: Row) -> Tokens:
        return Tokens(self.chat.prompt(""), [], [])

    def _omitted(self, row: Row) -> list[str]:
        return []

    def hints(self, rows: Rows, counts: RowCounts) -> list[str]:
        return []

    def _count_doubts(self, row: Row) -> None:
        """None applies to a prompt that the model may never see."""


def without_old_turns(prompt: list[Message], count_tokens: CountTokens, room: int) -> list[Message]:
    """Return the system turn and the latest exchanges that fit in `room`, but at least one.

    An exchange with an image always stays, since later turns are most likely about it.
    """
    system_turns = 0
    while system_turns < len(prompt) and prompt[system_turns]["role"] in SYSTEM:
        system_turns += 1
    starts = [system_turns]
    for index in range(system_turns + 1, len(prompt)):
        if images.has_images(prompt[index - 1]):
            break
        if prompt[index]["role"] == "user":
            starts.append(index)

    def cut_at(start: int) -> list[Message]:
        return prompt[:system_turns] + prompt[start:]

    return _first_that_fits(starts, cut_at, count_tokens, room)


def _first_that_fits(
    starts: list[int], cut_at: Callable[[int], list[Message]], count_tokens: CountTokens, room: int
) -> list[Message]:
    """Return the prompt cut at the first of `starts` that makes it fit, or else at the last.

    Each attempt renders the whole prompt, so the place is found by bisection.
    """
    index = bisect_left(starts[:-1], True, key=lambda start: count_tokens(cut_at(start)) <= room)
    return cut_at(starts[index])


def _without_last_tokens(example: Example, limit: int) -> Example:
    """Return each completion up to its last trained token within `limit`. One may become empty."""
    room = limit - len(example.prompt)
    completions = []
    masks = []
    for ids, mask in zip(example.completions, trained_masks(example), strict=True):
        mask = mask[:room]
        while mask and not mask[-1]:
            mask.pop()
        completions.append(ids[: len(mask)])
        masks.append(mask)
    return replace(example, completions=completions, trained=masks)


def _split_document(document: Example, limit: int, bos: int | None) -> list[Example]:
    """Return running text as windows of `limit` tokens, which together train each token once.

    A window's prompt is the token before it, after BOS if the text begins with one.
    """
    ids = document.prompt + document.completions[0]
    repeats_bos = ids[0] == bos and limit > 2
    windows = []
    start = 1
    while start < len(ids):
        prompt = [ids[start - 1]]
        if repeats_bos and start > 1:
            prompt = [ids[0], *prompt]
        completion = ids[start : start + limit - len(prompt)]
        windows.append(replace(document, prompt=prompt, completions=[completion], trained=None))
        start += len(completion)
    return windows


def _as_labelled(pair: Example) -> list[Example]:
    """Return a pair as two examples: the chosen side desirable, and the rejected one not."""
    chosen = slice_completions(pair, 0, 1)
    rejected = slice_completions(pair, 1, 2)
    return [replace(chosen, label=True), replace(rejected, label=False)]


def _without_full_masks(example: Example) -> Example:
    """Return the example with `trained=None` if every token counts, which is smaller to store."""
    if all(all(mask) for mask in example.trained or ()):
        return replace(example, trained=None)
    return example


def _conversations(row: Row) -> list[list[Message]]:
    """Return the prompt with each reply, or alone if it has none. Plain text gives nothing."""
    if isinstance(row.prompt, str):
        return []
    return [messages.joined(row.prompt, reply) for reply in row.replies or [[]]]


def _last_text(prompt: Content) -> str:
    """Return a prompt that is plain text, or the text of its last turn."""
    if isinstance(prompt, str):
        return prompt
    return prompt[-1]["content"] if prompt else ""


def _is_identical_pair(example: Example) -> bool:
    return len(example.completions) == 2 and example.completions[0] == example.completions[1]


def _is_empty_reply(reply: Content) -> bool:
    if isinstance(reply, str):
        return not reply.strip()
    trained_turns = filter(is_reply, reply)
    return any(not turn["content"].strip() and not calls_of(turn) for turn in trained_turns)
