"""Decoding from the paged cache, for models whose rows can be packed.

The model is run without a cache of its own. Each of its attention layers calls the `attend` of the
layout that comes with the inputs, and that reads and writes the paged cache.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from minirl.data.batch import Batch, Example, to_device
from minirl.engine.decoder import Decoder, Draw
from minirl.engine.graphs import Graphs, batch_sizes
from minirl.engine.paged_attention import BlockAttention, SpanAttention, StepShape
from minirl.engine.paged_cache import BlockPool, CachedRow, LayerKind, PagedCache, Segment, next_places
from minirl.images import total_shift
from minirl.models import packing, selfcheck
from minirl.models.attention import AttentionOptions, Uncompiled
from minirl.models.packing import Packed
from minirl.models.policy import NextToken, Policy

# By device: the steps that are launched at once, and whether the next are launched before the host
# reads their tokens. Either way, a row on a GPU is fed at most 7 tokens after its end.
PACE = {"cpu": (1, False), "mps": (8, False), "cuda": (4, True)}


class _Prefill:
    """The layout of a pass that feeds several tokens to each row, and writes them to the cache."""

    def __init__(self, policy: Policy, cache: PagedCache, rows: list[CachedRow], tokens: list[list[int]]) -> None:
        packed = policy.layout(Batch([Example(each, [[0]]) for each in tokens], cache.device))
        assert isinstance(packed, Packed)
        self.packed = packed
        self._cache = cache
        self._layer = 0  # the next to attend

        segments = [row.own for row in rows]
        cache.reserve(segments, packed.sizes)
        self._pasts = [self._cached_places(row) for row in rows]
        self._writes = self._new_places(segments)

        ranges = []
        for segment, size, own_tokens in zip(segments, packed.sizes, tokens, strict=True):
            positions = np.arange(segment.end, segment.end + size) - segment.shift
            segment.shift += total_shift(own_tokens)
            if policy.original_context and positions[-1] >= policy.original_context:  # long, under LongRoPE
                positions = packing.marked(positions)
            ranges.append(positions)
            segment.length += size
        position_ids = to_device(np.concatenate(ranges).reshape(1, -1), cache.device)
        self.inputs = packed.inputs | {"position_ids": position_ids}

    def _cached_places(self, row: CachedRow) -> list[tuple[BlockPool, Tensor]]:
        """Return each of the row's filled segments as its pool, and its blocks and offsets."""
        return [
            (segment.pool, to_device(segment.places(0, segment.length), self._cache.device))
            for segment in row.segments()
            if segment.length
        ]

    def _new_places(self, segments: list[Segment]) -> dict[BlockPool, Tensor]:
        """Return, by pool, [3, tokens]: each new token's block, offset and place in the pass."""
        sizes = self.packed.sizes
        by_segment = []
        for segment, size in zip(segments, sizes, strict=True):
            by_segment.append(segment.places(segment.length, size))
        places = np.vstack([np.concatenate(by_segment, 1), np.arange(sum(sizes))])
        writes = {}
        for pool in self._cache.own, self._cache.shared:
            in_pool = np.repeat([segment.pool is pool for segment in segments], sizes)
            if in_pool.any():
                writes[pool] = to_device(places[:, in_pool], self._cache.device)
        return writes

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        """Write the next layer's new keys and values, and return [1, tokens, heads, D]."""
        layer = self._layer
        self._layer += 1
        if layer == len(self._cache.kinds):
            dim = max(k.shape[3], v.shape[3])
            kind = LayerKind(q.shape[1], k.shape[1], dim, options.window, q.dtype)
            self._cache.add_layer(kind, k, v)
        for pool, (blocks, offsets, places) in self._writes.items():
            for cached, new in zip(pool.layers[layer], (k, v), strict=True):
                cached[blocks, :, offsets] = new[0].transpose(0, 1)[places]
        if not any(self._pasts):
            return self.packed.attend(q, k, v, options)

        queries, keys, values = (x.split(self.packed.sizes, 2) for x in (q, k, v))
        outputs = []
        for row, past in enumerate(self._pasts):
            all_keys = _after_past(past, layer, 0, keys[row])
            all_values = _after_past(past, layer, 1, values[row])
            output = self.packed.attend_segment(row, queries[row], all_keys, all_values, options)
            outputs.append(output.transpose(1, 2))
        return torch.cat(outputs, 1)


def _after_past(past: list[tuple[BlockPool, Tensor]], layer: int, which: int, new: Tensor) -> Tensor:
    """Return a row's cached keys (`which` is 0) or values (1), followed by the `new` ones."""
    pieces = []
    for pool, places in past:
        cached = pool.layers[layer][which][places[0], :, places[1]]
        pieces.append(cached.transpose(0, 1)[None])
    return torch.cat([*pieces, new], 2)


class PagedDecoder(Decoder):
    """Prefills each distinct prompt once, and shares its keys and values among its rows."""

    description = "from a paged cache"
    fused = True  # whether it uses torch's attention kernel

    def __init__(self, policy: Policy, steps: int | None = None, graphs: Graphs | None = None) -> None:
        super().__init__(policy, steps, graphs)
        self.cache = PagedCache(self.device, steps)
        self.steps_per_sync, self.runs_ahead = PACE[self.device.type]
        # The pools' `moves` when a graph of torch's attention was last made.
        self._graphed_at: tuple[int, int] | None = None

    def start(self, prompts: list[list[int]], copies: list[int]) -> tuple[list[list[Any]], NextToken]:
        own = self.cache.own
        shared = self.cache.shared
        segments = [Segment(own if count == 1 else shared, users=count) for count in copies]
        output = self.extend([CachedRow(segment) for segment in segments], prompts)
        groups = []
        for prompt in segments:
            if prompt.users == 1:
                groups.append([CachedRow(prompt)])
            else:
                tails = [Segment(own, prompt.end, shift=prompt.shift) for _ in range(prompt.users)]
                groups.append([CachedRow(tail, prompt) for tail in tails])
        return groups, output

    def extend(self, rows: list[Any], tokens: list[list[int]]) -> NextToken:
        prefill = _Prefill(self.policy, self.cache, rows, tokens)
        inputs = prefill.inputs | {"minirl_layout": Uncompiled(prefill)}
        return self.policy.next_token(inputs, prefill.packed.gather)

    def select(self, rows: list[Any], steps: int) -> None:
        self.cache.reserve([row.own for row in rows], [steps] * len(rows))
        self._layout = self._layout_for(rows)
        self._layout.load(self.cache, rows, steps)
        padding = (0, 0), (0, 0), (0, self._layout.size - len(rows))
        self._places = iter(to_device(np.pad(next_places(rows, steps), padding), self.device))
        self._shifts = [to_device([row.own.shift for row in rows], self.device)] if self.policy.tower else []
        for row in rows:
            row.own.length += steps

    def _layout_for(self, rows: list[CachedRow]) -> Any:
        """Return the layout of the next steps.

        A graph of torch's attention holds the cache's addresses and its tables' shapes. It is
        captured again when the cache is resized, when the rows outgrow the tables, and when they
        fill no more than half of them.
        """
        shape = StepShape.of(self.cache, rows)
        if self.graphs is None:
            return BlockAttention(self.cache, shape, fused=self.fused)
        own = self.cache.own
        shared = self.cache.shared
        size = batch_sizes(len(rows))[-1]
        if self.graphs.layouts and self._graphed_at == (own.moves, shared.moves):
            fits = all(need <= held for need, held in zip(shape, self._layout.shape, strict=True))
            if fits and self._layout.size < 2 * size:
                return self._layout
        self._graphed_at = own.moves, shared.moves
        readers = _power_of_two(shape.readers, least=2)
        table = _power_of_two(shape.table, least=8)
        roomy = StepShape(size, own.capacity, shared.capacity, readers, table)
        self.graphs.clear()
        self.graphs.layouts[size] = BlockAttention(self.cache, roomy, fused=self.fused)
        return self.graphs.layouts[size]

    def step(self, tokens: Tensor, draw: Draw, uniforms: Tensor) -> list[Tensor]:
        self._layout.current.copy_(next(self._places))
        if self.graphs is None:
            return self._feed(draw, self._layout, tokens, uniforms, *self._shifts)
        return self.graphs.run(self._layout.size, partial(self._feed, draw), tokens, uniforms, *self._shifts)

    def _feed(
        self, draw: Draw, layout: Any, tokens: Tensor, uniforms: Tensor, shifts: Tensor | None = None
    ) -> list[Tensor]:
        """Make a step's pass and draw. To the model it is one packed row of lone tokens."""
        layout.begin()
        positions = layout.current[:1] if shifts is None else layout.current[:1] - shifts
        short = self.policy.original_context
        if short:
            positions = torch.where(positions < short, positions, packing.marked(positions))
        inputs = {
            "input_ids": tokens[None],
            "position_ids": positions,
            "minirl_layout": Uncompiled(layout),
        }
        return draw(self.policy.next_token(inputs, lambda output: output[0]), uniforms)

    def rewind(self, row: Any, steps: int) -> None:
        row.own.length -= steps

    def release(self, row: Any) -> None:
        for segment in row.segments():
            segment.pool.release(segment)

    def unshared(self, row: Any) -> Any:
        self.release(row)
        return CachedRow(Segment(self.cache.own, length=row.own.end, shift=row.own.shift))

    def close(self) -> None:
        self.cache.free()
        if self.graphs is not None and self._graphed_at is not None:  # its graph read this cache
            self.graphs.clear()
        super().close()


def _power_of_two(size: int, least: int) -> int:
    """Return the first power of two that holds `size`, or `least` if that is more."""
    return max(least, 1 << (size - 1).bit_length())


class UnfusedPagedDecoder(PagedDecoder):
    """For a model or a card that torch's attention kernel refuses."""

    description = "from a paged cache without fused attention"
    fused = False


class TritonDecoder(PagedDecoder):
    """Attends by minirl's own kernel. Its graphs hold no part of the cache, and so outlast it."""

    description = "with Triton kernels"
    probe_tokens = 300  # several tiles, and two spans

    def __init__(self, policy: Policy, steps: int | None = None, graphs: Graphs | None = None) -> None:
        selfcheck.require_triton(policy.model.device)
        super().__init__(policy, steps, graphs)

    def _layout_for(self, rows: list[CachedRow]) -> Any:
        if self.graphs is None:
            return SpanAttention(self.cache, len(rows))
        sizes = batch_sizes(len(rows))
        # Lasting graphs are all captured now, since a later rollout may need any smaller one.
        needed = sizes if self.graphs.lasting else sizes[-1:]
        for size in needed:
            if size not in self.graphs.layouts:
                self.graphs.layouts[size] = SpanAttention(self.cache, size)
        return self.graphs.layouts[sizes[-1]]
