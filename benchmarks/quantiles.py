"""Measures the overhead of monitoring a model, and the error of the estimated quantiles.

python benchmarks/quantiles.py accuracy
python benchmarks/quantiles.py hooks MODEL_DIRECTORY
python benchmarks/quantiles.py probe MODEL_DIRECTORY
python benchmarks/quantiles.py optimizers MODEL_DIRECTORY
python benchmarks/quantiles.py report
"""

import argparse
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import torch
from pydantic_core import to_json

import fivefold
from fivefold.backends import state_io
from fivefold.distributed.process_group import DistributedContext
from fivefold.distributed.rank_info import RankInfo
from fivefold.monitor.probe import SignalProbe
from fivefold.optim.sharded_optimizer import ShardedOptimizer
from fivefold.report.run_report import write_run_report
from fivefold.tools.verification import make_ragged_rows
from fivefold.training.job import Job
from fivefold.training.worker import Worker
from fivefold.utils.allocator import retain_freed_memory

LEVELS = [0.01, 0.5, 0.99]


def time_interleaved(variants: dict[str, Callable[[], object]], round_count: int) -> dict[str, float]:
    """Returns each variant's median seconds after a warm-up round. Interleaving spreads system load equally."""
    times: dict[str, list[float]] = {name: [] for name in variants}
    for _ in range(round_count + 1):
        for name, run_variant in variants.items():
            start = time.perf_counter()
            run_variant()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(durations[1:]) for name, durations in times.items()}


def benchmark_accuracy(_: argparse.Namespace) -> None:
    levels, model = [0, 1e-6, 0.001, *LEVELS, 0.999, 1], torch.nn.Identity()
    torch.manual_seed(0)
    for name, fill in {"normal": torch.Tensor.normal_, "Cauchy": torch.Tensor.cauchy_}.items():
        x, start = fill(torch.empty(10**8)), time.perf_counter()
        with fivefold.QuantileMonitor(model, levels) as monitor:
            model(x)
        seconds = (time.perf_counter() - start) / 2  # the monitor sketches both the input and the output
        exact = np.quantile(x.numpy(), levels, method="lower", overwrite_input=True)
        errors = np.array(list(monitor.results()[""]["output"].values())) / exact - 1
        print(f"{name}, 100 million elements: worst relative error {abs(errors).max():.2%}, {seconds:.2f} s")


def benchmark_hooks(options: argparse.Namespace) -> None:
    """Monitors every module of a transformers model. torch.quantile limits each tensor to 2^24 elements."""
    import transformers

    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(options.model))
    ids, levels = torch.randint(model.config.vocab_size, (1, options.seq_len)), torch.tensor(LEVELS)

    def run_step() -> None:
        model(ids, labels=ids).loss.backward()

    def compute_quantiles(x: torch.Tensor) -> None:
        torch.quantile(x.detach().float(), levels)

    def record_quantiles(_: torch.nn.Module, args: tuple, kwargs: dict, output: object) -> None:
        outputs = output.values() if isinstance(output, dict) else output if isinstance(output, tuple) else [output]
        x, y = (
            next(t for t in values if torch.is_tensor(t) and t.dim()) for values in ([*args, *kwargs.values()], outputs)
        )
        compute_quantiles(x), compute_quantiles(y)
        if y.requires_grad:
            y.register_hook(compute_quantiles)

    def run_with_hooks() -> None:
        with ExitStack() as stack:
            for module in model.modules():
                stack.enter_context(module.register_forward_hook(record_quantiles, with_kwargs=True))
            run_step()

    def run_with_monitor() -> None:
        with fivefold.QuantileMonitor(model, LEVELS) as monitor:
            run_step()
        monitor.results()

    baseline_seconds, monitor_seconds, hook_seconds = time_interleaved(
        {"plain": run_step, "ours": run_with_monitor, "theirs": run_with_hooks}, options.rounds
    ).values()
    print(f"{len(list(model.modules()))} modules; forward and backward {baseline_seconds:.3f} s")
    print(
        f"QuantileMonitor adds {monitor_seconds - baseline_seconds:.3f} s; "
        f"torch.quantile hooks add {hook_seconds - baseline_seconds:.3f} s"
    )
    print(f"{(hook_seconds - baseline_seconds) / (monitor_seconds - baseline_seconds):.1f}x cheaper")


def _create_worker(options: argparse.Namespace) -> Worker:
    run_config = {"model": {"source": options.model, "init": "random"}, "data": {"seq_len": options.seq_len}}
    job = Job.from_config(
        fivefold.load_config(run_config | {"batch": {"global_size": options.sequences}, "device": "cpu"})
    )
    worker = Worker(job, DistributedContext(RankInfo(), torch.device("cpu")))
    state_io.load_weights(worker.backend, None)
    return worker


def _make_full_rows(job: Job, indices: np.ndarray) -> object:
    rows = make_ragged_rows(job, indices)
    rows.targets[:], rows.positions[:] = rows.input_ids, np.arange(rows.input_ids.shape[1])
    return rows


def benchmark_probe(options: argparse.Namespace) -> None:
    worker = _create_worker(options)
    engine, batches = (
        worker.backend,
        worker.build_micro_batches(partial(_make_full_rows, worker.job), range(options.sequences)),
    )

    def run_step(signal_probe: SignalProbe | None) -> None:
        with signal_probe.sample_step() if signal_probe else nullcontext():
            engine.apply_update(1e-4, engine.compute_gradients(batches).grad_norm)

    probes = {
        "plain step": None,
        "with signals": SignalProbe(engine),
        "with quantiles too": SignalProbe(engine, LEVELS),
    }
    times = time_interleaved(
        {name: partial(run_step, signal_probe) for name, signal_probe in probes.items()}, options.rounds
    )
    for name, seconds in times.items():
        print(f"{name}: {seconds:.3f} s, {seconds / times['plain step'] - 1:+.1%}")


def benchmark_optimizers(options: argparse.Namespace) -> None:
    worker = _create_worker(options)
    engine = worker.backend
    step_metrics = engine.compute_gradients(
        worker.build_micro_batches(partial(_make_full_rows, worker.job), range(options.sequences))
    )

    def apply_update(optimizer: ShardedOptimizer) -> None:
        engine.optimizer = optimizer
        engine.apply_update(1e-4, step_metrics.grad_norm)

    settings = {name: engine.config.optimizer.model_copy(update={"name": name}) for name in ("adamw", "lamb")}
    variants = {
        name: partial(apply_update, ShardedOptimizer(engine.state, config)) for name, config in settings.items()
    }
    tensors = [bucket.master.clone() for bucket in engine.state.trainable_buckets]
    for tensor, bucket in zip(tensors, engine.state.trainable_buckets, strict=True):
        tensor.grad = bucket.gradient
    variants["torch.optim.AdamW(fused=True)"] = torch.optim.AdamW(tensors, fused=True).step
    for name, seconds in time_interleaved(variants, 5 * options.rounds).items():
        print(f"{name}: {seconds * 1e3:.1f} ms")


def benchmark_report(_: argparse.Namespace) -> None:
    """A synthetic run of 100,000 steps and 32 layers, sampled every 20 steps. Needs playwright and chromium."""
    from playwright.sync_api import sync_playwright

    rng, layers = np.random.default_rng(0), [f"model.layers.{i}" for i in range(32)]
    tensors = [f"{layer}.part{i}.weight" for layer in layers for i in range(9)]
    metrics = ["loss", "grad_norm", "lr", "log_z", "tokens", "step_s", "tokens_per_s", "mfu"]
    signals = dict.fromkeys(["attention_logit", "attention_entropy"], layers)
    signals |= dict.fromkeys(["grad_rms", "update_rms", "param_rms"], tensors)

    def sample_values(names: list[str]) -> dict[str, float]:
        return dict(zip(names, rng.lognormal(size=len(names)).tolist(), strict=True))

    with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
        with open(f"{directory}/metrics.jsonl", "wb") as steps, open(f"{directory}/signals.jsonl", "wb") as samples:
            for step in range(1, 100_001):
                steps.write(to_json({"step": step} | sample_values(metrics)) + b"\n")
                if step % 20 == 0:
                    samples.write(to_json({"step": step} | {k: sample_values(v) for k, v in signals.items()}) + b"\n")
        megabytes, start = sum(file.stat().st_size for file in Path(directory).iterdir()) / 1e6, time.perf_counter()
        write_run_report([directory], file := Path(directory, "report.html"))
        print(
            f"{megabytes:.0f} MB -> a page of {file.stat().st_size / 1e6:.1f} MB in {time.perf_counter() - start:.1f} s"
        )
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, start = browser.new_page(viewport={"width": 1280, "height": 5000}), time.perf_counter()
        page.goto(file.as_uri())
        page.wait_for_function("() => !document.querySelector('figure:not([data-drawn])')")
        print(f"opened, with every figure drawn, in {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    benchmarks = {
        "accuracy": benchmark_accuracy,
        "hooks": benchmark_hooks,
        "probe": benchmark_probe,
        "optimizers": benchmark_optimizers,
        "report": benchmark_report,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--seq-len", type=int, default=512)
    parser.add_argument("--sequences", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with retain_freed_memory():
        benchmarks[arguments.benchmark](arguments)
