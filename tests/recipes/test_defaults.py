"""Defaults that depend on other settings, and runs that began under other defaults."""

import json

import pytest

import minirl
from minirl import config
from tests import toys


def adapter_alpha(run):
    return json.loads((run.output_dir / "policy/adapter_config.json").read_text())["lora_alpha"]


@pytest.mark.parametrize(
    ("loss", "beta"),
    [("sigmoid", 0.1), ("sigmoid_norm", 5), ("{sigmoid_norm: 1, sft: 1}", 5), ("{sigmoid_norm: 1, sigmoid: 1}", 0.1)],
)
def test_dpos_beta_suits_its_loss(train, loss, beta):
    """A reward is beta times a log-ratio, and both are logged."""
    metrics = train("dpo", f"dpo.loss={loss}", "optimizer.lr=0.01").metrics
    log_ratio = metrics["logps/chosen"] - metrics["reference_logps/chosen"]
    assert abs(log_ratio) > 0.1
    assert metrics["rewards/chosen"] == pytest.approx(beta * log_ratio, rel=1e-4)


@pytest.mark.parametrize(("alpha", "expected"), [("auto", 32), ("null", 6), (5, 5)])
def test_a_new_adapter_gets_its_alpha_and_a_continued_one_keeps_it(train, alpha, expected):
    first = train("sft", "model.lora.rank=3", f"model.lora.alpha={alpha}", "train.steps=1")
    adapter = f"model.name={first.output_dir}/policy"
    second = train("sft", "model.lora.rank=3", "model.lora.alpha=auto", adapter, "train.steps=1", out="second")
    assert adapter_alpha(first) == adapter_alpha(second) == expected


def test_loras_first_update_is_as_large_at_any_rank(train):
    """Under an alpha of twice the rank, the loss falls many times further at the higher rank."""

    def fall(rank):
        settings = f"model.lora.rank={rank}", "model.lora.alpha=auto", "optimizer.lr=1e-5", "train.batch_size=10"
        before, after = toys.lines(train("sft", *settings, out=f"rank{rank}"))
        return before["loss"] - after["loss"]

    assert 0.5 < fall(32) / fall(4) < 2


def test_a_run_keeps_its_values_when_its_shipped_config_has_changed(toy, tmp_path):
    """The first command stands for an earlier release, whose config had another loss and rate."""
    toy_world = [f"model.name={toy}/model", f"data.path={toy}/pairs.jsonl", "train.batch_size=4", "eval.samples=0"]
    earlier = ["dpo.loss=sigmoid", "optimizer.lr=1e-3"]

    def run(folder, *overrides):
        return minirl.run("dpo/sentiment", [*toy_world, f"output_dir={tmp_path / folder}", *overrides])

    run("resumed", *earlier, "train.steps=1")
    for change in "optimizer.lr=2e-5", "optimizer={lr: 2e-5}", "dpo.loss.sft=1":
        with pytest.raises(minirl.InputError, match="cannot go on"):
            run("resumed", change, "train.steps=2")
    resumed = run("resumed", "train.steps=2", "dpo={ld_alpha: 1}")
    toys.assert_same_run(resumed, run("straight", *earlier, "train.steps=2"))
    branch = run("branch", "train.steps=3", f"resume={resumed.output_dir}/checkpoints/step-000002")
    assert branch.metrics["lr"] == 2e-5


def test_a_shipped_config_takes_another_recipe():
    assert config.load("dpo/sentiment", ["recipe=kto"]).name == "kto"
    with pytest.raises(minirl.InputError, match="dpo does not apply"):
        config.load("dpo/sentiment", ["recipe=kto", "dpo.beta=1"])


def test_a_run_that_began_with_twice_the_rank_as_alpha_keeps_it(train, toy, tmp_path):
    train("sft", "model.lora.rank=3", "model.lora.alpha=null", "train.steps=1")
    without_alpha = toys.config(toy, "sft", tmp_path / "run")
    without_alpha["model"]["lora"] = {"rank": 3}
    straight = train("sft", "model.lora.rank=3", "model.lora.alpha=6", out="straight")
    toys.assert_same_run(minirl.run(without_alpha), straight)
