"""These need what only the stand-in has: its counts, and memory that holds no values."""

import gc

import pytest
import torch

from minirl.models.source import ModelSource
from tests.stand_in.card import configured


@pytest.fixture
def weightless(monkeypatch):
    """An 80 GB card that works out shapes alone, for models from `real_shapes.save_zeros`."""
    monkeypatch.setattr(ModelSource, "fingerprint", lambda source: source.name)  # it would read gigabytes of zeros
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    with configured(shapes_only=True, memory=80e9):
        yield
