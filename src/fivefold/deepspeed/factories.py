"""Builds the engine config, optimizer, scheduler and loss scaler from a DeepSpeed config and a script's arguments."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fivefold.config.deepspeed_config import (
    ACCUMULATION_STEPS_KEY,
    MICRO_BATCH_SIZE_KEY,
    TRAIN_BATCH_SIZE_KEY,
    DeepSpeedConfig,
)
from fivefold.deepspeed.ops.adam import FusedAdam
from fivefold.deepspeed.ops.lamb import FusedLamb
from fivefold.optim.deepspeed_schedulers import SCHEDULERS, construct_from_params
from fivefold.optim.loss_scaler import LOSS_SCALE_SCHEMA, LossScaler
from fivefold.utils.errors import UserError
from fivefold.utils.record_schema import RecordSchema

_TRAINER_DEFAULTS = {
    "per_device_train_batch_size": 8,
    "learning_rate": 5e-5,
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "adam_epsilon": 1e-8,
    "weight_decay": 0.0,
    "max_grad_norm": 1.0,
}
"""The transformers Trainer's defaults, for "auto" values that neither `args` nor the client optimizer sets."""


def resolve_auto_values(
    config: DeepSpeedConfig, args: Any, model: nn.Module, client_optimizer: Any, world_size: int
) -> dict[str, Any]:
    """Replaces each supported "auto" in `config`, reading `args` by the Trainer's names. Returns the new values."""

    def get_argument(name: str) -> Any:
        value = getattr(args, name, None)
        return _TRAINER_DEFAULTS.get(name) if value is None else value

    global_size, micro_size, accumulation_steps = config.get_batch_sizes()
    batch_defaults = {}
    if not (global_size and micro_size):
        batch_defaults[ACCUMULATION_STEPS_KEY] = accumulation_steps or get_argument(ACCUMULATION_STEPS_KEY) or 1
    if not global_size:
        batch_defaults[MICRO_BATCH_SIZE_KEY] = get_argument("per_device_train_batch_size")
    batch_auto_values = config.fill_auto_values(batch_defaults)
    batch_sizes = config.resolve_batch_sizes(world_size)

    first_group = client_optimizer.param_groups[0] if isinstance(client_optimizer, torch.optim.Optimizer) else {}
    lr = first_group.get("lr", config.get_number("optimizer.params.lr", get_argument("learning_rate")))
    step_limits = map(get_argument, ("max_steps", "max_train_steps"))
    total_steps = next((limit for limit in step_limits if limit and limit > 0), math.inf)
    warmup_ratio = get_argument("warmup_ratio") if total_steps < math.inf else 0
    warmup = get_argument("warmup_steps") or get_argument("num_warmup_steps") or warmup_ratio or 1
    is_warmup_fraction = warmup < 1 and total_steps < math.inf
    warmup_steps = math.ceil(warmup * total_steps if is_warmup_fraction else warmup)

    model_dtype = next((parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()), None)
    has_explicit_precision = (
        get_argument("fp16")
        or get_argument("bf16")
        or config.get_bool("fp16.enabled")
        or config.get_bool("bf16.enabled")
    )
    return batch_auto_values | config.fill_auto_values(
        {
            TRAIN_BATCH_SIZE_KEY: batch_sizes.global_size,
            MICRO_BATCH_SIZE_KEY: batch_sizes.micro_size,
            ACCUMULATION_STEPS_KEY: batch_sizes.accumulation_steps,
            "gradient_clipping": get_argument("max_grad_norm"),
            "fp16.enabled": bool(get_argument("fp16") if has_explicit_precision else model_dtype == torch.float16),
            "bf16.enabled": bool(get_argument("bf16") if has_explicit_precision else model_dtype == torch.bfloat16),
            "optimizer.params.lr": lr,
            "optimizer.params.betas": [get_argument("adam_beta1"), get_argument("adam_beta2")],
            "optimizer.params.eps": get_argument("adam_epsilon"),
            "optimizer.params.weight_decay": get_argument("weight_decay"),
            "scheduler.params.warmup_min_lr": 0.0,
            "scheduler.params.warmup_max_lr": lr,
            "scheduler.params.warmup_num_steps": warmup_steps,
            "scheduler.params.total_num_steps": total_steps,
        }
    )


def build_engine_config(config: DeepSpeedConfig) -> dict[str, Any]:
    if config.tensor_parallel_size > 1:
        raise UserError(
            "the DeepSpeed config asks for automatic tensor parallelism (tensor_parallel.autotp_size), which a "
            "script's own model cannot have. `fivefold train --deepspeed` runs it as parallel.tp"
        )
    settings = config.translate_shared_settings(auto_precision="fp32", auto_clip_norm=1.0)
    settings["parallel"]["timeout_s"] = 900
    enabled_loggers = [name for name in ("tensorboard", "csv_monitor", "wandb") if config.get_bool(f"{name}.enabled")]
    if enabled_loggers:
        output_path = config.get(f"{enabled_loggers[0]}.output_path") or "."
        job_name = config.get(f"{enabled_loggers[0]}.job_name", "DeepSpeedJobName")
        settings["output"] = os.path.join(output_path, job_name)
    else:
        settings["monitor"]["enabled"] = False
    return settings


def build_optimizer(
    config: DeepSpeedConfig, model: nn.Module, client_optimizer: Any, parameters: Any, args: Any
) -> Any:
    """Prefers `client_optimizer`, then the config's, then the Trainer's AdamW. None if nothing is trainable."""
    if isinstance(client_optimizer, torch.optim.Optimizer):
        return client_optimizer
    parameters = list(model.parameters() if parameters is None else parameters)
    if client_optimizer is not None:
        return client_optimizer(parameters)
    if not any(isinstance(item, dict) or getattr(item, "requires_grad", True) for item in parameters):
        return None
    name = config.optimizer_type
    params = dict(config.get("optimizer.params", {}))
    if name is None:
        return torch.optim.AdamW(
            parameters, getattr(args, "learning_rate", _TRAINER_DEFAULTS["learning_rate"]), weight_decay=0.0
        )
    if "max_grad_norm" in params:
        raise UserError("optimizer.params.max_grad_norm is not supported: set gradient_clipping")
    if "betas" in params and isinstance(params["betas"], list):
        params["betas"] = tuple(params["betas"])
    optimizer_classes: dict[str, Any] = {
        key.lower(): value for key, value in vars(torch.optim).items() if isinstance(value, type)
    }
    optimizer_classes |= {"lamb": FusedLamb}
    if name in ("adam", "adamw"):
        is_decoupled = config.has_decoupled_weight_decay
        params.pop("adam_w_mode", None)
        params.pop("fp32_optimizer_states", None)
        if params.pop("torch_adam", False):
            optimizer_classes[name] = torch.optim.AdamW if is_decoupled else torch.optim.Adam
        else:
            optimizer_classes[name] = FusedAdam
            params["adam_w_mode"] = is_decoupled
    if name not in optimizer_classes or name in ("muon", "optimizer"):  # PyTorch's Muon is not DeepSpeed's
        raise UserError(
            f"the DeepSpeed config asks for the optimizer {config.get('optimizer.type')}, which fivefold does not "
            "build. It has Adam, AdamW, Lamb and those of torch.optim; pass any other to initialize as optimizer="
        )
    return construct_from_params(optimizer_classes[name], parameters, params, "optimizer")


def build_scheduler(config: DeepSpeedConfig, optimizer: Any, client_scheduler: Any) -> Any:
    if client_scheduler is not None:
        return client_scheduler(optimizer) if callable(client_scheduler) else client_scheduler
    if optimizer is None or not config.get("scheduler"):
        return None
    name = str(config.get("scheduler.type"))
    scheduler_class = SCHEDULERS.get(name) or getattr(torch.optim.lr_scheduler, name, None)
    if not scheduler_class:
        raise UserError(f"scheduler.type '{name}' is neither PyTorch's nor one of {', '.join(SCHEDULERS)}")
    return construct_from_params(scheduler_class, optimizer, config.get("scheduler.params", {}), "scheduler")


@dataclass
class HysteresisLossScaler(LossScaler):
    """DeepSpeed's loss scaler: it halves the scale only after `hysteresis` overflows."""

    growth_interval: int = 1000
    min_scale: float = 1.0
    hysteresis: int = 2
    consecutive_hysteresis: bool = False
    remaining_hysteresis: int = 2

    @classmethod
    def from_config(cls, config: DeepSpeedConfig) -> "HysteresisLossScaler":
        static_scale = config.get_number("fp16.loss_scale", 0)
        hysteresis = config.get_number("fp16.hysteresis", 2, is_integer=True)
        return cls(
            scale=static_scale or 2.0 ** config.get_number("fp16.initial_scale_power", 16),
            is_dynamic=not static_scale,
            growth_interval=config.get_number("fp16.loss_scale_window", 1000, minimum=1, is_integer=True),
            min_scale=config.get_number("fp16.min_loss_scale", 1),
            hysteresis=hysteresis,
            consecutive_hysteresis=config.get_bool("fp16.consecutive_hysteresis"),
            remaining_hysteresis=hysteresis,
        )

    def record_overflow(self) -> bool:
        if not self.is_dynamic or (self.remaining_hysteresis <= 1 and self.scale <= self.min_scale):
            return False
        self.steps_since_overflow = 0
        if self.remaining_hysteresis > 1:
            self.remaining_hysteresis -= 1
        else:
            self.scale = max(self.scale / 2, self.min_scale)
        return True

    def record_success(self) -> None:
        should_grow = (
            self.is_dynamic and self.steps_since_overflow > 0 and self.steps_since_overflow % self.growth_interval == 0
        )
        if should_grow or self.consecutive_hysteresis:
            self.remaining_hysteresis = self.hysteresis
        if should_grow:
            self.scale *= 2
        self.steps_since_overflow += 1

    def state_dict(self) -> dict[str, Any]:
        return _HYSTERESIS_LOSS_SCALE_SCHEMA.serialize(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.remaining_hysteresis = state.get("spare", self.remaining_hysteresis)


_HYSTERESIS_LOSS_SCALE_SCHEMA = RecordSchema(
    HysteresisLossScaler,
    LOSS_SCALE_SCHEMA.keys | {"remaining_hysteresis": "spare"},
    excluded=["growth_interval", "min_scale", "hysteresis", "consecutive_hysteresis"],  # read from the config
)
