"""The machine that a run is on.

`Runtime` holds the device, its precision, the other processes and the clock. `BatchSize` is a size
that only decides how much memory is used, and so can shrink when memory runs out. Last comes the
check that torch can use the machine's NVIDIA card, with what to install if it cannot.
"""

import atexit
import contextlib
import ctypes
import gc
import os
import re
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil
import torch
from torch import Tensor

from minirl import console
from minirl.errors import InputError, MinirlError, OutOfMemory

T = TypeVar("T")

# The dtype of the products under each mixed precision. The weights that train stay in fp32.
AUTOCAST = {"bf16-mixed": torch.bfloat16, "fp16-mixed": torch.float16}
BUCKET_BYTES = 2**25  # of the gradients that are summed over the processes in one call


# The device, the other processes and the clock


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


# Memory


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


# Whether torch can use the card


class Card(NamedTuple):
    """An NVIDIA card as its driver knows it."""

    name: str
    driver: int  # the driver's major version
    capability: float  # the compute capability


def require_usable_card() -> None:
    """Refuse to go on if there is a card that torch cannot use. The CPU would take weeks."""
    if torch.cuda.is_available() and _has_kernels():
        return
    card = _first_card()
    if card is not None:
        raise InputError(
            f"device: torch {torch.__version__} cannot use this machine's {card.name} "
            f"under driver {card.driver}. {_advice(card)}. To use the CPU, set device=cpu"
        )


def _has_kernels() -> bool:
    """Return whether this build of torch has code for the card. If not, torch fails late."""
    capability = tuple(torch.cuda.get_device_capability())
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not targets:  # the build does not say
        return True
    for kind, major, minor in targets:
        # Machine code (sm) runs on later cards of its generation, and PTX (compute) on all later.
        is_new_enough = capability >= (int(major), int(minor))
        if is_new_enough and (kind == "compute" or int(major) == capability[0]):
            return True
    return False


def _first_card() -> Card | None:
    """Return the first card, whatever torch is installed. None if there is none or it is hidden."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip().lower()
    if visible in ("", "-1", "none", "nodevfiles"):
        return None
    query = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=20).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    found = re.match(r"(.+), (\d+)\.[\d.]+, (\d+\.\d+)", answer)
    if found is None:
        return None
    return Card(name=found[1], driver=int(found[2]), capability=float(found[3]))


def _advice(card: Card) -> str:
    """Return what to install so that torch can use `card`."""
    if card.driver >= 580 and card.capability >= 7.5:  # CUDA 13 needs Turing or later
        build = "cu130"
    elif card.driver >= 525:  # CUDA 12, of which 12.6 lacks Blackwell
        build = "cu126" if card.capability < 10 else "cu129"
    else:
        return "Update the driver to version 580 or later"

    installed = (torch.version.cuda or "").replace(".", "")
    if build == f"cu{installed}":
        return "The build suits the card, so check CUDA_VISIBLE_DEVICES and the driver's installation"
    index = f"https://download.pytorch.org/whl/{build}"
    return f"Install a build that can: `pip install --force-reinstall torch --index-url {index}`"
