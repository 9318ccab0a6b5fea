"""XLA devices and their mesh. On CPU, the device count is configurable until JAX initializes its backend."""

import time
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mesh_utils import create_device_mesh
from jax.sharding import Mesh

from fivefold.distributed.layout import ParallelLayout
from fivefold.utils.errors import UserError

DATA_PARALLEL_AXES = "replicas", "shards"
"""The two factors of the data-parallel axis: devices with the same ZeRO shard, and devices with different shards."""


def get_devices(min_device_count: int) -> list[Any]:
    with suppress(RuntimeError):  # raised if JAX is already initialized
        jax.config.update("jax_num_cpu_devices", max(min_device_count, jax.config.values["jax_num_cpu_devices"]))
    try:
        return jax.devices()
    except RuntimeError as error:
        raise UserError(f"device is xla, but JAX cannot start: {str(error).splitlines()[0]}") from None


def needs_new_process(min_device_count: int) -> bool:
    devices = get_devices(min_device_count)
    return devices[0].platform == "cpu" and len(devices) < min_device_count


def build_mesh(layout: ParallelLayout) -> Mesh:
    devices = get_devices(layout.world_size)
    shape = (layout.dp // layout.shard_count, layout.shard_count, layout.tp)
    if jax.process_count() > 1:
        raise UserError(f"device: xla does not support several hosts, and this slice has {jax.process_count()}")
    if len(devices) < layout.world_size:
        raise UserError(f"dp x tp is {layout.world_size}, but XLA has {len(devices)} {devices[0].device_kind} devices")
    # The mesh can follow the physical interconnect topology only if it uses every device.
    uses_all_devices = len(devices) == layout.world_size
    device_grid = create_device_mesh(shape) if uses_all_devices else np.reshape(devices[: layout.world_size], shape)
    return Mesh(device_grid, (*DATA_PARALLEL_AXES, "tp"))


def measure_matmul_flops(device: Any, dtype: Any) -> float:
    """Return the FLOP/s of the fastest of several large matmuls."""
    size = 1024 if device.platform == "cpu" else 8192
    durations = []
    x = jnp.asarray(np.ones((size, size), dtype), device=device)
    for _ in range(5):
        start_time = time.perf_counter()
        jnp.matmul(x, x, precision="highest" if x.itemsize == 4 else None).block_until_ready()
        durations.append(time.perf_counter() - start_time)
    return 2 * size**3 / min(durations)
