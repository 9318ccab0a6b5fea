"""Predicts a step's time on an H100, by running fivefold's CUDA path on a simulated GPU.

    python benchmarks/gpu_model.py ["WORKLOAD [KEY=VALUE...]"...] [--kernels COUNT] [--json]

It counts the launches, host synchronisations, bytes and FLOPs of a step in the steady state, after any CUDA graph has
been captured and verified. `gpu_costs.py` turns those into time. Data loading and the monitor's samples are left out.
"""

import argparse
import gc
import importlib
import json
import tempfile
import warnings
from collections import Counter
from pathlib import Path

from gpu_simulator import GPU, SimulatedGpu
from gpu_workloads import WORKLOADS

from fivefold.config import load_config
from fivefold.distributed.process_group import DistributedContext
from fivefold.distributed.rank_info import RankInfo
from fivefold.kernels import flash_attention
from fivefold.training.job import Job
from fivefold.training.worker import Worker

DEFAULT_CASES = [
    *("qwen3-0.6b", "gpt2", "bert-128", "bert-512", "llama-1b3-packed", "llama-8b-lora"),
    *(
        f"{name}{override}"
        for name in ("llama-1b3", "qwen2.5-1.5b", "llama-8b-6l", "moe")
        for override in ("", " precision=fp8")
    ),
]
GRAPH_SETUP_STEP_COUNT = 4
"""A graph is captured at step 2. Since reads give 0, no step is repeated, and verifying it takes two more steps."""


def intercept_attention_masks(gpu):
    """A Triton launch has the mask only as a tensor, which has no values here."""

    def wrap(function):
        def call(*arguments):
            mask = arguments[-1].mask
            gpu.score_count = int((mask.key_stop - mask.key_start).sum())
            return function(*arguments)

        return call

    flash_attention.forward = wrap(flash_attention.forward)
    flash_attention.backward = wrap(flash_attention.backward)


def intercept_compilation(gpu):
    """Nothing is compiled, and every Triton kernel is taken to pass its check at first use."""
    from fivefold.kernels import direct_call, triton_dispatch

    def select_first_launcher(launcher_path, *_):
        module_name, name = launcher_path.split(".")
        launchers = getattr(importlib.import_module(f"fivefold.kernels.cuda.{module_name}"), name)
        return launchers[0] if isinstance(launchers, tuple) else launchers

    direct_call.DirectCallCache.call = lambda cache, arguments: gpu.run_fused(cache._function, arguments)
    triton_dispatch._select_launcher = select_first_launcher


def simulate_step(gpu, workload, overrides, directory):
    workload.write_model(directory / "model")
    workload.write_rows(directory / "rows.jsonl", 1)
    config = workload.make_run_config(directory / "model", directory / "rows.jsonl", "cuda")
    job = Job.from_config(load_config(config, overrides))
    gc.collect()
    gpu.peak_bytes = gpu.graph_pool_bytes = gpu.capture_count = 0
    rank = Worker(job, DistributedContext(RankInfo(), GPU))
    batches = rank.build_micro_batches(job.open_training_data().read_rows, range(job.config.batch.global_size))

    def run_step():
        gpu.start_step()
        rank.backend.compute_gradients(batches)
        rank.backend.apply_update(1e-4, 1.0)
        return gpu.device_s

    end_times = [run_step(), run_step()]
    if gpu.capture_count:
        end_times += [run_step() for _ in range(GRAPH_SETUP_STEP_COUNT - 1)]
    step_s = end_times[-1] - end_times[-2]
    result = {"step_s": step_s, "tokens_per_s": workload.token_count / step_s, "micro_size": rank.micro_size}
    return result | summarize_step(gpu)


def summarize_step(gpu):
    category_seconds = Counter()
    kernel_seconds = Counter()
    for kernel in gpu.kernels:
        category_seconds[kernel.category] += kernel.seconds
        kernel_seconds[kernel.name] += kernel.seconds
    kernel_counts = Counter(kernel.name for kernel in gpu.kernels)
    return {
        "category_seconds": category_seconds,
        "kernels": [[name, seconds, kernel_counts[name]] for name, seconds in kernel_seconds.most_common()],
        "kernel_count": len(gpu.kernels),
        "host_launch_count": gpu.host_launch_count,
        "graph_replay_count": gpu.replay_count,
        "synchronizations": gpu.synchronizations,
        "byte_count": sum(kernel.byte_count for kernel in gpu.kernels),
        "flop_count": sum(kernel.flop_count for kernel in gpu.kernels),
        "peak_bytes": gpu.peak_bytes,
    }


def print_result(case, result, kernel_count):
    category_ms = [1e3 * result["category_seconds"][name] for name in ("matmul", "attention", "other")]
    step_ms = 1e3 * result["step_s"]
    counts = [result["tokens_per_s"], step_ms, *category_ms, step_ms - sum(category_ms)]
    counts += [result["kernel_count"], result["host_launch_count"], len(result["synchronizations"])]
    counts += [result["byte_count"] / 1e9, result["flop_count"] / 1e12, result["peak_bytes"] / 2**30]
    cells = [case, *(f"{count:,.0f}" for count in counts), str(result["micro_size"])]
    print(f"| {' | '.join(cells)} |")
    for name, seconds, count in result["kernels"][:kernel_count]:
        print(f"{1e3 * seconds:9.1f} ms {count:6d} {name}")
    if kernel_count:
        print(f"  synchronisations: {dict(Counter(result['synchronizations']))}")


def main(intercept=intercept_compilation):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=DEFAULT_CASES, metavar="CASE", help=", ".join(WORKLOADS))
    parser.add_argument("--kernels", type=int, default=0, metavar="COUNT", help="list this many kernels of each case")
    parser.add_argument("--json", action="store_true", help="print one JSON object for each case")
    arguments = parser.parse_args()
    warnings.simplefilter("always", RuntimeWarning)
    gpu = SimulatedGpu()
    gpu.install()
    intercept(gpu)
    intercept_attention_masks(gpu)
    if not arguments.json:
        print("| Case | Tokens/s | Step, ms | Matmuls | Attention | Other | Idle | Kernels | Host launches ", end="")
        print("| Synchronisations | GB | TFLOP | Peak, GiB | Micro-batch |\n" + "|---" * 14 + "|")
    for case in arguments.cases:
        name, *overrides = case.split()
        with gpu, tempfile.TemporaryDirectory() as directory:
            result = simulate_step(gpu, WORKLOADS[name], overrides, Path(directory))
        if arguments.json:
            print(json.dumps({"case": case} | result))
        else:
            print_result(case, result, arguments.kernels)


if __name__ == "__main__":
    main()
