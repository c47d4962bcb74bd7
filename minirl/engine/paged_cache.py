"""A paged KV cache. Keys and values lie in blocks of a few tokens, so memory follows what is held.

There are two pools of blocks: one for the tokens that a row has to itself, and one for prompts that
several rows share. This file keeps the books, and `paged_attention.py` reads the blocks.

A layer with a sliding window saves no memory, since it keeps its older tokens too.
"""

import heapq
import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from minirl.data.batch import to_device

BLOCK_SIZES = 64, 128  # in tokens, for a row's own blocks and for shared ones
_SMALLEST_BLOCK = 8


@dataclass(eq=False)
class Segment:
    """The cached tokens of a shared prompt, or those that a row has to itself."""

    pool: "BlockPool"
    start: int = 0  # the position of its first token
    length: int = 0
    blocks: list[int] = field(default_factory=list)
    users: int = 1  # the rows that read it
    shift: int = 0  # by how much the images so far have set back the rotary positions

    @property
    def end(self) -> int:
        return self.start + self.length

    def positions(self) -> np.ndarray:
        """Return [blocks, block size]: the position in the sequence of each place in its blocks."""
        places = len(self.blocks) * self.pool.block_size
        return np.arange(self.start, self.start + places).reshape(len(self.blocks), -1)

    def places(self, first: int, count: int) -> np.ndarray:
        """Return [2, count]: the block, and the offset in it, of each token from its `first` on."""
        numbers, offsets = np.divmod(np.arange(first, first + count), self.pool.block_size)
        blocks = np.array(self.blocks, int)[numbers]
        return np.stack([blocks, offsets])


class CachedRow(NamedTuple):
    """One sequence's tokens: those of a shared prompt, if it has one, and then its own."""

    own: Segment
    shared: Segment | None = None

    def segments(self) -> list[Segment]:
        """Return its segments in the order of their tokens."""
        return [self.own] if self.shared is None else [self.shared, self.own]


def rows_by_prompt(rows: list[CachedRow]) -> dict[Segment, list[int]]:
    """Return each shared prompt with the numbers of the rows that read it."""
    readers: dict[Segment, list[int]] = {}
    for number, row in enumerate(rows):
        if row.shared is not None:
            readers.setdefault(row.shared, []).append(number)
    return readers


def next_places(rows: list[CachedRow], steps: int) -> np.ndarray:
    """Return [steps, 3, rows]: the position, block and offset of each row's next tokens."""
    segments = [row.own for row in rows]
    lengths = np.array([segment.length for segment in segments])
    indices = lengths + np.arange(steps)[:, None]  # within each segment
    positions = indices + [segment.start for segment in segments]
    numbers, offsets = np.divmod(indices, segments[0].pool.block_size)
    blocks = []
    for step in numbers.tolist():
        blocks.append([segment.blocks[n] for segment, n in zip(segments, step, strict=True)])
    return np.stack([positions, blocks, offsets], 1)


class BlockPool:
    """Blocks of one size, for every layer. Block 0 is nobody's, and padding rows write to it."""

    def __init__(self, block_size: int, device: torch.device) -> None:
        self.block_size = block_size
        self.device = device
        self.growth = 1.25 if device.type == "cpu" else 1.5
        self.layers: list[list[Tensor]] = []  # keys and values, each [blocks, heads, block size, D]
        self.segments: dict[Segment, None] = {}  # a set that keeps its order
        self.capacity = 2
        self.moves = 0  # how often its tensors have been replaced
        self._free = [1]  # a heap, so that the blocks in use stay near the front

    def reserve(self, segments: list[Segment], counts: list[int]) -> None:
        """Make room for so many more tokens in each segment.

        The pool grows if it must, and shrinks if much of it is free.
        """
        self.segments |= dict.fromkeys(segments)
        needs = []
        for segment, count in zip(segments, counts, strict=True):
            blocks = math.ceil((segment.length + count) / self.block_size)
            needs.append(max(0, blocks - len(segment.blocks)))
        used = self.capacity - len(self._free) + sum(needs)
        if not used <= self.capacity <= used * self.growth**2 + 8:
            self._resize(math.ceil(used * self.growth))
        for segment, need in zip(segments, needs, strict=True):
            segment.blocks += [heapq.heappop(self._free) for _ in range(need)]

    def release(self, segment: Segment) -> None:
        """Count one user less, and free the segment's blocks after the last."""
        segment.users -= 1
        if segment.users == 0:
            self.segments.pop(segment, None)
            for block in segment.blocks:
                heapq.heappush(self._free, block)

    def extent(self) -> int:
        """Return a number that all blocks in use lie below."""
        highest = [max(segment.blocks, default=0) for segment in self.segments]
        return 1 + max(highest, default=0)

    def _resize(self, capacity: int) -> None:
        """Copy the blocks in use to the front of new tensors of `capacity` blocks."""
        kept = [0]
        for segment in self.segments:
            first = len(kept)
            kept += segment.blocks
            segment.blocks = list(range(first, len(kept)))
        self.capacity = capacity
        self._free = list(range(len(kept), capacity))
        self.moves += 1
        index = to_device(kept + [0] * len(self._free), self.device)
        for layer in self.layers:
            for i in range(2):  # one tensor at a time, so that the cache is never held twice
                layer[i] = layer[i].index_select(0, index)


class LayerKind(NamedTuple):
    """What a plan for attention must know of a layer."""

    heads: int
    key_heads: int
    dim: int  # of a key or a value, whichever is wider
    window: int | None
    dtype: torch.dtype


class PagedCache:
    """The two pools. Their layers are added in the first prefill, which shows their shapes."""

    def __init__(self, device: torch.device, steps: int | None = None) -> None:
        """Rows of few `steps` get smaller blocks, except on CUDA, whose kernel has one size."""
        own_size, shared_size = BLOCK_SIZES
        if steps is not None and device.type != "cuda":
            enough = max(_SMALLEST_BLOCK, 1 << int(steps).bit_length())
            own_size = min(own_size, enough)
            shared_size = min(shared_size, 2 * enough)
        self.device = device
        self.own = BlockPool(own_size, device)
        self.shared = BlockPool(shared_size, device)
        self.kinds: list[LayerKind] = []

    def reserve(self, segments: list[Segment], counts: list[int]) -> None:
        """Make room for so many more tokens in each segment, in whichever pool it lies."""
        for pool in self.own, self.shared:
            numbers = [i for i, segment in enumerate(segments) if segment.pool is pool]
            pool.reserve([segments[i] for i in numbers], [counts[i] for i in numbers])

    def add_layer(self, kind: LayerKind, k: Tensor, v: Tensor) -> None:
        """Add a layer for keys and values like these, [1, heads, L, D]."""
        self.kinds.append(kind)
        for pool in self.own, self.shared:
            shape = pool.capacity, k.shape[1], pool.block_size
            pool.layers.append([k.new_zeros(*shape, k.shape[3]), v.new_zeros(*shape, v.shape[3])])

    def free(self) -> None:
        """Let go of all keys and values, also where a layout still refers to their layers."""
        for layer in *self.own.layers, *self.shared.layers:
            layer.clear()
