"""A decode step's attention by the Triton kernel: the host's plan of which program reads which cached tokens."""

import math

import numpy as np
import torch
from torch import Tensor

from minirl.data.batch import to_device
from minirl.engine.paged_cache import CachedRow, PagedCache, Segment, rows_by_prompt
from minirl.models.attention import AttentionOptions
from minirl.ops.cuda import decode_attention
from minirl.ops.cuda.decode_attention import KeySpan, Parts, Spans

SHORTEST_SPAN = 256  # tokens. Writing and merging a span's part moves as many bytes as reading a dozen of them
_PROGRAMS_PER_PROCESSOR = 4  # twice what it holds, so that rows of uneven length finish at about the same time

# Some rows, and the segment that they read up to a position.
_Reading = tuple[list[int], Segment, int]


class SpanAttention:
    """The layout of a pass that feeds one token to each of `size` rows. Until it is loaded, all of them are padding.

    Its tensors never move and it holds no part of the cache, so it serves a CUDA graph for a whole run.
    """

    def __init__(self, cache: PagedCache, size: int) -> None:
        self.size = size
        self._device = cache.device
        self._block_sizes = cache.own.block_size, cache.shared.block_size
        self._most_readers = min(
            decode_attention.most_readers(kind.heads // kind.key_heads, kind.dim, kind.dtype) for kind in cache.kinds
        )
        programs = _PROGRAMS_PER_PROCESSOR * decode_attention.processors(cache.device)
        self._spare_spans = math.ceil(programs / min(kind.key_heads for kind in cache.kinds))  # beyond one a row

        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=cache.device)

        self.current = zeros(3, size, dtype=torch.long)  # each row's position, and the block and offset it writes to
        self._edges = zeros(size + 1)
        self._spans = [zeros(1 + size + self._spare_spans, 6) for _ in range(2)]
        self._readers = [zeros(size) for _ in range(2)]
        self._addresses = zeros(len(cache.kinds), 2, 4, dtype=torch.long)  # four, so that each row is aligned

    def load(self, cache: PagedCache, rows: list[CachedRow], steps: int) -> None:
        """Plan the next `steps` steps of these rows, for which room is reserved."""
        own = [([number], row.own, row.own.end + steps - 1) for number, row in enumerate(rows)]
        shared = [
            (numbers[first : first + self._most_readers], prompt, prompt.end)
            for prompt, numbers in rows_by_prompt(rows).items()
            for first in range(0, len(numbers), self._most_readers)
        ]
        table: list[int] = []
        part_counts = [0] * self.size
        # A prompt's parts come first, so that they have the same numbers in all the rows that read it.
        for pool, readings in (1, shared), (0, own):
            spans = self._cut(readings, self._block_sizes[pool], table, part_counts)
            _fill(self._spans[pool], [(len(spans), 0, 0, 0, 0, 0), *spans])
            _fill(self._readers[pool], [number for numbers, _, _ in readings for number in numbers])
        _fill(self._edges, np.cumsum([0, *part_counts]))

        self._table = to_device(table, self._device, torch.int32)
        addresses = [
            [(keys.data_ptr(), values.data_ptr(), self._table.data_ptr(), 0) for keys, values in layer]
            for layer in zip(cache.own.layers, cache.shared.layers, strict=True)
        ]
        _fill(self._addresses, addresses)

    def _cut(
        self, readings: list[_Reading], block_size: int, table: list[int], part_counts: list[int]
    ) -> list[KeySpan]:
        """Return the spans of one pool, and add their blocks to `table` and their parts to `part_counts`.

        The fewer tokens there are to read, the shorter the spans. All but the last of a row are then at least
        `tokens / spare_spans` long, which bounds their number.
        """
        tokens = sum(len(numbers) * (stop - segment.start) for numbers, segment, stop in readings)
        length = block_size * math.ceil(max(SHORTEST_SPAN, tokens / self._spare_spans) / block_size)
        spans = []
        first_reader = 0
        for numbers, segment, stop in readings:
            starts = range(segment.start, stop, length)
            for count, start in enumerate(starts):
                first_block = len(table) + count * length // block_size
                part = part_counts[numbers[0]] + count
                spans.append(KeySpan(first_block, start, min(start + length, stop), first_reader, len(numbers), part))
            table += segment.blocks
            first_reader += len(numbers)
            for number in numbers:
                part_counts[number] += len(starts)
        return spans

    def begin(self) -> None:
        """Start a pass."""
        self._layers = iter(self._addresses)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
        own, shared = map(Spans, self._spans, self._readers, next(self._layers), self._block_sizes)
        most_parts = 2 * (self.size + self._spare_spans)
        outputs = q.new_empty(most_parts, q.shape[1], v.shape[2], dtype=torch.float32)
        parts = Parts(self._edges, outputs, outputs.new_empty(outputs.shape[:2]))
        options = options._replace(scale=q.shape[2] ** -0.5 if options.scale is None else float(options.scale))
        return decode_attention.paged_attention(q, k, v, self.current, own, shared, parts, **options._asdict())[None]


def _fill(tensor: Tensor, values: list | np.ndarray) -> None:
    """Write `values` to the start of `tensor`."""
    if len(values):
        tensor[: len(values)] = to_device(np.array(values), tensor.device, tensor.dtype)
