"""The `local` cluster: this machine. Its sizes are read, and its rates are measured once and cached."""

import hashlib
import json
import os
import platform
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

from fivefold.planner.cluster import GIB, ClusterSpec, find_cluster_for_device, load_builtin_cluster

_CACHE_VERSION = 1


def get_host_memory() -> int:
    """Return total bytes, not free bytes: exact resume requires automatic settings to be the same on every start."""
    limits = [psutil.virtual_memory().total]
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def get_core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def build_nominal_cluster(gpu_name: str | None, memory_bytes: int, local_world_size: int) -> ClusterSpec:
    """Describe nodes of `local_world_size` ranks with `memory_bytes` each.

    The rates come from data sheets, so they are equal on every rank. An unknown `gpu_name` gets the A100's rates.
    """
    node = {"devices": local_world_size}
    if gpu_name is None:
        memory_gib = memory_bytes * local_world_size / GIB
        return load_builtin_cluster("cpu").apply_overrides({"device": {"memory_gib": memory_gib}, "node": node})
    base_cluster = find_cluster_for_device(gpu_name) or load_builtin_cluster("a100")
    device = {"name": gpu_name, "memory_gib": memory_bytes / GIB}
    return base_cluster.apply_overrides({"name": gpu_name, "device": device, "node": node})


def load_local_cluster(device: str = "auto", remeasure: bool = False) -> ClusterSpec:
    path = _get_cache_path(device)
    if not remeasure:
        with suppress(OSError, ValueError, KeyError, TypeError):
            return _build_measured_cluster(json.loads(path.read_bytes()))
    rates = _measure_rates(device)
    with suppress(OSError):  # if the cache is not writable, every call measures again
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_suffix(f".{os.getpid()}")
        temporary_path.write_text(json.dumps(rates))
        temporary_path.replace(path)
    return _build_measured_cluster(rates)


def _build_measured_cluster(rates: dict[str, Any]) -> ClusterSpec:
    gpu_name = rates["gpu"]
    if gpu_name:
        device_count = rates["devices"]
        memory_bytes = rates["memory"]
        description = f"{device_count} x {gpu_name}"
    else:
        device_count = get_core_count()
        memory_bytes = get_host_memory() // device_count
        description = f"{device_count} CPU core{'s' * (device_count > 1)}"
    settings: dict[str, Any] = build_nominal_cluster(gpu_name, memory_bytes, device_count).model_dump()
    settings |= {"name": "local", "basis": "measured on this machine", "description": description}
    settings["device"] |= {"tflops": rates["tflops"], "memory_gb_s": rates["memory_gb_s"], "price_per_hour": None}
    settings["node"] |= {"count": 1, "host_memory_gib": get_host_memory() / GIB} | rates["link"]
    if gpu_name:  # the measured rates already include the efficiency of large kernels
        settings["software"] |= {"matmul": 0.9, "attention": 0.55, "memory": 0.9}
    return ClusterSpec.model_validate(settings)


def _get_cache_path(device: str) -> Path:
    """The key identifies the host, because several hosts may share a home directory."""
    cache_key = [_CACHE_VERSION, platform.node(), platform.machine(), get_core_count(), version("torch")]
    if has_gpu_driver():
        cache_key += [device == "cpu", os.environ.get("CUDA_VISIBLE_DEVICES")]
    digest = hashlib.sha256(json.dumps(cache_key).encode()).hexdigest()[:16]
    return get_cache_directory() / "clusters" / f"local-{digest}.json"


def get_cache_directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fivefold")
    return Path(os.environ.get("FIVEFOLD_CACHE") or default).expanduser()


def has_gpu_driver() -> bool:
    return any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")))


def _measure_rates(device: str) -> dict[str, Any]:
    """Measure in subprocesses, so that the caller does not import torch and its thread count does not change."""
    from functools import partial

    from fivefold.distributed.launch import launch_local_ranks

    module = "fivefold.planner.microbenchmarks"
    if device != "cpu" and has_gpu_driver():
        rates = launch_local_ranks(partial(_measure_on_rank, module, "auto"), 1, preload=(module,))
        if rates["devices"] > 1:
            rates = launch_local_ranks(partial(_measure_on_rank, module, "cuda"), rates["devices"], preload=(module,))
        if rates["gpu"]:
            return rates
    return launch_local_ranks(partial(_measure_on_rank, module, "cpu"), 2, preload=(module,))


def _measure_on_rank(module: str, device: str, rank_info: object) -> dict[str, Any]:
    import importlib

    return importlib.import_module(module).measure_device(device, rank_info)
