"""Paged attention for a decode step, in which each row has one new token.

The host cuts the cached tokens into spans. One program attends to one span with the queries of all
the rows that read it, and leaves a partial result, or part, for each. A second kernel merges a
row's parts by their log-sum-exp (Dao et al. 2023, Flash-Decoding). A group's prompt is therefore
read once, and a few long rows still occupy the whole card.

The kernels find the cache through a tensor of addresses. A CUDA graph holds only that tensor, so
the cache can grow, move or be freed without another capture.

torch's own paged attention needs torch 2.13, and has no soft caps, sinks or shared prompts.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_NO_WINDOW = 2**30
# Below any score, and finite, so that a query that sees nothing gives no NaN.
_LOWEST = tl.constexpr(-1e30)


class KeySpan(NamedTuple):
    """Cached tokens that one program reads. The kernel takes these numbers in this order."""

    first_block: int  # its place in the block table
    start: int  # the position of the first token
    stop: int
    first_reader: int  # its place in `Spans.readers`
    readers: int  # how many rows read it
    part: int  # which of their parts it gives


class Spans(NamedTuple):
    """The work in one pool of the cache. A span's readers are neighbours in `readers`."""

    spans: Tensor  # [1 + most spans, 6]: the number of spans, and then a row for each `KeySpan`
    readers: Tensor  # [rows]: numbers of rows
    # [3]: of the layer's keys and values, [blocks, key heads, block size, D], and the block table
    addresses: Tensor
    block_size: int  # a power of two, and at least 16


class Parts(NamedTuple):
    """Partial results. Those of row `i` lie from `edges[i]` up to `edges[i + 1]`."""

    edges: Tensor
    outputs: Tensor  # [parts, heads, D]
    sums: Tensor  # [parts, heads]: the log-sum-exp of the scores


@triton.jit
def _pointer(address: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Return the pointer that is stored at `address`."""
    # Unless it is told that torch aligns its tensors, the compiler loads one number at a time.
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(dtype)), 16)


@triton.jit
def _scaled(products: tl.tensor, scale: float, SOFTCAP: tl.constexpr) -> tl.tensor:
    """Return the attention scores of query-key `products`."""
    scores = products * scale
    if SOFTCAP is not None:
        # This is tanh, which Triton's core lacks.
        scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)
    return scores


@triton.jit(do_not_specialize=["window"])
def attend_to_spans(
    q: tl.tensor,
    positions: tl.tensor,
    spans: tl.tensor,
    readers: tl.tensor,
    addresses: tl.tensor,
    edges: tl.tensor,
    outputs: tl.tensor,
    sums: tl.tensor,
    scale: float,
    window: int,
    SOFTCAP: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # query heads for each key head
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    QUERIES: tl.constexpr,  # a tile's sides
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Write a part for each reader of each span. A program takes some spans of one key head."""
    key_head = tl.program_id(1)
    keys = _pointer(addresses, q.dtype.element_ty)
    values = _pointer(addresses + 1, q.dtype.element_ty)
    table = _pointer(addresses + 2, tl.int32)
    dims = tl.arange(0, WIDTH)[None, :]
    in_tile = tl.arange(0, KEYS)
    reader = tl.arange(0, QUERIES) // GROUP
    head = key_head * GROUP + tl.arange(0, QUERIES) % GROUP

    for number in range(tl.program_id(0), tl.load(spans), tl.num_programs(0)):
        span = spans + 6 * (1 + number)  # the fields of a `KeySpan`
        blocks = table + tl.load(span)
        start = tl.load(span + 1)
        span_stop = tl.load(span + 2)
        first_reader = tl.load(span + 3)
        live = reader < tl.load(span + 4)
        part_number = tl.load(span + 5)
        row = tl.load(readers + first_reader + reader, mask=live, other=0)
        position = tl.load(positions + row).to(tl.int32)
        query_rows = q + (row * KEY_HEADS * GROUP + head) * K_DIM
        queries = tl.load(query_rows[:, None] + dims, mask=live[:, None] & (dims < K_DIM), other=0.0)

        # From here on, positions count from the span's start. Keys that no reader sees are skipped.
        oldest = position - window + 1 - start
        first = tl.maximum(tl.min(tl.where(live, oldest, 2**30)), 0)
        stop = tl.minimum(span_stop, tl.max(tl.where(live, position, 0))) - start

        top = tl.full([QUERIES], _LOWEST, tl.float32)
        mass = tl.zeros([QUERIES], tl.float32)
        total = tl.zeros([QUERIES, WIDTH], tl.float32)
        for tile in range(first // KEYS * KEYS, stop, KEYS):
            block = tl.load(blocks + tile // BLOCK_SIZE).to(tl.int64)
            slot = (block * KEY_HEADS + key_head) * BLOCK_SIZE + tile % BLOCK_SIZE
            here = tile + in_tile
            held = ((here >= first) & (here < stop))[:, None]
            k = tl.load(keys + slot * K_DIM + (in_tile[:, None] * K_DIM + dims), held & (dims < K_DIM), 0.0)
            v = tl.load(values + slot * V_DIM + (in_tile[:, None] * V_DIM + dims), held & (dims < V_DIM), 0.0)
            scores = _scaled(tl.dot(queries, tl.trans(k), input_precision="tf32x3"), scale, SOFTCAP)
            seen = (here[None, :] >= oldest[:, None]) & (here[None, :] < stop)
            scores = tl.where(seen, scores, -float("inf"))

            # A running softmax: the sums so far are rescaled whenever a tile brings a larger score.
            new_top = tl.maximum(top, tl.max(scores, 1))
            decay = tl.exp(top - new_top)
            weights = tl.exp(scores - new_top[:, None])
            mass = mass * decay + tl.sum(weights, 1)
            total = tl.dot(weights.to(v.dtype), v, total * decay[:, None], input_precision="tf32x3")
            top = new_top

        part = (tl.load(edges + row) + part_number) * KEY_HEADS * GROUP + head
        mass = tl.maximum(mass, 1e-30)  # it is 0 where the span lies before the window
        tl.store(sums + part, top + tl.log(mass), mask=live)
        tl.store(outputs + part[:, None] * V_DIM + dims, total / mass[:, None], mask=live[:, None] & (dims < V_DIM))


@triton.jit(do_not_specialize=["rows"])
def merge_parts(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    sinks: tl.tensor,
    current: tl.tensor,
    addresses: tl.tensor,
    edges: tl.tensor,
    outputs: tl.tensor,
    sums: tl.tensor,
    result: tl.tensor,
    rows: int,
    scale: float,
    SOFTCAP: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PARTS: tl.constexpr,  # a tile's sides
    WIDTH: tl.constexpr,
) -> None:
    """Merge the parts of one row and head with its new token, and add that token to the cache."""
    row = tl.program_id(0)
    head = tl.program_id(1)
    key_head = head // GROUP
    dims = tl.arange(0, WIDTH)
    query = tl.load(q + (row * KEY_HEADS * GROUP + head) * K_DIM + dims, mask=dims < K_DIM, other=0.0)
    key = tl.load(k + (row * KEY_HEADS + key_head) * K_DIM + dims, mask=dims < K_DIM, other=0.0)
    value = tl.load(v + (row * KEY_HEADS + key_head) * V_DIM + dims, mask=dims < V_DIM, other=0.0)

    # Block 0 belongs to no sequence. It marks a row that only pads the batch, for which there may
    # be no cache to write to.
    block = tl.load(current + rows + row)
    if (block > 0) & (head % GROUP == 0):
        slot = (block * KEY_HEADS + key_head) * BLOCK_SIZE + tl.load(current + 2 * rows + row)
        tl.store(_pointer(addresses, key.dtype) + slot * K_DIM + dims, key, mask=dims < K_DIM)
        tl.store(_pointer(addresses + 1, value.dtype) + slot * V_DIM + dims, value, mask=dims < V_DIM)

    # The new token is the row's first part, so no program reads what another writes.
    top = _scaled(tl.sum(query.to(tl.float32) * key.to(tl.float32)), scale, SOFTCAP)
    mass = tl.full([], 1.0, tl.float32)
    total = value.to(tl.float32)
    stop = tl.load(edges + row + 1)
    for tile in range(tl.load(edges + row), stop, PARTS):
        part = tile + tl.arange(0, PARTS)
        place = part * KEY_HEADS * GROUP + head
        logits = tl.load(sums + place, mask=part < stop, other=-float("inf"))
        wanted = (part < stop)[:, None] & (dims < V_DIM)[None, :]
        pieces = tl.load(outputs + place[:, None] * V_DIM + dims[None, :], mask=wanted, other=0.0)
        new_top = tl.maximum(top, tl.max(logits))
        decay = tl.exp(top - new_top)
        weights = tl.exp(logits - new_top)
        mass = mass * decay + tl.sum(weights)
        total = total * decay + tl.sum(weights[:, None] * pieces, 0)
        top = new_top
    if sinks is not None:  # a score that takes its share of the softmax, and has no value
        mass += tl.exp(tl.load(sinks + head).to(tl.float32) - top)
    out = (total / mass).to(value.dtype)
    tl.store(result + (row * KEY_HEADS * GROUP + head) * V_DIM + dims, out, mask=dims < V_DIM)


def processors(device: torch.device) -> int:
    """Return the card's number of streaming multiprocessors."""
    return torch.cuda.get_device_properties(device).multi_processor_count


def _width(k_dim: int, v_dim: int) -> int:
    """Return the side of a tile that holds a key or a value. `tl.dot` needs at least 16."""
    return max(16, triton.next_power_of_2(max(k_dim, v_dim)))


def most_readers(group: int, dim: int, dtype: torch.dtype) -> int:
    """Return how many rows can share a span. More would not fit in a program's registers."""
    width = _width(dim, dim)
    if dtype == torch.float32:  # each product is three in TF32
        queries = 32 if width <= 64 else 16
    elif width <= 64:
        queries = 128
    elif width <= 256:
        queries = 64
    else:
        queries = 32
    return max(1, queries // group)


def _tiling(queries: int, width: int, itemsize: int, block_size: int) -> dict[str, int]:
    """Return a launch's tile and warps.

    tests/machine_code checks that they fit in the registers and the shared memory of several cards.
    """
    queries = max(16, triton.next_power_of_2(queries))
    query_bytes = queries * width * itemsize
    tile_bytes = 2**14 if itemsize == 2 and query_bytes <= 2**13 else 2**13
    return {
        "QUERIES": queries,
        "KEYS": max(16, min(64, block_size, tile_bytes // (width * itemsize))),
        "num_warps": 4 if query_bytes <= 2**13 else 8,
        "num_stages": 3,
        # Left to itself, the assembler spills a few registers to fit one more program.
        "maxnreg": 255,
    }


def paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    current: Tensor,
    own: Spans,
    shared: Spans,
    parts: Parts,
    *,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Return each row's attention to its cached tokens and its new one.

    `q`, `k`, `v` and the result are [rows, heads, D]. The new token is added to the pool of `own`.
    `current` [3, rows] has its position, and the block and the offset that it is written to.
    """
    q = q.contiguous()
    k = k.contiguous()
    v = v.contiguous()
    rows, heads, k_dim = q.shape
    _, key_heads, v_dim = v.shape
    group = heads // key_heads
    width = _width(k_dim, v_dim)
    shape = {
        "SOFTCAP": softcap,
        "KEY_HEADS": key_heads,
        "GROUP": group,
        "K_DIM": k_dim,
        "V_DIM": v_dim,
        "WIDTH": width,
    }

    # A program for shared spans fills a whole processor, so any more of them would only queue.
    shared_programs = triton.cdiv(processors(q.device), key_heads)
    launches = [
        (own, 1, len(own.spans) - 1),
        (shared, most_readers(group, width, q.dtype), shared_programs),
    ]
    for pool, readers, programs in launches:
        attend_to_spans[programs, key_heads](
            q,
            current,
            pool.spans,
            pool.readers,
            pool.addresses,
            *parts,
            scale,
            window or _NO_WINDOW,
            BLOCK_SIZE=pool.block_size,
            **_tiling(readers * group, width, q.element_size(), pool.block_size),
            **shape,
        )
    result = q.new_empty(rows, heads, v_dim)
    merge_parts[rows, heads](
        q,
        k,
        v,
        sinks,
        current,
        own.addresses,
        *parts,
        result,
        rows,
        scale,
        BLOCK_SIZE=own.block_size,
        PARTS=max(2, 1024 // max(width, 64)),
        num_warps=1,
        **shape,
    )
    return result
