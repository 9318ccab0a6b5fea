"""Collectives for Python objects, broadcasts and error synchronization."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fivefold.distributed.mesh import MeshAxis
from fivefold.utils.errors import UserError


def broadcast_tensor(x: Tensor, axis: MeshAxis, source: int = 0) -> Tensor:
    """Broadcast `x` in place. It is sent as bytes, because gloo does not support every dtype."""
    if axis.size > 1 and x.numel():
        with axis.wait_context:
            dist.broadcast(x.view(-1).view(torch.uint8), group=axis.group, group_src=source)
    return x


def all_gather_object[R](value: R, axis: MeshAxis) -> list[R]:
    values_by_rank = [value] * axis.size
    if axis.size > 1:
        with axis.wait_context:
            dist.all_gather_object(values_by_rank, value, axis.group)
    return values_by_rank


def run_and_sync_errors[R](function: Callable[[], R], axis: MeshAxis) -> R:
    """Call `function` on every rank and return rank 0's result. A `UserError` on any rank is raised on all ranks."""
    try:
        local_result: Any = function()
    except UserError as error:
        local_result = error
    results = all_gather_object(local_result, axis)
    for result in results:
        if isinstance(result, UserError):
            raise result
    return results[0]
