"""The `Task` protocol: rows -> batch -> loss -> metrics. Does not import torch, and neither do the built-in tasks."""

import dataclasses
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from fivefold.config import RunConfig
from fivefold.config.registries import TASKS
from fivefold.data import (
    IGNORE_INDEX,
    FiniteSequenceDataset,
    SequenceDataset,
    VocabularySpec,
    open_train_dataset,
    open_validation_dataset,
)
from fivefold.models.common.architecture import Architecture
from fivefold.models.fallback.transformers_model import TransformersModel
from fivefold.utils.errors import UserError

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from fivefold.models.common.inputs import Batch, ModelInputs
    from fivefold.tasks.loss_context import LossContext

_DECODER_ROW_FORMATS = ("causal_lm", "sft")
_ROW_FORMATS = (*_DECODER_ROW_FORMATS, "masked_lm", "question_answering")
_EVALUATION_FIELDS = frozenset(["checkpoint", "loss", "tokens", "exact_match", "f1"])


class PredictionScorer(Protocol):
    """Computes the validation scores that need the whole data set, from the logits of a span head."""

    def record_logits(self, inputs: "ModelInputs", logits: "Tensor") -> None: ...

    def compute_scores(self, sum_over_ranks: Callable[[np.ndarray], None]) -> dict[str, Any]:
        """Return fields of the evaluation result. One rank recorded each sequence; `sum_over_ranks` is in place."""


class Task:
    """The defaults train a decoder on next-token cross-entropy."""

    row_format: str = "causal_lm"
    """The built-in task whose columns, tokenization and labels the data files follow."""
    supports_packing: bool = True
    """False if rows are padded even with `data.packing: true`."""
    metric_names: tuple[str, ...] = ()
    """The metrics that `compute_loss` passes to `LossContext.add_metric`."""

    @property
    def is_causal(self) -> bool:
        """Whether the task needs a decoder rather than an encoder."""
        return self.row_format in _DECODER_ROW_FORMATS

    @property
    def has_custom_loss(self) -> bool:
        """If false, the head's fused cross-entropy runs in place of `compute_loss`."""
        return type(self).compute_loss is not Task.compute_loss

    def get_settings(self) -> dict[str, Any]:
        """Return the JSON values that must be unchanged for a run to resume: by default, a dataclass's fields."""
        if not dataclasses.is_dataclass(self):
            return {}
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.compare}

    def configure_architecture(self, architecture: Architecture) -> Architecture:
        """Return the architecture with this task's head."""
        return architecture

    def open_train_dataset(self, config: RunConfig, vocabulary: VocabularySpec, progress: bool) -> SequenceDataset:
        return open_train_dataset(config.data, vocabulary, config.seed, progress)

    def open_validation_dataset(
        self, config: RunConfig, vocabulary: VocabularySpec, progress: bool
    ) -> FiniteSequenceDataset:
        return open_validation_dataset(config.data, vocabulary, progress)

    def count_loss_terms(self, batch: "Batch") -> int:
        """Return the length of `compute_loss`'s result for this micro-batch: by default, its labeled tokens."""
        return int(np.count_nonzero(batch.targets != IGNORE_INDEX))

    def prepare_loss(self, device: "torch.device") -> None:
        """Load what `compute_loss` needs. Called once, on a copy of the task, by each rank that computes the loss."""

    def compute_loss(self, context: "LossContext") -> "Tensor":
        """Return the unreduced loss terms. The trainer divides their sum by their count in the global batch."""
        return -context.compute_log_probs()

    def build_scorer(
        self, config: RunConfig, dataset: FiniteSequenceDataset, sequence_count: int
    ) -> PredictionScorer | None:
        """Return a scorer for the first `sequence_count` sequences, or None if the loss and metrics suffice."""
        return None


def register_task(name: str, task: Task, *, replace: bool = False) -> None:
    """Make `task: NAME` valid in a run file."""
    if not isinstance(task, Task):
        raise UserError(f"register_task: task must be an instance of a fivefold.Task subclass, not {task!r}")
    if task.row_format not in _ROW_FORMATS:
        raise UserError(f"task '{name}': row_format must be one of {', '.join(_ROW_FORMATS)}, not {task.row_format!r}")
    if isinstance(task.metric_names, str):
        raise UserError(f"task '{name}': metric_names must be a tuple of names, not the string {task.metric_names!r}")
    try:
        json.dumps(task.get_settings())
    except (TypeError, ValueError) as error:
        raise UserError(f"task '{name}': get_settings() must return JSON values: {error}") from None
    if reserved_names := _EVALUATION_FIELDS.intersection(task.metric_names):
        raise UserError(f"task '{name}': the metric name '{min(reserved_names)}' is built in")
    overrides_count = type(task).count_loss_terms is not Task.count_loss_terms
    if (task.metric_names or overrides_count) and not task.has_custom_loss:
        raise UserError(f"task '{name}' defines metric_names or count_loss_terms, so it must define compute_loss")
    TASKS.register(name, task, replace=replace)


def check_task_supported(config: RunConfig, architecture: Architecture) -> None:
    """Reject the settings under which a custom loss would be ignored or wrong."""
    task = TASKS.get_entry(config.task)
    if (task.row_format == "question_answering") != (architecture.head_type == "span"):
        raise UserError(
            f"task '{config.task}': row_format {task.row_format} does not fit the {architecture.head_type} head that "
            "configure_architecture returned"
        )
    if not task.has_custom_loss:
        return
    is_set_by_feature = {
        "device: xla": config.device == "xla",
        "precision: fp8": config.precision == "fp8",
        "z_loss (add it in compute_loss)": config.z_loss > 0,
        "the span head": architecture.head_type == "span",
        "a model that runs on transformers' own code": isinstance(architecture, TransformersModel),
    }
    if features := [feature for feature, is_set in is_set_by_feature.items() if is_set]:
        raise UserError(f"task '{config.task}' defines compute_loss, which does not support {'; '.join(features)}")
