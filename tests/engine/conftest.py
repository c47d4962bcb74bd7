import functools

import pytest

from tests import toys
from tests.engine.reference import engine_of


@pytest.fixture(scope="module")
def engine_for():
    """`engine_for(family, slots)` gives a new engine on a toy model, which is proved only once."""

    @functools.cache
    def proved(family):
        return engine_of(toys.make_model(family))

    def make(family="llama", slots=4):
        return toys.engine(proved(family).policy, slots, paths=proved(family).paths)

    return make


@pytest.fixture(scope="module")
def stock():
    """`stock(family)` gives the same toy model as transformers runs it."""
    return functools.cache(lambda family="llama": toys.make_model(family, attn_implementation="eager"))
