"""Chooses a few padded lengths from the data, to limit the number of shapes that a compiler sees."""

import bisect
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from fivefold.utils.errors import UserError

BUCKET_ALIGNMENT = 64


@dataclass(frozen=True)
class Buckets:
    lengths: tuple[int, ...]
    """In ascending order."""

    @classmethod
    def choose(cls, lengths: Iterable[int], batch_size: int = 1, longest: int = 0, most: int = 4) -> "Buckets":
        """Choose up to `most` multiples of 64 that minimize the expected padding of a random batch.

        A batch is padded to the bucket of its longest row. If `lengths` is only a sample, set `longest` to the
        maximum possible row length.
        """
        aligned_lengths = -(-np.fromiter(lengths, np.int64).clip(min=1) // BUCKET_ALIGNMENT)
        if not len(aligned_lengths) or batch_size < 1 or most < 1:
            raise UserError("buckets need at least one length, and a batch_size and a `most` of at least 1")
        sizes = np.unique([0, *aligned_lengths, max(aligned_lengths.max(), -(-longest // BUCKET_ALIGNMENT))])
        # For each size, the fraction of batches whose longest row fits in it.
        batch_fractions = (
            np.searchsorted(np.sort(aligned_lengths), sizes, "right") / len(aligned_lengths)
        ) ** batch_size
        # [previous bucket, next bucket]: the expected length of the batches that are padded to the next bucket.
        costs = np.where(np.tri(len(sizes), dtype=bool), np.inf, (batch_fractions - batch_fractions[:, None]) * sizes)
        min_costs = costs[0]
        paths = [[size] for size in sizes]
        for _ in range(most - 1):
            total_costs = min_costs[:, None] + costs
            paths = [
                [*paths[previous], size] if total_costs[previous, index] < min_costs[index] else paths[index]
                for index, (previous, size) in enumerate(zip(total_costs.argmin(0), sizes, strict=True))
            ]
            min_costs = np.minimum(min_costs, total_costs.min(0))
        return cls(tuple(int(size) * BUCKET_ALIGNMENT for size in paths[-1]))

    def find_bucket(self, length: int) -> int:
        if length > self.lengths[-1]:
            raise UserError(f"a length of {length} does not fit the largest bucket, {self.lengths[-1]}")
        return self.lengths[bisect.bisect_left(self.lengths, length)]

    def pad(self, x: Tensor, value: float = 0, rows: int | None = None) -> Tensor:
        """Pad [batch, length, ...] to [rows, bucket length, ...]. Set `rows` to pad a smaller final batch."""
        if rows is not None and rows < len(x):
            raise UserError(f"a batch of {len(x)} does not fit in {rows} rows")
        padding = 0, self.find_bucket(x.shape[1]) - x.shape[1], 0, (rows or len(x)) - len(x)
        return F.pad(x, (0, 0) * (x.ndim - 2) + padding, value=value)
