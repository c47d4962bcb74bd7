"""Seeing and changing what a recipe samples, through the names that recipes themselves use."""

from minirl.recipe import Run


class ObservedSampler:
    """Gives each rollout to `observe` before the recipe gets it."""

    def __init__(self, sampler, observe):
        self._sampler = sampler
        self._observe = observe

    def __getattr__(self, name):
        return getattr(self._sampler, name)

    def rollout(self, *args, **options):
        rollout = self._sampler.rollout(*args, **options)
        self._observe(rollout)
        return rollout


def on_each_rollout(monkeypatch, observe):
    """Call `observe(rollout)` in every run from now on. It may change the tensors in place."""
    sampler = Run.sampler
    monkeypatch.setattr(Run, "sampler", lambda run, policy: ObservedSampler(sampler(run, policy), observe))
