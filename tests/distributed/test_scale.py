"""Per-rank memory of Llama-70B on 512 ranks and of each parallel axis, on PyTorch's fake process group."""

from contextlib import contextmanager
from functools import partial

import pytest
import tiny
import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives
from torch.testing._internal.distributed.fake_pg import FakeStore

from fivefold.backends.torch_backend import TorchBackend
from fivefold.distributed.mesh import DeviceMesh
from fivefold.models import cost
from fivefold.models.transformer import Transformer
from fivefold.tasks.batching import build_micro_batches
from fivefold.tools.verification import make_ragged_rows

LLAMA_70B = {"vocab_size": 128256, "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": False}
SMALL = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 8, "head_dim": 64}


@contextmanager
def simulate_rank(job, rank):
    dist.init_process_group("cpu:fake,meta:fake", store=FakeStore(), rank=rank, world_size=job.layout.world_size)
    try:
        mesh = DeviceMesh(job.layout, job.architecture.num_kv_heads)
        yield TorchBackend(
            Transformer(job.architecture), job.config, mesh, torch.device("meta"), torch.bfloat16, is_compiled=False
        )
    finally:
        dist.destroy_process_group()


def run_step(job, backend):
    """Returns the peak size in bytes of the tensors saved by autograd."""
    read_rows, sequences = partial(make_ragged_rows, job), range(job.config.batch.global_size)
    batches, saved_bytes, peak_bytes = (
        build_micro_batches(read_rows, sequences, job.layout, backend.mesh.dp.index, 1),
        {},
        [0],
    )

    def record_tensor(tensor):
        saved_bytes[id(tensor)] = tensor.nbytes
        peak_bytes[0] = max(peak_bytes[0], sum(saved_bytes.values()))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(
        record_tensor, lambda tensor: (saved_bytes.pop(id(tensor), 0), tensor)[1]
    ):
        backend.pipeline.run(backend._build_inputs(batches, 1.0, 1.0), 1.0)
    backend.optimizer.step(1e-4, 1.0)
    return peak_bytes[0]


def count_state_bytes(backend):
    tensors = [moment for moments in backend.optimizer.moments.values() for moment in moments.values()]
    tensors += [value for bucket in backend.state.buckets for value in vars(bucket).values() if torch.is_tensor(value)]
    return sum({tensor.untyped_storage()._cdata: tensor.untyped_storage().nbytes() for tensor in tensors}.values())


@pytest.mark.parametrize("rank", [0, 511])
def test_llama_70b_builds_and_steps_on_512_ranks(rank):
    parallel = {"dp": 4, "tp": 8, "pp": 8, "cp": 2, "zero": 3}
    job = tiny.make_job("llama", LLAMA_70B, parallel=parallel, data={"seq_len": 1024}, batch={"global_size": 8})
    assert cost.count_parameters(job.architecture) == pytest.approx(70.55e9, rel=1e-3)
    with simulate_rank(job, rank) as backend:
        run_step(job, backend)
        assert backend.optimizer.update_count == 1
        assert count_state_bytes(backend) == pytest.approx(18 * 70.55e9 / 512, rel=0.12)


@pytest.mark.parametrize(
    ("family", "parallel", "bytes_per_parameter"),
    [
        ("mistral", {"dp": 2}, 2 + 4 + 12),
        ("mistral", {"dp": 2, "zero": 1}, 2 + 4 + 12 / 2),
        ("mistral", {"dp": 2, "zero": 2}, 2 + (4 + 12) / 2),
        ("mistral", {"dp": 2, "zero": 3}, 18 / 2),
        ("mistral", {"dp": 8, "zero": 3, "shard_size": 4}, 18 / 4),
        ("mistral", {"tp": 2}, 18 / 2),
        ("mistral", {"pp": 2}, 18 / 2),
        ("mixtral", {"dp": 2, "ep": 2}, 18 * 0.54),  # the experts are 93% of the parameters
    ],
)
def test_state_size_matches_expected_bytes_per_parameter(family, parallel, bytes_per_parameter):
    job = tiny.make_job(family, SMALL, parallel=parallel, batch={"global_size": 8})
    with simulate_rank(job, 0) as backend:
        if not job.architecture.moe:
            run_step(job, backend)
        assert all(bucket.gradient is not None for bucket in backend.state.trainable_buckets)
        assert count_state_bytes(backend) == pytest.approx(
            bytes_per_parameter * cost.count_parameters(job.architecture), rel=0.02
        )


@pytest.mark.parametrize("parallel", [{"tp": 2}, {"cp": 2}, {"cp": 2, "context": "ulysses"}], ids=str)
def test_activations_halve_on_two_ranks(parallel):
    peak_bytes = []
    for layout in ({"dp": 2}, parallel):
        job = tiny.make_job("llama", SMALL, parallel=layout, data={"seq_len": 256}, batch={"global_size": 2})
        with simulate_rank(job, 0) as backend:
            peak_bytes.append(run_step(job, backend))
    assert 0.4 < peak_bytes[1] / peak_bytes[0] < 0.55
