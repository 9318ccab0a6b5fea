"""Reads this process's rank and the job's world size from the environment variables of torchrun or srun."""

import os
import re
import socket
from collections.abc import Mapping
from typing import NamedTuple

from fivefold.utils.errors import UserError


class RankInfo(NamedTuple):
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    store_address: str = ""
    """Address of the job's key-value store: `tcp://host:port` or `file://path`."""
    is_elastic: bool = False
    """Whether the launcher restarts the job on the remaining hosts after a failure."""


def read_launcher_rank_info(env: Mapping[str, str] = os.environ) -> RankInfo | None:
    if "RANK" in env and "WORLD_SIZE" in env:
        if "MASTER_ADDR" not in env or "MASTER_PORT" not in env:
            raise UserError("RANK and WORLD_SIZE are set, but MASTER_ADDR or MASTER_PORT is not")
        return RankInfo(
            rank=int(env["RANK"]),
            world_size=int(env["WORLD_SIZE"]),
            local_rank=int(env.get("LOCAL_RANK", 0)),
            local_world_size=int(env.get("LOCAL_WORLD_SIZE", 1)),
            store_address=_format_tcp_address(env["MASTER_ADDR"], env["MASTER_PORT"]),
            is_elastic=int(env.get("TORCHELASTIC_MAX_RESTARTS", 0)) > 0,
        )
    # A batch script has SLURM_NTASKS too, but only the tasks of an srun are in a step.
    node_list = env.get("SLURM_STEP_NODELIST")
    task_count = int(env.get("SLURM_STEP_NUM_TASKS", env.get("SLURM_NTASKS", 1)))
    is_job_step = bool(node_list) or ("SLURM_STEP_ID" in env and "MASTER_ADDR" in env)
    if task_count == 1 or "SLURM_PROCID" not in env or not is_job_step:
        return None
    host = env.get("MASTER_ADDR") or re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list or "").split(",")[0]
    port = env.get("MASTER_PORT") or _derive_slurm_port(env)
    local_world_size = -(-task_count // int(env.get("SLURM_STEP_NUM_NODES", 1)))
    return RankInfo(
        int(env["SLURM_PROCID"]),
        task_count,
        int(env.get("SLURM_LOCALID", 0)),
        local_world_size,
        _format_tcp_address(host, port),
    )


def _derive_slurm_port(env: Mapping[str, str]) -> int:
    job_id = int(env.get("SLURM_JOB_ID", 0))
    step_id = int(env.get("SLURM_STEP_ID", 0))
    return 20000 + (job_id * 16 + step_id) % 10000


def _format_tcp_address(host: str, port: str | int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def find_loopback_interface() -> str:
    return next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
