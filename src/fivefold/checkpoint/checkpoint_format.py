"""The `CheckpointFormat` protocol: how one format is detected, read and written."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from fivefold.checkpoint.storage_path import StoragePath
from fivefold.checkpoint.view import Checkpoint, ProgressCallback

WRITE_OPTION_NAMES = ("dtype", "model", "world_size", "stage", "ds_config", "groups")
"""The options of `ckpt convert` that a format can accept."""
LORA_MODES = ("attach_base", "merge", "adapters_only")


class WriteRequest(NamedTuple):
    source: Checkpoint
    destination: StoragePath
    """A temporary path, which replaces the user's destination if the writer returns."""
    options: dict[str, Any]
    """The format's `option_names`, with None for those not given. `dtype` is a NumPy dtype."""
    report_progress: ProgressCallback


@dataclass(frozen=True, kw_only=True)
class CheckpointFormat:
    detect: Callable[[StoragePath], bool] | None = None
    """Whether an existing file or directory has this format."""
    read: Callable[[StoragePath], Checkpoint] | None = None
    write: Callable[[WriteRequest], list[str] | None] | None = None
    """Can return notes for the user."""
    is_directory: bool = True
    """If true, `WriteRequest.destination` is an empty directory. Otherwise the writer creates it as a file."""
    option_names: tuple[str, ...] = ()
    lora_mode: Literal["attach_base", "merge", "adapters_only"] = "attach_base"
    """What a LoRA source gives the writer: base weights and adapters, their sum, or the source as it is stored."""
    key_prefixes: tuple[str, ...] = ("",)
    """The tensors that the writer reads, for the progress bar's total."""
    priority: int = 0
    """Detection tries higher values first. The built-in formats have negative values."""


MODEL_KEY_PREFIXES = ("param/", "buffer/", "extra/")
"""Every tensor except the optimizer state."""
