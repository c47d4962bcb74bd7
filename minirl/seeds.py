"""Random numbers. Each use has a stream that follows from the seed and the step, so there is no state to save."""

import contextlib
import random
from collections.abc import Iterator
from enum import IntEnum

import numpy as np
import torch


class Stream(IntEnum):
    """Saved runs go on with these numbers, so none may change."""

    DATA_ORDER = 0
    ROLLOUT = 1
    MINIBATCHES = 2
    GLOBALS_IN_STEP = 3
    GLOBALS_IN_EVALUATION = 4
    COMPARISON = 5


def generator(*seed: int) -> np.random.RandomState:
    """numpy promises that this generator's numbers never change."""
    return np.random.RandomState(seed)


def seed_globals(device: torch.device, *seed: int) -> None:
    """So that new weights and users' code may draw from the global generators, and a run still resumes exactly."""
    number = int(generator(*seed).randint(2**31))
    random.seed(number)
    np.random.seed(number)
    torch.default_generator.manual_seed(number)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(number)


@contextlib.contextmanager
def preserved_globals(device: torch.device) -> Iterator[None]:
    """Afterwards, the generators that `seed_globals` sets are where they were."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with (
            torch.random.fork_rng([])
            if device.type == "cpu"
            else torch.random.fork_rng([device], device_type=device.type)
        ):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
