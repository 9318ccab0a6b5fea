"""Tensor utilities: dtypes, region arithmetic, and reading a region of an array stored in a file."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ml_dtypes
import numpy as np

from fivefold.checkpoint.storage_path import StoragePath
from fivefold.checkpoint.view import Checkpoint, Region, TensorInfo
from fivefold.utils.errors import UserError

CHUNK_BYTES = 8 << 20
"""Bytes copied, hashed or written at a time: large enough to amortize call overhead, small enough for the cache."""

_SHORT_ROW_BYTES = 128 << 10
"""Rows up to this size are read in full and sliced in memory, which is cheaper than one read per row."""

DTYPES_BY_NAME: dict[str, np.dtype[Any]] = {
    "F64": np.dtype("<f8"),
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "C64": np.dtype("<c8"),
    "BOOL": np.dtype(bool),
    **{f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
}
"""Element types under their safetensors names, which the native format uses too."""

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES_BY_NAME.items()}


def _get_dtype_name(dtype: np.dtype[Any]) -> str:
    if dtype not in _DTYPE_NAMES:
        raise UserError(f"A checkpoint cannot hold tensors of type {dtype}.")
    return _DTYPE_NAMES[dtype]


def serialize_tensor_info(info: TensorInfo) -> dict[str, Any]:
    """A tensor's type and shape as JSON."""
    return {"dtype": _get_dtype_name(info.dtype), "shape": [int(size) for size in info.shape]}


def parse_tensor_info(entry: Mapping[str, Any]) -> TensorInfo:
    if entry["dtype"] not in DTYPES_BY_NAME:
        raise ValueError(f"unsupported element type {entry['dtype']}")
    if not all(isinstance(size, int) and size >= 0 for size in entry["shape"]):
        raise ValueError(f"impossible shape {entry['shape']}")
    return TensorInfo(tuple(entry["shape"]), DTYPES_BY_NAME[entry["dtype"]])


def is_float_dtype(dtype: np.dtype[Any]) -> bool:
    return _get_dtype_name(dtype).startswith(("F", "BF"))


def get_byte_count(info: TensorInfo) -> int:
    return math.prod(info.shape) * info.dtype.itemsize


def get_full_region(shape: Iterable[int]) -> Region:
    return tuple(slice(0, size) for size in shape)


def get_region_shape(region: Region) -> tuple[int, ...]:
    return tuple(axis_slice.stop - axis_slice.start for axis_slice in region)


def resolve_region(region: Region | None, shape: tuple[int, ...]) -> Region:
    """Returns `region` with explicit bounds in every dimension. Raises if it is out of bounds; NumPy would clip it."""
    leading_slices = region or ()
    region = (*leading_slices, *get_full_region(shape)[len(leading_slices) :])
    resolved_slices = []
    for axis_slice, size in zip(region, shape, strict=True):
        start = int(axis_slice.start or 0)
        stop = int(size if axis_slice.stop is None else axis_slice.stop)
        if axis_slice.step not in (None, 1) or not 0 <= start <= stop <= size:
            raise ValueError(f"{region} is not a block of a tensor of shape {shape}")
        resolved_slices.append(slice(start, stop))
    return tuple(resolved_slices)


def get_raw_bytes(array: np.ndarray) -> memoryview:
    """The array's bytes in row-major order: a view if it is contiguous, else a copy."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def iterate_chunk_regions(info: TensorInfo) -> Iterator[Region]:
    """Yields regions of at most CHUNK_BYTES that partition the tensor, in row-major order."""
    if get_byte_count(info) <= CHUNK_BYTES:
        yield get_full_region(info.shape)
        return
    row_info = TensorInfo(info.shape[1:], info.dtype)
    rows_per_chunk = max(CHUNK_BYTES // get_byte_count(row_info), 1)
    for start in range(0, info.shape[0], rows_per_chunk):
        for inner_slices in iterate_chunk_regions(row_info):
            yield (slice(start, min(start + rows_per_chunk, info.shape[0])), *inner_slices)


def read_region(file: StoragePath, offset: int, shape: tuple[int, ...], region: Region, out: np.ndarray) -> None:
    """Fills `out` with `region` of the row-major array of `shape` that is stored at byte `offset` of `file`."""
    if out.size == 0:
        return
    if not shape:
        file.read_into(get_raw_bytes(out), offset)
        return
    row_bytes = math.prod(shape[1:]) * out.itemsize
    offset += region[0].start * row_bytes
    if out.shape[1:] == shape[1:] and out.flags.c_contiguous:
        file.read_into(get_raw_bytes(out), offset)
    elif row_bytes <= (_SHORT_ROW_BYTES if file.is_local else CHUNK_BYTES):
        row_buffer = np.empty((min(CHUNK_BYTES // row_bytes, len(out)), *shape[1:]), out.dtype)
        for start in range(0, len(out), len(row_buffer)):
            rows = row_buffer[: len(out) - start]
            file.read_into(get_raw_bytes(rows), offset + start * row_bytes)
            out[start : start + len(rows)] = rows[(slice(None), *region[1:])]
    else:
        for index in range(len(out)):
            read_region(file, offset + index * row_bytes, shape[1:], region[1:], out[index, ...])


def covers_exactly_once(bounds: np.ndarray, shape: tuple[int, ...]) -> bool:
    """Whether the regions in `bounds`, [region, dimension, (start, stop)], cover each element exactly once.

    A region's indicator function is the signed sum of the orthants at its corners. So the regions sum to the full
    tensor exactly when their corners cancel those of the negated full region. One sort decides this, which is much
    faster than comparing every pair of 512 regions.
    """
    if math.prod(shape) == 0:
        return True
    full_bounds = np.array([(0, size) for size in shape], np.int64).reshape(1, len(shape), 2)
    bounds = np.concatenate([bounds, full_bounds])
    region_signs = np.append(np.ones(len(bounds) - 1), -1)
    grid_shape = [size + 1 for size in shape]
    strides = np.array([math.prod(grid_shape[axis + 1 :]) for axis in range(len(grid_shape))], np.int64)
    corners = list(itertools.product((0, 1), repeat=len(shape)))
    points = np.concatenate([bounds[:, np.arange(len(shape)), np.array(corner, int)] @ strides for corner in corners])
    signs = np.concatenate([region_signs * (-1) ** sum(corner) for corner in corners])
    _, point_ids = np.unique(points, return_inverse=True)
    return not np.bincount(point_ids, signs).any()


def stream_tensors(source: Checkpoint, keys_and_dtypes: Iterable[tuple[str, np.dtype[Any]]]) -> Iterator[np.ndarray]:
    """Yields full tensors, each cast to its dtype. Prefetches the next tensor while the caller uses this one."""

    def load_tensor(key: str, dtype: np.dtype[Any]) -> np.ndarray:
        array = source.read(key)
        try:
            with np.errstate(over="raise"):
                return array.astype(dtype, order="C", copy=False)
        except FloatingPointError:
            raise UserError(f"{key} has values too large for {dtype}. Choose bf16 or fp32.") from None

    with ThreadPoolExecutor(1) as pool:
        next_future = None
        for key, dtype in keys_and_dtypes:
            current_future = next_future
            next_future = pool.submit(load_tensor, key, dtype)
            if current_future:
                yield current_future.result()
        if next_future:
            yield next_future.result()


def get_total_byte_count(tensors: Mapping[str, TensorInfo]) -> int:
    return sum(map(get_byte_count, tensors.values()))
