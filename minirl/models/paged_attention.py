"""A decode step's attention over the paged cache.

It attends to each block where that lies, with the queries of all the rows that read it, and merges a row's blocks by
their log-sum-exp. A prompt that several rows share is thus read once.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from minirl.core.batch import to_device
from minirl.models.attention import AttentionOptions, Uncompiled, scores_of
from minirl.models.kv_cache import CachedRow, LayerKind, PagedCache, Segment

_aten = torch.ops.aten
_NEVER = 2**31  # the position of a place that holds no key
_MASKED = -1e7  # finite, so that a block with nothing to see gets a weight of 0 and no NaN


class StepShape(NamedTuple):
    rows: int
    own_blocks: int
    shared_blocks: int  # 0 if no row shares its prompt
    readers: int  # of a shared block, at most
    table: int  # a row's blocks, at most

    @classmethod
    def of(cls, cache: PagedCache, rows: list[CachedRow]) -> "StepShape":
        readers = max(map(len, _readers(rows).values()), default=0)
        table = max(len(own.blocks) + (len(shared.blocks) if shared else 0) for own, shared in rows)
        shape = cls(len(rows), cache.own.extent(), cache.shared.extent() if readers else 0, readers, table)
        # So that one compiled layer, the one that was checked, serves all shapes.
        return cls(len(rows), *(max(2, size) for size in shape[1:])) if cache.device.type == "cuda" else shape


def _readers(rows: list[CachedRow]) -> dict[Segment, list[int]]:
    readers: dict[Segment, list[int]] = {}
    for number, row in enumerate(rows):
        if row.shared:
            readers.setdefault(row.shared, []).append(number)
    return readers


class _Indices:
    """What is the same for all layers of one kind. A part is one reader's attention to one block."""

    def __init__(self, kind: LayerKind, shape: StepShape, device: torch.device) -> None:
        self.kind, self.biases = kind, list[Tensor]()
        parts = shape.own_blocks + shape.shared_blocks * shape.readers
        # For each part and head, its row of the step's queries. For each row and head, its parts' rows of the results.
        self.queries = torch.zeros(parts * kind.heads, dtype=torch.long, device=device)
        self.parts = torch.zeros(shape.rows * kind.heads, shape.table, dtype=torch.long, device=device)

    def load(self, readers: np.ndarray, table: np.ndarray) -> None:
        """The kernels take a part's heads in the order [heads to a key head, key heads], and give the same."""
        heads, device = self.kind.heads, self.queries.device
        order = np.arange(heads).reshape(self.kind.key_heads, -1).T.ravel()
        self.queries.copy_(to_device((readers[:, None] * heads + order).ravel(), device))
        self.parts.copy_(to_device(table[:, None] * heads + order.argsort()[:, None], device).flatten(0, 1))

    def mask(self, positions: Tensor, readers: list[Tensor], keys: list[Tensor]) -> None:
        """Sets each pool's bias, [blocks, 1, its queries or 1, block size]."""
        heads, key_heads, window, dtype = self.kind
        self.biases = []
        for rows, places in zip(readers, keys, strict=True):
            now = positions[rows if window else rows[:, :1]][..., None]  # without a window, all readers see the same
            hidden = places[:, None] > now
            hidden = hidden | (places[:, None] <= now - window) if window else hidden
            hidden = hidden.repeat_interleave(heads // key_heads, 1) if hidden.shape[1] > 1 else hidden
            self.biases.append(hidden.to(dtype).mul_(max(_MASKED, torch.finfo(dtype).min))[:, None])


class _Layer:
    """A link of a chain, so that compiled code finds each layer's tensors in the same place and serves all layers."""

    def __init__(self, pools: list[list[Tensor]], indices: _Indices, following: "_Layer | None") -> None:
        self.pools, self.indices, self.next = pools, indices, following


class DecodeStep:
    """The layout of a pass that feeds one token to each row. It keeps its tensors, as a CUDA graph needs."""

    def __init__(self, cache: PagedCache, shape: StepShape, *, fused: bool) -> None:
        self.shape, self._fused, self._device = shape, fused, cache.device
        pools = [(cache.own, shape.own_blocks, 1), (cache.shared, shape.shared_blocks, shape.readers)]
        pools = [each for each in pools if each[1]]
        zeros = partial(torch.zeros, dtype=torch.long, device=cache.device)
        self._readers = [zeros(blocks, readers) for _, blocks, readers in pools]
        self._keys = [zeros(blocks, pool.block_size) for pool, blocks, _ in pools]  # their positions
        self.current = zeros(3, shape.rows)  # each row's position, and the block and the offset that it writes to
        self._indices = {kind: _Indices(kind, shape, cache.device) for kind in cache.kinds}
        self._first: Any = None
        for number in -1, *reversed(range(len(cache.kinds))):  # the last layer too has one after it
            tensors = [pool.layers[number] for pool, *_ in pools]
            self._first = _Layer(tensors, self._indices[cache.kinds[number]], self._first)

    def load(self, rows: list[CachedRow], steps: int) -> Tensor:
        """Takes these rows, for which room is reserved. Gives `current` for each of the next steps."""
        readers, keys = [np.zeros(x.shape, int) for x in self._readers], [np.full(x.shape, _NEVER) for x in self._keys]
        table = np.zeros((self.shape.rows, self.shape.table), int)
        schedule = np.zeros((steps, *self.current.shape), int)
        for number, (own, _) in enumerate(rows):
            readers[0][own.blocks], keys[0][own.blocks] = number, own.positions()
            table[number, : len(own.blocks)] = own.blocks
            schedule[:, 0, number] = range(own.end, own.end + steps)
            schedule[:, 1:, number] = own.places(own.length, steps).T
        for shared, numbers in _readers(rows).items():
            positions = shared.positions()
            keys[1][shared.blocks] = np.where(positions < shared.end, positions, _NEVER)
            readers[1][shared.blocks, : len(numbers)] = numbers
            parts = self.shape.own_blocks + np.array(shared.blocks) * self.shape.readers
            table[numbers, -len(parts) :] = parts + np.arange(len(numbers))[:, None]
        for tensor, values in zip([*self._readers, *self._keys], [*readers, *keys], strict=True):
            tensor.copy_(to_device(values, self._device))
        for indices in self._indices.values():
            indices.load(np.concatenate([each.ravel() for each in readers]), table)
        return to_device(schedule, self._device)

    def inputs(self, tokens: Tensor) -> dict[str, Any]:
        """To the model a step is one packed row, with a token from each sequence."""
        self._layer = self._first
        for indices in self._indices.values():
            indices.mask(self.current[0], self._readers, self._keys)
        layout = self if self._device.type == "cuda" else Uncompiled(self)  # a CPU would spend more on compiling
        return {"input_ids": tokens[None], "position_ids": self.current[:1], "minirl_layout": layout}

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        layer = self._layer
        self._layer, indices = layer.next, layer.indices
        for cache, new in zip(layer.pools[0], (k, v), strict=True):
            cache[self.current[1], :, self.current[2]] = new[0].transpose(0, 1)
        (_, heads, rows, dim), key_heads = q.shape, k.shape[1]
        queries = q[0].transpose(0, 1).reshape(-1, dim).index_select(0, indices.queries)
        outputs, sums, start = [], [], 0
        for (keys, values), bias, readers in zip(layer.pools, indices.biases, self._readers, strict=True):
            blocks, stop = len(bias), start + readers.numel() * heads
            own, start = queries[start:stop].view(blocks, -1, key_heads, dim).transpose(1, 2), stop
            out, lse = _attend_to_blocks(own, keys[:blocks], values[:blocks], bias, options, self._fused)
            outputs.append(out.transpose(1, 2).flatten(0, 2))
            sums.append(lse.transpose(1, 2).flatten())
        out, lse = (torch.cat(each) if len(each) > 1 else each[0] for each in (outputs, sums))
        sinks = None if options.sinks is None else options.sinks.float().repeat(rows)[:, None]
        return _merged(out, lse, indices.parts, sinks).view(1, rows, heads, -1)


def _merged(out: Tensor, lse: Tensor, parts: Tensor, sinks: Tensor | None) -> Tensor:
    """Each row of `parts` picks outputs, which are weighted by their shares of the softmax."""
    logits = lse[parts] if sinks is None else torch.cat([lse[parts], sinks], 1)
    if torch.compiler.is_compiling():  # with the softmax repeated for each column, all is one kernel
        weights = logits[:, None].expand(-1, out.shape[1], -1).softmax(2)[..., : parts.shape[1]]
        return (out[parts].mT * weights).sum(2).to(out.dtype)
    weights = logits.softmax(1)[:, : parts.shape[1]].to(out.dtype)
    return torch.nn.functional.embedding_bag(parts, out, mode="sum", per_sample_weights=weights)


def _attend_to_blocks(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, options: AttentionOptions, fused: bool
) -> tuple[Tensor, Tensor]:
    """The output [blocks, heads, Q, D], and the log-sum-exp of the scores, which torch's public attention withholds."""
    if fused and options.softcap is None and k.shape == v.shape and not q.is_mps:
        if q.is_cpu:
            return _aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=bias, scale=options.scale)
        bias = bias.expand(*q.shape[:3], -1)
        out, lse, *_ = _aten._scaled_dot_product_efficient_attention(q, k, v, bias, True, scale=options.scale)
        if torch.compiler.is_compiling():  # it is padded, and a slice would compile again when there is no padding
            return out, lse.mT.index_select(1, torch.arange(q.shape[2], device=q.device)).mT
        return out, lse[..., : q.shape[2]]
    scores = scores_of(q, k, options) + bias
    return scores.softmax(-1).to(v.dtype) @ v, scores.logsumexp(-1)
