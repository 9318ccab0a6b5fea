"""The Triton programs of `flash_attention`.

A program processes BLOCK_M rows of one head, and loops over the blocks of BLOCK_N columns that they attend to: first
the unmasked blocks, then the partly masked ones. `scale` includes log2(e), so the exponentials are `exp2`.
"""

# Triton reads annotations as part of a kernel's signature.
# mypy: allow-untyped-defs, no-check-untyped-defs

import math

import triton
import triton.language as tl

from fivefold.kernels.cuda.dropout import get_keep_mask
from fivefold.kernels.exponential import MASKED_ROW_MAX

_MASKED_ROW_MAX = tl.constexpr(MASKED_ROW_MAX)
_LN2 = tl.constexpr(math.log(2))


@triton.jit
def _get_program_coordinates(row_count, NUM_HEADS: tl.constexpr, BLOCK_M: tl.constexpr, IS_REVERSED: tl.constexpr):
    """This program's sequence, head and first row. Under a causal mask, the longest loops start first."""
    block_count = tl.cdiv(row_count, BLOCK_M)
    block = tl.program_id(0) % block_count
    batch_head = (tl.program_id(0) // block_count).to(tl.int64)
    return (
        batch_head // NUM_HEADS,
        batch_head % NUM_HEADS,
        (block_count - 1 - block if IS_REVERSED else block) * BLOCK_M,
    )


@triton.jit
def _get_block_ranges(RangeStart, RangeStop, rows, row_count, column_count, BLOCK_N: tl.constexpr):
    """Each row's column range; then block indices: the start, the unmasked range, and the stop."""
    in_bounds = rows < row_count
    range_start = tl.load(RangeStart + rows, in_bounds, 0)
    range_stop = tl.load(RangeStop + rows, in_bounds, 0)
    stop = tl.cdiv(tl.max(range_stop), BLOCK_N)
    start = tl.minimum(tl.min(tl.where(range_stop > range_start, range_start, column_count)) // BLOCK_N, stop)
    inner_start = tl.minimum(tl.maximum(tl.cdiv(tl.max(range_start), BLOCK_N), start), stop)
    inner_stop = tl.maximum(tl.min(tl.where(in_bounds, range_stop, column_count)) // BLOCK_N, inner_start)
    return range_start, range_stop, start, inner_start, inner_stop, stop


@triton.jit
def _get_column_start(index, start, inner_start, inner_stop, BLOCK_N: tl.constexpr, IS_MASKED: tl.constexpr):
    if IS_MASKED:
        return (start + index + tl.where(start + index < inner_start, 0, inner_stop - inner_start)) * BLOCK_N
    else:  # noqa: RET505 (Triton compiles what follows a return)
        return (inner_start + index) * BLOCK_N


@triton.jit
def _get_block_pointers(base, stride, row_start, ROWS: tl.constexpr, BLOCK_D: tl.constexpr):
    return base + row_start.to(tl.int64) * stride + (tl.arange(0, ROWS)[:, None] * stride + tl.arange(0, BLOCK_D)[None])


@triton.jit
def _load_block(
    base,
    stride,
    row_start,
    row_count,
    ROWS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    IS_MASKED: tl.constexpr,
):
    pointers = _get_block_pointers(base, stride, row_start, ROWS, BLOCK_D)
    if IS_MASKED or HEAD_DIM < BLOCK_D:
        in_bounds = (row_start + tl.arange(0, ROWS)[:, None] < row_count) & (tl.arange(0, BLOCK_D)[None] < HEAD_DIM)
        return tl.load(pointers, in_bounds, 0.0)
    else:  # noqa: RET505
        return tl.load(pointers)


@triton.jit
def _load_vector(base, rows, row_count, IS_MASKED: tl.constexpr):
    return tl.load(base + rows, rows < row_count, 0) if IS_MASKED else tl.load(base + rows)


@triton.jit
def _store_block(base, stride, row_start, row_count, x, HEAD_DIM: tl.constexpr):
    in_bounds = (row_start + tl.arange(0, x.shape[0])[:, None] < row_count) & (
        tl.arange(0, x.shape[1])[None] < HEAD_DIM
    )
    tl.store(_get_block_pointers(base, stride, row_start, x.shape[0], x.shape[1]), x, in_bounds)


@triton.jit
def _apply_mask(x, columns, range_start, range_stop, fill):
    return tl.where((columns[None] >= range_start[:, None]) & (columns[None] < range_stop[:, None]), x, fill)


@triton.jit
def flash_forward_kernel(
    Q,
    K,
    V,
    RangeStart,
    RangeStop,
    Out,
    Lse,
    QueryKeys,
    KeyKeys,
    q_batch,
    q_row,
    q_head,
    k_batch,
    k_row,
    k_head,
    v_batch,
    v_row,
    v_head,
    query_count,
    key_count,
    scale,
    threshold,
    dropout_scale,
    NUM_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    batch, head, row_start = _get_program_coordinates(query_count, NUM_HEADS, BLOCK_M, True)
    rows = row_start + tl.arange(0, BLOCK_M)
    vector_offset = (batch * NUM_HEADS + head) * query_count
    range_start, range_stop, start, inner_start, inner_stop, stop = _get_block_ranges(
        RangeStart + batch * query_count, RangeStop + batch * query_count, rows, query_count, key_count, BLOCK_N
    )
    q = _load_block(
        Q + batch * q_batch + head * q_head, q_row, row_start, query_count, BLOCK_M, HEAD_DIM, BLOCK_D, True
    )
    K += batch * k_batch + head // GROUP_SIZE * k_head
    V += batch * v_batch + head // GROUP_SIZE * v_head
    if QueryKeys is not None:
        row_keys = _load_vector(QueryKeys + vector_offset, rows, query_count, True)
    row_max = tl.full([BLOCK_M], _MASKED_ROW_MAX, tl.float32)
    row_sum = tl.zeros([BLOCK_M], tl.float32)
    accumulator = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    for IS_MASKED in tl.static_range(2):
        for index in range(stop - start - (inner_stop - inner_start) if IS_MASKED else inner_stop - inner_start):
            column_start = _get_column_start(index, start, inner_start, inner_stop, BLOCK_N, IS_MASKED)
            columns = column_start + tl.arange(0, BLOCK_N)
            logits = tl.dot(q, _load_block(K, k_row, column_start, key_count, BLOCK_N, HEAD_DIM, BLOCK_D, IS_MASKED).T)
            if IS_MASKED:
                logits = _apply_mask(logits, columns, range_start, range_stop, float("-inf"))
            new_row_max = tl.maximum(row_max, tl.max(logits, 1) * scale)
            exponentials = tl.exp2(logits * scale - new_row_max[:, None])
            correction = tl.exp2(row_max - new_row_max)
            row_max = new_row_max
            row_sum = row_sum * correction + tl.sum(exponentials, 1)
            if QueryKeys is not None:
                keep_mask = get_keep_mask(row_keys, _load_vector(KeyKeys, columns, key_count, IS_MASKED), threshold)
                exponentials = tl.where(keep_mask, exponentials, 0.0)
            v = _load_block(V, v_row, column_start, key_count, BLOCK_N, HEAD_DIM, BLOCK_D, IS_MASKED)
            accumulator = tl.dot(exponentials.to(v.dtype), v, accumulator * correction[:, None])
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    output_offset = (batch * query_count * NUM_HEADS + head) * HEAD_DIM
    _store_block(
        Out + output_offset,
        NUM_HEADS * HEAD_DIM,
        row_start,
        query_count,
        accumulator * (dropout_scale / row_sum)[:, None],
        HEAD_DIM,
    )
    tl.store(Lse + vector_offset + rows, (row_max + tl.log2(row_sum)) * _LN2, rows < query_count)


@triton.jit
def flash_query_grad_kernel(
    Q,
    K,
    V,
    RangeStart,
    RangeStop,
    DOut,
    Lse,
    Deltas,
    Out,
    DQ,
    QueryKeys,
    KeyKeys,
    q_batch,
    q_row,
    q_head,
    k_batch,
    k_row,
    k_head,
    v_batch,
    v_row,
    v_head,
    query_count,
    key_count,
    scale,
    threshold,
    dropout_scale,
    NUM_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    GRAD_STRIDE: tl.constexpr,
):
    """Also writes sum(d_out * out) / `dropout_scale` of each row to `Deltas`."""
    batch, head, row_start = _get_program_coordinates(query_count, NUM_HEADS, BLOCK_M, True)
    rows = row_start + tl.arange(0, BLOCK_M)
    vector_offset = (batch * NUM_HEADS + head) * query_count
    range_start, range_stop, start, inner_start, inner_stop, stop = _get_block_ranges(
        RangeStart + batch * query_count, RangeStop + batch * query_count, rows, query_count, key_count, BLOCK_N
    )
    output_offset = (batch * query_count * NUM_HEADS + head) * HEAD_DIM
    q = _load_block(
        Q + batch * q_batch + head * q_head, q_row, row_start, query_count, BLOCK_M, HEAD_DIM, BLOCK_D, True
    )
    d_out = _load_block(
        DOut + output_offset, NUM_HEADS * HEAD_DIM, row_start, query_count, BLOCK_M, HEAD_DIM, BLOCK_D, True
    )
    out = _load_block(
        Out + output_offset, NUM_HEADS * HEAD_DIM, row_start, query_count, BLOCK_M, HEAD_DIM, BLOCK_D, True
    )
    delta = tl.sum(d_out.to(tl.float32) * out, 1) / dropout_scale
    lse = _load_vector(Lse + vector_offset, rows, query_count, True) * (1 / _LN2)
    tl.store(Deltas + vector_offset + rows, delta, rows < query_count)
    K += batch * k_batch + head // GROUP_SIZE * k_head
    V += batch * v_batch + head // GROUP_SIZE * v_head
    if QueryKeys is not None:
        row_keys = _load_vector(QueryKeys + vector_offset, rows, query_count, True)
    dq = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    for IS_MASKED in tl.static_range(2):
        for index in range(stop - start - (inner_stop - inner_start) if IS_MASKED else inner_stop - inner_start):
            column_start = _get_column_start(index, start, inner_start, inner_stop, BLOCK_N, IS_MASKED)
            columns = column_start + tl.arange(0, BLOCK_N)
            k = _load_block(K, k_row, column_start, key_count, BLOCK_N, HEAD_DIM, BLOCK_D, IS_MASKED)
            weights = tl.exp2(tl.dot(q, k.T) * scale - lse[:, None])
            if IS_MASKED:
                weights = _apply_mask(weights, columns, range_start, range_stop, 0.0)
            d_weights = tl.dot(
                d_out, _load_block(V, v_row, column_start, key_count, BLOCK_N, HEAD_DIM, BLOCK_D, IS_MASKED).T
            )
            if QueryKeys is not None:
                keep_mask = get_keep_mask(row_keys, _load_vector(KeyKeys, columns, key_count, IS_MASKED), threshold)
                d_weights = tl.where(keep_mask, d_weights, 0.0)
            dq = tl.dot((weights * (d_weights - delta[:, None])).to(k.dtype), k, dq)
    DQ += batch * query_count * GRAD_STRIDE + head * HEAD_DIM
    _store_block(DQ, GRAD_STRIDE, row_start, query_count, dq * (scale * _LN2 * dropout_scale), HEAD_DIM)


@triton.jit
def flash_key_value_grad_kernel(
    Q,
    K,
    V,
    RangeStart,
    RangeStop,
    DOut,
    Lse,
    Deltas,
    DK,
    DV,
    QueryKeys,
    KeyKeys,
    q_batch,
    q_row,
    q_head,
    k_batch,
    k_row,
    k_head,
    v_batch,
    v_row,
    v_head,
    query_count,
    key_count,
    scale,
    threshold,
    dropout_scale,
    NUM_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    GRAD_STRIDE: tl.constexpr,
):
    """Rows are keys here, and `RangeStart` and `RangeStop` bound the queries that attend to them."""
    NUM_KV_HEADS: tl.constexpr = NUM_HEADS // GROUP_SIZE
    batch, kv_head, row_start = _get_program_coordinates(key_count, NUM_KV_HEADS, BLOCK_M, False)
    rows = row_start + tl.arange(0, BLOCK_M)
    range_start, range_stop, start, inner_start, inner_stop, stop = _get_block_ranges(
        RangeStart + batch * key_count, RangeStop + batch * key_count, rows, key_count, query_count, BLOCK_N
    )
    k = _load_block(
        K + batch * k_batch + kv_head * k_head, k_row, row_start, key_count, BLOCK_M, HEAD_DIM, BLOCK_D, True
    )
    v = _load_block(
        V + batch * v_batch + kv_head * v_head, v_row, row_start, key_count, BLOCK_M, HEAD_DIM, BLOCK_D, True
    )
    if QueryKeys is not None:
        row_keys = _load_vector(KeyKeys, rows, key_count, True)
    dk = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    dv = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    for group_index in range(GROUP_SIZE):
        head = kv_head * GROUP_SIZE + group_index
        vector_offset = (batch * NUM_HEADS + head) * query_count
        output_offset = (batch * query_count * NUM_HEADS + head) * HEAD_DIM
        for IS_MASKED in tl.static_range(2):
            for index in range(stop - start - (inner_stop - inner_start) if IS_MASKED else inner_stop - inner_start):
                column_start = _get_column_start(index, start, inner_start, inner_stop, BLOCK_N, IS_MASKED)
                columns = column_start + tl.arange(0, BLOCK_N)
                q = _load_block(
                    Q + batch * q_batch + head * q_head,
                    q_row,
                    column_start,
                    query_count,
                    BLOCK_N,
                    HEAD_DIM,
                    BLOCK_D,
                    IS_MASKED,
                )
                d_out = _load_block(
                    DOut + output_offset,
                    NUM_HEADS * HEAD_DIM,
                    column_start,
                    query_count,
                    BLOCK_N,
                    HEAD_DIM,
                    BLOCK_D,
                    IS_MASKED,
                )
                lse = _load_vector(Lse + vector_offset, columns, query_count, IS_MASKED) * (1 / _LN2)
                weights = tl.exp2(tl.dot(k, q.T) * scale - lse[None])
                d_weights = tl.dot(v, d_out.T)
                if IS_MASKED:
                    weights = _apply_mask(weights, columns, range_start, range_stop, 0.0)
                dropped = weights
                if QueryKeys is not None:
                    keep_mask = get_keep_mask(
                        row_keys, _load_vector(QueryKeys + vector_offset, columns, query_count, IS_MASKED), threshold
                    )
                    dropped = tl.where(keep_mask, weights, 0.0)
                    d_weights = tl.where(keep_mask, d_weights, 0.0)
                dv = tl.dot(dropped.to(q.dtype), d_out, dv)
                delta = _load_vector(Deltas + vector_offset, columns, query_count, IS_MASKED)
                dk = tl.dot((weights * (d_weights - delta[None])).to(q.dtype), q, dk)
    output_offset = batch * key_count * GRAD_STRIDE + kv_head * HEAD_DIM
    _store_block(DK + output_offset, GRAD_STRIDE, row_start, key_count, dk * (scale * _LN2 * dropout_scale), HEAD_DIM)
    _store_block(DV + output_offset, GRAD_STRIDE, row_start, key_count, dv * dropout_scale, HEAD_DIM)
