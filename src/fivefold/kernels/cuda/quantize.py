"""Casts to fp8 that read their input once and write both layouts."""

# mypy: allow-untyped-defs, no-check-untyped-defs

import triton
import triton.language as tl
from torch import Tensor

from fivefold.kernels.cuda.tiles import (
    TileShape,
    add_single_store_fallback,
    get_tile_indices,
    launch_tiles,
    record_amax,
    store_tile,
)
from fivefold.kernels.fp8_tensor import Fp8Target, Operand

TILE = TileShape(64, 128, 8)


# fmt: off
@triton.jit
def quantize_kernel(
    X, Offsets, Factors, Output, Transposed, Slot, row_count, padded_row_count,
    COLUMN_COUNT: tl.constexpr, FP8_MAX: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):
    _, rows, columns = get_tile_indices(COLUMN_COUNT, BLOCK_ROWS, BLOCK_COLUMNS)
    column_mask = columns < COLUMN_COUNT
    mask = (rows < row_count)[:, None] & column_mask[None, :]
    value = tl.load(X + rows[:, None] * COLUMN_COUNT + columns[None, :], mask, 0.0)
    if Offsets is not None:
        offsets = tl.load(Offsets + rows, rows < row_count, 0.0)
        factors = tl.load(Factors + rows, rows < row_count, 0.0)
        exponentials = tl.exp(value.to(tl.float32) - offsets[:, None]) * factors[:, None]
        value = tl.where(mask, exponentials, 0.0).to(value.dtype)
    amax_bits = store_tile(
        value, rows, columns, column_mask, Output, Transposed, Slot, row_count, padded_row_count, COLUMN_COUNT, FP8_MAX
    )
    record_amax(Slot, amax_bits)
# fmt: on


def _launch_quantize(x: Tensor, target: Fp8Target) -> Operand:
    row_count, column_count = x.shape
    inputs = (x.contiguous(), None, None)
    return launch_tiles(quantize_kernel, inputs, (row_count, column_count), column_count, TILE, target)


def _launch_quantize_exponentials(logits: Tensor, offsets: Tensor, factors: Tensor, target: Fp8Target) -> Operand:
    row_count, column_count = logits.shape
    inputs = (logits.contiguous(), offsets.contiguous(), factors.contiguous())
    return launch_tiles(quantize_kernel, inputs, (row_count, column_count), column_count, TILE, target)


quantize = add_single_store_fallback(_launch_quantize)
quantize_exponentials = add_single_store_fallback(_launch_quantize_exponentials)
