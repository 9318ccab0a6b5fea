"""Divides a bucket into the ranges that one call of an update kernel processes."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fivefold.distributed.bucket import Bucket, LocalSlice
from fivefold.models.common.parameter_spec import ParameterSpec
from fivefold.optim.stochastic_rounding import RowFormat, get_row_format, make_column_keys, make_row_keys


class UpdateChunk(NamedTuple):
    span: slice
    rounding_keys: tuple[Tensor, ...] = ()
    """The row keys and the column keys, if the moments are rounded stochastically."""

    def get_view(self, flat_buffer: Tensor) -> Tensor:
        values = flat_buffer[self.span]
        return values.view(-1, len(self.rounding_keys[1])) if self.rounding_keys else values


class ChunkPlanner:
    def __init__(self, device: torch.device, needs_rounding_keys: bool) -> None:
        self._device = device
        self._needs_rounding_keys = needs_rounding_keys
        self._column_keys: dict[RowFormat, Tensor] = {}

    def plan_chunks[K](
        self, bucket: Bucket, get_key: Callable[[ParameterSpec], K | None], max_length: int | None
    ) -> Iterator[tuple[UpdateChunk, K]]:
        """Covers the trainable blocks whose key is not None. Adjacent blocks with equal keys share chunks."""
        runs: list[tuple[list[LocalSlice], K, RowFormat | None]] = []
        for local_slice in bucket.local_slices:
            if local_slice.spec.is_frozen or (key := get_key(local_slice.spec)) is None:
                continue
            row_format = get_row_format(local_slice.spec) if self._needs_rounding_keys else None
            if runs and runs[-1][1:] == (key, row_format) and runs[-1][0][-1].span.stop == local_slice.span.start:
                runs[-1][0].append(local_slice)
            else:
                runs.append(([local_slice], key, row_format))
        for local_slices, key, _ in runs:
            for chunk in self.split_blocks(local_slices, max_length):
                yield chunk, key

    def split_blocks(self, local_slices: Sequence[LocalSlice], max_length: int | None) -> Iterator[UpdateChunk]:
        """`local_slices` are adjacent. With rounding keys, a chunk consists of one or more complete rows."""
        start = local_slices[0].span.start
        stop = local_slices[-1].span.stop
        length = max_length or stop - start
        if not self._needs_rounding_keys:
            for chunk_start in range(start, stop, length):
                yield UpdateChunk(slice(chunk_start, min(chunk_start + length, stop)))
            return
        row_format = get_row_format(local_slices[0].spec)
        if row_format not in self._column_keys:
            self._column_keys[row_format] = make_column_keys(row_format, self._device)
        row_keys = make_row_keys([local_slice.spec for local_slice in local_slices], self._device)
        for chunk_row_keys in row_keys.split(max(1, length // row_format.width)):
            span = slice(start, start + len(chunk_row_keys) * row_format.width)
            yield UpdateChunk(span, (chunk_row_keys.clone(), self._column_keys[row_format]))  # the clone is aligned
            start = span.stop
