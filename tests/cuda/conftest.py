"""These run where torch sees CUDA: on a card, or on the stand-in, which tests/test_on_stand_in.py starts."""

import pytest
import torch

from minirl.engine.generator import Engine
from minirl.models import selfcheck
from tests import stand_in, toys

if not torch.cuda.is_available():
    collect_ignore_glob = ["*"]
elif not stand_in.ACTIVE:
    collect_ignore_glob = ["counted"]


@pytest.fixture
def train(train, tmp_path):
    """A reward model starts from a saved head, since a new one is drawn differently on each device."""
    scorer = toys.save_model(tmp_path / "scorer", kind="AutoModelForSequenceClassification", num_labels=1)

    def train_from_saved_head(recipe, *overrides, **options):
        if recipe == "reward":
            overrides = f"model.name={scorer}", *overrides
        return train(recipe, *overrides, **options)

    return train_from_saved_head


@pytest.fixture
def refused(monkeypatch):
    """Why self-checks have refused fast paths, including those that a run's list of paths leaves out."""
    reasons = []
    report = selfcheck.report_fallback

    def noting(name, reason, fallback):
        if reason is not None:
            reasons.append(reason)
        report(name, reason, fallback)

    monkeypatch.setattr(selfcheck, "report_fallback", noting)
    return reasons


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
    first = {}
    generate = Engine.generate

    async def replaying(engine, tokens, params, draws, cached=None, **options):
        key = tuple(tokens), draws.tobytes()
        on_stand_in = stand_in.ACTIVE and engine.policy.model.device.type == "cuda"
        if key in first and not on_stand_in and not options.get("keep"):
            return first[key]
        sample = await generate(engine, tokens, params, draws, cached, **options)
        first.setdefault(key, sample)
        return sample

    monkeypatch.setattr(Engine, "generate", replaying)
