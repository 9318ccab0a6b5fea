"""`fivefold.Callback`. Does not import torch."""

from collections.abc import Iterable
from typing import Any

from fivefold.training.callbacks.context import CallbackContext, Event
from fivefold.utils.errors import UserError


class Callback:
    """Base class of the training loop's extensions. Every hook but `on_event` is called on all ranks.

    The hooks of one step are called in the order of their definitions below.
    """

    def on_train_begin(self, context: CallbackContext) -> None:
        """Called before the first step, after a resumed run's state is restored."""

    def on_step_begin(self, context: CallbackContext) -> None:
        """Called before the forward pass."""

    def on_step_end(self, context: CallbackContext) -> None:
        """Called after the optimizer step, even a skipped one. `context.metrics` holds the step's metrics."""

    def on_evaluate(self, context: CallbackContext) -> None:
        """Called after an evaluation. `context.metrics` includes `validation_loss`."""

    def on_log(self, context: CallbackContext) -> None:
        """Called once per step, when `context.metrics` is final."""

    def on_step_finalize(self, context: CallbackContext) -> None:
        """Called after logging. The built-in callbacks then save a checkpoint or roll back."""

    def on_save_begin(self, context: CallbackContext) -> None:
        """Called before a checkpoint is saved, and before `state_dict`."""

    def on_save(self, context: CallbackContext) -> None:
        """Called when `context.checkpoint_path` is complete. Overriding this hook makes saving synchronous."""

    def on_rollback(self, context: CallbackContext) -> None:
        """Called after the weights and the callbacks' states are restored to `context.step`."""

    def on_train_end(self, context: CallbackContext) -> None:
        """Called after the last checkpoint is complete. Not called if `train` raises an exception."""

    def on_event(self, context: CallbackContext, event: Event) -> None:
        """Called on rank 0 only, for each line of events.jsonl."""

    def state_dict(self) -> dict[str, Any]:
        """Return plain data (numbers, strings, lists, dicts, tensors, arrays). Checkpoints store rank 0's."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a result of `state_dict`, on resuming and on a rollback."""


def overrides_hook(callback: Callback, hook_name: str) -> bool:
    hook = getattr(callback, hook_name)
    return getattr(hook, "__func__", hook) is not getattr(Callback, hook_name)


def validate_callbacks(callbacks: Iterable[Callback] | None) -> list[Callback]:
    """Return `callbacks` as a list. Raises UserError for an entry that the training loop would not call correctly."""
    if callbacks is None:
        return []
    if not isinstance(callbacks, Iterable):
        raise UserError(f"callbacks must be a list of fivefold.Callback instances, not {callbacks!r}")
    callback_list = list(callbacks)
    hook_names = [name for name in vars(Callback) if name.startswith("on_")]
    for index, callback in enumerate(callback_list):
        if not isinstance(callback, Callback):
            raise UserError(f"callbacks[{index}] must be an instance of fivefold.Callback, not {callback!r}")
        class_name = type(callback).__name__
        for name in dir(type(callback)):
            if name.startswith("on_") and name not in hook_names and callable(getattr(type(callback), name)):
                raise UserError(f"{class_name}.{name} is not a hook. The hooks are: {', '.join(hook_names)}")
        if overrides_hook(callback, "state_dict") != overrides_hook(callback, "load_state_dict"):
            raise UserError(f"{class_name} must define both state_dict and load_state_dict, or neither")
    return callback_list
