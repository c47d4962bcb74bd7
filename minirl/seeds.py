"""Random numbers that a resumed run draws exactly as an undisturbed one would.

Each use makes a new generator from the run's seed, its own stream's number and the step. So there
is no generator's state to save, and one use cannot shift the numbers of another.
"""

import contextlib
import random
from collections.abc import Iterator
from enum import IntEnum

import numpy as np
import torch


class Stream(IntEnum):
    """The uses of random numbers. Saved runs go on with these values, so none may change."""

    DATA_ORDER = 0
    ROLLOUT = 1
    MINIBATCHES = 2
    GLOBALS_IN_STEP = 3
    GLOBALS_IN_EVALUATION = 4
    COMPARISON = 5


def generator(*seed: int) -> np.random.RandomState:
    """Return a generator for a seed of several parts, such as the run's seed, a stream and a step.

    It is numpy's legacy one, since numpy promises that its numbers never change between releases.
    """
    return np.random.RandomState(seed)


def from_draws(draws: np.ndarray) -> list[int]:
    """Return a seed from the first of some uniform float32 numbers."""
    return (draws[:4] * 2**24).astype(int).tolist()


def seed_globals(device: torch.device, *seed: int) -> None:
    """Seed the global generators of Python, numpy and torch.

    New weights and users' code may then draw from those, and a run still resumes exactly.
    """
    number = int(generator(*seed).randint(2**31))
    random.seed(number)
    np.random.seed(number)
    torch.default_generator.manual_seed(number)  # torch.manual_seed would seed every device
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(number)


@contextlib.contextmanager
def preserved_globals(device: torch.device) -> Iterator[None]:
    """On leaving, put the generators that `seed_globals` sets back to where they were."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    if device.type == "cpu":
        torch_state = torch.random.fork_rng([])
    else:
        torch_state = torch.random.fork_rng([device], device_type=device.type)
    try:
        with torch_state:
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
