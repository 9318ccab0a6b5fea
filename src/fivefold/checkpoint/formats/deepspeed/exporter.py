"""Code shared by the ZeRO and universal writers: source reads, the model file's state, and the root directory."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from fivefold.checkpoint import source_layout
from fivefold.checkpoint.formats.deepspeed.flat_layout import ShapesByName
from fivefold.checkpoint.formats.deepspeed.json_state import decode_json_state
from fivefold.checkpoint.formats.deepspeed.lazy_tensor import ADAM_MOMENT_KEYS, FP32
from fivefold.checkpoint.formats.deepspeed.target_groups import get_ordered_parameter_names
from fivefold.checkpoint.formats.deepspeed.torch_writer import PickleCall, PickleGlobal, StreamedTensor
from fivefold.checkpoint.formats.hf import CONFIG_FILE, write_assets
from fivefold.checkpoint.storage_path import StoragePath
from fivefold.checkpoint.view import Checkpoint, ProgressCallback
from fivefold.utils.errors import UserError

DEEPSPEED_VERSION = "0.20.4"
"""The DeepSpeed release whose layout is written. DeepSpeed rejects a checkpoint without `ds_version`."""


class DeepSpeedExporter:
    """The state of one export of `source` into `output_directory`. Creates the tag directory."""

    def __init__(
        self, source: Checkpoint, output_directory: Path, report_progress: ProgressCallback, suffix: str = ""
    ) -> None:
        self.source = source
        self.metadata = source.metadata
        self.report_progress = report_progress
        self.deepspeed_metadata = decode_json_state(self.metadata.deepspeed)
        self.shapes: ShapesByName = {
            name: source.tensors[f"param/{name}"].shape for name in get_ordered_parameter_names(source)
        }
        self.buffer_names = [key.removeprefix("buffer/") for key in source.tensors if key.startswith("buffer/")]
        self.unread_keys = set(source.tensors)
        has_moments = any(key.startswith(ADAM_MOMENT_KEYS) for key in source.tensors)
        # LAMB and RAdam have the same two moments as Adam, and a DeepSpeed source supplies their hyperparameters.
        is_resharding = self.metadata.optimizer in ("lamb", "radam") and bool(self.metadata.deepspeed)
        if has_moments and self.metadata.optimizer not in (None, "adamw") and not is_resharding:
            raise UserError(
                f"{source.path} holds the state of {self.metadata.optimizer}, and only Adam's can be written for "
                "DeepSpeed. To take the weights alone, convert --to hf first."
            )
        self.update_count = self.metadata.update_count if has_moments else 0
        if not has_moments:
            source.notes.append("The source has no Adam moments, so the job will start with a fresh optimizer.")
        if extra_count := sum(key.startswith("extra/") for key in source.tensors):
            source.notes.append(
                f"{extra_count} source tensors that the run does not use are left out; --to hf has them."
            )
        self.tag_directory = output_directory / f"global_step{self.metadata.step}{suffix}"
        self.tag_directory.mkdir()

    def read_tensor(self, key: str) -> np.ndarray:
        values = self.source.read(key)
        if key in self.unread_keys:
            self.unread_keys.discard(key)
            self.report_progress(values.nbytes)
        return values

    def stream_full_tensor(self, key: str, dtype: np.dtype[Any] | None = None) -> StreamedTensor:
        """A moment that is missing from the source is written as zeros, its value before Adam's first step."""
        if key not in self.source.tensors:
            return StreamedTensor(self.shapes[key.partition("/")[2]], FP32)
        info = self.source.tensors[key]
        return StreamedTensor.make_replicated(tuple(info.shape), dtype or info.dtype, lambda: self.read_tensor(key))

    def build_module_state(self, dtype: np.dtype[Any], *, includes_weights: bool) -> dict[str, StreamedTensor]:
        """The model's state dict. Without `includes_weights`, each parameter is an empty tensor, as at stage 3."""
        empty_tensor = StreamedTensor((0,), dtype)
        module = {
            name: self.stream_full_tensor(f"param/{name}", dtype) if includes_weights else empty_tensor
            for name in self.shapes
        }
        module |= {name: self.stream_full_tensor(f"buffer/{name}") for name in self.buffer_names}
        return module | {alias: module[name] for alias, name in self.metadata.aliases.items() if name in module}

    def build_model_state(self, module: dict[str, StreamedTensor] | None, world_size: int) -> dict[str, Any]:
        has_skipped_steps = 0 < self.update_count < self.metadata.step
        return {
            "lr_scheduler": None,
            "skipped_steps": self.metadata.step - self.update_count if has_skipped_steps else 0,
            **self.deepspeed_metadata.get("state", {}),
            "module": module,
            "buffer_names": self.buffer_names,
            "shared_params": self.metadata.aliases,
            "global_steps": self.metadata.step,
            "dp_world_size": world_size,
            "mp_world_size": 1,
            "checkpoint_parallel_dimensions": {"pp_degree": 1, "tp_degree": 1},
            "universal_checkpoint_info": {"universal_checkpoint_version": 0.5},  # ds_to_universal requires it
            "ds_version": DEEPSPEED_VERSION,
        }

    def finish_export(self, latest_filename: str) -> None:
        """Writes the assets and config.json to the root directory, then the tag's name to `latest_filename`."""
        root = StoragePath.from_url(self.tag_directory.parent)
        assets = dict(self.source.read_assets())
        # The source layout refers to `extra/` tensors, which this format does not hold.
        assets.pop(source_layout.SOURCE_LAYOUT_FILE, None)
        write_assets(root, assets)
        if self.metadata.model_config is not None:
            (root / CONFIG_FILE).write_bytes(json.dumps(self.metadata.model_config, indent=2).encode() + b"\n")
        (root / latest_filename).write_bytes(self.tag_directory.name.encode())


def get_hyperparameters(group: dict[str, Any]) -> dict[str, Any]:
    """Decodes a JSON parameter group to torch's types, without `params`. JSON stores the `betas` tuple as a list."""
    hyperparameters = {key: value for key, value in decode_json_state(group).items() if key != "params"}
    if "betas" in hyperparameters:
        hyperparameters["betas"] = tuple(hyperparameters["betas"])
    return hyperparameters


def encode_shapes(shapes: ShapesByName) -> PickleCall:
    """DeepSpeed's converters expect an OrderedDict of torch.Size."""
    entries = [(name, PickleCall(PickleGlobal("torch", "Size"), (tuple(shape),))) for name, shape in shapes.items()]
    return PickleCall(PickleGlobal("collections", "OrderedDict"), (entries,))
