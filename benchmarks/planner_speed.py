"""Times a large plan, and measures the top-ranked layout against the others on this machine with two ranks.

python benchmarks/planner_speed.py MODEL_DIRECTORY [--rounds 3] [KEY=VALUE...]
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from fivefold import planner
from fivefold.config import load_config
from fivefold.distributed.launch import launch_local_ranks
from fivefold.planner.local_cluster import load_local_cluster
from fivefold.training.job import Job
from fivefold.utils.allocator import retain_freed_memory

LLAMA_405B = {"model_type": "llama", "vocab_size": 128256, "hidden_size": 16384, "intermediate_size": 53248}
LLAMA_405B |= {"num_hidden_layers": 126, "num_attention_heads": 128, "num_key_value_heads": 8}


def time_large_plan(cluster):
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "config.json").write_text(json.dumps(LLAMA_405B))
        run_config = {"model": {"source": directory}, "data": {"seq_len": 8192}, "batch": {"global_size": 2048}}
        Path(directory, "run.yaml").write_text(json.dumps(run_config))
        command = [sys.executable, "-m", "fivefold", "plan", f"{directory}/run.yaml", "--cluster", cluster]
        start = time.perf_counter()
        subprocess.run([*command, "--devices", "16384"], check=True, capture_output=True)
    print(f"Llama 3.1 405B on 16,384 devices of {cluster}: {time.perf_counter() - start:.2f} s, whole process")


def _time_steps(jobs, round_count, rank_info):
    """Returns each job's median step time. The jobs are interleaved, so that system load affects all equally."""
    from fivefold.backends import state_io
    from fivefold.distributed.process_group import init_distributed_context
    from fivefold.tools.profiling.profiled_steps import make_random_rows
    from fivefold.training.worker import Worker

    with retain_freed_memory(), init_distributed_context(rank_info, 2, "cpu", 600) as distributed_context:
        workers, seconds = [Worker(job, distributed_context) for job in jobs], [[] for _ in jobs]
        for worker in workers:
            state_io.load_weights(worker.backend, None)
        for _ in range(round_count + 1):
            for worker, step_times in zip(workers, seconds, strict=True):
                start, engine = time.perf_counter(), worker.backend
                batches = worker.build_micro_batches(
                    partial(make_random_rows, worker.job), range(worker.job.config.batch.global_size)
                )
                engine.apply_update(1e-4, engine.compute_gradients(batches).grad_norm)
                engine.state.wait_for_parameters()
                step_times.append(time.perf_counter() - start)
    return [statistics.median(step_times[1:]) for step_times in seconds]


def main():
    from planner_speed import _time_steps  # ranks cannot import it from __main__

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for cluster in ("aws-p5", "h100"):
        time_large_plan(cluster)

    settings = {"model": {"source": arguments.model, "init": "random"}, "device": "cpu"}
    config = load_config(settings | {"data": {"seq_len": 512}, "batch": {"global_size": 8}}, arguments.overrides)
    layouts = planner.plan_layouts(config, load_local_cluster("cpu", remeasure=True), 2).layouts
    jobs = [Job.from_config(load_config(config, estimate.overrides)) for estimate in layouts]
    seconds = launch_local_ranks(
        partial(_time_steps, jobs, arguments.rounds), 2, preload=("fivefold.tools.profiling.profiled_steps",)
    )
    print("predicted s  measured s  layout")
    for estimate, measured in zip(layouts, seconds, strict=True):
        print(f"{estimate.step_s:11.3f}  {measured:10.3f}  {estimate.candidate}")
    print(f"The top pick has {min(seconds) / seconds[0]:.1%} of the best measured speed.")


if __name__ == "__main__":
    main()
