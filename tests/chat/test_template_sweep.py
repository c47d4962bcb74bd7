"""Every chat template that the installed TRL ships. scripts/template_sweep.py also tries rows without a system turn."""

import contextlib
from unittest import mock

import pytest

from minirl.chat import spans
from minirl.chat.format import ChatFormat
from minirl.chat.spans import Span, SpanFinder
from minirl.errors import InputError
from scripts import template_sweep


@pytest.mark.slow
def test_every_template_gives_transformers_text_and_trains_the_assistant_alone():
    counts, faults = template_sweep.sweep(sorted(template_sweep.installed().glob("*.jinja")), only="system, tools")
    assert faults == []
    assert counts["templates"] >= 63
    right = counts["rows right"] + counts["rows dropped and reported, since the template leaves out a turn or a call"]
    assert right + counts["rows refused, as by transformers"] == counts["rows"]
    assert right > 0.9 * counts["rows"] and counts["rows right"] > 0.75 * counts["rows"]
    assert counts["sides compared with generation marks"] > 200


def test_the_sweep_notices_a_trained_header_and_an_untrained_terminator(monkeypatch):
    spans, paths = SpanFinder.spans, [template_sweep.installed() / "qwen3.jinja"]
    for early, short in (1, 0), (0, len("<|im_end|>")):

        def shifted(self, index, early=early, short=short):
            return [Span(start - early, stop - short, closed) for start, stop, closed in spans(self, index)]

        monkeypatch.setattr(SpanFinder, "spans", shifted)
        assert template_sweep.sweep(paths, only="^three turns$")[1]


def long_conversations():
    ask, say, call, result = (getattr(template_sweep, name) for name in ("ask", "say", "call", "result"))
    yield [turn for n in range(18) for turn in (ask(n), say(n, "reasoning_content"))]
    steps = [turn for n in range(18) for turn in (call(n, text=n % 2, thinks="reasoning_content"), result(n))]
    yield [{"role": "system", "content": "System0Z"}, ask(0), *steps, say(99)]
    yield [turn for n in range(7) for turn in (ask(n), call(n, n + 10), result(n), result(n + 10), say(n))]


def assert_stretches_change_nothing(path):
    renderer = ChatFormat(template_sweep.byte_tokenizer(path.read_text("utf-8")))
    for turns in long_conversations():
        found = []
        for stretch in spans.STRETCH, len(turns):
            with mock.patch.object(spans, "STRETCH", stretch), contextlib.suppress(InputError):
                first = next(place for place, turn in enumerate(turns) if turn["role"] == "assistant")
                found.append(renderer.supervised(turns[:first], [turns[first:]], {"tools": template_sweep.TOOLS}))
        assert found[:1] == found[1:], path.name


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gptoss", "gemma4", "glm4moe", "deepseekv3"])
def test_a_long_conversation_has_the_same_spans_in_stretches_as_whole(name):
    assert_stretches_change_nothing(template_sweep.installed() / f"{name}.jinja")
