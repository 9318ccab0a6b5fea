"""Recovery from an invalidated capture, on a fake of torch 2.11's `CUDAGraph`."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from fivefold.distributed.graph_segments import CudaGraphPool, SegmentedGraph


class FakeCudaGraph:
    """Changes the generator and the two allocators in the order of torch 2.11's `capture_begin` and `capture_end`."""

    def __init__(self, state):
        self.state = state

    def capture_begin(self, pool, capture_error_mode):
        self.pool = pool
        self.state.is_generator_capturing = True
        for recording_pools in (self.state.device_pools, self.state.host_pools):
            if pool in recording_pools:
                raise RuntimeError("beginAllocateToPool: already recording to mempool_id")
            recording_pools.add(pool)
        self.state.is_invalidated = False

    def capture_end(self):
        if self.state.is_invalidated:
            raise RuntimeError("operation failed due to a previous error during capture")
        self.state.device_pools.remove(self.pool)
        self.state.host_pools.remove(self.pool)
        self.state.is_generator_capturing = False

    def replay(self):
        pass


def test_an_invalidated_capture_releases_the_generator_and_the_device_allocator(monkeypatch):
    state = SimpleNamespace(device_pools=set(), host_pools=set())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: FakeCudaGraph(state))
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", itertools.count().__next__)
    monkeypatch.setattr(torch.cuda, "Stream", lambda _: SimpleNamespace(synchronize=lambda: None))
    monkeypatch.setattr(torch.cuda, "stream", torch.cpu.stream)
    monkeypatch.setattr(
        torch._C, "_cuda_endAllocateToPool", lambda _, pool: state.device_pools.remove(pool), raising=False
    )
    graph = SegmentedGraph(CudaGraphPool(torch.device("cpu")))
    with pytest.raises(RuntimeError, match="not permitted"), graph.capture():
        state.is_invalidated = True
        raise RuntimeError("operation not permitted when stream is capturing")
    assert not state.is_generator_capturing
    assert not state.device_pools
