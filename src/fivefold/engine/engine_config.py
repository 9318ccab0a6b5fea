"""Loads and validates an engine's config: the run file keys that apply to the training step."""

from collections.abc import Mapping

from fivefold.config import ConfigLike, RunConfig, load_config
from fivefold.distributed.layout import ParallelLayout, resolve_layout
from fivefold.utils.errors import UserError

_PLACEHOLDER_MODEL_SOURCE = "the model given to the engine"


def load_engine_config(source: ConfigLike | None) -> RunConfig:
    if isinstance(source, Mapping) and (deepspeed_keys := source.keys() & {"train_batch_size", "zero_optimization"}):
        raise UserError(
            f"{min(deepspeed_keys)} is a DeepSpeed config key: pass that config to fivefold.deepspeed.initialize"
        )
    if isinstance(source, RunConfig):
        config = source
    elif source is None or isinstance(source, Mapping):
        raw_config = dict(source or {})
        model_section = {"source": _PLACEHOLDER_MODEL_SOURCE} | dict(raw_config.get("model") or {})
        config = load_config(raw_config | {"model": model_section})
    else:
        config = load_config(source, [f"model.source={_PLACEHOLDER_MODEL_SOURCE}"])
    _reject_trainer_only_keys(config)
    schedule = config.schedule
    if "steps" not in config.model_fields_set and not schedule.deepspeed:
        if "name" in schedule.model_fields_set and schedule.name != "constant":
            raise UserError(f"schedule.name is {schedule.name}, so set steps: the schedule needs the total step count")
        constant_schedule = schedule.model_copy(update={"name": "constant"})
        config = config.model_copy(update={"schedule": constant_schedule})
    return config


def _reject_trainer_only_keys(config: RunConfig) -> None:
    parallel = config.parallel
    trainer_only_values = {f"parallel.{axis}": getattr(parallel, axis) > 1 for axis in ("tp", "pp", "cp", "ep")}
    trainer_only_values |= {
        "parallel.auto": parallel.auto,
        "z_loss": config.z_loss,
        "offload_activations": config.offload_activations,
        "optimizer.base_width": config.optimizer.base_width,
    }
    trainer_only_values |= {f"model.{key}": getattr(config.model, key) for key in ("overrides", "qk_norm", "lora")}
    trainer_only_values |= {f"precision: {config.precision}": config.precision == "int8"}
    for key, value in trainer_only_values.items():
        if value:
            raise UserError(
                f"{key} needs one of the built-in models, under `fivefold train`; an engine takes any module"
            )


def resolve_engine_layout(config: RunConfig, world_size: int) -> ParallelLayout:
    parallel = config.parallel
    if "dp" in parallel.model_fields_set and parallel.dp not in ("auto", world_size):
        raise UserError(
            f"parallel.dp is {parallel.dp}, but the job has {world_size} ranks: start them with torchrun or srun"
        )
    layout = resolve_layout(parallel.model_copy(update={"dp": "auto"}), world_size)
    if layout.offload == "parameters" and layout.zero != 3:
        raise UserError("parallel.offload: parameters needs parallel.zero: 3")
    if world_size % layout.shard_count:
        raise UserError(f"parallel.shard_size ({layout.shard_size}) does not divide the job's {world_size} ranks")
    return layout


def get_accumulation_steps(config: RunConfig, world_size: int) -> int:
    """Returns the number of backward passes that each rank runs per optimizer step."""
    batch = config.batch
    if "global_size" not in batch.model_fields_set or batch.micro_size == "auto":
        return 1
    accumulation_steps, remainder = divmod(batch.global_size, batch.micro_size * world_size)
    if remainder:
        raise UserError(
            f"batch.global_size ({batch.global_size}) is not a multiple of batch.micro_size x the world size "
            f"({batch.micro_size} x {world_size}). Omit both keys, and call step() when a batch is complete"
        )
    return accumulation_steps
