"""`save_checkpoint` and `load_checkpoint`. A tag's directory holds a native or a DeepSpeed checkpoint."""

import argparse
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from fivefold.backends.state_io import convert_to_tensor
from fivefold.checkpoint import Checkpoint
from fivefold.checkpoint.formats import torch_reader
from fivefold.checkpoint.formats.deepspeed.file_names import LATEST_FILES
from fivefold.checkpoint.formats.deepspeed.json_state import decode_json_state, encode_json_entries
from fivefold.checkpoint.formats.deepspeed.reader import REGENERATED_KEYS, DeepSpeedCheckpoint
from fivefold.checkpoint.storage_path import StoragePath
from fivefold.distributed.object_collectives import all_gather_object, run_and_sync_errors
from fivefold.engine import persistence
from fivefold.utils.errors import UserError
from fivefold.utils.logging_utils import get_logger

if TYPE_CHECKING:
    from fivefold.deepspeed.deepspeed_engine import DeepSpeedEngine

logger = get_logger(__name__)

_ENGINE_STATE_KEYS = ("lr_scheduler", "skipped_steps", "data_sampler", "random_ltd")


def save_checkpoint(
    self: "DeepSpeedEngine",
    save_dir: str | os.PathLike[str],
    tag: Any = None,
    client_state: Mapping[str, Any] | None = None,
    save_latest: bool = True,
    exclude_frozen_parameters: bool = False,
) -> bool:
    if not save_dir:
        raise UserError("save_checkpoint needs a directory, but save_dir is empty")
    engine = self.inner_engine
    root = StoragePath.from_url(save_dir)
    tags = all_gather_object(f"global_step{engine.step_count}" if tag is None else str(tag), engine.mesh.cpu_world)
    if len(set(tags)) > 1:
        raise UserError(f"all ranks must save under one tag, and they have {', '.join(sorted(set(tags))[:4])}")
    tag_directory = _get_tag_directory(root, tags[0])
    scheduler = self.lr_scheduler
    state = {"lr_scheduler": scheduler and scheduler.state_dict(), "global_samples": self.global_samples}
    state |= {"skipped_steps": engine.skipped_steps, **(client_state or {})}
    # `ckpt convert --to deepspeed` needs these to write a checkpoint that DeepSpeed can resume from.
    deepspeed_metadata = {
        "stage": self.zero_optimization_stage(),
        "world_size": self.world_size,
        "state": encode_json_entries(state, []),
        "ds_config": encode_json_entries(self.config, []),
        "loss_scale": engine.loss_scaler.scale,
    }
    persistence.save_checkpoint(
        engine, str(tag_directory), state, not exclude_frozen_parameters, deepspeed=deepspeed_metadata
    )

    def write_latest_file() -> None:
        if self.global_rank == 0 and save_latest:
            (root / LATEST_FILES[0]).write_atomically(tags[0].encode())

    run_and_sync_errors(write_latest_file, engine.mesh.cpu_world)
    return True


def load_checkpoint(
    self: "DeepSpeedEngine",
    load_dir: str | os.PathLike[str],
    tag: Any = None,
    load_module_strict: bool = True,
    load_optimizer_states: bool = True,
    load_lr_scheduler_states: bool = True,
    load_module_only: bool = False,
    custom_load_fn: Any = None,
) -> tuple[str | None, dict[str, Any] | None]:
    """Returns the checkpoint path and the client state, or (None, None) if `load_dir` has no `latest` file."""
    if custom_load_fn is not None:
        raise UserError("load_checkpoint does not take custom_load_fn: load into the model before initialize")
    engine = self.inner_engine
    root = StoragePath.from_url(load_dir)
    prefers_universal = self._settings.get_bool("checkpoint.load_universal")
    latest_file_names = LATEST_FILES[::-1] if prefers_universal else LATEST_FILES

    def read_latest_tag() -> str | None:
        if self.global_rank != 0:
            return None
        for name in latest_file_names:
            if name in root.list_names():
                return (root / name).read_bytes().decode("utf-8-sig", "replace").strip()
        return None

    tag = run_and_sync_errors(read_latest_tag, engine.mesh.cpu_world) if tag is None else str(tag)
    if tag is None:
        if self.global_rank == 0:
            logger.warning(f"{root} has no `latest` file, so no checkpoint is loaded.")
        return None, None
    checkpoint = persistence.find_checkpoint(engine, str(_get_tag_directory(root, tag)))
    load_optimizer = load_optimizer_states and not load_module_only and self.optimizer is not None
    state = persistence.load_checkpoint(engine, checkpoint, load_module_strict, load_optimizer, not load_module_only)
    state = state if isinstance(state, dict) else _read_deepspeed_state(checkpoint)
    if not load_module_only:
        self.global_samples = state.get("global_samples", engine.step_count * self.train_batch_size())
        self._publish_loss_scale()
        if load_lr_scheduler_states and self.lr_scheduler is not None:
            if not state.get("lr_scheduler"):
                raise UserError(f"{checkpoint.path} has no scheduler's state: pass load_lr_scheduler_states=False")
            self.lr_scheduler.load_state_dict(state["lr_scheduler"])
    return checkpoint.path, {key: value for key, value in state.items() if key not in _ENGINE_STATE_KEYS}


def _get_tag_directory(root: StoragePath, tag: str) -> StoragePath:
    if not tag or (not root.contains(root / tag) and ".." in tag.split("/")):
        raise UserError(f"the tag {tag!r} does not name a directory inside {root}")
    return root / tag


def _read_deepspeed_state(checkpoint: Checkpoint) -> dict[str, Any]:
    if not isinstance(checkpoint, DeepSpeedCheckpoint):
        return dict(decode_json_state(checkpoint.metadata.deepspeed.get("state", {})))
    state: dict[str, Any] = {}
    for key, value in checkpoint.checkpoint_files.first_model_file.data.items():
        if key in REGENERATED_KEYS:
            continue
        try:
            state[key] = _materialize_value(value)
        except TypeError:  # the checkpoint's notes already report this key
            continue
    return state


def _materialize_value(value: Any) -> Any:
    """Reads the tensors in `value`. Raises TypeError for any pickled object other than an argparse.Namespace."""
    if isinstance(value, torch_reader.FileTensor):
        array = np.empty(value.size, value.dtype)
        value.read_into(array)
        return convert_to_tensor(array).view(value.shape)
    if isinstance(value, dict):
        return {key: _materialize_value(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_materialize_value, value))
    if type(value).__name__ == "argparse.Namespace":
        return argparse.Namespace(**_materialize_value(value.state))
    if isinstance(value, torch_reader.OpaqueObject | type):
        raise TypeError
    return value


def write_weights(state_dict: dict[str, Any], path: str) -> None:
    """Copies each tensor that is a view of a bucket, since torch.save would write the bucket's entire storage."""
    copies: dict[tuple[int, torch.Size], torch.Tensor] = {}
    for key, value in state_dict.items():
        if isinstance(value, torch.Tensor):
            storage_key = value.data_ptr(), value.shape
            if storage_key not in copies:
                copies[storage_key] = value.to("cpu", copy=value.untyped_storage().nbytes() > value.nbytes)
            state_dict[key] = copies[storage_key]
    file = StoragePath.from_url(path)
    file.parent.mkdir()
    temporary_file = file.parent / f".{file.name}.partial"
    with temporary_file.open_for_writing() as stream:
        torch.save(state_dict, stream)
    temporary_file.rename(file)
