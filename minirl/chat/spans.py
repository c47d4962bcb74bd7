"""The spans of a long conversation, in time that is linear in its turns.

Finding one turn's span renders the whole conversation a few times. So a long one is cut into stretches, and each is
looked at inside a short conversation. That counts only if the template renders the stretch the same way in both.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import NamedTuple

from minirl.chat.messages import REASONING, SYSTEM, Message, shared_length
from minirl.chat.template import MARK, PROBE, Options, Template
from minirl.errors import InputError


class Span(NamedTuple):
    """Characters that the model writes."""

    start: int
    stop: int
    closed: bool  # they end in a token at which generation stops


class SpanFinder:
    """Changes one turn and sees what changes, which works for any template.

    A template may render a turn differently once others follow, so the lengths of shorter conversations say little.
    """

    def __init__(self, template: Template, messages: list[Message], options: Options, controls: re.Pattern) -> None:
        self.template, self.messages, self.options, self.controls = template, messages, options, controls
        self.text = self._render(messages)

    def _render(self, messages: list[Message], *, asking: bool = False) -> str:
        return self.template.render(messages, self.options, asking=asking)

    def _with(self, index: int, message: Message, resume: int | None = None) -> str:
        """The text with `message` in the place of the turns from `index` up to `resume`."""
        return self._render([*self.messages[:index], message, *self.messages[resume or index + 1 :]])

    def after(self, index: int, marked: Message) -> int:
        """Where the mark is that `marked` adds to a turn, or 0 if the template leaves that part out."""
        text = self._with(index, marked)
        return shared_length(self.text, text) if MARK in text else 0

    def spans(self, index: int) -> Iterable[Span]:
        messages, text = self.messages, self.text
        message = messages[index]
        if (result := self._result(index)) is None:
            probe = self._with(index, PROBE)
            yield self._span(self._start(index, probe), probe)
            return
        # Some templates write a result inside the model's turn, and some refuse one that follows no call. So the
        # call's end is found by how it ends when it is the last turn.
        asked = next((i for i in range(index, len(messages)) if messages[i]["role"] == "user"), len(messages))
        start = self._start(index, self._with(index, PROBE, asked))
        probe = self._with(index, message | {"content": MARK}) if message["content"].strip() else ""
        said = shared_length(text, probe) if MARK in probe else 0  # some put the turn's text after the results
        bare = {key: value for key, value in message.items() if key != "tool_responses"}
        bare |= {"content": ""} if said > result else {}
        alone = SpanFinder(self.template, [*messages[:index], bare], self.options, self.controls)
        if not any(bare.get(key) for key in ("content", "tool_calls", *REASONING)):  # nothing to find its end by
            yield self._closed(start, start)
            return
        last = alone._span(0, alone._with(index, PROBE))
        closers = [match.start() for match in self.controls.finditer(alone.text) if match.end() == last.stop]
        call, window = alone.text[: (closers or [last.stop])[0]].rstrip(), text[:result]  # its terminator may differ
        size = bisect_left(range(1, len(call) + 1), True, key=lambda size: call[-size:] not in window)
        yield self._closed(start, max(start, window.rfind(call[len(call) - size :]) + size))
        if said > result:
            yield self._span(said, probe)

    def _result(self, index: int) -> int | None:
        """Where the first result of a turn's calls begins, if the template shows one."""
        message, following = self.messages[index], self.messages[index + 1 : index + 2]
        if isinstance(results := message.get("tool_responses"), list) and results and isinstance(results[0], dict):
            return self.after(index, message | {"tool_responses": [results[0] | {"response": MARK}]}) or None
        if following and following[0]["role"] == "tool":
            return self.after(index + 1, following[0] | {"content": MARK}) or None
        return None

    def _start(self, index: int, probe: str) -> int:
        """The model writes all that follows the generation prompt."""
        start = shared_length(self.text, probe)
        if not index or (end := self._prompt_end(index)) is None:
            return start
        header = self.template.header  # after a result, some write it though their generation prompt has none
        late = self.messages[index - 1]["role"] == "tool" and self.text.startswith(header, end, start)
        return end + len(header) * late

    def _prompt_end(self, index: int) -> int | None:
        """Where the generation prompt before a turn ends, if the turn begins as that does."""
        *earlier, last = self.messages[:index]
        if self.text.startswith(asking := self._render([*earlier, last], asking=True)):
            return len(asking)
        # Earlier turns may read otherwise once this one follows, so only what comes after the last is compared.
        if last["role"] == "assistant":
            return None
        marked = last | {"content": last["content"] + MARK}
        _, shown, header = self._render([*earlier, marked], asking=True).rpartition(MARK)
        rest = self._with(index - 1, marked).rpartition(MARK)[2]
        if shown and rest.startswith(header) and self.text.endswith(rest):
            return len(self.text) - len(rest) + len(header)
        return None

    def _span(self, start: int, probe: str) -> Span:
        text, after = self.text, probe.rpartition(MARK)[2]
        span = self._closed(start, max(start, len(text) - shared_length(text[::-1], after[::-1])))
        # A call may end in a token of its own, in the place of the usual terminator.
        if not span.closed and self.controls.match(after.lstrip()) and not text[span.stop :].strip():
            ends = [match.end() for match in self.controls.finditer(text, start)]
            return span._replace(closed=span.stop in ends[-1:])
        return span

    def _closed(self, start: int, stop: int) -> Span:
        """With the control token that comes next, white space aside, or that `stop` lies in."""
        closer = next((match for match in self.controls.finditer(self.text, start) if match.end() > stop), None)
        if closer is None or self.text[stop : closer.start()].strip():
            return Span(start, stop, False)
        if (header := self.template.header.strip()) and self.text.startswith(header, closer.start()):
            return Span(start, stop, False)  # it opens the model's next turn
        return Span(start, closer.end(), True)


STRETCH = 8  # turns that are not the assistant's


def spans_of(whole: SpanFinder, wanted: Sequence[int]) -> list[Span]:
    """Return the spans of the `wanted` turns, which are in rising order."""
    messages = whole.messages
    heard = [
        index for index, each in enumerate(messages) if each["role"] in ("user", "tool") and each["content"].strip()
    ]
    cuts = heard[STRETCH::STRETCH] if len(wanted) > STRETCH else []
    found: dict[int, list[Span]] = {}
    if len(cuts) > 1 and (places := _places(whole, cuts)):
        users = [index for index, each in enumerate(messages) if each["role"] == "user"]
        edges = zip([0, *cuts, len(messages)], [0, *places, len(whole.text)], strict=True)
        for (first, start), (last, stop) in pairwise(edges):
            inside = wanted[bisect_left(wanted, first) : bisect_left(wanted, last)]
            with suppress(InputError):
                found |= _in_excerpt(
                    whole, _excerpt(whole, users, first, last), first, last, inside, range(start, stop)
                )
    return [span for index in wanted for span in found.get(index) or whole.spans(index)]


def _places(finder: SpanFinder, turns: list[int]) -> list[int] | None:
    """Return where the text of each of these turns begins, if the template shows each once and in order."""
    marked = list(finder.messages)
    for index in turns:
        marked[index] = marked[index] | {"content": re.sub(r"\S", rf"\g<0>{MARK}", marked[index]["content"], count=1)}
    with suppress(InputError):
        pieces = re.split(rf"{MARK}|\\ufdd1", finder.template.render(marked, finder.options))
        if len(pieces) == len(turns) + 1 and "".join(pieces) == finder.text:
            return list(accumulate(map(len, pieces[:-1])))
    return None


def _excerpt(whole: SpanFinder, users: list[int], first: int, last: int) -> list[int]:
    """Return the turns from `first` to `last`, with those that templates look at as they render them.

    Those are the system turns, the question and the call that the stretch answers, and whether more questions follow.
    """
    roles = [each["role"] for each in whole.messages[:8]]
    kept = {index for index, role in enumerate(roles) if role in SYSTEM and index < first}
    kept |= {*users[: bisect_right(users, first)][-1:]}
    while first and whole.messages[first]["role"] == "tool":
        first -= 1
    kept |= {*range(first, last)}
    for start in last, *users[bisect_right(users, last) :][-2:]:
        for index in range(start, len(whole.messages)):
            kept.add(index)
            if whole.messages[index]["role"] == "assistant":
                break
    return sorted(kept)


def _in_excerpt(
    whole: SpanFinder, excerpt: list[int], first: int, last: int, wanted: Sequence[int], characters: range
) -> dict[int, list[Span]]:
    """Return the spans of the `wanted` turns, or none if the stretch reads otherwise in the `excerpt`."""
    short = SpanFinder(whole.template, [whole.messages[index] for index in excerpt], whole.options, whole.controls)
    cuts = [excerpt.index(index) for index in (first, last) if 0 < index < len(whole.messages)]
    if not (places := _places(short, cuts)):
        return {}
    start = places[0] if first else 0
    stop = places[-1] if last < len(whole.messages) else len(short.text)
    if short.text[start:stop] != whole.text[characters.start : characters.stop]:
        return {}
    found = {index: list(short.spans(excerpt.index(index))) for index in wanted}
    shift = characters.start - start
    return {
        index: [Span(span.start + shift, span.stop + shift, span.closed) for span in spans]
        for index, spans in found.items()
        if all(start <= span.start and span.stop <= stop for span in spans)
    }
