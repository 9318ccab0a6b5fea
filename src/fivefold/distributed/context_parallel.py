"""Context parallelism: each rank holds a shard of every sequence. Only attention needs the other shards.

Ring: key-value blocks rotate through the ranks, and the partial outputs are merged using their log-sum-exps.
Ulysses: an all-to-all reshards from tokens to heads, so each rank attends over full sequences with fewer heads.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fivefold.distributed.collectives import AsyncCollective, all_reduce_sum, all_to_all_differentiable, start_send_recv
from fivefold.distributed.mesh import DeviceMesh, MeshAxis
from fivefold.kernels.attention import compute_attention, select_attention_kernel
from fivefold.kernels.blocked_attention import AttentionOptions
from fivefold.kernels.compilation import fuse_kernel
from fivefold.models.common.inputs import ModelInputs
from fivefold.models.transformer import Transformer


def apply_context_parallel(model: Transformer, mesh: DeviceMesh) -> None:
    attention_function = _compute_ring_attention if mesh.layout.context == "ring" else _compute_ulysses_attention
    model.parallel_hooks.compute_attention = partial(attention_function, axis=mesh.cp)
    model.parallel_hooks.sum_over_sequence = partial(all_reduce_sum, axis=mesh.cp)


def get_local_columns(seq_len: int, mesh: DeviceMesh) -> np.ndarray | slice:
    """Return the positions of each sequence that this rank computes."""
    cp_size = mesh.cp.size
    cp_index = mesh.cp.index
    if cp_size > 1 and mesh.layout.context == "ring":
        return _get_zigzag_indices(seq_len, cp_size, cp_index)
    return slice(cp_index * seq_len // cp_size, (cp_index + 1) * seq_len // cp_size)


def _get_zigzag_indices(seq_len: int, cp_size: int, cp_index: int) -> np.ndarray:
    """Return the positions of chunks `cp_index` and `-1 - cp_index`, which balances the work under a causal mask."""
    return np.arange(seq_len).reshape(2 * cp_size, -1)[[cp_index, -1 - cp_index]].flatten()


def _select_zigzag(x: Tensor, dim: int, cp_size: int, cp_index: int) -> Tensor:
    """Select the positions of `_get_zigzag_indices` along `dim`, without copying an index tensor to the device."""
    chunks = x.chunk(2 * cp_size, dim)
    return torch.cat([chunks[cp_index], chunks[-1 - cp_index]], dim)


def _compute_ring_attention(
    q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, inputs: ModelInputs, axis: MeshAxis
) -> Tensor:
    full_mask, scale, dropout = options
    query_positions = _get_zigzag_indices(full_mask.key_count, axis.size, axis.index)
    if dropout:
        dropout = dropout._replace(row_keys=_select_zigzag(dropout.row_keys, 1, axis.size, axis.index))
    block_options_list = []
    for ring_step in range(axis.size):
        peer = (axis.index - ring_step) % axis.size
        key_positions = _get_zigzag_indices(full_mask.key_count, axis.size, peer)
        if (full_mask, ring_step) not in inputs.mask_cache:
            inputs.mask_cache[full_mask, ring_step] = full_mask.select_block(query_positions, key_positions)
        block_dropout = None
        if dropout:
            block_dropout = dropout._replace(column_keys=_select_zigzag(dropout.column_keys, 0, axis.size, peer))
        block_options_list.append(AttentionOptions(inputs.mask_cache[full_mask, ring_step], scale, block_dropout))
    return _RingAttention.apply(q, k, v, block_options_list, axis)


def _start_ring_shift(x: Tensor, axis: MeshAxis) -> AsyncCollective:
    receive_buffer = torch.empty_like(x)
    works = start_send_recv(axis, {(axis.index + 1) % axis.size: x}, {(axis.index - 1) % axis.size: receive_buffer})
    return AsyncCollective(axis, works, lambda: receive_buffer)


def _iterate_ring_blocks(x: Tensor, axis: MeshAxis) -> Iterator[Tensor]:
    """Yield every rank's `x`, starting with the local one. Each transfer overlaps the caller's computation."""
    for _ in range(axis.size - 1):
        pending_block = _start_ring_shift(x, axis)
        yield x
        x = pending_block.wait()
    yield x


@fuse_kernel
def _merge_partial_outputs(out: Tensor, lse: Tensor, block_out: Tensor, block_lse: Tensor) -> tuple[Tensor, Tensor]:
    return out + (block_out - out) * torch.sigmoid(block_lse - lse)[..., None], torch.logaddexp(lse, block_lse)


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, block_options_list: list[AttentionOptions], axis: MeshAxis
    ) -> Tensor:
        blocks = zip(_iterate_ring_blocks(torch.stack([k, v]), axis), block_options_list, strict=True)
        results = (select_attention_kernel(q).forward(q, kv[0], kv[1], block_options) for kv, block_options in blocks)
        out, lse = next(results)
        for result in results:
            out, lse = _merge_partial_outputs(out.float(), lse, *result)
        out = out.to(q.dtype)
        ctx.block_options_list = block_options_list
        ctx.axis = axis
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        dq = torch.zeros_like(q, dtype=torch.float32)
        pending_dkv = None
        # A block's gradient rotates one ring step behind the block, and ends on the rank that owns the block.
        for kv, block_options in zip(
            _iterate_ring_blocks(torch.stack([k, v]), ctx.axis), ctx.block_options_list, strict=True
        ):
            block_dq, *block_kv_grads = select_attention_kernel(q).backward(
                d_out, q, kv[0], kv[1], out, lse, block_options
            )
            dq += block_dq
            dkv = torch.stack(block_kv_grads).contiguous()
            if pending_dkv is not None:
                dkv.add_(pending_dkv.wait())
            pending_dkv = _start_ring_shift(dkv, ctx.axis)
        assert pending_dkv is not None
        return dq.to(q.dtype), *pending_dkv.wait().to(q.dtype), None, None


def _compute_ulysses_attention(
    q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, inputs: ModelInputs, axis: MeshAxis
) -> Tensor:
    cp_size = axis.size
    split_sizes = [1] * cp_size
    kv_repeat_count = cp_size // math.gcd(cp_size, k.shape[2])
    if kv_repeat_count > 1:  # the key-value head count must be divisible by cp_size
        k = k.repeat_interleave(kv_repeat_count, 2)
        v = v.repeat_interleave(kv_repeat_count, 2)
    # Each is [rank, batch, seq / cp_size, heads / cp_size, head_dim].
    qkv_by_rank = [x.unflatten(2, (cp_size, -1)).movedim(2, 0) for x in (q, k, v)]
    qkv = all_to_all_differentiable(torch.cat(qkv_by_rank, 3), axis, split_sizes, split_sizes)
    qkv = qkv.transpose(0, 1).flatten(1, 2)  # [batch, seq, heads / cp_size, head_dim]
    q, k, v = qkv.split([x.shape[3] for x in qkv_by_rank], 2)
    if dropout := options.dropout:
        options = options._replace(dropout=dropout._replace(row_keys=dropout.row_keys.chunk(cp_size, 2)[axis.index]))
    out = compute_attention(q, k, v, options, inputs.recompute_policy.attention)
    out_by_rank = out.unflatten(1, (cp_size, -1)).transpose(0, 1)
    out_by_rank = all_to_all_differentiable(out_by_rank, axis, split_sizes, split_sizes)
    return out_by_rank.movedim(0, 2).flatten(2, 3)  # [batch, seq / cp_size, heads, head_dim]
