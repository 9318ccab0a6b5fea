"""A run's rollbacks, stored in rollbacks.json because the target checkpoint of a rollback predates it."""

import json

from fivefold.checkpoint import CheckpointStore
from fivefold.checkpoint.format_version import check_format_version
from fivefold.checkpoint.storage_path import CorruptCheckpointError, StoragePath
from fivefold.distributed.process_group import DistributedContext
from fivefold.monitor.rollback_policy import ROLLBACK_SCHEMA, Rollback, get_batch_number, plan_rollback
from fivefold.training.resume import ResumeState
from fivefold.utils.errors import UserError
from fivefold.utils.logging_utils import get_logger
from fivefold.utils.redaction import redact_values

logger = get_logger(__name__)

_FORMAT_VERSION = 1


class RollbackHistory:
    """Construction, choosing and recording are collective calls. Rank 0 reads the files and broadcasts the result."""

    def __init__(
        self, store: CheckpointStore, distributed_context: DistributedContext, resume_state: ResumeState
    ) -> None:
        self._store = store
        self._distributed_context = distributed_context
        self._resume_state = resume_state
        self._config = resume_state.worker.job.config
        self._file = StoragePath.from_url(self._config.output or "") / "rollbacks.json"
        self.entries: list[Rollback] = distributed_context.broadcast_object(self._read_entries)
        self._inherited_entries = [Rollback(*entry) for entry in resume_state.init_from.get("rollbacks", [])]

    def get_batch_number(self, step: int) -> int:
        return get_batch_number(step, [*self._inherited_entries, *self.entries])

    def _read_entries(self) -> list[Rollback]:
        checkpoint_entries = [Rollback(*entry) for entry in self._resume_state.trainer_state.get("rollbacks", [])]
        if not self._file.exists():
            return checkpoint_entries
        with self._file.wrap_parse_errors():
            stored = self._file.read_json()
            check_format_version(self._file, stored["version"], _FORMAT_VERSION)
            # An attempt that never saved a checkpoint may have had other settings.
            if redact_values(stored["experiment"]) != self._resume_state.experiment:
                return checkpoint_entries
            file_entries = [ROLLBACK_SCHEMA.deserialize(entry) for entry in stored["rollbacks"]]
            return max(checkpoint_entries, file_entries, key=len)

    def choose_rollback(self, step: int, last_stable_step: int) -> Rollback | None:
        """Returns a rollback whose target checkpoint passes verification, or None if there is none."""

        def find_valid_rollback() -> Rollback | None:
            checkpoint_steps = self._store.list_steps()
            initial_step = self._resume_state.initial_step
            max_rollbacks = self._config.monitor.max_rollbacks
            while rollback := plan_rollback(
                step,
                last_stable_step,
                checkpoint_steps,
                initial_step,
                self.entries,
                max_rollbacks,
                self._inherited_entries,
            ):
                if rollback.target_step == initial_step:
                    return rollback if self._can_open_initial_checkpoint() else None
                try:
                    self._store.open_step(rollback.target_step).verify()
                    break
                except CorruptCheckpointError as error:
                    logger.warning(f"Ignored the checkpoint of step {rollback.target_step}: {error}")
                    checkpoint_steps.remove(rollback.target_step)
            return rollback

        return self._distributed_context.broadcast_object(find_valid_rollback)

    def _can_open_initial_checkpoint(self) -> bool:
        try:
            self._resume_state.open_initial_checkpoint()
        except UserError as error:
            logger.warning(f"Cannot roll back to step {self._resume_state.initial_step}: {error}")
            return False
        return True

    def record_rollback(self, rollback: Rollback) -> None:
        """First moves later checkpoints to superseded/, since they were trained with the previous batch order."""
        self.entries.append(rollback)
        if self._resume_state.worker.is_main_process:
            self._store.supersede_after(rollback.target_step)
            entries = [ROLLBACK_SCHEMA.serialize(entry) for entry in self.entries]
            stored = {"version": _FORMAT_VERSION, "rollbacks": entries, "experiment": self._resume_state.experiment}
            self._file.write_atomically(json.dumps(stored).encode(), durable=True)
        self._distributed_context.wait_for_main_process()
