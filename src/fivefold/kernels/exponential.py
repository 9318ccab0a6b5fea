"""Exponentials, which take most of the time between matmuls on a CPU, and the row softmax built on them."""

import torch
from torch import Tensor

from fivefold.kernels.compilation import fuse_kernel

MASKED_ROW_MAX = -1e30
"""The maximum assigned to a fully masked row. It is finite so that differences are never NaN."""


def compute_exp(x: Tensor, output_dtype: torch.dtype) -> Tensor:
    """For fp32 `x` <= 0, accurate enough for a result that will be rounded to `output_dtype`."""
    if output_dtype != torch.bfloat16 or not x.is_cpu or not torch.compiler.is_compiling():
        return torch.exp(x)
    # exp(x / 64)^64 from a cubic: twice as fast as the library's call. The relative error is x^4 / 6e6, which exceeds
    # bf16's own rounding only for results below 4e-6.
    y = 1 + x * (1 / 64 + x * (1 / 2 / 64**2 + x * (1 / 6 / 64**3)))
    return torch.where(x < -30, 0.0, (y**8) ** 8)  # Inductor expands only small powers into squarings


def compute_sigmoid(x: Tensor, output_dtype: torch.dtype) -> Tensor:
    if output_dtype != torch.bfloat16 or not torch.compiler.is_compiling():
        return torch.sigmoid(x)
    exponential = compute_exp(-x.abs(), output_dtype)
    return torch.where(x > 0, 1.0, exponential) / (1 + exponential)


def compute_normal_cdf_and_pdf(x: Tensor, output_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The standard normal distribution's cumulative probability and density."""
    density = compute_exp(-0.5 * x * x, output_dtype) * (2 * torch.pi) ** -0.5
    if output_dtype != torch.bfloat16 or not torch.compiler.is_compiling():
        return 0.5 + 0.5 * torch.erf(x * 0.5**0.5), density
    # Abramowitz and Stegun's 26.2.16, accurate to 1e-5, needs only the density's exponential.
    t = 1 / (1 + 0.33267 * x.abs())
    tail = density * t * (0.4361836 + t * (-0.1201676 + t * 0.9372980))
    return torch.where(x > 0, 1 - tail, tail), density


def compute_unnormalized_softmax(logits: Tensor, output_dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """exp(logits - offset), each row's sum, and the offset.

    Callers divide by the sum after the next matmul, where the tensor is smaller. Masked logits must be below
    `MASKED_ROW_MAX`.
    """
    offset = logits.amax(1, keepdim=True).clamp(min=MASKED_ROW_MAX)
    if output_dtype == torch.float16:
        offset = offset + 4  # keeps the next matmul within fp16's range
    exponentials = compute_exp(logits - offset, output_dtype)
    row_sum = exponentials.sum(1, keepdim=True).clamp(min=1e-30)
    return exponentials, row_sum, offset


@fuse_kernel
def scale_rows(x: Tensor, factors: Tensor) -> Tensor:
    return (x * factors).to(x.dtype)
