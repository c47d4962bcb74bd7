"""The stand-in is slow, so CI runs a few cases of each test and a release runs them all."""

import pytest


def cases(every, *, in_ci):
    """Return `every` for `parametrize`, with those that are not `in_ci` marked `release`."""
    every = list(every)
    assert all(case in every for case in in_ci)
    parameters = []
    for case in every:
        values = case if isinstance(case, tuple) else (case,)
        marks = () if case in in_ci else pytest.mark.release
        parameters.append(pytest.param(*values, marks=marks))
    return parameters
