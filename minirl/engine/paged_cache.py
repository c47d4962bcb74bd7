"""A paged KV cache. Keys and values lie in blocks of a few tokens, so memory follows the tokens that are held."""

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
    users: int = 1

    @property
    def end(self) -> int:
        return self.start + self.length

    def positions(self) -> np.ndarray:
        """[blocks, block size]: that of each place."""
        return np.arange(self.start, self.start + len(self.blocks) * self.pool.block_size).reshape(len(self.blocks), -1)

    def places(self, first: int, count: int) -> np.ndarray:
        """[2, count]: the block and the offset in it of each token from its `first` on."""
        number, offset = np.divmod(np.arange(first, first + count), self.pool.block_size)
        return np.stack([np.array(self.blocks, int)[number], offset])


class BlockPool:
    """Each layer's keys and values, [blocks, heads, block size, D]. Block 0 is nobody's, and idle rows write to it."""

    def __init__(self, block_size: int, device: torch.device) -> None:
        self.block_size, self.device = block_size, device
        self.growth = 1.25 if device.type == "cpu" else 1.5
        self.layers: list[list[Tensor]] = []
        self.segments: dict[Segment, None] = {}
        self.capacity, self._free = 2, [1]
        self.moves = 0  # how often its tensors have been replaced

    def reserve(self, segments: list[Segment], counts: list[int]) -> None:
        """Room for so many more tokens in each. The pool grows if it must, and shrinks if much of it is free."""
        self.segments |= dict.fromkeys(segments)
        needs = [
            max(0, math.ceil((segment.length + count) / self.block_size) - len(segment.blocks))
            for segment, count in zip(segments, counts, strict=True)
        ]
        used = self.capacity - len(self._free) + sum(needs)
        if not used <= self.capacity <= used * self.growth**2 + 8:
            self._resize(math.ceil(used * self.growth))
        for segment, need in zip(segments, needs, strict=True):
            segment.blocks += [heapq.heappop(self._free) for _ in range(need)]

    def release(self, segment: Segment) -> None:
        segment.users -= 1
        if not segment.users:
            self.segments.pop(segment, None)
            for block in segment.blocks:
                heapq.heappush(self._free, block)

    def _resize(self, capacity: int) -> None:
        """One tensor at a time, so that the cache is never held twice."""
        kept = [0]
        for segment in self.segments:
            kept += segment.blocks
            segment.blocks = list(range(len(kept) - len(segment.blocks), len(kept)))
        self.capacity, self._free, self.moves = capacity, list(range(len(kept), capacity)), self.moves + 1
        index = to_device(kept + [0] * len(self._free), self.device)
        for layer in self.layers:
            for i in range(2):
                layer[i] = layer[i].index_select(0, index)

    def extent(self) -> int:
        """All blocks in use lie below this."""
        return 1 + max((max(segment.blocks, default=0) for segment in self.segments), default=0)


class LayerKind(NamedTuple):
    heads: int
    key_heads: int
    dim: int  # of a key or a value, whichever is wider
    window: int | None
    dtype: torch.dtype


class CachedRow(NamedTuple):
    own: Segment
    shared: Segment | None = None


def rows_by_prompt(rows: list[CachedRow]) -> dict[Segment, list[int]]:
    """Return each shared prompt with the numbers of the rows that read it."""
    readers: dict[Segment, list[int]] = {}
    for number, row in enumerate(rows):
        if row.shared:
            readers.setdefault(row.shared, []).append(number)
    return readers


def next_places(rows: list[CachedRow], steps: int) -> np.ndarray:
    """Return [steps, 3, rows]: the position of each row's next tokens, and the block and the offset that they get."""
    segments = [row.own for row in rows]
    tokens = np.array([each.length for each in segments]) + np.arange(steps)[:, None]
    numbers, offsets = np.divmod(tokens, segments[0].pool.block_size)
    blocks = [[each.blocks[number] for each, number in zip(segments, step, strict=True)] for step in numbers.tolist()]
    return np.stack([tokens + [each.start for each in segments], blocks, offsets], 1)


class PagedCache:
    def __init__(self, device: torch.device, steps: int | None = None) -> None:
        """Rows of few `steps` get smaller blocks, except on CUDA, where a kernel is compiled for one size."""
        sizes = BLOCK_SIZES
        if steps is not None and device.type != "cuda":
            most = max(_SMALLEST_BLOCK, 1 << int(steps).bit_length())
            sizes = min(sizes[0], most), min(sizes[1], 2 * most)
        self.device, self.own, self.shared = device, BlockPool(sizes[0], device), BlockPool(sizes[1], device)
        self.kinds: list[LayerKind] = []

    def reserve(self, segments: list[Segment], counts: list[int]) -> None:
        for pool in self.own, self.shared:
            own = [i for i, segment in enumerate(segments) if segment.pool is pool]
            pool.reserve([segments[i] for i in own], [counts[i] for i in own])

    def add_layer(self, kind: LayerKind, k: Tensor, v: Tensor) -> None:
        """For keys and values like these, [1, heads, L, D]."""
        self.kinds.append(kind)
        for pool in self.own, self.shared:
            pool.layers.append([x.new_zeros(pool.capacity, x.shape[1], pool.block_size, x.shape[3]) for x in (k, v)])
