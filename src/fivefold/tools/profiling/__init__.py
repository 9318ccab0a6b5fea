"""`fivefold profile`: measures a few steps of a run, and compares them with the planner's prediction."""

import os
import warnings
from dataclasses import replace
from pathlib import Path

from fivefold.config import ConfigLike, load_config
from fivefold.planner import Estimate
from fivefold.planner.local_cluster import load_local_cluster
from fivefold.planner.workload import Candidate, Workload
from fivefold.tools.profiling.profile_result import ProfileResult, RankProfile
from fivefold.training import auto_sizing
from fivefold.training.job import Job
from fivefold.utils.errors import UserError

__all__ = ["ProfileResult", "profile_run"]


def profile_run(config: ConfigLike, steps: int = 3, out: str | os.PathLike[str] | None = None) -> ProfileResult | None:
    """Without `data.train`, the tokens are random. Under a launcher, only rank 0 gets the result."""
    from fivefold.distributed.rank_info import read_launcher_rank_info

    job = Job.from_config(load_config(config))
    rank_info = read_launcher_rank_info()
    if job.config.device == "xla":
        raise UserError("device: xla does not support fivefold profile, as its step is one program. Use JAX's profiler")
    output = job.config.output
    has_local_output = output and "://" not in output
    default_directory = Path(str(output), "profile") if has_local_output else Path("profile")
    output_directory = Path(out or default_directory).expanduser()
    page_path = output_directory / "profile.html"
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        page_path.touch()
    except OSError as error:
        raise UserError(
            f"cannot write to {output_directory}: {error.strerror}. Pass another directory with --out"
        ) from None
    if job.config.data.train:
        job.open_training_data(progress=True)
    profiles: list[RankProfile] = job.launch(
        "fivefold.tools.profiling.profiled_steps", "measure", steps, output_directory
    )
    if not profiles:
        return None
    if rank_info:  # other ranks may still be using the launcher's devices, so the devices are not benchmarked
        cluster = auto_sizing.describe_local_cluster(job.config, rank_info.local_world_size)
    else:
        cluster = load_local_cluster(job.config.device)
    workload = Workload(job.config, job.architecture, cluster, job.layout.world_size, profiles[0].precision)
    predicted = Estimate.from_candidate(workload, Candidate(job.layout, profiles[0].micro_size, job.config.recompute))
    result = ProfileResult(profiles, predicted, str(page_path))
    try:
        result.write_page()
    except ModuleNotFoundError as error:  # a GPU host's own Python may lack plotly, and the measurements do not need it
        warnings.warn(f"profile.html was not written, since {error.name} is not installed.", stacklevel=2)
        page_path.unlink()
        return replace(result, page_path=None)
    return result
