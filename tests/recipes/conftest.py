import pytest

from minirl.rollout.sampler import Sampler


@pytest.fixture
def rollouts(monkeypatch):
    """Every rollout that the test's runs sample."""
    seen = []
    rollout = Sampler.rollout

    def noting(*args, **options):
        seen.append(rollout(*args, **options))
        return seen[-1]

    monkeypatch.setattr(Sampler, "rollout", noting)
    return seen
