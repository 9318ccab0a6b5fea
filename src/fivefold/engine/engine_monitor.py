"""Monitoring for a user's training loop: signals, alerts, the decision to skip a step, and the log files."""

import math
import time
import weakref
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, cast

from fivefold.distributed.object_collectives import run_and_sync_errors
from fivefold.monitor.spike_detector import StepDecision
from fivefold.monitor.tensor_norms import ModuleProbe
from fivefold.training.loggers.jsonl_logger import JsonlLogger
from fivefold.training.stability_tracker import (
    NO_LABELS_CAUSE,
    StabilityTracker,
    describe_skip_cause,
    make_skip_event,
    make_spike_event,
)
from fivefold.utils.errors import DivergedError
from fivefold.utils.logging_utils import get_logger

if TYPE_CHECKING:
    from fivefold.engine.engine import Engine

logger = get_logger(__name__)


class EngineMonitor:
    """For each step: `begin_step`, any number of times, then `open_logs`, `should_update` and `record_step`."""

    def __init__(self, engine: "Engine", resources: ExitStack) -> None:
        self._engine: Any = weakref.proxy(engine)  # so that dropping the engine frees its memory at once
        self._config = engine.config.monitor
        self._probe = ModuleProbe(cast(Any, self._engine), engine.config.monitor)
        self._log_resources = resources.enter_context(ExitStack())
        self._sampling_contexts = ExitStack()
        self._jsonl_logger: JsonlLogger | None = None
        self.load_state_dict({})

    def state_dict(self) -> dict[str, Any]:
        return self._tracker.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sampling_contexts.close()
        self._log_resources.close()
        self._tracker = StabilityTracker(state)
        self._jsonl_logger = None
        self._decision = StepDecision()
        self._are_logs_open = False  # on rank 0
        self._signals: dict[str, Any] = {}
        self._is_first_step = True
        self._step_start_time = math.nan
        self._has_begun_step = False
        self._is_sampled_step = False

    def begin_step(self) -> None:
        if self._has_begun_step:
            return
        self._has_begun_step = True
        if self._is_first_step:  # a later step is timed from the end of the previous one
            self._step_start_time = time.perf_counter()
        self._is_sampled_step = self._tracker.begin_step(self._config, self._engine.step_count + 1)
        self._signals = {}
        if self._is_sampled_step:
            self._sampling_contexts.enter_context(self._probe.sample_quantiles(self._signals))

    def open_logs(self) -> None:
        """Locks `output` and opens its logs, unless they are open. Collective call."""
        engine = self._engine
        if not engine.config.output or (self._are_logs_open and engine.output_lock.is_held):
            return
        engine.output_lock.acquire()
        engine.output_lock.call_before_release(self._log_resources.close)

        def open_on_main_process() -> None:
            if engine.rank == 0:
                self._jsonl_logger = self._log_resources.enter_context(JsonlLogger(engine.config, engine.step_count))

        run_and_sync_errors(open_on_main_process, engine.mesh.cpu_world)
        self._are_logs_open = True

    def should_update(self, loss: float, grad_norm: float, has_overflow: bool, is_empty: bool) -> bool:
        """Classifies the step, logs any spike or skip event, and returns whether to apply the optimizer update."""
        step = self._engine.step_count
        loss_scale = self._engine.loss_scaler.scale
        self._decision = StepDecision(should_update=False)
        if self._is_sampled_step:
            self._sampling_contexts.enter_context(self._probe.sample_norms(self._signals))
        if is_empty or has_overflow:
            cause = NO_LABELS_CAUSE if is_empty else f"fp16 overflowed, and the loss scale is now {loss_scale:g}"
            self._log_event(**make_skip_event(step, cause))
            return False
        self._decision, is_anomalous = self._tracker.classify_step(self._config, step, step, loss, grad_norm)
        if self._decision.spike_scores:
            self._log_event(**make_spike_event(step, loss, grad_norm, self._decision.spike_scores))
        if not self._decision.should_update:
            self._log_event(**make_skip_event(step, describe_skip_cause(self._decision, math.isfinite(loss))))
        if is_anomalous and not self._is_sampled_step:
            self._signals = self._probe.measure_unsampled_step()
        return self._decision.should_update

    def record_step(self, metrics: dict[str, Any]) -> dict[str, Any]:
        """Logs `metrics` and any new alerts, and returns the step's signals. Raises after `monitor.max_skips` skips."""
        engine = self._engine
        step = metrics["step"]
        self._sampling_contexts.close()
        end_time = time.perf_counter()
        step_seconds = end_time - self._step_start_time
        self._step_start_time = end_time
        self._is_first_step = False
        self._has_begun_step = False
        if self._signals and engine.client_optimizer is None:
            for event in self._tracker.check_alerts(engine.config, step, self._signals, engine.model):
                self._log_event(**event)
        if self._jsonl_logger:
            timing = {"step_s": step_seconds, "tokens_per_s": metrics["tokens"] / step_seconds}
            self._jsonl_logger.log_step(metrics | timing, self._signals)
        if self._decision.max_skips_exceeded:
            cause = self._tracker.describe_max_skips()
            if self._jsonl_logger:
                self._jsonl_logger.log_event(step, "stop", f"Stopped at step {step}: {cause}.", diverged=True)
            raise DivergedError(
                f"stopped at step {step}: {cause}. Lower the learning rate, or check the data and the precision"
            )
        return self._signals

    def _log_event(self, kind: str, message: str) -> None:
        if self._jsonl_logger:
            self._jsonl_logger.log_event(self._engine.step_count, kind, message)
        if self._engine.rank == 0:
            logger.warning(message)
