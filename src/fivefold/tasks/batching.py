"""Partitions a global batch among the data-parallel ranks and their micro-batches."""

import bisect
import math
from collections.abc import Callable

import numpy as np

from fivefold.data import IGNORE_INDEX, SequenceRows
from fivefold.distributed.layout import ParallelLayout, get_partition_range
from fivefold.kernels.tile_sizes import get_token_alignment
from fivefold.models.common.inputs import Batch


def build_micro_batches(
    read_rows: Callable[[np.ndarray], SequenceRows],
    sequences: range,
    layout: ParallelLayout,
    dp_index: int,
    micro_size: int,
    all_reduce_max: Callable[[int], int] | None = None,
    on_cpu: bool = True,
) -> list[Batch]:
    """Every rank gets the same number of micro-batches, since each runs collectives. Some may be all padding.

    With `all_reduce_max`, short rows are grouped up to the token count of `micro_size` full-length rows.
    """
    micro_batch_count = -(-len(get_partition_range(len(sequences), layout.dp, 0)) // micro_size)
    local_range = get_partition_range(len(sequences), layout.dp, dp_index)
    sequence_indices = np.arange(sequences.start + local_range.start, sequences.start + local_range.stop)
    rows = read_rows(sequence_indices)
    row_indices = np.arange(len(local_range))
    groups = np.array_split(row_indices, micro_batch_count)
    if all_reduce_max:
        max_capacity = micro_size * rows.input_ids.shape[1]
        group_count = all_reduce_max(len(_find_group_starts(rows.lengths, max_capacity)) + 1)
        if group_count < micro_batch_count:

            def is_sufficient(token_capacity: int) -> bool:
                return len(_find_group_starts(rows.lengths, token_capacity)) < group_count

            # The smallest sufficient capacity balances the token counts of the groups.
            min_capacity = int(rows.lengths.max(initial=1))
            capacity = bisect.bisect(range(max_capacity), False, min_capacity, key=is_sufficient)
            group_starts = _find_group_starts(rows.lengths, capacity)
            empty_group_starts = [len(local_range)] * (group_count - 1 - len(group_starts))
            groups = np.split(row_indices, (group_starts + empty_group_starts)[: group_count - 1])
    length_multiple = layout.tp * (2 * layout.cp if layout.cp > 1 else 1)
    return [collate_rows(rows.select_rows(group), sequence_indices[group], length_multiple, on_cpu) for group in groups]


def _find_group_starts(lengths: np.ndarray, token_capacity: int) -> list[int]:
    """Group consecutive rows greedily up to `token_capacity`. Return the start index of each group but the first."""
    group_starts = []
    token_count = 0
    for row_index, length in enumerate(lengths.tolist()):
        if token_count + length > token_capacity:
            group_starts.append(row_index)
            token_count = 0
        token_count += length
    return group_starts


def collate_rows(
    rows: SequenceRows, sequence_indices: np.ndarray, length_multiple: int = 1, on_cpu: bool = True
) -> Batch:
    """Rows without padding keep their shape. Otherwise the non-padding tokens are concatenated into one row."""
    token_sequence_indices, offsets = np.broadcast_arrays(sequence_indices[:, None], np.arange(rows.input_ids.shape[1]))
    arrays = [rows.input_ids, rows.targets, rows.positions, token_sequence_indices, offsets]
    if rows.token_type_ids is not None:
        arrays.append(rows.token_type_ids)
    is_token = offsets < rows.lengths[:, None]
    if is_token.size and is_token.all() and is_token.shape[1] % length_multiple == 0:
        return Batch(*arrays)
    token_count = int(is_token.sum())
    alignment = math.lcm(get_token_alignment(token_count, on_cpu), length_multiple)
    padding_count = max(1, -(-token_count // alignment)) * alignment - token_count
    fill_values = (0, IGNORE_INDEX, 0, -1, 0, 0)
    padded_arrays = []
    for array, fill_value in zip(arrays, fill_values, strict=False):
        padded_arrays.append(np.pad(array[is_token], (0, padding_count), constant_values=fill_value)[None])
    return Batch(*padded_arrays)
