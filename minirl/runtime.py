"""The machine that a run is on: the device, its precision, the other processes and the clock."""

import atexit
import contextlib
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch
from torch import Tensor

from minirl import console
from minirl.errors import InputError, MinirlError
from minirl.nvidia import require_usable_card

T = TypeVar("T")

# The dtype of the products under each mixed precision. The weights that train stay in fp32.
AUTOCAST = {"bf16-mixed": torch.bfloat16, "fp16-mixed": torch.float16}
BUCKET_BYTES = 2**25  # of the gradients that are summed over the processes in one call


class Runtime:
    """The device and the precision of a run, and this process's place among those of torchrun.

    Without `can_scale_loss`, `auto` never chooses fp16, whose small gradients would underflow.
    """

    def __init__(self, device: str = "auto", precision: str = "auto", *, can_scale_loss: bool = True) -> None:
        kind = _choose_device(device)
        self.precision = _choose_precision(precision, kind, can_scale_loss)
        # The dtype of the weights that train.
        self.dtype = torch.bfloat16 if self.precision == "bf16" else torch.float32
        self.rank = int(os.environ.get("RANK", 0))
        self.world_size = int(os.environ.get("WORLD_SIZE", 1))
        self.device = torch.device(kind) if self.world_size == 1 else _join_processes(kind)
        self._seconds: dict[str, float] = defaultdict(float)

    def autocast(self) -> contextlib.AbstractContextManager:
        """Return the context for a forward pass. It does nothing unless the precision is mixed."""
        if self.precision not in AUTOCAST:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, AUTOCAST[self.precision])

    def all_gather(self, items: list[T]) -> list[T]:
        """Return the `items` of all processes as one list, in the order of their ranks."""
        if self.world_size == 1:
            return items
        by_rank: list[Any] = [None] * self.world_size
        torch.distributed.all_gather_object(by_rank, items)
        gathered = []
        for part in by_rank:
            gathered += part
        return gathered

    @property
    def is_first(self) -> bool:
        """Whether this is the process that writes to the run's folder and speaks to the user."""
        return self.rank == 0

    def from_first(self, function: Callable[[], T]) -> T:
        """Return, in every process, what `function` gives in the first. The others wait for it."""
        return self.all_gather([function()] if self.is_first else [])[0]

    def all_reduce(self, tensors: list[Tensor]) -> None:
        """Sum each of the `tensors` over the processes, in place. Small ones travel together."""
        if self.world_size == 1:
            return
        for bucket in _buckets(tensors):
            if len(bucket) == 1 and bucket[0].is_contiguous():
                torch.distributed.all_reduce(bucket[0])
                continue
            flat = torch.cat([tensor.flatten() for tensor in bucket])
            torch.distributed.all_reduce(flat)
            sums = flat.split([tensor.numel() for tensor in bucket])
            torch._foreach_copy_(bucket, [x.view_as(tensor) for x, tensor in zip(sums, bucket, strict=True)])

    @contextlib.contextmanager
    def step(self) -> Iterator[dict[str, float]]:
        """Enclose a training step. Yield a dict that gathers the seconds of each `phase` in it."""
        self._seconds = defaultdict(float)
        yield self._seconds
        # MPS keeps memory for every shape that it has met, and each step brings new ones.
        if self.device.type == "mps":
            torch.mps.empty_cache()

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Time a part of a step, and name it in profiles."""
        start = self.clock()
        with torch.profiler.record_function(f"minirl/{name}"):
            yield
        self._seconds[name] += self.clock() - start

    def clock(self) -> float:
        """Return the time in seconds, once the device has finished the work that it was given."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()

    def free_memory(self) -> int:
        """Return the bytes that this process could still take."""
        if self.device.type == "cuda":
            free_on_card = torch.cuda.mem_get_info()[0]
            free_in_torch = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
            return free_on_card + free_in_torch
        if self.device.type == "mps":
            return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
        processes_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return psutil.virtual_memory().available // processes_here

    def peak_memory(self) -> int:
        """Return the most bytes held so far: on a GPU by tensors, on a CPU by the whole process."""
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated()
        if self.device.type == "mps":
            return torch.mps.driver_allocated_memory()
        if sys.platform == "win32":
            return psutil.Process().memory_info().peak_wset
        if sys.platform == "linux":
            # getrusage would include the peak of the process that started this one.
            status = Path("/proc/self/status").read_bytes()
            kilobytes = status.partition(b"\nVmHWM:")[2].split()[0]
            return int(kilobytes) * 1024
        import resource  # which Windows lacks

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _buckets(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    """Yield the tensors in lists of one type that have at most `BUCKET_BYTES`, or only one tensor."""
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        bucket: list[Tensor] = []
        size = 0
        for tensor in sorted((each for each in tensors if each.dtype == dtype), key=Tensor.numel):
            if bucket and size + tensor.nbytes > BUCKET_BYTES:
                yield bucket
                bucket = []
                size = 0
            bucket.append(tensor)
            size += tensor.nbytes
        yield bucket


def _choose_device(asked: str) -> str:
    """Return the kind of device to use. For `auto`, it is the first of those that are available."""
    if asked in ("auto", "cuda"):
        require_usable_card()
    available = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available(),
        "cpu": True,
    }
    if asked == "auto":
        return next(kind for kind in available if available[kind])
    if not available[asked]:
        raise InputError(f"device: there is no {asked} device here that torch {torch.__version__} can use")
    return asked


def _choose_precision(asked: str, kind: str, can_scale_loss: bool) -> str:
    """Return the precision to use on this kind of device."""
    if asked == "auto":
        if kind != "cuda":
            return "fp32"
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return "bf16-mixed"
        return "fp16-mixed" if can_scale_loss else "fp32"
    if asked == "bf16-mixed" and kind == "mps" and not torch.backends.mps.is_macos_or_newer(14, 0):
        raise InputError("model.precision: bf16-mixed needs macOS 14 or later")
    if asked in ("bf16", "bf16-mixed"):
        warn_if_bf16_is_emulated(kind, "model.precision")
    return asked


def warn_if_bf16_is_emulated(kind: str, key: str) -> None:
    """Warn that the setting `key` is slow, if it asks for bf16 on a card that has none."""
    if kind == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        console.warn(
            f"{key}: this card has no bf16, so its products are emulated without tensor cores. "
            "model.precision=auto uses fp16-mixed here, which the card has"
        )


def _join_processes(kind: str) -> torch.device:
    """Join the group that torchrun's environment describes, and return this process's device."""
    if kind == "mps":
        raise InputError("device: several processes were started, but they cannot work together on mps")
    if kind == "cuda":
        device = torch.device(kind, int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
        backend = "nccl"
    else:
        device = torch.device(kind)
        backend = "gloo"
    if not torch.distributed.is_initialized():
        patience = timedelta(hours=3)  # the others wait while the first saves
        torch.distributed.init_process_group(backend, timeout=patience)
        atexit.register(_leave_processes)
    return device


@contextlib.contextmanager
def explaining_lost_processes() -> Iterator[None]:
    """Turn the error that the end of another process causes in this one into a message."""
    try:
        yield
    except RuntimeError as error:
        # gloo has no class of error for it.
        if not isinstance(error, torch.distributed.DistError) and "/gloo/" not in str(error):
            raise
        raise MinirlError(
            f"process {os.environ.get('RANK', 0)} stops, since another of the run's processes has ended or cannot be "
            "reached. Its own output has the cause. The same command continues from the last checkpoint"
        ) from error


def _leave_processes() -> None:
    """End the group. Its threads would abort the process if they were alive when Python exits."""
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
