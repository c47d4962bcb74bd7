"""Each family's tokens, log-probs, gradients and samples, against its own processor and forward."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from minirl.models import tower
from tests.vision import tiny

FAMILIES = [
    name if name in ("idefics3", "qwen3_vl", "gemma3") else pytest.param(name, marks=pytest.mark.slow)
    for name in tiny.FAMILIES
]


def asking(row):
    parts = []
    for text in row["prompt"].split("<image>"):
        parts += [{"type": "text", "text": text}] * bool(text) + [{"type": "image"}]
    return [{"role": "user", "content": parts[:-1]}]


def own(folder, rows, tmp_path):
    """The model, and its processor's inputs for each row's prompt."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager")
    processor = tiny.own_processor(folder)
    shown = [[Image.open(tmp_path / name).convert("RGB") for name in row["images"]] for row in rows]
    pairs = zip(rows, shown, strict=True)
    return model, [tiny.own_inputs(processor, asking(row), images, add_generation_prompt=True) for row, images in pairs]


def expected_logprobs(model, inputs, batch, temperature=1.0):
    expected = torch.zeros(len(batch.index), batch.width)
    completions = [
        (row, each, ids) for row, each in zip(batch.examples, inputs, strict=True) for ids in row.completions
    ]
    for number, (row, own_inputs, ids) in enumerate(completions):
        expected[number, : len(ids)] = tiny.own_logprobs(model, own_inputs, row.prompt + ids, temperature)[-len(ids) :]
    return expected * batch.mask


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("vision", ["none", "all"])
def test_log_probs_and_gradients_are_the_models_own(trainer_for, model_of, rows, tmp_path, family, vision):
    trainer = trainer_for("dpo", family, f"model.train_vision={vision}")
    model, inputs = own(model_of(family), rows, tmp_path)
    batch = trainer.batch(1)
    for row, own_inputs in zip(batch.examples, inputs, strict=True):
        ids = own_inputs["input_ids"][0, :-1].tolist()  # the last may be split otherwise before a reply
        assert (row.prompt + row.completions[0])[: len(ids)] == ids

    policy = trainer.learner.policy
    assert policy.layout.padded == (family == "qwen3_5")
    assert policy.tower.encodes_apart
    ours = policy.logprobs(batch)
    expected = expected_logprobs(model, inputs, batch)
    torch.testing.assert_close(ours, expected, rtol=0, atol=2e-4)
    assert (ours[0] - ours[2]).abs().max() > 0.01  # the same text, and another image

    ours.sum().backward()
    expected.sum().backward()
    trained = policy.named_parameters()
    assert (len(trained) == len(list(model.parameters()))) == (vision == "all")
    for name, weight in trained.items():
        gradient = model.get_parameter(name).grad
        assert (weight.grad is None) == (gradient is None), name
        assert gradient is None or (weight.grad - gradient).norm() <= 1e-3 * gradient.norm() + 1e-4, name


@pytest.mark.parametrize("family", FAMILIES)
def test_samples_have_the_models_own_log_probs_and_no_placeholder(
    trainer_for, model_of, rows, tmp_path, family, capsys
):
    trainer = trainer_for("grpo", family, "rollout.batch_size=5", "rollout.max_new_tokens=14")
    policy = trainer.learner.policy
    model, inputs = own(model_of(family), rows, tmp_path)
    cache = "the model's own cache" if family == "qwen3_5" else "a paged cache"
    assert trainer.setup.paths()["policy"][-1] == f"sampling from {cache}"

    with torch.no_grad():  # the placeholder becomes the likeliest token by far, half of the time
        for each in model, policy.model:
            each.get_output_embeddings().weight[model.config.image_token_id] *= 30
        rollout = trainer.recipe.sampler.rollout(trainer.batch(1), group_size=3)
        expected = expected_logprobs(model, inputs, rollout.batch, 0.8)
    assert [row.prompt for row in rollout.batch.examples] == [each["input_ids"][0].tolist() for each in inputs]
    assert model.config.image_token_id not in np.concatenate(
        [ids for row in rollout.batch.examples for ids in row.completions]
    )
    assert expected.min() < -15
    torch.testing.assert_close(rollout.logps, expected, rtol=1e-3, atol=2e-3)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma3"])
def test_a_model_that_fails_the_check_runs_its_own_forward_and_says_so(
    trainer_for, model_of, rows, tmp_path, family, monkeypatch, capsys
):
    monkeypatch.setattr(tower, "_joined", lambda outputs: 1 / 0)
    trainer = trainer_for("grpo", family)
    assert "using padded batches, each of which encodes its images, because" in capsys.readouterr().err
    model, inputs = own(model_of(family), rows, tmp_path)
    with torch.no_grad():
        rollout = trainer.recipe.sampler.rollout(trainer.batch(1), group_size=2)
        expected = expected_logprobs(model, inputs, rollout.batch, 0.8)
        torch.testing.assert_close(rollout.logps, expected, rtol=0, atol=1e-3)
        torch.testing.assert_close(trainer.learner.policy.logprobs(rollout.batch), expected, rtol=0, atol=1e-3)
