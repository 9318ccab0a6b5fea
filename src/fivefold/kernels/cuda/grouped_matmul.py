"""The experts' matmuls, with the groups' boundaries read on the device. Operands are 16-bit, fp32 or fp8."""

# mypy: allow-untyped-defs, no-check-untyped-defs

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fivefold.kernels.cuda.tiles import ceil_divide, get_architecture, round_up_to_power_of_2


class MatmulTile(NamedTuple):
    row_count: int
    column_count: int
    depth_bytes: int
    warp_count: int
    stage_count: int


HOPPER_ROWS_TILE = MatmulTile(128, 256, 128, 8, 4)
HOPPER_DEPTH_TILE = MatmulTile(128, 128, 128, 8, 3)
PORTABLE_TILE = MatmulTile(64, 128, 64, 4, 3)
"""Needs under 100 KB of shared memory."""


# fmt: off
@triton.jit
def grouped_matmul_kernel(
    A, B, Ends, Scale, Output, group_count, b_group_stride, b_depth_stride, b_column_stride,
    COLUMN_COUNT: tl.constexpr, DEPTH: tl.constexpr, BLOCK_GROUPS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
):
    """Output[rows of group g] = A[rows of group g] @ B[g]. The grid allows for a partial tile in every group."""
    TILES_PER_ROW: tl.constexpr = (COLUMN_COUNT + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    tile_row = tl.program_id(0) // TILES_PER_ROW
    groups = tl.arange(0, BLOCK_GROUPS)
    ends = tl.load(Ends + groups, groups < group_count, 0)
    starts = tl.load(Ends + groups - 1, (groups > 0) & (groups < group_count), 0)
    tile_counts = tl.cdiv(ends - starts, BLOCK_ROWS)
    is_earlier = tl.cumsum(tile_counts, 0) <= tile_row
    group = tl.sum(is_earlier.to(tl.int32))
    if group < group_count:
        start = tl.load(Ends + group - 1, group > 0, 0)
        end = tl.load(Ends + group)
        rows = start + (tile_row - tl.sum(tl.where(is_earlier, tile_counts, 0))) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
        columns = tl.program_id(0) % TILES_PER_ROW * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
        column_mask = columns < COLUMN_COUNT
        depths = tl.arange(0, BLOCK_DEPTH)
        # Rows past the group's end repeat its last one, and are not stored.
        a_pointers = A + tl.minimum(rows, end - 1)[:, None].to(tl.int64) * DEPTH + depths[None, :]
        b_pointers = B + group.to(tl.int64) * b_group_stride
        b_pointers += depths[:, None] * b_depth_stride + columns[None, :].to(tl.int64) * b_column_stride
        accumulator = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
        for first_depth in range(0, DEPTH, BLOCK_DEPTH):
            depth_mask = (depths < DEPTH - first_depth) | (DEPTH % BLOCK_DEPTH == 0)
            a = tl.load(a_pointers, depth_mask[None, :], 0.0)
            b = tl.load(b_pointers, depth_mask[:, None] & column_mask[None, :], 0.0)
            accumulator = tl.dot(a, b, accumulator, input_precision="ieee")
            a_pointers += BLOCK_DEPTH
            b_pointers += BLOCK_DEPTH * b_depth_stride
        if Scale is not None:
            accumulator *= tl.load(Scale)
        offsets = rows[:, None].to(tl.int64) * COLUMN_COUNT + columns[None, :]
        tl.store(Output + offsets, accumulator, (rows < end)[:, None] & column_mask[None, :])


@triton.jit
def grouped_weight_gradient_kernel(
    A, B, Ends, Scale, Total, a_row_stride, a_depth_stride, b_depth_stride, b_column_stride,
    ROW_COUNT: tl.constexpr, COLUMN_COUNT: tl.constexpr, OVERWRITES: tl.constexpr, GROUP_ALIGNMENT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
):
    """Total[g] += A[:, tokens of group g] @ B[tokens of group g], in fp32."""
    TILES_PER_ROW: tl.constexpr = (COLUMN_COUNT + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    group = tl.program_id(1)
    # Dividing and multiplying tells the compiler that loads along the tokens can be 16 bytes wide.
    start = tl.load(Ends + group - 1, group > 0, 0) // GROUP_ALIGNMENT * GROUP_ALIGNMENT
    token_count = tl.load(Ends + group) // GROUP_ALIGNMENT * GROUP_ALIGNMENT - start
    rows = tl.program_id(0) // TILES_PER_ROW * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = tl.program_id(0) % TILES_PER_ROW * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    row_mask = rows < ROW_COUNT
    column_mask = columns < COLUMN_COUNT
    depths = tl.arange(0, BLOCK_DEPTH)
    a_pointers = A + rows[:, None].to(tl.int64) * a_row_stride + (start.to(tl.int64) + depths)[None, :] * a_depth_stride
    b_pointers = B + (start.to(tl.int64) + depths)[:, None] * b_depth_stride
    b_pointers += columns[None, :].to(tl.int64) * b_column_stride
    accumulator = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for index in range(tl.cdiv(token_count, BLOCK_DEPTH)):
        depth_mask = depths < token_count - index * BLOCK_DEPTH
        a = tl.load(a_pointers, row_mask[:, None] & depth_mask[None, :], 0.0)
        b = tl.load(b_pointers, depth_mask[:, None] & column_mask[None, :], 0.0)
        # Hopper accumulates fp8 products in fewer bits than fp32, an error that would grow with the token count.
        accumulator = tl.dot(a, b, accumulator, input_precision="ieee", max_num_imprecise_acc=BLOCK_DEPTH)
        a_pointers += BLOCK_DEPTH * a_depth_stride
        b_pointers += BLOCK_DEPTH * b_depth_stride
    if Scale is not None:
        accumulator *= tl.load(Scale)
    pointers = Total + group.to(tl.int64) * (ROW_COUNT * COLUMN_COUNT) + rows[:, None] * COLUMN_COUNT + columns[None, :]
    mask = row_mask[:, None] & column_mask[None, :]
    if not OVERWRITES:
        accumulator += tl.load(pointers, mask)
    tl.store(pointers, accumulator, mask)
# fmt: on


def _get_tile_constants(a: Tensor, hopper_tile: MatmulTile) -> dict[str, int]:
    tile = hopper_tile if a.itemsize < 4 and get_architecture(a) == 90 else PORTABLE_TILE
    return {
        "BLOCK_ROWS": tile.row_count,
        "BLOCK_COLUMNS": tile.column_count,
        "BLOCK_DEPTH": tile.depth_bytes // a.itemsize,
        "num_warps": tile.warp_count,
        "enable_fp_fusion": True,
        "num_stages": tile.stage_count,
    }


def multiply_groups(a: Tensor, matrices: Tensor, ends: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    group_count, depth, column_count = matrices.shape
    output = a.new_empty((a.shape[0], column_count), dtype=dtype)
    tile = _get_tile_constants(a, HOPPER_ROWS_TILE)
    max_tile_rows = a.shape[0] // tile["BLOCK_ROWS"] + group_count
    grouped_matmul_kernel[(max_tile_rows * ceil_divide(column_count, tile["BLOCK_COLUMNS"]),)](
        *(a.contiguous(), matrices, ends, scale, output, group_count, *matrices.stride()),
        COLUMN_COUNT=column_count,
        DEPTH=depth,
        BLOCK_GROUPS=round_up_to_power_of_2(max(2, group_count)),
        **tile,
    )
    return output


def accumulate_weight_gradients(
    b: Tensor, a_transposed: Tensor, ends: Tensor, scale: Tensor | None, totals: Tensor, overwrites: bool
) -> Any:
    if totals.dtype != torch.float32 or not totals.is_contiguous():
        return NotImplemented
    a = a_transposed.T
    group_count, row_count, column_count = totals.shape
    tile = _get_tile_constants(a, HOPPER_DEPTH_TILE)
    tile_count = ceil_divide(row_count, tile["BLOCK_ROWS"]) * ceil_divide(column_count, tile["BLOCK_COLUMNS"])
    grouped_weight_gradient_kernel[(tile_count, group_count)](
        *(a, b, ends, scale, totals, *a.stride(), *b.stride()),
        ROW_COUNT=row_count,
        COLUMN_COUNT=column_count,
        OVERWRITES=overwrites,
        GROUP_ALIGNMENT=16 if a.itemsize == 1 else 1,
        **tile,
    )
    return totals
