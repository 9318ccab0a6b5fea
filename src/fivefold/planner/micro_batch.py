"""`micro_size: auto`: the number of sequences that saturates the device and fits in its memory.

The choice uses no measured rate, so it is deterministic for a machine. Exact resume depends on that.
"""

import bisect

from fivefold.config.registries import TASKS
from fivefold.distributed.layout import ParallelLayout
from fivefold.planner import memory
from fivefold.planner.workload import Candidate, Workload

_MAX_MEMORY_UTILIZATION = 0.9  # leaves memory for unbalanced experts, checkpointing and the monitor


def resolve_micro_size(workload: Workload, layout: ParallelLayout) -> int:
    micro_size = workload.config.batch.micro_size
    return choose_auto_micro_size(workload, layout, workload.config.recompute) if micro_size == "auto" else micro_size


def choose_auto_micro_size(workload: Workload, layout: ParallelLayout, recompute: str) -> int:
    config = workload.config
    hidden_size = workload.architecture.hidden_size
    local_batch_size = -(-config.batch.global_size // layout.dp)
    local_seq_len = config.data.seq_len / layout.cp
    # Above `saturation_tokens` a micro-batch is no faster per token, and on a CPU it exceeds the cache.
    if workload.cluster.is_cpu:
        saturation_tokens = max(1024, 2**19 / hidden_size)
        if TASKS[config.task].row_format == "sft":  # rows are partly padding, and few tokens reach the head
            saturation_tokens *= 3
    else:
        saturation_tokens = max(8192, 2**25 / hidden_size) * layout.tp
    if config.precision == "int8":  # every micro-batch quantizes the weights again
        saturation_tokens *= 4
    target_size = min(local_batch_size, saturation_tokens // local_seq_len)
    if layout.pp > 1:
        # Four micro-batches per stage keep the bubble below 20%, but they must not become too small to be efficient.
        min_efficient_size = min(saturation_tokens / 4 // local_seq_len, local_batch_size // layout.pp)
        target_size = min(target_size, max(local_batch_size // (4 * layout.pp), min_efficient_size))

    def exceeds_memory(micro_size: int) -> bool:
        tensor_bytes = memory.estimate_peak_memory(workload, Candidate(layout, micro_size, recompute)).total
        return memory.get_memory_utilization(workload, tensor_bytes) > _MAX_MEMORY_UTILIZATION

    max_size = max(1, int(target_size))
    if not exceeds_memory(max_size):
        return max_size
    return max(1, bisect.bisect_left(range(1, max_size), True, key=exceeds_memory))
