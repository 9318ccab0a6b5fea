"""The streamed update of offloaded state, on a CPU whose copies finish as late as their events allow."""

import shutil

import pytest
import tiny
import torch
from deferred_copies import DeferredCopyStream
from optim.optimizer_state_helpers import OPTIMIZERS, assert_states_equal, run_synthetic_updates

import fivefold
from fivefold.checkpoint.snapshot import Snapshot
from fivefold.distributed.in_flight_limits import STREAMED_CHUNKS_IN_FLIGHT
from fivefold.optim import sharded_optimizer, state_streaming
from fivefold.optim.state_streaming import StateStreamer, StreamedOperand


def stream_every_operand(monkeypatch):
    monkeypatch.setattr(state_streaming, "is_offloaded", lambda tensor, device: True)
    monkeypatch.setattr(state_streaming, "CopyStream", DeferredCopyStream)


@pytest.mark.parametrize("state_dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_streamed_update_is_bitwise_equal(name, state_dtype, monkeypatch):
    monkeypatch.setattr(sharded_optimizer, "_MAX_CPU_UPDATE_ELEMENTS", 2000)
    settings = {"optimizer": OPTIMIZERS[name] | {"state_dtype": state_dtype}, "precision": "bf16"}
    job = tiny.make_job(parallel={"zero": 3, "offload": "parameters"}, **settings)
    expected = run_synthetic_updates(job)
    stream_every_operand(monkeypatch)
    assert_states_equal(run_synthetic_updates(job), expected)


def test_device_buffers_are_reused(monkeypatch):
    stream_every_operand(monkeypatch)
    streamer = StateStreamer(torch.device("cpu"))
    values = torch.arange(200.0)
    staged_tensors = []
    for chunk in values.split(10):
        with streamer.stage_operands([StreamedOperand(chunk)]) as (staged,):
            staged_tensors.append(staged.mul_(2))
    streamer.synchronize()
    assert torch.equal(values, 2 * torch.arange(200.0))
    assert len({tensor.data_ptr() for tensor in staged_tensors}) == STREAMED_CHUNKS_IN_FLIGHT


def test_offloaded_run_saves_without_copying_its_state(tmp_path, monkeypatch):
    settings = {"parallel": {"offload": "optimizer"}, "schedule": {"name": "constant"}}
    run = tiny.make_run_config(tmp_path, checkpoint={"every": 1}, steps=3, **settings)
    monkeypatch.setattr(Snapshot, "detach", lambda self: pytest.fail("the snapshot was copied"))
    expected = fivefold.train(run).loss
    shutil.rmtree(tmp_path / "out" / "checkpoints" / "step-3")
    assert fivefold.train(run).loss == expected
