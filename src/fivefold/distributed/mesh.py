"""The device mesh, of shape [pp, dp, cp, tp] with tp innermost, and the process groups along its axes."""

import functools
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import numpy as np
import torch.distributed as dist

from fivefold.distributed.layout import ParallelLayout


@dataclass(frozen=True)
class MeshAxis:
    """The ranks whose mesh coordinates differ from this rank's along one axis only."""

    size: int = 1
    index: int = 0
    group: dist.ProcessGroup | None = None
    wait_context: AbstractContextManager[None] = field(default_factory=nullcontext)
    """Entered around every wait for another rank."""


class DeviceMesh:
    """Construction is a collective call. `layout.world_size` must be 1 or the size of the default process group."""

    def __init__(
        self, layout: ParallelLayout, num_kv_heads: int, wait_context: AbstractContextManager[None] | None = None
    ) -> None:
        self.layout = layout
        self._wait_context = wait_context or nullcontext()
        self._groups: list[dist.ProcessGroup] = []
        self.rank = dist.get_rank() if layout.world_size > 1 else 0
        self.world = MeshAxis(layout.world_size, self.rank, dist.group.WORLD, self._wait_context)
        dp, tp, pp, cp, ep = layout.dp, layout.tp, layout.pp, layout.cp, layout.ep
        self.tp = self._create_strided_axis(tp, stride=1)
        self.kv = self._create_strided_axis(max(1, tp // num_kv_heads), stride=1)
        """The tensor-parallel ranks that share a key-value head."""
        self.cp = self._create_strided_axis(cp, stride=tp)
        self.dp = self._create_strided_axis(dp, stride=tp * cp)
        self.pp = self._create_strided_axis(pp, stride=tp * cp * dp)
        self.ep = self._create_strided_axis(ep, stride=tp)
        self.stage_peers = self._create_strided_axis(tp * cp * dp, stride=1)
        """All the ranks that hold the same pipeline stages."""
        ranks_by_pp_index = np.arange(layout.world_size).reshape(pp, -1)
        embedding_rank_groups = ranks_by_pp_index[sorted({0, layout.stage_ranks[-1]})].T
        self.embedding_stages = self._create_axis(embedding_rank_groups)
        """The ranks that hold the first and last pipeline stages."""

        # Context-parallel ranks hold the same weights too, so ZeRO treats dp x cp as one axis.
        shard_count = layout.shard_count
        self.shards = self._create_strided_axis(shard_count, tp)
        self.replicas = self._create_strided_axis(dp * cp // shard_count, tp * shard_count)
        self.expert_shards = self.shards
        self.expert_replicas = self.replicas
        if ep > 1:
            shard_count = layout.expert_shard_count
            self.expert_shards = self._create_strided_axis(shard_count, tp * ep)
            self.expert_replicas = self._create_strided_axis(dp * cp // ep // shard_count, tp * ep * shard_count)

    @functools.cached_property
    def cpu_world(self) -> MeshAxis:
        """The world axis for CPU tensors. A user-created default process group may support only NCCL."""
        if self.world.size == 1 or "gloo" in dist.get_backend_config():
            return self.world
        with self._wait_context:
            group = dist.new_group(backend="gloo")
        assert isinstance(group, dist.ProcessGroup)
        return MeshAxis(self.world.size, self.rank, group, self._wait_context)

    def close(self) -> None:
        """Destroy the axes' process groups, whose threads poll even when idle.

        Collective call. No communication may be in flight.
        """
        if self.world.size > 1:
            dist.barrier()
        while self._groups:
            dist.destroy_process_group(self._groups.pop())

    def _create_strided_axis(self, size: int, stride: int) -> MeshAxis:
        ranks = np.arange(self.layout.world_size).reshape(-1, size, stride)
        return self._create_axis(ranks.swapaxes(1, 2).reshape(-1, size))

    def _create_axis(self, rank_groups: np.ndarray) -> MeshAxis:
        if rank_groups.shape[1] == 1:
            return MeshAxis()
        with self._wait_context:
            group, _ = dist.new_subgroups_by_enumeration(rank_groups.tolist())
        if not isinstance(group, dist.ProcessGroup):  # this rank is in none of the groups
            return MeshAxis()
        self._groups.append(group)
        index = int(np.argwhere(rank_groups == self.rank)[0, 1])
        return MeshAxis(rank_groups.shape[1], index, group, self._wait_context)
