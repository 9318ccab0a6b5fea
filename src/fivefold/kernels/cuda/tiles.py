"""What the element-wise kernels share: a grid of tiles, and stores in 16 bits or in both fp8 layouts."""

# Triton reads annotations as part of a kernel's signature.
# mypy: allow-untyped-defs, no-check-untyped-defs

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fivefold.kernels import fp8_tensor
from fivefold.kernels.fp8_tensor import ALIGNMENT, Fp8Target, Fp8Tensor, Operand

_SCALE = tl.constexpr(fp8_tensor.SCALE)
_AMAX = tl.constexpr(fp8_tensor.AMAX)


class TileShape(NamedTuple):
    row_count: int
    column_count: int
    warp_count: int


def get_architecture(tensor: Tensor) -> int:
    """90 for Hopper's sm_90, and 0 in Triton's interpreter."""
    major, minor = torch.cuda.get_device_capability(tensor.device) if tensor.is_cuda else (0, 0)
    return 10 * major + minor


def ceil_divide(dividend: int, divisor: int) -> int:
    """`triton.cdiv` takes several microseconds on the host."""
    return -(-dividend // divisor)


def round_up_to_power_of_2(value: int) -> int:
    return 1 << (value - 1).bit_length()


@triton.jit
def get_tile_indices(COLUMN_COUNT: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr):
    TILES_PER_ROW: tl.constexpr = (COLUMN_COUNT + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    tile_row = (tl.program_id(0) // TILES_PER_ROW).to(tl.int64)
    rows = tile_row * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = tl.program_id(0) % TILES_PER_ROW * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    return tile_row, rows, columns


# fmt: off
@triton.jit
def store_tile(
    value, rows, columns, column_mask, Output, Transposed, Slot, row_count, padded_row_count,
    ROW_STRIDE: tl.constexpr, FP8_MAX: tl.constexpr,
):
    """`value` has the 16-bit type, and is 0 outside the matrix. Returns the bits of its amax, if there is a `Slot`."""
    offsets = rows[:, None] * ROW_STRIDE + columns[None, :]
    mask = (rows < row_count)[:, None] & column_mask[None, :]
    amax_bits = 0
    if Slot is None:
        tl.store(Output + offsets, value, mask)
    else:
        # As integers, magnitudes keep their order, and NaN is the largest.
        amax_bits = tl.max(value.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF)
        scale = tl.load(Slot + _SCALE)
        if Output is not None:
            tl.store(Output + offsets, _scale_and_clamp(value, scale, FP8_MAX).to(Output.dtype.element_ty), mask)
        if Transposed is not None:
            transposed = _scale_and_clamp(tl.trans(value), scale, FP8_MAX).to(Transposed.dtype.element_ty)
            transposed_offsets = columns[:, None].to(tl.int64) * padded_row_count + rows[None, :]
            transposed_mask = column_mask[:, None] & (rows < padded_row_count)[None, :]
            tl.store(Transposed + transposed_offsets, transposed, transposed_mask)
    return amax_bits
# fmt: on


@triton.jit
def _scale_and_clamp(value, scale, FP8_MAX: tl.constexpr):
    return tl.clamp(value.to(tl.float32) * scale, -FP8_MAX, FP8_MAX, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def record_amax(Slot, amax_bits):
    if Slot is not None:
        tl.atomic_max((Slot + _AMAX).to(tl.pointer_type(tl.int32), bitcast=True), amax_bits, sem="relaxed")


def launch_tiles(
    kernel: Any,
    inputs: tuple[Any, ...],
    output_shape: tuple[int, int],
    column_count: int,
    tile: TileShape,
    target: Fp8Target | None,
    **constants: Any,
) -> Operand:
    """Runs one program for each tile of [rows, `column_count`]. The output is in fp8 if there is a `target`."""
    row_count = output_shape[0]
    padded_row_count = ceil_divide(row_count, ALIGNMENT) * ALIGNMENT
    first = inputs[0]
    result: Operand
    outputs: tuple[Tensor | None, ...]
    if target is None:
        result = first.new_empty(output_shape)
        outputs = (result, None, None)
    else:
        row_major = first.new_empty(output_shape, dtype=target.dtype) if target.row_major else None
        transposed_shape = (output_shape[1], padded_row_count)
        transposed = first.new_empty(transposed_shape, dtype=target.dtype) if target.transposed else None
        result = Fp8Tensor(row_major, transposed, target.inverse_scale)
        outputs = (row_major, transposed, target.slot)
    tile_count = ceil_divide(row_count, tile.row_count) * ceil_divide(column_count, tile.column_count)
    kernel[(tile_count,)](
        *inputs,
        *outputs,
        row_count,
        padded_row_count,
        COLUMN_COUNT=column_count,
        FP8_MAX=torch.finfo(target.dtype).max if target else 0.0,
        BLOCK_ROWS=tile.row_count,
        BLOCK_COLUMNS=tile.column_count,
        num_warps=tile.warp_count,
        enable_fp_fusion=True,
        **constants,
    )
    return result


def add_single_store_fallback(launcher: Callable[..., Any]) -> tuple[Callable[..., Any], ...]:
    """ptxas 12.9 can corrupt the transposed copy when one kernel stores both (triton-lang/triton issue 11111).

    The fallback launches the kernel once for each layout. The launcher's last argument is the `Fp8Target`, and its
    result is the operand, or begins with it.
    """

    def launch_once_per_layout(*arguments: Any) -> Any:
        *inputs, target = arguments
        if target is None or not (target.row_major and target.transposed):
            return launcher(*arguments)
        first = launcher(*inputs, target._replace(transposed=False))
        second = launcher(*inputs, target._replace(row_major=False))
        if isinstance(first, Fp8Tensor):
            return first._replace(transposed=second.transposed)
        return first[0]._replace(transposed=second[0].transposed), *first[1:]

    return launcher, launch_once_per_layout
