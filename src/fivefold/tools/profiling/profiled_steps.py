"""Each rank's work for `profile`: one warmup step, the timed steps, and one step under PyTorch's profiler."""

import dataclasses
import os
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity

from fivefold.backends import state_io
from fivefold.data import IGNORE_INDEX, SequenceRows
from fivefold.distributed.process_group import DistributedContext, init_distributed_context
from fivefold.distributed.rank_info import RankInfo
from fivefold.models.cost import get_label_fraction
from fivefold.tools.profiling.memory_trace import get_allocated_bytes, read_memory_timeline
from fivefold.tools.profiling.phase_timer import PhaseTimer, TimedWaitContext
from fivefold.tools.profiling.profile_result import RankProfile
from fivefold.training.initial_weights import open_initial_weights
from fivefold.training.job import Job
from fivefold.training.worker import Worker


def measure(job: Job, rank_info: RankInfo, step_count: int, output_directory: Path) -> list[RankProfile]:
    """Return every rank's profile on rank 0, and an empty list on other ranks."""
    with init_distributed_context(rank_info, job.layout.world_size, job.config.device, job.layout.timeout_s) as context:
        return [] if context is None else profile_ranks(job, context, step_count, output_directory)


def profile_ranks(job: Job, context: DistributedContext, step_count: int, output_directory: Path) -> list[RankProfile]:
    local_profile = _profile_local_rank(job, context, step_count, output_directory)
    profiles = [local_profile] * job.layout.world_size
    is_main_process = context.rank_info.rank == 0
    if job.layout.world_size > 1:
        with context.wait_context:
            dist.gather_object(local_profile, profiles if is_main_process else None, 0)
    return profiles if is_main_process else []


def _profile_local_rank(job: Job, context: DistributedContext, step_count: int, output_directory: Path) -> RankProfile:
    config = job.config
    device = context.device
    timer = PhaseTimer(device)
    read_rows = job.open_training_data().read_rows if config.data.train else partial(make_random_rows, job)
    baseline_bytes = get_allocated_bytes(device)
    worker = Worker(job, dataclasses.replace(context, wait_context=TimedWaitContext(timer, context.wait_context)))
    backend = worker.backend
    backend.graphs = None  # a CUDA graph replay would bypass the instrumented methods
    state_io.load_weights(backend, open_initial_weights(job))
    for stage in backend.pipeline.stages.values():
        for method_name, phase in (("forward", "forward"), ("run_head", "head and loss"), ("backward", "backward")):
            timer.instrument_method(stage, method_name, phase)
    timer.instrument_method(backend.optimizer, "compute_squared_grad_norm", "optimizer")

    def run_step(step: int) -> tuple[dict[str, float], int]:
        timer.start()
        with timer.time_phase("data"):
            batch_size = config.batch.global_size
            batches = worker.build_micro_batches(read_rows, range(step * batch_size, (step + 1) * batch_size))
        metrics = backend.compute_gradients(batches)
        with timer.time_phase("optimizer"):
            if metrics.is_finite:  # with lr=0 the update does the same work, and the run cannot diverge
                backend.apply_update(0.0, metrics.grad_norm)
        return timer.get_phase_seconds(), metrics.token_count

    step_results = [run_step(step) for step in range(step_count + 1)]
    timed_results = step_results[-max(1, step_count) :]  # drops the warmup step, unless it is the only one
    timed_results.sort(key=lambda result: sum(result[0].values()))
    median_seconds, token_count = timed_results[(len(timed_results) - 1) // 2]

    backend.state.wait_for_parameters()
    initial_bytes = get_allocated_bytes(device) - baseline_bytes
    activities = [ProfilerActivity.CPU]
    if device.type == "cuda":
        activities.append(ProfilerActivity.CUDA)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # by default Kineto logs every start and stop
    with torch.profiler.profile(activities=activities, profile_memory=True, acc_events=False) as profiler:
        run_step(step_count + 1)
        backend.state.wait_for_parameters()  # a send that completes after the profiler stops writes to freed memory

    saves_trace = worker.mesh.stage_peers.index == 0  # ranks with the same stages run the same operations
    with tempfile.TemporaryDirectory() as temporary_directory:
        trace_directory = output_directory if saves_trace else temporary_directory
        trace_path = Path(trace_directory, f"trace-rank-{worker.mesh.rank}.json")
        profiler.export_chrome_trace(str(trace_path))
        timeline = read_memory_timeline(trace_path, device, initial_bytes)
    return RankProfile(
        rank=worker.mesh.rank,
        precision=worker.precision,
        micro_size=worker.micro_size,
        token_count=token_count,
        seconds=median_seconds,
        peak_bytes=timeline.peak,
        trace_path=str(trace_path) if saves_trace else None,
        memory_curve=timeline.curve if saves_trace else [],
        phases=timeline.phases if saves_trace else [],
    )


def make_random_rows(job: Job, sequence_indices: np.ndarray) -> SequenceRows:
    """Each row is one document, as the planner assumes, and has the task's fraction of labels."""
    row_count = len(sequence_indices)
    seq_len = job.config.data.seq_len
    rng = np.random.default_rng([job.config.seed, *sequence_indices[:1]])
    tokens, targets = rng.integers(job.architecture.vocab_size, size=(2, row_count, seq_len))
    label_fraction = get_label_fraction(job.architecture, job.config.data.mask_rate)
    targets[rng.random((row_count, seq_len)) >= label_fraction] = IGNORE_INDEX
    if job.architecture.head_type == "span":
        targets[:, 0] = 0  # no answer
    positions = np.tile(np.arange(seq_len), (row_count, 1))
    return SequenceRows(tokens, targets, positions, np.full(row_count, seq_len))
