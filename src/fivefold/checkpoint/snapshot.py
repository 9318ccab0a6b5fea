"""A save in progress: a copy-on-write snapshot of live training state, and the thread that writes it."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from fivefold.checkpoint import tensor_ops
from fivefold.checkpoint.formats.native import ShardChunks
from fivefold.checkpoint.view import Region, TensorInfo


class TensorShard(NamedTuple):
    """One rank's block of a tensor."""

    key: str
    full_shape: tuple[int, ...]
    """The shape of the unsharded tensor."""
    region: Region
    data: Any
    """`np.asarray(data)` gives the block, which may be a view of live state; `data.copy()` gives a detached one."""


class Snapshot:
    """Yields shards of live state to the writer thread. `detach` replaces the unwritten ones with copies.

    The writer reads live memory only while holding the lock, and only to copy one chunk into its buffer. So `detach`
    never blocks on disk I/O, and the hashed bytes are identical to the written bytes.
    """

    def __init__(self, shards: list[TensorShard]) -> None:
        self._descriptors = [(shard.key, tuple(shard.full_shape), shard.region) for shard in shards]
        self._data = [shard.data for shard in shards]
        self._lock = threading.Lock()
        self._is_detached = False

    def detach(self) -> None:
        if self._is_detached:
            return
        # Reverse order, so that the shards that the writer finishes in the meantime are not copied.
        for index in reversed(range(len(self._data))):
            if (data := self._data[index]) is None:
                break
            data_copy = data.copy()
            with self._lock:
                if self._data[index] is not None:
                    self._data[index] = data_copy
        self._is_detached = True

    def drop(self) -> None:
        with self._lock:
            self._data = [None] * len(self._data)

    def __iter__(self) -> Iterator[ShardChunks]:
        buffer = np.empty(tensor_ops.CHUNK_BYTES, np.uint8)
        for index, (key, shape, region) in enumerate(self._descriptors):
            with self._lock:
                self._data[index] = np.asarray(self._data[index])
                shard_info = TensorInfo(self._data[index].shape, self._data[index].dtype)
            region = tensor_ops.resolve_region(region, shape)
            if shard_info.shape != tensor_ops.get_region_shape(region):
                raise ValueError(f"a piece of {key} has shape {shard_info.shape}, but its box is {region}")
            yield ShardChunks(
                key, TensorInfo(shape, shard_info.dtype), region, self._iterate_chunks(index, shard_info, buffer)
            )

    def _iterate_chunks(self, index: int, shard_info: TensorInfo, buffer: np.ndarray) -> Iterator[memoryview]:
        for region in tensor_ops.iterate_chunk_regions(shard_info):
            chunk = np.ndarray(tensor_ops.get_region_shape(region), shard_info.dtype, buffer)
            with self._lock:
                chunk[...] = self._data[index][region]
            yield tensor_ops.get_raw_bytes(chunk)
        with self._lock:
            self._data[index] = None


class PendingSave:
    """A handle to the background write that `CheckpointStore.save` started."""

    def __init__(self, path: str, snapshot: Snapshot, write: Callable[[], None]) -> None:
        self.path = path
        self._snapshot = snapshot
        self._future: Future[None] = Future()
        # A daemon thread, so that a failing job exits without waiting for the receipts of dead ranks.
        threading.Thread(target=self._run, args=[write], name="checkpoint", daemon=True).start()

    def _run(self, write: Callable[[], None]) -> None:
        try:
            write()
        except BaseException as error:
            self._snapshot.drop()
            self._future.set_exception(error)
        else:
            self._future.set_result(None)

    def detach_snapshot(self) -> None:
        """Call before changing the live state. Copies the shards not yet written; raises if the save has failed."""
        self._snapshot.detach()
        if self.is_done():
            self.wait()

    def is_done(self) -> bool:
        return self._future.done()

    def wait(self) -> None:
        """Blocks until this rank's file is durable and, on rank 0, until the commit and pruning are complete."""
        self._future.result()
