"""Writes metrics, signals and events to the run's JSONL files, TensorBoard and Weights & Biases. Rank 0 only."""

from contextlib import ExitStack

from fivefold.training.callbacks.base import Callback
from fivefold.training.callbacks.context import CallbackContext, Event
from fivefold.training.loggers.jsonl_logger import JsonlLogger


class MetricsLoggingCallback(Callback):
    def __init__(self, exit_stack: ExitStack) -> None:
        self._exit_stack = exit_stack
        self._jsonl_logger: JsonlLogger

    def on_train_begin(self, context: CallbackContext) -> None:
        self._open_logger(context)

    def on_log(self, context: CallbackContext) -> None:
        self._jsonl_logger.log_step(dict(context.metrics), context.signals)

    def on_event(self, context: CallbackContext, event: Event) -> None:
        self._jsonl_logger.log_event(event.step, event.kind, event.message, **event.details)

    def on_save_begin(self, context: CallbackContext) -> None:
        self._jsonl_logger.upload()

    def on_rollback(self, context: CallbackContext) -> None:
        """Reopening moves the lines of the discarded steps to superseded/."""
        self._jsonl_logger.close()
        self._open_logger(context)

    def _open_logger(self, context: CallbackContext) -> None:
        self._jsonl_logger = self._exit_stack.enter_context(JsonlLogger(context.config, context.step))
