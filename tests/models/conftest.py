import contextlib

import pytest

from minirl.config.settings import LoraSettings, ModelSettings
from minirl.models.load import load_model
from minirl.models.source import ModelSource
from minirl.runtime import Runtime


@pytest.fixture
def load():
    """`load(folder, role, rank=..., targets=...)` loads a model on the CPU, without a run."""

    def load(folder, role="policy", *, rank=0, targets=(), quantize="none", **options):
        source = ModelSource(str(folder), "model.name")
        settings = ModelSettings(
            name=source.name, quantize=quantize, lora=LoraSettings(rank=rank, targets=list(targets))
        )
        return load_model(source, role, Runtime("cpu"), settings, **options)

    return load


@pytest.fixture
def after_each_step(monkeypatch):
    """`after_each_step(function)` makes every later run call `function()` as each step ends."""
    step = Runtime.step

    def install(function):
        @contextlib.contextmanager
        def watched(runtime):
            with step(runtime) as phases:
                yield phases
            function()

        monkeypatch.setattr(Runtime, "step", watched)

    return install
