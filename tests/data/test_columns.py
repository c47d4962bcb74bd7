"""Every layout gives the prompt and replies that it means."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minirl.chat.messages import split_text
from minirl.config.settings import DataSettings
from minirl.data.columns import Columns
from minirl.data.layouts import parse_row
from minirl.data.readers import Record
from minirl.errors import InputError
from tests.data.chat import assistant, system, trained_text, user
from tests.toy_tokenizers import BOS, EOS, make_tokenizer

S, Q, GOOD, BAD = system("Be kind"), user("Colour?"), assistant("red"), assistant("7")
HH = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Colour?\n\nAssistant:"


def gpt(role, text):
    return {"from": role, "value": text}


def normal(values, kind, **settings):
    return parse_row(Columns(Record("the row", values), DataSettings(path="", **settings)), kind)


PAIRS = {
    "explicit": {"prompt": [S, Q], "chosen": [GOOD], "rejected": [BAD]},
    "implicit": {"chosen": [S, Q, GOOD], "rejected": [S, Q, BAD]},
    "prompt repeated": {"prompt": [S, Q], "chosen": [S, Q, GOOD], "rejected": [S, Q, BAD]},
    "question repeated": {"prompt": [S, Q], "chosen": [Q, GOOD], "rejected": [Q, BAD]},
    "ultrafeedback": {"prompt": "Colour?", "chosen": [S, Q, GOOD], "rejected": [S, Q, BAD], "messages": [S, Q, GOOD]},
    "messages with a reply": {"messages": [S, Q, GOOD], "chosen": GOOD, "rejected": BAD},
    "string prompt": {"system": "Be kind", "prompt": "Colour?", "chosen": [GOOD], "rejected": [BAD]},
    "string replies": {"prompt": [S, Q], "chosen": "red", "rejected": "7"},
    "orca": {"system": "Be kind", "question": "Colour?", "chosen": "red", "rejected": "7"},
    "alpaca": {"system": "Be kind", "instruction": "Colour?", "input": "", "chosen": "red", "rejected": "7"},
    "sharegpt": {
        "conversations": [gpt("system", "Be kind"), gpt("human", "Colour?")],
        "chosen": gpt("gpt", "red"),
        "rejected": gpt("gpt", "7"),
    },
    "openai": {"input": {"messages": [S, Q], "tools": []}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    "nulls": {
        "prompt": [S, Q | {"tool_calls": None}],
        "chosen": [GOOD | {"name": None}],
        "rejected": [BAD],
        "tools": None,
    },
    "parts": {"prompt": [S, user([{"type": "text", "text": "Colour?"}])], "chosen": [GOOD], "rejected": [BAD]},
    "headers": {" Prompt": [S, Q], "CHOSEN": [GOOD], "Rejected ": [BAD]},
    "spare columns": {"id": 3, "text": "x", "label": "maybe", "prompt": [S, Q], "chosen": [GOOD], "rejected": [BAD]},
}


@pytest.mark.parametrize("layout", PAIRS)
def test_every_layout_of_a_pair_gives_each_turn_once(examples, tokenizer, layout):
    prompt = tokenizer.apply_chat_template([S, Q], add_generation_prompt=True, return_dict=False)
    good, bad = tokenizer.encode("red<|im_end|>"), tokenizer.encode("7<|im_end|>")
    expected = {
        "pairs": [([good, bad], None)],
        "labelled": [([good], True), ([bad], False)],
        "completions": [([good], None)],
        "prompts": [([], None)],
    }
    for kind, rows in expected.items():
        found = examples([PAIRS[layout]], kind)
        assert [(each.completions, each.label) for each in found] == rows
        assert all((each.prompt, each.source, each.trained) == (prompt, [S, Q], None) for each in found)


@pytest.mark.parametrize(
    "values",
    [
        {"messages": [user("a\nb"), assistant("c"), user("d\ne"), assistant("f")], "prompt": "a\nb"},
        {"messages": json.dumps([user("a\nb"), assistant("c"), user("d\ne"), assistant("f")])},
        {"conversations": [gpt("human", "a\nb"), gpt("gpt", "c"), gpt("human", "d\ne"), gpt("gpt", "f")]},
        {"instruction": "d", "input": "e", "output": "f", "history": [["a\nb", "c"]], "text": "formatted"},
    ],
)
def test_conversations_are_imitated_whole_and_judged_by_their_last_reply(values):
    turns = [user("a\nb"), assistant("c"), user("d\ne"), assistant("f")]
    imitated, judged = normal(values, "completions"), normal(values | {"label": 1}, "labelled")
    assert (imitated.prompt, imitated.replies) == (turns[:1], [turns[1:]])
    assert (judged.prompt, judged.replies, judged.label) == (turns[:3], [turns[3:]], True)
    assert normal(values, "prompts").prompt == turns[:3]


def test_an_unanswered_conversation_is_the_prompt_whole():
    assert normal({"messages": [Q, GOOD, Q]}, "prompts").prompt == [Q, GOOD, Q]


def test_tools_reach_the_template_and_the_columns(examples, tokenizer):
    tools = [{"type": "function", "function": {"name": "paint"}}]
    called = [gpt("human", "a"), gpt("function_call", '{"name": "paint"}'), gpt("observation", "ok"), gpt("gpt", "b")]
    (example,) = examples([{"conversations": called, "tools": json.dumps(tools)}], "completions")
    assert f"Tools: {json.dumps(tools)}" in tokenizer.decode(example.prompt)
    assert trained_text(example, tokenizer) == ['<call>{"name": "paint"}</call><|im_end|>', "b<|im_end|>"]
    assert example.columns == {"tools": tools}
    assert normal({"messages": [Q], "tools": "[]"}, "prompts").columns["tools"] == []


@pytest.mark.parametrize(
    ("chosen", "rejected", "prompt"),
    [
        ("Go on", "Go on now", "Go on"),
        ("Go on", "Go onward", "Go"),
        ("up ", "down", ""),
        ("Why?\n\nBecause", "Why?\n\nBeats me", "Why?\n\n"),
        (HH + " I think red", HH + " I think 7", HH),
        (HH + " red\n\nHuman: Sure?\n\nAssistant: yes", HH + " 7\n\nHuman: Sure?\n\nAssistant: yes", HH),
    ],
)
def test_an_implicit_prompt_ends_between_words_or_at_the_assistants_turn(examples, tokenizer, chosen, rejected, prompt):
    (pair,) = examples([{"chosen": chosen, "rejected": rejected}], "pairs")
    assert pair.source == prompt
    assert [tokenizer.decode(ids) for ids in pair.completions] == [
        text[len(prompt) :] + EOS for text in (chosen, rejected)
    ]


@settings(derandomize=True, database=None, deadline=None)
@given(*[st.text("ab \n", max_size=6)] * 3)
def test_splitting_loses_no_text_and_cuts_no_word(start, one, other):
    prompt, replies = split_text([start + one, start + other])
    assert [prompt + reply for reply in replies] == [start + one, start + other]
    assert not any(prompt[-1:].isalpha() and reply[:1].isalpha() for reply in replies)
    assert prompt.split()[: len(start.split()[:-1])] == start.split()[:-1]


@pytest.mark.parametrize(("bos", "start"), [(True, BOS), (False, EOS)])
def test_an_empty_prompt_gets_a_start_token_and_is_reported(examples, capsys, bos, start):
    tokenizer = make_tokenizer(bos=bos)
    (pair,) = examples([{"chosen": "up ", "rejected": ""}], "pairs", tokenizer)
    assert [tokenizer.decode(ids) for ids in (pair.prompt, *pair.completions)] == [start, "up " + EOS, EOS]
    report = capsys.readouterr().err
    assert "1 with an empty prompt" in report
    assert "1 with an empty reply" in report


@pytest.mark.parametrize(
    ("values", "prompt"),
    [
        ({"prompt": "Colour?", "chosen": "red", "rejected": "7"}, [Q]),
        ({"chosen": HH + " red", "rejected": HH + " 7"}, [user("Hi"), assistant("Hello"), Q]),
        ({"prompt": HH, "chosen": " red", "rejected": " 7"}, [user("Hi"), assistant("Hello"), Q]),
    ],
)
def test_plain_strings_become_turns_only_when_asked(values, prompt):
    assert isinstance(normal(values, "pairs").prompt, str)
    row = normal(values, "pairs", as_chat=True)
    assert (row.prompt, row.replies) == (prompt, [[GOOD], [BAD]])
    assert normal(values, "prompts", as_chat=True).prompt == prompt


def test_labels_as_people_write_them(data):
    labels = ["false", "0", 0, "No", False, "TRUE", " yes", 1, 1.0, True]
    rows = data([{"prompt": "a", "completion": "b", "label": label} for label in labels], "labelled").train
    assert rows.labels.dtype == bool
    assert rows.labels.tolist() == [each.label for each in rows.take(range(10))] == [False] * 5 + [True] * 5


@pytest.mark.parametrize("label", ["maybe", None, "", 2, -1, 0.5])
def test_other_labels_are_errors_that_name_the_row(data, label):
    rows = [{"prompt": "a", "completion": "b", "label": value} for value in (True, label)]
    with pytest.raises(InputError, match=r"rows0\.jsonl, row 2: `label` is"):
        data(rows, "labelled")


def test_undesirable_rows_are_not_imitated(examples, tokenizer, capsys):
    rows = [{"messages": [Q, BAD], "label": False}, {"messages": [Q, GOOD], "label": True}]
    assert [trained_text(each, tokenizer) for each in examples(rows, "completions")] == [["red<|im_end|>"]]
    assert "1 dropped: labelled undesirable" in capsys.readouterr().err


def test_other_columns_keep_their_exact_values(examples):
    spares = [{"answer": "007", "when": "2024-01-02", "extra": {"a": [1, None]}}, {"answer": 2**70, "margin": 1.0}]
    found = examples([{"prompt": "a"} | spare for spare in spares], "prompts")
    assert json.dumps([each.columns for each in found]) == json.dumps(spares)
    (pair,) = examples([{"prompt": "a", "chosen": "b", "rejected": "c", "Margin": 0.5}], "pairs")
    assert pair.columns == {"margin": 0.5, "Margin": 0.5}


def test_columns_can_be_mapped_swapped_and_templated():
    row = normal({"question": "Q", "solution": 1.5}, "prompts", columns={"prompt": "question", "answer": "Solution"})
    assert (row.prompt, row.columns) == ("Q", {"question": "Q", "prompt": "Q", "solution": 1.5, "answer": 1.5})
    swap = {"chosen": "rejected", "rejected": "chosen"}
    assert normal({"prompt": "a", "chosen": "b", "rejected": "c"}, "pairs", columns=swap).replies == ["c", "b"]
    template = 'Q: {The Question} {n} {{n}} {"a": 1}'
    row = normal({"the question": "{n} ${x}", "n": 3, "completion": "b"}, "completions", prompt_template=template)
    assert (row.prompt, row.replies) == ('Q: {n} ${x} 3 {n} {"a": 1}', ["b"])


@pytest.mark.parametrize(
    ("values", "note"),
    [
        ({"history": [1], "prompt": "a", "chosen": "b", "rejected": "c"}, "`history`, which looks like a part"),
        ({"prompt": "a", "chosen": "a b", "rejected": "a c"}, "repeat the prompt"),
    ],
)
def test_doubtful_rows_are_reported(data, capsys, values, note):
    data([values], "pairs")
    assert note in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rows", "kind", "options", "message"),
    [
        ([{"question": "a", "answer": "b"}], "prompts", {}, r"has `question`, `answer`.*data\.columns"),
        ([{"prompt": "a", "completion": "b"}], "pairs", {}, "needs `chosen` and `rejected`"),
        ([{"prompt": "a", "completion": "b"}], "labelled", {}, "needs `label`"),
        ([{"prompt": "a", "completion": None}], "completions", {}, r"`completion` \(null\)"),
        ([{"prompt": "a", "chosen": "b", "rejected": None}], "pairs", {}, "`rejected` must be text, not null"),
        ([{"prompt": "a", "completion": 1.5}], "completions", {}, "must be text"),
        ([{"prompt": "a", "chosen": "b", "rejected": "c"}, {"chosen": "b", "rejected": "c"}], "pairs", {}, "layout"),
        ([{"prompt": "a", "Prompt": "b"}], "prompts", {}, "two columns"),
        ([{"prompt": "a"}], "prompts", {"columns": {"prompt": "query"}}, "names the column 'query'"),
        ([{"prompt": "a"}], "prompts", {"prompt_template": "{query}"}, "prompt_template names"),
        ([{"text": "a"}], "completions", {"as_chat": True}, "no prompt column"),
        ([{"messages": [{"role": "narrator", "content": "a"}]}], "prompts", {}, "role 'narrator'"),
        ([{"messages": [user([{"type": "image"}])]}], "prompts", {}, "reads text alone"),
        ([{"messages": [Q] * 1001}], "prompts", {}, "more than 1,000 turns"),
        ([{"prompt": [Q, GOOD | {"tool_calls": [{"name": "f"}]}]}], "prompts", {}, "ends with a tool call"),
        ([{"prompt": [user("other")], "chosen": [Q, GOOD], "rejected": [Q, BAD]}], "pairs", {}, "do not begin with"),
        (
            [{"prompt": [Q], "preferred_output": [Q, GOOD], "non_preferred_output": [BAD], "input": {"messages": [Q]}}],
            "pairs",
            {},
            "one reply repeats",
        ),
        ([{"system": "other", "messages": [S, Q]}], "prompts", {}, "`system` differs"),
        ([{"prompt": "a\ud83d"}], "prompts", {}, "cut in two"),
    ],
)
def test_faults_name_the_file_the_row_and_the_cause(data, rows, kind, options, message):
    with pytest.raises(InputError, match=rf"rows0\.jsonl, row {len(rows)}: .*{message}"):
        data(rows, kind, **options)


def test_the_weight_of_a_prefill_does_not_take_the_reply_out_of_training(examples):
    def tokens(**marks):
        prompt = [{"role": "user", "content": "Colour?"}, {"role": "assistant", "content": "It is", **marks}]
        (example,) = examples([{"prompt": prompt, "completion": " red"}], "completions")
        return example.prompt, example.completions, example.trained

    assert tokens(weight=0) == tokens()
