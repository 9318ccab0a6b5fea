"""The MLP's activation. One pass gives the next matmul's operand, in fp8 if asked, and the bias gradient's sums."""

# mypy: allow-untyped-defs, no-check-untyped-defs

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from fivefold.kernels.activation import GELU_CUBIC_COEFFICIENT, GELU_TANH_SCALE
from fivefold.kernels.cuda.tiles import (
    TileShape,
    add_single_store_fallback,
    ceil_divide,
    get_tile_indices,
    launch_tiles,
    record_amax,
    store_tile,
)
from fivefold.kernels.fp8_tensor import Fp8Target, Operand

FORWARD_TILE = TileShape(32, 128, 4)
FP8_FORWARD_TILE = TileShape(64, 128, 8)
BACKWARD_TILE = TileShape(32, 128, 4)
FP8_BACKWARD_TILE = TileShape(64, 64, 8)

_GELU_TANH_SCALE = tl.constexpr(GELU_TANH_SCALE)
_GELU_CUBIC = tl.constexpr(GELU_CUBIC_COEFFICIENT)
_NORMAL_PEAK = tl.constexpr((2 * math.pi) ** -0.5)


@triton.jit
def _compute_value_and_derivative(x, NAME: tl.constexpr):
    IS_16_BIT: tl.constexpr = x.dtype.primitive_bitwidth == 16
    x = x.to(tl.float32)
    if NAME == "relu":
        value = tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)
        derivative = tl.where(x > 0, 1.0, 0.0)
    elif NAME == "gelu":
        density = tl.exp(-0.5 * x * x) * _NORMAL_PEAK
        if IS_16_BIT:  # the approximation of `exponential.normal`: with erf, the kernel would be compute-bound
            t = 1 / (1 + 0.33267 * tl.abs(x))
            tail = density * t * (0.4361836 + t * (-0.1201676 + t * 0.9372980))
            probability = tl.where(x > 0, 1 - tail, tail)
        else:
            probability = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        value = x * probability
        derivative = probability + x * density
    elif NAME == "silu":
        probability = tl.sigmoid(x)
        value = x * probability
        derivative = probability * (1 + x * (1 - probability))
    else:
        probability = tl.sigmoid(x * _GELU_TANH_SCALE * (1 + x * x * _GELU_CUBIC))
        value = x * probability
        derivative = probability * (1 + x * (1 - probability) * _GELU_TANH_SCALE * (1 + x * x * (3 * _GELU_CUBIC)))
    return value, derivative


# fmt: off
@triton.jit
def activation_forward_kernel(
    X, Output, Transposed, Slot, row_count, padded_row_count,
    COLUMN_COUNT: tl.constexpr, FP8_MAX: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
    NAME: tl.constexpr, PART_COUNT: tl.constexpr,
):
    """X is [rows, PART_COUNT, COLUMN_COUNT]: the gate and the up projection if there are two parts."""
    _, rows, columns = get_tile_indices(COLUMN_COUNT, BLOCK_ROWS, BLOCK_COLUMNS)
    column_mask = columns < COLUMN_COUNT
    mask = (rows < row_count)[:, None] & column_mask[None, :]
    pointers = X + rows[:, None] * (PART_COUNT * COLUMN_COUNT) + columns[None, :]
    x = tl.load(pointers, mask, 0.0)
    value, _derivative = _compute_value_and_derivative(x, NAME)
    if PART_COUNT == 2:
        value *= tl.load(pointers + COLUMN_COUNT, mask, 0.0).to(tl.float32)
    amax_bits = store_tile(
        value.to(x.dtype), rows, columns, column_mask, Output, Transposed, Slot, row_count, padded_row_count,
        COLUMN_COUNT, FP8_MAX,
    )
    record_amax(Slot, amax_bits)


@triton.jit
def activation_backward_kernel(
    GradOutput, X, BiasSums, Output, Transposed, Slot, row_count, padded_row_count,
    COLUMN_COUNT: tl.constexpr, FP8_MAX: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
    NAME: tl.constexpr, PART_COUNT: tl.constexpr,
):
    ROW_STRIDE: tl.constexpr = PART_COUNT * COLUMN_COUNT
    tile_row, rows, columns = get_tile_indices(COLUMN_COUNT, BLOCK_ROWS, BLOCK_COLUMNS)
    column_mask = columns < COLUMN_COUNT
    mask = (rows < row_count)[:, None] & column_mask[None, :]
    pointers = X + rows[:, None] * ROW_STRIDE + columns[None, :]
    x = tl.load(pointers, mask, 0.0)
    grad_output = tl.load(GradOutput + rows[:, None] * COLUMN_COUNT + columns[None, :], mask, 0.0).to(tl.float32)
    value, derivative = _compute_value_and_derivative(x, NAME)
    grad = derivative * grad_output
    if PART_COUNT == 2:
        grad *= tl.load(pointers + COLUMN_COUNT, mask, 0.0).to(tl.float32)
    amax_bits = store_tile(
        grad.to(x.dtype), rows, columns, column_mask, Output, Transposed, Slot, row_count, padded_row_count,
        ROW_STRIDE, FP8_MAX,
    )
    if BiasSums is not None:
        tl.store(BiasSums + tile_row * ROW_STRIDE + columns, tl.sum(grad, 0), column_mask)
    if PART_COUNT == 2:
        grad_up = value * grad_output
        up_amax_bits = store_tile(
            grad_up.to(x.dtype), rows, columns + COLUMN_COUNT, column_mask, Output, Transposed, Slot, row_count,
            padded_row_count, ROW_STRIDE, FP8_MAX,
        )
        amax_bits = tl.maximum(amax_bits, up_amax_bits)
        if BiasSums is not None:
            tl.store(BiasSums + tile_row * ROW_STRIDE + COLUMN_COUNT + columns, tl.sum(grad_up, 0), column_mask)
    record_amax(Slot, amax_bits)
# fmt: on


def _launch_forward(x: Tensor, name: str, gated: bool, target: Fp8Target | None) -> Operand:
    part_count = 2 if gated else 1
    row_count = x.shape[0]
    column_count = x.shape[1] // part_count
    return launch_tiles(
        activation_forward_kernel,
        (x.contiguous(),),
        (row_count, column_count),
        column_count,
        FP8_FORWARD_TILE if target else FORWARD_TILE,
        target,
        NAME=name,
        PART_COUNT=part_count,
    )


def _launch_backward(
    grad_output: Tensor, x: Tensor, name: str, gated: bool, has_bias: bool, target: Fp8Target | None
) -> tuple[Operand, Tensor | None]:
    tile = FP8_BACKWARD_TILE if target else BACKWARD_TILE
    row_count, width = x.shape
    bias_sums = x.new_empty((ceil_divide(row_count, tile.row_count), width), dtype=torch.float32) if has_bias else None
    grad_input = launch_tiles(
        activation_backward_kernel,
        (grad_output.contiguous(), x.contiguous(), bias_sums),
        (row_count, width),
        grad_output.shape[1],
        tile,
        target,
        NAME=name,
        PART_COUNT=2 if gated else 1,
    )
    return grad_input, bias_sums


forward = add_single_store_fallback(_launch_forward)
backward = add_single_store_fallback(_launch_backward)
