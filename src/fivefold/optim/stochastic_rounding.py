"""Stochastic rounding of fp32 moments to bf16, with random bits that do not depend on the layout.

An element's 32 bits are a hash of the sum of three keys: of the seed and the update count; of its row, which is a hash
of the tensor's name plus the row's offset in the stored tensor; and its column's offset. Each moment takes 16 of them.
"""

import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fivefold.kernels.dropout import hash_int32
from fivefold.models.common.parameter_spec import ParameterSpec


class RowFormat(NamedTuple):
    """Adjacent blocks with the same format are one matrix to an update kernel."""

    width: int
    column_stride: int
    """In the stored tensor."""


def hash_to_int32(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=4).digest(), "little", signed=True)


def _get_strides(spec: ParameterSpec) -> tuple[int, int]:
    stored_width = math.prod(spec.full_shape[1:])
    return (1, stored_width) if spec.is_transposed else (stored_width, 1)


def get_row_format(spec: ParameterSpec) -> RowFormat:
    """A block of one column, such as a vector, counts as one row."""
    row_stride, column_stride = _get_strides(spec)
    if len(spec.columns) == 1:
        return RowFormat(len(spec.rows), row_stride)
    return RowFormat(len(spec.columns), column_stride)


def make_row_keys(specs: Sequence[ParameterSpec], device: torch.device) -> Tensor:
    """int32, [rows, 1], for blocks of one format laid end to end."""
    keys = []
    for spec in specs:
        row_stride, column_stride = _get_strides(spec)
        row_count = spec.numel // get_row_format(spec).width
        first_key = hash_to_int32(spec.name) + spec.rows.start * row_stride + spec.columns.start * column_stride
        keys.append(first_key + np.arange(row_count, dtype=np.int64) * row_stride)
    return torch.from_numpy(np.concatenate(keys).astype(np.int32)[:, None]).to(device)


def make_column_keys(row_format: RowFormat, device: torch.device) -> Tensor:
    """int32, [width]."""
    offsets = np.arange(row_format.width, dtype=np.int64) * row_format.column_stride
    return torch.from_numpy(offsets.astype(np.int32)).to(device)


def generate_random_bits(row_keys: Tensor | None, column_keys: Tensor | None, step_key: Tensor | None) -> Tensor | None:
    if row_keys is None or column_keys is None or step_key is None:
        return None
    return hash_int32(row_keys + step_key + column_keys)


def round_stochastically(x: Tensor, random_bits: Tensor, moment_index: int) -> Tensor:
    """fp32 values that bf16 holds exactly, and whose expectation is `x`."""
    noise = (random_bits >> (16 * moment_index)) & 0xFFFF
    rounded = ((x.view(torch.int32) + noise) & -0x10000).view(torch.float32)
    return torch.where(x != x, x, rounded)  # the carry could turn a NaN into a zero
