"""Measures a device's matmul rate, memory bandwidth and interconnect. Unlike the cost model, it needs torch."""

import time
from collections.abc import Callable
from typing import Any

import torch

from fivefold.distributed.collectives import all_reduce_sum, start_all_gather
from fivefold.distributed.layout import ParallelLayout
from fivefold.distributed.mesh import DeviceMesh, MeshAxis
from fivefold.distributed.process_group import init_distributed_context
from fivefold.distributed.rank_info import RankInfo
from fivefold.kernels.matmul import cpu_supports_matmul, get_matmul_dtype, matmul

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def _measure_min_seconds(operation: Callable[[], torch.Tensor], duration: float = 0.0, min_runs: int = 2) -> float:
    """Repeat `operation` for `duration` seconds and return its minimum time, which other programs affect least."""
    run_seconds: list[float] = []
    while len(run_seconds) < min_runs or sum(run_seconds) < duration:
        start = time.perf_counter()
        operation().view(-1)[0].item()  # reading the result synchronizes with a GPU
        run_seconds.append(time.perf_counter() - start)
    return min(run_seconds)


def measure_matmul_flops(device: torch.device, dtype: torch.dtype, seconds: float = 0.1) -> float:
    """Return the FLOP/s of a large matmul, repeated for `seconds`."""
    size = 1024 if device.type == "cpu" else 4096
    dtype = get_matmul_dtype(torch.empty(0, dtype=dtype, device=device))
    a, b = torch.linspace(-1, 1, 2 * size * size, device=device).to(dtype).view(2, size, size)
    return 2 * size**3 / _measure_min_seconds(lambda: matmul(a, b.T), seconds)


def measure_link(device: torch.device, axis: MeshAxis) -> dict[str, float]:
    """Derive latency and bandwidth from a small and a large all-gather. Every rank makes the same number of calls."""

    def time_all_gather(element_count: int, run_count: int) -> float:
        buffer = torch.zeros(axis.size, max(1, element_count // axis.size), device=device)
        return _measure_min_seconds(
            lambda: start_all_gather(buffer, buffer[axis.index, None], axis).wait(), min_runs=run_count
        )

    element_count = 2**22 if device.type == "cpu" else 2**26
    latency = time_all_gather(1, 30)
    large_gather_seconds = time_all_gather(element_count, 8)
    transfer_seconds = max(large_gather_seconds - latency, large_gather_seconds / 2)
    sent_bytes = 4 * element_count * (axis.size - 1) / axis.size
    return {"link_gb_s": sent_bytes / transfer_seconds / 1e9, "link_us": latency / (axis.size - 1) * 1e6}


def measure_device(device_name: str, rank_info: RankInfo) -> dict[str, Any]:
    """On a CPU, the rates are those of one core while a second rank runs the same benchmark."""
    with init_distributed_context(rank_info, rank_info.world_size, device_name, 600) as context:
        assert context is not None
        device = context.device
        world = DeviceMesh(ParallelLayout(dp=rank_info.world_size), 1, context.wait_context).world
        is_cpu = device.type == "cpu"
        torch.set_num_threads(1)
        if is_cpu:
            precisions = [precision for precision, dtype in DTYPES.items() if cpu_supports_matmul(dtype)]
        else:
            precisions = [
                precision for precision in DTYPES if precision != "bf16" or torch.cuda.is_bf16_supported(False)
            ]
        tflops = {precision: measure_matmul_flops(device, DTYPES[precision], 0.15) / 1e12 for precision in precisions}
        a, b = torch.ones(2, 2**24 if is_cpu else 2**27, device=device)
        all_reduce_sum(torch.zeros(1, device=device), world)
        return {
            "gpu": None if is_cpu else torch.cuda.get_device_name(device),
            "devices": torch.cuda.device_count(),
            "memory": None if is_cpu else torch.cuda.get_device_properties(device).total_memory,
            "tflops": tflops,
            "memory_gb_s": 3 * a.nbytes / _measure_min_seconds(lambda: a.add_(b), 0.15) / 1e9,
            "link": measure_link(device, world) if rank_info.world_size > 1 else {},
        }
