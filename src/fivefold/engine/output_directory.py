"""Exclusive write access to the directories that an engine saves and logs to."""

import gc
import os
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from fivefold.checkpoint import CheckpointMetadata, CheckpointStore
from fivefold.checkpoint.storage_path import CorruptCheckpointError, StoragePath
from fivefold.distributed.module_sharding.module_state import ShardedModuleState
from fivefold.distributed.object_collectives import run_and_sync_errors
from fivefold.utils.errors import UserError

_holders: weakref.WeakValueDictionary[str, "OutputLock"] = weakref.WeakValueDictionary()
"""The engines of this process that hold their `output`, by its canonical path."""


class OutputLock:
    """Locks `output` from the first write until `release`, and any other directory for the duration of a save.

    An engine that only loads takes no lock. Rank 0 holds the lock, and every rank gets its errors.
    """

    def __init__(self, output: str | None, state: ShardedModuleState) -> None:
        self.run_id = uuid.uuid4().hex
        """Saved in each checkpoint and restored by loading it. Pruning spares checkpoints with another value."""
        self._output = output
        self._state = weakref.ref(state)
        self._cpu_world = state.mesh.cpu_world
        self._resources = ExitStack()
        self._store: CheckpointStore | None = None
        self._was_taken_over = False

    @property
    def is_held(self) -> bool:
        return self._store is not None

    def acquire(self) -> CheckpointStore:
        """Locks `output`, unless it is held already. Collective call."""
        assert self._output is not None
        if self._was_taken_over:
            raise UserError(f"a newer engine in this process has taken over the output {self._output}")
        if self._store is None:
            self._store = self._lock_directory(self._output, self._resources)
            _holders[_get_canonical_path(self._output)] = self
        return self._store

    @contextmanager
    def lock_for_save(self, directory: str) -> Iterator[CheckpointStore]:
        """Collective call."""
        if self._output and _get_canonical_path(directory) == _get_canonical_path(self._output):
            yield self.acquire()
            return
        with ExitStack() as resources:
            yield self._lock_directory(directory, resources)

    def call_before_release(self, callback: Callable[[], None]) -> None:
        self._resources.callback(callback)

    def release(self) -> None:
        self._store = None
        self._resources.close()

    def _lock_directory(self, directory: str, resources: ExitStack) -> CheckpointStore:
        store = CheckpointStore(directory)

        def lock_store() -> None:
            self._take_over(directory)
            if self._cpu_world.index != 0:
                return
            with ExitStack() as lock:
                lock.enter_context(store.lock())
                _refuse_trainer_output(store, directory)
                resources.enter_context(lock.pop_all())

        run_and_sync_errors(lock_store, self._cpu_world)
        return store

    def _take_over(self, directory: str) -> None:
        """From an engine of this process that has lost its module, or whose checkpoint this one has loaded."""
        path = _get_canonical_path(directory)
        if path in _holders:
            gc.collect()  # an unreachable engine releases its lock
        holder = _holders.get(path)
        if holder is None or not holder.is_held:
            return
        holder_state = holder._state()
        if holder_state is not None and not holder_state.is_released and holder.run_id != self.run_id:
            raise UserError(
                f"another engine in this process is writing to {directory}. Call its close(), or choose another output"
            )
        holder.release()
        holder._was_taken_over = True


def read_metadata(store: CheckpointStore, step: int) -> CheckpointMetadata | None:
    """None for a damaged checkpoint, and for a directory that another program wrote."""
    try:
        return store.open_step(step).metadata
    except CorruptCheckpointError:
        return None


def _refuse_trainer_output(store: CheckpointStore, directory: str) -> None:
    for step in store.list_steps():
        metadata = read_metadata(store, step)
        if metadata and "experiment" in metadata.trainer_state:
            raise UserError(
                f"{directory} holds a run of `fivefold train`, which could not resume after an engine had written "
                "there. Choose another output directory"
            )


def _get_canonical_path(directory: str) -> str:
    location = StoragePath.from_url(directory)
    return os.path.realpath(location.path) if location.is_local else str(location)
