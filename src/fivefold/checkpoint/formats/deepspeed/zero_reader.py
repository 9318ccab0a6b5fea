"""Reads the optimizer shards of ZeRO stages 1, 2 and 3, with the expert groups of MoE models."""

from typing import Any

import numpy as np

from fivefold.checkpoint.formats.deepspeed import file_names
from fivefold.checkpoint.formats.deepspeed.flat_layout import (
    FlatGroup,
    ShapesByName,
    get_config_section,
    is_flat_option_enabled,
    undo_round_robin,
)
from fivefold.checkpoint.formats.deepspeed.json_state import encode_json_entries
from fivefold.checkpoint.formats.deepspeed.lazy_tensor import (
    ADAM_MOMENT_KEYS,
    ModelParallelPartition,
    join_partitions,
    make_lazy_tensor,
    parse_step_count,
)
from fivefold.checkpoint.formats.deepspeed.model_files import CheckpointFiles, LoadedFile, ModelState, check_same_step
from fivefold.checkpoint.formats.torch_reader import FileTensor
from fivefold.checkpoint.storage_path import CorruptCheckpointError
from fivefold.utils.errors import UserError


class OptimizerShard:
    """One rank's optimizer file. Every list has an entry for each flat group."""

    def __init__(self, loaded: LoadedFile, stage: int) -> None:
        self.file = loaded.file
        with self.file.wrap_parse_errors():
            state = loaded.data["optimizer_state_dict"]
            self.state = state
            self.masters = list(state["fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups"])
            base_state = state["optimizer_state_dict" if stage == 3 else "base_optimizer_state"]
            if isinstance(base_state, list):  # elastic_checkpoint keeps no hyperparameters
                base_state = {
                    "state": dict(enumerate(base_state)),
                    "param_groups": [{"params": [index]} for index in range(len(base_state))],
                }
            self.param_groups: list[dict[str, Any]] = base_state["param_groups"]
            self.adam_states: list[dict[str, Any]] = [
                dict(base_state["state"].get(index, {})) for index in range(len(self.masters))
            ]
            self.step = max(
                (parse_step_count(entry["step"]) for entry in self.adam_states if "step" in entry), default=0
            )

    def get_buffer(self, kind: str, index: int, group: FlatGroup, rank: int) -> FileTensor:
        with self.file.wrap_parse_errors():
            tensor = self.masters[index] if kind == "param" else self.adam_states[index][kind]
            valid_sizes = {group.partition_size}
            if group.stage != 3:
                valid_sizes.add(group.partition_size - group.get_end_padding(rank))
            if not isinstance(tensor, FileTensor) or tensor.size not in valid_sizes:
                raise ValueError(
                    f"flat group {index} should have {group.partition_size} elements, according to param_shapes"
                )
        return tensor


def read_zero(model: ModelState, stage: int, steps_by_file: dict[str, int]) -> ModelParallelPartition:
    """Adds each shard's Adam step count to `steps_by_file`, which is shared by all model-parallel ranks."""
    checkpoint_files = model.checkpoint_files
    if "offloaded_tensors" in checkpoint_files.tag.filenames:
        raise UserError(
            f"{checkpoint_files.tag.path} keeps its optimizer state in NVMe offload files, which is not supported."
        )
    is_bf16 = any(name.startswith("bf16_") for name in checkpoint_files.tag.filenames)
    if not any(file_names.OPTIMIZER_FILE_PATTERN.fullmatch(name) for name in checkpoint_files.tag.filenames):
        # All optimizer files are missing. The dtype determines the file name in the error message.
        is_bf16 = any(tensor.dtype.name == "bfloat16" for tensor in model.module.values())
    shards = []
    for rank in range(checkpoint_files.dp_size):
        filename = file_names.get_optimizer_filename(rank, model.mp_rank, is_bf16)
        shards.append(OptimizerShard(checkpoint_files.load_file(filename), stage))
    steps_by_file |= {shard.file.path: shard.step for shard in shards}
    check_same_step(steps_by_file, "Adam's step count")

    first_shard = shards[0]
    partition = ModelParallelPartition(update_count=first_shard.step)
    with first_shard.file.wrap_parse_errors():
        partition.loss_scale = read_loss_scale(first_shard.state)
        if len(first_shard.masters) != len(model.flat_shapes):
            raise ValueError(
                f"it has {len(first_shard.masters)} flat groups and {model.file.path} lists {len(model.flat_shapes)}"
            )
        for param_group in first_shard.param_groups:
            names = []
            for index in param_group["params"]:
                names += _read_flat_group(model, shards, stage, index, partition)
            partition.param_groups.append({**encode_json_entries(param_group, partition.notes), "params": names})
    missing_names = [
        name for shapes in model.flat_shapes for name in shapes if f"param/{name}" not in partition.tensors
    ]
    if missing_names:
        raise CorruptCheckpointError(f"{first_shard.file.path} has no optimizer group for {missing_names[0]}.")
    if stage < 3:
        _check_model_file_step(model, partition, first_shard.file.path)
    return partition


def read_loss_scale(state: dict[str, Any]) -> float | None:
    """The current scale of a dynamic loss scaler, or None if loss scaling is not dynamic."""
    if not state.get("dynamic_loss_scale"):
        return None
    return float(state["loss_scaler"].state["cur_scale"] if "loss_scaler" in state else state["cur_scale"])


def restore_group_order(checkpoint_files: CheckpointFiles, stage: int, names: list[str], world_size: int) -> list[str]:
    """Returns a flat group's `names` in the order in which the training script passed them to the optimizer."""
    if is_flat_option_enabled(checkpoint_files.config, stage, "round_robin_gradients"):
        return undo_round_robin(names, world_size)
    return names


def _read_flat_group(
    model: ModelState, shards: list[OptimizerShard], stage: int, index: int, partition: ModelParallelPartition
) -> list[str]:
    """Adds one flat group's tensors to `part`, and returns their names."""
    first_shard = shards[0]
    partition_counts = first_shard.state.get("partition_count", len(shards))
    partition_count = int(partition_counts[index] if isinstance(partition_counts, list) else partition_counts)
    gaps = first_shard.state.get("param_alignment_paddings")
    group = FlatGroup(model.flat_shapes[index], partition_count, stage, gaps[index] if gaps else None)
    kinds = (
        ("param", *ADAM_MOMENT_KEYS)
        if partition.inspect_optimizer_state(first_shard.adam_states[index])
        else ("param",)
    )
    # With fewer partitions than shards, each expert-parallel rank has a separate group, or stage 3 has replicas.
    ep_size = len(shards) // partition_count if stage < 3 else 1
    is_data_parallel_first = model.checkpoint_files.config.get("use_data_before_expert_parallelism") is True
    names = []
    for ep_rank in range(ep_size):
        group_shards = (
            shards[ep_rank * partition_count :][:partition_count]
            if is_data_parallel_first
            else shards[ep_rank::ep_size][:partition_count]
        )
        global_names = _get_global_names(model.flat_shapes, group.shapes, ep_rank)
        for kind in kinds:
            buffers = [shard.get_buffer(kind, index, group, rank) for rank, shard in enumerate(group_shards)]
            partition.tensors |= {
                f"{kind}/{global_names[name]}": join_partitions(group, name, buffers) for name in group.shapes
            }
        local_names = restore_group_order(model.checkpoint_files, stage, list(group.shapes), partition_count)
        names += [global_names[name] for name in local_names]
    if ep_size > 1:
        indices_by_name = {name: module_index for module_index, name in enumerate(model.module)}
        names.sort(key=lambda name: indices_by_name.get(name, 0))
    return names


def _get_global_names(all_group_shapes: list[ShapesByName], shapes: ShapesByName, ep_rank: int) -> dict[str, str]:
    """Maps the names in `shapes` from rank-local expert indices, which start at 0, to global ones."""
    if not ep_rank:
        return {name: name for name in shapes}
    local_expert_counts: dict[str, int] = {}
    for group_shapes in all_group_shapes:
        for name in group_shapes:
            if match := file_names.EXPERT_NAME_PATTERN.fullmatch(name):
                local_expert_counts[match[1]] = max(local_expert_counts.get(match[1], 0), int(match[2]) + 1)
    names = {}
    for name in shapes:
        expert_match = file_names.EXPERT_NAME_PATTERN.fullmatch(name)
        if expert_match is None:
            raise ValueError(f"{name} has a partition_count below dp_world_size, but it is not an expert's weight")
        layer_prefix, local_index, suffix = expert_match.groups()
        global_index = ep_rank * local_expert_counts[layer_prefix] + int(local_index)
        names[name] = f"{layer_prefix}experts.deepspeed_experts.{global_index}.{suffix}"
    return names


def _check_model_file_step(model: ModelState, partition: ModelParallelPartition, shard_path: str) -> None:
    """Raises if the model file was saved at a different step from the optimizer shards.

    The step counters also differ after an optimizer reset, so a mismatch is confirmed by comparing the weights.
    """
    checkpoint_files = model.checkpoint_files
    model_update_count = checkpoint_files.steps_by_file[model.file.path] - int(model.state.get("skipped_steps") or 0)
    uses_zenflow = get_config_section(checkpoint_files.config, "zero_optimization").get("zenflow")
    if model_update_count == partition.update_count or uses_zenflow:
        return
    for name, tensor in model.module.items():
        if f"param/{name}" not in partition.tensors:
            continue
        weight = make_lazy_tensor(tensor).read_sample()
        master = partition.tensors[f"param/{name}"].read_sample().astype(weight.dtype)
        int_dtype = f"i{weight.itemsize}"
        # The tolerance is 1 ulp: an optimizer kernel that writes the compute-dtype weight may round differently.
        if master.shape != weight.shape or np.any(
            np.abs(master.view(int_dtype) - weight.view(int_dtype).astype(int)) > 1
        ):
            for file in checkpoint_files.files.values():
                file.verify()  # if corruption caused the mismatch, report the corruption
            raise CorruptCheckpointError(
                f"The shards are from different steps: {model.file.path} was saved after {model_update_count} updates "
                f"and {shard_path} after {partition.update_count}, and they disagree about {name}."
            )
