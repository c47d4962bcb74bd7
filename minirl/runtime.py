"""The device, its precision, the other processes, and the clock."""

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

from minirl.errors import InputError
from minirl.settings import Config

T = TypeVar("T")
AUTOCAST = {"bf16-mixed": torch.bfloat16, "fp16-mixed": torch.float16}


class Runtime:
    """What accelerate knows about where a run is, and the few things that minirl asks of it."""

    def __init__(self, device: str = "auto", precision: str = "auto", *, scalable: bool = True) -> None:
        """`auto` picks fp16 only if the loss is `scalable`."""
        from accelerate import Accelerator, InitProcessGroupKwargs
        from accelerate.state import AcceleratorState

        available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
        kind = next(name for name in available if available[name]) if device == "auto" else device
        if not available[kind]:
            raise InputError(f"device: there is no {kind} device here that torch {torch.__version__} can use")
        if precision == "auto" and kind == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
            precision = "bf16-mixed"
        elif precision == "auto":
            precision = "fp16-mixed" if kind == "cuda" and scalable else "fp32"
        self.precision = precision
        self.dtype = torch.bfloat16 if precision == "bf16" else torch.float32  # of the weights that train
        # accelerate's state is process-wide, and would hold a second run to the first one's choices.
        AcceleratorState._reset_state(reset_partial_state=True)
        try:
            patience = InitProcessGroupKwargs(timeout=timedelta(hours=3))  # the others wait while the first saves
            mixed = "bf16" if precision == "bf16-mixed" else "no"  # it knows which devices lack bf16
            self._accelerator = Accelerator(cpu=kind == "cpu", mixed_precision=mixed, kwargs_handlers=[patience])
        except ValueError as error:
            raise InputError(f"model.precision: {error}") from error
        self.device: torch.device = torch.device("cpu") if kind == "cpu" else self._accelerator.device
        self.rank: int = self._accelerator.process_index
        self.world: int = self._accelerator.num_processes
        if self.world != int(os.environ.get("WORLD_SIZE", self.world)):
            raise InputError(f"device: several processes were started, but they cannot work together on {kind}")
        self.seconds: dict[str, float] = defaultdict(float)

    @classmethod
    def of(cls, config: Config) -> "Runtime":
        return cls(config.device, config.model.precision, scalable=not config.optimizer.in_backward)

    def autocast(self) -> contextlib.AbstractContextManager:
        dtype = AUTOCAST.get(self.precision)
        return contextlib.nullcontext() if dtype is None else torch.autocast(self.device.type, dtype)

    def end_step(self) -> None:
        if self.device.type == "mps":  # it keeps memory for every shape that it has met, and each step brings new ones
            torch.mps.empty_cache()

    def gather(self, items: list[T]) -> list[T]:
        """Every process's `items`, one list after another."""
        from accelerate.utils import gather_object

        return items if self.world == 1 else gather_object(items)

    def total(self, tensor: Tensor) -> Tensor:
        """`tensor` summed over the processes."""
        return tensor if self.world == 1 else self._accelerator.reduce(tensor, reduction="sum")

    def clock(self) -> float:
        """Seconds, once the device has caught up."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Adds the time spent inside to `seconds[name]`, and names it in profiles."""
        start = self.clock()
        with torch.profiler.record_function(f"minirl/{name}"):
            yield
        self.seconds[name] += self.clock() - start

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


def is_out_of_memory(error: BaseException) -> bool:
    phrases = "can't allocate memory", "out of memory", "not enough memory"
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)
    )


def keep_freed_memory() -> None:
    """Have glibc reuse freed activations. By default it returns them to the kernel, and faults them in again."""
    with contextlib.suppress(OSError, AttributeError):  # other C libraries have no such setting
        mallopt = ctypes.CDLL("libc.so.6").mallopt
        trim_threshold, most_mappings = -1, -4
        mallopt(most_mappings, 0)
        mallopt(trim_threshold, 2**31 - 1)
