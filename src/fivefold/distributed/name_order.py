"""Establishes a common order for named values before an all-reduce, when each rank has a subset of the names."""

from collections.abc import Iterable
from typing import Any

import torch.distributed as dist


def all_gather_names[Name: (str, tuple[str, str])](
    local_names: Iterable[Name], group: dist.ProcessGroup | None
) -> list[Name]:
    """Return the union of all ranks' names, in order of first occurrence by rank. `group=None` means one process."""
    names_by_rank: list[Any] = [list(local_names)]
    if group is not None:
        names_by_rank *= group.size()
        dist.all_gather_object(names_by_rank, names_by_rank[0], group)
    return list(dict.fromkeys(name for names in names_by_rank for name in names))
