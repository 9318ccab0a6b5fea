"""The maximum attention logit and the entropy of the attention weights, recomputed from the queries and keys.

Scores are materialized one tile at a time, as in the attention kernel, so memory is linear in the sequence length.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from fivefold.distributed.collectives import all_gather_tensor
from fivefold.distributed.mesh import MeshAxis
from fivefold.kernels.attention_mask import AttentionMask
from fivefold.kernels.blocked_attention import AttentionOptions
from fivefold.kernels.compilation import fuse_kernel
from fivefold.kernels.exponential import MASKED_ROW_MAX, compute_exp
from fivefold.kernels.matmul import get_matmul_dtype
from fivefold.models.common.inputs import ModelInputs

_KEY_CHUNK_SIZE = 4096


def compute_attention_statistics(
    q: Tensor, k: Tensor, options: AttentionOptions, inputs: ModelInputs, context_axis: MeshAxis
) -> Tensor:
    """Returns [max logit, entropy sum, row count] of this rank's heads and non-padding queries, against all keys."""
    num_kv_heads = k.shape[2]
    dtype = get_matmul_dtype(q)
    q = q.unflatten(2, (num_kv_heads, -1)).transpose(1, 2)  # [batch, kv_heads, queries, group, head_dim]
    row_sums = None
    for keys, mask in _iterate_key_blocks(k, options.mask, inputs, context_axis):
        keys = keys.transpose(1, 2)
        block_sums = q.new_zeros((3, *q.shape[:4]), dtype=torch.float32)
        block_sums[0] = MASKED_ROW_MAX
        for tile in mask.get_tiles(num_kv_heads, q.shape[3], q.device):
            queries = q[tile.batch, :, tile.queries].to(dtype).contiguous()
            scores = queries.flatten(2, 3) @ keys[tile.batch, :, tile.keys].to(dtype).contiguous().mT
            tile_sums = _compute_softmax_sums(
                scores.flatten(0, 2), tile.key_center, tile.key_radius, tile.columns, options.scale
            )
            block_sums[:, tile.batch, :, tile.queries] = tile_sums.view(3, *queries.shape[:4])
        row_sums = block_sums if row_sums is None else _merge_softmax_sums(row_sums, block_sums)
    assert row_sums is not None
    row_max, exp_sum, weighted_exp_sum = row_sums
    sequence_indices = inputs.batch.sequence_indices[:, inputs.local_columns]
    is_valid = torch.from_numpy(sequence_indices >= 0).to(q.device, non_blocking=True)
    is_valid = is_valid[:, None, :, None].expand_as(row_max)
    entropy_sum = torch.where(is_valid, exp_sum.log() - weighted_exp_sum / exp_sum, 0).sum(dtype=torch.float64)
    max_logit = torch.where(is_valid, row_max, -torch.inf).max().double()
    return torch.stack([max_logit, entropy_sum, is_valid.sum().double()])


def _iterate_key_blocks(
    k: Tensor, full_mask: AttentionMask, inputs: ModelInputs, context_axis: MeshAxis
) -> Iterator[tuple[Tensor, AttentionMask]]:
    """Yields every rank's keys in blocks, each with its mask for this rank's queries."""
    if context_axis.size == 1 and full_mask.key_count <= _KEY_CHUNK_SIZE:
        yield k, full_mask  # shares its tiles with the attention kernel
        return
    query_columns = np.arange(full_mask.key_count)[inputs.local_columns]
    columns_by_rank = all_gather_tensor(torch.from_numpy(query_columns)[None], context_axis).numpy()
    keys_by_rank = all_gather_tensor(k[None], context_axis)
    for keys, key_columns in zip(keys_by_rank, columns_by_rank, strict=True):
        for start in range(0, len(query_columns), _KEY_CHUNK_SIZE):
            block = slice(start, start + _KEY_CHUNK_SIZE)
            yield keys[:, block], full_mask.select_block(query_columns, key_columns[block])


@fuse_kernel
def _compute_softmax_sums(
    scores: Tensor, key_center: Tensor, key_radius: Tensor, columns: Tensor, scale: float
) -> Tensor:
    """Returns [3, rows]: the row maximum, the sum of e^d and the sum of d e^d, where d = logit - row maximum."""
    logits = torch.where((columns - key_center).abs() < key_radius, scores.float() * scale, 2 * MASKED_ROW_MAX)
    row_max = logits.amax(1, keepdim=True).clamp(min=MASKED_ROW_MAX)
    exponentials = compute_exp(logits - row_max, scores.dtype)
    return torch.stack([row_max[:, 0], exponentials.sum(1), (exponentials * (logits - row_max)).sum(1)])


def _merge_softmax_sums(left: Tensor, right: Tensor) -> Tensor:
    """Combines the results of `_compute_softmax_sums` for two disjoint sets of keys."""
    row_maxima, exp_sums, weighted_exp_sums = torch.stack([left, right], 1)
    row_max = row_maxima.amax(0)
    shifts = row_maxima - row_max
    rescale_factors = shifts.exp()
    exp_sum = (exp_sums * rescale_factors).sum(0)
    weighted_exp_sum = ((weighted_exp_sums + shifts * exp_sums) * rescale_factors).sum(0)
    return torch.stack([row_max, exp_sum, weighted_exp_sum])
