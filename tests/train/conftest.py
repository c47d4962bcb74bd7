import pytest

from minirl.train.trainer import Trainer


@pytest.fixture
def at_step(monkeypatch):
    """`at_step(n, action)` calls `action` once, as step n begins."""

    def install(step, action):
        take, pending = Trainer.step, [action]

        def taking(trainer):
            if trainer.run.step + 1 == step and pending:
                pending.pop()()
            return take(trainer)

        monkeypatch.setattr(Trainer, "step", taking)

    return install
