"""Directories that contain a `CheckpointStore`. Each is read as its newest complete checkpoint."""

from fivefold.checkpoint.checkpoint_format import CheckpointFormat
from fivefold.checkpoint.formats import deepspeed_format
from fivefold.checkpoint.storage_path import StoragePath
from fivefold.checkpoint.store import CheckpointStore
from fivefold.checkpoint.view import Checkpoint
from fivefold.utils.errors import UserError


def find_run_directory(path: StoragePath) -> StoragePath | None:
    """Return the run's output directory, if `path` is one or is its checkpoints/ directory."""
    candidates = (path, path.parent) if path.name == "checkpoints" else (path,)
    for output in candidates:
        if any(name.lstrip(".").startswith("step-") for name in (output / "checkpoints").list_names()):
            return output
    return None


def _read_run_directory(path: StoragePath) -> Checkpoint:
    checkpoint, notes = CheckpointStore(str(find_run_directory(path))).open_latest()
    if checkpoint is None:
        raise UserError("\n".join([f"The run in {path} has no checkpoint yet.", *notes]))
    checkpoint.notes += notes
    return checkpoint


def _find_tag_store(path: StoragePath) -> CheckpointStore | None:
    """`fivefold.deepspeed` saves a native checkpoint inside DeepSpeed's tag directory."""
    if not deepspeed_format.detect_deepspeed(path):
        return None
    from fivefold.checkpoint.formats.deepspeed import find_tag_directory

    tag = find_tag_directory(str(path))
    return CheckpointStore(str(tag.path)) if "checkpoints" in tag.filenames else None


def _read_tag_store(path: StoragePath) -> Checkpoint:
    store = _find_tag_store(path)
    assert store is not None
    return store.open_latest()[0] or deepspeed_format.read_deepspeed(path)


RUN_DIRECTORY_FORMAT = CheckpointFormat(
    detect=lambda path: find_run_directory(path) is not None, read=_read_run_directory, priority=-3
)
TAG_STORE_FORMAT = CheckpointFormat(
    detect=lambda path: _find_tag_store(path) is not None, read=_read_tag_store, priority=-4
)
