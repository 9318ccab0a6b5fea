"""Times programs in round-robin order: all stay alive, and all but one are suspended.

A shared machine's speed drifts within seconds, so sequential timings would not be comparable.
"""

import itertools
import os
import subprocess
import sys
import time
from contextlib import suppress

import psutil

TIME_SLICE_S, _POLL_S = 0.7, 0.004


class BenchmarkProcess:
    """A group of processes, one of which appends a line to `directory`/metrics.jsonl after each step."""

    def __init__(self, directory, commands):
        """`commands` are pairs of arguments and environment."""
        self.log_path, self.metrics_path, self._commands = directory / "log", directory / "metrics.jsonl", commands
        self.metrics_path.touch()
        self._children, self._elapsed_seconds, self._step_end_times, self.peak_bytes = [], 0.0, [], 0

    @property
    def step_seconds(self):
        """Each step's running time. The first includes start-up."""
        return [end - start for start, end in itertools.pairwise([0.0, *self._step_end_times])]

    def run_time_slice(self, min_seconds, step_count):
        """Runs for at least `min_seconds`, to the end of a step. After step `step_count`, waits for exit."""
        with self.log_path.open("a") as log:
            self._children = self._children or [
                psutil.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
                for command, env in self._commands
            ]
        self._signal_processes("resume")
        start_time, metrics_size = time.perf_counter(), self.metrics_path.stat().st_size
        while not self.is_finished(step_count):
            time.sleep(_POLL_S)
            has_exited = any(child.status() == psutil.STATUS_ZOMBIE for child in self._children)
            if metrics_size != (metrics_size := self.metrics_path.stat().st_size):
                slice_seconds = time.perf_counter() - start_time
                self._step_end_times += [self._elapsed_seconds + slice_seconds] * (
                    self.metrics_path.read_bytes().count(b"\n") - len(self._step_end_times)
                )
                if slice_seconds >= min_seconds and not self.is_finished(step_count):
                    self._elapsed_seconds += slice_seconds
                    return self._signal_processes("suspend")
            elif has_exited:
                self.stop()
                sys.exit(f"A benchmark process failed:\n{self.log_path.read_text()[-3000:]}")
        self.peak_bytes = 1024 * max(os.wait4(child.pid, 0)[2].ru_maxrss for child in self._children)
        return None

    def is_finished(self, step_count):
        return len(self._step_end_times) >= step_count

    def stop(self):
        self._signal_processes("kill")

    def _signal_processes(self, method_name):
        for child in self._children:
            with suppress(psutil.NoSuchProcess):
                for process in [child, *child.children(recursive=True)]:
                    getattr(process, method_name)()


def run_interleaved(programs, step_count, time_slice_s=TIME_SLICE_S):
    """With an infinite `time_slice_s` the programs run sequentially, which is required if only one fits in memory."""
    try:
        while unfinished := [program for program in programs if not program.is_finished(step_count)]:
            for program in unfinished:
                program.run_time_slice(time_slice_s, step_count)
    finally:
        for program in programs:
            program.stop()
