"""Measures monitoring overhead, recovery from injected faults, and false positives on healthy runs.

    python benchmarks/recovery.py cost
    python benchmarks/recovery.py faults|healthy --data DIRECTORY

DIRECTORY contains tinyshakespeare.txt and wikitext2_valid.txt. The faults are those of the tests.
"""

import argparse
import json
import math
import sys
import sysconfig
import tempfile
import time
from collections import Counter
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path
from statistics import median

from train import write_rows
from workloads import LLAMA_40M, BenchmarkCase, make_llama_config, make_run_config

from fivefold.config import load_config

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

SMALL_MODEL = make_llama_config(257, 64, 176, 2, 4, 2)
STEPS = 600


def benchmark_overhead(directory, _):
    """Interleaves unmonitored, unsampled and sampled steps on one engine, so that drift affects all equally."""
    import torch

    from fivefold.backends import state_io
    from fivefold.distributed.process_group import DistributedContext
    from fivefold.distributed.rank_info import RankInfo
    from fivefold.training.job import Job
    from fivefold.training.loggers.jsonl_logger import JsonlLogger
    from fivefold.training.monitored_step import MonitoredStepRunner
    from fivefold.training.worker import Worker
    from fivefold.utils.allocator import retain_freed_memory

    print("| Model | Step, ms | Unsampled step | Sampled step | Default monitoring |\n|-|-|-|-|-|")
    shapes = {
        "llama-40m": (LLAMA_40M, 4, 512, 16),
        "Width 64, 2 layers": (SMALL_MODEL | {"vocab_size": 8000}, 16, 64, 150),
    }
    for name, (model, batch_size, seq_len, round_count) in shapes.items():
        (directory / "config.json").write_text(json.dumps(model))
        settings = make_run_config(str(directory), batch_size, seq_len, steps=10**6, output=str(directory / name))
        write_rows(directory / "rows.jsonl", BenchmarkCase("", settings, [], 3 * round_count))
        settings["data"] |= {"train": str(directory / "rows.jsonl"), "cache_dir": str(directory)}
        job = Job.from_config(load_config(settings))
        with retain_freed_memory(), JsonlLogger(job.config, 0) as logger:
            worker = Worker(job, DistributedContext(RankInfo(), torch.device("cpu")))
            state_io.load_weights(worker.backend, None)
            runners = [MonitoredStepRunner(worker, job.open_training_data(), {}) for _ in range(3)]
            for runner, override in zip(runners, ("enabled=false", "every=1000000", "every=1"), strict=True):
                runner.config = load_config(job.config, [f"monitor.{override}"])
            times = [[], [], []]
            for step in range(1, 3 * (round_count + 1) + 1):
                start = time.perf_counter()
                step_result = runners[step % 3].run_step(step, step, 1e-4, bool, bool)
                logger.log_step({"step": step, "loss": step_result.metrics.loss}, step_result.signals)
                times[step % 3].append(time.perf_counter() - start)
        unsampled_overhead, sampled_overhead = (
            median(b / a - 1 for a, b in zip(times[0][1:], other[1:], strict=True)) for other in times[1:]
        )
        default_overhead = unsampled_overhead + (sampled_overhead - unsampled_overhead) / job.config.monitor.every
        print(
            f"| {name}, {batch_size} x {seq_len} | {1e3 * median(times[0]):,.0f} "
            f"| {unsampled_overhead:+.1%} | {sampled_overhead:+.1%} | {default_overhead:+.1%} |"
        )


def run_trial(directory, name, *patches, **overrides):
    """Trains a byte-level model. Returns its last validation loss, and its event counts as text."""
    from training import process_helpers

    process_helpers.TIMEOUT_S = None
    (directory / "config.json").write_text(json.dumps(SMALL_MODEL))
    config = make_run_config(
        str(directory), 16, 64, steps=STEPS, precision="fp32", output=str(directory / name), eval={"every": 0}
    )
    config |= {"optimizer": {"lr": 5e-3}, "schedule": {"warmup_steps": 20}}
    config["data"] |= {"tokenizer": "bytes", "cache_dir": str(directory)}
    with redirect_stderr(StringIO()):
        result = process_helpers.run_training(config, *patches, **overrides)
    counts = Counter(event["kind"] for event in process_helpers.read_events(config))
    return result.validation_loss, ", ".join(f"{count} {kind}" for kind, count in counts.items()) or "none"


def benchmark_faults(directory, data_directory):
    from training import fault_injection

    text = (data_directory / "tinyshakespeare.txt").read_text()
    (directory / "train.txt").write_text(text[:-100_000])
    (directory / "held.txt").write_text(text[-100_000:])
    settings = {
        "data": {"train": f"{directory}/train.txt", "validation": f"{directory}/held.txt"},
        "parallel": {"dp": 2},
    }
    patches = (
        fault_injection.scale_loss_and_gradient([150], 1, math.nan, math.nan),
        fault_injection.scale_loss_and_gradient([250], 1, 1e6, 1e6),
        fault_injection.scale_updates(range(340, 346), 300),
    )
    print("| Seed | Clean | Faults | Faults, `recover: false` | Events |\n|-|-|-|-|-|")
    for seed in range(2):
        clean_loss, _ = run_trial(directory, f"clean-{seed}", seed=seed, **settings)
        recovered_loss, events = run_trial(directory, f"mended-{seed}", *patches, seed=seed, **settings)
        unrecovered_loss, _ = run_trial(
            directory, f"left-{seed}", *patches, seed=seed, monitor={"recover": False}, **settings
        )
        losses = " | ".join(f"{loss:.3f} ({loss / clean_loss - 1:+.1%})" for loss in (recovered_loss, unrecovered_loss))
        print(f"| {seed} | {clean_loss:.3f} | {losses} | {events} |", flush=True)


def benchmark_healthy_runs(directory, data_directory):
    shakespeare_path, wikitext_path = (
        str(data_directory / name) for name in ("tinyshakespeare.txt", "wikitext2_valid.txt")
    )
    code = Path(sysconfig.get_path("stdlib"), "_pydecimal.py").read_bytes() * 2
    for name, appended_text in (("wiki", Path(wikitext_path).read_bytes()), ("code", code)):
        (directory / f"then-{name}.txt").write_bytes(
            Path(shakespeare_path).read_bytes()[: STEPS // 2 * 16 * 64] + appended_text
        )
    runs = {
        "Shakespeare": {"data": {"train": shakespeare_path}},
        "WikiText": {"data": {"train": wikitext_path}},
        "WikiText in file order": {"data": {"train": wikitext_path, "shuffle": False}},
        "WikiText, one sequence a step": {"data": {"train": wikitext_path}, "batch": {"global_size": 1}},
        "A 9 : 1 mixture": {"data": {"train": [{"path": shakespeare_path, "weight": 9}, wikitext_path]}},
        "No warm-up, rate 0.02": {
            "data": {"train": shakespeare_path},
            "optimizer": {"lr": 0.02},
            "schedule": {"warmup_steps": 0},
        },
        "Muon": {"data": {"train": wikitext_path}, "optimizer": {"name": "muon"}},
        "bf16, attention dropout": {
            "data": {"train": shakespeare_path},
            "precision": "bf16",
            "model": {"overrides": {"attention_dropout": 0.1}},
        },
        "Shakespeare, then WikiText": {"data": {"train": f"{directory}/then-wiki.txt", "shuffle": False}},
        "Shakespeare, then Python": {"data": {"train": f"{directory}/then-code.txt", "shuffle": False}},
    }
    print("| Run | Events |\n|-|-|")
    for seed, (name, overrides) in enumerate(runs.items()):
        print(f"| {name} | {run_trial(directory, str(seed), seed=seed, **overrides)[1]} |", flush=True)


if __name__ == "__main__":
    benchmarks = {"cost": benchmark_overhead, "faults": benchmark_faults, "healthy": benchmark_healthy_runs}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=benchmarks)
    parser.add_argument("--data", type=Path, default=Path(__file__).resolve().parents[2] / "shared/data")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        benchmarks[arguments.what](Path(temporary_directory), arguments.data)
