"""`fivefold ckpt convert`."""

from typing import Annotated

import typer

from fivefold.cli.arguments import CheckpointArgument
from fivefold.cli.ckpt.progress import print_line, print_notes, show_progress

_MODEL_HELP = "hf, peft: supplies the config and tokenizer that SRC lacks, or the model that its LoRA adapters are for."
_GROUPS_HELP = (
    "deepspeed, deepspeed-universal: the target job's optimizer groups, if not the source's. "
    "one, decay-first, no-decay-first, or a JSON file that lists them."
)


def convert_checkpoint(
    src: CheckpointArgument,
    dst: Annotated[str, typer.Argument(help="The directory to make; for safetensors, the file.")],
    to: Annotated[
        str, typer.Option(metavar="FORMAT", help="native, hf, peft, safetensors, deepspeed, deepspeed-universal.")
    ],
    force: Annotated[bool, typer.Option("--force", help="Replace DST if it exists.")] = False,
    dtype: Annotated[str | None, typer.Option(help="hf, peft: fp32, bf16 or fp16. Default: as stored.")] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME_OR_DIRECTORY", help=_MODEL_HELP)] = None,
    world_size: Annotated[int | None, typer.Option(min=1, help="deepspeed: ranks. Default: the source's.")] = None,
    stage: Annotated[
        int | None, typer.Option(min=0, max=3, help="deepspeed: ZeRO stage. Default: the source's.")
    ] = None,
    ds_config: Annotated[
        str | None, typer.Option(metavar="FILE", help="deepspeed: the target job's config. Default: the source's.")
    ] = None,
    groups: Annotated[str | None, typer.Option(help=_GROUPS_HELP)] = None,
) -> None:
    """Write a checkpoint in another format, or for another DeepSpeed world size or stage."""
    from fivefold.checkpoint import conversion
    from fivefold.checkpoint.storage_path import StoragePath

    with show_progress() as start_progress:
        notes = conversion.convert(
            src,
            dst,
            to,
            force=force,
            dtype=dtype,
            model=model,
            world_size=world_size,
            stage=stage,
            ds_config=StoragePath.from_url(ds_config).read_json() if ds_config else None,
            groups=groups,
            start_progress=start_progress,
        )
    print_notes(notes)
    print_line(f"Wrote {dst}.")
