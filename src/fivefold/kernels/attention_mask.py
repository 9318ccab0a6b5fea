"""Attention masks as one range of keys for each query, and the tiles that cover them.

This represents causal masks, sliding windows, padding and packed documents, in memory linear in the sequence length.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fivefold.kernels.tile_sizes import CPU_ATTENTION_TILE, GPU_ATTENTION_TILE, KEY_ALIGNMENT
from fivefold.kernels.uploads import upload_array


class AttentionTile(NamedTuple):
    batch: slice
    queries: slice
    keys: slice
    num_kv_heads: int
    key_center: Tensor
    """[batch * kv_heads * queries * group, 1]: the midpoint of each row's key range, relative to `keys.start`."""
    key_radius: Tensor
    """A row attends to `abs(columns - key_center) < key_radius`: one fp32 comparison instead of two in integers."""
    columns: Tensor
    """[keys]: 0, 1, 2, ..."""
    single_key_rows: Tensor | None
    """Indices into `key_center` of the rows that attend to one key in the full mask. None if there are no such rows."""


@dataclass(eq=False)
class AttentionMask:
    key_start: np.ndarray
    """[batch, queries]: the first key that each query attends to. Non-decreasing along the queries."""
    key_stop: np.ndarray
    """[batch, queries]: the exclusive end of each query's key range. Non-decreasing along the queries."""
    key_count: int
    positions: np.ndarray | None = None
    """Set on a full mask, in which every query attends to at least one key."""
    window: int | None = None
    causal: bool = True
    upload: Callable[["AttentionMask", Callable[["AttentionMask"], np.ndarray]], Tensor] | None = None
    """Under a CUDA graph: uploads a function of this mask, and repeats that for each later batch."""
    key_counts: np.ndarray | None = None
    """[batch, queries], set on a partial mask: the number of keys that each query attends to in the full mask."""
    _tiles: dict[tuple[int, int], list[AttentionTile]] = field(default_factory=dict)
    _ranges: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def from_positions(cls, positions: np.ndarray, window: int | None = None, causal: bool = True) -> "AttentionMask":
        """`positions` [batch, seq] count from 0 in each document."""
        if window is not None and window > positions.max():
            window = None
        index = np.broadcast_to(np.arange(positions.shape[1]), positions.shape)
        previous_key_count = positions if window is None else np.minimum(positions, window - 1)
        key_stop = index + 1
        if not causal:
            document_stops = np.where(np.roll(positions, -1, 1) == 0, key_stop, positions.shape[1])
            key_stop = np.minimum.accumulate(document_stops[:, ::-1], 1)[:, ::-1]
        return cls(index - previous_key_count, key_stop, positions.shape[1], positions, window, causal)

    def select_block(self, queries: np.ndarray, keys: np.ndarray) -> "AttentionMask":
        """The partial mask for the indices `queries` and `keys`. `keys` must be sorted."""
        partial_mask = AttentionMask(
            keys.searchsorted(self.key_start[:, queries]), keys.searchsorted(self.key_stop[:, queries]), len(keys)
        )
        partial_mask.key_counts = self.get_key_counts()[:, queries]
        if upload := self.upload:
            partial_mask.upload = lambda _, produce: upload(
                self, lambda mask: produce(mask.select_block(queries, keys))
            )
        return partial_mask

    def get_key_counts(self) -> np.ndarray:
        return self.key_stop - self.key_start if self.key_counts is None else self.key_counts

    def get_bounds(self) -> np.ndarray:
        return np.array([self.key_start, self.key_stop], np.int32, order="C")

    @functools.cached_property
    def is_unpacked(self) -> bool:
        """Whether each sequence is one document, without a sliding window."""
        return self.positions is not None and self.window is None and bool(self.positions[:, 1:].all())

    def get_key_ranges(self, device: torch.device) -> Tensor:
        """[(start, stop), batch, queries], int32"""
        if "keys" not in self._ranges:
            bounds = (
                self.upload(self, AttentionMask.get_bounds) if self.upload else upload_array(self.get_bounds(), device)
            )
            self._ranges["keys"] = bounds
        return self._ranges["keys"]

    def get_query_ranges(self, device: torch.device) -> Tensor:
        """[(start, stop), batch, keys]: a key's queries form a range, because both bounds are non-decreasing."""
        if "queries" not in self._ranges:
            assert np.diff([self.key_start, self.key_stop]).min(initial=0) >= 0
            bounds = self.get_key_ranges(device).flip(0)
            keys = torch.arange(self.key_count, dtype=torch.int32, device=device).repeat(2, len(self.key_start), 1)
            self._ranges["queries"] = torch.searchsorted(bounds, keys, out_int32=True, right=True)
        return self._ranges["queries"]

    def get_tiles(self, num_kv_heads: int, group_size: int, device: torch.device) -> list[AttentionTile]:
        """Every query that attends to a key is in exactly one tile. Cached, so that all layers share the result."""
        if (num_kv_heads, group_size) not in self._tiles:
            self._tiles[num_kv_heads, group_size] = self._build_tiles(num_kv_heads, group_size, device)
        return self._tiles[num_kv_heads, group_size]

    def _build_tiles(self, num_kv_heads: int, group_size: int, device: torch.device) -> list[AttentionTile]:
        tile_query_count, max_score_count = CPU_ATTENTION_TILE if device.type == "cpu" else GPU_ATTENTION_TILE
        columns = torch.arange(self.key_count, dtype=torch.float32, device=device)
        has_single_key = self.get_key_counts() == 1
        tiles = []
        for query_start in range(0, self.key_start.shape[1], tile_query_count):
            queries = slice(query_start, min(query_start + tile_query_count, self.key_start.shape[1]))
            key_start = self.key_start[:, queries]
            key_stop = self.key_stop[:, queries]
            starts = np.where(key_stop > key_start, key_start, self.key_count).min(1) // KEY_ALIGNMENT * KEY_ALIGNMENT
            stops = np.minimum(
                -(-np.where(key_stop > key_start, key_stop, 0).max(1) // KEY_ALIGNMENT) * KEY_ALIGNMENT, self.key_count
            )
            spans = list(zip(starts.tolist(), stops.tolist(), strict=True))
            # Consecutive sequences with the same key range share one batched matmul.
            for (start, stop), span_group in itertools.groupby(range(len(spans)), spans.__getitem__):
                if stop <= start:
                    continue
                batch_indices = list(span_group)
                max_batch_size = max(
                    1, max_score_count // (num_kv_heads * group_size * tile_query_count * (stop - start))
                )
                for batch_start in batch_indices[::max_batch_size]:
                    batch = slice(batch_start, min(batch_start + max_batch_size, batch_indices[-1] + 1))
                    row_starts = key_start[batch] - start
                    row_stops = key_stop[batch] - start
                    host_intervals = np.stack([row_starts + row_stops - 1, row_stops - row_starts]) / 2
                    intervals = torch.from_numpy(host_intervals.astype(np.float32)).to(device, non_blocking=True)
                    center, radius = (
                        intervals[:, :, None, :, None].repeat(1, 1, num_kv_heads, 1, group_size).view(2, -1, 1)
                    )
                    keys = slice(start, stop)
                    single_key_rows = _get_row_indices(has_single_key[batch, queries], num_kv_heads, group_size, device)
                    tiles.append(
                        AttentionTile(
                            batch, queries, keys, num_kv_heads, center, radius, columns[: stop - start], single_key_rows
                        )
                    )
        return tiles


def _get_row_indices(selected: np.ndarray, num_kv_heads: int, group_size: int, device: torch.device) -> Tensor | None:
    """The indices, in a tile's [batch * kv_heads * queries * group] rows, of the `selected` [batch, queries]."""
    if not selected.any():
        return None
    selected_rows = selected[:, None].repeat(num_kv_heads, 1).repeat(group_size, 2)
    return torch.from_numpy(np.flatnonzero(selected_rows)).to(device, non_blocking=True)
