"""A frozen linear layer with low-rank updates: x W' + scale (x A') B'.

The B matrices of a stacked weight form one block matrix, so adding all updates to the frozen layer's output takes one
in-place pass. No gradient is computed for the frozen weight.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fivefold.kernels.compilation import fuse_kernel
from fivefold.kernels.dropout import DropoutSpec, apply_dropout
from fivefold.kernels.gradient_sinks import accumulate_weight_grad, get_recompute_function
from fivefold.kernels.matmul import get_matmul_dtype, matmul
from fivefold.kernels.matmul_backend import get_matmul_backend


class LoraOperands(NamedTuple):
    lora_a: Tensor
    """[ranks, in]"""
    lora_b: Tensor
    """[adapted outputs, rank]"""
    blocks: list[tuple[slice, slice]]
    """For each row block of `lora_b`: the output features that it adds to, and the rows of `lora_a` that it reads."""
    scale: float
    dropout: DropoutSpec | None = None


def apply_lora_linear(x: Tensor, weight: Tensor, bias: Tensor | None, lora: LoraOperands) -> Tensor:
    return _LoraLinear.apply(x, lora.lora_a, lora.lora_b, weight, bias, lora)


def _build_block_matrix(lora: LoraOperands, output_size: int) -> Tensor:
    """[output_size, ranks], zero outside the blocks."""
    if len(lora.blocks) == 1 and len(lora.lora_b) == output_size:
        return lora.lora_b
    block_matrix = lora.lora_b.new_zeros(output_size, len(lora.lora_a))
    parts = lora.lora_b.split([rows.stop - rows.start for rows, _ in lora.blocks])
    for block, part in zip(lora.blocks, parts, strict=True):
        block_matrix[block] = part
    return block_matrix


def _add_matmul(output: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    if get_matmul_dtype(a) == a.dtype:
        return output.addmm_(a, b, alpha=scale)
    return output.add_(matmul(a, b), alpha=scale)


@fuse_kernel
def _apply_dropout_kernel(x: Tensor, rate: float, rows: Tensor, columns: Tensor) -> Tensor:
    return apply_dropout(x.float(), rate, rows[:, None], columns).to(x.dtype)


def _apply_input_dropout(x: Tensor, dropout: DropoutSpec | None) -> Tensor:
    return _apply_dropout_kernel(x, *dropout) if dropout else x


class _LoraLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None, lora: LoraOperands
    ) -> Any:
        lora_input = _apply_input_dropout(x, lora.dropout)
        projection = matmul(lora_input, a.T)  # [rows, ranks]
        ctx.weight = weight
        ctx.lora = lora
        ctx.recompute_input = get_recompute_function(x)
        ctx.save_for_backward(None if ctx.recompute_input else lora_input, projection)
        y = get_matmul_backend(weight).compute_output(x, weight, bias)
        return _add_matmul(y, projection, _build_block_matrix(lora, len(weight)).T, lora.scale)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        lora_input, projection = ctx.saved_tensors
        lora = ctx.lora
        if ctx.recompute_input:
            lora_input = _apply_input_dropout(ctx.recompute_input(), lora.dropout)
            ctx.recompute_input = None
        d_projection = matmul(dy, _build_block_matrix(lora, len(ctx.weight)))
        dx = get_matmul_backend(ctx.weight).compute_input_gradient(dy, ctx.weight) if ctx.needs_input_grad[0] else None
        if dx is not None and lora.dropout:
            dx.add_(_apply_input_dropout(matmul(d_projection, lora.lora_a), lora.dropout), alpha=lora.scale)
        elif dx is not None:
            dx = _add_matmul(dx, d_projection, lora.lora_a, lora.scale)
        # Never deferred, even by a zero-bubble schedule: both gradients are far smaller than their operands.
        d_block_matrix = matmul(projection.T, dy).T
        da = matmul(d_projection.T, lora_input).float().mul_(lora.scale)
        db = torch.cat([d_block_matrix[block] for block in lora.blocks]).float().mul_(lora.scale)
        return (
            dx,
            accumulate_weight_grad(lora.lora_a, da),
            accumulate_weight_grad(lora.lora_b, db),
            None,
            None,
            None,
        )
