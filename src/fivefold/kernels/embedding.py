"""Embedding lookup, whose backward pass touches only the rows that were read."""

from typing import Any

import torch
from torch import Tensor

from fivefold.kernels.gradient_sinks import accumulate_weight_grad


def lookup_embedding(ids: Tensor, table: Tensor, vocab_start: int = 0, padding_id: int | None = None) -> Tensor:
    """`table` holds the ids from `vocab_start` on; others give zeros. As in PyTorch, `padding_id` gets no gradient."""
    return _Embedding.apply(ids, table, vocab_start, padding_id)


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, table: Tensor, vocab_start: int, padding_id: int | None) -> Tensor:
        row_indices = (ids - vocab_start).clamp(0, len(table) - 1)
        is_outside_shard = row_indices + vocab_start != ids
        ctx.table = table
        ctx.save_for_backward(
            row_indices, is_outside_shard if padding_id is None else is_outside_shard | (ids == padding_id)
        )
        return table.index_select(0, row_indices).masked_fill_(is_outside_shard[:, None], 0)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        row_indices, is_ignored = ctx.saved_tensors

        def write(grad_buffer: Tensor, overwrite: bool) -> None:
            (grad_buffer.zero_() if overwrite else grad_buffer).index_add_(
                0, row_indices, dy.float() * ~is_ignored[:, None]
            )

        return None, accumulate_weight_grad(ctx.table, write), None, None
