"""Matmuls with one matrix for each group of rows, as a mixture's experts need.

`ends` is int32, on the operands' device: group i is the rows from `ends[i - 1]` up to `ends[i]`. The GPU kernels read
it there, so the host never waits for the router. `scale` is the product of fp8 operands' inverse scales.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fivefold.kernels.matmul import accumulate_into, accumulate_matmul, matmul
from fivefold.kernels.triton_dispatch import replaced_on_cuda, should_use_triton

_EXAMPLE_ENDS = (48, 64, 224)


def multiply_groups(x: Tensor, matrices: Tensor, ends: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """[rows, in] and [groups, in, out] -> [rows, out]"""
    if _has_vendor_kernel(x, matrices):
        return F.grouped_mm(x.contiguous(), matrices, offs=ends)
    return _multiply(x, matrices, ends, scale, dtype)


def accumulate_weight_gradients(
    x: Tensor, dy: Tensor, ends: Tensor, scale: Tensor | None, totals: Tensor, overwrites: bool
) -> None:
    """Adds each group's dy' x to `totals` [groups, out, in]. Groups must be multiples of `EXPERT_ROW_ALIGNMENT`.

    The vendor's kernel cannot add in fp32, so it needs a second pass, and is only the fallback.
    """
    if _has_vendor_kernel(x, totals) and not should_use_triton(x):
        accumulate_into(totals, F.grouped_mm(dy.contiguous().T, x, offs=ends), overwrites)
    else:
        _accumulate_weight_gradients(x, dy, ends, scale, totals, overwrites)


def _has_vendor_kernel(x: Tensor, matrices: Tensor) -> bool:
    """On other GPUs `F.grouped_mm` is a loop that copies `ends` to the host."""
    is_aligned = matrices.shape[1] % 8 == 0 and matrices.shape[2] % 8 == 0
    if not (x.is_cuda and x.dtype == torch.bfloat16 and is_aligned):
        return False
    return torch.cuda.get_device_capability(x.device)[0] in (9, 10)


def _iterate_groups(ends: Tensor) -> Iterator[slice]:
    return itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()]))


def _make_random(like: Tensor, row_count: int) -> Tensor:
    """Its last two dimensions have the memory order of `like`'s."""
    generator = torch.Generator(like.device).manual_seed(like.ndim + like.shape[-1])
    values = torch.randn(row_count, *like.shape[1:], generator=generator, device=like.device)
    return (values if like.stride(-1) == 1 else values.mT.contiguous().mT).to(like.dtype)


def _make_example_groups(ends: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
    return ends.new_tensor(_EXAMPLE_ENDS), None if scale is None else torch.full_like(scale, 0.25)


def _make_multiply_example(x: Tensor, matrices: Tensor, ends: Tensor, scale: Tensor | None, dtype: Any) -> Any:
    operands = _make_random(x, _EXAMPLE_ENDS[-1]), _make_random(matrices, len(_EXAMPLE_ENDS))
    return *operands, *_make_example_groups(ends, scale), dtype


def _make_gradient_example(
    x: Tensor, dy: Tensor, ends: Tensor, scale: Tensor | None, totals: Tensor, overwrites: bool
) -> Any:
    operands = _make_random(x, _EXAMPLE_ENDS[-1]), _make_random(dy, _EXAMPLE_ENDS[-1])
    return *operands, *_make_example_groups(ends, scale), _make_random(totals, len(_EXAMPLE_ENDS)), overwrites


@replaced_on_cuda("grouped_matmul.multiply_groups", (0, 1), _make_multiply_example)
def _multiply(x: Tensor, matrices: Tensor, ends: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    output = x.new_empty((len(x), matrices.shape[2]), dtype=dtype)
    for rows, matrix in zip(_iterate_groups(ends), matrices, strict=True):
        if scale is None:
            matmul(x[rows], matrix, out=output[rows])
        else:
            output[rows] = matmul(x[rows].float(), matrix.float()) * scale
    return output


@replaced_on_cuda("grouped_matmul.accumulate_weight_gradients", (0, 1), _make_gradient_example)
def _accumulate_weight_gradients(
    x: Tensor, dy: Tensor, ends: Tensor, scale: Tensor | None, totals: Tensor, overwrites: bool
) -> Tensor:
    for rows, total in zip(_iterate_groups(ends), totals, strict=True):
        if scale is None:
            accumulate_matmul(total, dy[rows].T, x[rows], overwrites)
        else:
            accumulate_matmul(total, dy[rows].float().T * scale, x[rows].float(), overwrites)
    return totals
