"""Scores a value against those of recent steps. All statistics are medians, so one spike does not mask the next."""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import median_low
from typing import NamedTuple

HISTORY_LENGTH = 100
MIN_HISTORY_LENGTH = 8
"""With fewer steps than this, the noise cannot be estimated, and a large fixed threshold applies."""
_RECENT_WINDOW_LENGTH = 15
_NORM_FLOOR = 0.05  # a large ratio between norms far below this is not significant


class SpikeScore(NamedTuple):
    baseline: float
    deviation: float
    threshold: float
    """The deviation at which a spike begins."""

    @property
    def severity(self) -> float:
        return self.deviation / self.threshold


def compute_loss_spike_score(history: Sequence[float], loss: float, sigmas: float) -> SpikeScore:
    initial_threshold = max(3.0, history[0] if history else 0)
    return _compute_spike_score(history, loss, sigmas, min_threshold=0.25, initial_threshold=initial_threshold)


def compute_norm_spike_score(history: Sequence[float], norm: float, sigmas: float) -> SpikeScore:
    """`deviation` and `threshold` are in log space, since the noise of a norm is proportional to the norm."""
    log_history = [math.log(value + _NORM_FLOOR) for value in history]
    log_norm = math.log(norm + _NORM_FLOOR)
    score = _compute_spike_score(
        log_history, log_norm, sigmas, min_threshold=math.log(4), initial_threshold=math.log(100)
    )
    return score._replace(baseline=math.exp(score.baseline) - _NORM_FLOOR)


def compute_spike_thresholds(
    losses: Sequence[float], norms: Sequence[float], sigmas: float, severity: float
) -> tuple[float, float]:
    """The loss and the gradient norm at which the next step would reach `severity`."""
    if not losses:
        return math.inf, math.inf
    loss_score = compute_loss_spike_score(losses, 0, sigmas)
    norm_score = compute_norm_spike_score(norms, 0, sigmas)
    loss_threshold = loss_score.baseline + severity * loss_score.threshold
    norm_threshold = (norm_score.baseline + _NORM_FLOOR) * math.exp(severity * norm_score.threshold) - _NORM_FLOOR
    return loss_threshold, norm_threshold


def _compute_spike_score(
    history: Sequence[float], value: float, sigmas: float, min_threshold: float, initial_threshold: float
) -> SpikeScore:
    # The recent median tracks a decrease quickly. The full median lags an increase, which exposes a gradual one.
    baseline = min(median_low(history), median_low(history[-_RECENT_WINDOW_LENGTH:])) if history else value
    if len(history) < MIN_HISTORY_LENGTH:
        return SpikeScore(baseline, value - baseline, initial_threshold)
    # First differences remove the trend. For Gaussian noise, their median magnitude is 0.954 standard deviations.
    noise_std = median_low([abs(current - previous) for previous, current in pairwise(history)]) / 0.954
    small_sample_factor = 1 + MIN_HISTORY_LENGTH / len(history)
    return SpikeScore(baseline, value - baseline, max(min_threshold, sigmas * noise_std * small_sample_factor))
