"""Offload of recomputed layers' inputs, on a CPU whose copies finish as late as their events allow."""

import weakref

import pytest
import tiny
import torch
from deferred_copies import DeferredCopyStream
from optim.optimizer_state_helpers import assert_states_equal, create_rank, run_training_steps

import fivefold
from fivefold.backends.xla.supported_features import check_xla_supported
from fivefold.distributed import activation_offload, host_memory
from fivefold.distributed.activation_offload import ActivationOffloader
from fivefold.distributed.in_flight_limits import OFFLOADS_IN_FLIGHT


@pytest.fixture(autouse=True)
def defer_copies(monkeypatch):
    monkeypatch.setattr(activation_offload, "CopyStream", DeferredCopyStream)


@pytest.mark.parametrize(("family", "freeze"), [("gpt2", []), ("mixtral", []), ("llama", ["*embed*", "*.0.*"])])
def test_training_is_bitwise_equal(family, freeze):
    overrides = {"n_layer" if family == "gpt2" else "num_hidden_layers": 5}
    settings = {"recompute": "full", "batch": {"micro_size": 2}, "model": {"freeze": freeze}}
    expected = run_training_steps(create_rank(tiny.make_job(family, overrides, **settings)))
    worker = create_rank(tiny.make_job(family, overrides, offload_activations=True, **settings))
    assert_states_equal(run_training_steps(worker), expected)
    assert len(worker.backend.pipeline.stages[0]._offloader._free_buffers) == 5 - bool(freeze)


def test_interleaved_micro_batches_get_their_own_inputs():
    offloader = ActivationOffloader(torch.device("cpu"))
    generator = torch.Generator().manual_seed(0)
    tapes = []
    for micro_batch_index in range(12):
        inputs = [torch.randn(1 + micro_batch_index * 5 % 7, 3, generator=generator) for _ in range(4)]
        tapes.append([(x, offloader.offload(x.clone())) for x in inputs])
        if len(tapes) == 3:  # the steady state of 1F1B
            tape = tapes.pop(0)
            while tape:
                expected, activation = tape.pop()
                assert torch.equal(offloader.restore(activation), expected)
                if tape:
                    offloader.prefetch(tape[-1][1])
    assert len(offloader._free_buffers) == 4


def test_device_memory_is_released():
    offloader = ActivationOffloader(torch.device("cpu"))
    storages = []
    activations = []
    for _ in range(6):
        x = torch.ones(4)
        storages.append(weakref.ref(x.untyped_storage()))
        activations.append(offloader.offload(x))
    assert sum(storage() is not None for storage in storages) == OFFLOADS_IN_FLIGHT


def test_pinned_state_has_its_exact_size_and_is_unregistered_with_its_last_view(monkeypatch):
    registered_sizes = {}

    class Runtime:
        def cudaHostRegister(self, address, byte_count, flags):
            registered_sizes[address] = byte_count
            return 0

        def cudaHostUnregister(self, address):
            del registered_sizes[address]

    monkeypatch.setattr(torch.cuda, "cudart", Runtime)
    view = host_memory.allocate_pinned_zeros(600_000, torch.bfloat16)[:10]
    assert registered_sizes == {view.data_ptr(): 1_200_000}
    assert not view.any()
    del view
    assert not registered_sizes


def test_unsupported_settings_are_refused():
    with pytest.raises(fivefold.UserError, match="offload_activations needs recompute: full"):
        tiny.make_job(offload_activations=True)
    settings = {"recompute": "full", "offload_activations": True}
    with pytest.raises(fivefold.UserError, match="offload_activations needs one of the built-in models"):
        fivefold.Engine(torch.nn.Linear(2, 2), settings)
    job = tiny.make_job(**settings)
    with pytest.raises(fivefold.UserError, match="xla does not support offload_activations"):
        check_xla_supported(job.config, job.architecture, 1)
