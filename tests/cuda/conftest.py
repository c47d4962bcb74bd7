"""These run where torch sees CUDA: on a card, or on the stand-in, which tests/test_on_stand_in.py starts."""

import pytest
import torch

from minirl.sampling import sampler
from minirl.sampling.engine import Generation
from tests import stand_in

collect_ignore_glob = ["*"] if not torch.cuda.is_available() else [] if stand_in.ACTIVE else ["counted"]


@pytest.fixture
def flash():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this card has neither flash attention nor bf16")


@pytest.fixture
def same_rollouts(monkeypatch):
    """Rounding can flip a sampled token, so a run that is compared up to rounding gets the first run's samples."""
    first, sample = {}, sampler.sample

    def replaying(policy, prompts, draws, *rest):
        key, device = (repr(prompts), draws.numpy().tobytes()), policy.model.device
        if key in first and not (stand_in.ACTIVE and device.type == "cuda"):
            return Generation(**{name: x if x is None else x.to(device) for name, x in vars(first[key]).items()})
        generation = sample(policy, prompts, draws, *rest)
        first.setdefault(key, generation)
        return generation

    monkeypatch.setattr(sampler, "sample", replaying)
