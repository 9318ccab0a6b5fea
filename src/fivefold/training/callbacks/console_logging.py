"""Logs a summary of the run, its progress and its events. Rank 0 only."""

import logging
import math
from collections.abc import Sequence
from contextlib import ExitStack

from fivefold.training.callbacks.base import Callback
from fivefold.training.callbacks.context import CallbackContext, Event
from fivefold.training.loggers.console_logger import ConsoleLogger, format_count
from fivefold.training.resume import ResumeState
from fivefold.utils.logging_utils import get_logger

logger = get_logger(__name__)

_INFORMATIONAL_EVENT_KINDS = ("resume", "data")


class ConsoleLoggingCallback(Callback):
    def __init__(self, exit_stack: ExitStack, resume_state: ResumeState, data_notes: Sequence[str]) -> None:
        self._exit_stack = exit_stack
        self._resume_state = resume_state
        self._data_notes = data_notes
        self._console_logger: ConsoleLogger

    def on_train_begin(self, context: CallbackContext) -> None:
        for message in self._resume_state.events:
            context.log_event("resume", message)
        for message in self._data_notes:
            if context.step == self._resume_state.initial_step:
                context.log_event("data", message)
            else:  # events.jsonl has it from the first start
                logger.info(message)
        logger.info(self._format_summary())
        initial_status = "The first step compiles the kernels." if self._resume_state.worker.backend.is_compiled else ""
        self._console_logger = self._exit_stack.enter_context(
            ConsoleLogger(context.step, context.config.steps, initial_status)
        )

    def on_log(self, context: CallbackContext) -> None:
        self._console_logger.log_step(dict(context.metrics))

    def on_event(self, context: CallbackContext, event: Event) -> None:
        if not event.details.get("diverged"):  # DivergedError carries that message
            logger.log(logging.INFO if event.kind in _INFORMATIONAL_EVENT_KINDS else logging.WARNING, event.message)

    def _format_summary(self) -> str:
        worker = self._resume_state.worker
        job = worker.job
        parameter_specs = worker.backend.model.parameter_specs.values()
        total_count = sum(math.prod(spec.full_shape) for spec in parameter_specs)
        frozen_count = sum(math.prod(spec.full_shape) for spec in parameter_specs if spec.is_frozen)
        trainable_text = f", {format_count(total_count - frozen_count)} trained" if frozen_count else ""
        return (
            f"{job.architecture.hf_config['model_type']}, {format_count(total_count)} parameters{trainable_text}; "
            f"{worker.device_name}, {worker.precision}; {job.layout}; "
            f"{job.config.batch.global_size} x {job.config.data.seq_len} tokens a step, "
            f"in micro-batches of {worker.micro_size}"
        )
