"""The registry of checkpoint formats, and `open_checkpoint`, which detects a path's format."""

from fivefold.checkpoint import run_directory
from fivefold.checkpoint.checkpoint_format import LORA_MODES, WRITE_OPTION_NAMES, CheckpointFormat
from fivefold.checkpoint.formats import deepspeed_format, hf, native, safetensors_format
from fivefold.checkpoint.formats.peft import peft_format
from fivefold.checkpoint.storage_path import StoragePath
from fivefold.checkpoint.view import Checkpoint
from fivefold.utils.errors import UserError
from fivefold.utils.registry import Registry

CHECKPOINT_FORMATS: Registry[CheckpointFormat] = Registry("checkpoint format")
CHECKPOINT_FORMATS.register_builtin("native", native.FORMAT)
CHECKPOINT_FORMATS.register_builtin("hf", hf.FORMAT)
CHECKPOINT_FORMATS.register_builtin("peft", peft_format.FORMAT)
CHECKPOINT_FORMATS.register_builtin("safetensors", safetensors_format.FORMAT)
CHECKPOINT_FORMATS.register_builtin("deepspeed", deepspeed_format.ZERO_FORMAT)
CHECKPOINT_FORMATS.register_builtin("deepspeed-universal", deepspeed_format.UNIVERSAL_FORMAT)
CHECKPOINT_FORMATS.register_builtin("run-directory", run_directory.RUN_DIRECTORY_FORMAT)
CHECKPOINT_FORMATS.register_builtin("deepspeed-tag-store", run_directory.TAG_STORE_FORMAT)


def register_checkpoint_format(name: str, checkpoint_format: CheckpointFormat, *, replace: bool = False) -> None:
    """Add a format to `open_checkpoint` if it has a reader, and to `convert` if it has a writer."""
    if not isinstance(checkpoint_format, CheckpointFormat):
        raise UserError(f"register_checkpoint_format: expected a fivefold.CheckpointFormat, not {checkpoint_format!r}")
    if (checkpoint_format.detect is None) != (checkpoint_format.read is None):
        raise UserError(f"checkpoint format '{name}' must define both detect and read, or neither")
    if checkpoint_format.read is None and checkpoint_format.write is None:
        raise UserError(f"checkpoint format '{name}' defines neither read nor write")
    if not set(checkpoint_format.option_names) <= set(WRITE_OPTION_NAMES):
        raise UserError(
            f"checkpoint format '{name}': option_names must be among {', '.join(WRITE_OPTION_NAMES)}, "
            f"not {checkpoint_format.option_names!r}"
        )
    if checkpoint_format.lora_mode not in LORA_MODES:
        raise UserError(
            f"checkpoint format '{name}': lora_mode must be one of {', '.join(LORA_MODES)}, "
            f"not {checkpoint_format.lora_mode!r}"
        )
    CHECKPOINT_FORMATS.register(name, checkpoint_format, replace=replace)


def open_checkpoint(path: str) -> Checkpoint:
    """Open a checkpoint of any format, or a run directory's newest complete one. Tensors are read on demand."""
    location = StoragePath.from_url(path)
    if not location.exists():
        raise UserError(f"{path} does not exist.")
    for checkpoint_format in sorted(CHECKPOINT_FORMATS.values(), key=lambda entry: -entry.priority):
        if checkpoint_format.detect and checkpoint_format.read and checkpoint_format.detect(location):
            return checkpoint_format.read(location)
    names = location.list_names()
    if native.MANIFEST_FILE in names:  # the reader's error names the missing files
        return native.NativeCheckpoint(location)
    if "metrics.jsonl" in names:
        raise UserError(f"The run in {path} has no checkpoint yet.")
    raise UserError(
        f"{path} is not a checkpoint. Expected a run directory, a native step-N directory, a Hugging Face directory "
        "with weights, a PEFT adapter, a safetensors file, or a DeepSpeed checkpoint."
    )
