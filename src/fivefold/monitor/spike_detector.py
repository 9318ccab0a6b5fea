"""Decides for each step whether to update, skip, roll back or stop. All inputs are global values, so ranks agree.

A high loss comes from either a bad batch or diverging weights, which need opposite responses. To distinguish them, the
last trained batch is re-evaluated: a stable update lowers the loss of its own batch, and a diverging one raises it.
Stable training has such updates too, after a rare class for example, so a rollback also requires a large or persistent
regression on an older batch.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from fivefold.config import MonitorConfig
from fivefold.monitor.spike_scores import (
    HISTORY_LENGTH,
    MIN_HISTORY_LENGTH,
    SpikeScore,
    compute_loss_spike_score,
    compute_norm_spike_score,
    compute_spike_thresholds,
)
from fivefold.utils.record_schema import RecordSchema

# The loss regression, in nats, that counts as divergence after a number of consecutive spikes. A smaller one gets more
# steps to recover: at batch size 1, a rare class was measured to cost 3 nats after 8 steps, and nothing after 14.
_CATASTROPHIC_REGRESSION = 5.0  # after monitor.patience
_SEVERE_REGRESSION = 1.0  # after twice as many, and at the last step
_RECOVERY_WINDOW_FACTOR = 4  # after this multiple of monitor.patience, half the spike margin counts


class StepDecision(NamedTuple):
    should_update: bool = True
    spike_scores: tuple[SpikeScore, SpikeScore] | None = None
    """Of the loss and of the gradient norm, if either is a spike."""
    is_level_shift: bool = False
    """The spikes have persisted for the full window, and are accepted as the new baseline."""
    has_diverged: bool = False
    """The loss has regressed and has not recovered."""
    max_skips_exceeded: bool = False
    """`monitor.max_skips` consecutive steps were not finite, and a rollback would not help."""


@dataclass
class SpikeDetectorState:
    """The detector's history and counters, saved with each checkpoint."""

    loss_history: list[float] = field(default_factory=list)
    grad_norm_history: list[float] = field(default_factory=list)
    last_stable_step: int = 0
    """The last step with a normal loss. The weights at the start of that step are a valid rollback target."""
    last_trained_batch: tuple[int, float] | None = None
    """The last update's batch number and its loss before the update. None once it has been re-evaluated."""
    consecutive_skips: int = 0
    """Consecutive non-finite steps."""
    consecutive_spikes: int = 0
    """Consecutive steps that were spikes or not finite."""
    loss_regression: float = 0.0
    """The total by which those steps' updates, and the preceding one, raised the loss of their own batches."""
    is_diverging: bool = False
    reference_batch: tuple[int, float] | None = None
    """The batch of step `last_stable_step`, with its loss at that step."""

    def classify_step(
        self,
        config: MonitorConfig,
        step: int,
        batch_number: int,
        loss: float,
        grad_norm: float,
        evaluate_batch: Callable[[int], float],
        is_last_step: bool = False,
    ) -> StepDecision:
        """`evaluate_batch` returns a batch's loss under the current weights. It is called only after an anomaly."""
        is_finite = math.isfinite(loss + grad_norm)
        self.consecutive_skips = 0 if is_finite else self.consecutive_skips + 1
        max_skips_reached = self.consecutive_skips >= config.max_skips
        if not config.enabled:
            return StepDecision(is_finite, max_skips_exceeded=max_skips_reached)
        loss_score = compute_loss_spike_score(self.loss_history, loss, config.spike_sigmas)
        norm_score = compute_norm_spike_score(self.grad_norm_history, grad_norm, config.spike_sigmas)
        severity = max(loss_score.severity, norm_score.severity) if is_finite else math.inf
        # A diverging run counts as recovered only when its loss is within half the spike threshold.
        is_still_diverging = self.is_diverging and self.has_enough_history and loss_score.severity > 0.5
        is_anomalous = severity > 1 or is_still_diverging
        if not is_anomalous:
            self._reset_spike_state()
            if loss_score.severity <= 0.5:
                self.last_stable_step = step
                self.reference_batch = batch_number, loss
        else:
            self.consecutive_spikes += 1
            if self.last_trained_batch and not self.is_diverging:
                trained_batch, loss_before_update = self.last_trained_batch
                self.loss_regression += evaluate_batch(trained_batch) - loss_before_update
                tolerance = max(loss_score.threshold / 2, loss_score.deviation / 4 if is_finite else 0)
                self.is_diverging = not self.loss_regression <= tolerance  # true for NaN
                self.last_trained_batch = None

        may_roll_back = config.recover and self.is_diverging
        window_ended = self.consecutive_spikes >= config.patience * (_RECOVERY_WINDOW_FACTOR if may_roll_back else 1)
        has_diverged = False
        if may_roll_back and is_finite:
            threshold = self._get_regression_threshold(config.patience, is_last_step)
            has_diverged = self._has_regressed(loss_score, threshold, evaluate_batch)
        elif may_roll_back:
            has_diverged = (
                self.consecutive_spikes >= config.patience
                or max_skips_reached
                or (is_last_step and self.has_enough_history)
            )
        is_level_shift = is_finite and window_ended and not has_diverged
        # Skipping protects stable weights from a bad batch. Diverging weights need their updates in order to recover.
        skips_spike = config.skip_spikes and severity > 2 and not is_level_shift and not self.is_diverging
        should_update = is_finite and not has_diverged and not skips_spike
        if is_finite and (is_level_shift or not may_roll_back):
            history_length = config.patience if is_level_shift and not may_roll_back else HISTORY_LENGTH
            self.loss_history = [*self.loss_history, loss][-history_length:]
            self.grad_norm_history = [*self.grad_norm_history, grad_norm][-history_length:]
        if is_level_shift:
            self._reset_spike_state()
        if should_update:
            self.last_trained_batch = batch_number, loss
        spike_scores = (loss_score, norm_score) if is_finite and severity > 1 else None
        max_skips_exceeded = max_skips_reached and not has_diverged
        return StepDecision(should_update, spike_scores, is_level_shift, has_diverged, max_skips_exceeded)

    def _get_regression_threshold(self, patience: int, is_last_step: bool) -> float:
        if self.consecutive_spikes >= _RECOVERY_WINDOW_FACTOR * patience:
            return 0.0
        if self.consecutive_spikes >= 2 * patience or (is_last_step and self.has_enough_history):
            return _SEVERE_REGRESSION
        return _CATASTROPHIC_REGRESSION if self.consecutive_spikes >= patience else math.inf

    def _has_regressed(self, loss_score: SpikeScore, threshold: float, evaluate_batch: Callable[[int], float]) -> bool:
        """Whether the loss is too high on both the current batch and the reference batch. Either alone may be hard."""
        threshold = max(threshold, loss_score.threshold / 2)
        if loss_score.deviation <= threshold:
            return False
        if self.reference_batch is None:
            return True
        reference_batch, reference_loss = self.reference_batch
        regression = evaluate_batch(reference_batch) - reference_loss
        return math.isnan(regression) or regression > max(threshold, loss_score.deviation / 4)

    def get_thresholds(self, config: MonitorConfig) -> tuple[float, float]:
        """Returns a loss and a gradient norm below which `classify_step` updates without calling `evaluate_batch`."""
        if not config.enabled:
            return math.inf, math.inf
        max_severity = 0.49 if self.is_diverging else 0.99
        return compute_spike_thresholds(self.loss_history, self.grad_norm_history, config.spike_sigmas, max_severity)

    @property
    def has_enough_history(self) -> bool:
        return len(self.loss_history) >= MIN_HISTORY_LENGTH

    def _reset_spike_state(self) -> None:
        self.consecutive_spikes = 0
        self.loss_regression = 0.0
        self.is_diverging = False


SPIKE_STATE_SCHEMA = RecordSchema(
    SpikeDetectorState,
    {
        "loss_history": "losses",
        "grad_norm_history": "norms",
        "last_stable_step": "sound",
        "last_trained_batch": "trained",
        "consecutive_skips": "skips",
        "consecutive_spikes": "troubled",
        "loss_regression": "harm",
        "is_diverging": "harmed",
        "reference_batch": "reference",
    },
)
