"""The spike and alert handling that the trainer and `Engine` share: its state, its decisions and its events."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from fivefold.config import MonitorConfig, RunConfig
from fivefold.monitor.alerts import ALERT_STATE_SCHEMA
from fivefold.monitor.probe import Signals
from fivefold.monitor.spike_detector import SPIKE_STATE_SCHEMA, StepDecision
from fivefold.monitor.spike_scores import SpikeScore

EventFields = dict[str, Any]
"""`kind`, `message` and any other fields of a line of events.jsonl."""

NO_LABELS_CAUSE = "its batch has no labelled token"


class StabilityTracker:
    """Its inputs are globally reduced, so all ranks reach the same decisions."""

    def __init__(self, stored_state: dict[str, Any]) -> None:
        """`stored_state` is a result of `state_dict()`, or empty."""
        self.spike_state = SPIKE_STATE_SCHEMA.deserialize(stored_state.get("health", {}))
        self.alert_state = ALERT_STATE_SCHEMA.deserialize(stored_state.get("alerts", {}))
        self._is_first_step = True

    def state_dict(self) -> dict[str, Any]:
        return {
            "health": SPIKE_STATE_SCHEMA.serialize(self.spike_state),
            "alerts": ALERT_STATE_SCHEMA.serialize(self.alert_state),
        }

    def begin_step(self, config: MonitorConfig, step: int, is_last_step: bool = False) -> bool:
        """Return whether to sample the signals of `step`."""
        is_scheduled = self._is_first_step or is_last_step or step % config.every == 0
        self._is_first_step = False
        return config.enabled and is_scheduled

    def classify_step(
        self,
        config: MonitorConfig,
        step: int,
        batch_number: int,
        loss: float,
        grad_norm: float,
        compute_batch_loss: Callable[[int], float] | None = None,
        is_last_step: bool = False,
    ) -> tuple[StepDecision, bool]:
        """Return the decision, and whether the step is anomalous, so that its signals should be recorded.

        Without `compute_batch_loss`, no update is found to have raised the loss, so the decision is never a rollback.
        """
        last_update = self.spike_state.last_trained_batch

        def get_recorded_loss(_: int) -> float:
            return last_update[1] if last_update else 0

        get_loss = compute_batch_loss or get_recorded_loss
        decision = self.spike_state.classify_step(config, step, batch_number, loss, grad_norm, get_loss, is_last_step)
        is_anomalous = decision.spike_scores is not None or not math.isfinite(loss + grad_norm)
        return decision, config.enabled and is_anomalous

    def check_alerts(
        self, config: RunConfig, step: int, signals: Signals, model: Any, log_z: float = math.nan
    ) -> list[EventFields]:
        alerts = self.alert_state.check_signals(step, log_z, signals, config, model)
        return [{"kind": kind, "message": f"Step {step}: {message}"} for kind, message in alerts]

    def describe_max_skips(self) -> str:
        return f"{self.spike_state.consecutive_skips} steps in a row had a loss or gradient that was not finite"


def make_spike_event(
    step: int, loss: float, grad_norm: float, scores: tuple[SpikeScore, SpikeScore], batch_number: int | None = None
) -> EventFields:
    """`batch_number` is None where the batches are not numbered, as in an `Engine`."""
    loss_score, grad_norm_score = scores
    location = f"step {step}" if batch_number is None else f"step {step}, batch {batch_number}"
    message = (
        f"Spike at {location}: loss {loss:.4g} (usually {loss_score.baseline:.4g}), "
        f"gradient norm {grad_norm:.3g} (usually {grad_norm_score.baseline:.3g})."
    )
    return {"kind": "spike", "message": message}


def make_skip_event(step: int, cause: str) -> EventFields:
    return {"kind": "skip", "message": f"Skipped step {step}: {cause}."}


def describe_skip_cause(
    decision: StepDecision, is_loss_finite: bool, batch_number: int | None = None, non_finite_ranks: Sequence[int] = ()
) -> str:
    """For a step that `classify_step` does not apply, because it is a spike or is not finite."""
    if decision.spike_scores:
        cause = "it is a spike" if batch_number is None else f"batch {batch_number} exceeds twice the spike threshold"
        return f"{cause}, and monitor.skip_spikes is true"
    quantity = "the gradient" if is_loss_finite else "the loss"
    if batch_number is not None:
        quantity += f" of batch {batch_number}"
    location = f", on rank {', '.join(map(str, non_finite_ranks[:8]))}" if non_finite_ranks else ""
    return f"{quantity} is not finite{location}"
