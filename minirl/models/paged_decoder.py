"""Decoding from the paged cache, for models whose rows can be packed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from minirl.core.batch import Batch, to_device
from minirl.core.example import Example
from minirl.models.attention import AttentionOptions, attend
from minirl.models.decoders import Decoder
from minirl.models.graphs import CaptureFailed, capture
from minirl.models.kv_cache import CachedRow, LayerKind, PagedCache, Segment
from minirl.models.packing import Packed
from minirl.models.paged_attention import DecodeStep, StepShape
from minirl.models.policy import NextToken, Policy

STEPS_PER_SYNC = {"cpu": 1}  # elsewhere it is 8, since each look at the tokens waits for the device
GRAPH_ROWS = 16  # the fewest: below that, a step takes no less time


class _Prefill:
    """The layout of a pass that feeds several tokens to each segment, and writes their keys and values."""

    def __init__(self, policy: Policy, cache: PagedCache, rows: list[CachedRow], tokens: list[list[int]]) -> None:
        self._cache, self._layer, device = cache, 0, cache.device
        layout = policy.layout(Batch([Example(each, [[0]]) for each in tokens], device))
        assert isinstance(layout, Packed)
        self.layout, self._biases, segments = layout, dict[tuple, Tensor](), [row.own for row in rows]
        cache.reserve(segments, layout.sizes)
        self._pasts = [
            [(each.pool, to_device(each.places(0, each.length), device)) for each in row[::-1] if each and each.length]
            for row in rows
        ]
        pairs = list(zip(segments, layout.sizes, strict=True))
        places = np.concatenate([segment.places(segment.length, size) for segment, size in pairs], 1)
        places = np.vstack([places, np.arange(places.shape[1])])
        self._writes = [
            (pool, to_device(places[:, np.repeat([each.pool is pool for each in segments], layout.sizes)], device))
            for pool in {segment.pool for segment in segments}
        ]
        positions = np.concatenate([np.arange(segment.end, segment.end + size) for segment, size in pairs])
        self.inputs = layout.inputs | {"position_ids": to_device(positions.reshape(1, -1), device)}
        for segment, size in pairs:
            segment.length += size

    @torch.compiler.disable  # which cache it writes to depends on the layer
    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        layer, self._layer = self._layer, self._layer + 1
        if layer == len(self._cache.kinds):
            self._cache.add_layer(LayerKind(q.shape[1], k.shape[1], options.window, q.dtype), k, v)
        for pool, (blocks, offsets, places) in self._writes:
            for cache, x in zip(pool.layers[layer], (k, v), strict=True):
                cache[blocks, :, offsets] = x[0].transpose(0, 1)[places]
        if not any(self._pasts):
            return self.layout.attend(q, k, v, options)
        outputs = []
        for past, query, *new in zip(self._pasts, *(x.split(self.layout.sizes, 2) for x in (q, k, v)), strict=True):
            keys, values = (
                torch.cat([*(pool.layers[layer][i][at[0], :, at[1]].transpose(0, 1)[None] for pool, at in past), x], 2)
                for i, x in enumerate(new)
            )
            outputs.append(attend(query, keys, values, options, self._biases).transpose(1, 2))
        return torch.cat(outputs, 1)


class PagedDecoder(Decoder):
    """Each distinct prompt is prefilled once, packed, and its keys and values are shared by the rows that have it."""

    description = "sampling from a paged cache"
    fused = True

    def __init__(self, policy: Policy, steps: int | None = None) -> None:
        super().__init__(policy, steps)
        self.cache, self.steps_per_sync = PagedCache(self.device, steps), STEPS_PER_SYNC.get(self.device.type, 8)

    def start(self, prompts: list[list[int]], copies: list[int]) -> tuple[list[list[Any]], NextToken]:
        segments = [Segment(self.cache.own if count == 1 else self.cache.shared, users=count) for count in copies]
        output = self.extend([CachedRow(segment) for segment in segments], prompts)
        return [
            [CachedRow(Segment(self.cache.own, each.end), each) for _ in range(each.users)]
            if each.users > 1
            else [CachedRow(each)]
            for each in segments
        ], output

    def extend(self, rows: list[Any], tokens: list[list[int]]) -> NextToken:
        prefill = _Prefill(self.policy, self.cache, rows, tokens)
        return self.policy.next_token(prefill.inputs | {"minirl_layout": prefill}, prefill.layout.gather)

    def select(self, rows: list[Any], steps: int) -> None:
        self.cache.reserve([row.own for row in rows], [steps] * len(rows))
        self._fit(StepShape.of(self.cache, rows))
        self._schedule = iter(self._step.load(rows, steps))
        for row in rows:
            row.own.length += steps

    def _fit(self, shape: StepShape) -> None:
        self._step = DecodeStep(self.cache, shape, fused=self.fused)

    def step(self, tokens: Tensor) -> NextToken:
        self._step.current.copy_(next(self._schedule))
        return self._feed(tokens)

    def _feed(self, tokens: Tensor) -> NextToken:
        return self.policy.next_token(self._step.inputs(tokens), lambda output: output[0])

    def rewind(self, row: Any, steps: int) -> None:
        row.own.length -= steps

    def release(self, row: Any) -> None:
        for segment in filter(None, row):
            segment.pool.release(segment)

    def unshared(self, row: Any) -> Any:
        self.release(row)
        return CachedRow(Segment(self.cache.own, length=row.own.end))

    def close(self) -> None:
        for pool in self.cache.own, self.cache.shared:
            for layer in pool.layers:
                layer.clear()
        super().close()


class UnfusedPagedDecoder(PagedDecoder):
    """For a model or a card that torch's attention kernel refuses."""

    description = "sampling from a paged cache without fused attention"
    fused = False


class GraphDecoder(PagedDecoder):
    """A step has the same shapes and reads the same memory as the one before, so it is replayed as one CUDA graph.

    Rows come and go by what the graph's tables hold. It is captured again only when the cache is resized, when the rows
    outgrow the tables, or when they fill no more than half of them.
    """

    description = "sampling by CUDA graph"

    def __init__(self, policy: Policy, steps: int | None = None) -> None:
        super().__init__(policy, steps)
        self._moves = [-1, -1]

    def _fit(self, shape: StepShape) -> None:
        own, shared = self.cache.own, self.cache.shared
        if self._moves == [own.moves, shared.moves]:
            fits = all(need <= held for need, held in zip(shape, self._step.shape, strict=True))
            if fits and self._step.shape.rows < 2 * max(shape.rows, GRAPH_ROWS):
                return
        self._moves = [own.moves, shared.moves]
        self._replay: Callable[[], NextToken] | None = None
        rows = _bucket(shape.rows, GRAPH_ROWS)
        super()._fit(StepShape(rows, own.capacity, shared.capacity, _bucket(shape.readers, 2), _bucket(shape.table, 8)))
        self._tokens = torch.zeros(rows, dtype=torch.long, device=self.device)

    def _feed(self, tokens: Tensor) -> NextToken:
        self._tokens[: len(tokens)] = tokens
        if self._replay is None:
            self._replay = partial(super()._feed, self._tokens)
            try:
                self._replay = self._replay if self.capture_failure else capture(self._replay, self.device)
            except CaptureFailed as reason:
                self.capture_failure = reason.with_traceback(None)
        return NextToken(*(x[: len(tokens)] for x in self._replay()))


def _bucket(size: int, least: int) -> int:
    return max(least, 1 << (size - 1).bit_length())
