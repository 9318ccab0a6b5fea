"""The planner's `h100` against steps that were measured on one H100.

    python benchmarks/planner_h100.py

They were measured with version 0.1.0, so the comparison gives the cluster that version's host time, casts and passes
over memory. The last column is the shipped cluster's prediction, for today's kernels.
"""

import tempfile
from pathlib import Path

from gpu_workloads import WORKLOADS

from fivefold.config import load_config
from fivefold.distributed.layout import choose_layout
from fivefold.models.model_source import read_architecture
from fivefold.planner import Estimate
from fivefold.planner.cluster import load_builtin_cluster
from fivefold.planner.workload import Candidate, Workload

MEASURED_STEP_MS = {
    ("qwen3-0.6b", "bf16"): 108.9,
    ("gpt2", "bf16"): 285.3,
    ("bert-128", "bf16"): 174.5,
    ("bert-512", "bf16"): 190.0,
    ("moe", "bf16"): 171.8,
    ("llama-1b3", "bf16"): 1108.7,
    ("llama-1b3", "fp8"): 1086.2,
    ("qwen2.5-1.5b", "bf16"): 2403.8,
    ("qwen2.5-1.5b", "fp8"): 2477.9,
    ("llama-8b-6l", "bf16"): 710.7,
    ("llama-8b-6l", "fp8"): 656.6,
    ("llama-8b-lora", "bf16"): 1090.7,
}
MEASURED_SOFTWARE = {
    "memory": 0.72,
    "logit_bytes": 6,
    "fp8_cast_bytes": 9,
    "fp8_head_backward": False,
    "layer_us": 3300,
    "graph_layer_us": None,
}


def get_measured_cluster():
    return load_builtin_cluster("h100").apply_overrides({"software": MEASURED_SOFTWARE})


def estimate_step(workload_name, precision, cluster):
    workload = WORKLOADS[workload_name]
    with tempfile.TemporaryDirectory() as directory:
        workload.write_model(Path(directory))
        settings = workload.make_run_config(directory, Path(directory, "rows.jsonl"), "cuda")
        config = load_config(settings | {"precision": precision})
        model = read_architecture(config.model, config.task)
    candidate = Candidate(choose_layout(config, model, None), workload.micro_size, config.recompute)
    return Estimate.from_candidate(Workload.from_config(config, model, cluster, 1), candidate)


if __name__ == "__main__":
    print("| Workload | Measured, ms | Planner, ms | Error | Planner for today's kernels, ms |\n" + "|---" * 5 + "|")
    for case, measured_ms in MEASURED_STEP_MS.items():
        predicted_ms = 1e3 * estimate_step(*case, get_measured_cluster()).step_s
        current_ms = 1e3 * estimate_step(*case, load_builtin_cluster("h100")).step_s
        error = predicted_ms / measured_ms - 1
        print(f"| {', '.join(case)} | {measured_ms:,.0f} | {predicted_ms:,.0f} | {error:+.1%} | {current_ms:,.0f} |")
