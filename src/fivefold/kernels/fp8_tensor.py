"""Matrices in fp8, and the scaling slots that their casts read and write."""

from typing import NamedTuple

import torch
from torch import Tensor

ALIGNMENT = 16
"""Of the dimension that an fp8 matmul sums over."""
INVERSE_SCALE, SCALE, AMAX, SLOT_SIZE = 0, 1, 2, 4
"""A slot is four fp32 values, since cuBLAS needs a scale's address to be a multiple of 16 bytes."""


def make_slot(scales: Tensor) -> Tensor:
    """[...] -> [..., SLOT_SIZE], with an amax of 0."""
    zeros = torch.zeros_like(scales)
    return torch.stack([1 / scales, scales, zeros, zeros], -1)


class Fp8Target(NamedTuple):
    """How to cast a matrix. The cast multiplies by the slot's scale, and raises its amax to the largest magnitude."""

    slot: Tensor
    dtype: torch.dtype
    row_major: bool
    transposed: bool

    @property
    def inverse_scale(self) -> Tensor:
        """Through `.data`, or autograd would take a write to any slot's amax for a change of this saved tensor."""
        return self.slot.data[INVERSE_SCALE]


class Fp8Tensor(NamedTuple):
    """A matmul needs both operands contiguous along the dimension that it sums over, hence the two layouts."""

    row_major: Tensor | None
    """[rows, columns]"""
    transposed: Tensor | None
    """[columns, rows], with zeros up to a multiple of `ALIGNMENT` rows."""
    inverse_scale: Tensor

    def dequantize(self) -> Tensor:
        if self.row_major is not None:
            return self.row_major.float() * self.inverse_scale
        assert self.transposed is not None
        return self.transposed.float().T * self.inverse_scale

    def has_equal_layouts(self) -> bool:
        if self.row_major is None or self.transposed is None:
            return True
        row_count = len(self.row_major)
        transposed_bytes = self.transposed.view(torch.uint8)
        is_equal = torch.equal(self.row_major.view(torch.uint8).T, transposed_bytes[:, :row_count])
        return is_equal and not transposed_bytes[:, row_count:].any()


Operand = Tensor | Fp8Tensor
