"""Every chat template that the installed TRL ships. scripts/template_sweep.py also tries rows without a system turn."""

import pytest

from minirl.data.spans import Span, SpanFinder
from scripts import template_sweep


@pytest.mark.slow
def test_every_template_gives_transformers_text_and_trains_the_assistant_alone():
    counts, faults = template_sweep.sweep(sorted(template_sweep.installed().glob("*.jinja")), only="system, tools")
    assert faults == []
    assert counts["templates"] >= 63
    assert counts["rows right"] + counts["rows refused, as by transformers"] == counts["rows"]
    assert counts["rows right"] > 0.9 * counts["rows"]
    assert counts["sides compared with generation marks"] > 200


def test_the_sweep_notices_a_trained_header_and_an_untrained_terminator(monkeypatch):
    spans, paths = SpanFinder.spans, [template_sweep.installed() / "qwen3.jinja"]
    for early, short in (1, 0), (0, len("<|im_end|>")):

        def shifted(self, index, early=early, short=short):
            return [Span(start - early, stop - short, closed) for start, stop, closed in spans(self, index)]

        monkeypatch.setattr(SpanFinder, "spans", shifted)
        assert template_sweep.sweep(paths, only="^three turns$")[1]
