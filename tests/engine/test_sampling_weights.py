"""Merged, cast and prepacked weights are right while sampling, and are gone afterwards."""

import peft
import pytest
import torch

import minirl
from minirl.data.batch import Batch, Example
from minirl.engine import weights
from minirl.engine.paged_decoder import PagedDecoder
from minirl.engine.sampling import SamplingParams
from minirl.models import fast_layers
from minirl.ops import cpu
from tests import toys
from tests.engine.reference import engine_of, generation

PROMPTS = [example.prompt for example in toys.random_batch(3, [1] * 4).examples]


def as_batch(result):
    return Batch([Example(p, [c]) for p, c in zip(PROMPTS, result.completions(), strict=True)])


def assert_samples_from(policy, steps):
    result = generation(toys.engine(policy, 4), PROMPTS, SamplingParams(steps, 0.8))
    torch.testing.assert_close(result.logprobs, policy.logprobs(as_batch(result)), rtol=0, atol=1e-4)


@pytest.mark.parametrize(("family", "room"), [("llama", True), ("gpt2", True), ("llama", False)])
def test_adapters_are_merged_while_sampling_where_there_is_room(assemble, tmp_path, monkeypatch, family, room):
    model = toys.save_model(tmp_path / "model", family)
    policy = assemble("grpo", f"model.name={model}", "model.lora.rank=4").learner.policy
    monkeypatch.setattr(weights, "MOST_SHARE", 0.2 if room else 0)
    for name, module in policy.model.named_modules():
        if name.endswith("lora_B.default"):
            module.weight.data.normal_(0, 0.1)
    lora_linear = fast_layers.lora_linear
    while_sampling = []

    def noting(*args):
        while_sampling.append(not torch.is_grad_enabled())
        return lora_linear(*args)

    monkeypatch.setattr(fast_layers, "lora_linear", noting)
    before = {name: weight.clone() for name, weight in policy.model.state_dict().items()}
    assert_samples_from(policy, 5)
    assert set(while_sampling) == {False, not room}
    torch.testing.assert_close(policy.model.state_dict(), before, rtol=0, atol=0)


def adapted(*targets, **changes):
    config = peft.LoraConfig(r=4, target_modules=list(targets), init_lora_weights=False)
    return peft.inject_adapter_in_model(config, toys.make_model(**changes))


def assert_generates_from(model):
    result = minirl.generate(model, PROMPTS, max_new_tokens=5, stop=None, stop_token_ids=None)
    torch.testing.assert_close(result.logprobs, toys.own_logprobs(model, as_batch(result)), rtol=0, atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_an_adapter_on_a_tied_head_does_not_reach_the_embeddings():
    model = adapted("lm_head", "q_proj", tie_word_embeddings=True)
    assert_generates_from(model)
    assert engine_of(model).paths.decoder is PagedDecoder


def test_running_out_of_memory_while_merging_samples_with_the_adapters(monkeypatch, capsys):
    add = weights.add_unbiased
    calls = []

    def small_device(*arguments):
        calls.append(None)
        if len(calls) % 2 == 0:
            raise torch.OutOfMemoryError
        return add(*arguments)

    monkeypatch.setattr(weights, "add_unbiased", small_device)
    assert_generates_from(adapted("q_proj", "up_proj"))
    assert "sampling without merged adapters" in capsys.readouterr().err


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_weight_that_is_replaced_in_place_keeps_its_address_and_comes_back_whatever_happens(dtype):
    weight = torch.nn.Parameter(torch.randn(5, 3))
    before = weight.detach().clone()
    address = weight.data_ptr()
    value = torch.randn(5, 3).to(dtype)
    with pytest.raises(KeyboardInterrupt), weights.replaced(weight, value, in_place=True):
        assert (weight.data_ptr(), weight.dtype, weight.tolist()) == (address, dtype, value.tolist())
        raise KeyboardInterrupt
    assert (weight.data_ptr(), weight.tolist()) == (address, before.tolist())


def test_an_adapter_far_below_a_half_precision_step_is_kept_on_average():
    weight = torch.ones(200_000, dtype=torch.bfloat16)
    delta = torch.full((200_000,), 1e-3)
    assert (weight + delta).bfloat16().eq(1).all()
    total = weights.add_unbiased(weight, delta, torch.Generator().manual_seed(0))
    assert set(total.tolist()) == {1, 1 + 2**-7}
    assert total.double().mean().item() - 1 == pytest.approx(1e-3, rel=0.03)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_prepacked_weights_are_those_of_the_rollouts_own_step(assemble, monkeypatch):
    monkeypatch.setattr(cpu, "prefers_onednn", lambda: True)
    policy = assemble("grpo").learner.policy
    packed = []
    layer = policy.model.model.layers[0].mlp.up_proj
    layer.register_forward_hook(lambda *_: packed.append(hasattr(layer.weight, cpu._PREPACKED)))
    for _ in range(2):
        assert_samples_from(policy, weights.PREPACK_STEPS)
        for weight in policy.model.parameters():
            weight.data.mul_(0.8)
    assert sum(packed) == 2 * weights.PREPACK_STEPS
