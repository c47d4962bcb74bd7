"""Batch sizes that are only memory settings, and so can shrink when memory runs out."""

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
from typing import Any, NamedTuple, TypeVar

import psutil
import torch
from torch import Tensor

from minirl import console
from minirl.errors import InputError, OutOfMemory


class Card(NamedTuple):
    name: str
    driver: int  # its major version
    capability: float


def _first_card() -> Card | None:
    """Return the card as its driver knows it, whatever torch is installed, unless the user has hidden it."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip().lower() in ("", "-1", "none", "nodevfiles"):
        return None
    query = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=20).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    found = re.match(r"(.+), (\d+)\.[\d.]+, (\d+\.\d+)", answer)
    return Card(found[1], int(found[2]), float(found[3])) if found else None


def _has_kernels() -> bool:
    """Return whether this build of torch has code for the card. torch itself only warns, and fails later."""
    major, minor = torch.cuda.get_device_capability()
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    # Machine code runs on later cards of its own generation, and PTX on all later cards.
    return not builds or any(
        (int(first), int(second)) <= (major, minor) and (kind == "compute" or int(first) == major)
        for kind, first, second in builds
    )


def _advice(card: Card) -> str:
    """CUDA 13 needs driver 580 and a Turing card or later. CUDA 12 needs driver 525, and 12.6 lacks Blackwell."""
    if card.driver >= 580 and card.capability >= 7.5:
        build = "cu130"
    elif card.driver >= 525:
        build = "cu126" if card.capability < 10 else "cu129"
    else:
        return "Update the driver to version 580 or later"
    if torch.version.cuda and build == f"cu{torch.version.cuda.replace('.', '')}":
        return "The build suits the card, so check CUDA_VISIBLE_DEVICES and the driver's installation"
    index = f"https://download.pytorch.org/whl/{build}"
    return f"Install a build that can: `pip install --force-reinstall torch --index-url {index}`"


def require_usable_card() -> None:
    """Refuse to go on where there is a card that torch cannot use. On the CPU, the run would take weeks."""
    if torch.cuda.is_available() and _has_kernels():
        return
    if (card := _first_card()) is not None:
        raise InputError(
            f"device: torch {torch.__version__} cannot use this machine's {card.name} under driver {card.driver}. "
            f"{_advice(card)}. To use the CPU, set device=cpu"
        )


T = TypeVar("T")
AUTOCAST = {"bf16-mixed": torch.bfloat16, "fp16-mixed": torch.float16}


class Runtime:
    def __init__(self, device: str = "auto", precision: str = "auto", *, can_scale_loss: bool = True) -> None:
        if device in ("auto", "cuda"):
            require_usable_card()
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
