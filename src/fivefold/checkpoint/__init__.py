"""Checkpoints: a run's store, and each format's reader and writer behind one lazy interface. Never imports torch."""

from fivefold.checkpoint.conversion import convert
from fivefold.checkpoint.detection import open_checkpoint
from fivefold.checkpoint.snapshot import PendingSave, TensorShard
from fivefold.checkpoint.store import CheckpointStore
from fivefold.checkpoint.view import Checkpoint, CheckpointMetadata, Region, TensorInfo

__all__ = [
    "Checkpoint",
    "CheckpointMetadata",
    "CheckpointStore",
    "PendingSave",
    "Region",
    "TensorInfo",
    "TensorShard",
    "convert",
    "open_checkpoint",
]
