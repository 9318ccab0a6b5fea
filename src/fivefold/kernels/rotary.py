"""From the merged QKV projection to attention's inputs: the split, per-head RMSNorm and the rotary embedding."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fivefold.kernels.compilation import fuse_kernel
from fivefold.kernels.gradient_sinks import accumulate_row_sum_grad
from fivefold.kernels.norm import compute_partial_row_sums, standardize, standardize_backward
from fivefold.kernels.triton_dispatch import make_random_rows, replaced_on_cuda

_FORWARD_ROWS = (0, 2)
_BACKWARD_ROWS = (0, 1, 2, 3, 4)


class QkNormOperands(NamedTuple):
    q_weight: Tensor
    k_weight: Tensor
    eps: float


def compute_rotary_table(positions: Tensor, frequencies: Tensor, magnitude: float = 1.0) -> Tensor:
    """[tokens] -> [tokens, (cos, signed sin), 2, head_dim / 2]. The angles need fp64: fp32 is 1e-3 off at 16K."""
    angles = positions.double()[:, None] * frequencies.double()
    cos = (angles.cos() * magnitude).float()
    sin = (angles.sin() * magnitude).float()
    return torch.stack([cos, cos, -sin, sin], 1).unflatten(1, (2, 2))


def split_heads(
    qkv: Tensor, num_kv_heads: int, table: Tensor | None, norm: QkNormOperands | None, bias: Tensor | None = None
) -> tuple[Tensor, ...]:
    """[tokens, heads + 2 kv_heads, head_dim] -> q, k, v, each [tokens, its heads, head_dim]. May overwrite `qkv`.

    `bias` is already part of `qkv`. Its gradient is computed here, in the same pass as that of `qkv`.
    """
    return _SplitHeads.apply(qkv, bias, num_kv_heads, table, *(norm or (None, None, 0.0)))


def _split_qkv(qkv: Tensor, num_kv_heads: int) -> tuple[Tensor, ...]:
    return qkv.split_with_sizes([qkv.shape[1] - 2 * num_kv_heads, num_kv_heads, num_kv_heads], 1)


def _split_halves(x: Any) -> Any:
    """[..., head_dim] -> [..., 2, head_dim / 2]. Done outside the kernels, whose indices then need no division."""
    return None if x is None else torch.unflatten(x, -1, (2, -1))


def _rotate(x: Tensor, table: Tensor, sign: float) -> Tensor:
    """Rotates element i of each head's first half with element i of its second."""
    return x * table[:, None, 0] + sign * x.flip(2) * table[:, None, 1]


@fuse_kernel
def _forward(x: Tensor, table: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    y = x.float() if weight is None else standardize(x.float(), eps, False, (2, 3))[0] * weight
    return _rotate(y, table, 1.0).to(x.dtype)


@fuse_kernel
def _backward(
    dy: Tensor, table: Tensor, x: Tensor | None, weight: Tensor | None, eps: float
) -> tuple[Tensor, Tensor | None]:
    dx = _rotate(dy.float(), table, -1.0)
    if x is None or weight is None:
        return dx.to(dy.dtype), None
    x_hat, rstd = standardize(x.float(), eps, False, (2, 3))
    d_input = standardize_backward(dx * weight, x_hat, rstd, False, (2, 3))
    return d_input.to(dy.dtype), compute_partial_row_sums(dx * x_hat)


def _make_example(table_index: int, row_arguments: tuple[int, ...], *arguments: Any) -> tuple[Any, ...]:
    """With a real table: the kernels read each cosine and sine once, and rely on the rest being copies."""
    example = list(make_random_rows(arguments, row_arguments))
    if (table := example[table_index]) is not None:
        example[table_index] = compute_rotary_table(torch.arange(len(table), device=table.device), table[0, 0, 0])
    return tuple(example)


@replaced_on_cuda("rotary.forward", _FORWARD_ROWS, partial(_make_example, 2, _FORWARD_ROWS))
def _run_forward(
    qkv: Tensor, num_kv_heads: int, table: Tensor, q_weight: Tensor | None, k_weight: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    q, k, v = _split_qkv(qkv, num_kv_heads)
    q = _forward(_split_halves(q), table, _split_halves(q_weight), eps).flatten(2)
    k = _forward(_split_halves(k), table, _split_halves(k_weight), eps).flatten(2)
    return q, k, v.clone()  # a view of v would keep all of qkv alive


@replaced_on_cuda("rotary.backward", _BACKWARD_ROWS, partial(_make_example, 3, _BACKWARD_ROWS))
def _run_backward(
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    table: Tensor | None,
    qkv: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
    has_bias: bool,
) -> tuple[Tensor | None, ...]:
    """The gradient of `qkv`, which may overwrite the three given; then partial sums for both weights and the bias."""
    gradients = [dq, dk, dv]
    weight_sums: list[Tensor | None] = [None, None]
    if table is not None:
        inputs = (None, None) if qkv is None else _split_qkv(qkv, dk.shape[1])
        for index, weight in enumerate((q_weight, k_weight)):
            dy = _split_halves(gradients[index].contiguous())
            dx, sums = _backward(dy, table, _split_halves(inputs[index]), _split_halves(weight), eps)
            gradients[index] = dx.flatten(2)
            weight_sums[index] = None if sums is None else sums.flatten(2).flatten(0, 1)
    d_qkv = torch.cat(gradients, 1)
    return d_qkv, *weight_sums, d_qkv.flatten(1).sum(0, keepdim=True) if has_bias else None


class _SplitHeads(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        bias: Tensor | None,
        num_kv_heads: int,
        table: Tensor | None,
        q_weight: Tensor | None,
        k_weight: Tensor | None,
        eps: float,
    ) -> tuple[Tensor, ...]:
        ctx.weights = (q_weight, k_weight, bias)
        ctx.eps = eps
        ctx.save_for_backward(table, None if q_weight is None else qkv)
        if table is None:
            return _split_qkv(qkv.detach(), num_kv_heads)
        return _run_forward(qkv, num_kv_heads, table, q_weight, k_weight, eps)

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dk: Tensor, dv: Tensor) -> tuple[Tensor | None, ...]:
        table, qkv = ctx.saved_tensors
        q_weight, k_weight, bias = ctx.weights
        has_bias = ctx.needs_input_grad[1]
        d_qkv, q_sums, k_sums, bias_sums = _run_backward(dq, dk, dv, table, qkv, q_weight, k_weight, ctx.eps, has_bias)
        d_weights = (accumulate_row_sum_grad(q_weight, q_sums), accumulate_row_sum_grad(k_weight, k_sums))
        return d_qkv, accumulate_row_sum_grad(bias, bias_sums), None, None, *d_weights, None
