"""Training speed and peak memory of fivefold and its peers on the same rows.

    python benchmarks/train.py [SUITE...] [--apart] [--without TEXT...]

Each implementation runs in a separate process, interleaved step by step. fivefold runs as `fivefold train` with default
settings. The reported time is the median step time after the warm-up.
"""

import argparse
import json
import math
import os
import random
import statistics
import sys
import tempfile
from pathlib import Path

from interleaved_timing import TIME_SLICE_S, BenchmarkProcess, run_interleaved
from workloads import SUITES

WARMUP_STEPS = 2


def write_rows(path, case):
    """Writes random token ids, so that no implementation has to tokenize. Returns the token count per step."""
    rng, batch_size, seq_len = (
        random.Random(0),
        case.run_config["batch"]["global_size"],
        case.run_config["data"]["seq_len"],
    )
    lengths = [rng.randint(seq_len // 4, seq_len) if case.is_ragged else seq_len for _ in range(batch_size)]
    with path.open("w") as file:
        for row_length in lengths * (WARMUP_STEPS + case.steps):
            row = {"input_ids": [rng.randrange(1000, 8000) for _ in range(row_length)]}
            if case.run_config.get("task") == "masked_lm":
                row["labels"] = [token if rng.random() < 0.15 else -100 for token in row["input_ids"]]
            file.write(json.dumps(row) + "\n")
    return sum(lengths)


def create_process(name, run_config, directory):
    directory, env = (
        Path(tempfile.mkdtemp(dir=directory)),
        os.environ | {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo"},
    )
    config_path, parallel = directory / "order.json", run_config.get("parallel", {})
    if name.startswith("fivefold") and "deepspeed" not in name:
        batch = {"global_size": run_config["batch"]["global_size"]}  # batch.micro_size applies only to the peers
        config_path.write_text(json.dumps(run_config | {"output": str(directory), "batch": batch}))
        return BenchmarkProcess(
            directory, [([sys.executable, "-m", "fivefold", "train", config_path, *name.split()[1:]], env)]
        )
    config_path.write_text(json.dumps({"peer": name, "run": run_config, "out": str(directory / "metrics.jsonl")}))
    world_size = math.prod(parallel.get(axis, 1) for axis in ("dp", "tp", "pp"))
    command = [sys.executable, Path(__file__).with_name("peers.py"), config_path]
    if "deepspeed" not in name.lower():
        return BenchmarkProcess(directory, [(command, env)])
    env |= {"WORLD_SIZE": str(world_size), "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // world_size))}
    env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), env["PATH"]])  # DeepSpeed needs ninja
    return BenchmarkProcess(
        directory, [(command, env | {"RANK": str(rank), "LOCAL_RANK": str(rank)}) for rank in range(world_size)]
    )


def compare_implementations(case, is_sequential, excluded_names):
    with tempfile.TemporaryDirectory() as directory:
        token_count = write_rows(Path(directory, "rows.jsonl"), case)
        data = {"train": f"{directory}/rows.jsonl", "packing": False, "shuffle": False, "cache_dir": directory}
        run_config = case.run_config | {"data": case.run_config["data"] | data, "steps": WARMUP_STEPS + case.steps}
        if isinstance(run_config["model"]["source"], dict):
            Path(directory, "config.json").write_text(json.dumps(run_config["model"]["source"]))
            run_config["model"] = run_config["model"] | {"source": directory}
        entries = [
            (name, parallel)
            for name, parallel in case.implementations
            if not any(excluded in name for excluded in excluded_names)
        ]
        processes = [create_process(name, run_config | {"parallel": parallel}, directory) for name, parallel in entries]
        run_interleaved(processes, run_config["steps"], math.inf if is_sequential else TIME_SLICE_S)
        last_metrics = json.loads(processes[0].metrics_path.read_text().splitlines()[-1])
    results = [(statistics.median(process.step_seconds[WARMUP_STEPS:]), process.peak_bytes) for process in processes]
    (first_seconds, first_bytes), ideal_seconds = results[0], last_metrics.get("mfu", 0) * last_metrics.get("step_s", 0)
    print(f"\n{case.title}\n\n| | tokens/s | first row is | peak MB | first row has | of matrix rate |\n|-|-|-|-|-|-|")
    for (name, parallel), (seconds, peak) in zip(entries, results, strict=True):
        label = " ".join([name, *(f"{key}={value}" for key, value in parallel.items())])
        utilization = f"{ideal_seconds / seconds:.0%}" if ideal_seconds else ""
        print(
            f"| {label} | {token_count / seconds:,.0f} | {seconds / first_seconds:.2f}x | {peak / 1e6:,.0f} "
            f"| {first_bytes / peak:.2f}x | {utilization} |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="*", default=["llama-40m"], metavar="SUITE", help=", ".join(SUITES))
    parser.add_argument("--apart", action="store_true", help="run sequentially, if only one fits in memory")
    parser.add_argument("--without", nargs="*", default=[], help="skip implementations whose names contain these")
    parser.add_argument("--only", default="", help="run only the cases whose title contains this")
    arguments = parser.parse_args()
    for case in (case for suite in arguments.suites for case in SUITES[suite] if arguments.only in case.title):
        compare_implementations(case, arguments.apart, arguments.without)
