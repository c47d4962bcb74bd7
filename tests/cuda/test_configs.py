"""The shipped configs: those for GPUs with a tiny model, and the examples with their own."""

from dataclasses import replace

import pytest

import minirl
from minirl.api import run as launch
from minirl.engine import graphs
from minirl.engine.generator import Engine
from minirl.files import shipped_configs
from minirl.models.quantization import import_bitsandbytes
from minirl.train.trainer import Trainer
from tests import stand_in, toys
from tests.cuda.agreement import assert_agrees, assert_resumed

pytestmark = [pytest.mark.usefixtures("flash", "same_rollouts"), pytest.mark.filterwarnings("ignore:Paged optimizers")]


def check(name, overrides, on_cpu, tmp_path, capsys):
    def run(out, steps, *more):
        return minirl.run(name, [*overrides, f"output_dir={tmp_path / out}", f"train.steps={steps}", *more])

    straight, online = run("straight", 2), name.startswith(("ppo", "grpo"))
    said = capsys.readouterr().err
    assert "using" not in said
    assert "policy: packed rows with flash attention" in said
    assert ("sampling by CUDA graph" in said) == online
    run("resumed", 1)
    assert_resumed(run("resumed", 2), straight)
    assert_agrees(straight, run("cpu", 2, "device=cpu", "model.precision=fp32", *on_cpu))
    return said


@pytest.mark.parametrize("name", toys.FOR_GPUS)
def test_a_gpu_config_trains_resumes_and_agrees_with_the_cpu(name, toy, tmp_path, capsys):
    if "Needs bitsandbytes" in shipped_configs()[name].read_text() and import_bitsandbytes() is None:
        pytest.skip("it needs bitsandbytes")
    said = check(name, toys.tiny_overrides(name, toy, tmp_path), ["model.compile=false"], tmp_path, capsys)
    assert "policy: packed rows with flash attention, compiled layers, a tiled head" in said


@pytest.mark.real_model
@pytest.mark.parametrize("name", ["ppo/sentiment", "dpo/sentiment", "grpo/sentiment"])
def test_an_example_trains_resumes_and_agrees_with_the_cpu(name, tmp_path, capsys, monkeypatch):
    """On the stand-in, Triton's interpreter runs the kernels of the training steps, or of DPO's samples."""
    overrides = ["data.eval_limit=2", "eval.samples=1", "train.batch_size=8"]
    monkeypatch.setattr(launch, "OFFLINE", replace(launch.OFFLINE, max_new_tokens=4))  # for DPO's samples
    if name != "dpo/sentiment":
        overrides += ["rollout.max_new_tokens=4", "rollout.min_length=2", "train.batch_size=4"]
    if name == "grpo/sentiment":
        overrides += ["train.batch_size=2", "grpo.group_size=2"]
    if stand_in.ACTIVE:
        from tests.stand_in import interpreter
        from tests.stand_in.card import card, configured

        monkeypatch.setattr(card, "processors", 1)
        monkeypatch.setattr(graphs, "FEWEST_ROWS", 4)
        owner, method = (Engine, "complete") if name == "dpo/sentiment" else (Trainer, "step")
        monkeypatch.setattr(owner, method, configured(interprets=True)(getattr(owner, method)))
        interpreter.read.clear()
    said = check(name, overrides, [], tmp_path, capsys)
    assert ("sampling by CUDA graph with Triton kernels" in said) == (name != "dpo/sentiment")
    assert not stand_in.ACTIVE or interpreter.read
