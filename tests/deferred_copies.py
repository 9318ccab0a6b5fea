"""A CPU fake of `CopyStream` that defers each copy until it is waited for, the latest point that CUDA allows."""

from collections import deque
from functools import partial


class DeferredCopyStream:
    def __init__(self, device):
        self._operations = deque()
        self._completed_count = 0

    def copy_tensors(self, pairs):
        for destination, source in pairs:
            self._operations.append(partial(destination.copy_, source))
        return partial(self._run_until, self._completed_count + len(self._operations))

    def wait_for_compute(self):
        """CPU kernels have finished when they return."""

    def wait_for_event(self, event):
        if event is not None:
            self._operations.append(event)

    def make_compute_wait(self, event):
        if event is not None:
            event()

    def synchronize(self):
        self._run_until(self._completed_count + len(self._operations))

    def _run_until(self, operation_count):
        while self._completed_count < operation_count:
            self._completed_count += 1
            self._operations.popleft()()
