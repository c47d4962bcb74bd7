import contextlib
import gc
import os

# Before torch and the Hugging Face libraries are imported. Tiny models run fastest on one thread.
os.environ.update(
    OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", HF_HUB_DISABLE_TELEMETRY="1", TOKENIZERS_PARALLELISM="false"
)

import pytest

from tests import toys


def pytest_collection_finish():
    gc.freeze()  # our runs and TRL's each make a full collection, which would take longer than a tiny run


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["MINIRL_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def fresh_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MINIRL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def _no_report(request):
    with contextlib.nullcontext() if request.node.get_closest_marker("with_report") else toys.without_report():
        yield


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """A folder with a tiny `model/`, `pairs.jsonl` and `rewards.py`."""
    return toys.make_world(tmp_path_factory.mktemp("toy"))


@pytest.fixture
def train(toy, tmp_path):
    """`train(recipe, *overrides, out=...)` runs a recipe on the toy model, in this test's folder."""
    import minirl

    def train(recipe, *overrides, out="run"):
        return minirl.run(toys.config(toy, recipe, tmp_path / out), overrides)

    return train


@pytest.fixture
def assemble(toy, tmp_path):
    """`assemble(recipe, *overrides)` gives a trainer on the toy model."""
    return lambda recipe, *overrides: toys.assemble(toy, recipe, tmp_path / "assembled", *overrides)
