"""bf16 moments, the streamed update and activation offload on a GPU."""

import numpy as np
import pytest
import tiny
import torch
from optim.optimizer_state_helpers import (
    OPTIMIZERS,
    assert_states_equal,
    create_rank,
    run_synthetic_updates,
    run_training_steps,
)

import fivefold
from fivefold.distributed.activation_offload import ActivationOffloader
from fivefold.distributed.host_memory import allocate_pinned_zeros
from fivefold.distributed.process_group import DistributedContext
from fivefold.distributed.rank_info import RankInfo
from fivefold.optim import sharded_optimizer
from fivefold.optim.state_streaming import StateStreamer, StreamedOperand

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
DEVICE = torch.device("cuda", 0)
GPU_CONTEXT = DistributedContext(RankInfo(), DEVICE)
DELAY_CYCLES = 5_000_000
"""A few milliseconds on the compute stream, so that a copy that does not wait for it reads stale values."""


def test_large_host_state_is_pinned_outside_the_caching_allocator():
    for _ in range(2):  # the second mapping usually has the first one's address
        tensor = allocate_pinned_zeros(3_000_000, torch.float32)
        assert tensor.is_pinned()
        tensor[5:].copy_(torch.ones(len(tensor) - 5, device=DEVICE), non_blocking=True)
        torch.cuda.synchronize()
        assert tensor.sum() == len(tensor) - 5
        del tensor


def test_streamer_orders_its_copies_with_a_busy_compute_stream():
    values = allocate_pinned_zeros(2**24, torch.float32).copy_(torch.arange(2**24))
    streamer = StateStreamer(DEVICE)
    for index, chunk in enumerate(values.split(2**20)):
        with streamer.stage_operands([StreamedOperand(chunk)]) as (staged,):
            torch.cuda._sleep(DELAY_CYCLES * (index % 2))
            staged.neg_()
    streamer.synchronize()
    assert torch.equal(values, -torch.arange(2**24).float())


def test_offloader_orders_its_copies_without_blocking_the_host():
    offloader = ActivationOffloader(DEVICE)
    errors = []
    torch.cuda.set_sync_debug_mode("error")
    try:
        for first_value in (0, 10):
            activations = []
            for index in range(6):
                torch.cuda._sleep(DELAY_CYCLES * (index % 2))
                activations.append(offloader.offload(torch.full((2**22,), first_value + index + 0.5, device=DEVICE)))
            while activations:
                x = offloader.restore(activations.pop())
                if activations:
                    offloader.prefetch(activations[-1])
                torch.cuda._sleep(DELAY_CYCLES * (len(activations) % 2))
                errors.append((x - (first_value + len(activations) + 0.5)).abs().max())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.stack(errors).tolist() == [0] * 12


@pytest.mark.parametrize("parallel", [{"offload": "optimizer"}, {"offload": "parameters", "zero": 3}], ids=str)
@pytest.mark.parametrize("state_dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_streamed_update_equals_the_resident_one(name, state_dtype, parallel, monkeypatch):
    if name != "lamb":  # its norms are summed chunk by chunk
        monkeypatch.setattr(sharded_optimizer, "STREAMED_CHUNK_LENGTH", 1000)
    settings = {"optimizer": OPTIMIZERS[name] | {"state_dtype": state_dtype}, "precision": "bf16", "device": "cuda"}
    expected = run_synthetic_updates(tiny.make_job(**settings), GPU_CONTEXT)
    assert_states_equal(run_synthetic_updates(tiny.make_job(parallel=parallel, **settings), GPU_CONTEXT), expected)


@pytest.mark.parametrize("offload", ["none", "optimizer"])
def test_compiled_kernel_rounds_like_the_cpu(offload):
    """A fused multiply-add may move a value across a rounding threshold, which is rare."""
    settings = {"optimizer": {"state_dtype": "bf16"}, "precision": "bf16"}
    expected = run_synthetic_updates(tiny.make_job("gpt2", **settings))
    job = tiny.make_job("gpt2", device="cuda", compile=True, parallel={"offload": offload}, **settings)
    actual = run_synthetic_updates(job, GPU_CONTEXT)
    differences = [(actual[key] != expected[key]).ravel() for key in expected if key.startswith("exp_avg")]
    assert np.concatenate(differences).mean() < 0.005


def test_activation_offload_is_bitwise_equal():
    overrides = {"num_hidden_layers": 5}
    settings = {"device": "cuda", "recompute": "full", "deterministic": True, "batch": {"micro_size": 2}}
    expected = run_training_steps(create_rank(tiny.make_job("llama", overrides, **settings), GPU_CONTEXT))
    worker = create_rank(tiny.make_job("llama", overrides, offload_activations=True, **settings), GPU_CONTEXT)
    assert_states_equal(run_training_steps(worker), expected)


def test_offloaded_run_resumes_exactly(tmp_path):
    settings = {"device": "cuda", "deterministic": True, "recompute": "full", "offload_activations": True}
    settings |= {"optimizer": {"state_dtype": "bf16"}, "parallel": {"offload": "optimizer"}}
    run = tiny.make_run_config(tmp_path, schedule={"name": "constant"}, checkpoint={"every": 1}, **settings)
    expected = fivefold.train(run | {"output": str(tmp_path / "uninterrupted")}).loss
    fivefold.train(run | {"steps": 3})
    assert fivefold.train(run).loss == expected
