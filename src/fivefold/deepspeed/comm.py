"""`deepspeed.comm`: torch.distributed, and `init_distributed`."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from fivefold.distributed.process_group import choose_device
from fivefold.engine import process_setup

_OPEN_MPI_VARIABLES = {
    "RANK": "OMPI_COMM_WORLD_RANK",
    "WORLD_SIZE": "OMPI_COMM_WORLD_SIZE",
    "LOCAL_RANK": "OMPI_COMM_WORLD_LOCAL_RANK",
    "LOCAL_WORLD_SIZE": "OMPI_COMM_WORLD_LOCAL_SIZE",
}


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = 29500,
    verbose: bool = True,
    timeout: timedelta = timedelta(minutes=30),
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    config: Any = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Creates the process group of a torchrun, srun or mpirun job. A standalone process gets a group of size 1."""
    if auto_mpi_discovery and "RANK" not in os.environ and "OMPI_COMM_WORLD_RANK" in os.environ:
        os.environ.update({name: os.environ[mpi_name] for name, mpi_name in _OPEN_MPI_VARIABLES.items()})
        os.environ.setdefault("MASTER_PORT", str(distributed_port))
    backend = dist_backend if torch.cuda.is_available() or dist_backend == "mpi" else "gloo"
    if init_method and not dist.is_initialized():
        rank = int(os.environ.get("RANK", rank)) if rank < 0 else rank
        world_size = int(os.environ.get("WORLD_SIZE", world_size)) if world_size < 0 else world_size
        dist.init_process_group(backend, init_method, timeout, world_size, rank)
    rank_info = process_setup.get_rank_info()
    choose_device("auto", rank_info)
    process_setup.init_process_group(timeout, allows_single_process=True, backend=backend)
    os.environ.setdefault("LOCAL_RANK", str(rank_info.local_rank))


def get_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def get_world_group() -> Any:
    return dist.group.WORLD


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(dist, name)
