"""A monitored training step: samples the signals, decides whether to update, and builds the step's events."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from fivefold.backends.base_engine import StepMetrics
from fivefold.data import SequenceDataset
from fivefold.distributed.layout import get_partition_range
from fivefold.monitor import spike_attribution
from fivefold.monitor.probe import Signals
from fivefold.monitor.rollback_policy import find_checkpoint_before
from fivefold.monitor.spike_detector import StepDecision
from fivefold.monitor.spike_scores import SpikeScore
from fivefold.training.stability_tracker import (
    NO_LABELS_CAUSE,
    StabilityTracker,
    describe_skip_cause,
    make_skip_event,
    make_spike_event,
)
from fivefold.training.worker import Worker

_MAX_NEIGHBOUR_SEQUENCES = 512


class StepResult(NamedTuple):
    metrics: StepMetrics
    decision: StepDecision
    signals: Signals
    events: list[dict[str, Any]]


class MonitoredStepRunner:
    """Running a step is a collective call, and all ranks reach the same decision."""

    def __init__(self, worker: Worker, dataset: SequenceDataset, stored_state: dict[str, Any]) -> None:
        """`stored_state` is a result of `tracker.state_dict()`, or empty."""
        self.worker = worker
        self.data = dataset
        self.engine = worker.backend
        self.config = worker.job.config
        self.tracker = StabilityTracker(stored_state)
        self.spike_state = self.tracker.spike_state
        self.probe = worker.create_probe()

    def get_protected_steps(self, checkpoint_steps: list[int], is_finished: bool) -> set[int]:
        """The checkpoints that pruning must keep: the latest one before any open alert, and a rollback target."""
        monitor_config = self.config.monitor
        if not monitor_config.enabled:
            return set()
        alert_steps = [step for step, _ in self.tracker.alert_state.open_alerts.values()]
        upper_bounds = [min(alert_steps)] if alert_steps else []
        if monitor_config.recover and (self.spike_state.is_diverging or not is_finished):
            upper_bounds.append(self.spike_state.last_stable_step)
        protected_steps = [find_checkpoint_before(checkpoint_steps, bound) for bound in upper_bounds]
        return {step for step in protected_steps if step}

    def run_step(
        self,
        step: int,
        batch_number: int,
        lr: float,
        should_stop: Callable[[], bool],
        before_update: Callable[[], None],
    ) -> StepResult:
        monitor_config = self.config.monitor
        is_last_step = step == self.config.steps
        micro_batches = self.worker.build_micro_batches(self.data.read_rows, self._get_sequence_range(batch_number))
        is_sampled = self.tracker.begin_step(monitor_config, step, is_last_step)
        decision = StepDecision(should_update=False)
        self.worker.prepare_step(lr, self.spike_state)
        with ExitStack() as sampling:
            signals = sampling.enter_context(self.probe.sample_step()) if is_sampled else {}
            metrics = self.engine.compute_gradients(micro_batches, should_stop)
            if metrics.label_count:
                compute_batch_loss = partial(self._compute_batch_loss, sampling)
                decision, is_anomalous = self.tracker.classify_step(
                    monitor_config,
                    step,
                    batch_number,
                    metrics.loss,
                    metrics.grad_norm,
                    compute_batch_loss,
                    is_last_step,
                )
                if is_anomalous and not is_sampled:
                    signals = self.probe.measure_unsampled_step(micro_batches)
            before_update()
            if decision.should_update:
                self.engine.apply_update(lr, metrics.grad_norm)
        alert_events = []
        if monitor_config.enabled:
            alert_events = self.tracker.check_alerts(self.config, step, signals, self.engine.model, metrics.log_z)
        decision_events = self._build_decision_events(step, batch_number, metrics, decision)
        return StepResult(metrics, decision, signals, alert_events + decision_events)

    def _get_sequence_range(self, batch_number: int) -> range:
        batch_size = self.config.batch.global_size
        return range((batch_number - 1) * batch_size, batch_number * batch_size)

    def _compute_batch_loss(self, sampling: ExitStack, batch_number: int) -> float:
        sampling.close()  # the current step's signals must not include this batch
        micro_batches = self.worker.build_micro_batches(self.data.read_rows, self._get_sequence_range(batch_number))
        loss_sum, label_count = self.engine.evaluate_loss(micro_batches)
        return loss_sum / label_count

    def _build_decision_events(
        self, step: int, batch_number: int, metrics: StepMetrics, decision: StepDecision
    ) -> list[dict[str, Any]]:
        events = []
        if decision.spike_scores and self.worker.is_main_process:
            events.append(self._build_spike_event(step, batch_number, metrics, *decision.spike_scores))
        is_skipped_spike = decision.spike_scores and not decision.should_update and not decision.has_diverged
        if not metrics.label_count:
            events.append(make_skip_event(step, NO_LABELS_CAUSE))
        elif is_skipped_spike or not metrics.is_finite:
            cause = describe_skip_cause(decision, not metrics.non_finite_ranks, batch_number, metrics.non_finite_ranks)
            events.append(make_skip_event(step, cause))
        if decision.is_level_shift:
            message = (
                f"After {self.config.monitor.patience} or more spikes in a row, step {step} is taken as the new level, "
                "as when the data changes."
            )
            events.append({"kind": "shift", "message": message})
        return events

    def _build_spike_event(
        self, step: int, batch_number: int, metrics: StepMetrics, loss_score: SpikeScore, norm_score: SpikeScore
    ) -> dict[str, Any]:
        sequences = self._get_sequence_range(batch_number)
        layout = self.worker.job.layout
        event = make_spike_event(step, metrics.loss, metrics.grad_norm, (loss_score, norm_score), batch_number)
        message = event["message"]
        is_batch_split = layout.dp * layout.cp > 1 and self.worker.mesh.world.size > 1  # XLA has one rank
        if self.spike_state.is_diverging:
            message += " An update has raised the loss of its own batch."
        elif loss_score.severity > 1 and is_batch_split:
            rank = metrics.rank_losses.index(max(metrics.rank_losses))
            dp_index = rank // (layout.tp * layout.cp) % layout.dp
            rank_sequences = get_partition_range(len(sequences), layout.dp, dp_index)
            loss_fraction = metrics.rank_losses[rank] * layout.tp / sum(metrics.rank_losses)
            message += (
                f" {loss_fraction:.0%} of the loss is on rank {rank}, "
                f"with sequences {rank_sequences.start} to {rank_sequences.stop - 1}."
            )
        # The neighbours precede the first consecutive spike. Otherwise a burst would be compared with itself.
        spike_count = self.spike_state.consecutive_spikes or self.config.monitor.patience
        first_spike_batch = max(2, batch_number - spike_count + 1)
        neighbours_end = self._get_sequence_range(first_spike_batch).start
        neighbour_count = min(_MAX_NEIGHBOUR_SEQUENCES, 16 * len(sequences))
        neighbours = range(max(0, neighbours_end - neighbour_count), neighbours_end)
        vocab_size = self.worker.job.architecture.vocab_size
        tokens = spike_attribution.find_distinctive_tokens(self.data, sequences, neighbours, vocab_size)
        rows = spike_attribution.find_source_rows(self.data, sequences)
        return event | {"message": message, "rows": rows, "tokens": tokens}

    def format_diagnosis(self, decision: StepDecision, rollback_count: int) -> str:
        """Describes why the run cannot continue, the settings to change, and the open alerts."""
        if decision.max_skips_exceeded:
            cause = f"{self.tracker.describe_max_skips()}."
        else:
            noun = "rollbacks" if rollback_count > 1 else "rollback"
            rollback_text = f", even after {rollback_count} {noun}" if rollback_count else ""
            cause = f"the weights diverged after step {self.spike_state.last_stable_step}{rollback_text}."
        if self.spike_state.is_diverging:
            advice = "Lower optimizer.lr, or lengthen schedule.warmup_steps."
        else:
            advice = "Lower optimizer.lr, or check the data, the precision and the devices."
        open_alerts = sorted(map(tuple, self.tracker.alert_state.open_alerts.values()))
        alert_lines = [f"At step {step}: {message}" for step, message in open_alerts]
        return "\n".join([f"{cause} {advice}", *alert_lines])
