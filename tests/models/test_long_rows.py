"""Attention over long rows goes a tile of queries at a time."""

import contextlib

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from minirl.core.batch import Batch
from minirl.core.example import Example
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

        with Largest() as largest, torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            layout = policy.layout(Batch([Example([1] * 10, [[2] * length] * 2)]))
            policy.hidden(layout.inputs).sum().backward()
        return torch.tensor([sum(saved.values()), largest.size])

    assert (held(1600) <= 4.1 * held(400)).all()
