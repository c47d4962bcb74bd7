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

    def __init__(
        self,
        key: str,
        asked: int | str,
        device: torch.device,
        auto: Callable[[], int] = lambda: 1,
        auto_group_limit: Callable[[], int] = lambda: 0,
    ) -> None:
        self.key, self._asked, self._auto, self._auto_group_limit = key, asked, auto, auto_group_limit
        self._chosen_for = [asked, device.type]
        self.last_resorts: list[Callable[[], bool]] = []  # each frees some memory, and says whether it had any

    @cached_property
    def value(self) -> int:
        return self._asked if isinstance(self._asked, int) else self._auto()

    @cached_property
    def group_limit(self) -> int:
        """`auto` may pick less than memory allows, for speed. A piece that is better left whole may be this large."""
        return 0 if isinstance(self._asked, int) else self._auto_group_limit()

    def retry_on_oom(self, work: Callable[[], T], largest: int, smallest: int, largest_group: int = 0) -> T:
        """Do `work`, and after running out of memory do it again at half the size, to the same result.

        In one piece the work would have the size `largest`, and it cannot be cut below `smallest`. `largest_group` is
        the largest piece that `group_limit` could keep whole.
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
            if min(self.group_limit, largest_group) > max(self.value, smallest):
                self.group_limit = min(self.group_limit, largest_group) // 2
                console.warn(
                    f"out of memory: trying again with groups cut to {max(self.group_limit, self.value)} tokens"
                )
                continue
            if min(self.value, largest) <= smallest:
                if any(free() for free in self.last_resorts):
                    continue
                raise OutOfMemory(
                    "out of memory on a single row. Lower data.max_length or rollout.max_new_tokens, or set "
                    "model.activation_checkpointing=true, model.lora.rank=16 or model.precision=bf16"
                )
            self.value, self.group_limit = max(smallest, min(self.value, largest) // 2), 0
            console.warn(f"out of memory: trying again with {self.key}={self.value}")

    def state_dict(self) -> dict[str, Any]:
        return {"asked": self._chosen_for, "used": self.value, "group_limit": self.group_limit}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes the saved size if the setting and the device are the same.

        If they are not, `auto` chooses at once, because it assumes that the optimizer's state is not loaded yet.
        """
        state = self.state_dict() | (state if state["asked"] == self._chosen_for else {})
        self.value, self.group_limit = state["used"], state["group_limit"]
