"""`ParameterSpec`: the region of a Hugging Face tensor that a parameter holds, its sharding and its replication.

Initialization, gradient reduction, clipping, Muon and checkpoints are all derived from these specs.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

TensorParallelSplit = Literal["rows", "columns", "kv_heads", "vocabulary"]


@dataclass(frozen=True)
class ParameterSpec:
    """A block of one named tensor. Rows and columns are as the model uses them: [out, in], and [n, 1] for a vector."""

    name: str
    full_shape: tuple[int, ...]
    """The shape of the unsharded tensor, as stored."""
    rows: range
    columns: range
    is_transposed: bool = False
    init_mean: float = 0.0
    init_std: float = 0.0
    """With `init_mean`, the normal distribution of the initial values."""
    tp_split: TensorParallelSplit | None = None
    """How tensor parallelism shards the tensor."""
    expert_index: int | None = None
    is_hidden_matrix: bool = False
    is_frozen: bool = False
    replica_axes: tuple[str, ...] = ()
    """The mesh axes, other than the data-parallel ones, along which this block is replicated."""

    @property
    def numel(self) -> int:
        return len(self.rows) * len(self.columns)

    @property
    def has_weight_decay(self) -> bool:
        return len(self.full_shape) > 1

    @property
    def region(self) -> tuple[slice, ...]:
        """The slices that select this block from the stored tensor."""
        slices = slice(self.rows.start, self.rows.stop), slice(self.columns.start, self.columns.stop)
        return slices[::-1] if self.is_transposed else slices[: len(self.full_shape)]

    def iterate_regions(self, start: int, stop: int) -> Iterator[tuple[int, "ParameterSpec"]]:
        """Split the row-major elements [`start`, `stop`) into up to three blocks. Yield each with its start offset."""
        column_count = len(self.columns)
        while start < stop:
            row, column = divmod(start, column_count)
            full_row_count = (stop - start) // column_count if column == 0 else 0
            columns = self.columns if full_row_count else self.columns[column : column + stop - start]
            block = replace(self, rows=self.rows[row : row + max(full_row_count, 1)], columns=columns)
            yield start, block
            start += block.numel
