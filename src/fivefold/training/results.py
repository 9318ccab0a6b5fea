"""The return types of the Python API. Under a launcher, every rank returns a result."""

from dataclasses import dataclass, field
from typing import NamedTuple

from fivefold.utils.record_schema import RecordSchema


@dataclass(frozen=True)
class TrainingResult:
    step: int
    """Below `steps` if a signal or a callback stopped the run."""
    checkpoint: str
    loss: float | None = None
    """The last step's loss; None if the run was already complete."""
    validation_loss: float | None = None
    callback_states: dict[str, str] = field(default_factory=dict, repr=False, compare=False)
    """Internal: the serialized `state_dict()` of each callback, which `train` loads into the caller's instances."""


class EvaluationScores(NamedTuple):
    """The fields of `EvaluationResult`, without `checkpoint`."""

    loss: float
    tokens: int
    metrics: dict[str, float]
    exact_match: float | None = None
    f1: float | None = None
    answers: dict[str, str] | None = None


@dataclass(frozen=True)
class EvaluationResult:
    checkpoint: str
    loss: float
    tokens: int
    """The number of scored targets. In question answering, each window is one target."""
    exact_match: float | None = None
    """In percent, like `f1`; for question answering only."""
    f1: float | None = None
    answers: dict[str, str] | None = field(default=None, repr=False)
    """The predicted answers, by question id."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The means of a custom task's `metric_names`."""


EVALUATION_SCHEMA = RecordSchema(
    EvaluationResult,
    {"checkpoint": "checkpoint", "loss": "loss", "tokens": "tokens", "exact_match": "exact_match", "f1": "f1"},
    excluded=["answers", "metrics"],
)


@dataclass(frozen=True)
class VerificationResult:
    layout: str
    errors: dict[str, float]
    """Each gradient's relative error, worst first, with those of `loss` and `grad_norm`. Empty except on rank 0."""
    tolerance: float
    shrunk: bool

    @property
    def passed(self) -> bool:
        return all(error <= self.tolerance for error in self.errors.values())
