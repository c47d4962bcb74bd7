"""Which rows each step trains on. It follows from the seed and the batch sizes alone."""

import math
import sys
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import numpy as np

from minirl import console, seeds
from minirl.config.settings import Config


class DataOrder:
    def __init__(self, rows: int, config: Config, earlier_sizes: Sequence[Sequence[int]] = ()) -> None:
        """`earlier_sizes` has the last step and the batch size of each run that this one is a branch of."""
        self.rows, self.size = rows, config.train.batch_size
        self._sizes = [*earlier_sizes, (sys.maxsize, self.size)]
        self.steps = config.train.steps or self.steps_for(config.train.epochs)
        self._seed = config.seed if config.data.shuffle else None
        self._stretches = config.optimizer.schedule != "constant" or config.optimizer.warmup_ratio > 0
        self._epoch, self._order = -1, np.arange(rows)

    def _position(self, steps: int) -> tuple[int, int]:
        """Return the epoch, and the place in its order, at which the step after so many `steps` begins."""
        epoch = place = done = 0
        for last, size in self._sizes:
            taken, left = min(steps, last) - done, math.ceil((self.rows - place) / size)
            if taken < left:
                place += taken * size
            else:
                epochs, batches = divmod(taken - left, math.ceil(self.rows / size))
                epoch, place = epoch + 1 + epochs, batches * size
            done += taken
        return epoch, place

    def steps_for(self, epochs: int) -> int:
        return bisect_left(range(sys.maxsize), epochs, key=lambda steps: self._position(steps)[0])

    def epochs_in(self, steps: int) -> float:
        epoch, place = self._position(steps)
        return epoch + math.ceil(place / self.size) / math.ceil(self.rows / self.size)

    def __getitem__(self, step: int) -> list[int]:
        """Steps count from 1."""
        epoch, place = self._position(step - 1)
        if self._seed is not None and epoch != self._epoch:
            shuffler = seeds.generator(self._seed, epoch, seeds.Stream.DATA_ORDER)
            self._epoch, self._order = epoch, shuffler.permutation(self.rows)
        size = next(size for last, size in self._sizes if step <= last)
        return self._order[place : place + size].tolist()

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.steps != state["steps"] and self._stretches:
            console.note(f"the schedule now runs over {self.steps} steps, not {state['steps']}, from here on")
