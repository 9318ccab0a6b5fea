"""Compares the planner's predicted throughput with published measurements, and fits `aws-p5` to them.

    python benchmarks/planner_published.py DIRECTORY [--fit] [--hold-out]

DIRECTORY contains playbook_runs.csv, llm_foundry_runs.csv and torchtitan_runs.csv (sources: docs/planner.md).
"""

import argparse
import csv
import functools
import itertools
import statistics
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fivefold.config import RunConfig, load_config
from fivefold.distributed.layout import choose_layout
from fivefold.models.common.architecture import Architecture
from fivefold.models.families import parse_architecture
from fivefold.planner.cluster import SoftwareSpec, load_builtin_cluster
from fivefold.planner.estimates import Estimate
from fivefold.planner.workload import Candidate, Workload

# The fitted constants and their initial values. Those named in FRACTION_KEYS are constrained to (0, 1).
INITIAL_CONSTANTS = {
    "software.matmul": 0.68,
    "software.memory": 0.7,
    "software.network": 0.5,
    "software.logit_bytes": 12,
    "software.layer_us": 1500,
    "software.collective_us": 200,
    "software.pipeline_rank_us": 100,
    "software.overlap.tensor": 0.2,
    "software.overlap.zero0": 0.8,
    "software.straggler_ms": 300,
    "network.latency_us": 10,
    "network.stall_us": 300,
}
CROWDING = "software.crowding"
FRACTION_KEYS = ("matmul", "memory", "network", "tensor", "zero0")
LLAMA_31 = {"8b": (32, 4096, 32, 14336), "70b": (80, 8192, 64, 28672), "405b": (126, 16384, 128, 53248)}


class PublishedRun(NamedTuple):
    row: dict
    config: RunConfig
    architecture: Architecture
    candidate: Candidate
    measured: float


def make_published_run(
    row, model, seq_len, global_size, micro_size, recompute="none", precision="bf16", compile=True, **parallel
):
    settings = {"model": {"source": "unused"}, "data": {"seq_len": seq_len}, "parallel": parallel, "compile": compile}
    config = load_config(
        settings | {"batch": {"global_size": global_size, "micro_size": micro_size}, "recompute": recompute}
    )
    config = config.model_copy(update={"precision": precision})
    candidate = Candidate(choose_layout(config, model, None), micro_size, recompute)
    return PublishedRun(row, config, model, candidate, float(row["tok_s_gpu"]))


@functools.cache
def make_llama_architecture(
    num_layers, hidden_size, num_heads, num_kv_heads, intermediate_size, vocab_size, tied=False
):
    model_config = {
        "num_hidden_layers": num_layers,
        "hidden_size": hidden_size,
        "num_attention_heads": num_heads,
        "vocab_size": vocab_size,
    }
    model_config |= {
        "num_key_value_heads": num_kv_heads,
        "intermediate_size": intermediate_size,
        "tie_word_embeddings": bool(tied),
    }
    return parse_architecture(model_config | {"model_type": "llama"})


def read_csv_rows(path):
    with open(path, newline="") as file:
        return [
            {key: int(text) if text.isdigit() else text for key, text in row.items()} for row in csv.DictReader(file)
        ]


def read_playbook_runs(directory, includes_flagged=False):
    runs = []
    for row in read_csv_rows(directory / "playbook_runs.csv"):
        if row["status"] == "ok" and (includes_flagged or not row["flags"]):
            model = make_llama_architecture(
                *(row[key] for key in ("layers", "hidden", "heads", "kv_heads", "ffn", "vocab", "tied"))
            )
            parallel = {key: row[key] for key in ("dp", "tp", "pp", "zero")}
            runs.append(make_published_run(row, model, row["seq"], row["gbs_seqs"], row["mbs"], **parallel))
    return runs


def read_foundry_runs(directory):
    """MPT has GPT-2's blocks. FSDP's SHARD_GRAD_OP is ZeRO 2."""
    runs = defaultdict(list)
    for row in read_csv_rows(directory / "llm_foundry_runs.csv"):
        model_config = {
            "n_embd": row["hidden"],
            "n_head": row["heads"],
            "n_layer": row["layers"],
            "n_positions": row["seq"],
        }
        model_config |= dict.fromkeys(["embd_pdrop", "attn_pdrop", "resid_pdrop"], 0.0)
        model = parse_architecture(model_config | {"model_type": "gpt2", "vocab_size": row["vocab"]})
        options = {"recompute": "full" if row["act_ckpt"] == "True" else "none", "dp": row["gpus"]}
        options |= {"zero": 3 if row["sharding"] == "FULL_SHARD" else 2}
        options |= {"precision": "fp8" if "FP8" in row["section"] else "bf16"}
        cluster = {"h100_80gb": "h100", "a100_80gb": "a100", "a100_40gb": "a100-40gb"}[row["gpu"]]
        runs[cluster].append(make_published_run(row, model, row["seq"], row["gbs_seqs"], row["mbs"], **options))
    return runs


def read_torchtitan_runs(directory):
    """A pipeline's micro-batches are assumed to be one sequence each."""
    runs = []
    for row in read_csv_rows(directory / "torchtitan_runs.csv"):
        num_layers, hidden_size, num_heads, intermediate_size = LLAMA_31[row["model"].split("-")[1]]
        options = {"dp": row["fsdp"], "tp": row["tp"], "pp": row["pp"], "cp": row["cp"]}
        options |= {"zero": 3 if row["pp"] == 1 else 1, "recompute": row["recompute"], "compile": bool(row["compile"])}
        options |= {"schedule": "interleaved" if "interleaved" in row["pp_schedule"] else "1f1b"}
        options |= {"precision": "fp8" if row["float8"] else "bf16"}
        micro_size, global_size = row["local_batch"] if row["pp"] == 1 else 1, row["local_batch"] * row["fsdp"]
        runs.append(
            make_published_run(
                row,
                make_llama_architecture(num_layers, hidden_size, num_heads, 8, intermediate_size, 128256),
                row["seq"],
                global_size,
                micro_size,
                **options,
            )
        )
    return runs


def iterate_estimates(runs, cluster):
    workloads = {}
    for run in runs:
        config, world_size = run.config, run.candidate.layout.world_size
        key = (
            id(run.architecture),
            world_size,
            config.data.seq_len,
            config.batch.global_size,
            config.precision,
            config.compile,
        )
        workload = workloads.get(key) or workloads.setdefault(
            key, Workload.from_config(config, run.architecture, cluster, world_size)
        )
        estimate = Estimate.from_candidate(workload, run.candidate, run.row.get("peak"))
        run.row["peak"] = estimate.memory  # cached: independent of the fitted constants
        yield estimate


def predict_speeds(runs, cluster):
    return np.array([estimate.tokens_per_s_per_device for estimate in iterate_estimates(runs, cluster)])


def compute_relative_errors(runs, speeds):
    return np.abs(speeds / [run.measured for run in runs] - 1)


def select_intra_node_runs(runs):
    return np.array([run.row["pp"] == 1 and run.row["tp"] <= 8 for run in runs])


def get_group_key(run):
    return run.row["model_b"], run.row["nodes"]


def score_top_picks(runs, speeds):
    """For each model and number of nodes: the measured speed of the predicted best, over the best measured."""
    groups = defaultdict(list)
    for run, speed in zip(runs, speeds, strict=True):
        groups[get_group_key(run)].append((speed, run.measured))
    return {
        key: max(pairs, key=lambda pair: pair[0])[1] / max(measured for _, measured in pairs)
        for key, pairs in groups.items()
    }


def get_data_sheet_cluster(name):
    """For other trainers' runs. The efficiencies of `h100` are calibrated on fivefold's own kernels."""
    cluster = load_builtin_cluster(name)
    return cluster.model_copy(update={"software": SoftwareSpec()}) if name == "h100" else cluster


def build_cluster(constants):
    overrides = {}
    for dotted_key, value in constants.items():
        *section_names, key = dotted_key.split(".")
        functools.reduce(lambda section, section_name: section.setdefault(section_name, {}), section_names, overrides)[
            key
        ] = float(value)
    return load_builtin_cluster("aws-p5").apply_overrides(overrides)


def fit_constants(runs, rounds=9):
    """Gauss-Newton on log ratios, with Cauchy weights, since a stalled run is an outlier.

    Each run is also weighted by its throughput relative to its group's best: a plan must rank the fastest correctly.
    """
    is_fraction, initial_values = (
        np.array([key.endswith(FRACTION_KEYS) for key in INITIAL_CONSTANTS]),
        np.array(list(INITIAL_CONSTANTS.values()), float),
    )
    measured, best_speeds = np.log([run.measured for run in runs]), defaultdict(float)
    for run in runs:
        best_speeds[get_group_key(run)] = max(best_speeds[get_group_key(run)], run.measured)
    relevance = np.array([run.measured / best_speeds[get_group_key(run)] for run in runs])

    def decode_constants(x):
        return dict(zip(INITIAL_CONSTANTS, np.where(is_fraction, 1 / (1 + np.exp(-x)), np.exp(x)), strict=True)) | {
            CROWDING: 0
        }

    def compute_residuals(x):
        return np.log(predict_speeds(runs, build_cluster(decode_constants(x)))) - measured

    x = initial_x = np.log(initial_values / np.where(is_fraction, 1 - initial_values, 1))
    for iteration in range(rounds):
        residuals = compute_residuals(x)
        jacobian = np.stack([(compute_residuals(x + step) - residuals) / 0.01 for step in 0.01 * np.eye(len(x))], 1)
        weights = relevance / (1 + (residuals / max(0.05, 0.5**iteration)) ** 2)
        # Weak L2 regularization towards the initial values determines constants that the data barely constrains.
        normal_matrix = jacobian.T @ (weights[:, None] * jacobian) + 0.01 * np.eye(len(x))
        x = x - np.clip(
            np.linalg.solve(normal_matrix, jacobian.T @ (weights * residuals) + 0.01 * (x - initial_x)), -0.5, 0.5
        )
    return decode_constants(x) | fit_crowding(runs, decode_constants(x))


def fit_crowding(runs, constants):
    """Only some runs near the memory limit stall, so this fits their mean by least squares, without Cauchy weights."""
    cluster = build_cluster(constants)
    run_estimates = zip(runs, iterate_estimates(runs, cluster), strict=True)
    high_memory_runs = [run for run, estimate in run_estimates if estimate.peak_bytes > estimate.capacity_bytes / 2]

    def compute_loss(crowding_constants):
        speeds = predict_speeds(high_memory_runs, build_cluster(constants | crowding_constants))
        return np.square(np.log(speeds / [run.measured for run in high_memory_runs])).sum()

    grid = itertools.product(np.arange(0.6, 0.81, 0.02), np.arange(0.25, 2.1, 0.25))
    return min(({"software.crowded": threshold, CROWDING: cost} for threshold, cost in grid), key=compute_loss)


def predict_held_out_speeds(runs):
    """Each model's speeds from constants fitted to the other models' rows."""
    sizes, speeds = np.array([run.row["model_b"] for run in runs]), np.zeros(len(runs))
    for size in sorted(set(sizes)):
        held_out_runs, training_runs = (
            [run for run in runs if (run.row["model_b"] == size) == is_held_out] for is_held_out in (True, False)
        )
        speeds[sizes == size] = predict_speeds(held_out_runs, build_cluster(fit_constants(training_runs)))
    return speeds


def print_report(title, runs, speeds):
    picks, relative_errors = score_top_picks(runs, speeds), compute_relative_errors(runs, speeds)
    print(f"{title}: the top pick reaches {statistics.mean(picks.values()):.1%} of the best, over {len(picks)} groups")
    print("  " + ", ".join(f"{size}B on {nodes}: {fraction:.0%}" for (size, nodes), fraction in sorted(picks.items())))
    is_intra_node = select_intra_node_runs(runs)
    print(
        f"  median error {np.median(relative_errors[is_intra_node]):.1%} "
        f"on the {is_intra_node.sum()} rows with pp=1 and tp<=8,",
        end=" ",
    )
    print(f"{np.median(relative_errors):.1%} on all {len(runs)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--fit", action="store_true", help="print the constants that fit all the Playbook's rows")
    parser.add_argument("--hold-out", action="store_true", help="score each model size on a fit to the others")
    arguments = parser.parse_args()
    runs = read_playbook_runs(arguments.directory)
    print_report("Playbook, aws-p5 as shipped", runs, predict_speeds(runs, load_builtin_cluster("aws-p5")))
    if arguments.fit:
        constants = fit_constants(runs)
        print(*(f"{key}: {value:.3g}" for key, value in constants.items()), sep="\n")
        print_report("Playbook, these constants", runs, predict_speeds(runs, build_cluster(constants)))
    if arguments.hold_out:
        print_report("Playbook, each size held out", runs, predict_held_out_speeds(runs))
    tables = [
        (f"llm-foundry, {name}", table_runs, name)
        for name, table_runs in read_foundry_runs(arguments.directory).items()
    ]
    for title, table_runs, name in [*tables, ("torchtitan, h100", read_torchtitan_runs(arguments.directory), "h100")]:
        speeds = predict_speeds(table_runs, get_data_sheet_cluster(name))
        relative_errors, ratio = (
            compute_relative_errors(table_runs, speeds),
            np.median(speeds / [run.measured for run in table_runs]),
        )
        print(
            f"{title}: {len(table_runs)} rows, median error {np.median(relative_errors):.1%}, "
            f"worst {relative_errors.max():.0%},",
            end=" ",
        )
        print(f"median predicted / measured {ratio:.2f}")


if __name__ == "__main__":
    main()
