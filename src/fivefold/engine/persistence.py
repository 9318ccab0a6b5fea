"""Saves and loads an engine's checkpoints: the trainer's format, plus the module's buffers and the user's state."""

import copy
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import nn

from fivefold.backends import state_io
from fivefold.checkpoint import Checkpoint, CheckpointMetadata
from fivefold.checkpoint.format_version import check_format_version
from fivefold.checkpoint.storage_path import StoragePath
from fivefold.distributed.object_collectives import all_gather_object, run_and_sync_errors
from fivefold.engine.checkpoint_replacement import CheckpointReplacement
from fivefold.optim.client_optimizer import FusedOptimizerAdapter, GenericOptimizerAdapter
from fivefold.training.checkpoint_resolution import resolve_checkpoint
from fivefold.training.checkpoint_writer import start_checkpoint_save
from fivefold.training.plain_data import deserialize_plain_data, serialize_plain_data
from fivefold.utils.errors import UserError
from fivefold.utils.logging_utils import get_logger

if TYPE_CHECKING:
    from fivefold.engine.engine import Engine

logger = get_logger(__name__)

_ENGINE_STATE_VERSION = 1


def _find_modules_with_extra_state(root_module: nn.Module) -> dict[str, nn.Module]:
    return {
        name: module
        for name, module in root_module.named_modules()
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }


def save_checkpoint(
    engine: "Engine", directory: str, extra: Any, include_frozen: bool = True, deepspeed: dict[str, Any] | None = None
) -> str:
    """Checkpoints of this step and of later ones in `directory` move to superseded/.

    With `deepspeed` metadata, `directory` is a tag, and the checkpoint replaces those saved under that tag before.
    """
    cpu_world = engine.mesh.cpu_world
    is_main_process = engine.rank == 0
    metadata = _build_metadata(engine, extra, deepspeed or {})

    def is_from_this_run(stored: CheckpointMetadata) -> bool:
        if "engine" not in stored.trainer_state:
            return False
        return bool(stored.deepspeed) if deepspeed else _get_run_id(stored) == engine.output_lock.run_id

    with engine.output_lock.lock_for_save(directory) as store:
        replacement = CheckpointReplacement(store, directory, engine.step_count)
        plan = run_and_sync_errors(
            lambda: replacement.prepare(is_from_this_run) if is_main_process else None, cpu_world
        )
        save_token = all_gather_object(uuid.uuid4().hex, cpu_world)[0]
        assert plan is not None
        pending_save = start_checkpoint_save(
            replacement.get_target_store(plan),
            engine,
            engine.mesh,
            metadata,
            save_token,
            protected_steps=plan.other_run_steps,
            keep_count=1 if deepspeed else None,
            include_frozen=include_frozen,
        )
        run_and_sync_errors(pending_save.wait, cpu_world)
        run_and_sync_errors(lambda: replacement.commit(plan, bool(deepspeed)) if is_main_process else None, cpu_world)
    return str(store.get_step_directory(engine.step_count))


def _get_run_id(metadata: CheckpointMetadata) -> str:
    """Checkpoints of version 0.1.0 have none, and count as one run."""
    return metadata.trainer_state["engine"].get("run_id", "")


def _build_metadata(engine: "Engine", extra: Any, deepspeed: dict[str, Any]) -> CheckpointMetadata:
    """Collective call. Only rank 0's result holds `extra`."""
    cpu_world = engine.mesh.cpu_world
    optimizer = engine.optimizer
    engine.state.sync_masters_from_parameters()
    stateful_modules = _find_modules_with_extra_state(engine.module)
    extra_states = {name: module.get_extra_state() for name, module in stateful_modules.items()}
    objects = {"extra": extra, "modules": extra_states}
    if isinstance(optimizer, GenericOptimizerAdapter):
        objects["optimizer"] = {}
        for rank_description in all_gather_object(optimizer.describe_state(), cpu_world):
            objects["optimizer"].update(rank_description)
        optimizer.flatten_state(objects["optimizer"], copies_values=True)
    engine_state = {
        "version": _ENGINE_STATE_VERSION,
        "loss_scale": engine.loss_scaler.state_dict(),
        "monitor": engine.monitor.state_dict(),
        "skipped_steps": engine.skipped_steps,
        "missed_updates": dict(optimizer.missed_updates),
        "run_id": engine.output_lock.run_id,
    }

    def serialize_objects() -> None:
        if engine.rank == 0:
            engine_state["objects"] = serialize_plain_data(objects)

    run_and_sync_errors(serialize_objects, cpu_world)
    metadata = state_io.build_metadata(engine, engine.step_count, engine.lr, {"engine": engine_state})
    metadata.deepspeed = deepspeed
    if isinstance(optimizer, FusedOptimizerAdapter):
        metadata.param_groups = optimizer.export_param_groups()
        metadata.optimizer = optimizer.config.name
    return metadata


def find_checkpoint(engine: "Engine", path: str) -> Checkpoint:
    """Rank 0 selects a checkpoint under `path` and verifies its files. Collective call."""

    def broadcast_selection(select_checkpoint: Callable[[], str | UserError]) -> str | UserError:
        return all_gather_object(select_checkpoint() if engine.rank == 0 else "", engine.mesh.cpu_world)[0]

    return resolve_checkpoint(path, broadcast_selection).checkpoint


def load_checkpoint(
    engine: "Engine",
    checkpoint: Checkpoint,
    strict: bool = True,
    load_optimizer: bool = True,
    load_progress: bool = True,
) -> Any:
    """Returns the saved `extra`. With `strict=False`, a tensor missing from the checkpoint keeps its values."""
    metadata = checkpoint.metadata
    engine_state = metadata.trainer_state.get("engine", {})
    version = engine_state.get("version", _ENGINE_STATE_VERSION)
    check_format_version(StoragePath.from_url(checkpoint.path), version, _ENGINE_STATE_VERSION)
    objects = deserialize_plain_data(engine_state["objects"], checkpoint.path) if engine_state else {}
    engine.discard_gradients()

    def load_tensors() -> list[str]:
        module_notes = state_io.load_module(engine, checkpoint, strict)
        optimizer_notes = _load_optimizer(engine, checkpoint, objects) if load_optimizer else []
        return module_notes + optimizer_notes

    notes = run_and_sync_errors(load_tensors, engine.mesh.cpu_world)
    engine.state.sync_parameters_from_masters(engine.state.buckets)
    for name, module in _find_modules_with_extra_state(engine.module).items():
        if name in objects.get("modules", {}):
            module.set_extra_state(objects["modules"][name])
    if load_progress:
        deepspeed_skipped_steps = metadata.deepspeed.get("state", {}).get("skipped_steps", 0)
        engine.step_count = metadata.step
        engine.skipped_steps = engine_state.get("skipped_steps", deepspeed_skipped_steps)
        engine.monitor.load_state_dict(copy.deepcopy(engine_state.get("monitor", {})))
        if engine_state:
            engine.output_lock.run_id = _get_run_id(metadata)
    if load_optimizer and engine.loss_scaler.is_dynamic:
        scaler_state = (engine_state or metadata.trainer_state).get("loss_scale")
        if not scaler_state:
            scaler_state = {"value": metadata.deepspeed.get("loss_scale"), "dynamic": True}
        if scaler_state["dynamic"] and (scaler_state["value"] or 1) > 1:
            engine.loss_scaler.load_state_dict(scaler_state)
    if engine.rank == 0:
        for note in notes:
            logger.warning(note)
    return objects.get("extra")


def _load_optimizer(engine: "Engine", checkpoint: Checkpoint, objects: dict[str, Any]) -> list[str]:
    optimizer = engine.optimizer
    metadata = checkpoint.metadata
    if isinstance(optimizer, GenericOptimizerAdapter):
        if metadata.step and metadata.optimizer != optimizer.config.name:
            raise UserError(_describe_optimizer_mismatch(checkpoint, f"It has no state of {optimizer.config.name}."))
        if "optimizer" not in objects:
            return []
        optimizer.flatten_state(objects["optimizer"], copies_values=False)
    state_io.clear_moments(engine)
    optimizer.set_missed_updates(metadata.trainer_state.get("engine", {}).get("missed_updates", {}))
    notes = state_io.load_moments(engine, checkpoint)
    if notes and metadata.step:
        raise UserError(_describe_optimizer_mismatch(checkpoint, notes[0].partition(": ")[2].capitalize()))
    if isinstance(optimizer, FusedOptimizerAdapter):
        optimizer.load_param_groups(metadata.param_groups)
    return notes


def _describe_optimizer_mismatch(checkpoint: Checkpoint, reason: str) -> str:
    return (
        f"{checkpoint.path} does not fit this optimizer. {reason} Load only its weights, to reset the optimizer state"
    )
