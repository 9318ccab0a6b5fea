"""Opens any DeepSpeed checkpoint as a `Checkpoint`: selects the reader and merges the model-parallel partitions."""

import math
from typing import Any

import numpy as np

from fivefold.checkpoint.formats.deepspeed import file_names
from fivefold.checkpoint.formats.deepspeed.autotp import join_tensor_parallel
from fivefold.checkpoint.formats.deepspeed.flat_layout import get_config_section
from fivefold.checkpoint.formats.deepspeed.json_state import encode_json_entries
from fivefold.checkpoint.formats.deepspeed.lazy_tensor import ModelParallelPartition
from fivefold.checkpoint.formats.deepspeed.model_files import CheckpointFiles, ModelState, check_same_step
from fivefold.checkpoint.formats.deepspeed.optimizer_detection import identify_optimizer
from fivefold.checkpoint.formats.deepspeed.stage0_reader import read_stage0
from fivefold.checkpoint.formats.deepspeed.universal_reader import read_universal
from fivefold.checkpoint.formats.deepspeed.zero_reader import read_zero
from fivefold.checkpoint.formats.hf import CONFIG_FILE, read_assets
from fivefold.checkpoint.formats.torch_reader import verify_records
from fivefold.checkpoint.storage_path import CorruptCheckpointError
from fivefold.checkpoint.tensor_ops import resolve_region
from fivefold.checkpoint.view import Checkpoint, CheckpointMetadata, Region, TensorInfo
from fivefold.utils.errors import UserError

REGENERATED_KEYS = frozenset(
    """module buffer_names optimizer param_shapes frozen_param_shapes frozen_param_fragments shared_params global_steps
    dp_world_size mp_world_size checkpoint_parallel_dimensions ds_config ds_version universal_checkpoint_info
    num_experts ds_autoep_layers sparse_tensor_module_names fivefold_source""".split()  # noqa: SIM905
)
"""Model file keys that a writer regenerates. All other keys, including those of `client_state`, are preserved."""


def open_deepspeed(path: str) -> Checkpoint:
    """`path`, local or an fsspec URL, is a tag directory or a directory with `latest` or `latest_universal`."""
    return DeepSpeedCheckpoint(path)


class DeepSpeedCheckpoint(Checkpoint):
    """`read` verifies the checksum of each zip record on its first use."""

    def __init__(self, path: str) -> None:
        self.path = path
        checkpoint_files = CheckpointFiles(file_names.find_tag_directory(path))
        self.checkpoint_files = checkpoint_files
        self.format = "deepspeed-universal" if checkpoint_files.is_universal else "deepspeed"
        models = [ModelState(checkpoint_files, mp_rank) for mp_rank in range(checkpoint_files.mp_size)]
        check_same_step(checkpoint_files.steps_by_file, "global_steps")
        with checkpoint_files.first_model_file.file.wrap_parse_errors():
            stage = _get_zero_stage(checkpoint_files, models[0])
            partition = _read_partitions(checkpoint_files, models, stage)
            tied_layers = _deduplicate_tied_layers(models[0], partition) if checkpoint_files.is_pipeline else {}
            self.metadata = _build_metadata(checkpoint_files, models[0], partition, stage, tied_layers)
        self._lazy_tensors = partition.tensors
        self.tensors = {
            key: TensorInfo(lazy_tensor.shape, lazy_tensor.dtype) for key, lazy_tensor in partition.tensors.items()
        }
        self.notes = list(dict.fromkeys(partition.notes))
        if not all(file.has_checksums for file in checkpoint_files.files.values()):
            self.notes.append("Some files were saved without checksums, so corruption in them cannot be detected.")

    def read(self, key: str, region: Region | None = None) -> np.ndarray:
        lazy_tensor = self._lazy_tensors[key]
        if not region:
            return lazy_tensor.read().reshape(lazy_tensor.shape)
        rows, *inner_slices = resolve_region(region, lazy_tensor.shape)
        row_size = math.prod(lazy_tensor.shape[1:])
        values = lazy_tensor.read(rows.start * row_size, rows.stop * row_size)
        block = values.reshape(rows.stop - rows.start, *lazy_tensor.shape[1:])
        return block[(slice(None), *inner_slices)]

    def read_assets(self) -> dict[str, bytes]:
        return read_assets(self.checkpoint_files.tag.root) | read_assets(self.checkpoint_files.tag.path)

    def verify(self) -> None:
        for name in self.checkpoint_files.tag.filenames:
            if name.endswith("_states.pt") and name not in self.checkpoint_files.files:
                self.checkpoint_files.load_file(name)
        verify_records(record for file in self.checkpoint_files.files.values() for record in file.records.values())


def _get_zero_stage(checkpoint_files: CheckpointFiles, model: ModelState) -> int:
    if checkpoint_files.is_stage3:
        return 3
    stage = get_config_section(checkpoint_files.config, "zero_optimization").get("stage")
    if not model.flat_shapes and not any(
        map(file_names.OPTIMIZER_FILE_PATTERN.fullmatch, checkpoint_files.tag.filenames)
    ):
        return 0
    return stage if stage in (1, 2) else 1  # stages 1 and 2 have the same layout


def _read_partitions(checkpoint_files: CheckpointFiles, models: list[ModelState], stage: int) -> ModelParallelPartition:
    degrees = models[0].state.get("checkpoint_parallel_dimensions") or {}
    if (
        checkpoint_files.is_pipeline
        and not checkpoint_files.is_universal
        and (degrees.get("tp_degree", 1) > 1 or not checkpoint_files.pipeline_layers)
    ):
        raise UserError(
            f"{checkpoint_files.tag.path} is a pipeline checkpoint without layer_NN-model_states.pt files. "
            "Either they are missing, or it also uses tensor parallelism, which only its universal form describes."
        )
    adam_steps_by_file: dict[str, int] = {}
    if checkpoint_files.is_universal:
        partitions = [read_universal(models, stage)]
    elif stage:
        partitions = [read_zero(model, stage, adam_steps_by_file) for model in models]
    elif checkpoint_files.is_pipeline:
        partitions = [read_stage0(models)]
    else:
        partitions = [read_stage0([model]) for model in models]
    if checkpoint_files.is_pipeline:
        partitions = [_merge_pipeline_stages(partitions)]
        models[0].buffer_names = set().union(*(model.buffer_names for model in models))
    for model, partition in zip(models, partitions, strict=False):
        model.complete_partition(partition)
    return partitions[0] if len(partitions) == 1 else join_tensor_parallel(models[0], partitions)


def _merge_pipeline_stages(partitions: list[ModelParallelPartition]) -> ModelParallelPartition:
    """A tied weight is in the optimizer of every stage that uses it. The first stage's copy is used."""
    merged = ModelParallelPartition(update_count=partitions[0].update_count, loss_scale=partitions[0].loss_scale)
    for partition in partitions:
        # Groups are matched by hyperparameters, not by index: a stage omits the groups it has no parameters in.
        unmatched_groups = list(merged.param_groups)
        for group in partition.param_groups:
            target_group = {**group, "params": []}
            for index, candidate in enumerate(unmatched_groups):
                if {**candidate, "params": []} == target_group:
                    target_group = unmatched_groups.pop(index)
                    break
            else:
                merged.param_groups.append(target_group)
            target_group["params"] += [name for name in group["params"] if f"param/{name}" not in merged.tensors]
        merged.tensors = partition.tensors | merged.tensors
        merged.frozen_names += partition.frozen_names
        merged.notes += partition.notes
    return merged


def _deduplicate_tied_layers(model: ModelState, partition: ModelParallelPartition) -> dict[str, str]:
    """Removes the layer files' copies of tied weights, which were read as frozen, and returns their name mapping.

    Each tied weight is listed once, at the start of `parameter_order`, as in `named_parameters()`.
    """
    tied_layers = model.find_tied_layers(partition)
    for name in tied_layers:
        del partition.tensors[f"param/{name}"]
        partition.frozen_names.remove(name)
        partition.parameter_order.remove(name)
    listed_names = {*partition.parameter_order, *tied_layers.values()}
    unlisted_names = [key.removeprefix("param/") for key in partition.tensors if key.startswith("param/")]
    unlisted_names = [name for name in unlisted_names if name not in listed_names]
    if unlisted_names and not model.checkpoint_files.is_universal:
        layer = unlisted_names[0].partition(".")[0]
        filename = file_names.get_layer_filename(int(layer)) if layer.isdigit() else "layer_*-model_states.pt"
        layer_path = model.checkpoint_files.tag.path / filename
        raise CorruptCheckpointError(f"{layer_path} is missing or from another step: it holds {unlisted_names[0]}.")
    partition.parameter_order = [*dict.fromkeys(tied_layers.values()), *partition.parameter_order, *unlisted_names]
    indices_by_name = {name: index for index, name in enumerate(partition.parameter_order)}
    for group in partition.param_groups:
        group["params"].sort(key=indices_by_name.__getitem__)
    return tied_layers


def _build_metadata(
    checkpoint_files: CheckpointFiles,
    model: ModelState,
    partition: ModelParallelPartition,
    stage: int,
    tied_layers: dict[str, str],
) -> CheckpointMetadata:
    weights = (tensor for name, tensor in model.module.items() if name not in model.buffer_names)
    layer_matches = map(file_names.LAYER_FILE_PATTERN.fullmatch, checkpoint_files.tag.filenames)
    preserved_state = {key: value for key, value in model.state.items() if key not in REGENERATED_KEYS}
    deepspeed_metadata = {
        "stage": stage,
        "world_size": checkpoint_files.dp_size,
        "dtype": next((tensor.dtype.name for tensor in weights), None),
        "ds_config": encode_json_entries(checkpoint_files.config, partition.notes) or None,
        "loss_scale": partition.loss_scale,
        "pipeline": checkpoint_files.is_pipeline,
        "layers": [int(match[1]) for match in layer_matches if match],
        "tied_layers": tied_layers,
        "state": encode_json_entries(preserved_state, partition.notes),
    }
    if "fivefold_source" in model.state:  # written by write_universal, not by a DeepSpeed job
        deepspeed_metadata = encode_json_entries(model.state["fivefold_source"], partition.notes)
    elif stage and not checkpoint_files.config:
        partition.notes.append(
            "The job's config was not saved. If it had round_robin_gradients, the order within each optimizer group "
            "is shuffled: to write a native checkpoint, state the groups with --groups."
        )
    if any(
        group.get("decoupled_weight_decay") is False and group.get("weight_decay") for group in partition.param_groups
    ):
        partition.notes.append(
            "The optimizer was Adam with an L2 penalty, whose moments include that penalty; not AdamW."
        )
    return CheckpointMetadata(
        step=checkpoint_files.steps_by_file[model.file.path],
        update_count=partition.update_count,
        aliases=partition.aliases,
        frozen_names=partition.frozen_names,
        parameter_order=partition.parameter_order,
        param_groups=partition.param_groups,
        optimizer=identify_optimizer(partition, checkpoint_files.config),
        model_config=_read_model_config(checkpoint_files.tag),
        deepspeed=deepspeed_metadata,
    )


def _read_model_config(tag: file_names.TagDirectory) -> dict[str, Any] | None:
    for directory in (tag.path, tag.root):
        if CONFIG_FILE in directory.list_names():
            return (directory / CONFIG_FILE).read_json()
    return None
