"""Runs and commands in child processes, forked from one server that has done the imports, so they start quickly."""

import gc
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil
import tiny
import yaml

from fivefold.config import load_config
from fivefold.distributed import launch
from fivefold.distributed.rank_info import RankInfo
from fivefold.training.job import Job
from fivefold.utils.errors import UserError
from fivefold.utils.garbage_collection import raise_gc_threshold, use_batch_scheduling

TIMEOUT_S = 240  # for a busy machine; no test waits this long unless it fails
_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(
    [
        "fivefold.cli",
        "fivefold.training.trainer",
        "fivefold.tools.verification",
        "torch.distributed.pipelining",
        "pytest",
    ]
)


class ProcessResult(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str


class ChildProcess:
    """Calls each of `patches`, then `work()`, in a child process."""

    def __init__(self, work, *patches, env=None):
        self._temporary_directory = tempfile.TemporaryDirectory()
        self.directory = Path(self._temporary_directory.name)
        env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | (env or {})
        self.process = _SERVER.Process(target=_run_child, args=(work, patches, env, self.directory))
        for name in ("out", "err"):
            (self.directory / name).touch()
        self.process.start()
        self.pid = self.process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.join()

    def wait(self):
        with self:
            self.process.join(TIMEOUT_S)
            assert self.process.exitcode is not None, (self.directory / "err").read_text()
        return ProcessResult(self.process.exitcode, *((self.directory / name).read_text() for name in ("out", "err")))

    def get_result(self):
        """What `work` returned, or the UserError that it raised."""
        process_result = self.wait()
        sys.stderr.write(process_result.stderr)
        assert process_result.exit_code == 0, process_result.stderr
        return pickle.loads((self.directory / "result").read_bytes())


def _run_child(work, patches, env, directory):
    import torch

    gc.freeze()  # a collection would copy every page that holds an object of the fork server
    torch.set_num_threads(1)
    raise_gc_threshold()
    use_batch_scheduling()
    os.environ.clear()
    os.environ.update(env)
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(directory / name, os.O_WRONLY | os.O_APPEND), descriptor)
    for patch in patches:
        patch()
    try:
        result = work()
    except UserError as error:
        result = error
    (directory / "result").write_bytes(pickle.dumps(result))


def run_preloaded_supervisor(job_directory, env):
    """`launch.run_supervisor`, with the supervisor forked from the fork server instead of started with exec."""
    with ChildProcess(partial(_supervise, job_directory), env=env) as child:
        with launch.handle_stop_signals(partial(os.kill, child.pid)):
            child.process.join()
        process_result = child.wait()
    os.write(1, process_result.stdout.encode())
    os.write(2, process_result.stderr.encode())
    return process_result.exit_code


def _supervise(job_directory):
    os.setsid()
    sys.stdin = os.fdopen(multiprocessing.parent_process().sentinel)  # closes if the parent dies, like the real pipe
    os._exit(launch._supervise(job_directory))


def _call_function(job, module, function, arguments, rank_info):
    return getattr(__import__(module, fromlist=[function]), function)(job, rank_info, *arguments)


def run_on_ranks(config, module, function, *arguments, patches=()):
    """Returns every rank's result, like `Job.launch`. If one rank raises UserError, all must raise an equal one."""
    job = Job.from_config(load_config(config))
    job.open_training_data()
    with tempfile.TemporaryDirectory() as directory:
        world_size, address = job.layout.world_size, Path(directory, "store").as_uri()
        rank_infos = [RankInfo(rank, world_size, rank, world_size, address) for rank in range(world_size)]
        children = [
            ChildProcess(partial(_call_function, job, module, function, arguments, rank_info), *patches)
            for rank_info in rank_infos
        ]
        try:
            results = [child.get_result() for child in children]
        finally:
            for child in children:
                child.process.kill()
    if any(isinstance(result, UserError) for result in results):
        assert len({repr(result) for result in results}) == 1, results
        raise results[0]
    return results


def run_training(config, *patches, **changes):
    return run_on_ranks(tiny.merge_configs(config, changes), "fivefold.training.trainer", "train", patches=patches)[0]


def _run_cli(arguments):
    from fivefold.cli import main

    sys.argv = ["fivefold", *map(str, arguments)]
    main()


def start_command(*arguments, patches=(), env=None):
    """Starts the CLI in a child process. A dict in `arguments` is replaced by the path of a run file."""
    return ChildProcess(
        partial(
            _run_cli, [write_run_file(argument) if isinstance(argument, dict) else argument for argument in arguments]
        ),
        *patches,
        env=env,
    )


def run_command(*arguments, **options):
    return start_command(*arguments, **options).wait()


def write_run_file(config):
    with tempfile.NamedTemporaryFile(
        "w", suffix=".yaml", dir=Path(config["model"]["source"]).parent, delete=False
    ) as file:
        yaml.safe_dump(config, file)
    return file.name


def read_metrics(config, key="loss"):
    records = tiny.read_jsonl(Path(config["output"], "metrics.jsonl"))
    # Two runs that both lack `key` would otherwise compare equal.
    assert any(key in record for record in records), f"no record in metrics.jsonl has the key {key!r}"
    return [record.get(key) for record in records]


def read_events(config, kind=None):
    return [line for line in tiny.read_jsonl(Path(config["output"], "events.jsonl")) if kind in (None, line["kind"])]


def replace_output(config, name, **changes):
    """Returns `config` merged with `changes`, with the sibling directory `name` as its output."""
    return tiny.merge_configs(config, changes) | {"output": str(Path(config["output"]).with_name(name))}


def count_logged_steps(config):
    path = Path(config["output"], "metrics.jsonl")
    return path.read_bytes().count(b"\n") if path.exists() else 0


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def have_exited(processes):
    def has_exited(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(has_exited, processes))
