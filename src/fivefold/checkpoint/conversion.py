"""`convert`: streams a checkpoint into any format, through a staging path that is renamed once it is complete."""

import os
from typing import Any

from fivefold.checkpoint import tensor_ops
from fivefold.checkpoint.checkpoint_format import WriteRequest
from fivefold.checkpoint.destination import check_replaceable, resolve_destination, stage_replacement
from fivefold.checkpoint.detection import CHECKPOINT_FORMATS, open_checkpoint
from fivefold.checkpoint.formats.peft import adapters
from fivefold.checkpoint.run_directory import find_run_directory
from fivefold.checkpoint.storage_path import StoragePath
from fivefold.checkpoint.view import ProgressFactory, ignore_progress
from fivefold.utils.errors import UserError

_PRECISIONS = {"fp32": "F32", "bf16": "BF16", "fp16": "F16", "float32": "F32", "bfloat16": "BF16", "float16": "F16"}


def convert(
    src: str | os.PathLike[str],
    dst: str | os.PathLike[str],
    to: str,
    *,
    force: bool = False,
    dtype: str | None = None,
    model: str | None = None,
    world_size: int | None = None,
    stage: int | None = None,
    ds_config: dict[str, Any] | None = None,
    groups: str | None = None,
    start_progress: ProgressFactory = ignore_progress,
) -> list[str]:
    """Writes `src` to `dst` in the format `to`, and returns notes for the user. The options are `ckpt convert`'s."""
    layout: dict[str, Any] = {"world_size": world_size, "stage": stage, "ds_config": ds_config, "groups": groups}
    options = {"dtype": dtype, "model": model, **layout}
    _check_options(to, options)
    if dtype:
        options["dtype"] = tensor_ops.DTYPES_BY_NAME[_PRECISIONS[dtype]]
    target_format = CHECKPOINT_FORMATS[to]
    assert target_format.write is not None
    _check_overlap(StoragePath.from_url(src), StoragePath.from_url(dst))
    target = resolve_destination(StoragePath.from_url(dst))
    check_replaceable(target, force)
    source = open_checkpoint(os.fspath(src))
    base = adapters.get_lora_settings(source).get("base") or {}
    base_locations = (base.get("name"), base.get("path"), base and model)
    if any(location and target.contains(StoragePath.from_url(location)) for location in base_locations):
        raise UserError(f"Writing {target} would replace the model that the adapters need. Choose another destination.")
    if target_format.lora_mode == "merge":
        source = adapters.merge_adapters(source, model)
    elif target_format.lora_mode == "attach_base":
        source = adapters.attach_base_weights(source)
    written_tensors = [info for key, info in source.tensors.items() if key.startswith(target_format.key_prefixes)]
    report_progress = start_progress(f"Writing {to}", sum(map(tensor_ops.get_byte_count, written_tensors)))
    format_options = {name: options[name] for name in target_format.option_names}
    with stage_replacement(target, is_directory=target_format.is_directory) as staging_path:
        notes = target_format.write(WriteRequest(source, staging_path, format_options, report_progress)) or []
        check_replaceable(target, force)  # another process may have created it during the write
    return [*source.notes, *notes]


def _check_options(to: str, options: dict[str, Any]) -> None:
    options_by_format = {name: entry.option_names for name, entry in CHECKPOINT_FORMATS.items() if entry.write}
    if to not in options_by_format:
        raise UserError(f"Unknown format {to!r}. Choose from {', '.join(options_by_format)}.")
    for name, value in options.items():
        if value is not None and name not in options_by_format[to]:
            format_names = " or ".join(format_name for format_name, names in options_by_format.items() if name in names)
            raise UserError(f"--{name.replace('_', '-')} applies only with --to {format_names}, not {to}.")
    if options["dtype"] not in (None, *_PRECISIONS):
        raise UserError(f"Unknown --dtype {options['dtype']!r}. Choose fp32, bf16 or fp16.")


def _check_overlap(source: StoragePath, target: StoragePath) -> None:
    # An export may be written inside a run directory, so only its checkpoints/ directory counts as the source.
    run_directory = find_run_directory(source)
    protected_path = run_directory / "checkpoints" if run_directory else source
    if target.contains(protected_path) or protected_path.contains(target):
        raise UserError(f"Writing {target} would change the source, {protected_path}. Choose a destination outside it.")
    if target.contains(StoragePath.from_url(".")):
        raise UserError(f"Writing {target} would replace the working directory. Name a new file or directory.")
