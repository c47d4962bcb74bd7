"""Which rows each step trains on. It follows from the seed alone."""

import math
from typing import Any

import numpy as np

from minirl.config.settings import Config
from minirl.core import console, seeds


class DataOrder:
    def __init__(self, rows: int, config: Config) -> None:
        self.rows, self.size = rows, config.train.batch_size
        self.per_epoch = math.ceil(rows / self.size)
        self.steps = config.train.steps or config.train.epochs * self.per_epoch
        self._seed = config.seed if config.data.shuffle else None
        self._stretches = config.optimizer.schedule != "constant" or config.optimizer.warmup_ratio > 0
        self._epoch, self._order = -1, np.arange(rows)

    def __getitem__(self, step: int) -> list[int]:
        """Steps count from 1."""
        epoch, place = divmod(step - 1, self.per_epoch)
        if self._seed is not None and epoch != self._epoch:
            shuffler = seeds.generator(self._seed, epoch, seeds.Stream.DATA_ORDER)
            self._epoch, self._order = epoch, shuffler.permutation(self.rows)
        return self._order[place * self.size : (place + 1) * self.size].tolist()

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.steps != state["steps"] and self._stretches:
            console.note(f"the schedule now runs over {self.steps} steps, not {state['steps']}, from here on")
