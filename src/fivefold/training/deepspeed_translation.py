"""`train --deepspeed FILE`: applies a DeepSpeed config to a run file. "auto" keeps the run file's value."""

import os
from collections.abc import Mapping
from typing import Any

from fivefold.config import RunConfig, load_config
from fivefold.config.deepspeed_config import ACCUMULATION_STEPS_KEY, AUTO, TRAIN_BATCH_SIZE_KEY, DeepSpeedConfig
from fivefold.distributed.layout import resolve_layout
from fivefold.distributed.rank_info import read_launcher_rank_info
from fivefold.optim.lr_schedule import get_learning_rate
from fivefold.training.job import count_local_devices
from fivefold.utils.errors import UserError

_ADAM_DEFAULTS = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0, "bias_correction": True}
_OPTIMIZER_DEFAULTS: dict[str, dict[str, Any]] = {
    "adam": _ADAM_DEFAULTS,
    "adamw": _ADAM_DEFAULTS,
    "lamb": _ADAM_DEFAULTS | {"max_coeff": 10.0, "min_coeff": 0.01},
    "sgd": {"lr": 1e-3, "momentum": 0.0},
}
_RENAMED_PARAMS = {"max_coeff": "trust_max", "min_coeff": "trust_min"}
_IGNORED_PARAMS = ("torch_adam", "fp32_optimizer_states", "set_grad_none", "foreach", "fused", "adam_w_mode")
"""These affect only speed, apart from `adam_w_mode`, which `has_decoupled_weight_decay` reads."""


def apply_deepspeed_config(
    config: RunConfig, source: Mapping[str, Any] | str | os.PathLike[str]
) -> tuple[RunConfig, list[str]]:
    """Returns the merged config, and the notes to show to the user."""
    deepspeed_config = DeepSpeedConfig(source)
    raw_config = config.model_dump(exclude_unset=True)
    shared_settings = deepspeed_config.translate_shared_settings(config.precision, config.optimizer.clip_norm)
    parallel = {"dp": "auto"} | raw_config.get("parallel", {})  # use all devices, as DeepSpeed's launcher does
    if deepspeed_config.get("zero_optimization"):
        parallel |= shared_settings["parallel"]
    if deepspeed_config.tensor_parallel_size:
        parallel["tp"] = deepspeed_config.tensor_parallel_size
    raw_config["parallel"] = parallel
    precision_keys = ("fp16.enabled", "bf16.enabled", "torch_autocast.enabled")
    has_explicit_precision = any(deepspeed_config.get(key) is not None for key in precision_keys)
    raw_config["precision"] = (
        shared_settings["precision"] if has_explicit_precision else raw_config.get("precision", "fp32")
    )
    raw_config["optimizer"] = (
        raw_config.get("optimizer", {}) | _translate_optimizer(deepspeed_config) | shared_settings["optimizer"]
    )
    if deepspeed_config.get("scheduler"):
        scheduler = {
            "type": deepspeed_config.get("scheduler.type"),
            "params": deepspeed_config.get("scheduler.params", {}),
        }
        raw_config["schedule"] = raw_config.get("schedule", {}) | {"deepspeed": scheduler}
    elif deepspeed_config.optimizer_type and not deepspeed_config.is_auto("optimizer.params.lr"):
        raw_config["schedule"] = {"name": "constant"} | raw_config.get("schedule", {})
    if shared_settings["monitor"]:
        raw_config["monitor"] = raw_config.get("monitor", {}) | shared_settings["monitor"]
    config = load_config(raw_config)
    rank_info = read_launcher_rank_info()
    world_size = rank_info.world_size if rank_info else count_local_devices(config)
    raw_config["batch"] = _translate_batch(deepspeed_config, config, resolve_layout(config.parallel, world_size).dp)
    get_learning_rate(config, 1)  # validates the scheduler's parameters before any rank starts
    return load_config(raw_config), deepspeed_config.notes


def _translate_batch(deepspeed_config: DeepSpeedConfig, config: RunConfig, dp: int) -> dict[str, Any]:
    global_size, micro_size, accumulation_steps = deepspeed_config.get_batch_sizes()
    run_batch = config.batch
    is_accumulation_auto = deepspeed_config.is_auto(ACCUMULATION_STEPS_KEY)
    has_only_global_size = global_size and not (micro_size or accumulation_steps)
    if has_only_global_size and (is_accumulation_auto or "micro_size" in run_batch.model_fields_set):
        return {"global_size": global_size, "micro_size": run_batch.micro_size}
    defers_global_size = deepspeed_config.is_auto(TRAIN_BATCH_SIZE_KEY) or is_accumulation_auto
    if global_size or (micro_size and (accumulation_steps or not defers_global_size)):
        batch_sizes = deepspeed_config.resolve_batch_sizes(dp)
        return {"global_size": batch_sizes.global_size, "micro_size": batch_sizes.micro_size}
    if accumulation_steps and run_batch.micro_size == "auto":
        micro_size = -(-run_batch.global_size // (dp * accumulation_steps))
    return {"global_size": run_batch.global_size, "micro_size": micro_size or run_batch.micro_size}


def _translate_optimizer(deepspeed_config: DeepSpeedConfig) -> dict[str, Any]:
    name = deepspeed_config.optimizer_type
    explicit_params = deepspeed_config.get("optimizer.params", {})
    if name is None:
        return {}
    if name not in _OPTIMIZER_DEFAULTS:
        raise UserError(
            f"the DeepSpeed config asks for the optimizer {deepspeed_config.get('optimizer.type')}, and `train` has "
            "Adam, AdamW, Lamb and SGD. A script that calls fivefold.deepspeed.initialize can use any of PyTorch's"
        )
    defaults = _OPTIMIZER_DEFAULTS[name]
    torch_adam_defaults = {"weight_decay": 0.01} if explicit_params.get("torch_adam") else {}
    params = defaults | torch_adam_defaults | explicit_params
    uses_l2_penalty = not deepspeed_config.has_decoupled_weight_decay
    if uses_l2_penalty and params.get("weight_decay"):
        raise UserError(
            "the DeepSpeed config asks for weight_decay as an L2 penalty, and `train` has only decoupled weight decay"
        )
    for key, value in explicit_params.items():
        if value and key not in defaults and key not in _IGNORED_PARAMS:
            raise UserError(f"the DeepSpeed config sets optimizer.params.{key}, which `train` does not have")
    settings = {_RENAMED_PARAMS.get(key, key): params[key] for key in defaults if str(params[key]).lower() != AUTO}
    if name == "lamb" and settings.get("bias_correction"):
        settings["bias_correction"] = "rate"
    settings |= {"name": "adamw" if name == "adam" else name, "decay_vectors": True, "independent_decay": None}
    if uses_l2_penalty:
        settings["weight_decay"] = 0.0
    return settings
