import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from minirl.ops.cpu import prefers_onednn


@pytest.fixture(autouse=True)
def _seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


@pytest.fixture(params=["0", "1"], ids=["blas", "onednn"])
def onednn(request, monkeypatch):
    """Runs a test on each CPU library for matrix products, and says whether this one is oneDNN."""
    if request.param == "1" and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setenv("MINIRL_ONEDNN", request.param)
    prefers_onednn.cache_clear()
    yield request.param == "1"
    prefers_onednn.cache_clear()


class Watch(TorchDispatchMode):
    """Records the name of each operator that runs, and the elements of each tensor that one allocates."""

    def __init__(self):
        super().__init__()
        self.operators, self.allocated = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given = {t.untyped_storage().data_ptr() for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)}
        self.operators.append(str(func))
        self.allocated += [
            t.numel()
            for t in tree_leaves(result)
            if isinstance(t, torch.Tensor) and t.untyped_storage().data_ptr() not in given
        ]
        return result


@pytest.fixture
def watch():
    return Watch
