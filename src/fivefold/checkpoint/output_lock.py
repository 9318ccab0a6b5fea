"""Restricts an output directory to one job: a POSIX file lock if available, else a lease renewed by a heartbeat."""

import errno
import fcntl
import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from fivefold.checkpoint.storage_path import CorruptCheckpointError, StoragePath
from fivefold.utils.errors import UserError
from fivefold.utils.logging_utils import get_logger

logger = get_logger(__name__)

LEASE_DURATION_S = 60.0
_LOCK_FILE, _LEASE_FILE = ".lock", ".lease"
LOCK_FILE_NAMES = {_LOCK_FILE, _LEASE_FILE}

_held_locks: set[tuple[int, str]] = set()
"""The (pid, path) of each held lock. POSIX locks are per process, so they do not stop one process locking twice."""


def _make_locked_error(output: StoragePath, detail: str = "") -> UserError:
    return UserError(f"Another job is writing to {output}{detail}. Stop it, or choose another `output`.")


@contextmanager
def lock_output_directory(output: StoragePath) -> Iterator[Callable[[], None]]:
    """Locks `output`, and yields a function that raises if the lock has since been lost."""
    output.mkdir()
    with ExitStack() as stack:
        if output.is_local and stack.enter_context(_acquire_posix_lock(output)):
            yield lambda: None
        else:
            yield stack.enter_context(_acquire_lease(output))


@contextmanager
def _acquire_posix_lock(output: StoragePath) -> Iterator[bool]:
    """Yields False on a file system without locks.

    Uses lockf, not flock or the filelock package: forked workers inherit a flock lock, so a worker that outlived a
    killed job would block the restart.
    """
    lock_key = (os.getpid(), os.path.realpath(output.path))
    file = output / _LOCK_FILE
    if lock_key in _held_locks:
        raise _make_locked_error(output, " (in this process)")
    with ExitStack() as stack:
        _held_locks.add(lock_key)
        stack.callback(_held_locks.discard, lock_key)
        with file.wrap_io_errors("lock"):
            handle = stack.enter_context(open(file.path, "a"))
            try:
                fcntl.lockf(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_locked = True
            except (BlockingIOError, PermissionError):
                raise _make_locked_error(output) from None
            except OSError as error:
                if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):
                    raise
                is_locked = False
        yield is_locked


def _wait_for_expiry(output: StoragePath, read_holder: Callable[[], dict[str, Any]]) -> None:
    """Returns once the lease is free. Raises if its holder is alive.

    A holder on another host is known to be alive only when it renews the lease. Waiting for that, instead of raising at
    once, lets a launcher's restart succeed after the holder's host was lost.
    """
    import psutil

    holder = read_holder()
    remaining_s = min(holder.get("expires", 0) - time.time(), LEASE_DURATION_S)
    if remaining_s <= 0:
        return
    description = f"process {holder.get('pid')} on {holder.get('host')}"
    if holder.get("host") == socket.gethostname():
        if psutil.pid_exists(holder.get("pid", 0)):
            raise _make_locked_error(
                output, f" ({description}; if that job has died, its lease ends in {remaining_s:.0f} s)"
            )
        return
    logger.info("Waiting up to %.0f s for the lease of %s on %s to expire.", remaining_s, description, output)
    deadline = time.monotonic() + remaining_s
    while time.monotonic() < deadline:
        time.sleep(LEASE_DURATION_S / 60)
        current_holder = read_holder()
        if not current_holder:
            return
        if current_holder != holder:
            raise _make_locked_error(output, f" (process {current_holder.get('pid')} on {current_holder.get('host')})")


@contextmanager
def _acquire_lease(output: StoragePath) -> Iterator[Callable[[], None]]:
    file = output / _LEASE_FILE
    identity = {"id": os.urandom(8).hex(), "host": socket.gethostname(), "pid": os.getpid()}
    stop_event = threading.Event()

    def read_holder() -> dict[str, Any]:
        try:
            return file.read_json() if file.exists() else {}
        except CorruptCheckpointError:
            return {}

    def check_lease() -> None:
        holder = read_holder()
        if holder.get("id", identity["id"]) != identity["id"]:
            raise _make_locked_error(
                output, f" (process {holder.get('pid')} on {holder.get('host')} has taken it over)"
            )

    def renew_lease() -> None:
        file.write_atomically(json.dumps(identity | {"expires": time.time() + LEASE_DURATION_S}).encode())

    def run_heartbeat() -> None:
        while not stop_event.wait(LEASE_DURATION_S / 6):
            with suppress(UserError):  # an outage may be transient, and the next save reports a lost lease
                check_lease()
                renew_lease()

    _wait_for_expiry(output, read_holder)
    renew_lease()
    check_lease()
    heartbeat_thread = threading.Thread(target=run_heartbeat, name="lease", daemon=True)
    heartbeat_thread.start()
    try:
        yield check_lease
    finally:
        stop_event.set()
        heartbeat_thread.join()
        with suppress(UserError):
            check_lease()
            file.remove()
