"""Batch sizes that are only memory settings, and so can shrink when memory runs out."""

import gc
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

import torch

from minirl.core import console
from minirl.core.errors import OutOfMemory
from minirl.core.runtime import is_out_of_memory

T = TypeVar("T")


class BatchSize:
    """The value of the config key `key`. Where `auto` was asked for, it is chosen when it is first needed."""

    def __init__(self, key: str, asked: int | str, device: torch.device, auto: Callable[[], int] = lambda: 1) -> None:
        self.key, self._asked, self._auto = key, asked, auto
        self._chosen_for = [asked, device.type]

    @cached_property
    def value(self) -> int:
        return self._asked if isinstance(self._asked, int) else self._auto()

    def retry_on_oom(self, work: Callable[[], T], largest: int, smallest: int) -> T:
        """Do `work`, and after running out of memory do it again at half the size, to the same result.

        In one piece the work would have the size `largest`, and it cannot be cut below `smallest`.
        """
        while True:
            try:
                return work()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            gc.collect()  # outside the handler, whose traceback holds the activations
            torch.cuda.empty_cache()  # does nothing without CUDA
            if torch.backends.mps.is_available():
                torch.mps.empty_cache()
            if min(self.value, largest) <= smallest:
                raise OutOfMemory(
                    "out of memory on a single row. Lower data.max_length or rollout.max_new_tokens, or set "
                    "model.activation_checkpointing=true, model.lora.rank=16 or model.precision=bf16"
                )
            self.value = max(smallest, min(self.value, largest) // 2)
            console.warn(f"out of memory: trying again with {self.key}={self.value}")

    def state_dict(self) -> dict[str, Any]:
        return {"asked": self._chosen_for, "used": self.value}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes the saved size if the setting and the device are the same.

        If they are not, `auto` chooses at once, because it assumes that the optimizer's state is not loaded yet.
        """
        self.value = state["used"] if state["asked"] == self._chosen_for else self.value
