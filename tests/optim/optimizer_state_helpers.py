"""Runs a few optimizer steps and returns the resulting state as unsharded tensors, keyed by name."""

import zlib
from functools import partial

import numpy as np
import torch
import torch.distributed as dist

from fivefold.backends import state_io
from fivefold.distributed.process_group import DistributedContext, init_distributed_context
from fivefold.distributed.rank_info import RankInfo
from fivefold.tools.verification import make_ragged_rows
from fivefold.training.worker import Worker

CPU_MEMBER = DistributedContext(RankInfo(), torch.device("cpu"))
OPTIMIZERS = {
    "adamw": {"name": "adamw"},
    "lamb": {"name": "lamb"},
    "muon": {"name": "muon"},
    "sgd": {"name": "sgd", "momentum": 0.9},
}


def create_rank(job, context=CPU_MEMBER):
    worker = Worker(job, context)
    state_io.load_weights(worker.backend, None)
    return worker


def gather_state(worker):
    worker.backend.state.wait_for_parameters()
    shards = [shard._replace(data=np.array(shard.data)) for shard in state_io.iterate_shards(worker.backend)]
    shards_by_rank = [shards] * worker.mesh.world.size
    if worker.mesh.world.size > 1:
        dist.all_gather_object(shards_by_rank, shards)
    tensors = {}
    for rank_shards in shards_by_rank:
        for shard in rank_shards:
            tensors.setdefault(shard.key, np.full(shard.full_shape, np.nan, np.float32))[shard.region] = shard.data
    return tensors


def run_synthetic_updates(job, context=CPU_MEMBER):
    """The gradients depend only on the tensor name and the step, so they are bitwise equal in every layout."""
    worker = create_rank(job, context)
    for step in range(3):
        for bucket in worker.backend.state.trainable_buckets:
            for local_slice in bucket.local_slices:
                spec = local_slice.spec
                generator = np.random.default_rng([step, zlib.crc32(spec.name.encode())])
                values = torch.from_numpy(generator.standard_normal(spec.full_shape, np.float32)[spec.region])
                bucket.gradient[local_slice.span] = (values.T if spec.is_transposed else values).flatten()
        worker.backend.apply_update(0.01, 2.0)
    assert_working_copies_are_current(worker)
    tensors = gather_state(worker)
    worker.mesh.close()
    return tensors


def run_synthetic_updates_on_ranks(jobs, rank_info):
    with init_distributed_context(rank_info, rank_info.world_size, "cpu", 120) as context:
        return {name: run_synthetic_updates(job, context) for name, job in jobs.items()}


def run_training_steps(worker, step_count=2):
    global_batch_size = worker.job.config.batch.global_size
    for step in range(step_count):
        batches = worker.build_micro_batches(
            partial(make_ragged_rows, worker.job), range(step * global_batch_size, (step + 1) * global_batch_size)
        )
        step_metrics = worker.backend.compute_gradients(batches)
        worker.backend.apply_update(0.01, step_metrics.grad_norm)
    return gather_state(worker)


def assert_working_copies_are_current(worker):
    worker.backend.state.wait_for_parameters()
    for bucket in worker.backend.state.trainable_buckets:
        assert torch.equal(bucket.local_parameters.cpu(), bucket.master.to("cpu", bucket.local_parameters.dtype))


def assert_states_equal(actual, expected, prefix=""):
    assert actual.keys() == expected.keys()
    keys = [key for key in expected if key.startswith(prefix)]
    assert keys
    for key in keys:
        assert np.array_equal(actual[key], expected[key]), key
