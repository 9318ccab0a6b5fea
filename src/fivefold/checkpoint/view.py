"""The interface that every checkpoint format implements: named full tensors that can be read by region.

Readers and writers use NumPy arrays (bf16 through ml_dtypes), so converting a checkpoint never imports torch.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fivefold.utils.record_schema import RecordSchema

Region = tuple[slice, ...]
"""A block of a tensor: one `slice(start, stop)` for each dimension."""

ProgressCallback = Callable[[int], None]
"""Called with each increment of progress, in bytes of the source's tensors."""

ProgressFactory = Callable[[str, int], ProgressCallback]
"""Starts a progress bar from its label and its total bytes."""


def ignore_progress(label: str, total_bytes: int) -> ProgressCallback:
    return lambda _: None


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


@dataclass
class CheckpointMetadata:
    """The non-tensor content of a checkpoint. Fields that a format does not store keep their defaults."""

    step: int = 0
    """Training steps taken, skipped ones included."""
    update_count: int = 0
    """The number of updates applied to the moments: Adam's `step`."""
    aliases: dict[str, str] = field(default_factory=dict)
    """A tied weight's other name -> the name it is stored under."""
    frozen_names: list[str] = field(default_factory=list)
    parameter_order: list[str] = field(default_factory=list)
    """Parameter names in the order of the source model's `named_parameters()`."""
    param_groups: list[dict[str, Any]] = field(default_factory=list)
    """Optimizer groups: hyperparameters as torch names them, and the members' names under "params"."""
    optimizer: str | None = None
    """The optimizer that produced the moments: adamw, lamb, muon, sgd, or the name of another."""
    model_config: dict[str, Any] | None = None
    """The model's config.json."""
    trainer_state: dict[str, Any] = field(default_factory=dict)
    """The trainer's state, as JSON. Opaque to this package."""
    deepspeed: dict[str, Any] = field(default_factory=dict)
    """The settings of a DeepSpeed source that a DeepSpeed target needs. Opaque to the other formats."""


METADATA_SCHEMA = RecordSchema(
    CheckpointMetadata,
    {
        "step": "step",
        "update_count": "updates",
        "aliases": "aliases",
        "frozen_names": "frozen",
        "parameter_order": "order",
        "param_groups": "param_groups",
        "optimizer": "optimizer",
        "model_config": "model_config",
        "trainer_state": "run",
        "deepspeed": "deepspeed",
    },
)


class Checkpoint(ABC):
    """Keys are `param/NAME`, `exp_avg/NAME`, `exp_avg_sq/NAME` and `buffer/NAME`. A tied weight has one key.

    `extra/NAME` is a tensor of the source model that the run does not use, and that is kept for its export.
    """

    format: str
    path: str
    tensors: dict[str, TensorInfo]
    metadata: CheckpointMetadata
    notes: list[str]
    """Messages for the user, such as a warning that the moments could not be matched to parameter names."""

    @abstractmethod
    def read(self, key: str, region: Region | None = None) -> np.ndarray:
        """Returns the tensor `key`, or `region` of it. The result may be a read-only view of the file."""

    def read_assets(self) -> dict[str, bytes]:
        """Small files stored with the model, by name: the tokenizer files and generation_config.json."""
        return {}

    def verify(self) -> None:
        """Raises a UserError that names the file if anything stored is missing or damaged."""
        for key in self.tensors:
            self.read(key)
