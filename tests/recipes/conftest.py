import importlib

import pytest

from tests.recipes.observing import on_each_rollout


@pytest.fixture
def rollouts(monkeypatch):
    """Every rollout that the test's runs sample."""
    seen = []
    on_each_rollout(monkeypatch, seen.append)
    return seen


@pytest.fixture
def before_each_step(monkeypatch):
    """`before_each_step(name, look)` returns a list that gets `look(recipe)` at each step of that recipe."""

    def watch(name, look):
        recipe_class = importlib.import_module(f"minirl.recipes.{name}").Recipe
        step = recipe_class.step
        seen = []

        def watched_step(recipe, batch):
            seen.append(look(recipe))
            return step(recipe, batch)

        monkeypatch.setattr(recipe_class, "step", watched_step)
        return seen

    return watch
