"""`minirl generate` as a chat, and over a file of prompts."""

import io
import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from minirl import console
from minirl.cli import main
from tests import toys

GREEDY = "--temperature", "0", "--max-new-tokens", "8"


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def greedy(folder, chat):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    new = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=8)[0, len(ids) :]
    return tokenizer.decode(new).removesuffix(tokenizer.eos_token)


def test_a_chat_remembers_its_turns_until_it_is_cleared_and_is_shown_as_it_comes(train, monkeypatch):
    run = train("sft", "data.as_chat=true", "data.system=the play", "train.steps=4").output_dir
    chat, expected = [{"role": "system", "content": "the play"}], []
    for line in "a film", "was good":
        chat.append({"role": "user", "content": line})
        expected.append(greedy(run / "policy", chat))
        chat.append({"role": "assistant", "content": expected[-1]})
    flushed = []

    class Terminal(io.StringIO):
        def flush(self):
            flushed.append(self.getvalue())

    monkeypatch.setattr("sys.stdin", io.StringIO("a film\n\nwas good\n/clear\na film\n"))
    monkeypatch.setattr("sys.stdout", terminal := Terminal())
    assert main(["generate", str(run), *GREEDY]) == 0
    assert terminal.getvalue() == "".join(console.plain(text).plain + "\n" for text in [*expected, expected[0]])
    assert len(set(flushed)) > 6


def test_ctrl_c_ends_a_reply_and_the_chat_goes_on(toy, monkeypatch, capsys):
    class Terminal(io.StringIO):
        flushes = 0

        def flush(self):
            self.flushes += 1
            if self.flushes == 3:
                raise KeyboardInterrupt

    monkeypatch.setattr("sys.stdin", io.StringIO("a film\n/clear\na film\n"))
    monkeypatch.setattr("sys.stdout", terminal := Terminal())
    assert main(["generate", str(toy / "model"), *GREEDY]) == 0
    whole = console.plain(greedy(toy / "model", [{"role": "user", "content": "a film"}])).plain
    assert terminal.getvalue().endswith(f"\n{whole}\n")
    assert len(terminal.getvalue()) < 2 * len(f"{whole}\n")
    assert capsys.readouterr().err.count("[cut off") == 1


def test_a_chat_that_fills_the_context_says_what_it_drops(tmp_path, monkeypatch, capsys):
    model = toys.save_model(tmp_path / "model", max_position_embeddings=96)
    monkeypatch.setattr("sys.stdin", io.StringIO("the film was good\n" * 8 + "x " * 200 + "\n"))
    assert main(["generate", str(model), *GREEDY]) == 0
    said = capsys.readouterr().err
    assert "oldest exchange is dropped" in said
    assert "more than the 88 tokens" in said


def test_a_file_of_prompts_gives_rewarded_completions_that_make_preference_pairs(train, tmp_path):
    (tmp_path / "more.py").write_text(
        "def size(completions, worth):\n    return [len(c) * w for c, w in zip(completions, worth)]\n"
    )
    toys.write_rows(
        tmp_path / "rows.jsonl", [{"question": f"Review {n}", "worth": n + 1, "group": "x"} for n in range(5)]
    )
    data = f"data.path={tmp_path}/rows.jsonl", "data.columns.prompt=question"
    run = train("grpo", *data, f"rewards.size.function={tmp_path}/more.py:size", "rewards.size.weight=2").output_dir
    command = ["generate", str(run), "--prompts", str(tmp_path / "rows.jsonl"), "-n", "3", "--rewards", "--out"]
    assert main([*command, str(tmp_path / "one.jsonl")]) == main([*command, str(tmp_path / "two.jsonl")]) == 0
    records = read(tmp_path / "one.jsonl")
    assert records == read(tmp_path / "two.jsonl")
    assert [(r["group"], r["prompt"], r["data_group"]) for r in records] == [
        (n // 3, f"Review {n // 3}", "x") for n in range(15)
    ]
    for record in records:
        assert record["rewards"]["size"] == len(record["completion"]) * record["worth"]
        assert record["reward"] == pytest.approx(record["rewards"]["low"] + 2 * record["rewards"]["size"])
        assert record["tokens"] <= 6  # the run's own limit

    groups = [sorted(records[start : start + 3], key=lambda record: record["reward"]) for start in range(0, 15, 3)]
    pairs = [{"prompt": g[0]["prompt"], "chosen": g[-1]["completion"], "rejected": g[0]["completion"]} for g in groups]
    toys.write_rows(tmp_path / "pairs.jsonl", pairs)
    assert train("dpo", f"data.path={tmp_path}/pairs.jsonl", out="again").step == 2


def test_a_reward_model_rates_the_file_and_a_reward_without_its_column_is_named(train, toy, tmp_path, capsys):
    (tmp_path / "more.py").write_text("def size(chosen):\n    return list(map(len, chosen))\n")
    judge = train("reward", out="judge").output_dir / "reward"
    run = train("grpo", f"rewards.judge.model={judge}", f"rewards.size.function={tmp_path}/more.py:size").output_dir
    assert main(["generate", str(run), "--rewards", "--out", str(tmp_path / "out.jsonl"), "a film", "a play"]) == 0
    assert [list(record["rewards"]) for record in read(tmp_path / "out.jsonl")] == [["low", "judge"]] * 2
    assert "needs `chosen`" in capsys.readouterr().err


def test_a_plain_model_writes_to_standard_output(toy, tmp_path, capsys):
    toys.write_rows(tmp_path / "rows.jsonl", [{"prompt": "a film"}])
    assert main(["generate", str(toy / "model"), "--prompts", str(tmp_path / "rows.jsonl"), *GREEDY]) == 0
    record = json.loads(capsys.readouterr().out)
    assert record["completion"] == greedy(toy / "model", [{"role": "user", "content": "a film"}])
    assert "reward" not in record


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a", "--out", __file__], "exists"),
        (["a", "--prompts", "rows.jsonl"], "but not both"),
        (["--prompts", "rows.jsonl", "optimizer.lr=1"], "is not for generate"),
        (["caf\udce9"], "not UTF-8"),
        (["-n", "2"], "need prompts"),
        (["a", "-n", "0"], "from 1 to 1024"),
        (["a", "-n", "2", "--temperature", "0"], "all would be the same"),
        (["--prompts", "gone.jsonl"], "gone.jsonl"),
    ],
)
def test_refusals(toy, capsys, words, message):
    assert main(["generate", str(toy / "model"), *words]) == 2
    assert message in capsys.readouterr().err


def test_any_model_takes_rewards_and_data_settings_and_keeps_every_column(toy, tmp_path, capsys):
    row = {"question": "a film", "reward": 7, "data_reward": 8, "score": float("nan")}
    path = toys.write_rows(tmp_path / "rows.jsonl", [row])
    settings = "data.columns.prompt=question", f"rewards.low.function={toy}/rewards.py:low_ids", "rollout.top_k=5"
    assert main(["generate", str(toy / "model"), "--prompts", str(path), *settings, *GREEDY]) == 0
    record = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert record["completion"] == greedy(toy / "model", [{"role": "user", "content": "a film"}])
    assert 0 <= record["reward"] == record["rewards"]["low"] <= 1
    assert (record["data_data_reward"], record["data_reward"], record["score"]) == (7, 8, None)
