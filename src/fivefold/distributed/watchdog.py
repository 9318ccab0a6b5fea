"""Aborts the job and names the failed rank when a rank exits, hangs or exceeds the collective timeout.

Each rank has a thread that increments a heartbeat counter in the job's key-value store and monitors the next rank's.
After an alarm, every rank reports whether it is waiting for another rank. Ranks that do not report are considered
dead. If all report, those that are not waiting are considered stuck.
"""

import os
import socket
import threading
import time
from types import TracebackType

import torch.distributed as dist

from fivefold.distributed.launch import abort_rank
from fivefold.utils.errors import UserError

_POLL_INTERVAL_S = 0.5
_STATUS_REPORT_DURATION_S = 3.0
HEARTBEAT_TIMEOUT_S = 60.0
_MAX_LISTED_RANKS = 8
_STORE_LOST_MESSAGE = "rank 0 or its host, which serves the job's key-value store, is unreachable"


def _abort_job(message: str) -> None:
    abort_rank(UserError(f"{message}. Ending the job; run it again to resume."))


class Watchdog:
    """Monitors the job. It is also the context manager that a rank enters while it waits for another rank."""

    def __init__(self, store: dist.Store, rank: int, world_size: int, timeout_s: float) -> None:
        self.store = store
        self.rank = rank
        self.world_size = world_size
        self.timeout_s = timeout_s
        self._waiting_since: float | None = None
        self._failure_message: str | None = None
        self._heartbeat_timeout_s = min(HEARTBEAT_TIMEOUT_S, timeout_s)
        self._clock_s = 0.0
        self._last_store_response_s = 0.0
        self._stopped = threading.Event()
        store.set(f"host/{rank}", socket.gethostname())
        self._thread = threading.Thread(target=self._monitor_job, name="watchdog", daemon=True)
        self._thread.start()
        threading.Thread(target=self._run_clock, name="watchdog clock", daemon=True).start()

    def __enter__(self) -> None:
        self._waiting_since = self._clock_s

    def __exit__(self, error_type: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, RuntimeError) and not self._stopped.is_set():
            # The backend's error names at most a socket. The monitor thread identifies the rank and exits.
            self._failure_message = f"rank {self.rank} could not communicate: {str(error).splitlines()[0]}"
            self._thread.join()
        self._waiting_since = None

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _run_clock(self) -> None:
        """Advance a clock that excludes time spent suspended, and abort the job if the store stops responding."""
        while self._thread.is_alive():
            start_time = time.monotonic()
            self._thread.join(_POLL_INTERVAL_S)
            self._clock_s += min(time.monotonic() - start_time, 4 * _POLL_INTERVAL_S)
            if self._clock_s - self._last_store_response_s > self._heartbeat_timeout_s + 2 * _STATUS_REPORT_DURATION_S:
                _abort_job(_STORE_LOST_MESSAGE)

    def _monitor_job(self) -> None:
        try:
            if not self._wait_for_alarm():
                return
            message = self._diagnose_failure()
        except RuntimeError:
            message = _STORE_LOST_MESSAGE
        if message:
            _abort_job(message)
        # Let the reporting rank print its message first: a launcher kills all ranks as soon as one exits.
        time.sleep(2 * _POLL_INTERVAL_S)
        os._exit(1)

    def _wait_for_alarm(self) -> bool:
        """Exchange heartbeats. Return True when any rank sets the alarm, or False after `stop`."""
        next_rank = (self.rank + 1) % self.world_size
        last_heartbeat_count = -1
        last_heartbeat_time = self._clock_s
        while not self._stopped.wait(_POLL_INTERVAL_S):
            self.store.add(f"beat/{self.rank}", 1)
            now = self._clock_s
            self._last_store_response_s = now
            waiting_since = self._waiting_since
            reason = self._failure_message
            heartbeat_count = self.store.add(f"beat/{next_rank}", 0)
            if heartbeat_count != last_heartbeat_count:
                last_heartbeat_count = heartbeat_count
                last_heartbeat_time = now
            if now - last_heartbeat_time > self._heartbeat_timeout_s:
                reason = f"no heartbeat for {now - last_heartbeat_time:.0f} s"
            elif waiting_since is not None and now - waiting_since > self.timeout_s:
                reason = f"other ranks waited longer than parallel.timeout_s, {self.timeout_s:g} s"
            if reason:
                self.store.compare_set("alarm", "", reason)
            if self.store.check(["alarm"]):
                return True
        return False

    def _diagnose_failure(self) -> str | None:
        """Report this rank's status. Return the error message on the first rank to finish, and None on the others."""
        deadline = time.monotonic() + _STATUS_REPORT_DURATION_S
        while time.monotonic() < deadline:
            self.store.set(f"answer/{self.rank}", "busy" if self._waiting_since is None else "waiting")
            time.sleep(_POLL_INTERVAL_S / 2)
        if self.store.add("speakers", 1) > 1:
            return None
        statuses = [self._read_key(f"answer/{rank}") for rank in range(self.world_size)]
        for failure_status, diagnosis in (("", "died or froze"), ("busy", "is stuck")):
            failed_ranks = [rank for rank, status in enumerate(statuses) if status == failure_status]
            if failed_ranks:
                return f"{self._describe_ranks(failed_ranks)} {diagnosis} ({self._read_key('alarm')})"
        return f"every rank is waiting, which indicates a network failure ({self._read_key('alarm')})"

    def _describe_ranks(self, ranks_to_list: list[int]) -> str:
        descriptions = []
        for rank in ranks_to_list[:_MAX_LISTED_RANKS]:
            hostname = self._read_key(f"host/{rank}") or "its host"
            descriptions.append(f"rank {rank} on {hostname}")
        omitted_count = len(ranks_to_list) - _MAX_LISTED_RANKS
        suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
        return ", ".join(descriptions) + suffix

    def _read_key(self, key: str) -> str:
        return self.store.get(key).decode() if self.store.check([key]) else ""
