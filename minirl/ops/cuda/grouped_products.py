"""The kernels of `ops.grouped`. They find each group's rows themselves, so the host never waits."""

import triton
import triton.language as tl
from torch import Tensor

_TILE = 64  # of a matrix, each way. A block that shares a scale is this long, or half as long
_FEWEST = 16  # the shortest side that tensor cores take


@triton.jit
def _unpacked(
    values: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    outs: tl.tensor,
    first_in: tl.tensor,
    OUTS: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE_OUT: tl.constexpr,
    TILE_IN: tl.constexpr,
) -> tl.tensor:
    """Return a tile of a 4-bit matrix in float32, whose rows have `BLOCKS` blocks of `BLOCK` numbers."""
    inside = (outs < OUTS)[:, None]
    places = first_in // 2 + tl.arange(0, TILE_IN // 2)[None, :]
    row_bytes: tl.constexpr = BLOCKS * BLOCK // 2
    codes = tl.load(values + outs[:, None] * row_bytes + places, mask=inside & (places < row_bytes), other=0)
    numbers = tl.load(table + 2 * codes.to(tl.int32)[:, :, None] + tl.arange(0, 2)[None, None, :])

    blocks = first_in // BLOCK + tl.arange(0, TILE_IN // BLOCK)[None, :]
    scale = tl.load(scales + outs[:, None] * BLOCKS + blocks, mask=inside & (blocks < BLOCKS), other=0)
    if scale.dtype == tl.uint8:
        scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    scaled = tl.reshape(numbers.to(tl.float32), TILE_OUT, TILE_IN // BLOCK, BLOCK) * scale.to(tl.float32)[:, :, None]
    return tl.reshape(scaled, TILE_OUT, TILE_IN)


@triton.jit
def multiply_groups(
    out: tl.tensor,
    x: tl.tensor,
    ends: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    GROUPS: tl.constexpr,
    GROUP_SLOTS: tl.constexpr,
    OUTS: tl.constexpr,
    INS: tl.constexpr,
    GROUP_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    IN_STRIDE: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    BACKWARD: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUT: tl.constexpr,
    TILE_IN: tl.constexpr,
) -> None:
    """The kernel of `multiply`. A program takes one tile of one group's rows, and one of the columns."""
    groups = tl.arange(0, GROUP_SLOTS)
    stops = tl.load(ends + groups, mask=groups < GROUPS, other=0).to(tl.int32)
    starts = tl.load(ends + groups - 1, mask=(groups > 0) & (groups < GROUPS), other=0).to(tl.int32)
    tiles = (stops - starts + TILE_ROWS - 1) // TILE_ROWS
    tile_in_group = tl.program_id(0) - (tl.cumsum(tiles, 0) - tiles)
    is_own = (tile_in_group >= 0) & (tile_in_group < tiles)
    stop = tl.sum(tl.where(is_own, stops, 0))
    if stop == 0:  # there are programs for the most tiles that the rows could make
        return
    group = tl.sum(tl.where(is_own, groups, 0)).to(tl.int64)
    rows = tl.sum(tl.where(is_own, starts + tile_in_group * TILE_ROWS, 0)) + tl.arange(0, TILE_ROWS)
    inside = (rows < stop)[:, None]
    rows = rows.to(tl.int64)[:, None]

    depth: tl.constexpr = OUTS if BACKWARD else INS
    width: tl.constexpr = INS if BACKWARD else OUTS
    tile_depth: tl.constexpr = TILE_OUT if BACKWARD else TILE_IN
    tile_width: tl.constexpr = TILE_IN if BACKWARD else TILE_OUT
    first_column = tl.program_id(1) * tile_width
    values += group * GROUP_STRIDE
    total = tl.zeros((TILE_ROWS, tile_width), tl.float32)
    for first in range(0, depth, tile_depth):
        along = first + tl.arange(0, tile_depth)[None, :]
        left = tl.load(x + rows * depth + along, mask=inside & (along < depth), other=0)
        outs = (first if BACKWARD else first_column) + tl.arange(0, TILE_OUT)
        first_in = first_column if BACKWARD else first
        if scales is None:
            ins = first_in + tl.arange(0, TILE_IN)[None, :]
            places = values + outs[:, None] * OUT_STRIDE + ins * IN_STRIDE
            matrix = tl.load(places, mask=(outs < OUTS)[:, None] & (ins < INS), other=0)
        else:
            own_scales = scales + group * OUTS * BLOCKS
            matrix = _unpacked(values, own_scales, table, outs, first_in, OUTS, BLOCKS, BLOCK, TILE_OUT, TILE_IN)
        right = matrix.to(left.dtype)
        total = tl.dot(left, right if BACKWARD else tl.trans(right), total, input_precision="ieee")
    columns = first_column + tl.arange(0, tile_width)[None, :]
    tl.store(out + rows * width + columns, total.to(out.dtype.element_ty), mask=inside & (columns < width))


@triton.jit
def add_up_groups(
    out: tl.tensor,
    grad: tl.tensor,
    x: tl.tensor,
    ends: tl.tensor,
    OUTS: tl.constexpr,
    INS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUT: tl.constexpr,
    TILE_IN: tl.constexpr,
) -> None:
    """The kernel of `add_up`. A program takes one tile of one group's matrix, and all of its rows."""
    group = tl.program_id(0).to(tl.int64)
    outs = tl.program_id(1) * TILE_OUT + tl.arange(0, TILE_OUT)[:, None]
    ins = tl.program_id(2) * TILE_IN + tl.arange(0, TILE_IN)[None, :]
    first = tl.load(ends + group - 1, mask=group > 0, other=0)
    stop = tl.load(ends + group)
    total = tl.zeros((TILE_OUT, TILE_IN), tl.float32)
    while first < stop:
        rows = first + tl.arange(0, TILE_ROWS)
        left = tl.load(grad + rows[None, :] * OUTS + outs, mask=(rows < stop)[None, :] & (outs < OUTS), other=0)
        right = tl.load(x + rows[:, None] * INS + ins, mask=(rows < stop)[:, None] & (ins < INS), other=0)
        total = tl.dot(left, right, total, input_precision="ieee")
        first += TILE_ROWS
    places = out + (group * OUTS + outs) * INS + ins
    tl.store(places, total.to(out.dtype.element_ty), mask=(outs < OUTS) & (ins < INS))


def _tile(size: int) -> int:
    """Return the side of a tile, which is short along LoRA's rank."""
    return _FEWEST if size <= _FEWEST else _TILE


def multiply(
    out: Tensor,
    x: Tensor,
    ends: Tensor,
    values: Tensor,
    inputs: int,
    scales: Tensor | None,
    table: Tensor | None,
    *,
    backward: bool,
) -> None:
    """Write the rows' products to `out`. Matrices are unpacked or cast in registers, if they have rows."""
    groups, outputs, columns = values.shape
    blocks = 1 if scales is None else scales.shape[2]
    tile_rows = _tile(len(x) // groups)
    tile_out = _tile(outputs)
    tile_in = _tile(inputs) if scales is None else _TILE
    most_tiles = len(x) // tile_rows + min(groups, len(x))
    grid = most_tiles, triton.cdiv(out.shape[1], tile_in if backward else tile_out)
    multiply_groups[grid](
        out,
        x.contiguous(),
        ends,
        values,
        scales,
        table,
        groups,
        triton.next_power_of_2(groups),
        outputs,
        inputs,
        *values.stride(),
        blocks,
        2 * columns // blocks,
        backward,
        tile_rows,
        tile_out,
        tile_in,
    )


def add_up(out: Tensor, grad: Tensor, x: Tensor, ends: Tensor) -> None:
    """Write each group's `grad.T @ x` to `out` [G, out, in], in an order that never varies."""
    groups, outputs, inputs = out.shape
    tile_out = _tile(outputs)
    tile_in = _tile(inputs)
    grid = groups, triton.cdiv(outputs, tile_out), triton.cdiv(inputs, tile_in)
    sizes = outputs, inputs, _TILE, tile_out, tile_in
    # Without a stated limit, the compiler spills registers at small ranks to fit more programs.
    add_up_groups[grid](out, grad.contiguous(), x.contiguous(), ends, *sizes, maxnreg=255)
