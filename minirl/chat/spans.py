"""Which characters of a rendered conversation the model writes, and is therefore trained on.

`SpanFinder` finds the span of one turn by rendering the whole conversation a few times, so all the
turns of a long one would take quadratic time. `spans_of` keeps that linear. It cuts a long
conversation into stretches, and looks at each inside a short excerpt.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import NamedTuple

from minirl.chat.messages import REASONING, SYSTEM, Message, shared_length
from minirl.chat.template import MARK, MARK_PATTERN, PROBE, Options, Template
from minirl.errors import InputError

STRETCH = 8  # the number of user and tool turns in one stretch of a long conversation


class Span(NamedTuple):
    """Characters that the model writes."""

    start: int
    stop: int
    closed: bool  # they end in a token at which generation stops


class SpanFinder:
    """Finds a turn in a conversation's `text` by changing the turn and seeing what changes.

    That works for any template. The lengths of shorter conversations say little, since a template
    may render a turn differently once others follow it. `controls` matches a control token.
    """

    def __init__(self, template: Template, messages: list[Message], options: Options, controls: re.Pattern) -> None:
        self.template = template
        self.messages = messages
        self.options = options
        self.controls = controls
        self.text = self._render(messages)

    def for_messages(self, messages: list[Message]) -> "SpanFinder":
        """Return a finder for another conversation, with the same template and options."""
        return SpanFinder(self.template, messages, self.options, self.controls)

    def spans(self, index: int) -> Iterator[Span]:
        """Yield the spans of the assistant's turn at `index`: two if its results divide it."""
        result_start = self._result_start(index)
        if result_start:
            yield from self._spans_around_results(index, result_start)
        else:
            probe = self._render_with(index, PROBE)
            yield self._span_from(self._turn_start(index, probe), probe)

    def mark_position(self, index: int, marked: Message) -> int:
        """Return where the mark is that `marked` adds to a turn, or 0 if it is not shown."""
        probe = self._render_with(index, marked)
        return shared_length(self.text, probe) if MARK in probe else 0

    def turn_positions(self, indices: list[int]) -> list[int]:
        """Return where the text of each of these turns begins, or [] unless each is shown once."""
        marked = list(self.messages)
        for index in indices:
            # After the first visible character, so that a template that trims does so as before.
            content = re.sub(r"\S", rf"\g<0>{MARK}", marked[index]["content"], count=1)
            marked[index] = marked[index] | {"content": content}
        try:
            pieces = re.split(MARK_PATTERN, self._render(marked))
        except InputError:
            return []
        if len(pieces) != len(indices) + 1 or "".join(pieces) != self.text:
            return []
        return list(accumulate(len(piece) for piece in pieces[:-1]))

    def _render(self, messages: list[Message], *, asking: bool = False) -> str:
        return self.template.render(messages, self.options, asking=asking)

    def _render_with(self, index: int, message: Message, resume: int | None = None) -> str:
        """Return the text with `message` in the place of one turn, or of all up to `resume`."""
        later = self.messages[resume or index + 1 :]
        return self._render([*self.messages[:index], message, *later])

    # Where a turn starts. A `probe` is the text with a mark in the place of the turn.

    def _turn_start(self, index: int, probe: str) -> int:
        """Return where the model begins to write, which is right after the generation prompt."""
        first_change = shared_length(self.text, probe)
        prompt_end = self._prompt_end(index) if index else None
        if prompt_end is None:
            return first_change
        # After a result, some templates write a header though their generation prompt has none.
        header = self.template.header
        after_result = self.messages[index - 1]["role"] == "tool"
        if after_result and self.text.startswith(header, prompt_end, first_change):
            return prompt_end + len(header)
        return prompt_end

    def _prompt_end(self, index: int) -> int | None:
        """Return where the generation prompt before a turn ends, if the turn begins with it."""
        prompt = self._render(self.messages[:index], asking=True)
        if self.text.startswith(prompt):
            return len(prompt)

        # Earlier turns may read otherwise once this one follows. So compare only what comes after
        # the last of them.
        *earlier, previous = self.messages[:index]
        if previous["role"] == "assistant":
            return None
        marked = previous | {"content": previous["content"] + MARK}
        _, shown, header = self._render([*earlier, marked], asking=True).rpartition(MARK)
        rest = self._render_with(index - 1, marked).rpartition(MARK)[2]
        if shown and rest.startswith(header) and self.text.endswith(rest):
            return len(self.text) - len(rest) + len(header)
        return None

    # Where a turn stops

    def _span_from(self, start: int, probe: str) -> Span:
        """Return the span from `start` to where the text and the `probe` agree again."""
        text = self.text
        after_mark = probe.rpartition(MARK)[2]
        unchanged_tail = shared_length(text[::-1], after_mark[::-1])
        span = self._with_closer(start, max(start, len(text) - unchanged_tail))
        if span.closed or text[span.stop :].strip() or not self.controls.match(after_mark.lstrip()):
            return span
        # A last turn that is a call may end in a token of its own, and not the usual terminator.
        ends = [match.end() for match in self.controls.finditer(text, start)]
        return span._replace(closed=span.stop in ends[-1:])

    def _with_closer(self, start: int, stop: int) -> Span:
        """Return the span with the control token that `stop` lies in, or that comes right after."""
        for closer in self.controls.finditer(self.text, start):
            if closer.end() <= stop:
                continue
            text_between = self.text[stop : closer.start()].strip()
            header = self.template.header.strip()
            opens_next_turn = header and self.text.startswith(header, closer.start())
            if text_between or opens_next_turn:
                break
            return Span(start, closer.end(), closed=True)
        return Span(start, stop, closed=False)

    # Turns whose calls have results

    def _result_start(self, index: int) -> int:
        """Return where the first result of a turn's calls begins, or 0 if none is shown."""
        message = self.messages[index]
        results = message.get("tool_responses")
        if isinstance(results, list) and results and isinstance(results[0], dict):
            marked = message | {"tool_responses": [results[0] | {"response": MARK}]}
            return self.mark_position(index, marked)
        following = self.messages[index + 1 : index + 2]
        if following and following[0]["role"] == "tool":
            return self.mark_position(index + 1, following[0] | {"content": MARK})
        return 0

    def _spans_around_results(self, index: int, result_start: int) -> Iterator[Span]:
        """Yield the span of a turn's calls, and then that of its text if it follows the results.

        The turn cannot simply give way to a mark: some templates write a result inside the model's
        turn, and some refuse a result that follows no call.
        """
        message = self.messages[index]
        next_question = index
        while next_question < len(self.messages) and self.messages[next_question]["role"] != "user":
            next_question += 1
        start = self._turn_start(index, self._render_with(index, PROBE, next_question))

        probe = ""
        if message["content"].strip():
            probe = self._render_with(index, message | {"content": MARK})
        text_start = shared_length(self.text, probe) if MARK in probe else 0
        text_follows_results = text_start > result_start

        calling = {key: value for key, value in message.items() if key != "tool_responses"}
        if text_follows_results:
            calling["content"] = ""
        as_last_turn = self.for_messages([*self.messages[:index], calling])
        if not any(calling.get(key) for key in ("content", "tool_calls", *REASONING)):
            yield self._with_closer(start, start)  # there is nothing to find its end by
            return

        # The call ends here as it does when it is the last turn, though its terminator may differ.
        stop = _end_of_longest_suffix(as_last_turn._before_terminator(), self.text[:result_start])
        yield self._with_closer(start, max(start, stop))
        if text_follows_results:
            yield self._span_from(text_start, probe)

    def _before_terminator(self) -> str:
        """Return the text up to the end of the last turn, without the token that closes it."""
        probe = self._render_with(len(self.messages) - 1, PROBE)
        stop = self._span_from(0, probe).stop
        for match in self.controls.finditer(self.text):
            if match.end() == stop:
                return self.text[: match.start()].rstrip()
        return self.text[:stop].rstrip()


def _end_of_longest_suffix(text: str, window: str) -> int:
    """Find the longest suffix of `text` in `window`, and return where its last occurrence ends."""
    sizes = range(1, len(text) + 1)
    size = bisect_left(sizes, True, key=lambda size: text[-size:] not in window)
    return window.rfind(text[len(text) - size :]) + size


def spans_of(whole: SpanFinder, wanted: Sequence[int]) -> list[Span]:
    """Return the spans of the `wanted` turns, whose indices are in rising order."""
    found = _spans_by_stretches(whole, wanted) if len(wanted) > STRETCH else {}
    spans: list[Span] = []
    for index in wanted:
        spans += found.get(index) or whole.spans(index)
    return spans


def _spans_by_stretches(whole: SpanFinder, wanted: Sequence[int]) -> dict[int, list[Span]]:
    """Return the spans of those `wanted` turns that can be found in excerpts, by turn."""
    messages = whole.messages
    inputs = []
    for index, message in enumerate(messages):
        if message["role"] in ("user", "tool") and message["content"].strip():
            inputs.append(index)
    cuts = inputs[STRETCH::STRETCH]
    positions = whole.turn_positions(cuts) if len(cuts) > 1 else []
    if not positions:
        return {}

    questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
    edges = zip([0, *cuts, len(messages)], [0, *positions, len(whole.text)], strict=True)
    found: dict[int, list[Span]] = {}
    for (first, start), (last, stop) in pairwise(edges):
        turns = range(first, last)
        excerpt = _excerpt(messages, questions, turns)
        inside = wanted[bisect_left(wanted, first) : bisect_left(wanted, last)]
        with suppress(InputError):  # a template may refuse an excerpt and still take the whole
            found |= _spans_in_excerpt(whole, excerpt, turns, range(start, stop), inside)
    return found


def _excerpt(messages: list[Message], questions: list[int], turns: range) -> list[int]:
    """Return the indices of a stretch's `turns`, and of those that templates look at beside them.

    Those are the system turns, the question and the call that the stretch answers, the turns that
    come next, and the last questions. `questions` has the indices of all user turns.
    """
    first = turns.start
    kept = set()
    for index, message in enumerate(messages[: min(first, 8)]):
        if message["role"] in SYSTEM:
            kept.add(index)

    earlier_questions = questions[: bisect_right(questions, first)]
    kept.update(earlier_questions[-1:])
    while first and messages[first]["role"] == "tool":
        first -= 1
    kept.update(range(first, turns.stop))

    later_questions = questions[bisect_right(questions, turns.stop) :]
    for start in [turns.stop, *later_questions[-2:]]:
        for index in range(start, len(messages)):
            kept.add(index)
            if messages[index]["role"] == "assistant":
                break
    return sorted(kept)


def _spans_in_excerpt(
    whole: SpanFinder, excerpt: list[int], turns: range, characters: range, wanted: Sequence[int]
) -> dict[int, list[Span]]:
    """Return the spans of a stretch's `wanted` turns, or none if it reads otherwise in `excerpt`.

    The stretch is the `turns` of the whole conversation, and the `characters` of its text.
    """
    count = len(whole.messages)
    short = whole.for_messages([whole.messages[index] for index in excerpt])
    cuts = [excerpt.index(index) for index in (turns.start, turns.stop) if 0 < index < count]
    positions = short.turn_positions(cuts)
    if not positions:
        return {}
    start = positions[0] if turns.start else 0
    stop = positions[-1] if turns.stop < count else len(short.text)
    if short.text[start:stop] != whole.text[characters.start : characters.stop]:
        return {}

    shift = characters.start - start
    found = {}
    for index in wanted:
        spans = list(short.spans(excerpt.index(index)))
        if all(start <= span.start and span.stop <= stop for span in spans):
            found[index] = [Span(s.start + shift, s.stop + shift, s.closed) for s in spans]
    return found
