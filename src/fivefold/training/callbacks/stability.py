"""Reports spikes and skipped steps. After a divergence, rolls back to a checkpoint or ends the run."""

from collections.abc import Callable

from fivefold.backends.base_engine import StepMetrics
from fivefold.checkpoint import CheckpointStore
from fivefold.data import SequenceDataset
from fivefold.distributed.process_group import DistributedContext
from fivefold.monitor.rollback_policy import find_checkpoint_before
from fivefold.monitor.spike_detector import StepDecision
from fivefold.training import resume
from fivefold.training.callbacks.base import Callback
from fivefold.training.callbacks.callback_list import CallbackList
from fivefold.training.callbacks.context import CallbackContext
from fivefold.training.monitored_step import MonitoredStepRunner, StepResult
from fivefold.training.resume import ResumeState
from fivefold.training.rollback_history import RollbackHistory
from fivefold.utils.errors import DivergedError


class StabilityCallback(Callback):
    def __init__(
        self,
        callback_list: CallbackList,
        store: CheckpointStore,
        distributed_context: DistributedContext,
        resume_state: ResumeState,
        training_data: SequenceDataset,
    ) -> None:
        self._callback_list = callback_list
        self._store = store
        self._distributed_context = distributed_context
        self._resume_state = resume_state
        self._training_data = training_data
        self._step_result: StepResult
        self.monitor = MonitoredStepRunner(
            resume_state.worker, training_data, resume_state.trainer_state.get("monitor", {})
        )
        self.rollback_history = RollbackHistory(store, distributed_context, resume_state)
        self.divergence_error: DivergedError | None = None
        """Set when the run cannot continue. The trainer raises it after all ranks have left the process group."""

    def run_step(
        self, context: CallbackContext, lr: float, should_stop: Callable[[], bool], before_update: Callable[[], None]
    ) -> StepMetrics:
        """Run the forward and backward passes, and the optimizer step unless the monitor skips it. Collective call."""
        batch_number = self.rollback_history.get_batch_number(context.step)
        step_result = self.monitor.run_step(context.step, batch_number, lr, should_stop, before_update)
        self._step_result = step_result
        context.signals = step_result.signals
        context.has_diverged = step_result.decision.has_diverged or step_result.decision.max_skips_exceeded
        return step_result.metrics

    def log_step_events(self, context: CallbackContext) -> None:
        """Log the last step's spikes, skips and warnings."""
        for event in self._step_result.events:
            context.log_event(**event)

    def on_step_finalize(self, context: CallbackContext) -> None:
        if not context.has_diverged:
            return
        self._resume_state.worker.backend.state.wait_for_parameters()
        decision = self._step_result.decision
        has_rolled_back = decision.has_diverged and self._try_rollback(context)
        if not has_rolled_back:
            self.divergence_error = self._report_divergence(context, decision)

    def _try_rollback(self, context: CallbackContext) -> bool:
        """Return False if monitor.max_rollbacks is reached or no checkpoint can be restored."""
        resume_state = self._resume_state
        last_stable_step = self.monitor.spike_state.last_stable_step
        rollback = self.rollback_history.choose_rollback(context.step, last_stable_step)
        if rollback is None:
            return False
        is_initial_step = rollback.target_step == resume_state.initial_step
        checkpoint = (
            resume_state.open_initial_checkpoint() if is_initial_step else self._store.open_step(rollback.target_step)
        )
        trainer_state = resume.restore_checkpoint(resume_state.worker, checkpoint, is_initial_step)
        self.rollback_history.record_rollback(rollback)
        context.log_event(
            "rollback",
            f"The weights diverged after step {last_stable_step}. Going back from step {context.step} to step "
            f"{rollback.target_step}, and skipping batches {rollback.first_skipped_batch} "
            f"to {rollback.last_skipped_batch}.",
        )
        context.step = rollback.target_step
        self.monitor = MonitoredStepRunner(resume_state.worker, self._training_data, trainer_state.get("monitor", {}))
        self._callback_list.restore_states(trainer_state.get("callbacks", {}))
        self._callback_list.call_hook("on_rollback")
        return True

    def _report_divergence(self, context: CallbackContext, decision: StepDecision) -> DivergedError:
        message = (
            f"at step {context.step}: {self.monitor.format_diagnosis(decision, len(self.rollback_history.entries))}"
        )
        saved_steps = self._distributed_context.broadcast_object(self._store.list_steps)
        if stable_step := find_checkpoint_before(saved_steps, self.monitor.spike_state.last_stable_step):
            override = f"checkpoint.init_from={self._store.get_step_directory(stable_step)}"
            message += f"\nTo go on with other settings, choose a new output and set {override}"
        context.log_event("stop", f"Stopped {message}", diverged=True)
        return DivergedError(f"stopped {message}")
