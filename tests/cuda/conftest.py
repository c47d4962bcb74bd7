"""These run where torch sees CUDA: on a card, or on the stand-in, which tests/test_on_stand_in.py starts."""

import pytest
import torch

from minirl.engine.generator import Engine
from tests import stand_in, toys

collect_ignore_glob = ["*"] if not torch.cuda.is_available() else [] if stand_in.ACTIVE else ["counted"]


@pytest.fixture
def train(train, tmp_path):
    """A reward model starts from a saved head, since a new one is drawn differently on each device."""
    scorer = toys.save_model(tmp_path / "scorer", kind="AutoModelForSequenceClassification", num_labels=1)
    return lambda recipe, *more, **out: train(recipe, *[f"model.name={scorer}"] * (recipe == "reward"), *more, **out)


@pytest.fixture
def flash():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this card has neither flash attention nor bf16")


@pytest.fixture
def interpreted():
    """On the stand-in, Triton's interpreter runs every kernel. A small card has fewer programs to interpret."""
    if not stand_in.ACTIVE:
        yield
        return
    from tests.stand_in.card import configured

    with configured(interprets=True, processors=4):
        yield


@pytest.fixture
def same_rollouts(monkeypatch):
    """Rounding can flip a sampled token, so a run that is compared up to rounding gets the first run's samples."""
    first, generate = {}, Engine.generate

    async def replaying(engine, tokens, params, draws, cached=None, **options):
        key = tuple(tokens), draws.tobytes()
        on_stand_in = stand_in.ACTIVE and engine.policy.model.device.type == "cuda"
        if key in first and not on_stand_in and not options.get("keep"):
            return first[key]
        sample = await generate(engine, tokens, params, draws, cached, **options)
        first.setdefault(key, sample)
        return sample

    monkeypatch.setattr(Engine, "generate", replaying)
