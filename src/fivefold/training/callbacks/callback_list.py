"""Calls the hooks of a run's callbacks, and keeps their requests consistent across ranks."""

from collections import Counter
from collections.abc import Mapping, Sequence

import torch

from fivefold.distributed.collectives import all_reduce_sum
from fivefold.training.callbacks.base import Callback, overrides_hook
from fivefold.training.callbacks.context import CallbackContext, Event, LoopRequest
from fivefold.training.plain_data import deserialize_plain_data, serialize_plain_data
from fivefold.training.worker import Worker
from fivefold.utils.errors import UserError


class CallbackList:
    def __init__(self, worker: Worker, step: int, user_callbacks: Sequence[Callback]) -> None:
        self._world = worker.mesh.world
        self.context = CallbackContext(worker.job.config, worker.mesh.rank, self._world.size, step, self._emit_event)
        self.user_callbacks = user_callbacks
        self.callbacks: Sequence[Callback] = user_callbacks
        """In calling order. The trainer adds the built-in callbacks."""
        self._initial_states = serialize_callback_states(user_callbacks)

    def call_hook(self, hook_name: str) -> None:
        for callback in self.callbacks:
            getattr(callback, hook_name)(self.context)

    def _emit_event(self, event: Event) -> None:
        for callback in self.callbacks:
            callback.on_event(self.context, event)

    def synchronize_requests(self) -> set[LoopRequest]:
        """Add every rank's local requests to `context.global_requests`, and return that set. Collective call.

        Built-in callbacks decide from globally reduced values, so a run without user callbacks communicates nothing.
        """
        context = self.context
        if self.user_callbacks:
            local_flags = torch.tensor([float(request in context.local_requests) for request in LoopRequest])
            rank_counts = all_reduce_sum(local_flags, self._world).tolist()
            context.global_requests |= {
                request for request, count in zip(LoopRequest, rank_counts, strict=True) if count
            }
            context.local_requests.clear()
        return context.global_requests

    def restore_states(self, stored_states: Mapping[str, str]) -> None:
        """A callback that has no entry in `stored_states` returns to the state that it was passed with."""
        load_callback_states(self.user_callbacks, self._initial_states | dict(stored_states))


def _index_stateful_callbacks(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """Keys are "ClassName.N" for the Nth callback of a class, so adding a callback of another class changes none."""
    class_counts = Counter[str]()
    callbacks_by_key = {}
    for callback in callbacks:
        if overrides_hook(callback, "state_dict"):
            class_name = type(callback).__name__
            callbacks_by_key[f"{class_name}.{class_counts[class_name]}"] = callback
            class_counts[class_name] += 1
    return callbacks_by_key


def serialize_callback_states(callbacks: Sequence[Callback]) -> dict[str, str]:
    states = {}
    for key, callback in _index_stateful_callbacks(callbacks).items():
        try:
            states[key] = serialize_plain_data(callback.state_dict())
        except UserError as error:
            raise UserError(f"{type(callback).__name__}.state_dict(): {error}") from None
    return states


def load_callback_states(callbacks: Sequence[Callback], states: Mapping[str, str]) -> None:
    for key, callback in _index_stateful_callbacks(callbacks).items():
        if key in states:
            callback.load_state_dict(deserialize_plain_data(states[key], f"the state of callback {key}"))
