import sys

import pytest
import yaml

from minirl import InputError, config
from minirl.cli import main, tune, tune_worker
from minirl.train.memory import Estimator
from minirl.train.setup import Setup
from tests import toys


@pytest.fixture
def path(toy, tmp_path):
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(toys.config(toy, "dpo", tmp_path / "run")))
    return str(tmp_path / "mine.yaml")


@pytest.mark.slow
def test_tune_ends_with_overrides_and_changes_nothing(path, tmp_path, fresh_cache, capfd):
    assert main(["tune", path, "--memory-limit", "8GB", "train.batch_size=10"]) == 0
    out, err = capfd.readouterr()
    out = out.splitlines()
    sizes = [int(line[:24]) for line in out if line[:24].strip().isdigit() and "same" not in line]
    assert sizes == [256, 512, 1024]  # ten times the longest rows are just over 512 tokens
    assert "taking one update on the longest rows" in err
    assert not (tmp_path / "run").exists()
    assert not list(fresh_cache.glob("reference/*"))
    assert main(["run", path, *out[-1].split()]) == 0


def test_a_killed_worker_ends_the_search_and_the_fastest_with_headroom_wins(path, monkeypatch, capsys):
    script = """
import json, os, pathlib, sys
results = [(256, 100, 1e9), (512, 199, 2e9), (1024, 200, 3e9), (2048, 900, 7.5e9)]
lines = [json.dumps(dict(size=a, speed=b, peak=c, held=1)) + "\\n" for a, b, c in results]
pathlib.Path(sys.argv[1]).with_name("results.jsonl").write_text("".join(lines))
os.kill(os.getpid(), 9)
"""
    monkeypatch.setattr(tune, "WORKER", [sys.executable, "-c", script])
    assert main(["tune", path, "--memory-limit=8GB"]) == 0
    out = capsys.readouterr().out
    assert "4096  killed for memory" in out
    assert out.splitlines()[-1] == "train.micro_batch_tokens=512"


def test_a_worker_is_held_to_the_limit(path, monkeypatch, capsys):
    monkeypatch.setattr(tune, "WORKER", [sys.executable, "-c", "import time; x = b'x' * 10**8; time.sleep(60)"])
    assert main(["tune", path, "--memory-limit=50MB"]) == 1
    assert "no train.micro_batch_tokens fits" in capsys.readouterr().err


def test_a_model_that_is_too_large_gets_settings_that_fit_without_loading_weights(path, tmp_path, capsys):
    import transformers

    transformers.MistralConfig().save_pretrained(tmp_path / "7b")
    assert main(["tune", path, f"model.name={tmp_path}/7b", "--memory-limit=24GB"]) == 1
    out, err = capsys.readouterr()
    assert "weights 28.97 + gradients 28.97 + optimizer 57.93" in out
    advice = [line.split("GB")[1].split() for line in err.splitlines() if "GB" in line]
    assert [words[0] for words in advice] == ["model.lora.rank=16"] * 2
    assert all(config.load(path, words) for words in advice)


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        *((recipe, []) for recipe in toys.RECIPES),
        ("reward", ["model.precision=bf16"]),
        ("ppo", ["ppo.critic.mode=separate", "model.frozen_precision=bf16"]),
        ("ppo", ["ppo.critic.mode=separate", "model.lora.rank=4", "model.precision=bf16-mixed"]),
        ("ppo", ["ppo.critic.mode=separate", "model.lora.rank=4", "ppo.critic.name=${model.name}"]),
        ("grpo", ["optimizer.in_backward=true", "optimizer.max_grad_norm=null", "grpo.kl_coef=0"]),
        pytest.param("ppo", ["ppo.kl_coef=0"], marks=pytest.mark.release),
        pytest.param("ppo", ["model.precision=bf16-mixed", "model.lora.rank=4"], marks=pytest.mark.release),
    ],
)
@pytest.mark.slow
def test_the_estimate_is_what_a_worker_holds(toy, tmp_path, recipe, overrides):
    job = config.load(toys.config(toy, recipe, tmp_path), overrides)
    key = "rollout.batch_size" if job.online else "train.micro_batch_tokens"
    request = {"config": job.tree(), "series": {key: [8]}, "limit": 1e9, "first_micro_batch": 256}
    held = next(tune_worker.measure(request, tmp_path))["held"]
    assert Estimator(job, Setup(job).start, "cpu", "fp32").footprint().total == pytest.approx(held, rel=0.02)


def test_sizes():
    assert [tune.parse_size(text) for text in ("24", "24GB", "1.5 gib", "800M")] == [24e9, 24e9, 1.5 * 2**30, 8e8]
    with pytest.raises(InputError, match="--memory-limit"):
        tune.parse_size("lots")
