"""Selects the device and process group of a user's script. An existing default group is reused."""

import atexit
import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

from fivefold.distributed.default_group import create_default_group
from fivefold.distributed.process_group import choose_device
from fivefold.distributed.rank_info import RankInfo, read_launcher_rank_info
from fivefold.utils.errors import UserError


def get_rank_info() -> RankInfo:
    ignores_launcher = os.environ.get("WORLD_SIZE") == "1" or (
        dist.is_initialized() and "MASTER_ADDR" not in os.environ
    )
    launcher_rank_info = None if ignores_launcher else read_launcher_rank_info()
    rank_info = launcher_rank_info or RankInfo()
    if not rank_info.store_address and torch.cuda.is_available():  # the script may have called set_device
        local_rank = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
        rank_info = rank_info._replace(local_rank=local_rank)
    if dist.is_initialized():
        return rank_info._replace(rank=dist.get_rank(), world_size=dist.get_world_size())
    return rank_info


def init_process_group(timeout: timedelta, allows_single_process: bool = False, backend: str | None = None) -> None:
    rank_info = get_rank_info()
    if dist.is_initialized() or (rank_info.world_size == 1 and not allows_single_process):
        return
    rendezvous: dist.Store | str = rank_info.store_address
    if rank_info.world_size == 1:
        rendezvous = dist.HashStore()
    elif "RANK" in os.environ:  # torchrun's agent already has a store
        rendezvous = "env://"
    create_default_group(rendezvous, rank_info.rank, rank_info.world_size, timeout, torch.cuda.is_available(), backend)
    atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)


def select_device(model: nn.Module, requested_device: str) -> torch.device:
    """A model that is already on a GPU stays on it, unless `requested_device` is "cpu"."""
    if requested_device not in ("auto", "cpu", "cuda"):
        raise UserError(f"device is {requested_device}, and an engine in your own loop runs on cpu or cuda")
    model_gpu = next((parameter.device for parameter in model.parameters() if parameter.is_cuda), None)
    if model_gpu is None or requested_device == "cpu":
        return choose_device(requested_device, get_rank_info())
    torch.cuda.set_device(model_gpu)
    return model_gpu
