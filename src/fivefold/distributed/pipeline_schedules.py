"""The order of a rank's work in a step, taken from `torch.distributed.pipelining`.

Only the order is taken. That library's runtime needs micro-batches of one shape, and finds weight gradients by
walking autograd's graph, which ours do not pass through. Every use of its private names is in this file.
"""

import functools
from collections import Counter
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

from fivefold.distributed.layout import ParallelLayout

ActionKind = Literal["F", "B", "I", "W", "SEND_F", "RECV_F", "SEND_B", "RECV_B"]


class PipelineAction(NamedTuple):
    kind: ActionKind
    """F: forward. B: backward. I and W: its two halves, for the input and for the weights."""
    stage: int
    micro_batch: int


@functools.cache
def build_pipeline_schedule(layout: ParallelLayout, micro_batches: int, training: bool) -> list[list[PipelineAction]]:
    """For each pipeline rank. Between any two ranks, both see the sends and receives in the same order."""
    kinds: tuple[ActionKind, ...] = ("F", "B", "I", "W") if training else ("F",)
    if layout.pp == 1:
        return [[PipelineAction(kind, 0, index) for index in range(micro_batches) for kind in kinds[:2]]]

    from torch.distributed.pipelining import schedules

    def name(action: Any) -> Any:
        return str(action).strip("0123456789")

    computing: dict[int, list[Any]] = {}
    for rank, order in _order(layout, micro_batches).items():
        computing[rank], forwards = [], Counter[int]()
        for action in (part for whole in order if whole for part in whole.sub_actions or [whole]):
            if name(action) == "F":  # numbered afresh: torch's listing of 1F1B starts the last rank's at 1
                action = action._replace(microbatch_index=forwards[action.stage_index])
                forwards[action.stage_index] += 1
            if name(action) in kinds and action.microbatch_index < micro_batches:
                computing[rank].append(action)
    complete = schedules._add_send_recv(computing, layout.stage_ranks.__getitem__, len(layout.stage_ranks))
    return [
        [PipelineAction(name(a), a.stage_index, a.microbatch_index or 0) for a in complete[rank]]
        for rank in range(layout.pp)
    ]


def _order(layout: ParallelLayout, micro_batches: int) -> dict[int, list[Any]]:
    """For at least `micro_batches`: the schedules refuse some counts, and the surplus is dropped later."""
    from torch.distributed.pipelining import schedules

    count = len(layout.stage_ranks)
    enough = max(count, -(-micro_batches // layout.pp) * layout.pp)
    stages: list[Any] = [
        SimpleNamespace(stage_index=index, num_stages=count, group_size=layout.pp, group_rank=0, submod=None)
        for index, rank in enumerate(layout.stage_ranks)
        if rank == 0
    ]
    schedule: Any = {
        "afab": schedules.ScheduleGPipe,
        "1f1b": schedules.Schedule1F1B,
        "interleaved": schedules.ScheduleInterleaved1F1B,
        "zero_bubble": schedules.ScheduleZBVZeroBubble,
        "dualpipev": schedules.ScheduleDualPipeV,
    }[layout.schedule]
    return schedule(stages if len(stages) > 1 else stages[0], enough).pipeline_order
