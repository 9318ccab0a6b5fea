"""A histogram of floating-point values truncated to 8 mantissa bits, so a bin is 0.39% wide at any magnitude.

The bin index is a right shift of the value's bit pattern, which needs no sort and no logarithm. Counts are additive, so
the result does not depend on how the values were split over calls or ranks. Only non-empty bins are stored.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from fivefold.distributed.name_order import all_gather_names

_TRUNCATED_BIT_COUNT = 44  # of fp64's 52 bits of mantissa. The remaining 20 bits, sign included, are the bin index
_BIN_COUNT = 2 ** (64 - _TRUNCATED_BIT_COUNT)
_BIT_LAYOUTS = {
    torch.bfloat16: (torch.int16, 0),
    torch.float16: (torch.int16, 0),
    torch.float32: (torch.int32, 15),
    torch.float64: (torch.int64, _TRUNCATED_BIT_COUNT),
}
"""For each dtype: the integer dtype of the same size, and the number of low bits to truncate."""
_MAX_SORTED_ELEMENTS = 2**15  # up to this size, sorting is faster than zeroing a dense histogram
_MAX_ALL_REDUCE_ELEMENTS = 2**22


def _make_empty_array() -> np.ndarray:
    return np.zeros(0, np.int64)


@dataclass
class QuantileSketch:
    bins: np.ndarray = field(default_factory=_make_empty_array)
    counts: np.ndarray = field(default_factory=_make_empty_array)

    def add(self, x: Tensor) -> None:
        for chunk in iterate_chunks(x.detach()):
            self.add_values(*_count_truncated_values(chunk.flatten()))

    def add_values(self, values: np.ndarray, counts: np.ndarray) -> None:
        bins = (values.view(np.uint64) >> np.uint64(_TRUNCATED_BIT_COUNT)).view(np.int64)
        if not len(self.bins) and (bins[1:] > bins[:-1]).all():
            self.bins = bins
            self.counts = counts
            return
        bins = np.concatenate([self.bins, bins])
        order = bins.argsort(kind="stable")  # fast on already sorted runs
        starts = np.flatnonzero(np.diff(bins[order], prepend=-1))
        sorted_counts = np.append(self.counts, counts)[order]
        self.bins = bins[order[starts]]
        self.counts = np.add.reduceat(sorted_counts, starts)

    @property
    def bin_values(self) -> np.ndarray:
        """The edge of each bin that is closer to zero."""
        return (self.bins << _TRUNCATED_BIT_COUNT).view(np.float64)

    @property
    def non_finite_count(self) -> int:
        return int(self.counts[~np.isfinite(self.bin_values)].sum())

    def compute_quantiles(self, levels: Sequence[float], power: int | None = None) -> dict[float, float]:
        """Returns the value at index floor(level x (n - 1)) of the n sorted finite values, or of |value|^power."""
        values = self.bin_values
        is_finite = np.isfinite(values)
        values = values[is_finite] if power is None else np.abs(values[is_finite])
        if not len(values):
            return dict.fromkeys(levels, math.nan)
        order = values.argsort(kind="stable")
        cumulative_counts = self.counts[is_finite][order].cumsum()
        last_index = int(cumulative_counts[-1]) - 1
        sorted_bin_indices = cumulative_counts.searchsorted([int(level * last_index) for level in levels], "right")
        quantiles = values[order[sorted_bin_indices]].tolist()
        # math.prod overflows to inf where ** would raise, and adding 0.0 turns -0.0 into 0.0.
        return {level: math.prod([value] * (power or 1)) + 0.0 for level, value in zip(levels, quantiles, strict=True)}


def iterate_chunks(x: Tensor, keeps_rows: bool = False) -> Iterator[Tensor]:
    """Yields views that partition `x`, each small enough to copy cheaply with any strides."""
    max_elements = 2**19 if x.is_cpu else 2**25
    if x.numel() <= max_elements or (keeps_rows and x.dim() == 1):
        if x.numel():
            yield x
    elif x[0].numel() <= max_elements:
        yield from x.split(max_elements // x[0].numel())
    else:
        for row in x:
            yield from iterate_chunks(row, keeps_rows)


def _count_truncated_values(x: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct truncated values, in fp64, and the count of each."""
    is_small = len(x) <= _MAX_SORTED_ELEMENTS
    keeps_dtype = x.dtype == torch.float64 or (x.dtype in _BIT_LAYOUTS and not is_small)
    if not keeps_dtype:
        x = x.float()
    integer_dtype, shift = _BIT_LAYOUTS[x.dtype]
    if is_small:
        values = x.numpy(force=True)
        keys, counts = np.unique(values.view(f"u{x.itemsize}") >> shift, return_counts=True)
        with np.errstate(invalid="ignore"):  # converting a signaling NaN to fp64 raises the invalid flag
            return (keys << shift).view(values.dtype).astype(np.float64), counts
    offset = 2 ** (8 * x.itemsize - shift - 1)  # makes the signed keys non-negative
    signed_keys = x.view(integer_dtype) >> shift if shift else x.view(integer_dtype).int()
    histogram = torch.bincount(signed_keys.add_(offset)).cpu().numpy()
    used_keys = np.flatnonzero(histogram != 0)
    bit_patterns = torch.from_numpy(used_keys - offset).to(integer_dtype) << shift
    return bit_patterns.view(x.dtype).double().numpy(), histogram[used_keys]


def all_reduce_sketches(
    local_sketches: Mapping[tuple[str, str], QuantileSketch], group: dist.ProcessGroup | None
) -> dict[tuple[str, str], QuantileSketch]:
    """Sums the sketches over `group`, whose ranks may hold different names. Traffic does not grow with its size."""
    if group is None:
        return dict(local_sketches)
    device = "cpu" if "gloo" in dist.get_backend(group) else torch.accelerator.current_accelerator()

    def all_reduce_array(array: np.ndarray, operation: dist.ReduceOp.RedOpType) -> np.ndarray:
        tensor = torch.from_numpy(array).to(device)
        dist.all_reduce(tensor, operation, group)
        return tensor.cpu().numpy()

    names = all_gather_names(local_sketches, group)
    is_bin_used = np.zeros(_BIN_COUNT, np.uint8)
    for sketch in local_sketches.values():
        is_bin_used[sketch.bins] = 1
    bins = np.flatnonzero(all_reduce_array(is_bin_used, dist.ReduceOp.MAX))
    names_per_chunk = _MAX_ALL_REDUCE_ELEMENTS // (len(bins) + 1)
    global_sketches = {}
    for start in range(0, len(names), names_per_chunk):
        chunk_names = names[start : start + names_per_chunk]
        counts = np.zeros((len(chunk_names), len(bins)), np.int64)
        for name, row in zip(chunk_names, counts, strict=True):
            sketch = local_sketches.get(name, QuantileSketch())
            row[bins.searchsorted(sketch.bins)] = sketch.counts
        for name, row in zip(chunk_names, all_reduce_array(counts, dist.ReduceOp.SUM), strict=True):
            global_sketches[name] = QuantileSketch(bins[row > 0], row[row > 0])
    return global_sketches
