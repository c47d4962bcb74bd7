"""The spans of a long conversation, in time that is linear in its turns.

Finding one turn's span renders the whole conversation a few times. So a long one is cut into stretches, and each is
looked at inside a short conversation. That counts only if the template renders the stretch the same way in both.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate, pairwise

from minirl.core.errors import InputError
from minirl.data.spans import Span, SpanFinder
from minirl.data.template import MARK
from minirl.data.turns import SYSTEM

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
