"""Commits an engine's checkpoint to a directory that may hold checkpoints of the same step or of later ones.

Those move to superseded/ only after the new checkpoint is complete, so a failed save changes nothing.
"""

from collections.abc import Callable
from typing import NamedTuple

from fivefold.checkpoint import CheckpointMetadata, CheckpointStore
from fivefold.checkpoint.storage_path import StoragePath
from fivefold.engine.output_directory import read_metadata

_STAGING_DIRECTORY = ".fivefold-staging"


class SavePlan(NamedTuple):
    is_staged: bool
    """The step exists already, so the ranks write to the staging directory."""
    other_run_steps: list[int]
    """Checkpoints that this run did not write, and never deletes."""


class CheckpointReplacement:
    """Only rank 0 calls `prepare` and `commit`, while it holds the lock on `directory`."""

    def __init__(self, store: CheckpointStore, directory: str, step: int) -> None:
        self._store = store
        self._step = step
        self._directory = StoragePath.from_url(directory)
        self._staging_directory = self._directory / _STAGING_DIRECTORY
        self._staging_store = CheckpointStore(f"{directory.rstrip('/')}/{_STAGING_DIRECTORY}")

    def prepare(self, is_own: Callable[[CheckpointMetadata], bool]) -> SavePlan:
        steps = self._store.list_steps()
        self._store.supersede_after(max(steps, default=0))  # only clears what interrupted saves left
        self._staging_directory.remove()
        stored_metadata = {step: read_metadata(self._store, step) for step in steps}
        foreign_steps = [step for step, metadata in stored_metadata.items() if not (metadata and is_own(metadata))]
        return SavePlan(self._step in steps, foreign_steps)

    def get_target_store(self, plan: SavePlan) -> CheckpointStore:
        return self._staging_store if plan.is_staged else self._store

    def commit(self, plan: SavePlan, deletes_superseded: bool) -> None:
        superseded_directory = self._directory / "superseded"
        earlier_names = set(superseded_directory.list_names())
        self._store.supersede_after(self._step - 1 if plan.is_staged else self._step)
        if plan.is_staged:
            final_directory = self._store.get_step_directory(self._step)
            self._staging_store.get_step_directory(self._step).rename(final_directory)
            final_directory.parent.sync_directory()
            self._staging_directory.remove()
        if not deletes_superseded:
            return
        foreign_names = {self._store.get_step_directory(step).name for step in plan.other_run_steps}
        moved_names = set(superseded_directory.list_names()) - earlier_names
        own_names = {name for name in moved_names if name.partition(".")[0] not in foreign_names}
        for name in own_names:
            (superseded_directory / name).remove()
        if own_names and not superseded_directory.list_names():
            superseded_directory.remove()
