"""Each pipeline rank's stages, its micro-batches in flight, and the pipeline's total time.

These are closed forms of the schedules in `distributed/pipeline_schedules.py`, which imports torch. Tests compare the
two.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from fivefold.distributed.layout import ParallelLayout, partition_stages
from fivefold.planner.workload import LayerKind, Workload


class StageContents(NamedTuple):
    has_embedding: bool
    layers: tuple[tuple[LayerKind, int], ...]
    has_head: bool


class StageAssignment(NamedTuple):
    """Pipeline ranks whose stages have equal contents."""

    stages: tuple[StageContents, ...]
    ranks: tuple[int, ...]


class SchedulePoint(NamedTuple):
    """The start of a backward pass in one of a rank's stages. The tuples count micro-batches per local stage."""

    stage: int
    in_flight: tuple[int, ...]
    deferred: tuple[int, ...] = ()
    """Micro-batches with pending weight gradients. Empty unless this pass also defers its weight gradients."""


def get_stage_assignments(workload: Workload, layout: ParallelLayout) -> list[StageAssignment]:
    return _assign_stages(workload, tuple(layout.stage_ranks))


@functools.lru_cache(256)
def _assign_stages(workload: Workload, stage_ranks: tuple[int, ...]) -> list[StageAssignment]:
    num_layers = workload.architecture.num_layers
    # Unit 0 is the embedding, units 1 to num_layers are the layers, and the last unit is the head.
    unit_ranges = partition_stages(workload.architecture, len(stage_ranks), workload.config.data.seq_len)
    stages_by_rank: dict[int, list[StageContents]] = {}
    for rank, units in zip(stage_ranks, unit_ranges, strict=True):
        layer_indices = range(max(units.start, 1) - 1, min(units.stop - 1, num_layers))
        stage = StageContents(units.start == 0, workload.group_layers(layer_indices), units.stop == num_layers + 2)
        stages_by_rank.setdefault(rank, []).append(stage)
    ranks_by_stages: dict[tuple[StageContents, ...], list[int]] = {}
    for rank, stages in stages_by_rank.items():
        ranks_by_stages.setdefault(tuple(stages), []).append(rank)
    return [StageAssignment(contents, tuple(ranks)) for contents, ranks in ranks_by_stages.items()]


@functools.lru_cache(2**14)
def find_peak_schedule_points(
    schedule: str, pp: int, chunk_count: int, rank: int, micro_batch_count: int
) -> list[SchedulePoint]:
    """Return the points of a step at which `rank`, which has `chunk_count` stages, may reach its peak memory."""

    def clamp_counts(*counts: int) -> tuple[int, ...]:
        return tuple(min(micro_batch_count, count) for count in counts)

    if chunk_count == 1:
        return [SchedulePoint(0, clamp_counts(micro_batch_count if schedule == "afab" and pp > 1 else pp - rank))]
    if schedule == "interleaved":
        return _find_interleaved_points(pp, chunk_count, rank, micro_batch_count)
    second_stage_point = SchedulePoint(1, clamp_counts(2 * pp - 1 - rank, rank + 1), (0, 0))
    cooldown_in_flight = clamp_counts(pp - rank, 0)
    if schedule == "dualpipev":  # it splits backward passes only during warmup and cooldown
        steady_in_flight = clamp_counts(2 * pp - rank, rank + 1)
        points = [SchedulePoint(0, steady_in_flight), SchedulePoint(1, steady_in_flight)]
        if rank < pp - 1:
            points.append(second_stage_point)
        if micro_batch_count >= 2 * pp:
            points.append(SchedulePoint(0, cooldown_in_flight, clamp_counts(rank // 2, (rank + 1) // 2)))
        return points
    first_stage_point = SchedulePoint(0, clamp_counts(2 * pp - rank, min(rank, micro_batch_count - 1)), (0, 0))
    # The schedule is built for 2 * pp micro-batches. With fewer, the cooldown defers fewer weight gradients.
    deferred_count = max(0, rank - max(0, 2 * pp - micro_batch_count))
    cooldown_point = SchedulePoint(0, cooldown_in_flight, clamp_counts(deferred_count, deferred_count))
    return [second_stage_point, first_stage_point, cooldown_point]


def _find_interleaved_points(pp: int, chunk_count: int, rank: int, micro_batch_count: int) -> list[SchedulePoint]:
    """Groups of `pp` micro-batches visit each chunk in turn: forward from the first chunk, backward from the last."""

    def count_chunk_passes(pass_count: int, chunk_position: int) -> int:
        round_count, remainder = divmod(pass_count, chunk_count * pp)
        return min(micro_batch_count, round_count * pp + min(pp, max(0, remainder - chunk_position * pp)))

    warmup_count = (chunk_count - 1) * pp + 2 * (pp - 1 - rank) + 1
    group_offsets = (0, min(pp, micro_batch_count) - 1)  # the first and the last micro-batch of a group
    backward_counts = {position * pp + offset for position in range(chunk_count) for offset in group_offsets}
    points = []
    for backward_count in sorted(backward_counts):
        in_flight = []
        for chunk in range(chunk_count):
            started_count = count_chunk_passes(warmup_count + backward_count, chunk)
            finished_count = count_chunk_passes(backward_count, chunk_count - 1 - chunk)
            in_flight.append(started_count - finished_count)
        points.append(SchedulePoint(chunk_count - 1 - backward_count // pp, tuple(in_flight)))
    return points


def estimate_pipeline_seconds(
    layout: ParallelLayout, micro_batch_count: int, rank_seconds: Sequence[tuple[float, int]]
) -> float:
    """`rank_seconds` pairs a rank's time for one micro-batch with the number of ranks that take that time."""
    max_seconds = max(rank_seconds)[0]
    if layout.pp == 1:
        return micro_batch_count * max_seconds
    total_seconds = sum(seconds * rank_count for seconds, rank_count in rank_seconds)
    chunk_count = 1
    if layout.is_v_schedule:
        chunk_count = 2
    elif layout.schedule == "interleaved":
        chunk_count = layout.stages_per_rank
    # Warmup and cooldown cost one chunk on each of the other ranks. With enough micro-batches, split backward passes
    # fill most of that bubble with weight gradients.
    bubble_seconds = (total_seconds - max_seconds) / chunk_count
    if layout.is_v_schedule:
        max_filled_fraction = 2 / 3 if layout.schedule == "zero_bubble" else 1 / 3
        bubble_seconds *= 1 - min(1, micro_batch_count / (2 * layout.pp)) * max_filled_fraction
    # A lower bound for few micro-batches: the first must pass forward and backward through every stage.
    latency = total_seconds - (total_seconds - max_seconds) / 3 * (layout.schedule == "zero_bubble")
    lower_bound = latency + (micro_batch_count - 1) * max_seconds / chunk_count
    return max(micro_batch_count * max_seconds + bubble_seconds, lower_bound)
