"""The argument of every callback hook: the run's progress, and requests to the training loop. Does not import torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from types import MappingProxyType
from typing import Any, SupportsFloat

from fivefold.config import RunConfig
from fivefold.utils.errors import UserError

BUILTIN_METRIC_NAMES = frozenset(
    ["step", "loss", "grad_norm", "lr", "tokens", "step_s", "tokens_per_s", "mfu", "log_z", "validation_loss"]
)


class LoopRequest(Enum):
    STOP = auto()
    SAVE = auto()
    EVALUATE = auto()


@dataclass(frozen=True)
class Event:
    """One line of events.jsonl."""

    step: int
    kind: str
    message: str
    details: Mapping[str, Any] = field(default_factory=dict)


class CallbackContext:
    """One per rank. A request made on any rank takes effect on all ranks, at the same step."""

    def __init__(
        self, config: RunConfig, rank: int, world_size: int, step: int, emit_event: Callable[[Event], None]
    ) -> None:
        self.config = config
        self.rank = rank
        self.world_size = world_size
        self.step = step
        """The current step, from 1. In `on_train_begin` and `on_rollback`, the step that training continues from."""
        self.checkpoint_path: str | None = None
        """The directory of the last checkpoint that this call of `train` saved."""
        self.has_diverged = False
        """Whether the current step ends in a rollback or a DivergedError. Such a step is not evaluated or saved."""
        self.signals: dict[str, Any] = {}
        """The current step's line of signals.jsonl; empty unless the monitor sampled this step."""

        # The remaining attributes belong to the training loop and the built-in callbacks.
        self.builtin_metrics: dict[str, float] = {}
        self.custom_metrics: dict[str, float] = {}
        self.accepts_metrics = False
        self.local_requests: set[LoopRequest] = set()
        self.global_requests: set[LoopRequest] = set()
        """The same on all ranks. `CallbackList.synchronize_requests` moves `local_requests` here."""
        self._emit_event = emit_event

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    @property
    def is_last_step(self) -> bool:
        return self.step == self.config.steps

    @property
    def metrics(self) -> Mapping[str, float]:
        """The current step's line of metrics.jsonl, read-only. Only the timings and added metrics differ by rank."""
        return MappingProxyType(self.builtin_metrics | self.custom_metrics)

    def is_step_multiple_of(self, interval: int) -> bool:
        """Always false if `interval` is 0."""
        return interval > 0 and self.step % interval == 0

    def request_stop(self) -> None:
        """Save a checkpoint after the current step, then return from `train`."""
        self.local_requests.add(LoopRequest.STOP)

    def request_save(self) -> None:
        """Save a checkpoint after the current step."""
        self.local_requests.add(LoopRequest.SAVE)

    def request_evaluation(self) -> None:
        """Evaluate after the current step, or after the next one if `on_step_end` has already returned."""
        if not self.config.data.validation:
            raise UserError("request_evaluation() needs data.validation, which is not set")
        self.local_requests.add(LoopRequest.EVALUATE)

    def add_metric(self, name: str, value: SupportsFloat) -> None:
        """Add a scalar to the current step's metrics. The loggers record rank 0's value."""
        if not self.accepts_metrics:
            raise UserError(f"add_metric({name!r}) must be called in on_step_begin, on_step_end or on_evaluate")
        if not isinstance(name, str) or not name:
            raise UserError(f"add_metric: name must be a non-empty string, not {name!r}")
        if name in BUILTIN_METRIC_NAMES:
            raise UserError(f"add_metric: {name!r} is a built-in metric; choose another name")
        try:
            self.custom_metrics[name] = float(value)
        except (TypeError, ValueError, RuntimeError):
            raise UserError(f"add_metric({name!r}): value must be a scalar, not {value!r}") from None

    def log_event(self, kind: str, message: str, **details: Any) -> None:
        """Log `message` and append it to events.jsonl. Has no effect except on rank 0."""
        if "step" in details:
            raise UserError("log_event: 'step' is a built-in field of an event; choose another name")
        if self.is_main_process:
            self._emit_event(Event(self.step, kind, message, details))
