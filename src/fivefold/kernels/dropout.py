"""Counter-based dropout: whether an element is kept is a hash of its row's key and its column's key.

Keys come from the seed and global positions, so every layout drops the same elements, and no mask is stored.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class DropoutSpec(NamedTuple):
    rate: float
    row_keys: Tensor
    """int32 keys: [tokens], or [batch, seq, heads] for attention's queries."""
    column_keys: Tensor
    """int32 keys: [hidden_size], or [seq] for attention's keys."""


def hash_int32(x: Tensor) -> Tensor:
    """A bijection of int32 in which every input bit affects every output bit (MurmurHash3's finaliser)."""
    x = (x ^ ((x >> 16) & 0xFFFF)) * -0x7A143595
    x = (x ^ ((x >> 13) & 0x7FFFF)) * -0x3D4D51CB
    return x ^ ((x >> 16) & 0xFFFF)


def get_keep_threshold(rate: float) -> int:
    return int(rate * 2**32) - 2**31


def compute_keep_mask(rate: float, row_keys: Tensor, column_keys: Tensor) -> Tensor:
    return hash_int32(row_keys + column_keys) >= get_keep_threshold(rate)


def apply_dropout(x: Tensor, rate: float, row_keys: Tensor | None, column_keys: Tensor | None) -> Tensor:
    """The keys must broadcast against `x`. This is its own backward pass."""
    if row_keys is None or column_keys is None:
        return x
    return torch.where(compute_keep_mask(rate, row_keys, column_keys), x * (1 / (1 - rate)), 0.0)
