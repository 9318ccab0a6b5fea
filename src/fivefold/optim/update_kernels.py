"""Shared parts of the optimizers' fused kernels. A kernel scales the gradient, updates, and writes the 16-bit copy.

Scalars that change arrive in a tensor, so a schedule causes no recompilation. For bf16 moments the operands are
matrices, and a kernel's last three arguments are the keys of their stochastic rounding.
"""

import torch
from torch import Tensor

from fivefold.optim.stochastic_rounding import round_stochastically


def store_weights(master: Tensor, working: Tensor | None, value: Tensor) -> None:
    master.copy_(value)
    if working is not None:
        working.copy_(value)


def store_moment(moment: Tensor, value: Tensor, random_bits: Tensor | None, moment_index: int) -> Tensor:
    """Returns the stored value, in fp32."""
    if random_bits is not None:
        value = round_stochastically(value, random_bits, moment_index)
    moment.copy_(value)
    return value


def advance_moments(
    gradient: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    one_minus_beta1: Tensor,
    one_minus_beta2: Tensor,
    random_bits: Tensor | None,
) -> tuple[Tensor, Tensor]:
    new_exp_avg = exp_avg + (gradient - exp_avg) * one_minus_beta1
    new_exp_avg_sq = exp_avg_sq + (gradient * gradient - exp_avg_sq) * one_minus_beta2
    return store_moment(exp_avg, new_exp_avg, random_bits, 0), store_moment(exp_avg_sq, new_exp_avg_sq, random_bits, 1)


def compute_sum_of_squares(x: Tensor) -> Tensor:
    """Sum the norms of short segments in fp64: one fp32 norm of millions of elements is wrong in the fourth digit."""
    if len(x) <= 2**15:  # the call overhead would exceed the arithmetic
        x_fp64 = x.double()
        return x_fp64.dot(x_fp64)
    aligned_length = len(x) // 1024 * 1024
    segment_groups = (x[:aligned_length].view(-1, 1024), x[None, aligned_length:])
    norms = [torch.linalg.vector_norm(segments.float(), dim=1) for segments in segment_groups]
    return torch.cat(norms).double().square().sum()
