"""Compares predicted and measured peak tensor memory over random combinations of model, layout and recomputation.

    python benchmarks/planner_memory.py [--seeds 1000 1060] [--compile]

The memory model was written against seeds below 1000.
"""

import argparse
import random
import tempfile
from functools import partial
from pathlib import Path

import torch

from fivefold.config import load_config
from fivefold.distributed.launch import launch_local_ranks
from fivefold.distributed.layout import choose_layout
from fivefold.kernels.matmul import cpu_supports_matmul
from fivefold.models.families import parse_architecture
from fivefold.models.families.encoder import attach_task_head
from fivefold.planner import Estimate
from fivefold.planner.cluster import load_builtin_cluster
from fivefold.planner.workload import Candidate, Workload
from fivefold.training.job import Job
from fivefold.utils.errors import UserError

FAMILIES = ["llama", "llama", "mistral", "qwen3", "gpt2", "mixtral", "qwen3_moe", "bert", "bert", "megatron-bert"]
SCHEDULES = ["1f1b", "1f1b", "afab", "interleaved", "zero_bubble", "dualpipev"]


def make_random_model(rng, small):
    family, hidden_size = rng.choice(FAMILIES), rng.choice([64, 128] if small else [128, 192, 256, 384])
    model_config = {"model_type": family, "hidden_size": hidden_size, "num_hidden_layers": rng.randint(2, 6)}
    model_config |= {"vocab_size": rng.choice([512, 2000] if small else [512, 4000, 16000])}
    model_config |= {"num_attention_heads": rng.choice([4, 8]), "tie_word_embeddings": rng.random() < 0.5}
    if "bert" in family:
        task = rng.choice(["masked_lm", "masked_lm", "question_answering"])
        return task, attach_task_head(
            parse_architecture(model_config | {"intermediate_size": 4 * hidden_size, "tie_word_embeddings": True}), task
        )
    if family != "gpt2":
        model_config |= {
            "num_key_value_heads": rng.choice([1, 2, 4]),
            "intermediate_size": hidden_size * rng.choice([2, 3, 4]),
        }
        model_config |= {"head_dim": hidden_size // model_config["num_attention_heads"], "sliding_window": None}
    model_config |= {"sliding_window": 96} if family == "mistral" else {}
    model_config |= {"num_local_experts": 4, "num_experts_per_tok": 2} if family in ("mixtral", "qwen3_moe") else {}
    model_config |= {"moe_intermediate_size": hidden_size} if family == "qwen3_moe" else {}
    return "causal_lm", parse_architecture(model_config)


def make_random_job(seed, compiled=False, small=False, max_world_size=4):
    rng = random.Random(seed)
    world_size = min(max_world_size, rng.choice([1, 2, 2, 2, 4]))
    while True:
        task, model = make_random_model(rng, small)
        parallel = {axis: rng.choice([1, 1, 2, 4]) for axis in ("dp", "tp", "pp", "cp")}
        parallel |= {"zero": rng.randrange(4), "ep": rng.choice([1, 2]) if model.moe else 1}
        parallel |= {"schedule": rng.choice(SCHEDULES), "context": rng.choice(["ring", "ulysses"])}
        parallel |= {"sequence_parallel": rng.random() < 0.8}
        micro_size = rng.choice([1, 2, 4])
        settings = {
            "task": task,
            "model": {"source": "unused", "init": "random"},
            "data": {"seq_len": rng.choice([64, 128] if small else [128, 256, 512])},
            "batch": {"global_size": micro_size * parallel["dp"] * rng.choice([1, 2, 4]), "micro_size": micro_size},
            "optimizer": {"name": rng.choice(["adamw"] * 5 + ["lamb", "muon", "sgd"])},
            "precision": rng.choice(["fp32", "bf16"]),
            "recompute": rng.choice(["none", "none", "selective", "full"]),
        }
        config = load_config(settings | {"parallel": parallel, "device": "cpu", "compile": compiled})
        try:
            layout = choose_layout(config, model, world_size)
        except UserError:
            continue
        return Job(config, model, layout)


def get_cpu_cluster():
    """The built-in CPU cluster, without bf16 instructions if this machine has none."""
    cluster = load_builtin_cluster("cpu")
    if cpu_supports_matmul(torch.bfloat16):
        return cluster
    device = cluster.device.model_copy(update={"tflops": {"fp32": cluster.device.tflops["fp32"]}})
    return cluster.model_copy(update={"device": device})


def estimate_job(job):
    workload = Workload.from_config(job.config, job.architecture, get_cpu_cluster(), job.layout.world_size)
    return Estimate.from_candidate(workload, Candidate(job.layout, job.config.batch.micro_size, job.config.recompute))


def _profile_on_rank(jobs, rank_info):
    from fivefold.distributed.process_group import init_distributed_context
    from fivefold.tools.profiling.profiled_steps import profile_ranks

    with (
        init_distributed_context(rank_info, rank_info.world_size, "cpu", 600) as distributed_context,
        tempfile.TemporaryDirectory() as directory,
    ):
        return [profile_ranks(job, distributed_context, 0, Path(directory)) for job in jobs]


def profile_jobs(jobs):
    """Returns each job's rank profiles, as in `fivefold profile`. Jobs with the same world size share processes."""
    from planner_memory import _profile_on_rank  # ranks cannot import it from __main__

    profiles_by_index = {}
    for world_size in sorted({job.layout.world_size for job in jobs}):
        job_indices = [index for index, job in enumerate(jobs) if job.layout.world_size == world_size]
        rank_function = partial(_profile_on_rank, [jobs[index] for index in job_indices])
        profiles_by_index |= zip(
            job_indices,
            launch_local_ranks(rank_function, world_size, preload=("fivefold.tools.profiling.profiled_steps",)),
            strict=True,
        )
    return [profiles_by_index[index] for index in range(len(jobs))]


def describe_job(job):
    model, config = job.architecture, job.config
    return (
        f"{model.hf_config['model_type']} {model.num_layers} x {model.hidden_size}, "
        f"vocabulary {model.vocab_size}, {config.precision}, "
        f"{config.optimizer.name}, {config.batch.global_size} x {config.data.seq_len}, {estimate_job(job).candidate}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=(1000, 1060), metavar=("FIRST", "STOP"))
    parser.add_argument("--compile", action="store_true")
    arguments = parser.parse_args()
    jobs, errors = [make_random_job(seed, arguments.compile) for seed in range(*arguments.seeds)], []
    for job, rank_profiles in zip(jobs, profile_jobs(jobs), strict=True):
        peak_bytes = max(profile.peak_bytes for profile in rank_profiles)
        errors.append(abs(error := estimate_job(job).peak_bytes / peak_bytes - 1))
        print(f"{error:+6.1%} of {peak_bytes / 2**20:6.1f} MiB  {describe_job(job)}")
    errors.sort()
    accurate_count = sum(error <= 0.05 for error in errors)
    print(f"{accurate_count} of {len(errors)} within 5%; median {errors[len(errors) // 2]:.1%}, worst {errors[-1]:.1%}")


if __name__ == "__main__":
    main()
