"""Real CUDA graphs. tests/distributed/test_graphs.py checks their logic without a GPU."""

from functools import partial

import layout_comparison
import pytest
import tiny
import torch
from training import gpu_launch
from training.process_helpers import read_metrics

from fivefold.backends import state_io
from fivefold.distributed.process_group import DistributedContext
from fivefold.distributed.rank_info import RankInfo
from fivefold.training.worker import Worker

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("error:The Triton kernel", "error:CUDA graphs are off"),
]
SHAPE = {"hidden_size": 128, "num_hidden_layers": 2}
SETTINGS = {"device": "cuda", "precision": "bf16", "compile": True, "deterministic": True}


def run_steps(family, prepare=None, overrides=None, **settings):
    settings = SETTINGS | {"batch": {"global_size": 4, "micro_size": 2}, "data": {"seq_len": 64}} | settings
    job = tiny.make_job(family, SHAPE | (overrides or {}), **settings)
    worker = Worker(job, DistributedContext(RankInfo(), torch.device("cuda", 0)))
    state_io.load_weights(worker.backend, None)
    if prepare:
        prepare(worker.backend)
    step_metrics = []
    for step in range(6):
        batches = worker.build_micro_batches(
            partial(layout_comparison.make_full_rows, job), range(4 * step, 4 * step + 4)
        )
        step_metrics.append(worker.backend.compute_gradients(batches))
        worker.backend.apply_update(1e-3, step_metrics[-1].grad_norm)
    return step_metrics, worker.backend.graphs


@pytest.mark.parametrize(
    ("family", "overrides", "settings"),
    [
        ("qwen3", {"head_dim": 32}, {}),
        ("bert", {}, {"recompute": "full"}),
        ("mixtral", {"head_dim": 32, "intermediate_size": 64}, {}),
        ("mixtral", {"head_dim": 32, "intermediate_size": 64}, {"precision": "fp8"}),
        ("gpt2", {}, {"precision": "fp16", "model": {"lora": {"rank": 8, "dropout": 0.1}}}),
    ],
    ids=["qwen3", "bert", "experts", "experts-fp8", "lora-fp16"],
)
def test_replayed_steps_equal_uncaptured_ones_exactly(family, overrides, settings):
    if settings.get("precision") == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with fp8")
    actual, graphs = run_steps(family, overrides=overrides, **settings)
    assert graphs.replay_count >= 2
    assert actual == run_steps(family, overrides=overrides, cuda_graphs=False, **settings)[0]


def test_host_synchronisation_during_capture_falls_back_with_equal_results():
    def add_synchronisation(backend):
        backend.model.layers[1].register_forward_hook(lambda module, arguments, output: output.sum().item() and None)

    with pytest.warns(RuntimeWarning, match="CUDA graphs are off.*capture failed"):
        actual, _ = run_steps("qwen3", add_synchronisation, {"head_dim": 32})
    assert actual == run_steps("qwen3", overrides={"head_dim": 32}, cuda_graphs=False)[0]
    assert torch.randn(8, device="cuda").isfinite().all()


@pytest.mark.parametrize(
    "parallel",
    [{"dp": 2, "zero": 3, "tp": 2}, {"dp": 2, "zero": 1, "pp": 2, "schedule": "zero_bubble"}, {"cp": 2, "zero": 2}],
    ids=str,
)
def test_graphs_between_nccl_collectives_match_one_uncaptured_process(parallel, tmp_path, capfd):
    run = tiny.make_run_config(
        tmp_path, "gpt2", model={"overrides": SHAPE}, batch={"global_size": 8, "micro_size": 2}, steps=8
    )
    run |= {"device": "cuda", "precision": "bf16", "compile": False}
    single = run | {"output": str(tmp_path / "single"), "cuda_graphs": False}
    gpu_launch.train_on_gpus(single)
    gpu_launch.train_on_gpus(run | {"parallel": parallel})
    assert "CUDA graphs are off" not in capfd.readouterr().err
    assert read_metrics(run) == pytest.approx(read_metrics(single), rel=0.003)
    assert read_metrics(run, "grad_norm") == pytest.approx(read_metrics(single, "grad_norm"), rel=0.03)
