"""A decode step's attention over the paged cache: by torch's operations, or by the Triton kernel.

Both attend to each piece of the cache where it lies, with the queries of all the rows that read it,
so a shared prompt is read once. One row's attention to one piece is called a part, and a row's
parts are merged by their log-sum-exp.

Both classes are layouts for a pass that feeds one token to each of `size` rows. `load` plans the
next steps on the host, `current` is filled for each step, `begin` starts its pass, and the model
calls `attend` in each layer. Their tensors never move, as a CUDA graph needs.
"""

import math
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from minirl.data.batch import to_device
from minirl.engine.paged_cache import CachedRow, LayerKind, PagedCache, Segment, rows_by_prompt
from minirl.models.attention import AttentionOptions, scores_of

if TYPE_CHECKING:  # it needs Triton, so it is imported only where the kernel is used
    from minirl.ops.cuda.decode_attention import KeySpan

_NEVER = 2**31  # the position of a place that holds no key
_MASKED = -1e7  # finite, so that a block with nothing to see gets a weight of 0 and no NaN

# In tokens. Writing and merging a span's part moves as many bytes as reading a dozen of them.
SHORTEST_SPAN = 256
# Twice what a processor holds, so that rows of uneven length finish at about the same time.
_PROGRAMS_PER_PROCESSOR = 4


class StepShape(NamedTuple):
    """The sizes of a `BlockAttention`'s tensors."""

    rows: int
    own_blocks: int
    shared_blocks: int  # 0 if no row shares its prompt
    readers: int  # of a shared block, at most
    table: int  # a row's blocks, at most

    @classmethod
    def of(cls, cache: PagedCache, rows: list[CachedRow]) -> "StepShape":
        """Return the smallest shape that holds these rows."""
        readers = max(map(len, rows_by_prompt(rows).values()), default=0)
        shared_blocks = cache.shared.extent() if readers else 0
        table = max(len(own.blocks) + (len(shared.blocks) if shared else 0) for own, shared in rows)
        return cls(len(rows), cache.own.extent(), shared_blocks, readers, table)


class _Indices:
    """The indices and masks of a `BlockAttention` that are the same for all layers of one kind."""

    def __init__(self, kind: LayerKind, shape: StepShape, device: torch.device) -> None:
        self.kind = kind
        parts = shape.own_blocks + shape.shared_blocks * shape.readers
        # For each part and head, its row of the step's queries.
        self.queries = torch.zeros(parts * kind.heads, dtype=torch.long, device=device)
        # For each row and head, its parts' rows of the results.
        self.parts = self.queries.new_zeros(shape.rows * kind.heads, shape.table)
        self.biases: list[Tensor] = []  # for each pool, [blocks, 1, its queries or 1, block size]

    def load(self, readers: np.ndarray, table: np.ndarray) -> None:
        """Take the row that reads each part, and the parts of each row."""
        heads = self.kind.heads
        device = self.queries.device
        # The kernels take and give a part's heads in the order [heads to a key head, key heads].
        order = np.arange(heads).reshape(self.kind.key_heads, -1).T.ravel()
        queries = readers[:, None] * heads + order
        self.queries.copy_(to_device(queries.ravel(), device))
        parts = table[:, None] * heads + order.argsort()[:, None]
        self.parts.copy_(to_device(parts, device).flatten(0, 1))

    def mask(self, positions: Tensor, readers: list[Tensor], key_positions: list[Tensor]) -> None:
        """Set each pool's bias, for rows that are now at these `positions`."""
        heads, key_heads, _, window, dtype = self.kind
        self.biases = []
        for rows, keys in zip(readers, key_positions, strict=True):
            if not window:  # all the readers of a block then see the same
                rows = rows[:, :1]
            now = positions[rows][..., None]
            hidden = keys[:, None] > now
            if window:
                hidden = hidden | (keys[:, None] <= now - window)
            if hidden.shape[1] > 1:
                hidden = hidden.repeat_interleave(heads // key_heads, 1)
            bias = hidden.to(dtype).mul_(max(_MASKED, torch.finfo(dtype).min))
            self.biases.append(bias[:, None])


class BlockAttention:
    """Attends by torch's operations, to all the blocks of each pool as one batch."""

    def __init__(self, cache: PagedCache, shape: StepShape, *, fused: bool) -> None:
        """Without `fused` it does without torch's attention kernel."""
        self.shape = shape
        self.size = shape.rows
        self._fused = fused
        self._device = cache.device
        zeros = partial(torch.zeros, dtype=torch.long, device=cache.device)
        self.current = zeros(3, shape.rows)  # each row's position, block and offset

        # For each pool in use: the rows that read each block, and the positions of its keys.
        pools = [cache.own]
        self._readers = [zeros(shape.own_blocks, 1)]
        self._key_positions = [zeros(shape.own_blocks, cache.own.block_size)]
        if shape.shared_blocks:
            pools.append(cache.shared)
            self._readers.append(zeros(shape.shared_blocks, shape.readers))
            self._key_positions.append(zeros(shape.shared_blocks, cache.shared.block_size))

        self._indices = {kind: _Indices(kind, shape, cache.device) for kind in cache.kinds}
        self._layers = []
        for number, kind in enumerate(cache.kinds):
            self._layers.append(([pool.layers[number] for pool in pools], self._indices[kind]))

    def load(self, cache: PagedCache, rows: list[CachedRow], steps: int) -> None:
        """Plan the next steps of these rows, for which room is reserved."""
        readers = [np.zeros(x.shape, int) for x in self._readers]
        key_positions = [np.full(x.shape, _NEVER) for x in self._key_positions]
        # Each row's parts: its own from the left, and its prompt's from the right. Between them is
        # part 0, whose block holds no key.
        table = np.zeros((self.shape.rows, self.shape.table), int)
        for number, (own, _) in enumerate(rows):
            readers[0][own.blocks] = number
            key_positions[0][own.blocks] = own.positions()
            table[number, : len(own.blocks)] = own.blocks
        for shared, numbers in rows_by_prompt(rows).items():
            readers[1][shared.blocks, : len(numbers)] = numbers
            positions = shared.positions()
            key_positions[1][shared.blocks] = np.where(positions < shared.end, positions, _NEVER)
            first_parts = self.shape.own_blocks + np.array(shared.blocks) * self.shape.readers
            table[numbers, -len(first_parts) :] = first_parts + np.arange(len(numbers))[:, None]

        tensors = self._readers + self._key_positions
        for tensor, values in zip(tensors, readers + key_positions, strict=True):
            tensor.copy_(to_device(values, self._device))
        reader_of_part = np.concatenate([each.ravel() for each in readers])
        for indices in self._indices.values():
            indices.load(reader_of_part, table)

    def begin(self) -> None:
        self._remaining = iter(self._layers)
        for indices in self._indices.values():
            indices.mask(self.current[0], self._readers, self._key_positions)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        """Write the next layer's new keys and values, and return [1, rows, heads, D]."""
        pools, indices = next(self._remaining)
        for cached, new in zip(pools[0], (k, v), strict=True):
            cached[self.current[1], :, self.current[2]] = new[0].transpose(0, 1)

        _, heads, rows, dim = q.shape
        key_heads = k.shape[1]
        queries = q[0].transpose(0, 1).reshape(-1, dim).index_select(0, indices.queries)
        outputs = []
        sums = []
        start = 0
        for (keys, values), bias, readers in zip(pools, indices.biases, self._readers, strict=True):
            blocks = len(bias)
            stop = start + readers.numel() * heads
            by_block = queries[start:stop].view(blocks, -1, key_heads, dim).transpose(1, 2)
            start = stop
            keys = keys[:blocks]
            values = values[:blocks]
            out, lse = _attend_to_blocks(by_block, keys, values, bias, options, self._fused)
            outputs.append(out.transpose(1, 2).flatten(0, 2))
            sums.append(lse.transpose(1, 2).flatten())

        out = torch.cat(outputs) if len(pools) > 1 else outputs[0]
        lse = torch.cat(sums) if len(pools) > 1 else sums[0]
        sinks = None if options.sinks is None else options.sinks.float().repeat(rows)[:, None]
        return _merged(out, lse, indices.parts, sinks).view(1, rows, heads, -1)


def _attend_to_blocks(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, options: AttentionOptions, fused: bool
) -> tuple[Tensor, Tensor]:
    """Return the output [blocks, heads, Q, D], and the log-sum-exp of the scores.

    torch's public attention withholds the latter, so this calls the kernels behind it.
    """
    if not fused or options.softcap is not None or k.shape != v.shape or q.is_mps:
        scores = scores_of(q, k, options) + bias
        return scores.softmax(-1).to(v.dtype) @ v, scores.logsumexp(-1)
    if q.is_cpu:
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        return kernel(q, k, v, attn_mask=bias, scale=options.scale)
    kernel = torch.ops.aten._scaled_dot_product_efficient_attention
    out, padded_lse, *_ = kernel(q, k, v, bias.expand(*q.shape[:3], -1), True, scale=options.scale)
    return out, padded_lse[..., : q.shape[2]]


def _merged(out: Tensor, lse: Tensor, parts: Tensor, sinks: Tensor | None) -> Tensor:
    """Return the sum of the outputs that each row of `parts` picks, weighted by their softmax."""
    logits = lse[parts]
    if sinks is not None:  # a sink takes its share of the softmax, and adds nothing
        logits = torch.cat([logits, sinks], 1)
    weights = logits.softmax(1)[:, : parts.shape[1]].to(out.dtype)
    return torch.nn.functional.embedding_bag(parts, out, mode="sum", per_sample_weights=weights)


class _Reading(NamedTuple):
    """Some rows, and the segment that they read up to a position."""

    rows: list[int]
    segment: Segment
    stop: int


class SpanAttention:
    """Attends by the Triton kernel. The host cuts the cache into spans, one for each program.

    It holds only the cache's addresses, in a tensor, so it serves a CUDA graph for a whole run.
    Until it is loaded, all its rows are padding.
    """

    def __init__(self, cache: PagedCache, size: int) -> None:
        from minirl.ops.cuda.decode_attention import most_readers, processors

        self.size = size
        self._device = cache.device
        self._block_sizes = cache.own.block_size, cache.shared.block_size
        self._most_readers = min(
            most_readers(kind.heads // kind.key_heads, kind.dim, kind.dtype) for kind in cache.kinds
        )
        # The spans that there may be beyond one for each row: as many as fill the card.
        programs = _PROGRAMS_PER_PROCESSOR * processors(cache.device)
        self._spare_spans = math.ceil(programs / min(kind.key_heads for kind in cache.kinds))

        longs = partial(torch.zeros, dtype=torch.long, device=cache.device)
        ints = partial(torch.zeros, dtype=torch.int32, device=cache.device)
        self.current = longs(3, size)  # each row's position, block and offset
        self._edges = ints(size + 1)  # where each row's parts begin
        # For the own and the shared pool. The first row of the spans has their number.
        self._spans = [ints(1 + size + self._spare_spans, 6) for _ in range(2)]
        self._readers = [ints(size) for _ in range(2)]
        # By layer and pool: of the keys, the values and the block table. A fourth aligns them.
        self._addresses = longs(len(cache.kinds), 2, 4)

    def load(self, cache: PagedCache, rows: list[CachedRow], steps: int) -> None:
        """Plan the next `steps` steps of these rows, for which room is reserved."""
        own = [_Reading([n], row.own, row.own.end + steps - 1) for n, row in enumerate(rows)]
        shared = []
        for prompt, numbers in rows_by_prompt(rows).items():
            for first in range(0, len(numbers), self._most_readers):
                readers = numbers[first : first + self._most_readers]
                shared.append(_Reading(readers, prompt, prompt.end))

        table: list[int] = []
        part_counts = [0] * self.size
        # A prompt's parts come first, so that they have the same numbers in all its rows.
        for pool, readings in (1, shared), (0, own):
            spans = self._cut(readings, self._block_sizes[pool], table, part_counts)
            _fill(self._spans[pool], [(len(spans), 0, 0, 0, 0, 0), *spans])
            _fill(self._readers[pool], [row for reading in readings for row in reading.rows])
        _fill(self._edges, np.cumsum([0, *part_counts]))

        self._table = to_device(table, self._device, torch.int32)
        table_address = self._table.data_ptr()
        addresses = []
        for pools in zip(cache.own.layers, cache.shared.layers, strict=True):
            addresses.append([(k.data_ptr(), v.data_ptr(), table_address, 0) for k, v in pools])
        _fill(self._addresses, addresses)

    def _cut(
        self, readings: list[_Reading], block_size: int, table: list[int], part_counts: list[int]
    ) -> list["KeySpan"]:
        """Return a pool's spans. Add their blocks to `table` and their parts to `part_counts`.

        The fewer tokens there are to read, the shorter the spans. All but the last of a row are
        then at least `tokens / spare_spans` long, which bounds their number.
        """
        from minirl.ops.cuda.decode_attention import KeySpan

        tokens = sum(len(rows) * (stop - segment.start) for rows, segment, stop in readings)
        blocks_per_span = math.ceil(max(SHORTEST_SPAN, tokens / self._spare_spans) / block_size)
        length = blocks_per_span * block_size
        spans = []
        first_reader = 0
        for rows, segment, stop in readings:
            starts = range(segment.start, stop, length)
            for count, start in enumerate(starts):
                first_block = len(table) + count * blocks_per_span
                end = min(start + length, stop)
                part = part_counts[rows[0]] + count
                spans.append(KeySpan(first_block, start, end, first_reader, len(rows), part))
            table += segment.blocks
            first_reader += len(rows)
            for row in rows:
                part_counts[row] += len(starts)
        return spans

    def begin(self) -> None:
        self._remaining = iter(self._addresses)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        """Write the next layer's new keys and values, and return [1, rows, heads, D]."""
        from minirl.ops.cuda.decode_attention import Parts, Spans, paged_attention

        q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
        _, heads, dim = q.shape
        addresses = next(self._remaining)
        own, shared = map(Spans, self._spans, self._readers, addresses, self._block_sizes)
        most_parts = 2 * (self.size + self._spare_spans)
        outputs = q.new_empty(most_parts, heads, v.shape[2], dtype=torch.float32)
        parts = Parts(self._edges, outputs, outputs.new_empty(most_parts, heads))
        scale = dim**-0.5 if options.scale is None else float(options.scale)
        settings = options._replace(scale=scale)._asdict()
        return paged_attention(q, k, v, self.current, own, shared, parts, **settings)[None]


def _fill(tensor: Tensor, values: list | np.ndarray) -> None:
    """Write `values` to the start of `tensor`."""
    if len(values):
        tensor[: len(values)] = to_device(np.array(values), tensor.device, tensor.dtype)
