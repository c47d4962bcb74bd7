"""Decoding from the paged cache, for models whose rows can be packed."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from minirl.data.batch import Batch, Example, to_device
from minirl.engine.decoder import Decoder, Draw
from minirl.engine.graphs import Graphs, batch_sizes
from minirl.engine.paged_attention import BlockAttention, StepShape
from minirl.engine.paged_cache import CachedRow, LayerKind, PagedCache, Segment, next_places
from minirl.models import packing, selfcheck
from minirl.models.attention import AttentionOptions, Uncompiled, attend
from minirl.models.packing import Packed
from minirl.models.policy import NextToken, Policy

# By device: the steps that are launched at once, and whether the next are launched before the host reads their tokens.
# Either way, a row on a GPU is fed at most 7 tokens after its end.
PACE = {"cpu": (1, False), "mps": (8, False), "cuda": (4, True)}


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
        ranges = [np.arange(segment.end, segment.end + size) for segment, size in pairs]
        positions = np.concatenate(
            [packing.marked(own) if policy.short and own[-1] >= policy.short else own for own in ranges]
        )
        self.inputs = layout.inputs | {"position_ids": to_device(positions.reshape(1, -1), device)}
        for segment, size in pairs:
            segment.length += size

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        layer, self._layer = self._layer, self._layer + 1
        if layer == len(self._cache.kinds):
            kind = LayerKind(q.shape[1], k.shape[1], max(k.shape[3], v.shape[3]), options.window, q.dtype)
            self._cache.add_layer(kind, k, v)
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

    description = "from a paged cache"
    fused = True

    def __init__(self, policy: Policy, steps: int | None = None, graphs: Graphs | None = None) -> None:
        super().__init__(policy, steps, graphs)
        self.cache = PagedCache(self.device, steps)
        self.steps_per_sync, self.runs_ahead = PACE[self.device.type]
        self._moves: tuple[int, int] | None = None  # the pools', when the layout was made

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
        return self.policy.next_token(prefill.inputs | {"minirl_layout": Uncompiled(prefill)}, prefill.layout.gather)

    def select(self, rows: list[Any], steps: int) -> None:
        self.cache.reserve([row.own for row in rows], [steps] * len(rows))
        self._layout = self._layout_for(rows)
        self._layout.load(self.cache, rows, steps)
        padding = (0, 0), (0, 0), (0, self._layout.size - len(rows))
        self._places = iter(to_device(np.pad(next_places(rows, steps), padding), self.device))
        for row in rows:
            row.own.length += steps

    def _layout_for(self, rows: list[CachedRow]) -> Any:
        """Return the layout of the next steps.

        A graph of torch's attention holds the cache's addresses and its tables' shapes. It is captured again when the
        cache is resized, when the rows outgrow the tables, and when they fill no more than half of them.
        """
        own = self.cache.own
        shared = self.cache.shared
        shape = StepShape.of(self.cache, rows)
        if self.graphs is None:
            return BlockAttention(self.cache, shape, fused=self.fused)
        size = batch_sizes(len(rows))[-1]
        if self._moves == (own.moves, shared.moves):
            fits = all(need <= held for need, held in zip(shape, self._layout.shape, strict=True))
            if fits and self._layout.size < 2 * size:
                return self._layout
        self._moves = own.moves, shared.moves
        roomy = StepShape(size, own.capacity, shared.capacity, _bucket(shape.readers, 2), _bucket(shape.table, 8))
        self.graphs.clear()
        self.graphs.layouts[size] = BlockAttention(self.cache, roomy, fused=self.fused)
        return self.graphs.layouts[size]

    def step(self, tokens: Tensor, draw: Draw, uniforms: Tensor) -> list[Tensor]:
        self._layout.current.copy_(next(self._places))
        if self.graphs is None:
            return self._feed(draw, self._layout, tokens, uniforms)
        return self.graphs.run(self._layout.size, partial(self._feed, draw), tokens, uniforms)

    def _feed(self, draw: Draw, layout: Any, tokens: Tensor, uniforms: Tensor) -> list[Tensor]:
        """To the model a step is one packed row, with a token from each sequence."""
        layout.begin()
        positions = layout.current[:1]
        if self.policy.short:
            positions = torch.where(positions < self.policy.short, positions, packing.marked(positions))
        inputs = {"input_ids": tokens[None], "position_ids": positions, "minirl_layout": Uncompiled(layout)}
        return draw(self.policy.next_token(inputs, lambda output: output[0]), uniforms)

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
        if self.graphs is not None and self._moves is not None:  # its graph read this cache
            self.graphs.clear()
        super().close()


class UnfusedPagedDecoder(PagedDecoder):
    """For a model or a card that torch's attention kernel refuses."""

    description = "from a paged cache without fused attention"
    fused = False


class TritonDecoder(PagedDecoder):
    """Attends by minirl's own kernel. Its graphs hold no address of the cache, so they outlast it."""

    description = "with Triton kernels"
    probe_tokens = 300  # several tiles, and two spans

    def __init__(self, policy: Policy, steps: int | None = None, graphs: Graphs | None = None) -> None:
        selfcheck.require_triton(policy.model.device)
        super().__init__(policy, steps, graphs)

    def _layout_for(self, rows: list[CachedRow]) -> Any:
        from minirl.engine.span_attention import SpanAttention

        if self.graphs is None:
            return SpanAttention(self.cache, len(rows))
        sizes = batch_sizes(len(rows))
        for size in sizes if self.graphs.lasting else sizes[-1:]:  # a later rollout may end through any smaller one
            if size not in self.graphs.layouts:
                self.graphs.layouts[size] = SpanAttention(self.cache, size)
        return self.graphs.layouts[sizes[-1]]


def _bucket(size: int, least: int) -> int:
    return max(least, 1 << (size - 1).bit_length())
