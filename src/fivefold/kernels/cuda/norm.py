"""The backward pass of the fused residual addition and norm: the norm, the branch's dropout and cast, and the
partial sums of the weight's and both biases' gradients. Inductor's forward pass already runs at memory bandwidth.
"""

# mypy: allow-untyped-defs, no-check-untyped-defs

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fivefold.kernels.cuda.dropout import get_keep_mask
from fivefold.kernels.cuda.tiles import ceil_divide, round_up_to_power_of_2
from fivefold.kernels.dropout import get_keep_threshold

MAX_HIDDEN_SIZE = 8192
TILE_ELEMENT_COUNT = 2048
ELEMENTS_PER_WARP = 256
PROGRAMS_PER_MULTIPROCESSOR = 4


# fmt: off
@triton.jit
def norm_backward_kernel(
    GradOutput, SecondGradOutput, GradResidual, Residual, Mean, Rstd, Weight, RowKeys, ColumnKeys,
    GradInput, GradBranch, WeightSums, BiasSums, BranchBiasSums, row_count, dropout_threshold, dropout_scale,
    HIDDEN_SIZE: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):
    """Without a Weight there is no norm, and GradResidual goes straight to the branch."""
    columns = tl.arange(0, BLOCK_COLUMNS)
    column_mask = columns < HIDDEN_SIZE
    weight_sums = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    bias_sums = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    branch_bias_sums = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    if Weight is not None:
        weight = tl.load(Weight + columns[None, :], column_mask[None, :], 0.0)
    if RowKeys is not None:
        column_keys = tl.load(ColumnKeys + columns, column_mask, 0)
    for first_row in range(tl.program_id(0) * BLOCK_ROWS, row_count, tl.num_programs(0) * BLOCK_ROWS):
        rows = first_row + tl.arange(0, BLOCK_ROWS)
        row_mask = rows < row_count
        mask = row_mask[:, None] & column_mask[None, :]
        offsets = rows[:, None].to(tl.int64) * HIDDEN_SIZE + columns[None, :]
        grad_input = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
        if GradResidual is not None:
            grad_input = tl.load(GradResidual + offsets, mask, 0.0).to(tl.float32)
        if Weight is not None:
            grad = tl.load(GradOutput + offsets, mask, 0.0).to(tl.float32)
            if SecondGradOutput is not None:
                grad += tl.load(SecondGradOutput + offsets, mask, 0.0).to(tl.float32)
            normalized = tl.load(Residual + offsets, mask, 0.0)
            rstd = tl.load(Rstd + rows, row_mask, 0.0)[:, None]
            if Mean is not None:
                normalized -= tl.load(Mean + rows, row_mask, 0.0)[:, None]
            normalized *= rstd
            weight_sums += grad * normalized
            bias_sums += grad
            grad *= weight.to(tl.float32)
            projection = normalized * (tl.sum(grad * normalized, 1, keep_dims=True) * (1.0 / HIDDEN_SIZE))
            if Mean is not None:
                projection += tl.sum(grad, 1, keep_dims=True) * (1.0 / HIDDEN_SIZE)
            grad_input += (grad - projection) * rstd
            tl.store(GradInput + offsets, grad_input, mask)
        if RowKeys is not None:
            row_keys = tl.load(RowKeys + rows, row_mask, 0)
            keep_mask = get_keep_mask(row_keys, column_keys, dropout_threshold)
            grad_input = tl.where(keep_mask, grad_input * dropout_scale, 0.0)
        if GradBranch is not None:
            tl.store(GradBranch + offsets, grad_input, mask)
        branch_bias_sums += grad_input
    sum_offsets = tl.program_id(0) * HIDDEN_SIZE + columns
    if WeightSums is not None:
        tl.store(WeightSums + sum_offsets, tl.sum(weight_sums, 0), column_mask)
    if BiasSums is not None:
        tl.store(BiasSums + sum_offsets, tl.sum(bias_sums, 0), column_mask)
    if BranchBiasSums is not None:
        tl.store(BranchBiasSums + sum_offsets, tl.sum(branch_bias_sums, 0), column_mask)
# fmt: on


@functools.cache
def _get_multiprocessor_count(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2


def _launch(
    norm_inputs: tuple[Tensor | None, ...],
    has_bias: bool,
    rate: float,
    row_keys: Tensor | None,
    column_keys: Tensor | None,
    branch_dtype: torch.dtype | None,
    has_branch_bias: bool,
) -> Any:
    """`norm_inputs` are the kernel's first seven arguments. Returns its five outputs."""
    like = next(tensor for tensor in norm_inputs if tensor is not None)
    row_count, hidden_size = like.shape
    if hidden_size > MAX_HIDDEN_SIZE:
        return NotImplemented
    block_columns = round_up_to_power_of_2(hidden_size)
    block_rows = max(1, TILE_ELEMENT_COUNT // block_columns)
    max_program_count = PROGRAMS_PER_MULTIPROCESSOR * _get_multiprocessor_count(like.device)
    program_count = min(ceil_divide(row_count, block_rows), max_program_count)

    def allocate_sums(is_needed: bool) -> Tensor | None:
        return like.new_empty((program_count, hidden_size), dtype=torch.float32) if is_needed else None

    has_norm = norm_inputs[-1] is not None
    outputs = (
        like.new_empty(like.shape, dtype=torch.float32) if has_norm else None,
        like.new_empty(like.shape, dtype=branch_dtype) if branch_dtype else None,
        allocate_sums(has_norm),
        allocate_sums(has_bias),
        allocate_sums(has_branch_bias),
    )
    norm_backward_kernel[(program_count,)](
        *[None if tensor is None else tensor.contiguous() for tensor in (*norm_inputs, row_keys, column_keys)],
        *outputs,
        row_count,
        get_keep_threshold(rate),
        1 / (1 - rate),
        HIDDEN_SIZE=hidden_size,
        BLOCK_ROWS=block_rows,
        BLOCK_COLUMNS=block_columns,
        num_warps=min(16, block_rows * block_columns // ELEMENTS_PER_WARP),
        enable_fp_fusion=True,
    )
    return outputs


def backward(*arguments: Any) -> Any:
    return _launch(arguments[:7], *arguments[7:])


def branch_backward(grad_residual: Tensor, *branch_arguments: Any) -> Any:
    outputs = _launch((None, None, grad_residual, None, None, None, None), False, *branch_arguments)
    return outputs if outputs is NotImplemented else (outputs[1], outputs[4])
