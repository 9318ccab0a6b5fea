"""Times the phases of a step. Phases nest, and each interval is attributed to the innermost one."""

import functools
import itertools
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from fivefold.tools.profiling.profile_result import STEP_PHASES


class PhaseTimer:
    """On a GPU the timestamps are CUDA events, so the host stays asynchronous, as it is in training."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._phase_stack = ["other"]
        self._timestamps: list[tuple[str, Any]] = []

    def _record_timestamp(self) -> None:
        timestamp: Any = torch.cuda.Event(enable_timing=True) if self._on_gpu else time.perf_counter()
        if self._on_gpu:
            timestamp.record()
        self._timestamps.append((self._phase_stack[-1], timestamp))

    @contextmanager
    def time_phase(self, phase: str) -> Iterator[None]:
        self._phase_stack.append(phase)
        self._record_timestamp()
        try:
            with torch.profiler.record_function(phase):
                yield
        finally:
            self._phase_stack.pop()
            self._record_timestamp()

    def instrument_method(self, instance: object, method_name: str, phase: str) -> None:
        """Attribute every call of `instance`'s method to `phase`. Other instances are not affected."""
        method = getattr(instance, method_name)
        timed_method = self.time_phase(phase)(method)
        setattr(instance, method_name, functools.wraps(method)(timed_method))

    def start(self) -> None:
        self._timestamps.clear()
        self._record_timestamp()

    def get_phase_seconds(self) -> dict[str, float]:
        self._record_timestamp()
        if self._on_gpu:
            torch.cuda.synchronize()
        seconds = dict.fromkeys(STEP_PHASES, 0.0)
        for (phase, start), (_, stop) in itertools.pairwise(self._timestamps):
            seconds[phase] += start.elapsed_time(stop) / 1e3 if self._on_gpu else stop - start
        return seconds


class TimedWaitContext:
    """Wraps a rank's `wait_context`, and attributes the time inside it to the communication phase."""

    def __init__(self, timer: PhaseTimer, wait_context: AbstractContextManager[None]) -> None:
        self._timer = timer
        self._wait_context = wait_context
        self._phase_contexts: list[AbstractContextManager[None]] = []

    def __enter__(self) -> None:
        self._phase_contexts.append(self._timer.time_phase("communication"))
        self._phase_contexts[-1].__enter__()
        self._wait_context.__enter__()

    def __exit__(self, *exc_info: Any) -> None:
        self._wait_context.__exit__(*exc_info)
        self._phase_contexts.pop().__exit__(None, None, None)
