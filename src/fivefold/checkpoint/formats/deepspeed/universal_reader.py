"""Reads a universal checkpoint: one directory of full tensors per parameter, plus the original model files."""

from fivefold.checkpoint.formats.deepspeed.file_names import UNIVERSAL_FILES
from fivefold.checkpoint.formats.deepspeed.flat_layout import is_flat_option_enabled
from fivefold.checkpoint.formats.deepspeed.json_state import encode_json_entries
from fivefold.checkpoint.formats.deepspeed.lazy_tensor import (
    FP32,
    ModelParallelPartition,
    make_lazy_tensor,
    matches_after_rounding,
    parse_step_count,
)
from fivefold.checkpoint.formats.deepspeed.model_files import ModelState, check_same_step
from fivefold.checkpoint.formats.deepspeed.zero_reader import read_loss_scale, restore_group_order
from fivefold.utils.errors import UserError


def read_universal(models: list[ModelState], stage: int) -> ModelParallelPartition:
    checkpoint_files = models[0].checkpoint_files
    file, state = checkpoint_files.load_file("zero/optimizer_state.pt")
    partition = ModelParallelPartition()
    ordered_names = []
    for model in models:
        for group_shapes in model.flat_shapes:
            ordered_names += restore_group_order(checkpoint_files, stage, list(group_shapes), checkpoint_files.dp_size)
    indices_by_name = {name: index for index, name in enumerate(dict.fromkeys(ordered_names or models[0].module))}
    with file.wrap_parse_errors():
        partition.loss_scale = read_loss_scale(state)
        adam_states = state.get("optimizer_state_dict", {}).get("state", {})  # only from stage 3
        step_counts = (parse_step_count(entry.get("step", 0)) for entry in adam_states.values())
        partition.update_count = max(step_counts, default=0)
        for group_index, group in enumerate(state["param_groups"]):
            if "param_group_param_names" in state:
                names = state["param_group_param_names"][group_index]
            else:
                names_by_flat_group = state.get("zero3_sub_group_params") or models[0].flat_shapes
                names = [name for index in group["params"] for name in names_by_flat_group[index]]
            names = sorted(names, key=lambda name: indices_by_name.get(name, len(indices_by_name)))
            partition.param_groups.append({**encode_json_entries(group, partition.notes), "params": names})

    trainable_names = dict.fromkeys(name for group in partition.param_groups for name in group["params"])
    shapes = {name: shape for group_shapes in models[0].flat_shapes for name, shape in group_shapes.items()}
    steps_by_file = {}
    zero_directory = checkpoint_files.tag.path / "zero"
    # ds_to_universal also writes directories for buffers and aliases.
    non_parameter_names = {name for model in models for name in (*model.buffer_names, *model.aliases)}
    for name in dict.fromkeys([*trainable_names, *zero_directory.list_names()]):
        filenames = zero_directory.get_child(name).list_names()
        if name not in trainable_names and (name in non_parameter_names or "fp32.pt" not in filenames):
            continue
        has_state_files = any(filename.startswith(("step", "exp_avg")) for filename in filenames)
        has_moments = name in trainable_names and (partition.update_count or has_state_files)
        if has_moments and not adam_states:
            file, step = checkpoint_files.load_file(f"zero/{name}/step.pt")
            with file.wrap_parse_errors():
                steps_by_file[file.path] = parse_step_count(step)
        kinds = list(UNIVERSAL_FILES) if has_moments else ["param"]
        for kind in kinds:
            file, content = checkpoint_files.load_file(f"zero/{name}/{UNIVERSAL_FILES[kind]}")
            with file.wrap_parse_errors():
                if isinstance(content, dict):
                    tensor = make_lazy_tensor(content["param"], FP32)
                else:  # a file converted from stage 3 is one flat tensor
                    tensor = make_lazy_tensor(content, FP32, shapes[name])
            partition.tensors[f"{kind}/{name}"] = tensor
        if name not in trainable_names:
            partition.frozen_names.append(name)
    check_same_step(steps_by_file, "Adam's step count")
    partition.update_count = next(iter(steps_by_file.values()), partition.update_count)
    uses_round_robin = is_flat_option_enabled(checkpoint_files.config, stage, "round_robin_gradients")
    if uses_round_robin and checkpoint_files.mp_size == 1:
        _check_master_weights(models[0], partition)
    # Groups without hyperparameters are the placeholders that write_universal writes for an unknown job.
    if all(group.keys() == {"params"} for group in partition.param_groups):
        partition.param_groups = []
    return partition


def _check_master_weights(model: ModelState, partition: ModelParallelPartition) -> None:
    for name, weight in model.module.items():
        master = partition.tensors.get(f"param/{name}")
        if not master or not weight.size:
            continue
        if not matches_after_rounding(master.read_sample(), make_lazy_tensor(weight).read_sample()):
            raise UserError(
                f"{model.checkpoint_files.tag.path}/zero/{name}/fp32.pt does not "
                f"match the weight in {model.file.path}. "
                "ds_to_universal scrambles checkpoints saved with round_robin_gradients: convert the original instead."
            )
