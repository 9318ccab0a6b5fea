"""Starts a job's ranks on this machine.

The caller starts a supervisor in a new interpreter, which imports torch once and forks the ranks. That takes several
times less time and memory than spawning each rank, and is safe even if the caller has threads. Ranks rendezvous
through a file and listen on loopback only. Each process exits when its parent exits.
"""

import importlib
import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NoReturn

from fivefold.distributed.log_forwarding import forward_rank_logs, receive_rank_logs
from fivefold.distributed.rank_info import RankInfo, find_loopback_interface
from fivefold.utils.errors import UserError, escape_unprintable
from fivefold.utils.garbage_collection import raise_gc_threshold, use_batch_scheduling
from fivefold.utils.registry import export_registrations, inherit_registrations

try:
    from cloudpickle import dumps as dump_pickle
except ImportError:  # `make gpu-check` runs on a host's own packages, where everything sent is importable
    from pickle import dumps as dump_pickle

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
# An environment variable rather than a global, because the supervisor runs a second copy of this module as `__main__`.
_ERROR_FILE_VARIABLE = "FIVEFOLD_ERROR_FILE"


@contextmanager
def handle_stop_signals(handler: Callable[[int], object]) -> Iterator[None]:
    """Install `handler` for `STOP_SIGNALS`. No-op outside the main thread, where Python does not allow it."""
    signal_numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous_handlers = [
        signal.signal(signal_number, lambda signal_number, _: handler(signal_number))
        for signal_number in signal_numbers
    ]
    try:
        yield
    finally:
        for signal_number, previous_handler in zip(signal_numbers, previous_handlers, strict=True):
            signal.signal(signal_number, previous_handler)


def launch_local_ranks[R](rank_function: Callable[[RankInfo], R], world_size: int, preload: tuple[str, ...] = ()) -> R:
    """Run `rank_function` on `world_size` ranks and return rank 0's result. `preload` is imported before the fork.

    `rank_function` and the user's registrations are pickled. Objects defined in `__main__` are pickled by value.
    """
    loopback_interface = find_loopback_interface()
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    env = {"OMP_NUM_THREADS": str(max(1, core_count // world_size))} | dict(os.environ)
    env |= {
        "GLOO_SOCKET_IFNAME": loopback_interface,
        "NCCL_SOCKET_IFNAME": loopback_interface,
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    with tempfile.TemporaryDirectory(prefix="fivefold-") as directory_name:
        job_directory = Path(directory_name)
        (job_directory / "registrations").write_bytes(_serialize(export_registrations(), "a registered extension"))
        (job_directory / "work").write_bytes(_serialize((rank_function, world_size, preload), "the job"))
        with receive_rank_logs(job_directory):
            exit_code = run_supervisor(job_directory, env)
        if exit_code == 0:
            return pickle.loads((job_directory / "result").read_bytes())
        error_path = job_directory / "error"
        if error_path.exists():
            raise pickle.loads(error_path.read_bytes())
        raise UserError(f"the job ended early ({_describe_exit_code(exit_code)})")


def _serialize(value: object, description: str) -> bytes:
    try:
        return dump_pickle(value)
    except (pickle.PicklingError, TypeError) as error:
        raise UserError(f"{description} cannot be sent to the ranks: {error}") from error


def run_supervisor(job_directory: Path, env: dict[str, str]) -> int:
    """Runs the supervisor in a new interpreter and returns its exit code."""
    command = [sys.executable, "-P", "-m", __name__, str(job_directory)]
    # In its own session, the job receives a Ctrl-C once, from this process. Its stdin closes if this process dies.
    supervisor = subprocess.Popen(command, stdin=subprocess.PIPE, env=env, start_new_session=True)
    with supervisor, handle_stop_signals(supervisor.send_signal):
        return supervisor.wait()


def _describe_exit_code(exit_code: int) -> str:
    if exit_code == -signal.SIGKILL:
        return "killed by SIGKILL, as happens when memory runs out"
    return f"killed by {signal.Signals(-exit_code).name}" if exit_code < 0 else f"exit code {exit_code}"


def _load_job(job_directory: Path) -> tuple[Callable[[RankInfo], object], int, tuple[str, ...]]:
    """Registrations are loaded first, because unpickling the job may look them up."""
    inherit_registrations(pickle.loads((job_directory / "registrations").read_bytes()))
    return pickle.loads((job_directory / "work").read_bytes())


def _load_and_run_job(job_directory: Path, rank_info: RankInfo) -> object:
    """Entry point of a spawned rank, which does not inherit the supervisor's memory."""
    rank_function, _, _ = _load_job(job_directory)
    return rank_function(rank_info)


def _supervise(job_directory: Path) -> int:
    raise_gc_threshold()
    rank_function, world_size, preload = _load_job(job_directory)
    for module in ("torch", *preload):
        importlib.import_module(module)
    use_batch_scheduling()
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    rank_infos = [
        RankInfo(rank, world_size, rank, world_size, (job_directory / "store").as_uri()) for rank in range(world_size)
    ]
    entry_point = rank_function if sys.platform == "linux" else partial(_load_and_run_job, job_directory)
    children = [
        context.Process(target=_run_rank, args=(entry_point, rank_info, job_directory)) for rank_info in rank_infos
    ]
    for child in children:
        child.start()
    ranks_by_sentinel = {child.sentinel: rank for rank, child in enumerate(children)}

    def forward_signal(signal_number: int) -> None:
        for rank in ranks_by_sentinel.values():
            os.kill(children[rank].pid, signal_number)

    try:
        with handle_stop_signals(forward_signal):
            while ranks_by_sentinel:
                for sentinel in wait([*ranks_by_sentinel, sys.stdin.fileno()]):
                    if sentinel not in ranks_by_sentinel:  # stdin closed: the caller has exited without cleaning up
                        shutil.rmtree(job_directory, ignore_errors=True)
                        return 1
                    rank = ranks_by_sentinel.pop(sentinel)
                    children[rank].join()
                    if exit_code := children[rank].exitcode:
                        _write_job_error(job_directory, rank, exit_code)
                        return 1
        return 0
    finally:
        for child in children:
            child.kill()
            child.join()


def _write_job_error(job_directory: Path, rank: int, exit_code: int) -> None:
    """Write the error that the caller raises: the one that `rank` recorded, or else one that describes its exit."""
    rank_error_path = job_directory / f"error-{rank}"
    if rank_error_path.exists():
        pickled_error = rank_error_path.read_bytes()
    else:
        pickled_error = pickle.dumps(
            UserError(f"rank {rank} died ({_describe_exit_code(exit_code)}). Run again to resume.")
        )
    (job_directory / "error").write_bytes(pickled_error)


def _run_rank(rank_function: Callable[[RankInfo], object], rank_info: RankInfo, job_directory: Path) -> None:
    def exit_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.environ[_ERROR_FILE_VARIABLE] = str(job_directory / f"error-{rank_info.rank}")
    try:
        forward_rank_logs(job_directory)
        result = rank_function(rank_info)
        if rank_info.rank == 0:
            (job_directory / "result").write_bytes(dump_pickle(result))
    except UserError as error:
        abort_rank(error)
    except Exception:
        abort_rank(UserError(f"rank {rank_info.rank} failed:\n{traceback.format_exc()}"))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


def abort_rank(error: UserError) -> NoReturn:
    """Exit this rank, from any thread.

    Under `launch_local_ranks`, its caller raises `error`. Under an external launcher, `error` is printed to stderr.
    """
    if path := os.environ.get(_ERROR_FILE_VARIABLE):
        Path(path).write_bytes(pickle.dumps(error))
    else:
        print(f"error: {escape_unprintable(str(error))}", file=sys.stderr, flush=True)
    os._exit(2)


if __name__ == "__main__":
    os._exit(_supervise(Path(sys.argv[1])))
