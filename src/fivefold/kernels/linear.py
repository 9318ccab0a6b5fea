"""Linear layers: one matrix, or one for each group of rows (a mixture's experts)."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fivefold.kernels.fp8_tensor import Fp8Tensor, Operand
from fivefold.kernels.gradient_sinks import accumulate_row_sum_grad, accumulate_weight_grad, get_recompute_function
from fivefold.kernels.matmul_backend import MatmulBackend, get_matmul_backend

SavedInput = tuple[Tensor | None, Tensor | None]
"""For the weight's gradient: the input and None, or its transposed fp8 form and inverse scale."""


def apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """[rows, in] -> [rows, out], with `weight` [out, in]."""
    return _Linear.apply(x, weight, bias, get_matmul_backend(weight), torch.is_grad_enabled())


def apply_grouped_linear(x: Tensor, weight: Tensor, group_ends: Tensor) -> Tensor:
    """The rows of `x` from `group_ends[i - 1]` up to `group_ends[i]` use matrix i of `weight` [groups * out, in]."""
    return _Linear.apply(x, weight, None, get_matmul_backend(weight, group_ends), torch.is_grad_enabled())


def run_linear_forward(
    backend: MatmulBackend, x: Operand, weight: Tensor, bias: Tensor | None, saves_input: bool
) -> tuple[Tensor, SavedInput]:
    x = backend.cast_input(x, True, saves_input)
    output = backend.compute_output(x, weight, bias)
    if not saves_input:
        return output, (None, None)
    return output, (x.transposed, x.inverse_scale) if isinstance(x, Fp8Tensor) else (x, None)


def run_linear_backward(
    backend: MatmulBackend,
    dy: Operand,
    weight: Tensor,
    saved_input: SavedInput,
    recompute_input: Callable[[], Operand] | None,
    needs_input_gradient: bool,
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of the input and of the weight, as a `backward` returns them."""
    dy = backend.cast_gradient(dy, needs_input_gradient, weight.requires_grad)
    dx = backend.compute_input_gradient(dy, weight) if needs_input_gradient else None
    if not weight.requires_grad:
        return dx, None
    values, inverse_scale = saved_input
    x: Operand | None = values if inverse_scale is None else Fp8Tensor(None, values, inverse_scale)
    if recompute_input:
        x = backend.cast_input(recompute_input(), False, True)
    return dx, accumulate_weight_grad(weight, partial(_add_weight_gradient, backend, dy, x))


def _add_weight_gradient(
    backend: MatmulBackend, dy: Operand, x: Operand | None, grad_buffer: Tensor, overwrite: bool
) -> None:
    backend.add_weight_gradient(grad_buffer, dy, x, overwrite)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, backend: MatmulBackend, is_grad_enabled: bool
    ) -> Tensor:
        ctx.weight = weight
        ctx.bias = bias
        ctx.backend = backend
        ctx.recompute_input = get_recompute_function(x)
        saves_input = is_grad_enabled and weight.requires_grad and ctx.recompute_input is None
        output, saved_input = run_linear_forward(backend, x, weight, bias, saves_input)
        ctx.save_for_backward(*saved_input)
        return output

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        recompute_input = ctx.recompute_input
        ctx.recompute_input = None
        needs_input_gradient = ctx.needs_input_grad[0]
        dx, d_weight = run_linear_backward(
            ctx.backend, dy, ctx.weight, ctx.saved_tensors, recompute_input, needs_input_gradient
        )
        d_bias = accumulate_row_sum_grad(ctx.bias, dy.sum(0, keepdim=True)) if ctx.needs_input_grad[2] else None
        return dx, d_weight, d_bias, None, None
