"""The shipped configs: those for GPUs with a tiny model, and the examples with their own."""

from dataclasses import replace

import pytest

import minirl
from minirl.engine import graphs
from minirl.eval import evaluator
from minirl.files import shipped_configs
from minirl.models.quantization import import_bitsandbytes
from minirl.rollout.collect import Collector
from minirl.train.trainer import Trainer
from tests import stand_in, toys
from tests.cuda.agreement import assert_agrees, assert_resumed
from tests.cuda.selection import cases

pytestmark = [pytest.mark.usefixtures("flash", "same_rollouts"), pytest.mark.filterwarnings("ignore:Paged optimizers")]
UNCOMPILED = "sft/20b-moe-qlora-16gb", "sft/8b-80k-qlora-24gb"


def check(name, overrides, on_cpu, tmp_path, capsys, refused):
    """Run a config straight, with a resume and on the CPU. Return what the first run printed."""

    def run(out, steps, *more):
        return minirl.run(name, [*overrides, f"output_dir={tmp_path / out}", f"train.steps={steps}", *more])

    online = name.startswith(("ppo", "grpo"))
    straight = run("straight", 2)
    said = capsys.readouterr().err
    assert refused == []
    assert "policy: packed rows with flash attention" in said
    assert ("sampling by CUDA graph with Triton kernels" in said) == online
    run("resumed", 1)
    assert_resumed(run("resumed", 2), straight)
    assert_agrees(straight, run("cpu", 2, "device=cpu", "model.precision=fp32", *on_cpu))
    return said


@pytest.mark.parametrize("name", cases(toys.FOR_GPUS, in_ci=["dpo/7b-qlora-24gb", "grpo/1.5b-24gb"]))
def test_a_gpu_config_trains_resumes_and_agrees_with_the_cpu(name, toy, tmp_path, capsys, refused):
    if "Needs bitsandbytes" in shipped_configs()[name].read_text() and import_bitsandbytes() is None:
        pytest.skip("it needs bitsandbytes")
    overrides = toys.tiny_overrides(name, toy, tmp_path)
    said = check(name, overrides, ["model.compile=false"], tmp_path, capsys, refused)
    layers = "uncompiled" if name in UNCOMPILED else "compiled"
    assert f"policy: packed rows with flash attention, {layers} layers, a tiled head" in said


@pytest.mark.release
@pytest.mark.real_model
@pytest.mark.parametrize("name", ["ppo/sentiment", "dpo/sentiment", "grpo/sentiment"])
def test_an_example_trains_resumes_and_agrees_with_the_cpu(name, tmp_path, capsys, refused, monkeypatch):
    """On the stand-in, Triton's interpreter runs the kernels of the training steps, or of DPO's samples."""
    overrides = ["data.eval_limit=2", "eval.samples=1", "train.batch_size=8"]
    short_samples = replace(evaluator.OFFLINE_SAMPLING, max_new_tokens=4)  # DPO's
    monkeypatch.setattr(evaluator, "OFFLINE_SAMPLING", short_samples)
    if name != "dpo/sentiment":
        overrides += ["rollout.max_new_tokens=4", "rollout.min_length=2", "train.batch_size=4"]
    if name == "grpo/sentiment":
        overrides += ["train.batch_size=2", "grpo.group_size=2"]
    if stand_in.ACTIVE:
        from tests.stand_in import interpreter
        from tests.stand_in.card import card, configured

        monkeypatch.setattr(card, "processors", 1)
        monkeypatch.setattr(graphs, "FEWEST_ROWS", 4)
        owner, method = (Collector, "play") if name == "dpo/sentiment" else (Trainer, "step")
        monkeypatch.setattr(owner, method, configured(interprets=True)(getattr(owner, method)))
        interpreter.read.clear()
    check(name, overrides, [], tmp_path, capsys, refused)
    assert not stand_in.ACTIVE or interpreter.read
