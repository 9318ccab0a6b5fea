"""Tensor memory through a step, from the allocator's events in PyTorch's trace."""

import gc
from pathlib import Path
from typing import NamedTuple

import torch
from pydantic_core import from_json

from fivefold.tools.profiling.profile_result import STEP_PHASES

_MAX_POINTS = 3000


class MemoryTimeline(NamedTuple):
    peak: int
    curve: list[tuple[float, int]]
    phases: list[tuple[str, float, float]]


def get_allocated_bytes(device: torch.device) -> int:
    """The CPU allocator has no counter, so on a CPU this sums the storages of all tensors that `gc` tracks."""
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    gc.collect()
    tensors = (item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter))
    storage_sizes = {}
    for tensor in tensors:
        if tensor.is_cpu and tensor.layout == torch.strided and _has_storage(tensor):
            storage = tensor.untyped_storage()
            storage_sizes[storage.data_ptr()] = storage.nbytes()
    return sum(storage_sizes.values())


def _has_storage(tensor: torch.Tensor) -> bool:
    return torch._C._has_storage(tensor) and not torch._is_functional_tensor(tensor)


def read_memory_timeline(path: Path, device: torch.device, initial_bytes: int) -> MemoryTimeline:
    events = [event for event in from_json(path.read_bytes())["traceEvents"] if "ts" in event]
    events.sort(key=lambda event: event["ts"])
    phase_events = [event for event in events if event.get("cat") == "user_annotation" and event["name"] in STEP_PHASES]
    start_us = phase_events[0]["ts"]
    allocated_bytes = initial_bytes
    sizes_by_address: dict[int, int] = {}
    points = [(0.0, initial_bytes)]
    for event in events:
        if event["name"] == "[memory]" and event["args"]["Device Type"] == (device.type == "cuda"):
            address = event["args"]["Addr"]
            delta_bytes = event["args"]["Bytes"]
            allocated_bytes += delta_bytes
            # The profiler misses frees by other threads. An allocation at a live block's address reveals such a free.
            if delta_bytes > 0:
                allocated_bytes -= sizes_by_address.get(address, 0)
            sizes_by_address[address] = max(0, delta_bytes)
            points.append(((event["ts"] - start_us) / 1e6, allocated_bytes))
    phases = []
    for event in phase_events:
        if event["name"] != "communication":
            start = (event["ts"] - start_us) / 1e6
            stop = (event["ts"] + event["dur"] - start_us) / 1e6
            phases.append((event["name"], start, stop))
    peak_bytes = max(byte_count for _, byte_count in points)
    return MemoryTimeline(peak_bytes, _downsample_points(points), phases)


def _downsample_points(points: list[tuple[float, int]]) -> list[tuple[float, int]]:
    """Return the minimum and the maximum of each bin of consecutive points, which preserves the peaks."""
    bin_size = -(-2 * len(points) // _MAX_POINTS)
    sampled_points = []
    for start in range(0, len(points), bin_size):
        bin_points = points[start : start + bin_size]
        minimum = min(bin_points, key=lambda point: point[1])
        maximum = max(bin_points, key=lambda point: point[1])
        sampled_points += sorted({minimum, maximum})
    return sampled_points
