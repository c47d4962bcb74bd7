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


@dataclasses.dataclass
class Card:
    capability: tuple[int, int] = (8, 9)
    memory: float = 24e9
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


def sync(what):
    """The host waits for the device."""
    if card.graph is not None:
        card.graph.invalidate(what)
    if card.refuses_sync and what != "synchronize":
        raise RuntimeError("called a synchronizing CUDA operation")
    for counts in counters:
        counts.syncs[f"{what} at {_caller()}"] += 1


def _caller():
    frame = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("minirl"):
        frame = frame.f_back
    return f"{frame.f_globals['__name__']}:{frame.f_lineno}" if frame else "a caller outside minirl"
