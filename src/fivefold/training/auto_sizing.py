"""The trainer's queries to the planner. Results depend only on nominal specifications, so ranks and restarts agree."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from fivefold.config import RunConfig
from fivefold.distributed.layout import ParallelLayout
from fivefold.distributed.rank_info import RankInfo
from fivefold.models.common.architecture import Architecture
from fivefold.planner import Estimate, advice, auto_layout, micro_batch
from fivefold.planner.cluster import GIB, ClusterSpec
from fivefold.planner.local_cluster import build_nominal_cluster, get_host_memory, has_gpu_driver
from fivefold.planner.workload import Candidate, Workload
from fivefold.utils.errors import UserError
from fivefold.utils.logging_utils import get_logger

logger = get_logger(__name__)

__all__ = [
    "choose_auto_layout",
    "describe_local_cluster",
    "explain_out_of_memory",
    "get_host_memory",
    "resolve_micro_size",
]

_OUT_OF_MEMORY_PATTERN = re.compile(
    r"MemoryError|out of memory|t allocate memory|not enough memory|STATUS_ALLOC_FAILED"
)
# A SIGKILL is attributed to the OOM killer only if the estimated memory utilization exceeds this.
_MIN_OOM_KILL_UTILIZATION = 0.7


def resolve_micro_size(
    config: RunConfig,
    architecture: Architecture,
    layout: ParallelLayout,
    itemsize: int,
    rank_memory_bytes: int,
    is_cpu: bool,
) -> int:
    if config.batch.micro_size != "auto":
        return config.batch.micro_size
    half_precision = "fp16" if config.precision == "fp16" else "bf16"
    precision = "fp32" if itemsize == 4 else half_precision
    cluster = build_nominal_cluster(None if is_cpu else "GPU", rank_memory_bytes, layout.world_size)
    workload = Workload(config, architecture, cluster, layout.world_size, precision)
    return micro_batch.resolve_micro_size(workload, layout)


def choose_auto_layout(config: RunConfig, architecture: Architecture, rank_info: RankInfo | None) -> ParallelLayout:
    """Plans for the launcher's ranks, or else for all local GPUs. On a CPU, one process already uses every core."""
    parallel = config.parallel
    min_world_size = (1 if parallel.dp == "auto" else parallel.dp) * parallel.tp * parallel.pp * parallel.cp
    cluster = describe_local_cluster(config, rank_info.local_world_size if rank_info else None, min_world_size)
    world_size = rank_info.world_size if rank_info else cluster.node.devices
    is_elastic = bool(rank_info and rank_info.is_elastic)
    return auto_layout.choose_auto_layout(config, architecture, cluster, world_size, is_elastic=is_elastic)


@contextmanager
def explain_out_of_memory(
    config: RunConfig, architecture: Architecture, layout: ParallelLayout, rank_info: RankInfo | None
) -> Iterator[None]:
    """Converts an out-of-memory error, of this process or a local rank, to a UserError with settings that fit."""

    def estimate_run() -> Estimate:
        cluster = describe_local_cluster(config, rank_info.local_world_size if rank_info else layout.world_size)
        precision = "bf16" if config.precision == "auto" else config.precision
        workload = Workload(config, architecture, cluster, layout.world_size, precision)
        micro_size = micro_batch.resolve_micro_size(workload, layout)
        return Estimate.from_candidate(workload, Candidate(layout, micro_size, config.recompute))

    # On a CPU, the OOM killer ends the process without an error message, so warn in advance.
    is_cpu = config.device == "cpu" or not has_gpu_driver()
    is_main_process = not (rank_info and rank_info.rank)
    if is_cpu and is_main_process and not estimate_run().fits:
        logger.warning(f"This may run out of memory: {advice.describe_nearest_fit(estimate_run())}")
    try:
        yield
    except (MemoryError, RuntimeError, UserError) as error:
        message = str(error).strip()
        was_killed = isinstance(error, UserError) and "SIGKILL" in message
        if was_killed and estimate_run().memory_utilization > _MIN_OOM_KILL_UTILIZATION:
            raise UserError(f"{message} {advice.describe_nearest_fit(estimate_run())}") from None
        # A local rank's error arrives as its traceback.
        exception_line = message.rpartition("\n")[2] if re.match(r"rank \d+ failed:", message) else repr(error)
        if not exception_line.startswith("UserError") and _OUT_OF_MEMORY_PATTERN.search(exception_line):
            raise UserError(f"out of memory. {advice.describe_nearest_fit(estimate_run())}") from None
        raise


def describe_local_cluster(config: RunConfig, local_world_size: int | None, cpu_world_size: int = 1) -> ClusterSpec:
    if config.device != "cpu" and has_gpu_driver():
        import torch

        if gpu_count := torch.cuda.device_count():
            gpu = torch.cuda.get_device_properties(0)
            gpu_memory_bytes = gpu.total_memory // 2**28 * 2**28
            return build_nominal_cluster(gpu.name, gpu_memory_bytes, local_world_size or gpu_count)
    # Round down: hosts of one type differ by a few MiB, and their ranks must reach the same plan.
    host_memory_bytes = get_host_memory() // GIB * GIB or get_host_memory()
    rank_count = local_world_size or cpu_world_size
    return build_nominal_cluster(None, host_memory_bytes // rank_count, rank_count)
