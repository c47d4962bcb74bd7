"""The shipped configs: those for GPUs by their models' shapes, and the examples on real models."""

import json
import math
import re

import pytest
import transformers

import minirl
from minirl import config
from minirl.files import shipped_configs
from minirl.models.source import ModelSource
from minirl.train.estimate import Estimator
from tests import real_shapes, toys


@pytest.mark.parametrize("name", toys.FOR_GPUS)
def test_a_gpu_config_states_its_estimate_and_leaves_room(name, monkeypatch):
    """tests/cuda/counted/test_memory.py holds the estimate against the tensors of a step."""
    monkeypatch.setattr(ModelSource, "config", lambda self: real_shapes.shape_config(self.name))
    monkeypatch.setattr(ModelSource, "adapter_config", {})
    need = Estimator(config.load(name), "cuda", "bf16-mixed").footprint().total / 1e9
    assert f"Never run on that card. Estimated before activations: {need:.1f} GB" in shipped_configs()[name].read_text()
    assert need < 0.75 * int(re.search(r"(\d+)gb", name)[1])


@pytest.mark.filterwarnings("ignore:Paged optimizers")
@pytest.mark.parametrize("name", toys.FOR_GPUS)
@pytest.mark.slow
def test_a_gpu_config_runs_on_a_tiny_model(name, toy, tmp_path):
    overrides = [*toys.tiny_overrides(name, toy, tmp_path), f"output_dir={tmp_path}/run", "train.steps=1"]
    overrides.append("model.compile=false")  # tests/cuda compiles them
    assert math.isfinite(minirl.run(name, overrides).metrics["loss"])


@pytest.mark.real_model
def test_ppo_on_distilgpt2_against_a_classifier_with_another_tokenizer(tmp_path, capsys):
    overrides = [f"output_dir={tmp_path}", "train.steps=1", "train.batch_size=4", "data.eval_limit=4", "eval.samples=1"]
    run = minirl.run("ppo/sentiment", overrides)
    assert "using" not in capsys.readouterr().err
    assert run.metrics["kl"] == pytest.approx(0, abs=1e-3)
    classify = transformers.pipeline(model=config.load("ppo/sentiment").config.rewards["sentiment"].model, top_k=None)
    samples = [json.loads(line) for line in (tmp_path / "samples.jsonl").read_text().splitlines()]
    odds = [{r["label"]: r["score"] for r in classify([s["prompt"] + s["completion"]])[0]} for s in samples[-4:]]
    expected = sum(math.log(each["POSITIVE"] / each["NEGATIVE"]) for each in odds) / 4
    assert run.metrics["eval/reward/sentiment"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.real_model
def test_dpo_on_smollm2_under_its_chat_template(tmp_path, capsys):
    overrides = ["model.name=HuggingFaceTB/SmolLM2-135M-Instruct", "data.as_chat=true", "model.lora.rank=4"]
    overrides += ["data.limit=2", "data.eval_fraction=0", "train.steps=2", "eval.samples=0", "optimizer.lr=1e-4"]
    overrides.append("dpo.loss=sigmoid")
    first, second = toys.lines(minirl.run("dpo/sentiment", [*overrides, f"output_dir={tmp_path}"]))
    assert "using" not in capsys.readouterr().err
    assert second["loss"] < first["loss"] == pytest.approx(math.log(2), abs=1e-4)
