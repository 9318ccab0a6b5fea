"""The rotary embedding and per-head RMSNorm, in place on the merged QKV; and back into one merged gradient.

A program owns some tokens and a few neighbouring heads, which share the tokens' angles.
"""

# mypy: allow-untyped-defs, no-check-untyped-defs

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fivefold.kernels.cuda.tiles import ceil_divide, round_up_to_power_of_2

TILE_ELEMENT_COUNT = 1024
"""Of half a head, over a program's tokens."""
MAX_HEADS_PER_PROGRAM = 4
WARP_COUNT = 4


@triton.jit
def _get_indices(token_count, HALF: tl.constexpr, BLOCK_TOKENS: tl.constexpr, BLOCK_HALF: tl.constexpr):
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    columns = tl.arange(0, BLOCK_HALF)
    column_mask = columns[None, :] < HALF
    return tokens, columns[None, :], column_mask, (tokens < token_count) & column_mask


@triton.jit
def _load_halves(pointers, mask, HALF: tl.constexpr):
    return tl.load(pointers, mask, 0.0).to(tl.float32), tl.load(pointers + HALF, mask, 0.0).to(tl.float32)


@triton.jit
def _store_halves(pointers, first, second, mask, HALF: tl.constexpr):
    tl.store(pointers, first, mask)
    tl.store(pointers + HALF, second, mask)


@triton.jit
def _load_angles(Table, tokens, columns, mask, HALF: tl.constexpr):
    pointers = Table + tokens * (4 * HALF) + columns
    return tl.load(pointers, mask, 0.0), tl.load(pointers + 3 * HALF, mask, 0.0)


@triton.jit
def _get_rstd(first, second, eps, HALF: tl.constexpr):
    return tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) * (0.5 / HALF) + eps)


# fmt: off
@triton.jit
def rotary_forward_kernel(
    Qkv, Output, Table, QWeight, KWeight, token_count, eps,
    NUM_HEADS: tl.constexpr, INPUT_STRIDE: tl.constexpr, OUTPUT_STRIDE: tl.constexpr, HALF: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_HALF: tl.constexpr,
):
    tokens, columns, column_mask, mask = _get_indices(token_count, HALF, BLOCK_TOKENS, BLOCK_HALF)
    cos, sin = _load_angles(Table, tokens, columns, mask, HALF)
    first_head = tl.program_id(1) * BLOCK_HEADS
    if QWeight is not None:
        if first_head < NUM_HEADS:
            first_weight, second_weight = _load_halves(QWeight + columns, column_mask, HALF)
        else:
            first_weight, second_weight = _load_halves(KWeight + columns, column_mask, HALF)
    for index in tl.static_range(BLOCK_HEADS):
        head_columns = (first_head + index) * (2 * HALF) + columns
        first, second = _load_halves(Qkv + tokens * INPUT_STRIDE + head_columns, mask, HALF)
        if QWeight is not None:
            rstd = _get_rstd(first, second, eps, HALF)
            first = first * rstd * first_weight
            second = second * rstd * second_weight
        pointers = Output + tokens * OUTPUT_STRIDE + head_columns
        _store_halves(pointers, first * cos - second * sin, second * cos + first * sin, mask, HALF)


@triton.jit
def _backward_heads(
    Grad, token_stride, head_stride, Table, Qkv, Weight, WeightSums, GradQkv, BiasSums, token_count, eps,
    FIRST_HEAD: tl.constexpr, HEAD_COUNT: tl.constexpr, ROW_STRIDE: tl.constexpr, STORES: tl.constexpr,
    HALF: tl.constexpr, BLOCK_TOKENS: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_HALF: tl.constexpr,
):
    """For heads of one of Q, K and V, which is heads FIRST_HEAD to FIRST_HEAD + HEAD_COUNT of the merged row."""
    tokens, columns, column_mask, mask = _get_indices(token_count, HALF, BLOCK_TOKENS, BLOCK_HALF)
    token_block = tl.program_id(0).to(tl.int64)
    head_block = tl.program_id(1) - FIRST_HEAD // BLOCK_HEADS
    if Table is not None:
        cos, sin = _load_angles(Table, tokens, columns, mask, HALF)
    if Weight is not None:
        first_weight, second_weight = _load_halves(Weight + columns, column_mask, HALF)
        first_sums = tl.zeros((BLOCK_TOKENS, BLOCK_HALF), tl.float32)
        second_sums = tl.zeros((BLOCK_TOKENS, BLOCK_HALF), tl.float32)
    for index in tl.static_range(BLOCK_HEADS):
        head = head_block * BLOCK_HEADS + index
        merged_columns = (FIRST_HEAD + head) * (2 * HALF) + columns
        first, second = _load_halves(Grad + tokens * token_stride + head * head_stride + columns, mask, HALF)
        if Table is not None:
            first, second = first * cos + second * sin, second * cos - first * sin
        if Weight is not None:
            first_input, second_input = _load_halves(Qkv + tokens * ROW_STRIDE + merged_columns, mask, HALF)
            rstd = _get_rstd(first_input, second_input, eps, HALF)
            rstd = tl.where(tokens < token_count, rstd, 0.0)
            first_input *= rstd
            second_input *= rstd
            first_sums += first * first_input
            second_sums += second * second_input
            first *= first_weight
            second *= second_weight
            mean = tl.sum(first * first_input + second * second_input, 1, keep_dims=True) * (0.5 / HALF)
            first = (first - first_input * mean) * rstd
            second = (second - second_input * mean) * rstd
        if STORES:
            _store_halves(GradQkv + tokens * ROW_STRIDE + merged_columns, first, second, mask, HALF)
        if BiasSums is not None:
            _store_halves(
                BiasSums + token_block * ROW_STRIDE + merged_columns,
                tl.sum(first, 0, keep_dims=True), tl.sum(second, 0, keep_dims=True), column_mask, HALF,
            )
    if Weight is not None:
        _store_halves(
            WeightSums + (token_block * (HEAD_COUNT // BLOCK_HEADS) + head_block) * (2 * HALF) + columns,
            tl.sum(first_sums, 0, keep_dims=True), tl.sum(second_sums, 0, keep_dims=True), column_mask, HALF,
        )


@triton.jit
def rotary_backward_kernel(
    GradQ, GradK, GradV, Table, Qkv, QWeight, KWeight, GradQkv, QWeightSums, KWeightSums, BiasSums,
    q_token_stride, q_head_stride, k_token_stride, k_head_stride, v_token_stride, v_head_stride, token_count, eps,
    NUM_HEADS: tl.constexpr, NUM_KV_HEADS: tl.constexpr, IN_PLACE: tl.constexpr, HALF: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_HALF: tl.constexpr,
):
    ROW_STRIDE: tl.constexpr = (NUM_HEADS + 2 * NUM_KV_HEADS) * 2 * HALF
    STORES_QK: tl.constexpr = Table is not None or not IN_PLACE
    first_head = tl.program_id(1) * BLOCK_HEADS
    if first_head < NUM_HEADS:
        _backward_heads(
            GradQ, q_token_stride, q_head_stride, Table, Qkv, QWeight, QWeightSums, GradQkv, BiasSums, token_count,
            eps, 0, NUM_HEADS, ROW_STRIDE, STORES_QK, HALF, BLOCK_TOKENS, BLOCK_HEADS, BLOCK_HALF,
        )
    elif first_head < NUM_HEADS + NUM_KV_HEADS:
        _backward_heads(
            GradK, k_token_stride, k_head_stride, Table, Qkv, KWeight, KWeightSums, GradQkv, BiasSums, token_count,
            eps, NUM_HEADS, NUM_KV_HEADS, ROW_STRIDE, STORES_QK, HALF, BLOCK_TOKENS, BLOCK_HEADS, BLOCK_HALF,
        )
    else:
        _backward_heads(
            GradV, v_token_stride, v_head_stride, None, None, None, None, GradQkv, BiasSums, token_count, eps,
            NUM_HEADS + NUM_KV_HEADS, NUM_KV_HEADS, ROW_STRIDE, not IN_PLACE, HALF, BLOCK_TOKENS, BLOCK_HEADS,
            BLOCK_HALF,
        )
# fmt: on


def _get_tile(num_heads: int, num_kv_heads: int, head_dim: int) -> dict[str, int]:
    block_half = round_up_to_power_of_2(head_dim // 2)
    return {
        "HALF": head_dim // 2,
        "BLOCK_TOKENS": max(1, TILE_ELEMENT_COUNT // block_half),
        "BLOCK_HEADS": math.gcd(num_heads, num_kv_heads, MAX_HEADS_PER_PROGRAM),
        "BLOCK_HALF": block_half,
        "num_warps": WARP_COUNT,
        "enable_fp_fusion": True,
    }


def forward(
    qkv: Tensor, num_kv_heads: int, table: Tensor, q_weight: Tensor | None, k_weight: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    qkv = qkv.detach().contiguous()
    token_count, total_heads, head_dim = qkv.shape
    rotated_heads = total_heads - num_kv_heads
    num_heads = rotated_heads - num_kv_heads
    # The norm's backward pass needs its input.
    output = qkv if q_weight is None else qkv.new_empty((token_count, rotated_heads, head_dim))
    tile = _get_tile(num_heads, num_kv_heads, head_dim)
    grid = (ceil_divide(token_count, tile["BLOCK_TOKENS"]), rotated_heads // tile["BLOCK_HEADS"])
    rotary_forward_kernel[grid](
        *(qkv, output, table.contiguous(), q_weight, k_weight, token_count, eps),
        NUM_HEADS=num_heads,
        INPUT_STRIDE=total_heads * head_dim,
        OUTPUT_STRIDE=output.shape[1] * head_dim,
        **tile,
    )
    return output[:, :num_heads], output[:, num_heads:rotated_heads], qkv[:, rotated_heads:]


def _are_merged(grads: list[Tensor], total_heads: int) -> bool:
    """Whether they are consecutive heads of one buffer, as flash attention's backward pass returns them."""
    head_dim = grads[0].shape[2]
    address = grads[0].data_ptr()
    for grad in grads:
        if grad.data_ptr() != address or grad.stride() != (total_heads * head_dim, head_dim, 1):
            return False
        address += grad.shape[1] * head_dim * grad.itemsize
    return True


def backward(
    grad_q: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
    table: Tensor | None,
    qkv: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
    has_bias: bool,
) -> Any:
    token_count, num_heads, head_dim = grad_q.shape
    if head_dim % 2:
        return NotImplemented
    num_kv_heads = grad_k.shape[1]
    total_heads = num_heads + 2 * num_kv_heads
    grads = [grad if grad.stride(2) == 1 else grad.contiguous() for grad in (grad_q, grad_k, grad_v)]
    shape = (token_count, total_heads, head_dim)
    in_place = _are_merged(grads, total_heads)
    grad_qkv = grad_q.as_strided(shape, grad_q.stride()) if in_place else grad_q.new_empty(shape)
    tile = _get_tile(num_heads, num_kv_heads, head_dim)
    token_block_count = ceil_divide(token_count, tile["BLOCK_TOKENS"])

    def allocate_sums(is_needed: bool, rows_per_block: int, width: int) -> Tensor | None:
        return grad_q.new_empty((token_block_count * rows_per_block, width), dtype=torch.float32) if is_needed else None

    sums = (
        allocate_sums(q_weight is not None, num_heads // tile["BLOCK_HEADS"], head_dim),
        allocate_sums(k_weight is not None, num_kv_heads // tile["BLOCK_HEADS"], head_dim),
        allocate_sums(has_bias, 1, total_heads * head_dim),
    )
    visited_heads = total_heads
    if in_place and not has_bias:
        visited_heads = 0 if table is None else num_heads + num_kv_heads
    if visited_heads:
        rotary_backward_kernel[(token_block_count, visited_heads // tile["BLOCK_HEADS"])](
            *grads,
            *[None if tensor is None else tensor.contiguous() for tensor in (table, qkv)],
            *(q_weight, k_weight, grad_qkv, *sums),
            *[stride for grad in grads for stride in grad.stride()[:2]],
            *(token_count, eps),
            NUM_HEADS=num_heads,
            NUM_KV_HEADS=num_kv_heads,
            IN_PLACE=in_place,
            **tile,
        )
    return grad_qkv, *sums
