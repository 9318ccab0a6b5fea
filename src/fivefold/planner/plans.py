"""`estimate` and `plan_layouts`, from a run file and a cluster's name."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fivefold.config import ConfigLike, RunConfig, load_config
from fivefold.distributed.layout import MAX_WORLD_SIZE, check_sequence_length, choose_layout
from fivefold.models.common.architecture import Architecture
from fivefold.models.model_source import read_architecture
from fivefold.planner import advice, micro_batch
from fivefold.planner.auto_layout import choose_auto_layout
from fivefold.planner.cluster import ClusterLike, ClusterSpec, list_builtin_clusters, load_builtin_cluster, read_cluster
from fivefold.planner.estimates import Estimate
from fivefold.planner.local_cluster import load_local_cluster
from fivefold.planner.search import LayoutSearch
from fivefold.planner.workload import Candidate, Workload
from fivefold.utils.errors import UserError


@dataclass(frozen=True)
class Plan:
    workload: Workload
    layouts: list[Estimate]
    """The best estimate of each layout that fits, fastest first."""
    evaluated: list[Estimate]
    """Every evaluated combination of layout, micro-batch size, recomputation and schedule that fits."""
    oversized_count: int
    """The number of valid layouts that do not fit."""
    advice: list[str]
    """Suggested changes, if no layout fits."""

    @property
    def total_tokens(self) -> int:
        """Summed over all steps of the run."""
        config = self.workload.config
        return config.steps * config.batch.global_size * config.data.seq_len

    def to_dict(self, tokens: float | None = None) -> dict[str, Any]:
        workload = self.workload
        tokens = tokens or self.total_tokens
        return {
            "version": 1,
            "cluster": workload.cluster.name,
            "basis": workload.cluster.basis,
            "devices": workload.world_size,
            "precision": workload.precision,
            "tokens": tokens,
            "layouts": [
                row.to_dict() | {"days": row.get_days(tokens), "cost": row.get_cost(tokens)} for row in self.layouts
            ],
            "too_large": self.oversized_count,
            "advice": self.advice,
        }


def estimate(config: ConfigLike, cluster: ClusterLike = "aws-p5") -> Estimate:
    """The memory and speed of the run file's own layout. `cluster` is a built-in name, `local` or a file.

    `dp: auto` and `parallel: auto` fill one node. On a CPU they take one process, as `train` does.
    """
    config, model, cluster_spec = _load_inputs(config, cluster)
    parallel = config.parallel
    node_size = cluster_spec.node.devices
    if getattr(parallel, "auto", False):
        layout = choose_auto_layout(config, model, cluster_spec, 1 if cluster_spec.is_cpu else node_size)
    else:
        world_size = None
        if parallel.dp == "auto" and not cluster_spec.is_cpu:
            replica_size = parallel.tp * parallel.pp * parallel.cp
            world_size = node_size // replica_size * replica_size or None
        layout = choose_layout(config, model, world_size)
    workload = Workload.from_config(config, model, cluster_spec, layout.world_size)
    micro_size = micro_batch.resolve_micro_size(workload, layout)
    return Estimate.from_candidate(workload, Candidate(layout, micro_size, config.recompute))


def plan_layouts(
    config: ConfigLike, cluster: ClusterLike, devices: int | None = None, fixed_keys: Collection[str] = ()
) -> Plan:
    """Ranks the layouts of `devices` ranks; by default, one node. The keys in `fixed_keys` are not searched."""
    if devices is not None and not 1 <= devices <= MAX_WORLD_SIZE:
        raise UserError(f"the number of devices must be from 1 to {MAX_WORLD_SIZE:,}, not {devices:,}")
    config, model, cluster_spec = _load_inputs(config, cluster)
    search = LayoutSearch(
        Workload.from_config(config, model, cluster_spec, devices or cluster_spec.node.devices), fixed_keys
    )
    layouts = search.rank_layouts()
    return Plan(
        search.workload,
        layouts,
        search.evaluated,
        len(search.oversized_layouts),
        [] if layouts else advice.suggest_remedies(search),
    )


def _load_inputs(source: ConfigLike, cluster: ClusterLike) -> tuple[RunConfig, Architecture, ClusterSpec]:
    config = load_config(source)
    model = read_architecture(config.model, config.task)
    check_sequence_length(config, model)
    return config, model, find_cluster(cluster, config.device)


def find_cluster(cluster: ClusterLike, device: str = "auto") -> ClusterSpec:
    if isinstance(cluster, ClusterSpec):
        return cluster
    if cluster == "local":
        return load_local_cluster(device)
    if cluster in list_builtin_clusters():
        return load_builtin_cluster(os.fspath(cluster))
    path = os.path.expanduser(cluster)
    if not os.path.exists(path):
        raise UserError(f"cluster '{cluster}' is neither a file nor one of local, {', '.join(list_builtin_clusters())}")
    return read_cluster(Path(path))
