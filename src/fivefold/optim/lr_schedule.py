"""The learning rate as a function of the step."""

import math
from types import SimpleNamespace
from typing import Any

from fivefold.config import RunConfig
from fivefold.optim.deepspeed_schedulers import SCHEDULERS, construct_from_params
from fivefold.utils.errors import UserError


def get_learning_rate(config: RunConfig, step: int) -> float:
    """`step` counts from 1. The lr peaks at the last warm-up step, and reaches its final value at the last step."""
    schedule = config.schedule
    peak_lr = config.optimizer.lr
    if schedule.deepspeed:
        return _get_deepspeed_lr(config, schedule.deepspeed, step)
    if step < schedule.warmup_steps:
        return peak_lr * step / schedule.warmup_steps
    decay_start = max(schedule.warmup_steps, 1)
    if schedule.name == "wsd":
        decay_start = max(decay_start, config.steps - round(config.steps * schedule.decay_fraction))
    if schedule.name == "constant" or step <= decay_start:
        return peak_lr
    progress = min(1.0, (step - decay_start) / max(1, config.steps - decay_start))
    final_ratio = schedule.final_ratio
    if final_ratio is None:
        final_ratio = 0.1 if schedule.name in ("cosine", "exponential") else 0.0
    if schedule.name == "exponential":
        return peak_lr * final_ratio**progress
    decay_factor = (1 + math.cos(math.pi * progress)) / 2 if schedule.name == "cosine" else 1 - progress
    return peak_lr * (final_ratio + (1 - final_ratio) * decay_factor)


def _get_deepspeed_lr(config: RunConfig, section: dict[str, Any], step: int) -> float:
    name = str(section.get("type"))
    params = section.get("params") or {}
    peak_lr = config.optimizer.lr
    if name not in SCHEDULERS or not isinstance(params, dict):
        raise UserError(f"the DeepSpeed scheduler is {name}, and a run file has these: {', '.join(SCHEDULERS)}")
    if name == "OneCycle" and params.get("cycle_momentum", True):
        raise UserError("OneCycle's cycle_momentum changes Adam's betas, which a run file holds fixed: set it to false")
    auto_values = {"warmup_min_lr": 0.0, "warmup_max_lr": peak_lr, "total_num_steps": config.steps}
    auto_values["warmup_num_steps"] = max(1, config.schedule.warmup_steps)
    params = {key: auto_values.get(key, value) if value == "auto" else value for key, value in params.items()}
    scheduler = construct_from_params(
        SCHEDULERS[name], SimpleNamespace(param_groups=[{"lr": peak_lr}]), params, "scheduler"
    )
    scheduler.step(scheduler.last_batch_iteration + step - 1)
    return scheduler.get_last_lr()[0]
