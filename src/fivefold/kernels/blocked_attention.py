"""Attention as batched matmuls over the unmasked tiles, with a compiled softmax between them.

The forward pass returns each row's log-sum-exp, from which the backward pass can recompute the weights. So ring
attention can call both on one block of keys at a time.

q, out: [batch, queries, heads, head_dim]; k, v: [batch, keys, kv_heads, head_dim]; lse: [batch, queries, heads].
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fivefold.kernels.attention_mask import AttentionMask, AttentionTile
from fivefold.kernels.compilation import fuse_kernel
from fivefold.kernels.dropout import DropoutSpec, apply_dropout, compute_keep_mask
from fivefold.kernels.exponential import MASKED_ROW_MAX, compute_exp, compute_unnormalized_softmax, scale_rows
from fivefold.kernels.matmul import get_matmul_dtype


class AttentionOptions(NamedTuple):
    mask: AttentionMask
    scale: float
    dropout: DropoutSpec | None = None


def forward(
    q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, saved_weights: list[Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """Returns out and lse. `saved_weights` receives each tile's weights and the row scales, for `backward` to reuse."""
    num_kv_heads = k.shape[2]
    dtype = get_matmul_dtype(q)
    out = _allocate_output(q, options.mask)
    lse = q.new_full(q.shape[:3], MASKED_ROW_MAX, dtype=torch.float32)
    row_sums = torch.ones_like(lse)
    for tile in options.mask.get_tiles(num_kv_heads, q.shape[2] // num_kv_heads, q.device):
        scores = _load_query_tile(q, tile, dtype) @ _load_key_tile(k, tile, dtype).mT  # [batch, kv_heads, rows, keys]
        exponentials, tile_row_sums, tile_lse = _softmax_forward(
            scores.flatten(0, 2), *_get_softmax_arguments(options, tile)
        )
        exponentials = exponentials.view_as(scores)
        tile_out = (exponentials.relu() if options.dropout else exponentials) @ _load_key_tile(v, tile, dtype)
        _store_query_tile(out, tile, tile_out)
        _store_query_tile(row_sums, tile, tile_row_sums)
        _store_query_tile(lse, tile, tile_lse)
        if saved_weights is not None:
            saved_weights.append(exponentials)
    row_scales = row_sums.view(-1, 1).reciprocal_()
    if saved_weights is not None:
        saved_weights.append(row_scales)
    return scale_rows(out.flatten(0, 2), row_scales * _get_dropout_scale(options)).view_as(q), lse


def backward(
    d_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    options: AttentionOptions,
    saved_weights: list[Tensor] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """dq, and dk and dv in fp32."""
    num_kv_heads = k.shape[2]
    dtype = get_matmul_dtype(q)
    d_out = d_out.contiguous().flatten(0, 2)
    if saved_weights:  # the weights were saved unnormalized
        d_out = scale_rows(d_out, saved_weights[-1] * _get_dropout_scale(options))
    deltas = _compute_delta(d_out, out.flatten(0, 2)).view_as(lse)
    d_out = d_out.view_as(q)
    if saved_weights and options.dropout:
        deltas /= _get_dropout_scale(options)
    dq = _allocate_output(q, options.mask)
    dk, dv = k.new_zeros((2, *k.transpose(1, 2).shape), dtype=torch.float32)
    for index, tile in enumerate(options.mask.get_tiles(num_kv_heads, q.shape[2] // num_kv_heads, q.device)):
        q_tile = _load_query_tile(q, tile, dtype)
        d_out_tile = _load_query_tile(d_out, tile, dtype)
        k_tile = _load_key_tile(k, tile, dtype)
        d_weights = d_out_tile @ _load_key_tile(v, tile, dtype).mT
        delta = _load_row_values(deltas, tile)
        if saved_weights and options.dropout:
            weights, d_scores = _compute_score_gradient_with_dropout(
                saved_weights[index].flatten(0, 2), d_weights.flatten(0, 2), delta, options.scale
            )
        elif saved_weights:
            weights = saved_weights[index]
            d_scores = _compute_score_gradient(weights.flatten(0, 2), d_weights.flatten(0, 2), delta, options.scale)
        else:
            scores = (q_tile @ k_tile.mT).flatten(0, 2)
            operands = (d_weights.flatten(0, 2), _load_row_values(lse, tile), delta)
            weights, d_scores = _softmax_backward(scores, *operands, *_get_softmax_arguments(options, tile))
        if tile.single_key_rows is not None:
            # A softmax over one key is constant, but `d_weights - mean` leaves the rounding error of two summations.
            d_scores.index_fill_(0, tile.single_key_rows, 0)
        weights = weights.view_as(d_weights)
        d_scores = d_scores.view_as(d_weights)
        dv[tile.batch, :, tile.keys].add_(weights.mT @ d_out_tile)
        dk[tile.batch, :, tile.keys].add_(d_scores.mT @ q_tile)
        _store_query_tile(dq, tile, d_scores @ k_tile)
    return dq, dk.transpose(1, 2), dv.transpose(1, 2)


def _get_dropout_scale(options: AttentionOptions) -> float:
    return 1 / (1 - options.dropout.rate) if options.dropout else 1.0


def _allocate_output(q: Tensor, mask: AttentionMask) -> Tensor:
    """Tiles write every row under a full mask. Under a partial mask, unwritten rows must be zero."""
    return q.new_zeros(q.shape) if mask.positions is None else q.new_empty(q.shape)


def _get_row_view(x: Tensor, tile: AttentionTile) -> Tensor:
    """A view [batch, kv_heads, queries, group, ...]: the query heads that share keys become rows of one matmul."""
    return x[tile.batch, tile.queries].unflatten(2, (tile.num_kv_heads, -1)).transpose(1, 2)


def _load_query_tile(x: Tensor, tile: AttentionTile, dtype: torch.dtype) -> Tensor:
    return _get_row_view(x, tile).to(dtype, memory_format=torch.contiguous_format).contiguous().flatten(2, 3)


def _load_row_values(x: Tensor, tile: AttentionTile) -> Tensor:
    return _get_row_view(x, tile).contiguous().view(-1, 1)


def _store_query_tile(x: Tensor, tile: AttentionTile, values: Tensor) -> None:
    rows = _get_row_view(x, tile)
    rows.copy_(values.view(rows.shape))


def _load_key_tile(x: Tensor, tile: AttentionTile, dtype: torch.dtype) -> Tensor:
    """Copied before any transpose: oneDNN would otherwise copy the transposed slice element by element."""
    return x[tile.batch, tile.keys].transpose(1, 2).to(dtype, memory_format=torch.contiguous_format).contiguous()


def _get_softmax_arguments(options: AttentionOptions, tile: AttentionTile) -> tuple[Any, ...]:
    dropout = options.dropout
    mask_arguments = (tile.key_center, tile.key_radius, tile.columns, options.scale)
    if dropout is None:
        return *mask_arguments, 0.0, None, None
    return *mask_arguments, dropout.rate, _load_row_values(dropout.row_keys, tile), dropout.column_keys[tile.keys]


@fuse_kernel
def _softmax_forward(
    scores: Tensor,
    key_center: Tensor,
    key_radius: Tensor,
    columns: Tensor,
    scale: float,
    dropout_rate: float,
    row_keys: Tensor | None,
    column_keys: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Weights that dropout removes are returned negated, so the sign stores the dropout mask."""
    logits = torch.where((columns - key_center).abs() < key_radius, scores.float() * scale, 2 * MASKED_ROW_MAX)
    exponentials, row_sum, offset = compute_unnormalized_softmax(logits, scores.dtype)
    if row_keys is not None and column_keys is not None:
        exponentials = torch.where(compute_keep_mask(dropout_rate, row_keys, column_keys), exponentials, -exponentials)
    return exponentials.to(scores.dtype), row_sum, offset + row_sum.log()


@fuse_kernel
def _compute_delta(d_out: Tensor, out: Tensor) -> Tensor:
    """sum(weights * d_weights) of each row, which equals sum(d_out * out)."""
    return (d_out.float() * out).sum(1)


@fuse_kernel
def _compute_score_gradient(weights: Tensor, d_weights: Tensor, delta: Tensor, scale: float) -> Tensor:
    return ((d_weights - delta) * weights * scale).to(weights.dtype)


@fuse_kernel
def _compute_score_gradient_with_dropout(
    signed_weights: Tensor, d_weights: Tensor, delta: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    dropped_weights = signed_weights.relu()
    return dropped_weights, ((dropped_weights.float() * d_weights - signed_weights.abs() * delta) * scale).to(
        signed_weights.dtype
    )


@fuse_kernel
def _softmax_backward(
    scores: Tensor,
    d_weights: Tensor,
    lse: Tensor,
    delta: Tensor,
    key_center: Tensor,
    key_radius: Tensor,
    columns: Tensor,
    scale: float,
    dropout_rate: float,
    row_keys: Tensor | None,
    column_keys: Tensor | None,
) -> tuple[Tensor, Tensor]:
    weights = torch.where(
        (columns - key_center).abs() < key_radius, compute_exp(scores.float() * scale - lse, scores.dtype), 0.0
    )
    dropped_weights = apply_dropout(weights, dropout_rate, row_keys, column_keys)
    return dropped_weights.to(scores.dtype), ((dropped_weights * d_weights - weights * delta) * scale).to(scores.dtype)
