"""Attention, dispatched to the fastest kernel that supports the inputs: SDPA, Triton flash, or blocked."""

import functools
import importlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fivefold.kernels import blocked_attention
from fivefold.kernels.blocked_attention import AttentionOptions
from fivefold.kernels.compilation import can_compile
from fivefold.kernels.matmul import get_matmul_dtype
from fivefold.kernels.tile_sizes import MAX_CPU_SDPA_MULTIPLICATIONS, MAX_SAVED_KEYS_PER_HEAD_DIM


def compute_attention(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, recompute: bool = False) -> Tensor:
    """q [batch, seq, heads, head_dim], with k and v [batch, seq, kv_heads, head_dim] -> the shape of q."""
    mask, scale, dropout = options
    group_size = q.shape[2] // k.shape[2]
    # The vendor's kernels draw dropout from the GPU's generator, which would tie the result to the layout.
    if dropout is None and mask.is_unpacked and _prefers_vendor_kernel(q):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        out = F.scaled_dot_product_attention(q, k, v, is_causal=mask.causal, scale=scale, enable_gqa=group_size > 1)
        return out.transpose(1, 2)
    saves_weights = q.is_cpu and not recompute and q.dtype != torch.float16 and torch.is_grad_enabled()
    if saves_weights:
        tiles = mask.get_tiles(k.shape[2], group_size, q.device)
        score_count = sum(len(tile.key_center) * len(tile.columns) for tile in tiles)
        saves_weights = score_count <= MAX_SAVED_KEYS_PER_HEAD_DIM * q.numel()
    return _Attention.apply(q, k, v, options, saves_weights)


def _prefers_vendor_kernel(q: Tensor) -> bool:
    """On a CPU, SDPA is faster than blocked attention only for inputs so small that call overhead dominates."""
    _, seq_len, _, head_dim = q.shape
    if q.is_cpu:
        return q.numel() * seq_len <= MAX_CPU_SDPA_MULTIPLICATIONS and get_matmul_dtype(q) == q.dtype
    return head_dim % 8 == 0 and _supports_flash(q.device, q.dtype, head_dim)


def select_attention_kernel(q: Tensor) -> Any:
    """A module with the `forward` and `backward` of `blocked_attention`. Triton comes only with torch for a GPU."""
    if has_flash_kernel(q.device, q.dtype, q.shape[3]):
        return importlib.import_module("fivefold.kernels.flash_attention")
    return blocked_attention


def has_flash_kernel(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    return _supports_flash(device, dtype, head_dim) and can_compile(device)


@functools.cache
def _supports_flash(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    is_supported_input = dtype in (torch.bfloat16, torch.float16) and head_dim <= 256
    return device.type == "cuda" and is_supported_input and torch.cuda.get_device_capability(device) >= (8, 0)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, saves_weights: bool) -> Tensor:
        saved_weights: list[Tensor] = []
        if saves_weights:
            out, lse = blocked_attention.forward(q, k, v, options, saved_weights)
        else:
            out, lse = select_attention_kernel(q).forward(q, k, v, options)
        ctx.options = options
        ctx.save_for_backward(q, k, v, out, lse, *saved_weights)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, *saved_weights = ctx.saved_tensors
        operands = d_out, q, k, v, out, lse, ctx.options
        if saved_weights:
            dq, dk, dv = blocked_attention.backward(*operands, saved_weights)
        else:
            dq, dk, dv = select_attention_kernel(q).backward(*operands)
        if dk.dtype != dq.dtype or not dk.is_cuda:
            dk, dv = (x.to(dq.dtype, memory_format=torch.contiguous_format) for x in (dk, dv))
        return dq, dk, dv, None, None
