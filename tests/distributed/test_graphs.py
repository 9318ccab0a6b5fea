"""Steps replayed as graphs, emulated on a CPU, against plain PyTorch in fp64. tests/test_cuda.py has the real ones."""

from functools import partial

import emulated_graphs
import layout_comparison
import numpy as np
import pytest
import tiny
import torch

from fivefold.backends import eight_bit, state_io
from fivefold.distributed.process_group import DistributedContext
from fivefold.distributed.rank_info import RankInfo
from fivefold.kernels.tile_sizes import get_head_row_count, get_token_alignment
from fivefold.models.common.inputs import ModelInputs
from fivefold.monitor.probe import SignalProbe
from fivefold.training.worker import Worker

SETTINGS = {"steps": 4, "batch": {"global_size": 4, "micro_size": 1}, "data": {"seq_len": 16}}
TWO_LAYERS = {"num_hidden_layers": 2}


def make_case(family, parallel, prepare=emulated_graphs.replay_graphs, **settings):
    return layout_comparison.make_case(
        family, parallel, TWO_LAYERS, layout_comparison.make_full_rows, prepare, **SETTINGS | settings
    )


CASES = {
    "one process, dropout": make_case("roberta", {}, recompute="full"),
    "zero 3": make_case("llama", {"dp": 2, "zero": 3}),
    "zero 1, only rank 1 captures": make_case(
        "qwen3", {"dp": 2, "zero": 1}, partial(emulated_graphs.replay_graphs, capturing_ranks=[1])
    ),
    "tp": make_case("gpt2", {"tp": 2}),
    "pp": make_case("llama", {"pp": 2, "schedule": "zero_bubble"}),
    "ring, dropout": make_case("gpt2", {"cp": 2, "zero": 2}),
    "ulysses, window": make_case("mistral", {"cp": 2, "context": "ulysses"}),
}
LAYOUT_RESULTS = layout_comparison.LayoutResults(CASES)


@pytest.mark.parametrize("name", CASES)
def test_replayed_steps_equal_the_reference(name):
    errors = LAYOUT_RESULTS[name]
    assert max(errors.values()) < 1e-5, errors


def make_worker(**settings):
    job = tiny.make_job("llama", TWO_LAYERS | {"hidden_size": 32, "intermediate_size": 48}, **SETTINGS | settings)
    worker = Worker(job, DistributedContext(RankInfo(), torch.device("cpu")))
    state_io.load_weights(worker.backend, None)
    return worker


def run_steps(worker, steps):
    step_metrics = []
    for step in steps:
        batches = worker.build_micro_batches(
            partial(layout_comparison.make_full_rows, worker.job), range(4 * step, 4 * step + 4)
        )
        step_metrics.append(worker.backend.compute_gradients(batches))
        worker.backend.apply_update(0.01, step_metrics[-1].grad_norm)
    return step_metrics


@pytest.fixture
def make_worker_pair(monkeypatch):
    """Returns a factory of two workers: one with emulated graphs and one without."""

    def make_pair(**settings):
        pair = make_worker(**settings), make_worker(**settings)
        emulated_graphs.enable_graphs(pair[0].backend, monkeypatch.setattr)
        return pair

    return make_pair


@pytest.mark.parametrize("precision", ["fp32", "fp8"])
def test_replayed_and_monitored_steps_equal_uncaptured_ones_exactly(make_worker_pair, monkeypatch, precision):
    monkeypatch.setattr(eight_bit, "check_precision_supported", lambda *_: None)
    worker, uncaptured = make_worker_pair(precision=precision)
    actual = run_steps(worker, range(4))
    with SignalProbe(worker.backend).sample_step() as signals:
        actual += run_steps(worker, [4])
    actual += run_steps(worker, [5])
    assert actual == run_steps(uncaptured, range(6))
    assert worker.backend.graphs.replay_count == 2 and len(signals["attention_logit"]) == 2


def test_a_graph_that_keeps_one_batchs_data_is_rejected(make_worker_pair, monkeypatch):
    worker, uncaptured = make_worker_pair()
    monkeypatch.setattr(
        ModelInputs,
        "input_ids",
        property(lambda inputs: torch.from_numpy(inputs.select_local_tokens(inputs.batch.input_ids))),
    )
    with pytest.warns(RuntimeWarning, match="CUDA graphs are off.*first replay differs"):
        assert run_steps(worker, range(5)) == run_steps(uncaptured, range(5))
    assert worker.backend.graphs.replay_count == 0


def test_a_failed_capture_loses_nothing(make_worker_pair, monkeypatch):
    worker, uncaptured = make_worker_pair()

    def read_gradient_on_host(module, arguments, output):
        output.register_hook(lambda gradient: gradient.sum().item() and None)

    worker.backend.model.layers[0].register_forward_hook(read_gradient_on_host)
    with pytest.warns(RuntimeWarning, match="CUDA graphs are off.*capture failed"):
        assert run_steps(worker, range(4)) == run_steps(uncaptured, range(4))


def test_ragged_batches_on_a_gpu_have_few_shapes_and_little_padding():
    counts = np.arange(1, 2**16)
    padded = np.array(
        [-(-count // (step := get_token_alignment(count, on_cpu=False))) * step for count in counts.tolist()]
    )
    assert len(set(padded[counts > 2**15])) == 16
    assert (padded - counts < np.maximum(128, counts / 16)).all()
    head_rows = [get_head_row_count(count, 4096, on_cpu=False) for count in range(4097)]
    assert len(set(head_rows)) == 16 and all(rows >= count for count, rows in enumerate(head_rows))
