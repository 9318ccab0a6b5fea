"""Simulates a pipeline schedule, to plot it and to check the closed forms in `pipeline_model.py`."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fivefold.distributed.pipeline_schedules import PipelineAction

_TIME_FRACTIONS = {"F": 1 / 3, "B": 2 / 3, "I": 1 / 3, "W": 1 / 3}


class ScheduledAction(NamedTuple):
    rank: int
    action: PipelineAction
    start: float
    stop: float


def simulate_schedule(
    actions_by_rank: Sequence[Sequence[PipelineAction]], stage_seconds: Mapping[int, float]
) -> list[ScheduledAction]:
    """`stage_seconds` is each stage's forward and backward time for one micro-batch. Sends take no time."""
    queues = [deque(action for action in actions if action.kind in _TIME_FRACTIONS) for actions in actions_by_rank]
    rank_times = [0.0] * len(actions_by_rank)
    finish_times: dict[tuple[str, int, int], float] = {}
    timeline: list[ScheduledAction] = []
    while any(queues):
        previous_action_count = len(timeline)
        for rank, queue in enumerate(queues):
            while queue:
                kind, stage, micro_batch = queue[0]
                direction, source_stage = ("F", stage - 1) if kind == "F" else ("B", stage + 1)
                has_dependency = kind != "W" and source_stage in stage_seconds
                ready_time = finish_times.get((direction, source_stage, micro_batch)) if has_dependency else 0.0
                if ready_time is None:
                    break
                start = max(rank_times[rank], ready_time)
                stop = start + _TIME_FRACTIONS[kind] * stage_seconds[stage]
                rank_times[rank] = stop
                finish_times.setdefault((direction, stage, micro_batch), stop)
                timeline.append(ScheduledAction(rank, queue.popleft(), start, stop))
        assert len(timeline) > previous_action_count, "the schedule deadlocks"
    return timeline
