"""Resolves a path such as `checkpoint.init_from` to one checkpoint, the same for all ranks and for the whole run.

A run directory or a DeepSpeed directory means its newest checkpoint, which changes while its job is still saving.
"""

from collections.abc import Callable
from typing import NamedTuple

from fivefold.checkpoint import Checkpoint, open_checkpoint
from fivefold.checkpoint.storage_path import StoragePath
from fivefold.utils.errors import UserError

Broadcast = Callable[[Callable[[], str | UserError]], str | UserError]
"""Calls its argument on rank 0 only, and returns the result on every rank."""


class ResolvedCheckpoint(NamedTuple):
    checkpoint: Checkpoint
    subdirectory: str
    """Relative to the given path, such as "checkpoints/step-40". Empty if the path is the checkpoint itself."""


def resolve_checkpoint(path: str, broadcast: Broadcast) -> ResolvedCheckpoint:
    """Rank 0 chooses and verifies the checkpoint, and the other ranks open the same one. Collective call."""
    checkpoint = None

    def choose_subdirectory() -> str | UserError:
        nonlocal checkpoint
        try:
            checkpoint = open_checkpoint(path)
        except UserError as error:
            return error
        return _get_subdirectory(path, checkpoint)

    subdirectory = broadcast(choose_subdirectory)
    if isinstance(subdirectory, UserError):
        raise subdirectory
    return ResolvedCheckpoint(checkpoint or open_subdirectory(path, subdirectory), subdirectory)


def open_subdirectory(path: str, subdirectory: str) -> Checkpoint:
    return open_checkpoint(f"{path.rstrip('/')}/{subdirectory}" if subdirectory else path)


def _get_subdirectory(path: str, checkpoint: Checkpoint) -> str:
    directory = checkpoint.path
    if checkpoint.format.startswith("deepspeed"):
        from fivefold.checkpoint.formats.deepspeed.reader import DeepSpeedCheckpoint

        assert isinstance(checkpoint, DeepSpeedCheckpoint)
        directory = str(checkpoint.checkpoint_files.tag.path)
    prefix = f"{StoragePath.from_url(path)}/"
    return directory.removeprefix(prefix) if directory.startswith(prefix) else ""
