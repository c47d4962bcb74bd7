"""Running out of memory: the sizes that then shrink, the message if none can, and the allocators."""

import contextlib
import ctypes
import gc
import os
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, TypeVar

import torch

from minirl import console
from minirl.errors import OutOfMemory

T = TypeVar("T")


@contextlib.contextmanager
def explaining_memory() -> Iterator[None]:
    """Turn running out of memory, where no batch size is to blame, into a message with advice."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise OutOfMemory(
            "out of memory for the weights, gradients and optimizer. `minirl tune` says which settings would fit"
        ) from error


class BatchSize:
    """A size that decides how much work is done at once, and never what its result is.

    `asked` is the value of the config key `key`. If that is `auto`, the functions `auto` and
    `auto_group_limit` choose when a size is first needed, and so see what memory is free by then.
    """

    def __init__(
        self,
        key: str,
        asked: int | str,
        device: torch.device,
        auto: Callable[[], int] = lambda: 1,
        auto_group_limit: Callable[[], int] = lambda: 0,
    ) -> None:
        self.key = key
        # Tried when no size is left to halve. Each frees memory, and returns whether it had any.
        self.last_resorts: list[Callable[[], bool]] = []
        self._asked = asked
        self._auto = auto
        self._auto_group_limit = auto_group_limit
        self._chosen_for = [asked, device.type]

    @cached_property
    def value(self) -> int:
        """The size in use."""
        return self._asked if isinstance(self._asked, int) else self._auto()

    @cached_property
    def group_limit(self) -> int:
        """The size up to which a group that is better left whole may exceed `value`.

        There can be such room because `auto` may pick less than memory allows, for speed.
        """
        return 0 if isinstance(self._asked, int) else self._auto_group_limit()

    def retry_on_oom(
        self,
        work: Callable[[], T],
        largest: int,
        smallest: int,
        largest_group: int = 0,
        make_room: Callable[[], bool] = lambda: False,
    ) -> T:
        """Return `work()`. Each time that it runs out of memory, halve the size and call it again.

        In one piece the work would have the size `largest`, and it cannot be cut below `smallest`.
        `largest_group` is the largest piece that `group_limit` could keep whole. `make_room` is this
        work's own last resort.
        """
        while True:
            try:
                return work()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            # This is outside the handler, whose traceback would keep the activations alive.
            _release_memory()
            self._shrink(largest, smallest, largest_group, make_room)

    def _shrink(self, largest: int, smallest: int, largest_group: int, make_room: Callable[[], bool]) -> None:
        """Make the next attempt need less memory, or raise `OutOfMemory` if nothing can."""
        # Halve the sizes that the work really had. A limit may be far above them.
        group = min(self.group_limit, largest_group)
        size = min(self.value, largest)
        if group > max(self.value, smallest):
            self.group_limit = group // 2
            tokens = max(self.group_limit, self.value)
            console.warn(f"out of memory: trying again with groups cut to {tokens} tokens")
        elif size > smallest:
            self.value = max(smallest, size // 2)
            self.group_limit = 0
            console.warn(f"out of memory: trying again with {self.key}={self.value}")
        elif not any(free() for free in [*self.last_resorts, make_room]):
            raise OutOfMemory(
                "out of memory on a single row. Lower data.max_length or rollout.max_new_tokens, "
                "or set model.lora.rank=16, model.quantize=nf4 or model.precision=bf16"
            )

    def state_dict(self) -> dict[str, Any]:
        """Return the sizes in use, with the setting and the device that they were chosen for."""
        return {"asked": self._chosen_for, "used": self.value, "group_limit": self.group_limit}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take the saved sizes, if the setting and the device are the same as they were.

        If not, `auto` chooses at once, since it assumes that the optimizer's state is not loaded.
        """
        sizes = self.state_dict()  # reading the sizes is what makes `auto` choose
        if state["asked"] == self._chosen_for:
            sizes |= state
        self.value = sizes["used"]
        self.group_limit = sizes["group_limit"]


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` says that memory ran out. On a CPU and on MPS only its text does."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    phrases = ("can't allocate memory", "out of memory", "not enough memory")
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)


def _release_memory() -> None:
    # A backward pass that failed on this thread has left tasks in autograd's queue, which hold its
    # activations until the next one.
    with torch.enable_grad():
        torch.zeros((), device="cpu", requires_grad=True).neg().backward()
    gc.collect()
    torch.cuda.empty_cache()  # does nothing without CUDA
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()


# The parameters of glibc's `mallopt`, from malloc.h.
_M_MXFAST = 1
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8


def tune_allocators() -> None:
    """Set the allocators up for speed and low memory on a CPU.

    The settings last as long as the process, so only the command line makes them.
    """
    # oneDNN keeps code for the last 1,024 shapes, some 700 MB of it. A micro-batch's shapes rarely
    # come again.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "64")

    with contextlib.suppress(OSError, AttributeError):  # other C libraries have no such settings
        mallopt = ctypes.CDLL("libc.so.6").mallopt
        # glibc would return freed activations to the kernel, and fault them in again.
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        # With an arena for each thread, what the threads that load a model free would serve nobody.
        mallopt(_M_ARENA_MAX, 1)
        # Small freed pieces in fast bins would keep large ones from joining.
        mallopt(_M_MXFAST, 0)
