"""Runs a layout over NCCL on any number of GPUs.

NCCL refuses two ranks on one GPU of one host. Ranks that share a GPU therefore get distinct NCCL_HOSTID values and
communicate over loopback sockets.
"""

import os
from functools import partial

import torch

from fivefold.config import load_config
from fivefold.distributed.launch import launch_local_ranks
from fivefold.tools import verification
from fivefold.training import trainer
from fivefold.training.job import Job


def _run_rank(entry, job, arguments, rank_info):
    if (gpu_count := torch.cuda.device_count()) < rank_info.world_size:
        os.environ.update(NCCL_HOSTID=f"rank-{rank_info.rank}", NCCL_NET="Socket", NCCL_NET_PLUGIN="none")
        os.environ.update(NCCL_RAS_ENABLE="0")
        rank_info = rank_info._replace(local_rank=rank_info.rank % max(1, gpu_count))
    return entry(job, rank_info, *arguments)


def _launch_ranks(entry, config, *arguments):
    job = Job.from_config(load_config(config, ["parallel.timeout_s=60"]))
    job.open_training_data()
    preload = entry.__module__, "torch.distributed.pipelining"
    return launch_local_ranks(partial(_run_rank, entry, job, arguments), job.layout.world_size, preload)


def verify_on_gpus(config):
    return _launch_ranks(verification.verify, config, 1e-5)


def train_on_gpus(config):
    return _launch_ranks(trainer.train, config)
