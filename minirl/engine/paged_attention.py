"""A decode step's attention over the paged cache in torch's operations, for where the Triton kernel cannot run.

It attends to each block where that lies, with the queries of all the rows that read it, and merges a row's blocks by
their log-sum-exp. A prompt that several rows share is thus read once.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from minirl.data.batch import to_device
from minirl.engine.paged_cache import CachedRow, LayerKind, PagedCache, rows_by_prompt
from minirl.models.attention import AttentionOptions, scores_of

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
        readers = max(map(len, rows_by_prompt(rows).values()), default=0)
        table = max(len(own.blocks) + (len(shared.blocks) if shared else 0) for own, shared in rows)
        return cls(len(rows), cache.own.extent(), cache.shared.extent() if readers else 0, readers, table)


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
        heads, key_heads, _, window, dtype = self.kind
        self.biases = []
        for rows, places in zip(readers, keys, strict=True):
            now = positions[rows if window else rows[:, :1]][..., None]  # without a window, all readers see the same
            hidden = places[:, None] > now
            hidden = hidden | (places[:, None] <= now - window) if window else hidden
            hidden = hidden.repeat_interleave(heads // key_heads, 1) if hidden.shape[1] > 1 else hidden
            self.biases.append(hidden.to(dtype).mul_(max(_MASKED, torch.finfo(dtype).min))[:, None])


class BlockAttention:
    """The layout of a pass that feeds one token to each row. Its tensors never move, as a CUDA graph needs."""

    def __init__(self, cache: PagedCache, shape: StepShape, *, fused: bool) -> None:
        self.shape, self._fused, self._device = shape, fused, cache.device
        self.size = shape.rows
        pools = [(cache.own, shape.own_blocks, 1), (cache.shared, shape.shared_blocks, shape.readers)]
        pools = [each for each in pools if each[1]]
        zeros = partial(torch.zeros, dtype=torch.long, device=cache.device)
        self._readers = [zeros(blocks, readers) for _, blocks, readers in pools]
        self._keys = [zeros(blocks, pool.block_size) for pool, blocks, _ in pools]  # their positions
        self.current = zeros(3, shape.rows)  # each row's position, and the block and the offset that it writes to
        self._indices = {kind: _Indices(kind, shape, cache.device) for kind in cache.kinds}
        self._layers = [
            ([pool.layers[number] for pool, *_ in pools], self._indices[kind])
            for number, kind in enumerate(cache.kinds)
        ]

    def load(self, cache: PagedCache, rows: list[CachedRow], steps: int) -> None:
        """Take these rows, for which room is reserved."""
        readers, keys = [np.zeros(x.shape, int) for x in self._readers], [np.full(x.shape, _NEVER) for x in self._keys]
        table = np.zeros((self.shape.rows, self.shape.table), int)
        for number, (own, _) in enumerate(rows):
            readers[0][own.blocks], keys[0][own.blocks] = number, own.positions()
            table[number, : len(own.blocks)] = own.blocks
        for shared, numbers in rows_by_prompt(rows).items():
            positions = shared.positions()
            keys[1][shared.blocks] = np.where(positions < shared.end, positions, _NEVER)
            readers[1][shared.blocks, : len(numbers)] = numbers
            parts = self.shape.own_blocks + np.array(shared.blocks) * self.shape.readers
            table[numbers, -len(parts) :] = parts + np.arange(len(numbers))[:, None]
        for tensor, values in zip([*self._readers, *self._keys], [*readers, *keys], strict=True):
            tensor.copy_(to_device(values, self._device))
        for indices in self._indices.values():
            indices.load(np.concatenate([each.ravel() for each in readers]), table)

    def begin(self) -> None:
        """Start a pass."""
        self._remaining = iter(self._layers)
        for indices in self._indices.values():
            indices.mask(self.current[0], self._readers, self._keys)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        pools, indices = next(self._remaining)
        for cache, new in zip(pools[0], (k, v), strict=True):
            cache[self.current[1], :, self.current[2]] = new[0].transpose(0, 1)
        (_, heads, rows, dim), key_heads = q.shape, k.shape[1]
        queries = q[0].transpose(0, 1).reshape(-1, dim).index_select(0, indices.queries)
        outputs, sums, start = [], [], 0
        for (keys, values), bias, readers in zip(pools, indices.biases, self._readers, strict=True):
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
        return out, lse[..., : q.shape[2]]  # it is padded
    scores = scores_of(q, k, options) + bias
    return scores.softmax(-1).to(v.dtype) @ v, scores.logsumexp(-1)
