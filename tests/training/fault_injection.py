"""Fault injection patches. Each function returns a picklable partial that a child process calls to apply it."""

import ctypes
import functools
import json
import os
import signal
import sys
import threading
import time
from functools import partial
from pathlib import Path

import torch

import fivefold
from fivefold.backends import eight_bit
from fivefold.backends.torch_backend import TorchBackend
from fivefold.checkpoint import CheckpointStore
from fivefold.checkpoint.formats import native
from fivefold.config import load_config
from fivefold.distributed.pipeline_parallel import Pipeline
from fivefold.distributed.zero import ShardedState
from fivefold.optim.loss_scaler import LossScaler


def _get_batch_number(backend, batches):
    """The 1-based batch number: equal to the step until a rollback skips batches, 0 for a padding-only rank."""
    return max(int(batch.sequence_indices.max()) for batch in batches) // backend.config.batch.global_size + 1


def _add_gradient_pre_hook(run_hook):
    original = TorchBackend.compute_gradients

    def compute_gradients(backend, batches, *arguments, **options):
        run_hook(backend, batches, _get_batch_number(backend, batches))
        return original(backend, batches, *arguments, **options)

    TorchBackend.compute_gradients = compute_gradients


def _defer_patch(function):
    """Makes `function(*arguments)` return a partial that applies the patch in the child process."""

    @functools.wraps(function)
    def wrapper(*arguments, apply_now=False, **options):
        return function(*arguments, **options) if apply_now else partial(wrapper, *arguments, apply_now=True, **options)

    return wrapper


@_defer_patch
def exhaust_memory():
    _add_gradient_pre_hook(lambda *_: torch.empty(2**60, dtype=torch.uint8))


@_defer_patch
def allow_any_precision():
    eight_bit.check_precision_supported = lambda *_: None


@_defer_patch
def shrink_run_files(directory, is_enabled):
    def load(source, overrides=()):
        config = load_config(source, overrides)
        sizes = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 32}
        size_overrides = [
            f"model.overrides.{key}={size}" for key, size in sizes.items() if key in config.model.overrides
        ]
        size_overrides += [
            "steps=2",
            "schedule.warmup_steps=0",
            "batch.global_size=2",
            "data.seq_len=256",
            "compile=false",
        ]
        return load_config(config, size_overrides if is_enabled else [])

    os.chdir(directory)
    fivefold.load_config = load


@_defer_patch
def send_signal_at_step(step, signal_number=signal.SIGTERM, rank=0):
    def run_hook(backend, batches, batch):
        if (batch, backend.mesh.rank) == (step, rank):
            os.kill(os.getpid(), signal_number)

    _add_gradient_pre_hook(run_hook)


@_defer_patch
def hang_at_step(step, rank):
    _add_gradient_pre_hook(lambda backend, _, batch: (batch, backend.mesh.rank) == (step, rank) and time.sleep(3600))


@_defer_patch
def record_ids(directory):
    """Writes the tokens of every sequence that this rank trains on."""

    def run_hook(backend, batches, batch):
        with Path(directory, f"ids-{os.getpid()}").open("a") as file:
            for micro_batch in batches:
                for sequence_index in set(micro_batch.sequence_indices.flatten().tolist()) - {-1}:
                    print(
                        json.dumps(
                            [
                                batch,
                                sequence_index,
                                micro_batch.input_ids[micro_batch.sequence_indices == sequence_index].tolist(),
                            ]
                        ),
                        file=file,
                    )

    _add_gradient_pre_hook(run_hook)


@_defer_patch
def scale_loss_and_gradient(batches, rank, loss=1.0, gradient=1.0):
    """Multiplies the local loss and gradient of `rank` by `loss` and `gradient` on `batches`."""
    run, is_pending = Pipeline.run, threading.Event()
    _add_gradient_pre_hook(
        lambda backend, _, batch: batch in batches and backend.mesh.rank == rank and is_pending.set()
    )

    def run_scaled(pipeline, inputs, scale):
        if scale is None or not is_pending.is_set():
            return run(pipeline, inputs, scale)
        is_pending.clear()
        sums = run(pipeline, inputs, scale * gradient)
        sums[0] *= loss
        return sums

    Pipeline.run = run_scaled


@_defer_patch
def scale_updates(batches, factor):
    """Multiplies the learning rate by `factor` on `batches`; the loss and gradient are not scaled."""
    update, batch_numbers = TorchBackend.apply_update, []
    _add_gradient_pre_hook(lambda backend, _, batch: batch_numbers.append(batch))
    TorchBackend.apply_update = lambda backend, lr, norm: update(
        backend, lr * (factor if batch_numbers[-1] in batches else 1), norm
    )


@_defer_patch
def crash_during_save(step):
    write = native.write_rank_file

    def write_or_crash(file, shards, durable):
        if f"step-{step}." in str(file):
            file.write_bytes(b"half a shard")
            os.kill(os.getpid(), signal.SIGKILL)
        return write(file, shards, durable)

    native.write_rank_file = write_or_crash


@_defer_patch
def delay_verification(delay_s):
    open_latest = CheckpointStore.open_latest

    def open_latest_with_delay(store):
        time.sleep(delay_s)
        return open_latest(store)

    CheckpointStore.open_latest = open_latest_with_delay


@_defer_patch
def skip_replica_reduction():
    ShardedState._all_reduce_replicated = lambda state, axis: None


@_defer_patch
def record_peak_memory(directory):
    """Writes the process's peak resident memory as it starts each batch."""

    def run_hook(backend, batches, batch):
        peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line)
        Path(directory, f"peak-{backend.mesh.rank}-{batch}").write_text(peak.split()[1])

    _add_gradient_pre_hook(run_hook)


@_defer_patch
def overflow_fp16_early():
    """Starts at a loss scale of 2**24, which overflows, so that dynamic loss scaling must reduce it."""
    LossScaler.create_for_fp16 = classmethod(lambda cls: cls(2.0**24, is_dynamic=True))


@_defer_patch
def enter_host_namespace(host_pid):
    """Joins the network and UTS (host name) namespaces of the process `host_pid`."""
    for kind in ("net", "uts"):
        with open(f"/proc/{host_pid}/ns/{kind}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0


def imitate_gpu_host():
    """Simulates a host without plotly whose native libraries write to stdout, directly and through C stdio."""
    from fivefold.tools.profiling import profiled_steps

    measure = profiled_steps.measure

    def measure_and_print(*arguments):
        os.write(1, b"NCCL version\n")
        ctypes.CDLL(None).printf(b"CUPTI warning\n")
        return measure(*arguments)

    profiled_steps.measure = measure_and_print
    sys.modules["plotly"] = sys.modules["plotly.offline"] = None
