"""MoE token dispatch and combine. Both are gathers, so the summation order is deterministic."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fivefold.kernels.compilation import fuse_kernel
from fivefold.kernels.tile_sizes import EXPERT_ROW_ALIGNMENT


class ExpertRouting(NamedTuple):
    """Each (token, choice) has a row, and rows are sorted by expert. Padding rows align each expert's row count."""

    group_sizes: Tensor
    """[experts]: row counts, including padding."""
    row_indices: Tensor
    """[tokens, choices]"""
    token_indices: Tensor
    """[rows]; 0 for a padding row."""

    @classmethod
    def from_choices(cls, expert_indices: Tensor, num_experts: int) -> "ExpertRouting":
        """On a GPU the number of rows is its static upper bound, which avoids a host synchronization."""
        flat_indices = expert_indices.flatten()
        counts = count_values(flat_indices, num_experts)
        block_counts = (counts + EXPERT_ROW_ALIGNMENT - 1).div(EXPERT_ROW_ALIGNMENT, rounding_mode="floor")
        group_sizes = block_counts.clamp(min=1) * EXPERT_ROW_ALIGNMENT
        padding_counts = group_sizes - counts
        padding_offsets = padding_counts.cumsum(0) - padding_counts
        if flat_indices.is_cpu:
            row_count = int(group_sizes.sum())
        else:
            row_count = (len(flat_indices) // EXPERT_ROW_ALIGNMENT + num_experts) * EXPERT_ROW_ALIGNMENT
            group_sizes[-1:] += row_count - group_sizes.sum()
        sorted_experts, order = flat_indices.to(torch.int16 if num_experts < 2**15 else flat_indices.dtype).sort(
            stable=True
        )
        choice_indices = torch.arange(len(flat_indices), device=flat_indices.device)
        row_indices = torch.empty_like(flat_indices).scatter_(
            0, order, choice_indices + padding_offsets[sorted_experts.long()]
        )
        token_indices = flat_indices.new_zeros(row_count).scatter_(
            0, row_indices, choice_indices // expert_indices.shape[1]
        )
        return cls(group_sizes, row_indices.view_as(expert_indices), token_indices)


def count_values(values: Tensor, value_count: int) -> Tensor:
    """`torch.bincount`, which on a GPU would make the host wait for the largest value."""
    return values.new_zeros(value_count).scatter_add_(0, values, torch.ones_like(values))


def dispatch_tokens(x: Tensor, routing: ExpertRouting) -> Tensor:
    """[tokens, hidden_size] -> [rows, hidden_size]"""
    return _Dispatch.apply(x, routing)


def combine_expert_outputs(rows: Tensor, gates: Tensor, routing: ExpertRouting) -> Tensor:
    """[rows, hidden_size] -> [tokens, hidden_size]: each token's rows, weighted by `gates` [tokens, choices]."""
    return _Combine.apply(rows, gates, routing)


@fuse_kernel
def _sum_weighted_rows(rows: Tensor, row_indices: Tensor, gates: Tensor) -> Tensor:
    # Unrolled: as a reduction over a few choices, the compiled loop is 50 times slower.
    terms = [rows[row_indices[:, choice]] * gates[:, choice, None] for choice in range(row_indices.shape[1])]
    return functools.reduce(torch.add, terms).to(rows.dtype)


@fuse_kernel
def _combine_backward(
    dy: Tensor, rows: Tensor, row_indices: Tensor, token_indices: Tensor, row_gates: Tensor
) -> tuple[Tensor, Tensor]:
    return (dy[token_indices] * row_gates[:, None]).to(dy.dtype), (rows[row_indices].float() * dy[:, None]).sum(2)


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, routing: ExpertRouting) -> Tensor:
        ctx.routing = routing
        return x.index_select(0, routing.token_indices)

    @staticmethod
    def backward(ctx: Any, d_rows: Tensor) -> tuple[Tensor, None]:
        row_indices = ctx.routing.row_indices
        return _sum_weighted_rows(d_rows, row_indices, torch.ones_like(row_indices, dtype=torch.float32)), None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, gates: Tensor, routing: ExpertRouting) -> Tensor:
        ctx.routing = routing
        ctx.save_for_backward(rows, gates)
        return _sum_weighted_rows(rows, routing.row_indices, gates)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        rows, gates = ctx.saved_tensors
        routing = ctx.routing
        row_gates = gates.new_zeros(len(rows)).scatter_(0, routing.row_indices.flatten(), gates.flatten())
        return *_combine_backward(dy, rows, routing.row_indices, routing.token_indices, row_gates), None
