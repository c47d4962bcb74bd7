"""Rows that do not fit. With the toy tokenizer a digit or a capital is one token."""

import random
import re
from functools import partial
from itertools import pairwise

import pytest

from minirl.errors import InputError
from tests.data.chat import assistant, system, trained_text, user
from tests.toy_tokenizers import BOS, EOS, make_tokenizer

FITS = {"prompt": "1", "chosen": "A", "rejected": "B"}


@pytest.fixture
def data(data):
    return partial(data, overlong="truncate")


def test_rows_with_nothing_to_learn_are_dropped_and_counted_also_from_the_cache(data, capsys):
    rows = [
        FITS,
        {"prompt": "1" * 20, "chosen": "A", "rejected": "B"},
        {"prompt": "1" * 16, "chosen": "A", "rejected": "B"},
        {"prompt": "1", "chosen": "X" * 20 + "A", "rejected": "X" * 20 + "B"},
        {"prompt": "1", "chosen": "A", "rejected": "A"},
    ]
    for _ in range(2):
        assert len(data(rows, "pairs", max_length=16).train) == 1
        report = capsys.readouterr().err
        assert "5 rows read (prompt/chosen/rejected, plain), 1 kept" in report
        assert "2 dropped: the prompt alone fills 16 tokens (first: row 2)" in report
        assert "1 dropped: chosen and rejected are identical after truncation (first: row 4)" in report
        assert "1 dropped: chosen and rejected are identical (first: row 5)" in report
    with pytest.raises(InputError, match=r"no row is left of 4\n.*dropped"):
        data(rows[1:], "pairs", max_length=16)


@pytest.mark.parametrize(
    ("bos", "chosen", "prompt", "kept", "reason"),
    [
        (False, "X" * 5, "0123456789", "X" * 5 + EOS, None),
        (False, "X" * 8, "3456789", "X" * 8 + EOS, "the prompt's start ("),
        (True, "X" * 8, BOS + "456789", "X" * 8 + EOS, "the prompt's start ("),
        (False, "X" * 30, "6789", "X" * 12, "the prompt's start and the completion's end"),
    ],
)
def test_the_completion_and_the_end_of_the_prompt_are_kept(examples, capsys, bos, chosen, prompt, kept, reason):
    tokenizer = make_tokenizer(bos=bos)
    (pair,) = examples([{"prompt": "0123456789", "chosen": chosen, "rejected": "B"}], "pairs", tokenizer, max_length=16)
    assert [tokenizer.decode(ids) for ids in (pair.prompt, *pair.completions)] == [prompt, kept, "B" + EOS]
    report = capsys.readouterr().err
    assert f"1 truncated: {reason}" in report if reason else "truncated" not in report


def test_a_cut_conversation_ends_on_a_trained_token(examples, tokenizer):
    messages = [user("1"), assistant("A"), user("2" * 100), assistant("B")]
    (example,) = examples([{"messages": messages}], "completions", max_length=60)
    assert trained_text(example, tokenizer) == [tokenizer.decode(example.completions[0])] == ["A<|im_end|>"]


def test_prompts_leave_room_to_generate(examples, tokenizer):
    (example,) = examples([{"prompt": "0123456789"}, {"prompt": "1" * 16}], "prompts", max_length=16, reserve=13)
    assert tokenizer.decode(example.prompt) == "789"
    with pytest.raises(InputError, match="max_new_tokens"):
        examples([{"prompt": "1"}], "prompts", max_length=16, reserve=16)


def test_overlong_rows_can_be_dropped_or_refused(data):
    rows = [FITS, {"prompt": "1", "chosen": "A", "rejected": "X" * 15}]
    assert len(data(rows, "pairs", max_length=17, overlong="drop").train) == 2
    assert len(data(rows, "pairs", max_length=16, overlong="drop").train) == 1
    with pytest.raises(InputError, match="row 2: 1 tokens of prompt and 16 of completion"):
        data(rows, "pairs", max_length=16, overlong="error")


@pytest.mark.parametrize("bos", [False, True])
@pytest.mark.parametrize("limit", [2, 3, 7, 16])
def test_split_text_trains_every_token_once(examples, bos, limit):
    tokenizer, rng = make_tokenizer(bos=bos), random.Random(limit)
    texts = ["".join(rng.choices(["7", " the", "é", "\n\n"], k=rng.randint(1, 40))) for _ in range(20)]
    found = examples([{"text": text} for text in texts], "completions", tokenizer, max_length=limit, overlong="split")
    wanted = [pair for text in texts for pair in pairwise([*tokenizer.encode(text), tokenizer.eos_token_id])]
    assert [pair for each in found for pair in pairwise(each.prompt[-1:] + each.completions[0])] == wanted
    assert all(each.trained is None and len(each.prompt + each.completions[0]) <= limit for each in found)


def test_cut_text_is_counted_and_points_to_split(data, capsys):
    data([{"text": "1" * 99}], "completions", max_length=20)
    assert "80 of the text's 100 tokens (80%) are cut. data.overlong=auto" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("template", "kind"),
    [("chatml", "prompts"), ("llama3", "completions"), ("thinking", "pairs"), ("thinking", "prompts")],
)
def test_a_long_chat_loses_its_oldest_turns_and_keeps_its_system_turn_and_markup(examples, template, kind, capsys):
    tokenizer, rng, rows = make_tokenizer(bos=True, template=template), random.Random(0), []
    for _ in range(25):
        said = ["".join(rng.choices("0123456789", k=rng.choice([3, 9, 46]))) for _ in range(rng.choice([1, 3, 7]))]
        turns = [(assistant if n % 2 else user)(text) for n, text in enumerate(said)]
        rows.append({"prompt": [system("RULES"), *turns], "chosen": "A" * 29, "rejected": "B"})
    found = examples(rows, kind, tokenizer, max_length=80, reserve=30)
    assert "truncated: the oldest turns and the start of a turn" in capsys.readouterr().err
    for row, example in zip(rows, found, strict=True):
        rules, *turns = row["prompt"]
        assert len(example.prompt) + max(map(len, example.completions), default=30) <= 80
        text = tokenizer.decode(example.prompt)
        kept = re.findall(r"\d+", text)
        recent = [each | {"content": left} for each, left in zip(turns[-len(kept) :], kept, strict=True)]
        assert text == tokenizer.apply_chat_template([rules, *recent], add_generation_prompt=True, tokenize=False)
        assert recent[0]["role"] == "user"
        assert recent == turns[-len(kept) :] or (len(kept) == 1 and turns[-1]["content"].endswith(kept[0]))
