"""Compares the memory model with recorded allocator events and with the trainer's buckets."""

import itertools

import planner_memory
import pytest
import tiny
from planner import planner_helpers

from fivefold.config import load_config
from fivefold.distributed.layout import choose_layout
from fivefold.models.common.lora import apply_lora_config
from fivefold.models.common.stacked_weight import collect_weights
from fivefold.models.families import parse_architecture
from fivefold.models.transformer import Transformer
from fivefold.planner.cluster import load_builtin_cluster
from fivefold.planner.parameter_counts import count_rank_parameters
from fivefold.planner.pipeline_model import get_stage_assignments
from fivefold.planner.workload import Workload
from fivefold.training.job import Job


def find_estimate_errors(tolerance, jobs):
    peaks = [max(rank.peak_bytes for rank in ranks) for ranks in planner_memory.profile_jobs(jobs)]
    errors = [planner_memory.estimate_job(job).peak_bytes / peak - 1 for job, peak in zip(jobs, peaks, strict=True)]
    return [
        f"{error:+.1%} {planner_memory.describe_job(job)}"
        for job, error in zip(jobs, errors, strict=True)
        if abs(error) > tolerance
    ]


def make_sized_job(hidden_size, zero, recompute):
    model = parse_architecture(
        planner_helpers.make_llama_config(2 + hidden_size // 64, hidden_size, 4, 2, 3 * hidden_size, 1000)
    )
    settings = {"model": {"source": "unused", "init": "random"}, "data": {"seq_len": 64}, "recompute": recompute}
    settings |= {"batch": {"global_size": 8, "micro_size": 2}, "parallel": {"dp": 2, "zero": zero}}
    config = load_config(settings | {"device": "cpu", "precision": "bf16", "compile": False})
    return Job(config, model, choose_layout(config, model, None))


def test_peaks_over_sizes_zero_stages_and_recomputation():
    """DeepSpeed's estimator omitted activations and logits, and was wrong by a factor of 40."""
    modes = itertools.cycle(["none", "selective", "full", "none", "full"])
    assert (
        find_estimate_errors(
            0.05, [make_sized_job(hidden_size, zero, next(modes)) for hidden_size in (32, 64, 96) for zero in range(4)]
        )
        == []
    )


@pytest.mark.slow
def test_peaks_under_lora():
    jobs = []
    for zero, recompute, lora in [
        (0, "none", "{rank: 8}"),
        (3, "none", "{dropout: 0.1}"),
        (2, "selective", "{targets: v_proj}"),
    ]:
        job = make_sized_job(96, zero, recompute)
        config = load_config(job.config, [f"model.lora={lora}"])
        jobs.append(Job(config, apply_lora_config(job.architecture, config.model), job.layout))
    assert find_estimate_errors(0.05, jobs) == []


@pytest.mark.parametrize("seeds", [range(2000, 2002), pytest.param(range(2002, 2030), marks=pytest.mark.slow)])
def test_peaks_of_random_mixes(seeds):
    jobs = [planner_memory.make_random_job(seed, small=True, max_world_size=2) for seed in seeds]
    assert find_estimate_errors(0.05, jobs) == []


@pytest.mark.slow
def test_peaks_of_every_size_stage_and_recomputation():
    combinations = itertools.product((64, 128, 256), range(4), ("none", "selective", "full"))
    assert find_estimate_errors(0.05, [make_sized_job(*combination) for combination in combinations]) == []


@pytest.mark.slow
def test_peaks_with_compiled_kernels():
    assert find_estimate_errors(0.05, [planner_memory.make_random_job(seed, True) for seed in range(1100, 1106)]) == []


@pytest.mark.parametrize("family", [*tiny.MODELS, *tiny.ENCODERS])
@pytest.mark.parametrize(("frozen", "lora"), [([], None), (["*.0.*"], None), ([], {"targets": "*"})])
def test_parameters_are_counted_as_the_model_has_them(family, frozen, lora):
    job = tiny.make_job(family, model={"freeze": frozen, "lora": lora})
    workload = Workload.from_config(job.config, job.architecture, load_builtin_cluster("cpu"), 1)
    state = count_rank_parameters(workload, 1, 1, get_stage_assignments(workload, job.layout)[0].stages)
    weights = collect_weights(
        Transformer(job.architecture, frozen)
    )  # a stacked weight with one trainable parameter has moments for all of its parameters
    for field_name, expected_weights in (
        ("total", weights),
        ("trainable", [weight for weight in weights if weight.is_trainable]),
    ):
        actual_count = getattr(state.dense, field_name) + getattr(state.experts, field_name)
        assert actual_count == pytest.approx(sum(weight.numel for weight in expected_weights), rel=0.015)
