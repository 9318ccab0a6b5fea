"""Compares each optimizer option with a reference, in one process and under every sharding layout."""

from functools import partial

import pytest
import tiny
import torch
from optim.reference_optimizers import compare_jobs, compare_with_reference
from torch.utils._python_dispatch import TorchDispatchMode

import fivefold
from fivefold.backends import state_io
from fivefold.distributed.launch import launch_local_ranks
from fivefold.distributed.process_group import DistributedContext
from fivefold.distributed.rank_info import RankInfo
from fivefold.monitor.probe import SignalProbe
from fivefold.optim import adamw, lamb, sgd, sharded_optimizer
from fivefold.tools.verification import make_ragged_rows
from fivefold.training.worker import Worker

SINGLE_PROCESS_CONTEXT = DistributedContext(RankInfo(), torch.device("cpu"))
TOLERANCE = 1e-4  # weights near 1 round to 6e-8 in fp32, and the smallest changes are near 1e-3
LAMB = {"name": "lamb", "lr": 0.05, "trust_min": 0.11, "trust_max": 0.3, "clip_norm": 0.5}
OPTIONS = {
    "lamb": LAMB,
    "lamb-independent-scaled": LAMB | {"independent_decay": 0.02, "base_width": 12},
    "adamw-independent": {"lr": 0.01, "independent_decay": 0.02},
    "adamw-scaled": {"lr": 0.01, "base_width": 6},
    "adamw-independent-scaled": {"lr": 0.01, "base_width": 48, "independent_decay": 0.02},
    "muon-independent-scaled": {"name": "muon", "lr": 0.05, "base_width": 12, "independent_decay": 0.02},
    "sgd-independent-scaled": {"name": "sgd", "lr": 1.0, "base_width": 12, "independent_decay": 0.02},
}
LAYOUTS = {
    "zero1": ("gpt2", {"dp": 4, "zero": 1}),
    "zero3-tp": ("gpt2", {"dp": 2, "tp": 2, "zero": 3}),
    "hybrid-offload": ("llama-biased", {"dp": 4, "zero": 2, "shard_size": 2, "offload": "optimizer"}),
    "shared-kv-heads": ("qwen3", {"tp": 4}),
    "tied-pp": ("llama", {"cp": 2, "pp": 2, "zero": 1}),
    "encoder": ("bert", {"tp": 2, "pp": 2}),
    "ep": ("mixtral", {"dp": 4, "ep": 2, "zero": 3}),
}
SHARDED_CASES = [("lamb", layout) for layout in LAYOUTS]
SHARDED_CASES += [
    ("adamw-independent-scaled", "tied-pp"),
    ("adamw-scaled", "ep"),
    ("muon-independent-scaled", "zero3-tp"),
]


def make_job(option, family, parallel=None, **settings):
    freeze = {"freeze": ["*.0.*k_proj*"] if family == "llama" else []}
    return tiny.make_job(family, optimizer=OPTIONS[option], parallel=parallel or {}, steps=3, model=freeze, **settings)


@pytest.mark.parametrize("family", ["gpt2", "llama", "mixtral", "bert"])
@pytest.mark.parametrize("option", OPTIONS)
def test_one_process(option, family, monkeypatch):
    monkeypatch.setattr(sharded_optimizer, "_MAX_CPU_UPDATE_ELEMENTS", 1000)  # splits each tensor into several chunks
    assert compare_with_reference(make_job(option, family), SINGLE_PROCESS_CONTEXT)[0] < TOLERANCE


def test_trust_ratio_covers_both_clamps_and_a_zero_tensor():
    error, ratios = compare_with_reference(make_job("lamb", "gpt2", precision="bf16"), SINGLE_PROCESS_CONTEXT)
    assert error < TOLERANCE and {0.11, 0.3, 1} < set(ratios)


@pytest.fixture(scope="module")
def four_rank_results():
    jobs = {(option, layout): make_job(option, *LAYOUTS[layout]) for option, layout in SHARDED_CASES}
    return launch_local_ranks(
        partial(compare_jobs, jobs), 4, ("optim.reference_optimizers", "torch._dynamo", "torch.distributed.pipelining")
    )


@pytest.mark.parametrize("case", SHARDED_CASES, ids="-".join)
def test_every_sharding(case, four_rank_results):
    assert four_rank_results[case][0] < TOLERANCE


def test_lamb_resumes_exactly(tmp_path):
    run = tiny.make_run_config(tmp_path, optimizer=LAMB, schedule={"name": "constant"})
    uninterrupted = fivefold.train(run | {"output": str(tmp_path / "unbroken")})
    fivefold.train(run | {"steps": 3})
    assert fivefold.train(run).loss == uninterrupted.loss


def test_trust_min_above_trust_max_is_rejected():
    with pytest.raises(fivefold.UserError, match=r"trust_min \(0.5\) is above trust_max \(0.3\)"):
        tiny.make_job(optimizer=LAMB | {"trust_min": 0.5})


def iterate_steps(job):
    """Yield the backend, then run one step per `next` call, each with a new lr and clipping factor."""
    worker = Worker(job, SINGLE_PROCESS_CONTEXT)
    state_io.load_weights(worker.backend, None)
    yield worker.backend
    for step in range(1, 100):
        step_metrics = worker.backend.compute_gradients(
            worker.build_micro_batches(partial(make_ragged_rows, job), range(5))
        )
        yield worker.backend.apply_update(0.01 / step, step_metrics.grad_norm)


class ScalarReadCounter(TorchDispatchMode):
    """Counts scalar reads from tensors, such as `item()`."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function is torch.ops.aten._local_scalar_dense.default
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["adamw", "lamb", "muon", "sgd"])
def test_a_step_reads_from_the_device_once(name, monkeypatch):
    """Integer tensors are excluded: token counts are computed on the host and never copied to the device."""
    step_iterator, tolist_calls, tolist = (
        iterate_steps(tiny.make_job(optimizer={"name": name}, batch={"micro_size": 2})),
        [],
        torch.Tensor.tolist,
    )
    next(step_iterator), next(step_iterator)
    monkeypatch.setattr(torch.Tensor, "tolist", lambda x: tolist_calls.append(x.is_floating_point()) or tolist(x))
    with ScalarReadCounter() as counter:
        next(step_iterator)
    assert counter.count == 0 and sum(tolist_calls) == 1


@pytest.mark.parametrize("name", ["adamw", "lamb", "sgd"])
def test_changing_lr_does_not_recompile(name, monkeypatch):
    """Dynamo decides when to recompile, so the backend counts graphs without compiling them."""
    from fivefold.kernels import compilation as kernels

    graphs, original_compile = [], torch.compile
    backend = lambda graph, _: graphs.append(graph) or graph.forward  # noqa: E731
    step_iterator = iterate_steps(tiny.make_job(optimizer={"name": name, "clip_norm": 0.1, "independent_decay": 1e-4}))
    torch_backend = next(step_iterator)
    monkeypatch.setattr(
        torch, "compile", lambda function, **_: original_compile(function, dynamic=True, backend=backend)
    )
    for rule_type in (adamw.AdamW, sgd.SGD):
        monkeypatch.setattr(rule_type, "kernel", staticmethod(kernels.fuse_kernel(rule_type.kernel.__wrapped__)))
    for kernel in ("compute_lamb_norms", "apply_lamb"):
        monkeypatch.setattr(lamb, kernel, kernels.fuse_kernel(getattr(lamb, kernel).__wrapped__))
    step = torch_backend.optimizer.step
    monkeypatch.setattr(torch_backend.optimizer, "step", kernels.enable_compilation()(step))
    next(step_iterator)
    initial_graph_count = len(graphs)
    for _ in range(5):
        with SignalProbe(torch_backend).sample_step():
            next(step_iterator)
    assert len(graphs) == initial_graph_count > 0


@pytest.mark.slow
@pytest.mark.parametrize("option", ["lamb", "adamw-independent-scaled"])
def test_the_compiled_path(option):
    compiled = make_job(option, "llama", compile=True, precision="bf16")
    assert compare_with_reference(compiled, SINGLE_PROCESS_CONTEXT)[0] < TOLERANCE
    step_iterator = iterate_steps(compiled)
    probe = SignalProbe(next(step_iterator), [0.5])
    with probe.sample_step():
        next(step_iterator)
    with torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(5):
            next(step_iterator)
            with probe.sample_step():
                next(step_iterator)
