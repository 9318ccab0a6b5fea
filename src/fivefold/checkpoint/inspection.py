"""Verifies and compares checkpoints of any format."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fivefold.checkpoint import tensor_ops
from fivefold.checkpoint.detection import open_checkpoint
from fivefold.checkpoint.formats.native import NativeCheckpoint
from fivefold.checkpoint.run_directory import find_run_directory
from fivefold.checkpoint.storage_path import CorruptCheckpointError, StoragePath
from fivefold.checkpoint.store import CheckpointStore
from fivefold.checkpoint.view import Checkpoint, ProgressFactory, ignore_progress
from fivefold.utils.errors import UserError


def verify_checkpoints(path: str, start_progress: ProgressFactory = ignore_progress) -> Iterator[Checkpoint]:
    """Yields the checkpoint at `path`, or each of a run's, once verified. Raises at the end if any is corrupt."""
    paths = [path]
    errors = []
    if output := find_run_directory(StoragePath.from_url(path)):
        store = CheckpointStore(str(output))
        paths = [str(store.get_step_directory(step)) for step in store.list_steps()] or paths
    for checkpoint_path in paths:
        try:
            location = StoragePath.from_url(checkpoint_path)
            checkpoint = NativeCheckpoint(location) if checkpoint_path != path else open_checkpoint(checkpoint_path)
            total_bytes = tensor_ops.get_total_byte_count(checkpoint.tensors)
            report_progress = start_progress(f"Checking {location.name}", total_bytes)
            if isinstance(checkpoint, NativeCheckpoint):
                checkpoint.verify(report_progress)
            else:
                checkpoint.verify()
                report_progress(total_bytes)
        except CorruptCheckpointError as error:
            errors.append(str(error))
        else:
            yield checkpoint
    if errors:
        raise UserError("\n".join(errors))


class TensorDifference(NamedTuple):
    key: str
    description: str


def diff_checkpoints(
    a: Checkpoint, b: Checkpoint, *, weights_only: bool = False, start_progress: ProgressFactory = ignore_progress
) -> list[TensorDifference]:
    """Compares values exactly, regardless of dtype: bf16 weights equal their fp32 copy, and NaN equals NaN."""
    key_prefixes = ("param/", "buffer/") if weights_only else ("",)
    keys = [key for key in a.tensors | b.tensors if key.startswith(key_prefixes)]
    total_bytes = sum(tensor_ops.get_byte_count(a.tensors[key]) for key in keys if key in a.tensors)
    report_progress = start_progress("Comparing", total_bytes)
    differences = []
    steps = a.metadata.step, b.metadata.step
    if all(steps) and steps[0] != steps[1] and not weights_only:  # step 0 means unknown
        differences.append(TensorDifference("step", "{} and {}".format(*steps)))
    for key in keys:
        if key not in a.tensors or key not in b.tensors:
            description = f"only in {(a if key in a.tensors else b).path}"
        elif a.tensors[key].shape != b.tensors[key].shape:
            description = f"shapes {list(a.tensors[key].shape)} and {list(b.tensors[key].shape)}"
        else:
            description = _describe_difference(a.read(key), b.read(key))
        if description:
            differences.append(TensorDifference(key, description))
        if key in a.tensors:
            report_progress(tensor_ops.get_byte_count(a.tensors[key]))
    return differences


def _describe_difference(a: np.ndarray, b: np.ndarray) -> str:
    """Returns "" if the values are equal."""
    a = a.reshape(-1)
    b = b.reshape(-1)
    mismatch_count = 0
    max_difference = 0.0
    squared_error = 0.0
    squared_norm = 0.0
    chunk_size = 1 << 18  # chunked, because the float64 temporaries are several times the size of the tensor
    chunk_starts = range(0, a.size, chunk_size)
    with np.errstate(all="ignore"):
        for start in chunk_starts:
            a_chunk = _upcast_narrow_floats(a[start : start + chunk_size])
            b_chunk = _upcast_narrow_floats(b[start : start + chunk_size])
            is_unequal = a_chunk != b_chunk
            if is_unequal.any():
                is_unequal &= (a_chunk == a_chunk) | (b_chunk == b_chunk)  # NaN equals NaN
                dtype = np.result_type(a_chunk, b_chunk, np.float64)
                differences = np.abs(np.subtract(a_chunk[is_unequal], b_chunk[is_unequal], dtype=dtype))
                mismatch_count += differences.size
                max_difference = float(np.max(differences, initial=max_difference))
                squared_error += float(differences @ differences)
        if not mismatch_count:
            return ""
        for start in chunk_starts:
            squared_norm += float(np.square(np.abs(b[start : start + chunk_size]), dtype=np.float64).sum())
    relative_error = math.sqrt(squared_error / squared_norm) if squared_norm else math.inf
    return (
        f"{mismatch_count:,} of {a.size:,} values differ; largest gap {max_difference:.3g}, "
        f"relative error {relative_error:.3g}"
    )


def _upcast_narrow_floats(array: np.ndarray) -> np.ndarray:
    """Casts floats narrower than 32 bits to fp32, because NumPy cannot promote pairs such as bf16 and fp16."""
    return array.astype(np.float32) if tensor_ops.is_float_dtype(array.dtype) and array.itemsize < 4 else array
