"""Writes DeepSpeed's native format, for a job of any world size and ZeRO stage, without model parallelism."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fivefold.checkpoint.formats.deepspeed import file_names
from fivefold.checkpoint.formats.deepspeed.exporter import DEEPSPEED_VERSION, DeepSpeedExporter, encode_shapes
from fivefold.checkpoint.formats.deepspeed.flat_layout import FlatGroup
from fivefold.checkpoint.formats.deepspeed.lazy_tensor import ADAM_MOMENT_KEYS, FP32
from fivefold.checkpoint.formats.deepspeed.target_job import TargetJob, plan_target_job
from fivefold.checkpoint.formats.deepspeed.torch_writer import (
    PickleCall,
    PickleGlobal,
    StreamedTensor,
    save_torch_file,
    save_torch_files,
)
from fivefold.checkpoint.view import Checkpoint, ProgressCallback
from fivefold.utils.errors import UserError


def write_deepspeed(
    source: Checkpoint,
    output_directory: Path,
    *,
    world_size: int | None,
    stage: int | None,
    ds_config: dict[str, Any] | None,
    groups: str | None,
    report_progress: ProgressCallback,
) -> None:
    """`output_directory` must exist and be empty. Messages for the user are appended to `source.notes`."""
    job = plan_target_job(source, world_size, stage, ds_config, groups)
    exporter = DeepSpeedExporter(source, output_directory, report_progress)
    module = exporter.build_module_state(job.dtype, includes_weights=job.stage < 3)
    state = exporter.build_model_state(module, job.world_size)
    state["ds_config"] = job.config
    state["optimizer"] = None
    if job.stage == 0:
        state["optimizer"] = _build_stage0_optimizer_state(exporter, job)
    else:
        state["param_shapes"] = [
            encode_shapes(flat_group.shapes) for flat_group in _write_optimizer_shards(exporter, job)
        ]
    frozen_shapes = {name: exporter.shapes[name] for name in source.metadata.frozen_names if name in exporter.shapes}
    if job.stage >= 2:
        state["frozen_param_shapes"] = encode_shapes(frozen_shapes)
        state["frozen_param_fragments"] = {name: module[name] for name in frozen_shapes}
    if job.stage == 3:
        for name, shape in frozen_shapes.items():
            group = FlatGroup({name: shape}, job.world_size, stage=3)
            state["frozen_param_fragments"][name] = _stream_flat_buffer(exporter, group, "param", job.dtype)
        paths = [exporter.tag_directory / file_names.get_model_filename(0, rank) for rank in range(job.world_size)]
        save_torch_files(paths, lambda _: state)
    else:
        _write_expert_files(exporter, job, state)
        _write_layer_files(exporter, job, state)
        save_torch_file(exporter.tag_directory / file_names.get_model_filename(), state)
    exporter.finish_export("latest")


def _stream_flat_buffer(
    exporter: DeepSpeedExporter, group: FlatGroup, kind: str, dtype: np.dtype[Any] = FP32
) -> StreamedTensor:
    """Every rank's flat buffer for `kind`, the weights or one moment. Each tensor is read once for all ranks."""

    def iterate_chunks(ranks: range) -> Iterator[tuple[int, int, np.ndarray]]:
        for name in group.shapes:
            spans = [span for span in group.iterate_spans(name) if span.rank in ranks]
            if spans and f"{kind}/{name}" in exporter.source.tensors:
                values = exporter.read_tensor(f"{kind}/{name}").reshape(-1)
                for span in spans:
                    yield span.rank, span.offset, values[span.start :][: span.length]

    return StreamedTensor((group.partition_size,), dtype, iterate_chunks)


def _build_adam_state(job: TargetJob, moments: list[list[dict[str, StreamedTensor]]], step: int) -> dict[str, Any]:
    """Builds a torch optimizer's state dict from `moments`, indexed by group and then by tensor.

    `step` is stored as an int, as DeepSpeed's Adam does. torch's Adam converts it to a tensor on loading.
    """
    state: dict[int, Any] = {}
    groups = []
    for hyperparameters, entries in zip(job.group_hyperparameters, moments, strict=True):
        groups.append({**hyperparameters, "params": list(range(len(state), len(state) + len(entries)))})
        state |= {index: {"step": step, **entry} for index, entry in enumerate(entries, len(state))}
    return {"state": state, "param_groups": groups}


def _build_flat_optimizer_state(
    exporter: DeepSpeedExporter, job: TargetJob, step: int
) -> tuple[list[FlatGroup], list[StreamedTensor], dict[str, Any]]:
    """Returns the flat groups, their master weights, and an Adam state dict with one tensor per flat group."""
    flat_groups = []
    moments = []
    for shapes in job.group_shapes:
        sub_groups = job.build_flat_groups(shapes)
        group_moments = []
        for flat_group in sub_groups:
            group_moments.append({kind: _stream_flat_buffer(exporter, flat_group, kind) for kind in ADAM_MOMENT_KEYS})
        flat_groups += sub_groups
        moments.append(group_moments)
    masters = [_stream_flat_buffer(exporter, flat_group, "param") for flat_group in flat_groups]
    return flat_groups, masters, _build_adam_state(job, moments, step)


def _write_optimizer_shards(exporter: DeepSpeedExporter, job: TargetJob) -> list[FlatGroup]:
    flat_groups, masters, adam_state = _build_flat_optimizer_state(exporter, job, exporter.update_count)
    shared_state: dict[str, Any] = {"zero_stage": job.stage, "ds_version": DEEPSPEED_VERSION}
    if job.stage == 3 or job.dtype == np.float16:
        shared_state |= job.get_scaler_state(exporter.deepspeed_metadata.get("loss_scale"))

    def build_shard(rank: int) -> dict[str, Any]:
        if job.stage == 3:
            rank_state = {
                "fp32_flat_groups": masters,
                "optimizer_state_dict": adam_state,
                "partition_count": job.world_size,
            }
        else:
            rank_state = {
                "single_partition_of_fp32_groups": masters,
                "base_optimizer_state": adam_state,
                "partition_count": [job.world_size] * len(flat_groups),
                "group_paddings": [flat_group.get_end_padding(rank) for flat_group in flat_groups],
                # This key makes DeepSpeed reject a job whose `parameter_alignment` differs.
                "param_alignment_paddings": [flat_group.gaps for flat_group in flat_groups],
                "param_slice_mappings": [_build_slice_mappings(flat_group, rank) for flat_group in flat_groups],
            }
        return {
            "optimizer_state_dict": shared_state | rank_state,
            "ds_config": job.config,
            "ds_version": DEEPSPEED_VERSION,
        }

    is_bf16 = job.dtype.name == "bfloat16"
    filenames = [file_names.get_optimizer_filename(rank, 0, is_bf16) for rank in range(job.world_size)]
    save_torch_files([exporter.tag_directory / filename for filename in filenames], build_shard)
    return flat_groups


def _build_slice_mappings(flat_group: FlatGroup, rank: int) -> dict[str, PickleCall]:
    """Builds `param_slice_mappings`, which ds_to_universal reads and `load_checkpoint` does not."""
    address_class = PickleGlobal("deepspeed.utils.tensor_fragment", "fragment_address")
    spans = ((name, span) for name in flat_group.shapes for span in flat_group.iterate_spans(name) if span.rank == rank)
    return {name: PickleCall(address_class, (span.length, span.offset)) for name, span in spans}


def _build_stage0_optimizer_state(exporter: DeepSpeedExporter, job: TargetJob) -> dict[str, Any]:
    """The state of stage 0: plain Adam in fp32, or the fused or unfused wrapper in mixed precision."""

    def stream_moments(name: str) -> dict[str, StreamedTensor]:
        return {kind: exporter.stream_full_tensor(f"{kind}/{name}", FP32) for kind in ADAM_MOMENT_KEYS}

    moments = [[stream_moments(name) for name in group] for group in job.group_shapes]
    if job.dtype == FP32:
        return _build_adam_state(job, moments, exporter.update_count)
    step = exporter.update_count + 1  # the wrappers count a first step on zero gradients
    scaler_attributes = job.get_scaler_attributes(exporter.deepspeed_metadata.get("loss_scale"))
    scaler_attributes.pop("dtype", None)
    state = {"dynamic_loss_scale": scaler_attributes.pop("dynamic"), "cur_iter": 0, **scaler_attributes}
    if job.uses_fused_adam:
        _, masters, adam_state = _build_flat_optimizer_state(exporter, job, step)
        max_grad_norm = job.config.get("gradient_clipping")
        max_grad_norm = max_grad_norm if isinstance(max_grad_norm, int | float) else 0.0
        return state | {"optimizer_state_dict": adam_state, "fp32_groups_flat": masters, "clip_grad": max_grad_norm}
    master_groups = [
        [exporter.stream_full_tensor(f"param/{name}", FP32) for name in group] for group in job.group_shapes
    ]
    return state | {"optimizer_state_dict": _build_adam_state(job, moments, step), "fp32_groups": master_groups}


def _write_expert_files(exporter: DeepSpeedExporter, job: TargetJob, state: dict[str, Any]) -> None:
    """Moves the experts from `state` to one file each. An MoE job requires these even with ep_size 1."""
    layers: dict[str, dict[int, dict[str, StreamedTensor]]] = {}
    for name in list(state["module"]):
        if match := file_names.EXPERT_NAME_PATTERN.fullmatch(name):
            experts = layers.setdefault(match[1], {})
            weights = experts.setdefault(int(match[2]), {})
            weights[name] = state["module"].pop(name)
    for layer, experts in enumerate(layers.values()):
        for expert, weights in experts.items():
            save_torch_file(exporter.tag_directory / file_names.get_expert_filename(layer, expert), weights)
    if layers:
        state["num_experts"] = [len(experts) for experts in layers.values()]
        if job.stage == 0:
            save_torch_file(
                exporter.tag_directory / file_names.get_expert_optimizer_filename(0),
                {"optimizer": state.pop("optimizer")},
            )


def _write_layer_files(exporter: DeepSpeedExporter, job: TargetJob, state: dict[str, Any]) -> None:
    """Moves a pipeline's layers from `state` to one file each. PipelineModule requires these even with one stage."""
    if not exporter.deepspeed_metadata.get("pipeline"):
        return
    if job.stage == 0 and job.dtype.name == "bfloat16":
        raise UserError("DeepSpeed cannot restore a bf16 pipeline's optimizer at stage 0. Use --stage 1.")
    module = state["module"]
    state["module"] = None
    module |= {
        name: module[tied_name] for name, tied_name in exporter.deepspeed_metadata.get("tied_layers", {}).items()
    }
    layers: dict[int, dict[str, StreamedTensor]] = {}
    for name, weight in module.items():
        index, _, key = name.partition(".")
        if index.isdigit():
            layers.setdefault(int(index), {})[key] = weight
    for layer in {*layers, *exporter.deepspeed_metadata.get("layers", ())}:  # a layer without weights has a file too
        save_torch_file(exporter.tag_directory / file_names.get_layer_filename(layer), layers.get(layer, {}))
