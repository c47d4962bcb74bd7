"""What a run shows of its groups and rewards: in samples.jsonl, its warnings, the report and `check --sample`."""

import json
import statistics

import pytest
import yaml

import minirl
from minirl.cli import main
from minirl.runs.health import Health
from tests import toys

REWARDS = {"rewards.never": lambda completions: [0.0] * len(completions), "rewards.never.weight": 0.5}


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_whole_groups_are_logged_with_each_reward_the_advantage_and_the_ending(toy, tmp_path):
    changes = REWARDS | {"rollout.missing_end_penalty": 2.0, "train.steps": 4}
    samples = read(minirl.run(toys.config(toy, "grpo", tmp_path / "run"), changes).output_dir / "samples.jsonl")
    assert [(s["step"], s["group"]) for s in samples] == [(s, g) for s in range(1, 5) for g in (0, 0, 0, 1, 1, 1)]
    assert {sample["ended"] for sample in samples} >= {"max_new_tokens", "stop"}
    for start in range(0, len(samples), 3):
        totals = [sample["reward"] for sample in samples[start : start + 3]]
        for sample in samples[start : start + 3]:
            assert sample["prompt"] == samples[start]["prompt"]
            assert sample["rewards"].keys() == {"low", "never"}
            assert sample["reward"] == pytest.approx(
                sample["rewards"]["low"] - 2 * (sample["ended"] == "max_new_tokens")
            )
            expected = (sample["reward"] - statistics.mean(totals)) / (statistics.stdev(totals) + 1e-4)
            assert sample["advantage"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("recipe", "steps"), [("grpo", 2), ("ppo", 6)])
def test_a_reward_that_never_varies_is_named_once(toy, tmp_path, capsys, recipe, steps):
    run = minirl.run(toys.config(toy, recipe, tmp_path / "run"), REWARDS | {"train.steps": steps}).output_dir
    said = capsys.readouterr().err
    assert said.count("the reward never does not vary") == 1
    assert "the reward low" not in said
    assert all("advantage" in sample for sample in read(run / "samples.jsonl"))


@pytest.mark.parametrize(
    ("shares", "warned"), [([0, 0, 0.25, 0, 0, 0, 0], True), ([0, 0.5, 0, 0.25, 0, 0.5, 0], False)]
)
def test_a_reward_that_pays_once_in_many_groups_is_warned_of(shares, warned):
    health = Health()
    lines = [{"step": n, "reward/format": share / 8, "reward_varies/format": share} for n, share in enumerate(shares)]
    assert ["format" in text for line in lines for text in health.observe(line)] == [True] * warned


@pytest.mark.with_report
def test_the_report_leads_with_the_table_and_shows_groups_as_text(toy, tmp_path):
    toys.write_rows(tmp_path / "rows.jsonl", [{"prompt": f"<script>{n}</script>"} for n in range(10)])
    changes = REWARDS | {"data.path": tmp_path / "rows.jsonl", "data.eval_fraction": 0.3, "eval.samples": 1}
    run = minirl.run(toys.config(toy, "grpo", tmp_path / "run"), changes).output_dir
    page, card = (run / "report.html").read_text(), (run / "policy" / "README.md").read_text()
    order = "95% interval", "greedy/reward", "never does not vary", 'alt="reward/never"', 'alt="loss"', "Advantage"
    assert [page.index(each) for each in order] == sorted(page.index(each) for each in order)
    assert "<script>" not in page
    assert page.count('<table class="group">') == 4
    assert card.index("| eval | greedy/reward | 3 |") < card.index("## Training") < card.index("optimizer.lr: 0.001")
    assert str(tmp_path) not in card


def test_check_tries_the_rewards_and_writes_nothing(toy, tmp_path, capsys):
    (tmp_path / "more.py").write_text("def first(prompts):\n    return [n == 0 for n in range(len(prompts))]\n")
    config = toys.config(toy, "grpo", tmp_path / "run") | {
        "rewards": {"rare": {"function": f"{tmp_path}/more.py:first"}}
    }
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    assert main(["check", str(tmp_path / "config.yaml"), "--sample"]) == 0
    shown = capsys.readouterr().out
    assert (shown.count("reward: rare 1; "), shown.count("reward: rare 0; ")) == (1, 23)
    assert "1 of 8 groups (12%) would give a signal" in shown
    assert not (tmp_path / "run").exists()
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(toys.config(toy, "sft", tmp_path / "run")))
    assert main(["check", str(tmp_path / "config.yaml"), "--sample"]) == 2
    assert "--sample is for the recipes that sample" in capsys.readouterr().err
