"""Which rows each step trains on. It follows from the seed alone, so there is nothing to save."""

import math

import numpy as np

from minirl.settings import Config


class Plan:
    def __init__(self, rows: int, config: Config) -> None:
        self.rows, self.size = rows, config.train.batch_size
        self.per_epoch = math.ceil(rows / self.size)
        self.steps = config.train.steps or config.train.epochs * self.per_epoch
        self._seed = config.seed if config.data.shuffle else None
        self._epoch, self._order = -1, np.arange(rows)

    def __getitem__(self, step: int) -> list[int]:
        """Steps count from 1."""
        epoch, place = divmod(step - 1, self.per_epoch)
        if self._seed is not None and epoch != self._epoch:
            # RandomState, since numpy promises that its stream never changes.
            self._epoch, self._order = epoch, np.random.RandomState([self._seed, epoch, 0]).permutation(self.rows)
        return self._order[place * self.size : (place + 1) * self.size].tolist()
