"""Images on CUDA: each family's log-probs and samples are the CPU's, on the paths that text takes."""

import pytest
import torch

from minirl.config import load
from minirl.data.batch import Batch
from minirl.train.setup import Setup
from minirl.train.trainer import Trainer
from tests import toys
from tests.cuda.selection import cases
from tests.vision import tiny


@pytest.fixture
def trainer_on(toy, tmp_path):
    def trainer_on(family, device, precision):
        for number in range(2):
            tiny.picture(number, (40 - 16 * number, 24)).save(tmp_path / f"{number}.png")
        rows = [{"prompt": "What?", "images": images} for images in (["0.png"], ["1.png", "0.png"], [])]
        overrides = [f"model.name={tiny.save(tmp_path / 'model', family)}", f"model.precision={precision}"]
        overrides += [f"data.path={toys.write_rows(tmp_path / 'rows.jsonl', rows)}", "data.max_length=1024"]
        return Trainer(Setup(load(toys.config(toy, "grpo", tmp_path / "run"), [*overrides, f"device={device}"])))

    return trainer_on


EVERY = [(family, precision) for family in tiny.FAMILIES for precision in ("fp32", "bf16-mixed")]


@pytest.mark.parametrize(("family", "precision"), cases(EVERY, in_ci=[("qwen3_vl", "fp32"), ("gemma3", "bf16-mixed")]))
def test_a_family_samples_and_scores_images_as_on_a_cpu(trainer_on, flash, family, precision):
    """tests/vision holds the CPU's results to the model's own forward."""
    trainer = trainer_on(family, "cuda", precision)
    policy = trainer.learner.policy
    assert policy.tower.encodes_apart
    assert policy.layout.padded == (family == "qwen3_5")
    assert ("CUDA graph" in trainer.setup.paths()["policy"][-1]) == (family != "qwen3_5")

    rollout = trainer.recipe.sampler.rollout(trainer.batch(1), group_size=2)
    with torch.no_grad():
        expected = trainer_on(family, "cpu", "fp32").learner.policy.logprobs(Batch(rollout.batch.examples))
        for logps in rollout.logps, policy.logprobs(rollout.batch):
            gap = (logps.cpu() - expected).abs()
            assert gap.max() < 1e-3 if precision == "fp32" else gap.mean() < 0.05
    assert trainer.step()["grad_norm"] > 0
