"""`parallel: auto`: selects the planner's fastest layout for the trainer."""

from fivefold.config import ParallelConfig, RunConfig
from fivefold.distributed.layout import ParallelLayout
from fivefold.models.common.architecture import Architecture
from fivefold.planner import advice
from fivefold.planner.cluster import ClusterSpec
from fivefold.planner.search import LayoutSearch
from fivefold.planner.workload import Workload
from fivefold.utils.errors import UserError


def choose_auto_layout(
    config: RunConfig, model: Architecture, cluster: ClusterSpec, max_world_size: int, is_elastic: bool = False
) -> ParallelLayout:
    """Non-default keys of `parallel` are fixed. With `is_elastic`, the layout may use fewer than `max_world_size`."""
    changed_keys = [key for key, value in config.parallel if value not in (getattr(ParallelConfig(), key), "auto")]
    fixed_keys = ["recompute", "batch.micro_size", *(f"parallel.{key}" for key in changed_keys)]
    searches = []
    min_world_size = max_world_size // 2 + 1 if is_elastic else max_world_size
    for world_size in range(max_world_size, min_world_size - 1, -1):
        searches.append(LayoutSearch(Workload.from_config(config, model, cluster, world_size), fixed_keys))
        if estimates := searches[-1].rank_layouts():
            return estimates[0].candidate.layout
    raise UserError(" ".join(["parallel: auto found no layout.", *advice.suggest_remedies(searches[0])]))
