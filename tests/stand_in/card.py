"""The card's properties, its memory, and the counts of what it is asked to do."""

import contextlib
import ctypes
import dataclasses
import os
import sys
from collections import Counter

import torch

from tests.stand_in import LIBRARY

native = ctypes.CDLL(os.environ[LIBRARY])
allocated, peak = (ctypes.c_int64.in_dll(native, name) for name in ("allocated_bytes", "peak_bytes"))


def allocation_at(address):
    """The start and the size of the tensor's memory in which an address lies. The size is 0 if there is none."""
    found = (ctypes.c_int64 * 2)()
    native.allocation_at(ctypes.c_uint64(address), found)
    return tuple(found)


@dataclasses.dataclass
class Card:
    capability: tuple[int, int] = (8, 9)
    memory: float = 24e9
    processors: int = 128
    interprets: bool = False  # the Triton kernels of a decode step run their own code, which is slow
    fraction: float = 1.0  # of the memory, that this process may take
    shapes_only: bool = False  # large tensors of floats are never computed, and read as zeros
    refuses_sync: bool = False
    graph: object = None  # the one being captured


card = Card()


@contextlib.contextmanager
def configured(**changes):
    """Another card for a while, as in `configured(capability=(7, 5), memory=16e9)`."""
    before = dataclasses.replace(card)
    vars(card).update(changes)
    try:
        yield
    finally:
        vars(card).update(vars(before))


def reserve(size):
    if allocated.value + size > card.memory * card.fraction:
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size:,} bytes beside {allocated.value:,}")
    peak.value = max(peak.value, allocated.value + size)


@dataclasses.dataclass
class Counts:
    launches: Counter = dataclasses.field(default_factory=Counter)  # from Python, by operation. A replay is one
    syncs: Counter = dataclasses.field(default_factory=Counter)  # by the line of minirl that waits
    traffic: Counter = dataclasses.field(default_factory=Counter)  # bytes read and written, by operation
    idle: int = 0  # waits after which the device has nothing left to do
    replayed: int = 0  # kernels inside replayed graphs
    captures: int = 0
    compilations: int = 0
    flops: int = 0  # of matrix products
    unaligned: Counter = dataclasses.field(default_factory=Counter)  # half-precision products off the fast path


counters = []


@contextlib.contextmanager
def counting():
    counts = Counts()
    counters.append(counts)
    try:
        yield counts
    finally:
        counters.pop()


def count(name, cost, launches):
    for counts in counters:
        counts.launches.update({name: launches} if launches else {})
        counts.traffic[name] += cost.traffic() if callable(cost.traffic) else cost.traffic
        counts.flops += cost.flops
        counts.unaligned.update(cost.unaligned)
    queue.work += 1


@dataclasses.dataclass
class Queue:
    work: int = 0  # rises with each launch
    copies: list = dataclasses.field(default_factory=list)  # to the host, that have not arrived: (work, to, values)


queue = Queue()


def sync(what, until=None):
    """The host waits for the device, `until` that has done so much work, or else all."""
    until = queue.work if until is None else until
    if card.graph is not None:
        card.graph.invalidate(what)
    if card.refuses_sync and what != "synchronize":
        raise RuntimeError("called a synchronizing CUDA operation")
    for counts in counters:
        counts.syncs[f"{what} at {_caller()}"] += 1
        counts.idle += until == queue.work
    while queue.copies and queue.copies[0][0] <= until:
        _, destination, values = queue.copies.pop(0)
        destination.copy_(values)


def _caller():
    frame = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("minirl"):
        frame = frame.f_back
    return f"{frame.f_globals['__name__']}:{frame.f_lineno}" if frame else "a caller outside minirl"
