"""The ways around faults of torch and transformers on a Mac. No test here runs on MPS: each plants its fault."""

import contextlib
import copy
import os

import pytest
import torch
import transformers

from minirl.models import packing
from minirl.models.policy import Policy
from minirl.models.source import ModelSource
from minirl.runtime import Runtime
from tests import toys

MPS = torch.device("mps")


@pytest.mark.parametrize(("device", "serial"), [(MPS, "1"), (torch.device("cpu"), None)], ids=str)
def test_weights_are_loaded_without_threads(toy, monkeypatch, device, serial):
    seen, load = [], transformers.AutoModelForCausalLM.from_pretrained

    def on_the_cpu(*args, device_map, **options):
        seen.append(os.environ.get("HF_DEACTIVATE_ASYNC_LOAD"))
        return load(*args, **options)

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", on_the_cpu)
    ModelSource(str(toy / "model"), "model.name").weights("AutoModelForCausalLM", torch.float32, device)
    assert seen == [serial]
    assert "HF_DEACTIVATE_ASYNC_LOAD" not in os.environ


def test_the_cache_is_emptied_in_each_step(train, monkeypatch):
    emptied, step = [], Runtime.step

    @contextlib.contextmanager
    def on_mps(runtime):
        with monkeypatch.context() as patch, step(runtime) as phases:
            yield phases
            patch.setattr(runtime, "device", MPS)

    monkeypatch.setattr(torch.mps, "empty_cache", lambda: emptied.append(True))
    monkeypatch.setattr(Runtime, "step", on_mps)
    train("dpo", "train.steps=3")
    assert len(emptied) == 3


@pytest.mark.parametrize(("known", "layout"), [(True, packing.Packed), (False, packing.Padded)])
def test_a_kernel_that_sees_later_tokens_without_gradients_is_avoided(monkeypatch, capsys, known, layout):
    """On MPS the fault is known, and packing gives a mask. Anywhere else the self-check must find it."""
    attention = torch.nn.functional.scaled_dot_product_attention

    def faulty(q, *args, is_causal=False, **options):
        return attention(q, *args, is_causal=is_causal and q.requires_grad, **options)

    model, batch = toys.make_model(), toys.random_batch()
    expected = toys.own_logprobs(copy.deepcopy(model), batch)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", faulty)
    monkeypatch.setattr(torch.Tensor, "is_mps", known)
    policy = Policy(model, None, "toy", contextlib.nullcontext)
    assert policy.layout is layout
    assert ("and no gradient is taken" in capsys.readouterr().err) != known
    with torch.no_grad():
        torch.testing.assert_close(policy.logprobs(batch), expected, rtol=0, atol=5e-5)
