"""`QuantileMonitor` on plain PyTorch models, against exact order statistics."""

import copy
import inspect
import math
import pickle

import numpy as np
import psutil
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fivefold import QuantileMonitor, UserError
from fivefold.monitor.sketch import QuantileSketch

LEVELS = [0, 0.001, 0.01, 0.25, 0.5, 0.9, 0.999, 1]
BIN_RELATIVE_WIDTH = 2**-8


def approximate_quantiles(x, rel=BIN_RELATIVE_WIDTH):
    values = x.detach().double().flatten().numpy()
    quantiles = np.quantile(values[np.isfinite(values)], LEVELS, method="lower")
    return pytest.approx(dict(zip(LEVELS, quantiles, strict=True)), rel=rel, abs=0)


def monitor_tensor(x, **options):
    model = nn.Identity()
    with QuantileMonitor(model, LEVELS, **options) as monitor:
        model(x)
    return monitor


def build_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(inplace=True), nn.Dropout(0.2), nn.Linear(32, 4))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.int64])
@pytest.mark.parametrize("size", [1, 2, 777, 600_001])
def test_within_a_bin_of_the_order_statistic(dtype, size):
    random = np.random.default_rng(size)
    log_std = {torch.float64: 100, torch.float16: 2, torch.int64: 5}.get(dtype, 15)
    x = torch.from_numpy(random.normal(size=size) * np.exp(log_std * random.normal(size=size))).to(dtype)
    x[::3] *= 0 if size > 2 else 1
    assert monitor_tensor(x).results()[""]["input"] == approximate_quantiles(x)


@pytest.mark.parametrize("repeats", [1, 10_000])
def test_extremes_are_kept_and_non_finite_values_counted(repeats):
    x = torch.tensor([torch.finfo().min, -0.0, 1.0, math.nan, math.inf, -math.inf, torch.finfo().max] * repeats)
    monitor = monitor_tensor(x)
    assert monitor.results()[""]["output"] == approximate_quantiles(x)
    assert monitor.non_finite() == {"": {"input": 3 * repeats, "output": 3 * repeats}}
    assert all(map(math.isnan, monitor_tensor(x[3:6]).results()[""]["input"].values()))


@pytest.mark.parametrize("seed", range(4))
def test_the_split_into_calls_makes_no_difference(seed):
    x, single_call_sketch, chunked_sketch = (
        torch.randn(200_000, generator=torch.Generator().manual_seed(seed)),
        QuantileSketch(),
        QuantileSketch(),
    )
    single_call_sketch.add(x)
    for chunk in x.flip(0).tensor_split(sorted(np.random.default_rng(seed).integers(len(x), size=12).tolist())):
        chunked_sketch.add(chunk)
    np.testing.assert_equal(vars(chunked_sketch), vars(single_call_sketch))


def test_a_hundred_million_elements_in_bounded_memory():
    values = torch.randn(10_000, generator=torch.Generator().manual_seed(0))
    x, sketch, process = (
        values[:, None].expand(-1, 10_000),
        QuantileSketch(),
        psutil.Process(),
    )  # a copy would take 400 MB
    before, rss_samples, add = process.memory_info().rss, [], sketch.add_values
    sketch.add_values = lambda *arguments: (rss_samples.append(process.memory_info().rss), add(*arguments))
    sketch.add(x)
    order_indices = [int(q * (10**8 - 1)) // 10_000 for q in LEVELS]
    assert list(sketch.compute_quantiles(LEVELS).values()) == pytest.approx(
        values.sort().values[order_indices].tolist(), rel=BIN_RELATIVE_WIDTH
    )
    assert sketch.counts.sum() == 10**8 and max(rss_samples) - before < 50e6


def test_transforms():
    x = torch.randn(50, 3, 40, dtype=torch.float16) * 300  # the squares overflow float16
    original = x.clone()
    results = monitor_tensor(x, transforms=["abs", "square", "rms", torch.relu_]).results()[""]
    assert torch.equal(x, original)
    assert results["output_abs"] == approximate_quantiles(x.abs())
    assert results["output_square"] == approximate_quantiles(x.double().square(), 2 * BIN_RELATIVE_WIDTH)
    assert results["output_rms"] == approximate_quantiles(x.double().square().mean(2).sqrt())
    assert results["output_relu_"] == approximate_quantiles(x.relu())
    assert monitor_tensor(x, transforms={"top": lambda x: x.amax(1)}).results()[""][
        "input_top"
    ] == approximate_quantiles(x.amax(1))


def test_inputs_outputs_and_gradients_around_an_in_place_module():
    model, x = build_model().eval(), torch.randn(5, 7, 8)
    with QuantileMonitor(model, LEVELS) as monitor:
        model(x).square().sum().backward()
    values = [x, model[0](x)]
    values += [values[-1].relu(), model[3](values[-1].relu())]
    gradient = torch.autograd.grad(values[-1].square().sum(), values[1])[0]
    results = monitor.results()
    assert list(results) == ["", "0", "1", "2", "3"]
    assert results["0"] == {
        "input": approximate_quantiles(x),
        "output": approximate_quantiles(values[1]),
        "gradient": approximate_quantiles(gradient),
    }
    assert (results["1"]["input"], results["1"]["output"]) == (
        approximate_quantiles(values[1]),
        approximate_quantiles(values[2]),
    )
    assert results[""]["gradient"] == approximate_quantiles(2 * values[-1])


def test_training_is_unchanged_and_hooks_are_removed():
    def run_step(model):
        torch.manual_seed(1)
        model(torch.randn(16, 8)).square().sum().backward()

    reference_model, model = build_model(), build_model()
    run_step(reference_model)
    with QuantileMonitor(model, transforms=["rms"]) as monitor:
        run_step(model)
    assert all(
        torch.equal(a.grad, b.grad) for a, b in zip(reference_model.parameters(), model.parameters(), strict=True)
    )
    assert all("forward" not in vars(module) for module in model.modules())
    before = copy.deepcopy(monitor.results())
    model(torch.ones(3, 8)).sum().backward()
    assert monitor.results() == before
    monitor.reset()
    assert monitor.results() == {}


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_counts_once(reentrant):
    def collect_results(run):
        model, x = build_model(), torch.randn(6, 8)
        x[0] = math.nan
        with QuantileMonitor(model, LEVELS) as monitor:
            run(model, x.requires_grad_()).square().sum().backward()
        return monitor.results(), monitor.non_finite()

    assert collect_results(lambda model, x: checkpoint(model, x, use_reentrant=reentrant)) == collect_results(
        lambda model, x: model(x)
    )


def test_a_model_that_was_compiled_beforehand():
    model, x, graphs = build_model().eval(), torch.randn(6, 8), []
    compiled = torch.compile(lambda x: model(x).sum(), backend=lambda graph, _: graphs.append(graph) or graph.forward)
    compiled(x)
    results = []
    for run in (compiled, lambda x: model(x).sum()):
        with QuantileMonitor(model, LEVELS, modules=["0", "3"]) as monitor:
            run(x).backward()
        results.append(monitor.results())
    assert results[0] == results[1] and set(results[0]["3"]) == {"input", "output", "gradient"}
    graph_count = len(graphs)
    compiled(x)
    assert len(graphs) == graph_count


def test_copy_made_during_monitoring_is_independent():
    model, x = build_model().eval(), torch.randn(6, 8)
    with QuantileMonitor(model) as monitor:
        assert list(inspect.signature(model.forward).parameters) == ["input"]
        for model_copy in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            model_copy[3].bias.data += 1
            torch.testing.assert_close(model_copy(x), build_model().eval()(x) + 1)
    assert monitor.results() == {}


def test_keywords_containers_and_a_parameter_as_output():
    class Table(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.arange(4.0))

        def forward(self, ids, *, name):
            return {"loss": torch.tensor(9.0), "values": (None, self.weight)}

    model = Table()
    with QuantileMonitor(model, [1]) as monitor:
        for _ in range(3):
            model(torch.tensor([7]), name=torch.tensor([5.0]))["values"][1].backward(torch.tensor([math.nan, 1, 1, 2]))
    assert monitor.results() == {"": {"input": {1: 5}, "output": {1: 3}, "gradient": {1: 2}}}
    assert monitor.non_finite()[""]["gradient"] == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantiles": [50]}, "from 0 to 1"),
        ({"transforms": ["cube"]}, "'cube' is not"),
        ({"transforms": [lambda x: x, lambda x: -x]}, "name of its own"),
        ({"modules": "layers.*"}, "matches no module"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(UserError, match=message):
        QuantileMonitor(build_model(), **options)
