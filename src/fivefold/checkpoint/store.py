"""The checkpoints of one run: saving from many ranks, committing, pruning, and finding the one to resume from.

Ranks coordinate only through the file system. Each writes its rank file and then a receipt; rank 0 collects the
receipts and commits. On a local disk the files are written to a hidden directory, which is then renamed to step-N.
An object store has no rename, so there the files are written directly to step-N and writing the manifest commits.
"""

import copy
import itertools
import re
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import xxhash

from fivefold.checkpoint.formats import native
from fivefold.checkpoint.formats.native import MANIFEST_FILE, NativeCheckpoint
from fivefold.checkpoint.output_lock import lock_output_directory
from fivefold.checkpoint.snapshot import PendingSave, Snapshot, TensorShard
from fivefold.checkpoint.storage_path import CorruptCheckpointError, StoragePath
from fivefold.checkpoint.view import Checkpoint, CheckpointMetadata
from fivefold.utils.errors import UserError

_STEP_DIRECTORY = re.compile(r"step-(0|[1-9]\d*)")
_TEMPORARY_DIRECTORY = re.compile(r"\.step-(\d+)\.(\w+\.partial|removed)")
_SHARD_FILE = re.compile(r"rank-\d{5,}(-[0-9a-f]{8})?\.(bin|receipt|failed)")


def _is_checkpoint_file(name: str) -> bool:
    return name in (MANIFEST_FILE, native.INDEX_FILE) or name.startswith("asset-") or bool(_SHARD_FILE.fullmatch(name))


class CheckpointStore:
    """`output/checkpoints/step-N/`, where `output` is a local path or an fsspec URL."""

    def __init__(self, output: str) -> None:
        self._output = StoragePath.from_url(output)
        self._root = self._output / "checkpoints"
        self._check_lock: Callable[[], None] = lambda: None

    def get_step_directory(self, step: int) -> StoragePath:
        return self._root / f"step-{step}"

    def _list_step_directories(self) -> list[int]:
        return sorted(int(match[1]) for name in self._root.list_names() if (match := _STEP_DIRECTORY.fullmatch(name)))

    def _is_committed(self, step: int) -> bool:
        """False only for the remains of an interrupted save, which may be deleted."""
        directory = self.get_step_directory(step)
        if directory.is_local:  # created by an atomic rename, so a missing manifest means corruption
            return directory.exists()
        names = directory.list_names()
        return MANIFEST_FILE in names or not all(map(_is_checkpoint_file, names))

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Rank 0 holds this lock for the duration of the run. Raises if another job holds it."""
        with lock_output_directory(self._output) as check_lock:
            self._check_lock = check_lock
            yield

    def list_steps(self) -> list[int]:
        """The committed steps, oldest first."""
        return [step for step in self._list_step_directories() if self._is_committed(step)]

    def open_step(self, step: int) -> Checkpoint:
        """Opens a checkpoint without verifying checksums. For use after rank 0 has verified it."""
        return NativeCheckpoint(self.get_step_directory(step), skips_checksums=True)

    def open_latest(self) -> tuple[Checkpoint | None, list[str]]:
        """Returns the newest checkpoint that passes verification, and a message for each newer one that is skipped."""
        skipped_steps: list[tuple[int, str]] = []
        for name in self._root.list_names():
            if (match := _TEMPORARY_DIRECTORY.fullmatch(name)) and name.endswith(".partial"):
                skipped_steps.append((int(match[1]), f"its save did not finish ({self._root / name})."))
        latest_checkpoint = None
        latest_step = -1
        has_corrupt_checkpoint = False
        for step in reversed(self._list_step_directories()):
            directory = self.get_step_directory(step)
            if not self._is_committed(step):
                skipped_steps.append((step, f"its save did not finish ({directory / MANIFEST_FILE} is missing)."))
                continue
            try:
                checkpoint = NativeCheckpoint(directory)
                checkpoint.verify()
            except CorruptCheckpointError as error:
                skipped_steps.append((step, str(error)))
                has_corrupt_checkpoint = True
            else:
                latest_checkpoint = checkpoint
                latest_step = step
                break
        skipped_steps.sort(reverse=True)
        messages = [
            f"Ignored the checkpoint of step {step}: {reason}" for step, reason in skipped_steps if step > latest_step
        ]
        if latest_checkpoint is None and has_corrupt_checkpoint:
            advice = "Restore one from a backup, or move that directory away to start again."
            raise UserError("\n".join([f"No checkpoint in {self._root} is whole.", *messages, advice]))
        return latest_checkpoint, messages

    def supersede_after(self, after_step: int) -> None:
        """Moves steps after `after_step` to superseded/ and deletes interrupted saves. No rank may be saving."""
        for name in filter(_TEMPORARY_DIRECTORY.fullmatch, self._root.list_names()):
            (self._root / name).remove()
        for step in reversed(self._list_step_directories()):
            if not self._is_committed(step):
                self.get_step_directory(step).remove()
            elif step > after_step:
                self.get_step_directory(step).rename(self._choose_superseded_directory(step))

    def _choose_superseded_directory(self, step: int) -> StoragePath:
        """Returns an unused location in superseded/."""
        parent = self._output / "superseded"
        parent.mkdir()
        names = (f"step-{step}" + (f".{count}" if count else "") for count in itertools.count())
        return next(parent / name for name in names if not (parent / name).exists())

    def save(
        self,
        step: int,
        shards: list[TensorShard],
        *,
        rank: int,
        world_size: int,
        job_token: str,
        metadata: CheckpointMetadata,
        assets: dict[str, bytes],
        keep_count: int,
        timeout_s: float,
        protected_steps: Collection[int] = (),
    ) -> PendingSave:
        """Starts writing this rank's `shards` in a background thread and returns immediately.

        Every rank passes the same `job_token`, which is unique to each start of the job. `metadata`, `assets`,
        `keep_count` and `protected_steps` (steps that are never pruned) are read only on rank 0.
        """
        final_directory = self.get_step_directory(step)
        tag = xxhash.xxh32_hexdigest(job_token.encode())
        directory = self._root / f".step-{step}.{tag}.partial" if final_directory.is_local else final_directory
        rank_files = _RankFiles(directory, tag, world_size)
        snapshot = Snapshot(shards)
        if rank == 0:  # the trainer keeps mutating the originals during the write
            metadata = copy.deepcopy(metadata)
            assets = dict(assets)
            protected_steps = set(protected_steps)

        def write_checkpoint() -> None:
            if self._is_committed(step):
                raise UserError(
                    f"Cannot save {final_directory}: it exists already, and a checkpoint is never overwritten."
                )
            try:
                rank_files.write(rank, snapshot)
                if rank != 0:
                    return
                receipts = rank_files.collect_receipts(timeout_s)
                self._check_lock()
                native.write_manifest(directory, receipts, metadata, assets, durable=True)
            except Exception:
                with suppress(UserError):
                    if rank == 0 and not self._is_committed(step):
                        rank_files.discard()
                raise
            if directory != final_directory:
                directory.sync_directory()
                directory.rename(final_directory)
                self._root.sync_directory()
                self._output.sync_directory()
            self._prune(step, keep_count, protected_steps)

        return PendingSave(str(final_directory), snapshot, write_checkpoint)

    def _prune(self, newest_step: int, keep_count: int, protected_steps: Collection[int]) -> None:
        """Runs only after `newest_step` is durable and never deletes it, so a valid checkpoint always remains."""
        older_steps = [step for step in reversed(self.list_steps()) if step < newest_step and self._has_shards(step)]
        for step in older_steps[max(keep_count - 1, 0) :]:
            if step not in protected_steps:
                self._delete(step)

    def _has_shards(self, step: int) -> bool:
        """False for another program's step-N directory."""
        return any(map(_SHARD_FILE.fullmatch, self.get_step_directory(step).list_names()))

    def _delete(self, step: int) -> None:
        """Deletes a checkpoint. Files that were added to its directory move to superseded/."""
        directory = self.get_step_directory(step)
        added_names = [name for name in directory.list_names() if not _is_checkpoint_file(name)]
        if added_names and not directory.is_symlink():
            superseded_directory = self._choose_superseded_directory(step)
            superseded_directory.mkdir()
            for name in added_names:
                (directory / name).rename(superseded_directory / name)
        # Uncommit in one operation first, so that an interrupted deletion does not look like a corrupt checkpoint.
        if directory.is_local:
            removed_directory = self._root / f".step-{step}.removed"
            removed_directory.remove()
            directory.rename(removed_directory)
            removed_directory.remove()
        else:
            (directory / MANIFEST_FILE).remove()
            directory.remove()


class _RankFiles:
    """The ranks' files for one save. `tag` in their names distinguishes them from those of an interrupted save."""

    def __init__(self, directory: StoragePath, tag: str, world_size: int) -> None:
        self._directory = directory
        self._tag = tag
        self._world_size = world_size

    def _get_path(self, rank: int, extension: str) -> StoragePath:
        return self._directory / f"rank-{rank:05d}-{self._tag}.{extension}"

    def write(self, rank: int, snapshot: Snapshot) -> None:
        rank_file = self._get_path(rank, "bin")
        try:
            self._directory.mkdir()
            receipt = native.write_rank_file(rank_file, snapshot, durable=True)
            self._get_path(rank, "receipt").write_atomically(receipt)
        except Exception as error:
            with suppress(UserError):
                rank_file.remove()  # First, so that a full disk has room for the message.
                self._get_path(rank, "failed").write_bytes(str(error).encode())
            raise

    def discard(self) -> None:
        """Deletes the rank files. Keeps the directory, or ranks still writing would report its absence as the cause."""
        for rank in range(self._world_size):
            self._get_path(rank, "bin").remove()

    def collect_receipts(self, timeout_s: float) -> list[bytes]:
        """Waits up to `timeout_s` for every rank's receipt, then reads and deletes the receipt files."""
        receipt_files = [self._get_path(rank, "receipt") for rank in range(self._world_size)]
        ranks_by_failure_file = {self._get_path(rank, "failed").name: rank for rank in range(self._world_size)}
        deadline = time.monotonic() + timeout_s
        poll_interval_s = 0.002
        while True:
            names = set(self._directory.list_names())
            for name in sorted(names & ranks_by_failure_file.keys()):
                reason = (self._directory / name).read_bytes().decode(errors="replace")
                reason = reason or f"Cannot write {self._get_path(ranks_by_failure_file[name], 'bin')}."
                raise UserError(
                    f"Rank {ranks_by_failure_file[name]} could not save its part of the checkpoint. {reason}"
                )
            missing_ranks = [rank for rank, file in enumerate(receipt_files) if file.name not in names]
            if not missing_ranks:
                break
            if time.monotonic() > deadline:
                raise UserError(
                    f"{self._get_path(missing_ranks[0], 'bin')} was not finished after {timeout_s:g} s: "
                    f"{len(missing_ranks)} of {self._world_size} ranks are missing, first rank {missing_ranks[0]}. "
                    "If no rank has died, check that `output` is on storage shared by all hosts."
                )
            time.sleep(poll_interval_s)
            poll_interval_s = min(poll_interval_s * 1.5, 0.1 if self._directory.is_local else 1.0)

        def read_and_remove(file: StoragePath) -> bytes:
            data = file.read_bytes()
            file.remove()
            return data

        # Threads hide the per-file latency of network storage.
        with ThreadPoolExecutor(16) as pool:
            return list(pool.map(read_and_remove, receipt_files))
