"""Writes a universal checkpoint, which a job of any ZeRO stage from 1 to 3 and any world size loads by name."""

from pathlib import Path

import numpy as np

from fivefold.checkpoint.formats.deepspeed import file_names
from fivefold.checkpoint.formats.deepspeed.exporter import DEEPSPEED_VERSION, DeepSpeedExporter, get_hyperparameters
from fivefold.checkpoint.formats.deepspeed.lazy_tensor import FP32
from fivefold.checkpoint.formats.deepspeed.target_groups import build_target_groups
from fivefold.checkpoint.formats.deepspeed.torch_writer import StreamedTensor, save_torch_file
from fivefold.checkpoint.view import Checkpoint, ProgressCallback
from fivefold.utils.errors import UserError


def write_universal(
    source: Checkpoint, output_directory: Path, *, groups: str | None, report_progress: ProgressCallback
) -> None:
    """`output_directory` must exist and be empty. Messages for the user are appended to `source.notes`."""
    if frozen_names := source.metadata.frozen_names:
        raise UserError(
            f"{source.path} has frozen weights, such as {frozen_names[0]}, and DeepSpeed silently leaves those out "
            "when it loads a universal checkpoint. Use --to deepspeed, the native format."
        )
    exporter = DeepSpeedExporter(source, output_directory, report_progress, suffix="_universal")
    for name in exporter.shapes:
        if name in ("", ".", "..", "optimizer_state.pt") or any(character in name for character in "/\\\0"):
            raise UserError(f"The parameter name {name!r} cannot be a directory's name. Use --to deepspeed.")
    # Saved hyperparameters replace the job's, and DeepSpeed rejects a job that splits a saved group. If the job is
    # unknown, each parameter gets a separate group without hyperparameters, so any job loads it and keeps its own.
    known_groups = (
        build_target_groups(source, groups, by_position=False) if groups or exporter.deepspeed_metadata else []
    )
    target_groups = known_groups or [{"params": [name]} for name in exporter.shapes]
    if any(map(file_names.EXPERT_NAME_PATTERN.fullmatch, exporter.shapes)):
        source.notes.append("DeepSpeed finds experts by their rank-local indices, so load this only with ep_size 1.")

    step = StreamedTensor.make_replicated((), FP32, lambda: np.array(exporter.update_count))
    for name in exporter.shapes:
        parameter_directory = exporter.tag_directory / "zero" / name
        parameter_directory.mkdir(parents=True)
        for kind, filename in file_names.UNIVERSAL_FILES.items():
            save_torch_file(
                parameter_directory / filename, {"param": exporter.stream_full_tensor(f"{kind}/{name}", FP32)}
            )
        save_torch_file(parameter_directory / "step.pt", step)
    group_hyperparameters = [get_hyperparameters(group) for group in target_groups]
    for hyperparameters in group_hyperparameters:
        if hyperparameters.get("moe"):
            hyperparameters.pop("name", None)  # the name of a process group of the source job
    optimizer_state = {
        "param_groups": [
            {**hyperparameters, "params": [index]} for index, hyperparameters in enumerate(group_hyperparameters)
        ],
        "param_group_param_names": [group["params"] for group in target_groups],
        "ds_version": DEEPSPEED_VERSION,
    }
    save_torch_file(exporter.tag_directory / "zero" / "optimizer_state.pt", optimizer_state)
    state = exporter.build_model_state(exporter.build_module_state(FP32, includes_weights=False), world_size=1)
    # DeepSpeed ignores this entry. It lets a later conversion to the native format read the source job's settings.
    state["fivefold_source"] = exporter.metadata.deepspeed
    save_torch_file(exporter.tag_directory / file_names.get_model_filename(), state)
    exporter.finish_export("latest_universal")
