"""Computes the validation loss every `eval.every` steps, at the last step, and on request."""

from fivefold.data import FiniteSequenceDataset
from fivefold.training.callbacks.base import Callback
from fivefold.training.callbacks.callback_list import CallbackList
from fivefold.training.callbacks.context import CallbackContext, LoopRequest
from fivefold.training.worker import Worker


class EvaluationCallback(Callback):
    def __init__(self, callback_list: CallbackList, worker: Worker, validation_data: FiniteSequenceDataset) -> None:
        self._callback_list = callback_list
        self._worker = worker
        self._validation_data = validation_data

    def on_step_end(self, context: CallbackContext) -> None:
        if context.has_diverged:
            return
        requests = self._callback_list.synchronize_requests()
        is_scheduled = context.is_last_step or context.is_step_multiple_of(context.config.eval.every)
        if is_scheduled or LoopRequest.EVALUATE in requests:
            requests.discard(LoopRequest.EVALUATE)
            scores = self._worker.evaluate(self._validation_data, context.config.eval.max_sequences)
            context.builtin_metrics["validation_loss"] = scores.loss
            for name, value in scores.metrics.items():
                context.add_metric(f"validation_{name}", value)
            self._callback_list.call_hook("on_evaluate")
