"""Durability: slow writers, SIGKILL, full disks, corruption, pruning, and two jobs with the same output."""

import errno
import json
import os
import random
import signal
import threading
import time
import traceback
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from checkpoint.checkpoint_helpers import (
    assert_checkpoint_contains,
    make_tensors,
    save_from_ranks,
    split_into_shards,
    start_save,
)

from fivefold.checkpoint import (
    CheckpointMetadata,
    CheckpointStore,
    TensorShard,
    open_checkpoint,
    output_lock,
    tensor_ops,
)
from fivefold.checkpoint.storage_path import StoragePath
from fivefold.utils.errors import UserError


def intercept_writes(monkeypatch, before_write):
    """Call `before_write(file)` before every write."""
    open_for_writing = StoragePath.open_for_writing

    @contextmanager
    def open_intercepted(file, durable=False):
        with open_for_writing(file, durable) as stream:
            yield SimpleNamespace(write=lambda data: (before_write(file), stream.write(data)))

    monkeypatch.setattr(StoragePath, "open_for_writing", open_intercepted)


@contextmanager
def run_in_child_process(target):
    """Run `target(send_message)` in a forked process and yield its messages. Kill the process on exit."""
    read_fd, write_fd = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            target(lambda value: os.write(write_fd, f"{value}\n".encode()))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    os.close(write_fd)
    with open(read_fd) as pipe:
        messages = SimpleNamespace(next=pipe.readline, remaining=[])
        try:
            yield messages
        finally:
            os.kill(pid, signal.SIGKILL)
            status = os.waitpid(pid, 0)[1]
        assert os.WIFSIGNALED(status)
        messages.remaining = pipe.read().split()


class FakeDeviceArray:
    """Simulates an array in GPU memory and counts calls to copy()."""

    def __init__(self, array):
        self.array, self.copy_count = array, 0

    def __array__(self, dtype=None, copy=None):
        return self.array.copy()

    def copy(self):
        self.copy_count += 1
        return self.array.copy()


def test_blocked_writer_saves_the_values_at_save_time(output, monkeypatch):
    monkeypatch.setattr(tensor_ops, "CHUNK_BYTES", 32)
    writer_blocked, resume_writer, writes = threading.Event(), threading.Event(), []

    def block_inside_second_shard(file):
        writes.append(file)
        if len(writes) == 3:
            writer_blocked.set()
            assert resume_writer.wait(20)

    intercept_writes(monkeypatch, block_inside_second_shard)
    live_tensors = {"param/a": np.ones(4), "param/b": np.arange(48.0).reshape(6, 8).T, "param/c": np.ones(4)}
    expected = {key: array.copy() for key, array in live_tensors.items()}
    data = [FakeDeviceArray(live_tensors["param/a"]), live_tensors["param/b"], FakeDeviceArray(live_tensors["param/c"])]
    shards = [
        TensorShard(k, v.shape, tensor_ops.get_full_region(v.shape), d)
        for (k, v), d in zip(live_tensors.items(), data, strict=True)
    ]
    metadata = CheckpointMetadata(step=1, trainer_state={"seen": [1]})
    pending_save = start_save(CheckpointStore(output), 1, shards, metadata=metadata)
    assert writer_blocked.wait(20) and data[2].copy_count == 0
    for step in (2, 3):
        pending_save.detach_snapshot()
        metadata.trainer_state["seen"].append(step)
        for array in live_tensors.values():
            array += 1
    assert (data[0].copy_count, data[2].copy_count) == (0, 1)
    assert not pending_save.is_done() and CheckpointStore(output).list_steps() == []
    resume_writer.set()
    pending_save.wait()
    assert_checkpoint_contains(open_checkpoint(output), expected)
    assert open_checkpoint(output).metadata.trainer_state == {"seen": [1]}


def test_detach_snapshot_is_safe_during_a_write(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_ops, "CHUNK_BYTES", 4096)
    store = CheckpointStore(str(tmp_path))
    live_tensors = {f"param/{index}": np.zeros((64, 64)) for index in range(20)}
    for step in range(20):
        pending_save = start_save(store, step, split_into_shards(live_tensors, 1)[0])
        time.sleep(step / 4000)
        pending_save.detach_snapshot()
        for array in live_tensors.values():
            array += 1
        pending_save.wait()
        assert_checkpoint_contains(store.open_latest()[0], {key: array - 1 for key, array in live_tensors.items()})


def test_committed_steps_survive_100_sigkills(tmp_path):
    store, rng, committed_step, interrupted_count = CheckpointStore(str(tmp_path)), random.Random(0), 0, 0

    def save_until_killed(send_message):
        with store.lock():
            checkpoint, _ = store.open_latest()
            step = checkpoint.metadata.step if checkpoint else 0
            store.supersede_after(step)
            send_message(step)
            while True:
                save_from_ranks(store, step := step + 1, job_token=str(os.getpid()), keep_count=1)
                send_message(step)

    for _ in range(100):
        with run_in_child_process(save_until_killed) as messages:
            assert int(messages.next()) >= committed_step
            if rng.random() < 0.5 or not committed_step:  # Covers later saves even on a slow disk.
                committed_step = int(messages.next())
            time.sleep(rng.uniform(0, 0.02))
        committed_step = max([committed_step, *map(int, messages.remaining)])
        checkpoint, skip_notes = store.open_latest()
        interrupted_count += bool(skip_notes)
        assert checkpoint.metadata.step >= committed_step
        for step in store.list_steps():
            assert_checkpoint_contains(open_checkpoint(str(store.get_step_directory(step))), make_tensors(step))
    assert interrupted_count > 0
    assert not (tmp_path / "superseded").exists()


def test_resume_skips_and_reports_corrupt_checkpoints(output):
    store = CheckpointStore(output)
    assert store.open_latest() == (None, [])
    save_from_ranks(store, 1)
    step_directory = StoragePath.from_url(save_from_ranks(store, 2))
    shard = step_directory / step_directory.list_names()[-1]
    shard.write_bytes(shard.read_bytes()[:-1])
    start_save(store, 3, split_into_shards(make_tensors(3), 2)[1], rank=1, world_size=2).wait()  # Rank 0 crashed.

    checkpoint, skip_notes = store.open_latest()
    assert_checkpoint_contains(checkpoint, make_tensors(1))
    assert len(skip_notes) == 2 and "step-3" in skip_notes[0] and f"{shard} is truncated" in skip_notes[1]
    assert open_checkpoint(output).notes == skip_notes

    for _ in range(2):
        store.supersede_after(1)
        assert (StoragePath.from_url(output) / "checkpoints").list_names() == ["step-1"]
        save_from_ranks(store, 2)
    assert (StoragePath.from_url(output) / "superseded").list_names() == ["step-2", "step-2.1"]
    assert_checkpoint_contains(open_checkpoint(f"{output}/superseded/step-2.1"), make_tensors(2))


def test_run_with_only_corrupt_checkpoints_does_not_restart(output):
    (StoragePath.from_url(save_from_ranks(CheckpointStore(output), 1)) / "index.bin").remove()
    with pytest.raises(UserError, match=r"index\.bin is missing"):
        CheckpointStore(output).open_latest()


def test_pruning_retains_latest_and_protected_steps(output):
    store = CheckpointStore(output)
    for step in (8, 9, 10, 11):
        save_from_ranks(store, step, keep_count=2, protected_steps=[8])
    assert store.list_steps() == [8, 10, 11]
    save_from_ranks(store, 12, keep_count=1)
    assert (StoragePath.from_url(output) / "checkpoints").list_names() == ["step-12"]
    with pytest.raises(UserError, match="exists already"):
        save_from_ranks(store, 12)
    assert_checkpoint_contains(store.open_latest()[0], make_tensors(12))


def test_shard_from_another_job_token_is_ignored(output):
    store = CheckpointStore(output)
    rank0_shards, rank1_shards = split_into_shards(make_tensors(1), 2)
    start_save(store, 1, rank1_shards, rank=1, world_size=2, job_token="killed").wait()
    with pytest.raises(UserError, match=r"rank-00001.*shared by all hosts"):
        start_save(store, 1, rank0_shards, world_size=2, timeout_s=0.05).wait()
    assert store.open_latest()[0] is None


@pytest.mark.parametrize("name", ["rank-00000", "rank-00001", "index.bin", "asset-", "manifest.json"])
def test_disk_full_error_names_the_file_and_preserves_checkpoints(tmp_path, monkeypatch, name):
    store = CheckpointStore(str(tmp_path))
    save_from_ranks(store, 1)

    def raise_disk_full(file):
        if file.name.startswith(name):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    intercept_writes(monkeypatch, raise_disk_full)
    rank0_shards, rank1_shards = split_into_shards(make_tensors(2), 2)
    rank1_save = start_save(store, 2, rank1_shards, rank=1, world_size=2)
    while not rank1_save.is_done():
        time.sleep(0.001)
    pending_save = start_save(store, 2, rank0_shards, world_size=2, keep_count=1, timeout_s=3600)
    for call in (pending_save.wait, pending_save.detach_snapshot):
        with pytest.raises(UserError, match=f"Cannot write .*{name}"):
            call()
    assert store.list_steps() == [1]
    assert not list(tmp_path.glob("checkpoints/.step-2*/rank*.bin"))
    assert_checkpoint_contains(store.open_latest()[0], make_tensors(1))


def test_two_jobs_in_one_process_cannot_share_an_output(output):
    with CheckpointStore(output).lock(), pytest.raises(UserError, match="Another job"), CheckpointStore(output).lock():
        pass
    with CheckpointStore(output).lock():
        pass


@pytest.mark.parametrize("has_locks", [True, False])
def test_second_job_is_rejected_until_the_first_is_killed(tmp_path, monkeypatch, has_locks):
    def raise_not_implemented(*_):
        raise OSError(errno.ENOSYS, "not implemented")

    if not has_locks:
        monkeypatch.setattr(output_lock.fcntl, "lockf", raise_not_implemented)

    def hold_lock(send_message):
        with CheckpointStore(str(tmp_path)).lock():
            send_message("locked")
            time.sleep(60)

    with run_in_child_process(hold_lock) as messages:
        assert messages.next() == "locked\n"
        with pytest.raises(UserError, match="Another job"), CheckpointStore(str(tmp_path)).lock():
            pass
    with CheckpointStore(str(tmp_path)).lock():
        assert Path(tmp_path / ".lease").exists() != has_locks


def test_lease_renewal_expiry_and_fencing(memory_url, monkeypatch):
    monkeypatch.setattr(output_lock, "LEASE_DURATION_S", 0.06)
    store, lease = CheckpointStore(memory_url), StoragePath.from_url(memory_url) / ".lease"
    remote_holder = {"id": "other", "host": "elsewhere", "pid": 1}
    lease.write_atomically(json.dumps(remote_holder | {"expires": time.time() - 1}).encode())
    with store.lock():
        initial_lease, deadline = lease.read_bytes(), time.monotonic() + 20
        while lease.read_bytes() == initial_lease:
            assert time.monotonic() < deadline
            time.sleep(0.005)
    monkeypatch.setattr(output_lock, "LEASE_DURATION_S", 600)
    with store.lock():
        lease.write_atomically(json.dumps(remote_holder | {"expires": time.time() + 600}).encode())
        with pytest.raises(UserError, match="taken it over"):
            save_from_ranks(store, 1)
    assert store.list_steps() == []


@pytest.mark.parametrize("is_holder_alive", [True, False])
def test_lease_of_another_host_is_taken_only_if_it_is_not_renewed(memory_url, monkeypatch, is_holder_alive):
    monkeypatch.setattr(output_lock, "LEASE_DURATION_S", 0.05)
    lease = StoragePath.from_url(memory_url) / ".lease"

    def renew_lease(_=None):
        lease.write_atomically(
            json.dumps({"id": "other", "host": "elsewhere", "pid": 1, "expires": time.time() + 600}).encode()
        )

    renew_lease()
    if is_holder_alive:
        monkeypatch.setattr(output_lock.time, "sleep", renew_lease)
        with pytest.raises(UserError, match="process 1 on elsewhere"), CheckpointStore(memory_url).lock():
            pass
        assert lease.read_json()["id"] == "other"
    else:
        with CheckpointStore(memory_url).lock():
            assert lease.read_json()["pid"] == os.getpid()
