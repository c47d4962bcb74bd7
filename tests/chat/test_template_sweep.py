"""The chat templates that the installed TRL ships, against transformers' rendering."""

import pytest

from minirl.chat import spans
from minirl.chat.format import ChatFormat
from minirl.errors import InputError
from scripts.template_sweep import SYSTEM, TOOLS, ask, byte_tokenizer, call, installed, result, say, sweep

# Between them, these have reasoning that is dropped later, results inside the model's turn, calls
# with terminators of their own, turns that nothing closes, and generation marks.
FAMILIES = ["qwen3", "llama3_1", "gptoss", "gemma4", "glm4moe", "deepseekv3", "qwen3_training"]
DROPPED = "rows dropped and reported, since the template leaves out a turn or a call"


def template(name):
    return installed() / f"{name}.jinja"


@pytest.mark.slow
def test_common_templates_give_transformers_text_and_train_the_assistant_alone():
    counts, faults = sweep([template(name) for name in FAMILIES], only="system, tools")
    assert faults == []
    assert counts["rows right"] > 0.75 * counts["rows"]
    assert counts["sides compared with generation marks"] > 10


@pytest.mark.slow
@pytest.mark.release
def test_every_template_gives_transformers_text_and_trains_the_assistant_alone():
    """scripts/template_sweep.py also tries the rows without a system turn or without tools."""
    counts, faults = sweep(sorted(installed().glob("*.jinja")), only="system, tools")
    assert faults == []
    assert counts["templates"] >= 63
    taken = counts["rows right"] + counts[DROPPED]
    assert taken + counts["rows refused, as by transformers"] == counts["rows"]
    assert taken > 0.9 * counts["rows"]
    assert counts["rows right"] > 0.75 * counts["rows"]
    assert counts["sides compared with generation marks"] > 200


@pytest.mark.parametrize(("early", "short"), [(1, 0), (0, len("<|im_end|>"))])
def test_the_sweep_notices_a_trained_header_and_an_untrained_terminator(monkeypatch, early, short):
    right_spans = spans.SpanFinder.spans

    def wrong_spans(self, index):
        for start, stop, closed in right_spans(self, index):
            yield spans.Span(start - early, stop - short, closed)

    monkeypatch.setattr(spans.SpanFinder, "spans", wrong_spans)
    _, faults = sweep([template("qwen3")], only="^three turns$")
    assert faults


def long_conversations():
    """Yield a prompt and the many turns after it: of a chat, of an agent, and of both."""
    chat = []
    agent = []
    for n in range(18):
        chat += [ask(n), say(n, "reasoning_content")]
        agent += [call(n, text=n % 2, thinks="reasoning_content"), result(n)]
    both = []
    for n in range(7):
        both += [ask(n), call(n, n + 10), result(n), result(n + 10), say(n)]
    yield chat[:1], chat[1:]
    yield [SYSTEM, ask(0)], [*agent, say(99)]
    yield both[:1], both[1:]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "qwen3",
        "gemma4",
        pytest.param("llama3_1", marks=pytest.mark.release),
        pytest.param("gptoss", marks=pytest.mark.release),
        pytest.param("glm4moe", marks=pytest.mark.release),
        pytest.param("deepseekv3", marks=pytest.mark.release),
    ],
)
def test_a_long_conversation_has_the_same_spans_in_stretches_as_whole(monkeypatch, name):
    chat = ChatFormat(byte_tokenizer(template(name).read_text("utf-8")))

    def tokenise_all():
        found = []
        for prompt, turns in long_conversations():
            try:
                found.append(chat.supervised(prompt, [turns], {"tools": TOOLS}))
            except InputError:  # some templates take one call at a time
                found.append(None)
        return found

    in_stretches = tokenise_all()
    monkeypatch.setattr(spans, "STRETCH", 1000)
    assert in_stretches == tokenise_all()
    assert in_stretches.count(None) <= 1
