"""Turns SIGTERM and SIGINT into a stop after the current step."""

import os
import signal
from contextlib import ExitStack
from functools import partial

from fivefold.distributed.launch import handle_stop_signals
from fivefold.training.callbacks.base import Callback
from fivefold.training.callbacks.context import CallbackContext


class StopSignalCallback(Callback):
    def __init__(self, exit_stack: ExitStack) -> None:
        self._exit_stack = exit_stack
        self._has_received_signal = False

    def has_received_signal(self) -> bool:
        """On this rank. The backend reduces the flag together with the loss, which saves a collective."""
        return self._has_received_signal

    def on_train_begin(self, context: CallbackContext) -> None:
        self._exit_stack.enter_context(handle_stop_signals(partial(self._handle_signal, context)))

    def _handle_signal(self, context: CallbackContext, signal_number: int) -> None:
        if self._has_received_signal and signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        self._has_received_signal = True
        if context.is_main_process:  # not through logging or sys.stderr, which the interrupted code may be using
            os.write(2, b"\nSaving after this step, then stopping. Ctrl-C again stops at once.\n")
