"""The MLP's activation, plain or gated (SwiGLU, GeGLU, ReGLU)."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fivefold.kernels.compilation import fuse_kernel
from fivefold.kernels.exponential import compute_normal_cdf_and_pdf, compute_sigmoid
from fivefold.kernels.fp8_tensor import Fp8Target, Operand
from fivefold.kernels.gradient_sinks import set_recompute_function
from fivefold.kernels.quantize import quantize
from fivefold.kernels.triton_dispatch import replaced_on_cuda

GELU_TANH_SCALE = 2 * (2 / torch.pi) ** 0.5
GELU_CUBIC_COEFFICIENT = 0.044715


def apply_activation(x: Tensor, name: str, gated: bool, recompute: bool = False) -> Tensor:
    """[rows, size] -> the same; gated, [rows, gate | up] -> [rows, size]. `recompute` avoids saving the result."""
    y = _Activation.apply(x, name, gated)
    if recompute:
        set_recompute_function(y, partial(run_activation_forward, x.detach(), name, gated, None))
    return y


@replaced_on_cuda("activation.forward")
def run_activation_forward(x: Tensor, name: str, gated: bool, target: Fp8Target | None) -> Any:
    """The result is in fp8 if there is a `target`."""
    y = _forward(torch.unflatten(x, 1, (2, -1)) if gated else x, name)
    return y if target is None else quantize(y, target)


@replaced_on_cuda("activation.backward", row_arguments=(0, 1))
def run_activation_backward(
    dy: Tensor, x: Tensor, name: str, gated: bool, has_bias: bool, target: Fp8Target | None
) -> tuple[Operand, Tensor | None]:
    """The gradient of `x`; and with `has_bias`, its partial sums over rows."""
    dx = _backward(dy, torch.unflatten(x, 1, (2, -1)) if gated else x, name)
    bias_sums = dx.sum(0, keepdim=True) if has_bias else None
    return dx if target is None else quantize(dx, target), bias_sums


def _compute_value_and_derivative(x: Tensor, name: str) -> tuple[Tensor, Tensor]:
    dtype = x.dtype
    x = x.float()
    if name == "relu":
        return F.relu(x), (x > 0).to(x.dtype)
    if name == "gelu":
        cdf, density = compute_normal_cdf_and_pdf(x, dtype)
        return x * cdf, cdf + x * density
    if name == "silu":
        cdf = compute_sigmoid(x, dtype)
        return x * cdf, cdf * (1 + x * (1 - cdf))
    # The tanh form of GELU, through 1 + tanh(z) = 2 sigmoid(2z): an exponential is much cheaper than a tanh.
    cdf = compute_sigmoid(GELU_TANH_SCALE * x * (1 + GELU_CUBIC_COEFFICIENT * x * x), dtype)
    return x * cdf, cdf * (1 + x * (1 - cdf) * GELU_TANH_SCALE * (1 + 3 * GELU_CUBIC_COEFFICIENT * x * x))


@fuse_kernel
def _forward(x: Tensor, name: str) -> Tensor:
    if x.ndim == 2:
        return _compute_value_and_derivative(x, name)[0].to(x.dtype)
    return (_compute_value_and_derivative(x[:, 0], name)[0] * x[:, 1]).to(x.dtype)


@fuse_kernel
def _backward(dy: Tensor, x: Tensor, name: str) -> Tensor:
    if x.ndim == 2:
        return (_compute_value_and_derivative(x, name)[1] * dy).to(x.dtype)
    value, derivative = _compute_value_and_derivative(x[:, 0], name)
    return torch.cat([(derivative * x[:, 1] * dy).to(x.dtype), (value * dy).to(x.dtype)], 1)


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, name: str, gated: bool) -> Tensor:
        ctx.options = (name, gated)
        ctx.save_for_backward(x)
        return run_activation_forward(x, name, gated, None)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Operand, None, None]:
        (x,) = ctx.saved_tensors
        name, gated = ctx.options
        return run_activation_backward(dy, x, name, gated, False, None)[0], None, None
