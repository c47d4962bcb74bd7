"""Choosing which of a test's cases run in CI."""

import pytest


def for_release(*cases):
    """Return cases of `parametrize` that only a release check runs. A tuple is several arguments."""
    arguments = [case if isinstance(case, tuple) else (case,) for case in cases]
    return [pytest.param(*each, marks=pytest.mark.release) for each in arguments]
