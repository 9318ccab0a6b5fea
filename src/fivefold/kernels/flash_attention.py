"""Flash attention in Triton, for what the vendors' kernels lack: key-range masks, and layout-independent dropout.

It has the interface of `blocked_attention`. The backward pass is two kernels, one over blocks of queries and
one over blocks of keys, so no sum depends on the order in which programs run.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fivefold.kernels import flash_kernels
from fivefold.kernels.blocked_attention import AttentionOptions
from fivefold.kernels.cuda.tiles import ceil_divide, get_architecture, round_up_to_power_of_2
from fivefold.kernels.dropout import get_keep_threshold


class FlashTileConfig(NamedTuple):
    outer_block_size: int
    """The queries, or for `key_gradients` the keys, that one program processes."""
    inner_block_size: int
    """The keys, or for `key_gradients` the queries, in one iteration of its loop."""
    warp_count: int
    stage_count: int


class FlashTileConfigs(NamedTuple):
    forward: FlashTileConfig
    query_gradient: FlashTileConfig
    key_gradients: FlashTileConfig


# Fixed rather than tuned at run time, since a tiling decides the rounding and a resumed run must repeat it.
_HOPPER_CONFIGS = {
    64: FlashTileConfigs(FlashTileConfig(64, 64, 4, 3), FlashTileConfig(64, 64, 4, 3), FlashTileConfig(64, 64, 4, 3)),
    128: FlashTileConfigs(
        FlashTileConfig(128, 64, 8, 3), FlashTileConfig(128, 64, 8, 3), FlashTileConfig(128, 32, 8, 2)
    ),
}
_DEFAULT_CONFIGS = FlashTileConfigs(
    FlashTileConfig(64, 32, 4, 2), FlashTileConfig(64, 32, 4, 2), FlashTileConfig(64, 32, 4, 2)
)
_LARGE_HEAD_CONFIGS = FlashTileConfigs(
    FlashTileConfig(32, 32, 4, 1), FlashTileConfig(32, 32, 4, 1), FlashTileConfig(32, 32, 8, 1)
)


def select_tile_configs(q: Tensor) -> FlashTileConfigs:
    """The configurations for GPUs other than Hopper need under 100 KB of shared memory."""
    if q.shape[3] > 128:
        return _LARGE_HEAD_CONFIGS
    architecture = get_architecture(q)
    if architecture == 90:
        return _HOPPER_CONFIGS[64 if q.shape[3] <= 64 else 128]
    if q.shape[3] <= 64:
        return _DEFAULT_CONFIGS
    return _DEFAULT_CONFIGS._replace(key_gradients=FlashTileConfig(64, 16 if architecture == 100 else 32, 8, 2))


def forward(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> tuple[Tensor, Tensor]:
    """Returns out and lse."""
    batch_size, query_count, num_heads, _ = q.shape
    out = q.new_empty(q.shape)
    lse = q.new_empty((batch_size, num_heads, query_count), dtype=torch.float32)
    key_ranges = options.mask.get_key_ranges(q.device)
    _launch_kernel(
        flash_kernels.flash_forward_kernel,
        select_tile_configs(q).forward,
        q,
        (q, k, v),
        options,
        (*key_ranges, out, lse),
    )
    return out, lse.mT


def backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, options: AttentionOptions
) -> tuple[Tensor, Tensor, Tensor]:
    """dq, dk and dv: consecutive heads of one buffer, which is then the gradient of a merged QKV without a copy.

    Under a partial mask they are separate tensors, and dk and dv are partial sums in fp32.
    """
    mask = options.mask
    d_out = d_out.contiguous()
    lse = lse.mT.contiguous()
    configs = select_tile_configs(q)
    deltas = torch.empty_like(lse)
    if mask.positions is None:
        dq = q.new_empty(q.shape)
        dk, dv = k.new_empty((2, *k.shape), dtype=torch.float32)
    else:
        head_counts = [q.shape[2], k.shape[2], k.shape[2]]
        dq, dk, dv = q.new_empty((*q.shape[:2], sum(head_counts), q.shape[3])).split_with_sizes(head_counts, 2)
    inputs = (q, k, v)
    operands = *mask.get_key_ranges(q.device), d_out, lse, deltas, out.contiguous(), dq
    _launch_kernel(
        flash_kernels.flash_query_grad_kernel,
        configs.query_gradient,
        q,
        inputs,
        options,
        operands,
        GRAD_STRIDE=dq.stride(1),
    )
    operands = *mask.get_query_ranges(q.device), d_out, lse, deltas, dk, dv
    _launch_kernel(
        flash_kernels.flash_key_value_grad_kernel,
        configs.key_gradients,
        k,
        inputs,
        options,
        operands,
        GRAD_STRIDE=dk.stride(1),
    )
    return dq, dk, dv


def _launch_kernel(
    kernel: Any,
    config: FlashTileConfig,
    outer_tensor: Tensor,
    inputs: tuple[Tensor, ...],
    options: AttentionOptions,
    operands: tuple[Tensor, ...],
    **constants: int,
) -> None:
    """One program for each block of each head of `outer_tensor`."""
    q, k, v = (x if x.stride(3) == 1 else x.contiguous() for x in inputs)
    batch_size, seq_len, num_heads, head_dim = outer_tensor.shape
    dropout = options.dropout
    dropout_keys = (dropout.row_keys.mT.contiguous(), dropout.column_keys.contiguous()) if dropout else (None, None)
    kernel[(ceil_divide(seq_len, config.outer_block_size) * num_heads * batch_size,)](
        *(q, k, v, *operands, *dropout_keys),
        *(stride for x in (q, k, v) for stride in x.stride()[:3]),
        *(q.shape[1], k.shape[1], options.scale * math.log2(math.e)),
        *((get_keep_threshold(dropout.rate), 1 / (1 - dropout.rate)) if dropout else (0, 1.0)),
        NUM_HEADS=q.shape[2],
        GROUP_SIZE=q.shape[2] // k.shape[2],
        HEAD_DIM=head_dim,
        BLOCK_D=max(16, round_up_to_power_of_2(head_dim)),
        BLOCK_M=config.outer_block_size,
        BLOCK_N=config.inner_block_size,
        num_warps=config.warp_count,
        enable_fp_fusion=True,
        num_stages=config.stage_count,
        **constants,
    )
