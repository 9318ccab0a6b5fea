"""`deepspeed.utils`: logging, and unsharded tensors for debugging. Each `safe_get_*` function is a collective call."""

import logging
from collections.abc import Collection

import torch.distributed as dist
from torch import Tensor

from fivefold.deepspeed.runtime.dataloader import RepeatingLoader
from fivefold.distributed.module_sharding.module_state import get_module_state
from fivefold.utils.errors import UserError

__all__ = ["RepeatingLoader", "log_dist", "logger", "safe_get_full_fp32_param", "safe_get_full_grad"]
logger = logging.getLogger(__name__)
if logger.level == logging.NOTSET:  # a script's log_dist messages are hidden by default, unlike fivefold's own
    logger.setLevel(logging.WARNING)


def log_dist(message: str, ranks: Collection[int] | None = None, level: int = logging.INFO) -> None:
    rank = dist.get_rank() if dist.is_initialized() else -1
    if rank < 0 or {-1, rank} & set(ranks or ()):
        logger.log(level, "[Rank %d] %s", rank, message)


def safe_get_full_fp32_param(param: Tensor) -> Tensor | None:
    state = get_module_state(param)
    return state.gather_full_tensor(param) if state else None


def safe_get_full_grad(param: Tensor) -> Tensor | None:
    """After the step's last backward pass. Under fp16 it includes the loss scale."""
    state = get_module_state(param)
    if not state or not state.bindings[param].bucket.is_trainable:
        return param.grad
    if not state.has_all_gradients:
        raise UserError("the full gradient exists only between the step's last engine.backward and engine.step")
    return state.gather_full_tensor(param, gradient=True)
