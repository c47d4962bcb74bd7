"""Attention over long rows goes a tile of queries at a time, and the MLP a tile of tokens."""

import contextlib
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from minirl.data.batch import Batch, Example
from minirl.models import attention, fast_layers
from minirl.models.layers import Activations
from minirl.models.policy import Policy
from tests import toys

FAMILIES = ["llama", "mistral", "gemma2", "gpt_oss"]  # a shared prompt alone, a window, a soft cap, sinks


def policy_for(family, **changes):
    return Policy(toys.make_model(family, **changes), None, "toy", contextlib.nullcontext)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("queries", [1, 7])
def test_tiles_give_the_models_own_values_and_gradients(family, queries, monkeypatch):
    policy, batch = policy_for(family), toys.random_batch(queries, longest=30)
    own = toys.make_model(family, attn_implementation="eager")
    monkeypatch.setattr(attention, "TILE_ENTRIES", 0)
    monkeypatch.setattr(attention, "_TILE_QUERIES", (queries, queries))
    ours, theirs = policy.logprobs(batch), toys.own_logprobs(own, batch)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)
    gradients = [torch.autograd.grad(x.mean(), list(m.parameters())) for x, m in ((ours, policy.model), (theirs, own))]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if torch.is_tensor(result):
            self.size = max(self.size, result.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize("family", FAMILIES)
def test_memory_is_linear_in_the_length(family, monkeypatch):
    monkeypatch.setattr(attention, "TILE_ENTRIES", 2**14)
    monkeypatch.setattr(attention, "_TILE_QUERIES", (8, 64))
    policy = policy_for(family, max_position_embeddings=4096)

    def held(length):
        saved = {}

        def pack(x):
            saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x

        with Largest() as largest:
            with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):  # what waits for backward
                hidden = policy.hidden(policy.layout(Batch([Example([1] * 10, [[2] * length] * 2)])).inputs)
            hidden.sum().backward()
        return torch.tensor([sum(saved.values()), largest.size])

    assert (held(1600) <= 4.1 * held(400)).all()


@pytest.mark.parametrize("window", [None, 20])
def test_each_tile_fits_in_what_the_one_before_has_freed(window, monkeypatch):
    sizes, results, attend_tile = [], [], attention._attend_tile

    def watched(q, k, v, options):
        assert not any(result() is not None for result in results)
        out = attend_tile(q, k, v, options)
        sizes.append(q.shape[2] * k.shape[2])
        results.append(weakref.ref(out))
        return out

    monkeypatch.setattr(attention, "TILE_ENTRIES", 0)
    monkeypatch.setattr(attention, "_TILE_QUERIES", (8, 8))
    monkeypatch.setattr(attention, "_attend_tile", watched)
    q, k, v = (torch.randn(1, 2, length, 4, requires_grad=True) for length in (50, 60, 60))
    attention.attend(q, k, v, attention.AttentionOptions(None, window, 30.0, None), {}).sum().backward()
    assert sizes[:7] == sizes[7:] == sorted(sizes[:7], reverse=True)


def test_backward_computes_a_tile_under_the_autocast_of_its_forward(monkeypatch):
    torch.manual_seed(0)
    inputs, options = torch.randn(3, 1, 2, 16, 4, requires_grad=True), attention.AttentionOptions(None, 5, 30.0, None)

    def gradient():
        with torch.autocast("cpu", torch.bfloat16):
            out = attention.attend(*inputs, options, {})
        return torch.autograd.grad(out.sum(), inputs)

    whole = gradient()
    monkeypatch.setattr(attention, "TILE_ENTRIES", 0)
    torch.testing.assert_close(gradient(), whole, rtol=0, atol=1e-6)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_oss", "glm4_moe", "bloom", "lfm2", "opt"])
@pytest.mark.parametrize("rank", [0, 2])
def test_tiles_change_no_result(family, rank, load, tmp_path):
    policy = load(toys.save_model(tmp_path, family), rank=rank)
    weights = list(policy.named_parameters().values())
    batch = toys.random_batch()

    def results():
        with policy.counting_experts() as loads:
            logps = policy.logprobs(batch)
        with torch.no_grad():
            scored = policy.logprobs(batch)
        return logps, scored, torch.autograd.grad(logps.sum(), weights), loads

    expected = results()
    policy.hold(Activations(long_pass=28))
    assert policy.activations.long_pass == 28
    torch.testing.assert_close(results(), expected, rtol=1e-4, atol=1e-4)


def test_an_mlp_that_mixes_tokens_gets_no_tiles(load, tmp_path, capsys):
    policy = load(toys.save_model(tmp_path))
    policy.model.model.layers[0].mlp.down_proj.register_forward_hook(lambda _, args, out: out - out.mean(1))
    policy.hold(Activations(long_pass=28))
    assert policy.activations == Activations(checkpointed=True)
    assert "using no tiles for long rows" in capsys.readouterr().err


def test_a_row_that_does_not_fit_is_tried_in_tiles_and_the_run_resumes_exactly(train, monkeypatch, capsys):
    roomy = train("dpo", "train.steps=3", out="roomy")
    swiglu = fast_layers.swiglu

    def short_of_memory(gate, up):
        if gate.shape[:-1].numel() > 20 and torch.is_grad_enabled():
            raise torch.OutOfMemoryError
        return swiglu(gate, up)

    monkeypatch.setattr(fast_layers, "swiglu", short_of_memory)
    tight = train("dpo", "train.steps=3", out="tight")
    assert "trying again with checkpointing, and the MLPs in tiles" in capsys.readouterr().err
    toys.assert_same_curve(tight, roomy)
    train("dpo", "train.steps=2", out="resumed")
    capsys.readouterr()
    toys.assert_same_run(train("dpo", "train.steps=3", out="resumed"), tight)
    assert "out of memory" not in capsys.readouterr().err
