"""The DeepSpeed job that will load a ZeRO checkpoint. It loads by position, so the writer must match its layout."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fivefold.checkpoint.formats.deepspeed import flat_layout
from fivefold.checkpoint.formats.deepspeed.exporter import get_hyperparameters
from fivefold.checkpoint.formats.deepspeed.flat_layout import FlatGroup, ShapesByName, get_config_section
from fivefold.checkpoint.formats.deepspeed.json_state import decode_json_state
from fivefold.checkpoint.formats.deepspeed.target_groups import build_target_groups
from fivefold.checkpoint.formats.deepspeed.torch_writer import PickleCall, PickleGlobal
from fivefold.checkpoint.view import Checkpoint
from fivefold.utils.errors import UserError

_LOSS_SCALER_MODULE = "deepspeed.runtime.fp16.loss_scaler"
ADAM_DEFAULTS = {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}


@dataclass
class TargetJob:
    stage: int
    world_size: int
    config: dict[str, Any]
    dtype: np.dtype[Any]
    """The compute dtype."""
    group_hyperparameters: list[dict[str, Any]]
    """Each optimizer group's hyperparameters."""
    group_shapes: list[ShapesByName]
    """Each optimizer group's parameters, in the training script's order."""
    uses_fused_adam: bool

    def build_flat_groups(self, shapes: ShapesByName) -> list[FlatGroup]:
        """The flat groups that the job will build for the optimizer group with the parameters `shapes`."""
        if self.stage == 3:
            sub_group_size = _get_config_number(
                get_config_section(self.config, "zero_optimization"), "sub_group_size", 1e9
            )
            sub_groups = flat_layout.split_sub_groups(shapes, self.world_size, sub_group_size)
            return [FlatGroup(sub_group, self.world_size, stage=3) for sub_group in sub_groups]
        if flat_layout.is_flat_option_enabled(self.config, self.stage, "round_robin_gradients"):
            shapes = {name: shapes[name] for name in flat_layout.apply_round_robin(list(shapes), self.world_size)}
        is_aligned = flat_layout.is_flat_option_enabled(self.config, self.stage, "parameter_alignment")
        gaps = flat_layout.get_alignment_gaps(shapes, self.dtype.itemsize) if is_aligned else None
        partition_count = self.world_size if self.stage else 1
        return [FlatGroup(shapes, partition_count, self.stage, gaps)]

    def get_scaler_attributes(self, saved_loss_scale: float | None) -> dict[str, Any]:
        """The loss scaler's attributes. A dynamic scaler resumes from `saved_loss_scale`, if there is one."""
        fp16_config = get_config_section(self.config, "fp16")
        static_scale = _get_config_number(fp16_config, "loss_scale", 0) if self.dtype == np.float16 else 1.0
        if static_scale:
            return {"cur_scale": static_scale, "dynamic": False}
        hysteresis = int(_get_config_number(fp16_config, "hysteresis", 2))
        return {
            "cur_scale": saved_loss_scale or 2 ** _get_config_number(fp16_config, "initial_scale_power", 16),
            "dynamic": True,
            "cur_iter": 0,
            "last_overflow_iter": -1,
            "scale_factor": 2.0,
            "scale_window": int(_get_config_number(fp16_config, "loss_scale_window", 1000)),
            "min_scale": _get_config_number(fp16_config, "min_loss_scale", 1),
            "delayed_shift": hysteresis,
            "cur_hysteresis": hysteresis,
            "consecutive_hysteresis": fp16_config.get("consecutive_hysteresis") is True,
            "raise_error_at_min_scale": True,
            "dtype": PickleGlobal("torch", "float16"),
        }

    def get_scaler_state(self, saved_loss_scale: float | None) -> dict[str, Any]:
        """ZeRO uses the unpickled scaler object directly, so the pickle must name DeepSpeed's class."""
        attributes = self.get_scaler_attributes(saved_loss_scale)
        if attributes["dynamic"]:
            scaler = PickleCall(
                PickleGlobal(_LOSS_SCALER_MODULE, "DynamicLossScaler"), (1.0, 1, 1, 1, False), attributes
            )
        else:
            scaler = PickleCall(PickleGlobal(_LOSS_SCALER_MODULE, "LossScaler"), (), attributes)
        return {"loss_scaler": scaler, "dynamic_loss_scale": attributes["dynamic"], "overflow": False}


def plan_target_job(
    source: Checkpoint, world_size: int | None, stage: int | None, ds_config: dict[str, Any] | None, groups: str | None
) -> TargetJob:
    """An argument that is None defaults to the value of the job that saved `source`."""
    source_job = decode_json_state(source.metadata.deepspeed)
    if _get_config_number(get_config_section(ds_config or {}, "tensor_parallel"), "autotp_size", 1) > 1:
        raise UserError("Native checkpoints are not written for tensor parallelism. Use --to deepspeed-universal.")
    config = dict(ds_config if ds_config is not None else source_job.get("ds_config") or {})
    config.pop("tensor_parallel", None)
    if stage is None:
        stage = get_config_section(ds_config or {}, "zero_optimization").get("stage", source_job.get("stage"))
    if stage is None:
        raise UserError(f"Give the target job's --stage: {source.path} does not say which to use.")
    if stage not in (0, 1, 2, 3):
        raise UserError(f"The ZeRO stage must be 0, 1, 2 or 3, not {stage!r}.")
    if world_size is None:
        world_size = source_job.get("world_size") or (1 if stage == 0 else None)
    if world_size is None:
        raise UserError(f"Give the target job's --world-size: {source.path} does not say which to use.")
    if world_size < 1:
        raise UserError(f"--world-size must be at least 1, not {world_size}.")
    configured_dtype = flat_layout.get_compute_dtype_name(config) if config else None
    dtype = configured_dtype or source_job.get("dtype") or "float32"
    config["zero_optimization"] = {**get_config_section(config, "zero_optimization"), "stage": stage}

    target_groups = [group for group in build_target_groups(source, groups, by_position=True) if group["params"]]
    if not target_groups:
        raise UserError(
            f"DeepSpeed loads a native checkpoint by position, and {source.path} does not say how the job groups its "
            "parameters. State that with --groups, or use --to deepspeed-universal, which loads by name."
        )
    if groups is None and not source_job:
        source.notes.append(
            f"The job must build the same {len(target_groups)} optimizer groups as the source, in the same order. "
            "If it does not, use --groups or --to deepspeed-universal."
        )
    optimizer_config = get_config_section(config, "optimizer")
    if optimizer_config:
        is_adam = str(optimizer_config.get("type")).lower() in ("adam", "adamw")
        uses_fused_adam = is_adam and not get_config_section(optimizer_config, "params").get("torch_adam")
    else:
        uses_fused_adam = "bias_correction" in target_groups[0] and "amsgrad" not in target_groups[0]
    group_shapes = [
        {name: source.tensors[f"param/{name}"].shape for name in group["params"]} for group in target_groups
    ]
    compute_dtype = np.dtype(dtype)
    group_hyperparameters = [_resolve_hyperparameters(group, optimizer_config) for group in target_groups]
    return TargetJob(stage, world_size, config, compute_dtype, group_hyperparameters, group_shapes, uses_fused_adam)


def _resolve_hyperparameters(group: dict[str, Any], optimizer_config: dict[str, Any]) -> dict[str, Any]:
    """Loading replaces all of the job's hyperparameters, so the result must have every one that Adam reads."""
    configured = get_config_section(optimizer_config, "params")
    configured = {key: configured[key] for key in ("lr", *ADAM_DEFAULTS) if configured.get(key, "auto") != "auto"}
    hyperparameters = get_hyperparameters(ADAM_DEFAULTS | configured | group)
    if "lr" not in hyperparameters:
        raise UserError(
            "A native checkpoint replaces the job's learning rate and Adam's other settings, and the source has none. "
            "Put them in the `optimizer` section of --ds-config or in a --groups file, or use --to deepspeed-universal."
        )
    if hyperparameters.get("moe"):
        hyperparameters["name"] = "ep_size_1"  # DeepSpeed finds the experts' process group by this name
    return {"bias_correction": True} | hyperparameters  # required by DeepSpeed's Adam, ignored by torch's


def _get_config_number(section: dict[str, Any], key: str, default: float) -> float:
    value = section.get(key, "auto")
    try:
        return float(default if value in ("auto", None) else value)
    except (TypeError, ValueError):
        raise UserError(f"In the DeepSpeed config, {key} must be a number, not {value!r}.") from None
