"""`fivefold ckpt inspect`."""

import math
from typing import Annotated

import typer

from fivefold.cli.arguments import CheckpointArgument
from fivefold.cli.ckpt.progress import print_line, print_notes, show_progress


def _format_byte_count(byte_count: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if byte_count < 999.5:
            return f"{byte_count:.3g} {unit}"
        byte_count /= 1000
    return f"{byte_count:.3g} TB"


def inspect_checkpoint(
    path: CheckpointArgument,
    tensors: Annotated[bool, typer.Option("--tensors", help="List every tensor.")] = False,
) -> None:
    """Show what a checkpoint holds."""
    from fivefold.checkpoint import open_checkpoint, tensor_ops
    from fivefold.checkpoint.formats.peft import adapters

    with show_progress():
        checkpoint = open_checkpoint(path)
    metadata = checkpoint.metadata
    lora = adapters.get_lora_settings(checkpoint)
    fields = {
        "path": checkpoint.path,
        "format": checkpoint.format,
        "step": str(metadata.step),
        "model": (metadata.model_config or {}).get("model_type"),
        "optimizer": metadata.optimizer and f"{metadata.optimizer}, {metadata.update_count} updates",
        "tied": ", ".join(f"{alias} = {name}" for alias, name in metadata.aliases.items()),
        "frozen": metadata.frozen_names and f"{len(metadata.frozen_names)} parameters",
        "lora": lora and f"rank {lora['rank']}, alpha {lora['alpha']:g}",
        "base": (lora.get("base") or {}).get("name"),
        "assets": ", ".join(checkpoint.read_assets()),
    }
    for prefix in dict.fromkeys(key.partition("/")[0] for key in checkpoint.tensors):
        infos = {key: info for key, info in checkpoint.tensors.items() if key.partition("/")[0] == prefix}
        element_count = sum(math.prod(info.shape) for info in infos.values())
        dtypes = ", ".join(sorted({info.dtype.name for info in infos.values()}))
        total_size = _format_byte_count(tensor_ops.get_total_byte_count(infos))
        fields[prefix] = f"{len(infos):,} tensors, {element_count:,} values, {total_size}, {dtypes}"
    for name, value in fields.items():
        if value:
            print_line(f"{name:<11} {value}")
    if tensors:
        key_width = max(map(len, checkpoint.tensors), default=0)
        for key, info in checkpoint.tensors.items():
            print_line(f"{key:<{key_width}}  {info.dtype.name:<8}  {list(info.shape)}")
    print_notes(checkpoint.notes)
