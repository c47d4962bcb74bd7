"""Attention over long rows goes a tile of queries at a time."""

import contextlib
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from minirl.data.batch import Batch, Example
from minirl.models import attention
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
