"""Process-wide settings, only for processes that fivefold owns: the CLI process and the ranks that it starts."""

import ctypes
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress


def raise_gc_threshold() -> None:
    """Importing torch and its compiler creates a million long-lived objects, and rescanning them takes seconds."""
    gc.set_threshold(2000, 10, 100)


def use_batch_scheduling() -> None:
    """Disables wake-up preemption for this thread and the threads and processes that it starts.

    Otherwise gloo's I/O thread preempts the thread that holds its lock, and spins: a small collective takes three times
    as long.
    """
    if sys.platform == "linux":
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@contextmanager
def redirect_stdout_to_stderr() -> Iterator[None]:
    """Also for native libraries and child processes, which write to file descriptor 1."""
    sys.stdout.flush()
    original_descriptor = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        if os.name == "posix":
            ctypes.CDLL(None).fflush(None)  # otherwise C's buffered output reaches stdout at exit
        os.dup2(original_descriptor, 1)
        os.close(original_descriptor)
