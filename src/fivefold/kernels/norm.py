"""Fused residual addition (with the branch's bias and dropout) and normalisation. Each of the two is optional.

The residual is fp32; the branch and the normalised output have the dtype of the weights.
"""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fivefold.kernels.compilation import fuse_kernel, fuse_kernel_on_cuda
from fivefold.kernels.dropout import DropoutSpec, apply_dropout
from fivefold.kernels.gradient_sinks import accumulate_row_sum_grad, set_recompute_function
from fivefold.kernels.triton_dispatch import replaced_on_cuda


class ResidualBranch(NamedTuple):
    value: Tensor
    bias: Tensor | None = None
    dropout: DropoutSpec | None = None


class NormOperands(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    eps: float
    subtracts_mean: bool
    """True for LayerNorm, false for RMSNorm."""


NormSavePolicy = Literal["both", "input", "output"]
"""Which of a norm's input and output is saved for backward. The other is recomputed from it."""


def add_residual(residual: Tensor | None, branch: ResidualBranch) -> Tensor:
    """[tokens, hidden_size] -> the same. If `residual` is None, the branch becomes the residual."""
    return _AddNorm.apply(residual, *branch, None, None, 0.0, False, False, False)[0]


def add_residual_and_norm(
    residual: Tensor,
    branch: ResidualBranch | None,
    norm: NormOperands,
    save_policy: NormSavePolicy = "both",
    post_norm: bool = False,
) -> tuple[Tensor, Tensor]:
    """The new residual and its normalised form. With `post_norm`, the new residual is normalised too."""
    new_residual, normed, norm_input = _AddNorm.apply(
        residual, *(branch or (None, None, None)), *norm, save_policy == "output", post_norm
    )
    if save_policy == "input":
        saved_input = (new_residual if norm_input is None else norm_input).detach()
        set_recompute_function(normed, lambda: _forward(saved_input, None, None, 0.0, None, None, *norm, False)[1])
    return new_residual, normed


def fork_residual(residual: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The residual, and its copy in `dtype` for a branch. Their gradients are added in one pass."""
    return (residual, residual) if residual.dtype == dtype else _Fork.apply(residual, dtype)


def standardize(x: Tensor, eps: float, subtracts_mean: bool, dims: Any = -1) -> tuple[Tensor, Tensor]:
    """`x` scaled to unit RMS along `dims`, and the reciprocal standard deviation."""
    if subtracts_mean:
        x = x - x.mean(dims, keepdim=True)
    rstd = torch.rsqrt((x * x).mean(dims, keepdim=True) + eps)
    return x * rstd, rstd


def standardize_backward(d_x_hat: Tensor, x_hat: Tensor, rstd: Tensor, subtracts_mean: bool, dims: Any = -1) -> Tensor:
    dx = d_x_hat - x_hat * (d_x_hat * x_hat).mean(dims, keepdim=True)
    return (dx - d_x_hat.mean(dims, keepdim=True) if subtracts_mean else dx) * rstd


def compute_partial_row_sums(x: Tensor) -> Tensor:
    """A first stage of the sum over rows. A compiled CPU loop iterates over columns, and 16 rows fit in cache."""
    return x.unflatten(0, (-1, 16)).sum(1) if x.is_cpu and len(x) % 16 == 0 else x.sum(0, keepdim=True)


@fuse_kernel
def _forward(
    x: Tensor,
    residual: Tensor | None,
    x_bias: Tensor | None,
    dropout_rate: float,
    row_keys: Tensor | None,
    column_keys: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    subtracts_mean: bool,
    post_norm: bool,
) -> tuple[Any, ...]:
    """The sum; its normalised form, also in fp32 if `post_norm`; and each row's mean and rstd."""
    x = apply_dropout(x.float() if x_bias is None else x.float() + x_bias, dropout_rate, row_keys, column_keys)
    if residual is not None:
        x = x + residual
    if weight is None:
        return x, None, None, None, None
    mean = x.mean(1, keepdim=True) if subtracts_mean else None
    x_hat, rstd = standardize(x if mean is None else x - mean, eps, False)
    y = x_hat * weight if bias is None else x_hat * weight + bias
    return x, y.to(weight.dtype), y if post_norm and weight.dtype != y.dtype else None, mean, rstd


@fuse_kernel
def _norm_backward(
    dy: Tensor,
    extra_dy: Tensor | None,
    d_norm_input: Tensor | None,
    norm_input: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    weight: Tensor,
    has_bias: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    dy = dy.float() if extra_dy is None else dy.float() + extra_dy
    x_hat = (norm_input if mean is None else norm_input - mean) * rstd
    dx = standardize_backward(dy * weight, x_hat, rstd, mean is not None)
    return (
        dx if d_norm_input is None else dx + d_norm_input,
        compute_partial_row_sums(dy * x_hat),
        compute_partial_row_sums(dy) if has_bias else None,
    )


@fuse_kernel
def _recover_input(y: Tensor, weight: Tensor, bias: Tensor | None, mean: Tensor | None, rstd: Tensor) -> Tensor:
    centered = (y.float() if bias is None else y.float() - bias) / weight / rstd
    return centered if mean is None else centered + mean


def _find_noninvertible_columns(weight: Tensor, bias: Tensor | None) -> Tensor:
    """Columns whose input cannot be recovered from the rounded output: `weight` is near 0 or smaller than `bias`."""
    return (weight.abs() < (1e-2 if bias is None else bias.abs().clamp(min=1e-2))).nonzero()[:, 0]


@fuse_kernel
def _dropout_backward(
    dx: Tensor, dropout_rate: float, row_keys: Tensor, column_keys: Tensor, dtype: torch.dtype
) -> Tensor:
    return apply_dropout(dx, dropout_rate, row_keys, column_keys).to(dtype)


@replaced_on_cuda("norm.branch_backward", row_arguments=(0, 2))
def _run_branch_backward(
    dx: Tensor, dropout_rate: float, row_keys: Any, column_keys: Any, dtype: torch.dtype, has_bias: bool
) -> tuple[Tensor, Tensor | None]:
    """The branch's gradient, and its partial sums over rows."""
    d_branch = _dropout_backward(dx, dropout_rate, row_keys, column_keys, dtype) if dropout_rate else dx.to(dtype)
    return d_branch, d_branch.sum(0, keepdim=True) if has_bias else None


@replaced_on_cuda("norm.backward", row_arguments=(0, 1, 2, 3, 4, 5, 9))
def _run_norm_backward(
    dy: Tensor,
    extra_dy: Tensor | None,
    d_norm_input: Tensor | None,
    norm_input: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    weight: Tensor,
    has_bias: bool,
    dropout_rate: float,
    row_keys: Tensor | None,
    column_keys: Tensor | None,
    branch_dtype: torch.dtype | None,
    has_branch_bias: bool,
) -> tuple[Tensor | None, ...]:
    """The gradients of the residual and the branch; then partial sums for the weight, bias and branch bias."""
    dx, weight_sums, bias_sums = _norm_backward(dy, extra_dy, d_norm_input, norm_input, mean, rstd, weight, has_bias)
    if branch_dtype is None:
        return dx, None, weight_sums, bias_sums, None
    d_branch, branch_bias_sums = _run_branch_backward(
        dx, dropout_rate, row_keys, column_keys, branch_dtype, has_branch_bias
    )
    return dx, d_branch, weight_sums, bias_sums, branch_bias_sums


@fuse_kernel_on_cuda
def _add_gradients(d_residual: Tensor, d_copy: Tensor) -> Tensor:
    return d_residual + d_copy


class _Fork(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, residual: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return residual.detach(), residual.to(dtype)

    @staticmethod
    def backward(ctx: Any, d_residual: Tensor, d_copy: Tensor) -> tuple[Tensor, None]:
        return _add_gradients(d_residual, d_copy), None


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        residual: Tensor | None,
        branch: Tensor | None,
        branch_bias: Tensor | None,
        dropout: DropoutSpec | None,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        subtracts_mean: bool,
        saves_output: bool,
        post_norm: bool,
    ) -> tuple[Tensor | None, ...]:
        """The new residual, the normalised sum, and with `post_norm` the unnormalised sum."""
        ctx.set_materialize_grads(False)
        ctx.dropout_arguments = (0.0, None, None)
        if dropout:
            ctx.dropout_arguments = (dropout.rate, dropout.row_keys[:, None], dropout.column_keys)
        dropout_rate, row_keys, column_keys = ctx.dropout_arguments
        x, addend = (residual, None) if branch is None else (branch, residual)
        assert x is not None
        norm_input, normed, normed_fp32, *statistics = _forward(
            x, addend, branch_bias, dropout_rate, row_keys, column_keys, weight, bias, eps, subtracts_mean, post_norm
        )
        ctx.dtype = x.dtype
        ctx.weights = (branch_bias, weight, bias)
        ctx.post_norm = post_norm
        if weight is not None and saves_output:
            saved_column_indices = _find_noninvertible_columns(weight, bias)
            ctx.save_for_backward(*statistics, normed, saved_column_indices, norm_input[:, saved_column_indices])
        elif weight is not None:
            ctx.save_for_backward(*statistics, norm_input)
        if not post_norm:
            return norm_input, normed, None
        ctx.mark_non_differentiable(norm_input := norm_input.detach())
        return normed.detach() if normed_fp32 is None else normed_fp32, normed, norm_input

    @staticmethod
    def backward(ctx: Any, dx: Any, dy: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        branch_bias, weight, bias = ctx.weights
        needs_d_residual, needs_d_branch, needs_d_branch_bias = ctx.needs_input_grad[:3]
        branch_dtype = ctx.dtype if needs_d_branch or needs_d_branch_bias else None
        branch_arguments: Any = (*ctx.dropout_arguments, branch_dtype, needs_d_branch_bias)
        d_branch = weight_sums = bias_sums = branch_bias_sums = None
        terms = [term for term in (dy, dx if ctx.post_norm else None) if term is not None]
        if terms:
            mean, rstd, norm_input, *saved_columns = ctx.saved_tensors
            if saved_columns:
                norm_input = _recover_input(norm_input, weight, bias, mean, rstd).index_copy_(1, *saved_columns)
            gradients = (terms[0], terms[1] if len(terms) > 1 else None, None if ctx.post_norm else dx)
            arguments: Any = (*gradients, norm_input, mean, rstd, weight, bias is not None, *branch_arguments)
            dx, d_branch, weight_sums, bias_sums, branch_bias_sums = _run_norm_backward(*arguments)
        elif branch_dtype:
            d_branch, branch_bias_sums = _run_branch_backward(dx, *branch_arguments)
        return (
            dx if needs_d_residual else None,
            d_branch if needs_d_branch else None,
            accumulate_row_sum_grad(branch_bias, branch_bias_sums),
            None,
            accumulate_row_sum_grad(weight, weight_sums),
            accumulate_row_sum_grad(bias, bias_sums),
            *(None,) * 4,
        )
