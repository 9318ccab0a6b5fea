"""DeepSpeed's two formats. Their readers and writers, in deepspeed/, are imported on first use."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from fivefold.checkpoint.checkpoint_format import CheckpointFormat, WriteRequest
from fivefold.checkpoint.formats.hf import detect_hf
from fivefold.checkpoint.storage_path import StoragePath
from fivefold.checkpoint.view import Checkpoint


def detect_deepspeed(path: StoragePath) -> bool:
    # A transformers Trainer's directory may hold both formats. Only DeepSpeed's has the master weights and moments.
    if detect_hf(path) and not any(name.startswith("global_step") for name in path.list_names()):
        return False
    from fivefold.checkpoint.formats import deepspeed

    return deepspeed.is_deepspeed_checkpoint(str(path))


def read_deepspeed(path: StoragePath) -> Checkpoint:
    from fivefold.checkpoint.formats import deepspeed

    return deepspeed.open_deepspeed(str(path))


def _write_zero(request: WriteRequest) -> None:
    from fivefold.checkpoint.formats import deepspeed

    _write_through_local_directory(deepspeed.write_deepspeed, request)


def _write_universal(request: WriteRequest) -> None:
    from fivefold.checkpoint.formats import deepspeed

    _write_through_local_directory(deepspeed.write_universal, request)


def _write_through_local_directory(write: Callable[..., object], request: WriteRequest) -> None:
    source, destination, options, report_progress = request
    with destination.wrap_io_errors("write"):
        if destination.is_local:
            write(source, Path(destination.path), report_progress=report_progress, **options)
            return
        with tempfile.TemporaryDirectory(prefix="fivefold-") as directory:
            write(source, Path(directory), report_progress=report_progress, **options)
            for file in StoragePath(directory).list_files():
                (destination / os.path.relpath(file.path, directory)).upload(file)


ZERO_FORMAT = CheckpointFormat(
    detect=detect_deepspeed,
    read=read_deepspeed,
    write=_write_zero,
    option_names=("world_size", "stage", "ds_config", "groups"),
    priority=-5,
)
UNIVERSAL_FORMAT = CheckpointFormat(write=_write_universal, option_names=("groups",))
"""The reader of `ZERO_FORMAT` reads this format too."""
