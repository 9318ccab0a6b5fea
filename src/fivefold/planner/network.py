"""The time of collectives, in seconds: a latency per rank, plus bytes divided by the slowest link's bandwidth."""

import functools
import math
from typing import NamedTuple

from fivefold.planner.workload import Workload


class CollectiveCostModel(NamedTuple):
    """The cost model of one process group. Rates are in bytes per second."""

    size: int
    node_count: int
    latency: float
    stall_seconds: float
    """Additional time of a collective that blocks a layer."""
    ring_rate: float
    """A ring leaves each node by as many links as the group has ranks there."""
    pair_rate: float
    """Between the two ranks farthest apart."""
    link_rate: float

    def get_all_gather_seconds(self, total_bytes: float, call_count: float = 1) -> float:
        """Time `call_count` all-gathers or reduce-scatters whose unsharded tensors sum to `total_bytes`."""
        return call_count * self.latency + total_bytes * (self.size - 1) / self.size / self.ring_rate

    def get_all_reduce_seconds(self, total_bytes: float, call_count: float = 1) -> float:
        """An all-reduce sends the bytes of two all-gathers. Across nodes it has a tree's latency, not a ring's."""
        hop_count = math.log2(self.node_count) if self.node_count > 1 else self.size - 1
        latency = call_count * hop_count * self.latency / max(1, self.size - 1)
        return 2 * (latency + self.get_all_gather_seconds(total_bytes, 0))

    def get_all_to_all_seconds(self, local_bytes: float) -> float:
        """Time an all-to-all whose input is `local_bytes` on each rank."""
        intra_node_fraction = 1 / self.node_count - 1 / self.size
        inter_node_fraction = 1 - 1 / self.node_count
        seconds_per_byte = max(intra_node_fraction / self.link_rate, inter_node_fraction / self.pair_rate)
        return self.latency + self.stall_seconds + local_bytes * seconds_per_byte

    def get_send_seconds(self, byte_count: float) -> float:
        return self.latency / (self.size - 1) + byte_count / self.pair_rate if self.size > 1 else 0


@functools.lru_cache(4096)
def build_collective_cost_model(workload: Workload, size: int, stride: int) -> CollectiveCostModel:
    """Model a group of `size` ranks whose global ranks are `stride` apart."""
    node = workload.cluster.node
    network = workload.cluster.network
    local_world_size = workload.local_world_size
    link_rate = node.link_gb_s * 1e9 * min(1, workload.cores_per_rank)
    if size == 1 or workload.world_size <= local_world_size or local_world_size % (size * stride) == 0:
        return CollectiveCostModel(size, 1, (size - 1) * node.link_us * 1e-6, 0, link_rate, link_rate, link_rate)
    node_count = min(size, max(2, -(-size * stride // local_world_size)))
    network_rate = network.gb_s * 1e9 * workload.cluster.software.network
    latency = (size - 1) * network.latency_us * 1e-6
    stall_seconds = (node_count / 2) ** 2 * network.stall_us * 1e-6
    ring_rate = 1 / (node_count / size / network_rate + (size > node_count) / link_rate)
    pair_rate = min(link_rate, network_rate)
    return CollectiveCostModel(size, node_count, latency, stall_seconds, ring_rate, pair_rate, link_rate)
