"""Which rows each step trains on.

The order follows from the seed and the batch sizes alone, so a run that resumes needs only its step
to find its place. An epoch's last batch may be short, and no batch spans two epochs.
"""

import math
import sys
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import numpy as np

from minirl import console, seeds
from minirl.config.settings import Config


class DataOrder:
    """`order[step]` is the list of that step's rows. Steps count from 1, up to `order.steps`."""

    def __init__(
        self,
        rows: int,
        config: Config,
        earlier_sizes: Sequence[Sequence[int]] = (),
    ) -> None:
        """`earlier_sizes` has the last step and batch size of each run that this branches from."""
        self.rows = rows
        self.size = config.train.batch_size
        self._sizes = [*earlier_sizes, (sys.maxsize, self.size)]
        self.steps = config.train.steps or self.steps_for(config.train.epochs)
        self._seed = config.seed if config.data.shuffle else None
        optimizer = config.optimizer
        self._rates_depend_on_steps = optimizer.schedule != "constant" or optimizer.warmup_ratio > 0
        # The latest epoch's order of the rows, kept so that it is not shuffled again for each step.
        self._epoch = -1
        self._order = np.arange(rows)

    def __getitem__(self, step: int) -> list[int]:
        epoch, start = self._position_after(step - 1)
        if self._seed is not None and epoch != self._epoch:
            generator = seeds.generator(self._seed, epoch, seeds.Stream.DATA_ORDER)
            self._order = generator.permutation(self.rows)
            self._epoch = epoch
        size = next(size for last_step, size in self._sizes if step <= last_step)
        return self._order[start : start + size].tolist()

    def steps_for(self, epochs: int) -> int:
        """Return the number of steps that make `epochs` whole epochs."""

        def whole_epochs(steps: int) -> int:
            epoch, _ = self._position_after(steps)
            return epoch

        return bisect_left(range(sys.maxsize), epochs, key=whole_epochs)

    def epochs_in(self, steps: int) -> float:
        """Return the number of epochs that `steps` steps make, with a fraction for the last."""
        epoch, start = self._position_after(steps)
        return epoch + math.ceil(start / self.size) / math.ceil(self.rows / self.size)

    def _position_after(self, steps: int) -> tuple[int, int]:
        """Return the epoch, and the place in its order, at which the step after `steps` begins."""
        epoch = 0
        start = 0
        done = 0
        for last_step, size in self._sizes:
            at_this_size = min(steps, last_step) - done
            left_in_epoch = math.ceil((self.rows - start) / size)
            if at_this_size < left_in_epoch:
                start += at_this_size * size
            else:
                steps_per_epoch = math.ceil(self.rows / size)
                further_epochs, batches = divmod(at_this_size - left_in_epoch, steps_per_epoch)
                epoch += 1 + further_epochs
                start = batches * size
            done += at_this_size
        return epoch, start

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore nothing, and tell the user if the run's new length changes its rates."""
        if self.steps != state["steps"] and self._rates_depend_on_steps:
            console.note(f"the schedule now runs over {self.steps} steps, not {state['steps']}, from here on")
