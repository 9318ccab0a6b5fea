"""Saves a checkpoint every `checkpoint.every` steps, at the last step, before stopping, and on request."""

from typing import Any

from fivefold.backends import state_io
from fivefold.checkpoint import CheckpointStore, PendingSave
from fivefold.data import SequenceDataset
from fivefold.distributed.process_group import DistributedContext
from fivefold.training.callbacks.base import Callback, overrides_hook
from fivefold.training.callbacks.callback_list import CallbackList, serialize_callback_states
from fivefold.training.callbacks.context import CallbackContext, LoopRequest
from fivefold.training.callbacks.stability import StabilityCallback
from fivefold.training.checkpoint_writer import start_checkpoint_save
from fivefold.training.resume import ResumeState


class CheckpointCallback(Callback):
    """Checkpoints are written in the background, one at a time."""

    def __init__(
        self,
        callback_list: CallbackList,
        store: CheckpointStore,
        distributed_context: DistributedContext,
        resume_state: ResumeState,
        stability: StabilityCallback,
        training_data: SequenceDataset,
        is_state_offloaded: bool,
    ) -> None:
        self._callback_list = callback_list
        self._store = store
        self._distributed_context = distributed_context
        self._resume_state = resume_state
        self._stability = stability
        self._training_data = training_data
        self._is_state_offloaded = is_state_offloaded
        self._is_synchronous = any(overrides_hook(callback, "on_save") for callback in callback_list.user_callbacks)
        self._pending_save: PendingSave | None = None

    def on_step_finalize(self, context: CallbackContext) -> None:
        if context.has_diverged:
            self.wait_for_save()  # the rollback may need this checkpoint
            return
        requests = self._callback_list.synchronize_requests()
        is_scheduled = context.is_last_step or context.is_step_multiple_of(context.config.checkpoint.every)
        if not is_scheduled and not requests & {LoopRequest.SAVE, LoopRequest.STOP}:
            return
        self.wait_for_save()
        self._callback_list.call_hook("on_save_begin")
        self._start_save(context)
        context.checkpoint_path = str(self._store.get_step_directory(context.step))
        if self._is_synchronous:
            self.wait_for_save()
            self._callback_list.synchronize_requests()  # a barrier: rank 0 commits the checkpoint
            self._callback_list.call_hook("on_save")
        self._callback_list.synchronize_requests().discard(LoopRequest.SAVE)

    def release_snapshot(self) -> None:
        """Call before modifying the weights or the optimizer state, which a pending save may still be reading."""
        if not self._pending_save:
            return
        if self._is_state_offloaded:  # a copy of offloaded state would double its host memory
            self._pending_save.wait()
        else:
            self._pending_save.detach_snapshot()

    def wait_for_save(self) -> None:
        pending_save = self._pending_save
        self._pending_save = None
        if pending_save:
            pending_save.wait()

    def _start_save(self, context: CallbackContext) -> None:
        worker = self._resume_state.worker
        trainer_state = self._build_trainer_state()
        protected_steps: set[int] = set()
        assets: dict[str, bytes] = {}
        if context.is_main_process:
            assets = self._training_data.update_assets(self._resume_state.assets, worker.job.architecture.hf_config)
            protected_steps = self._stability.monitor.get_protected_steps(
                self._store.list_steps(), context.is_last_step
            )
        self._pending_save = start_checkpoint_save(
            self._store,
            worker.backend,
            worker.mesh,
            state_io.build_metadata(worker.backend, context.step, context.metrics["lr"], trainer_state),
            f"{self._distributed_context.job_token}-{len(self._stability.rollback_history.entries)}",
            protected_steps=protected_steps,
            assets=assets,
            extra_shards=self._resume_state.extra_shards,
        )

    def _build_trainer_state(self) -> dict[str, Any]:
        """The keys are part of the checkpoint format."""
        resume_state = self._resume_state
        job = resume_state.worker.job
        backend = resume_state.worker.backend
        trainer_state: dict[str, Any] = {
            "experiment": resume_state.experiment,
            "steps": job.config.steps,
            "layout": str(job.layout),
            "origin": resume_state.initial_step,
            "loss_scale": backend.loss_scaler.state_dict(),
            "monitor": self._stability.monitor.tracker.state_dict(),
            "rollbacks": self._stability.rollback_history.entries,
            "init_from": resume_state.init_from,
        }
        if backend.fp8_scaling:
            trainer_state["fp8_amax"] = backend.fp8_scaling.state_dict()
        if callback_states := serialize_callback_states(self._callback_list.user_callbacks):
            trainer_state["callbacks"] = callback_states
        return trainer_state
