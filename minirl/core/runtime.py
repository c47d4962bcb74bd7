"""The device, its precision, the other processes, and the clock."""

import atexit
import contextlib
import ctypes
import os
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from datetime import timedelta
from typing import TypeVar

import psutil
import torch
from torch import Tensor

from minirl.core import cards, console
from minirl.core.errors import InputError

T = TypeVar("T")
AUTOCAST = {"bf16-mixed": torch.bfloat16, "fp16-mixed": torch.float16}


class Runtime:
    def __init__(self, device: str = "auto", precision: str = "auto", *, can_scale_loss: bool = True) -> None:
        if device in ("auto", "cuda"):
            cards.require_usable_card()
        available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
        kind = next(name for name in available if available[name]) if device == "auto" else device
        if not available[kind]:
            raise InputError(f"device: there is no {kind} device here that torch {torch.__version__} can use")
        if precision == "auto" and kind == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
            precision = "bf16-mixed"
        elif precision == "auto":
            precision = "fp16-mixed" if kind == "cuda" and can_scale_loss else "fp32"
        if precision == "bf16-mixed" and kind == "mps" and not torch.backends.mps.is_macos_or_newer(14, 0):
            raise InputError("model.precision: bf16-mixed needs macOS 14 or later")
        if precision in ("bf16", "bf16-mixed"):
            warn_if_bf16_is_emulated(kind, "model.precision")
        self.precision = precision
        self.dtype = torch.bfloat16 if precision == "bf16" else torch.float32  # of the weights that train
        self.rank, self.world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        self.device = torch.device(kind) if self.world_size == 1 else _join_processes(kind)
        self._seconds: dict[str, float] = defaultdict(float)

    def autocast(self) -> contextlib.AbstractContextManager:
        dtype = AUTOCAST.get(self.precision)
        return contextlib.nullcontext() if dtype is None else torch.autocast(self.device.type, dtype)

    @contextlib.contextmanager
    def step(self) -> Iterator[dict[str, float]]:
        """Around a training step. Gives the seconds spent in each `phase` of it."""
        self._seconds = defaultdict(float)
        yield self._seconds
        if self.device.type == "mps":  # it keeps memory for every shape that it has met, and each step brings new ones
            torch.mps.empty_cache()

    def all_gather(self, items: list[T]) -> list[T]:
        """Every process's `items`, one list after another."""
        if self.world_size == 1:
            return items
        lists: list[list[T]] = [[]] * self.world_size
        torch.distributed.all_gather_object(lists, items)
        return [item for each in lists for item in each]

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """`tensor` summed over the processes, in place."""
        if self.world_size > 1:
            torch.distributed.all_reduce(tensor)
        return tensor

    def clock(self) -> float:
        """Seconds, once the device has caught up."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Times a part of a step, and names it in profiles."""
        start = self.clock()
        with torch.profiler.record_function(f"minirl/{name}"):
            yield
        self._seconds[name] += self.clock() - start

    def free_memory(self) -> int:
        """Bytes that this process could still take."""
        if self.device.type == "cuda":
            return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        if self.device.type == "mps":
            return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
        return psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", 1))

    def peak_memory(self) -> int:
        """The most bytes held so far: on a GPU by tensors, on a CPU by the whole process."""
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated()
        if self.device.type == "mps":
            return torch.mps.driver_allocated_memory()
        if sys.platform == "win32":
            return psutil.Process().memory_info().peak_wset
        if sys.platform == "linux":  # getrusage would include the peak of the process that started this one
            with open("/proc/self/status") as status:  # noqa: PTH123
                return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def warn_if_bf16_is_emulated(kind: str, key: str) -> None:
    if kind == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        console.warn(
            f"{key}: this card has no bf16, so its products are emulated without tensor cores. "
            "model.precision=auto uses fp16-mixed here, which the card has"
        )


def _join_processes(kind: str) -> torch.device:
    """This process's device, in the group that torchrun's environment describes."""
    if kind == "mps":
        raise InputError("device: several processes were started, but they cannot work together on mps")
    device = torch.device(kind, int(os.environ.get("LOCAL_RANK", 0))) if kind == "cuda" else torch.device(kind)
    if kind == "cuda":
        torch.cuda.set_device(device)
    if not torch.distributed.is_initialized():
        patience = timedelta(hours=3)  # the others wait while the first saves
        torch.distributed.init_process_group("nccl" if kind == "cuda" else "gloo", timeout=patience)
        atexit.register(_leave_processes)
    return device


def _leave_processes() -> None:
    """Threads of the group that are still alive when Python shuts down abort the process."""
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def is_out_of_memory(error: BaseException) -> bool:
    phrases = "can't allocate memory", "out of memory", "not enough memory"
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)
    )


def tune_allocators() -> None:
    """Settings for CPU speed and memory that last as long as the process, so only the command line makes them."""
    # oneDNN keeps code for the last 1,024 shapes, some 700 MB of it. A micro-batch's shapes rarely come again.
    for name in "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY":
        os.environ.setdefault(name, "64")
    # glibc would return freed activations to the kernel, and fault them in again.
    with contextlib.suppress(OSError, AttributeError):  # other C libraries have no such setting
        mallopt = ctypes.CDLL("libc.so.6").mallopt
        fast_bins, trim_threshold, most_mappings, most_arenas = 1, -1, -4, -8
        mallopt(most_mappings, 0)
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(most_arenas, 1)  # or what the threads that load a model have freed would serve nobody
        mallopt(fast_bins, 0)  # small freed pieces would keep large ones from joining
