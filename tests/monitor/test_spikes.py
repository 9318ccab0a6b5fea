"""Spike detection and rollback planning on synthetic loss curves."""

import math
import random

import pytest

from fivefold.config import MonitorConfig
from fivefold.monitor.rollback_policy import Rollback, get_batch_number, plan_rollback
from fivefold.monitor.spike_detector import SpikeDetectorState


def make_curve(seed, steps=400, noise=0.05):
    """[loss, gradient norm] for each step of a stable run."""
    generator = random.Random(seed)
    return [[2 + 8 / (1 + n / 10) + generator.gauss(0, noise), generator.lognormvariate(0, 0.3)] for n in range(steps)]


def classify_steps(points, update_loss_delta=lambda step: -0.02, regression=None, is_complete=False, **settings):
    """Returns the decision for each step.

    `update_loss_delta(step)` is the change in the previous batch's loss caused by the last update. `regression(step)`
    is the change in an older batch's loss caused by all updates since, and defaults to `update_loss_delta`.
    """
    detector, config, decisions = SpikeDetectorState(), MonitorConfig(**settings), {}
    for step, (loss, norm) in enumerate(points, 1):

        def evaluate_batch(batch, step=step):
            change = regression if regression and batch < step - 1 else update_loss_delta
            return points[batch - 1][0] + change(step)

        decisions[step] = detector.classify_step(
            config, step, step, loss, norm, evaluate_batch, is_complete and step == len(points)
        )
    return decisions


def find_steps(decisions, field, value=True):
    return [step for step, decision in decisions.items() if bool(getattr(decision, field)) == value]


def add_spikes(points, steps, loss=0.0, norm=1.0):
    for step in steps:
        points[step - 1] = [points[step - 1][0] + loss, points[step - 1][1] * norm]
    return points


@pytest.mark.parametrize("noise", [0.0, 0.01, 0.1, 0.5])
def test_noise_is_not_a_spike(noise):
    for seed in range(10):
        assert not find_steps(classify_steps(make_curve(seed, noise=noise)), "spike_scores")


@pytest.mark.parametrize("seed", range(10))
def test_one_spike_does_not_hide_the_next(seed):
    small_spike_steps = sorted(random.Random(seed).sample(range(202, 230), 4))
    decisions = classify_steps(
        add_spikes(add_spikes(make_curve(seed), [200, 201], loss=1e30, norm=1e12), small_spike_steps, loss=0.7),
        skip_spikes=True,
    )
    assert find_steps(decisions, "spike_scores") == [200, 201, *small_spike_steps]
    assert not decisions[200].should_update and not find_steps(decisions, "has_diverged")


def test_a_mild_spike_is_trained_on_and_a_gradient_can_spike_alone():
    points = [[3.0, 1.0] for _ in range(60)]
    decisions = classify_steps(
        add_spikes(add_spikes(add_spikes(points, [30], loss=0.4), [40], norm=8), [50], norm=100), skip_spikes=True
    )
    assert find_steps(decisions, "spike_scores") == [30, 40, 50]
    assert find_steps(decisions, "should_update", False) == [50]


def test_extreme_spike_is_detected_from_the_second_step():
    decisions = classify_steps([[5.5, 1], [7.0, 9], [1e6, 1], [5.0, 1]], skip_spikes=True)
    assert find_steps(decisions, "should_update", False) == [3]


@pytest.mark.parametrize("seed", range(10))
def test_every_finite_batch_is_trained_on_by_default(seed):
    generator = random.Random(seed)
    hard_steps = generator.sample(range(2, 401), generator.randrange(5, 150))
    points = add_spikes(add_spikes(make_curve(seed), hard_steps, loss=10, norm=1e3), [250], loss=math.nan)
    decisions = classify_steps(points, is_complete=True)
    assert find_steps(decisions, "spike_scores")
    assert find_steps(decisions, "should_update", False) == [250]


def test_skip_spikes_does_not_depend_on_recover():
    decisions = classify_steps(add_spikes(make_curve(0), [200], loss=10), skip_spikes=True, recover=False)
    assert find_steps(decisions, "should_update", False) == [200]


def test_sustained_higher_loss_is_a_level_shift():
    decisions = classify_steps(add_spikes(make_curve(0), range(200, 401), loss=3), skip_spikes=True)
    assert find_steps(decisions, "should_update", False) == list(range(200, 207))
    assert find_steps(decisions, "is_level_shift") == find_steps(decisions, "spike_scores")[-1:] == [207]
    assert not find_steps(decisions, "has_diverged")


def test_recurring_high_loss_batches_are_not_skipped_indefinitely():
    decisions = classify_steps(add_spikes(make_curve(0), range(200, 401, 2), loss=3), skip_spikes=True)
    assert max(find_steps(decisions, "should_update", False)) < 260


@pytest.mark.parametrize("loss", [6.0, math.inf, math.nan])
def test_divergence_is_declared_after_consecutive_spikes(loss):
    decisions = classify_steps(
        add_spikes(make_curve(0, 207), range(200, 208), loss), update_loss_delta=lambda step: loss
    )
    assert find_steps(decisions, "has_diverged") == [207]
    assert find_steps(decisions, "should_update", False) == ([207] if loss == 6 else list(range(200, 208)))


@pytest.mark.parametrize(("regression", "expected_step"), [(3.0, 215), (0.6, 231)])
def test_smaller_regression_is_rolled_back_only_if_it_lasts(regression, expected_step):
    lasting = classify_steps(
        add_spikes(make_curve(0), range(200, 401), regression), update_loss_delta=lambda step: regression
    )
    assert find_steps(lasting, "has_diverged")[0] == expected_step
    transient = classify_steps(
        add_spikes(make_curve(0), range(200, expected_step), regression), update_loss_delta=lambda step: regression
    )
    assert not find_steps(transient, "should_update", False)


@pytest.mark.parametrize("step_count", [201, 400])
def test_hard_batches_after_one_harmful_update_cause_no_rollback(step_count):
    points = add_spikes(make_curve(0, step_count), range(200, step_count + 1), loss=8)
    decisions = classify_steps(points, update_loss_delta=lambda step: 3, regression=lambda step: 0.1, is_complete=True)
    assert not find_steps(decisions, "should_update", False)


def test_transient_regression_or_disabled_recovery_causes_no_rollback():
    assert not find_steps(
        classify_steps(add_spikes(make_curve(0), range(200, 205), 3), update_loss_delta=lambda step: 3), "has_diverged"
    )
    report_only_decisions = classify_steps(
        add_spikes(make_curve(0), range(200, 401), 3), update_loss_delta=lambda step: 3, recover=False
    )
    assert find_steps(report_only_decisions, "spike_scores") == list(range(200, 208))
    assert not find_steps(report_only_decisions, "has_diverged") and not find_steps(
        report_only_decisions, "should_update", False
    )


def test_gradual_divergence_is_detected():
    points = make_curve(0, 260)
    for step in range(200, 261):
        add_spikes(points, [step], loss=0.05 * (step - 200))
    decisions = classify_steps(points, update_loss_delta=lambda step: 0.05, regression=lambda step: 0.05 * (step - 200))
    assert 210 < find_steps(decisions, "has_diverged")[0] < 230


@pytest.mark.parametrize("seed", range(20))
def test_steps_map_to_batches_that_no_rollback_skipped(seed):
    generator = random.Random(seed)
    rollbacks = [Rollback(0, 0, first, first + generator.randrange(12)) for first in generator.sample(range(1, 40), 3)]
    remaining_batches = [
        n
        for n in range(1, 100)
        if not any(rollback.first_skipped_batch <= n <= rollback.last_skipped_batch for rollback in rollbacks)
    ]
    assert [get_batch_number(step, rollbacks) for step in range(1, len(remaining_batches) + 1)] == remaining_batches


def test_inherited_rollbacks_shift_batches_and_do_not_count_as_attempts():
    inherited = [Rollback(step=48, target_step=0, first_skipped_batch=38, last_skipped_batch=48)]
    assert plan_rollback(108, 100, [], 60, [], 1, inherited) == Rollback(
        step=108, target_step=60, first_skipped_batch=109, last_skipped_batch=119
    )


def test_rollback_range_grows_per_attempt_and_old_attempts_expire():
    rollbacks = []
    while rollback := plan_rollback(258, 250, [100, 200, 250], 0, rollbacks, 3):
        rollbacks.append(rollback)
    assert [(entry.target_step, entry.first_skipped_batch) for entry in rollbacks] == [
        (200, 248),
        (100, 242),
        (200, 218),
    ]
    assert plan_rollback(5008, 5000, [4900], 0, rollbacks, 3).target_step == 4900
    assert plan_rollback(5008, 5000, [], 0, rollbacks, 3) is None  # otherwise rollbacks could repeat indefinitely
