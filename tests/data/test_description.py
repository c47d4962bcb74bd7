"""What `minirl check` prints."""

import re

import pytest
import yaml

from minirl.cli import main
from tests.data.chat import assistant, user

RECIPES = {"pairs": "dpo", "labelled": "kto", "completions": "sft", "prompts": "grpo"}


@pytest.fixture
def report(toy, write, tmp_path, capsys):
    """`report(rows, kind, **data)` returns what the command prints, with single spaces."""

    def report(rows, kind, max_length=256, reserve=0, **data):
        config = {
            "recipe": RECIPES[kind],
            "model": {"name": str(toy / "model")},
            "data": {"path": write(rows), "max_length": max_length, **data},
        }
        if kind == "prompts":
            config["rollout"] = {"max_new_tokens": reserve}
            config["rewards"] = {"low": {"function": f"{toy}/rewards.py:low_ids"}}
        path = tmp_path / "config.yaml"
        path.write_text(yaml.safe_dump(config))
        assert main(["check", str(path)]) == 0
        return re.sub(" +", " ", capsys.readouterr().out)

    return report


def test_the_figures_for_pairs(report, write):
    texts = [("1", "AAA", "B"), ("1", "AAA", "B"), ("2", "A", "A"), ("3", "A", "BB"), ("4" * 20, "AA", "B")]
    rows = [{"prompt": prompt, "chosen": chosen, "rejected": rejected, "id": 0} for prompt, chosen, rejected in texts]
    text = report(rows, "pairs", max_length=16, eval_path=write([rows[0], rows[0] | {"prompt": "9"}]))
    for line in [
        "5 rows read (prompt/chosen/rejected, plain), 3 kept",
        "other columns: id",
        "prompt 1 1 20 20 20",
        "together 4 5 23 23 23",
        "over the limit of 16 tokens: 1 of 4 (25.0%), by 7 tokens",
        "duplicates of an earlier row: 1 of 3",
        "identical pairs: 1 of 5",
        "chosen is the longer reply: 3 of 4",
        "Training rows: 3",
        "also trained on: 1 of 2",
        "Row 4\n prompt\n context 1 '3'\n chosen\n TRAINED 2 'A' <|endoftext|>\n"
        " rejected\n TRAINED 3 'BB' <|endoftext|>",
    ]:
        assert line in text


def test_class_balance(report):
    rows = [{"prompt": "1", "completion": str(n), "label": n < 1} for n in range(4)]
    assert "desirable: 1 of 4 (25.0%), undesirable: 3 of 4 (75.0%)" in report(rows, "labelled")


def test_prompts_are_measured_against_the_room_that_generation_leaves(report):
    assert "over the limit of 6 tokens: 1 of 2" in report([{"text": "1"}, {"text": "1" * 7}], "prompts", 16, 10)


def test_trained_turns_stand_out_and_users_text_is_not_acted_on(report):
    messages = [user("[red]a[/red] :smile:"), assistant("\x1b[2Jb"), user("c\n TRAINED d"), assistant("e")]
    text = report([{"messages": messages, "\x1b[31m": 1}], "completions")
    assert re.findall(r"^ TRAINED \d+ (.*)", text, re.MULTILINE) == [r"'\x1b[2Jb' <|im_end|>", "'e' <|im_end|>"]
    assert "[red]a[/red] :smile:" in text
    assert "\x1b" not in text


def test_a_token_looks_different_from_its_spelling(report):
    rows = [{"prompt": "a<|im_start|>b", "completion": "c"}]
    assert "'a<|im_start|>b'" in report(rows, "completions")
    assert "'a' <|im_start|> 'b'" in report(rows, "completions", special_tokens="tokens")
