"""The shipped configs: those for GPUs by their models' shapes, and the examples on real models."""

import json
import math
import re

import pytest
import transformers

import minirl
from minirl import config
from minirl.api.run import train
from minirl.files import shipped_configs
from minirl.models import selfcheck
from minirl.models.source import ModelSource
from minirl.train.memory import HEADROOM, Estimator
from minirl.train.setup import Setup
from tests import real_shapes, toys
from tests.scripted import ScriptedGenerator

# Between them, these have 4-bit weights, LoRA, a reward model and reward functions.
RUN_IN_CI = ("dpo/7b-qlora-24gb", "ppo/1.5b-lora-24gb", "grpo/1.5b-24gb")
ONLY_FOR_RELEASE = [pytest.param(name, marks=pytest.mark.release) for name in toys.FOR_GPUS if name not in RUN_IN_CI]


@pytest.fixture
def fallback_note(capsys):
    """A pattern for the note that a model takes a slower path, made from the note as it is worded."""
    selfcheck.report_fallback("ANY", "ANY", "ANY")
    note = capsys.readouterr().err.strip()
    assert "ANY" in note
    return re.compile(re.escape(note).replace("ANY", ".+"))


@pytest.mark.parametrize("name", toys.FOR_GPUS)
def test_a_gpu_config_states_its_estimate_and_leaves_room(name, monkeypatch):
    """tests/cuda/counted/test_memory.py holds the estimate against the tensors of a step."""
    monkeypatch.setattr(ModelSource, "config", lambda self: real_shapes.shape_config(self.name))
    monkeypatch.setattr(ModelSource, "adapter_config", {})
    job = config.load(name)
    need = Estimator(job, Setup(job).start, "cuda", "bf16-mixed").footprint().total / 1e9
    text = shipped_configs()[name].read_text()
    assert f"Never run on that card. Estimated before activations: {need:.1f} GB" in text
    card_size = int(re.search(r"(\d+)gb", name)[1])
    # The mixtures are the largest that their cards take, and leave only the room that `tune` asks for.
    assert need < (HEADROOM if "moe" in name else 0.75) * card_size


@pytest.mark.filterwarnings("ignore:Paged optimizers")
@pytest.mark.parametrize("name", [*RUN_IN_CI, *ONLY_FOR_RELEASE])
@pytest.mark.slow
def test_a_gpu_config_runs_on_a_tiny_model(name, toy, tmp_path):
    overrides = [*toys.tiny_overrides(name, toy, tmp_path), f"output_dir={tmp_path}/run", "train.steps=1"]
    overrides.append("model.compile=false")  # tests/cuda compiles them
    assert math.isfinite(minirl.run(name, overrides).metrics["loss"])


@pytest.mark.real_model
def test_ppo_on_distilgpt2_against_a_classifier_with_another_tokenizer(tmp_path, capsys, fallback_note):
    overrides = [f"output_dir={tmp_path}", "train.steps=1", "train.batch_size=4", "data.eval_limit=4", "eval.samples=1"]
    run = minirl.run("ppo/sentiment", overrides)
    assert not fallback_note.search(capsys.readouterr().err)
    assert run.metrics["kl"] == pytest.approx(0, abs=1e-3)

    classifier = config.load("ppo/sentiment").value("rewards.sentiment.model")
    classify = transformers.pipeline(model=classifier, top_k=None)
    samples = [json.loads(line) for line in (tmp_path / "samples.jsonl").read_text().splitlines()]
    log_odds = []
    for sample in samples[-4:]:
        (classes,) = classify([sample["prompt"] + sample["completion"]])
        scores = {each["label"]: each["score"] for each in classes}
        log_odds.append(math.log(scores["POSITIVE"] / scores["NEGATIVE"]))
    assert run.metrics["eval/reward/sentiment"] == pytest.approx(sum(log_odds) / 4, abs=1e-3)


@pytest.mark.real_model
def test_dpo_on_smollm2_under_its_chat_template(tmp_path, capsys, fallback_note):
    overrides = ["model.name=HuggingFaceTB/SmolLM2-135M-Instruct", "data.as_chat=true", "model.lora.rank=4"]
    overrides += ["data.limit=2", "data.eval_fraction=0", "train.steps=2", "eval.samples=0", "optimizer.lr=1e-4"]
    overrides.append("dpo.loss=sigmoid")
    first, second = toys.lines(minirl.run("dpo/sentiment", [*overrides, f"output_dir={tmp_path}"]))
    assert not fallback_note.search(capsys.readouterr().err)
    assert second["loss"] < first["loss"] == pytest.approx(math.log(2), abs=1e-4)


@pytest.mark.parametrize("name", ["grpo/lookup-agent", "grpo/reasoning-gym"])
@pytest.mark.slow
def test_an_example_agent_rewards_the_right_answer_alone(name, toy, tmp_path):
    def script(context, _):
        if sum_asked := re.search(r"(\d+) ([-+]) (\d+) =", context):
            return str(int(sum_asked[1]) + int(sum_asked[2] + sum_asked[3]))
        asked, person = re.search(r"Find the (\w+) of (\w+)", context).groups()
        shown = re.search(rf"{asked}: (\w+)", context)
        return shown[1] if shown else person

    overrides = [f"model.name={toy}/model", "train.steps=1", "train.batch_size=2", "grpo.group_size=2", "data.limit=5"]
    for said, reward in (script, 1), (["?"], 0):
        job = config.load(name, [*overrides, f"output_dir={tmp_path}/{reward}", "eval.samples=0"])
        assert train(job, generator=ScriptedGenerator(said)).metrics["reward"] == reward
