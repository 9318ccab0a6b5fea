"""Compares the planner's closed-form pipeline estimates with the schedules that the trainer runs."""

from collections import Counter

import pytest

from fivefold.distributed.layout import ParallelLayout
from fivefold.distributed.pipeline_schedules import build_pipeline_schedule
from fivefold.planner.pipeline_model import estimate_pipeline_seconds, find_peak_schedule_points
from fivefold.planner.timeline import simulate_schedule

CASES = [
    (schedule, pp, micro_batch_count)
    for schedule in ("1f1b", "afab", "interleaved", "zero_bubble", "dualpipev")
    for pp, micro_batch_count in ((2, 1), (2, 2), (2, 8), (4, 4), (4, 8), (4, 16), (8, 32))
]


@pytest.mark.parametrize(("schedule", "pp", "micro_batch_count"), CASES)
def test_max_in_flight_micro_batch_count(schedule, pp, micro_batch_count):
    layout = ParallelLayout(pp=pp, schedule=schedule)
    for rank, actions in enumerate(build_pipeline_schedule(layout, micro_batch_count, True)):
        in_flight, max_in_flight = Counter(), 0
        for kind, stage, _ in actions:
            in_flight[stage] += {"F": 1, "B": -1, "W": -1}.get(kind, 0)
            max_in_flight = max(max_in_flight, in_flight.total())
        peak_points = find_peak_schedule_points(schedule, pp, len(in_flight), rank, micro_batch_count)
        assert max(sum(point.in_flight) + sum(point.deferred) for point in peak_points) == max_in_flight


@pytest.mark.parametrize(("schedule", "pp", "micro_batch_count"), CASES)
def test_step_duration(schedule, pp, micro_batch_count):
    layout = ParallelLayout(pp=pp, schedule=schedule)
    stage_count = len(layout.stage_ranks)
    spans = simulate_schedule(
        build_pipeline_schedule(layout, micro_batch_count, True), dict.fromkeys(range(stage_count), pp / stage_count)
    )
    assert sum(span.stop - span.start for span in spans) == pytest.approx(pp * micro_batch_count)
    is_exact = not layout.is_v_schedule
    assert estimate_pipeline_seconds(layout, micro_batch_count, [(1.0, pp)]) == pytest.approx(
        max(span.stop for span in spans), rel=1e-9 if is_exact else 0.1
    )
