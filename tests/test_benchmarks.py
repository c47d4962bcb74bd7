"""The benchmarks reach into minirl, so they are run here on a toy model to keep them in step with it."""

import importlib
import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

from minirl.data.batch import Batch, Example
from tests import toys

SCRIPTS = Path(__file__).parent.parent / "scripts/bench"
# Importing torch takes longer than a toy job, so one process does them all.
MEASURE_EACH = """
import runpy, sys

script, *jobs = sys.argv[1:]
for job in jobs:
    sys.argv = [script, job]
    runpy.run_path(script, run_name="__main__")
"""

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads its peak memory from /proc")


@pytest.fixture
def script(monkeypatch):
    """`script(name, **constants)` gives a benchmark's module, with other values for some constants."""
    monkeypatch.syspath_prepend(SCRIPTS)

    def script(name, **constants):
        module = importlib.import_module(name)
        for constant, value in constants.items():
            monkeypatch.setattr(module, constant, value)
        return module

    return script


@needs_linux
@pytest.mark.slow
def test_a_measurement_switches_off_what_it_says(toy, tmp_path):
    job = {"side": "ours", "device": "cpu", "model": str(toy / "model"), "rows": str(toy / "pairs.jsonl")}
    job |= {"seed": 0, "steps": 1, "batch": 2, "group": 2, "new": 4, "max_length": 64}
    job |= {"temperature": 1, "stop": None, "even": True, "without": [], "overrides": []}
    changes = {
        tmp_path / "train.json": {"kind": "grpo", "without": ["packing", "head", "kernels"]},
        tmp_path / "sample.json": {"kind": "sample", "cache": False},
    }
    for path, change in changes.items():
        path.write_text(json.dumps(job | change))
    subprocess.run([sys.executable, "-c", MEASURE_EACH, SCRIPTS / "measure.py", *changes], check=True)

    trained, sampled = (json.loads(path.with_suffix(".out").read_text()) for path in changes)
    assert trained["paths"]["policy"][:3] == ["padded batches", "uncompiled layers", "its own logits"]
    assert sampled["paths"]["policy"][:2] == ["packed rows", "sampling without a cache"]


def test_every_completion_of_a_credit_task_has_its_length(script):
    result = script("credit").measure("8", ["ppo", "train.steps=1"], 0)
    assert result["completion_length"] == 8
    assert 0 < result["reward"] < 1


def test_the_margin_and_the_perplexity_are_the_models_own(script, toy):
    parts = {"train": slice(0, 4), "test": slice(4, None)}
    dpo_losses = script("dpo_losses", MODEL=str(toy / "model"), PARTS=parts, MAX_LENGTH=4)
    pairs = toys.pairs()
    result = dpo_losses.measure(pairs, "test", ["optimizer.lr=0", "device=cpu"], 0)

    tokenizer = toys.make_tokenizer()
    rows = []
    for pair in pairs[4:]:
        replies = [[*tokenizer.encode(pair[side]), tokenizer.eos_token_id] for side in ("chosen", "rejected")]
        rows.append(Example(tokenizer.encode(pair["prompt"]), replies))
    batch = Batch(rows)
    with torch.no_grad():
        chosen, rejected = toys.own_logprobs(toys.make_model(), batch).sum(1).view(-1, 2).T
    perplexity = (-chosen.sum() / batch.lengths[::2].sum()).exp()
    assert result["margin"] == pytest.approx((chosen - rejected).mean().item(), rel=1e-4)
    assert result["perplexity"] == pytest.approx(perplexity.item(), rel=1e-4)


def test_a_rank_and_a_rate_give_a_held_out_loss(script, toy):
    lora_rank = script("lora_rank", MODEL=str(toy / "model"), STEPS=1, HELD_OUT=4)
    sentences = [{"text": pair["prompt"]} for pair in toys.pairs()]
    assert math.isfinite(lora_rank.measure(sentences, 2, 4, 1e-3, 0)["loss"])


def test_the_frontier_measures_a_run_again_only_if_its_settings_differ(script, toy, tmp_path, monkeypatch):
    task = toys.config(toy, "ppo", tmp_path / "unused")
    task["data"]["eval_fraction"] = 0.2
    path = tmp_path / "task.yaml"
    path.write_text(yaml.safe_dump(task))
    frontier = script("frontier", TASK=str(path), tune_allocators=lambda: None)
    out = tmp_path / "frontier.jsonl"

    runs = {"A": "optimizer.lr=0", "The same": "optimizer.lr=0", "B": "model.lora.rank=2"}
    words = ["frontier.py", f"--out={out}", "--seeds=1", "--points=1", "--samples=2", "--reference-samples=4"]
    for label, override in runs.items():
        words += ["--run", label, str(path), override]
    monkeypatch.setattr(sys, "argv", words)
    frontier.main()

    reference, untrained, trained = map(json.loads, out.read_text().splitlines())
    assert torch.tensor(reference["rewards"]).shape == (2, 4)
    assert untrained["points"][-1]["kl"] == pytest.approx(0, abs=1e-6)
    assert trained["points"][-1]["kl"] > 1e-6
    assert out.with_suffix(".png").exists()


def test_a_memory_setting_gives_an_estimate_and_a_peak(script, toy, monkeypatch, capsys):
    monkeypatch.setattr("minirl.allocation.tune_allocators", lambda: None)  # it would outlast the test
    settings = [f"model.name={toy}/model", f"data.path={toy}/pairs.jsonl", "train.steps=2", "device=cpu"]
    script("memory_settings").measure(settings)
    row = json.loads(capsys.readouterr().out)
    assert 0 < row["need"] < row["peak_memory_gb"]


def test_the_soak_reads_a_peak_for_each_step(script, tmp_path):
    peaks = script("soak").peak_megabytes(toys.make_world(tmp_path), "dpo", 2)
    assert list(peaks) == [1, 2]


@needs_linux
def test_a_long_evaluation_is_timed(script):
    seconds, _ = script("long_rows").one_evaluation(14)
    assert seconds > 0
