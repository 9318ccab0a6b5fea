"""Per-rank functions for the SignalProbe and QuantileMonitor tests."""

from contextlib import nullcontext
from functools import partial

import torch
from torch import nn

from fivefold import QuantileMonitor
from fivefold.backends import state_io
from fivefold.distributed.process_group import init_distributed_context
from fivefold.monitor import attention_statistics
from fivefold.monitor.probe import SignalProbe
from fivefold.tools.verification import make_ragged_rows
from fivefold.training.worker import Worker

QUANTILE_LEVELS = (0.0, 0.1, 0.9, 1.0)


def create_initialized_worker(job, context):
    worker = Worker(job, context)
    state_io.load_weights(worker.backend, None)
    return worker


def run_probed_steps(job, context, is_sampled=True):
    """Returns the signals of a sampled step, those of a subsequent unsampled step, and the final master weights."""
    worker, global_batch_size = create_initialized_worker(job, context), job.config.batch.global_size
    backend, probe, unsampled_signals = worker.backend, SignalProbe(worker.backend, QUANTILE_LEVELS, ["rms"]), None
    for step in range(2):
        batches = worker.build_micro_batches(
            partial(make_ragged_rows, job), range(step * global_batch_size, (step + 1) * global_batch_size)
        )
        with probe.sample_step() if is_sampled else nullcontext() as signals:
            metrics = backend.compute_gradients(batches)
            backend.apply_update(job.config.optimizer.lr, metrics.grad_norm)
    metrics = backend.compute_gradients(batches)
    if is_sampled:
        unsampled_signals = probe.measure_unsampled_step(batches)
    backend.apply_update(job.config.optimizer.lr, metrics.grad_norm)
    backend.state.wait_for_parameters()
    worker.mesh.close()
    return signals, unsampled_signals, [bucket.master for bucket in backend.state.buckets]


def probe_jobs(jobs, rank_info):
    attention_statistics._KEY_CHUNK_SIZE = 20
    results = {}
    with init_distributed_context(rank_info, rank_info.world_size, "cpu", 120) as context:
        for name, job in jobs.items():
            *results[name], weights = run_probed_steps(job, context)
            assert all(map(torch.equal, weights, run_probed_steps(job, context, is_sampled=False)[2])), name
            gathered_results = [None] * rank_info.world_size
            torch.distributed.all_gather_object(gathered_results, results[name])
            assert all(rank_result == results[name] for rank_result in gathered_results), name
        results["any module"] = monitor_sharded_tensor(rank_info.rank, rank_info.world_size)
    return results


def monitor_sharded_tensor(rank, world_size):
    """Monitors one tensor as uneven shards, unsharded on the last rank, and as a sharded, replicated DTensor."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    x = torch.randn(100, 300, generator=torch.Generator().manual_seed(0)) * torch.logspace(-3, 3, 100)[:, None]
    x[::7, 0] = torch.nan
    model = nn.ModuleDict({name: nn.Identity() for name in ("shares", "last", "dtensor")})
    with QuantileMonitor(model, QUANTILE_LEVELS, ["abs", "rms"]) as monitor:
        model["shares"](x.tensor_split([3, 3, 70][: world_size - 1])[rank])
        if rank == world_size - 1:
            model["last"](x)
        mesh = init_device_mesh("cpu", (2, world_size // 2)) if world_size > 1 else None
        model["dtensor"](distribute_tensor(x, mesh, [Shard(0), Replicate()]) if mesh else x)
    return (monitor.results(), monitor.non_finite()) if rank == 0 else None
