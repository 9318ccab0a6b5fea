"""`fivefold sweep`: trains one run at several learning rates and model sizes. A second call resumes the sweep."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress

from pydantic_core import to_json

from fivefold.checkpoint.storage_path import CorruptCheckpointError, StoragePath
from fivefold.config import ConfigLike, RunConfig, load_config
from fivefold.distributed.rank_info import read_launcher_rank_info
from fivefold.models import cost
from fivefold.report.history import RunHistory, read_history
from fivefold.report.sweep_report import ModelSizeResult, SweepResult, Trial
from fivefold.training import api
from fivefold.training.job import Job
from fivefold.utils.errors import DivergedError, UserError, sanitize_exceptions
from fivefold.utils.logging_utils import get_logger
from fivefold.utils.redaction import redact_values

logger = get_logger(__name__)

DEFAULT_LEARNING_RATES = (3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1, 3e-1)
_RESULTS_FILE_NAME = "sweep.json"


@sanitize_exceptions()
def run_sweep(
    config: ConfigLike,
    learning_rates: Sequence[float] = DEFAULT_LEARNING_RATES,
    sizes: Sequence[str] = (),
    target: float | None = None,
) -> SweepResult:
    """Train each run in a subdirectory of `output`, and write the results to sweep.json in `output`.

    A size is a `model.source`, or keys of config.json as in "hidden_size=256,num_attention_heads=4". The largest
    attention logit is extrapolated to `target` parameters, by default ten times the largest size's.
    """
    base_config = load_config(load_config(config), ["monitor.enabled=true", "monitor.recover=false"])
    if base_config.output is None:
        raise UserError("output is not set: set it to a directory for the sweep's runs")
    if read_launcher_rank_info():
        raise UserError("a sweep starts its own ranks, on one machine: run it without torchrun or srun")
    numbers = (*learning_rates, 1 if target is None else target)
    if not learning_rates or not all(0 < number < math.inf for number in numbers):
        raise UserError("a sweep's learning rates, and the size to extrapolate to, must be numbers above 0")
    if target is not None and len(set(sizes)) < 3:
        raise UserError("extrapolating by a quadratic takes three sizes or more")
    output = StoragePath.from_url(base_config.output)
    _check_results_replaceable(output / _RESULTS_FILE_NAME)
    # Build every job first, so that an invalid size fails before any training.
    jobs = {size: Job.from_config(_build_size_config(base_config, size, output)) for size in sizes or [""]}
    if len({job.config.output for job in jobs.values()}) < len(jobs):
        raise UserError("two sizes would share an output directory: they differ only in punctuation")
    size_results = []
    for size, job in jobs.items():
        parameter_count = cost.count_parameters(job.architecture)
        trials = _run_trials(job.config, sorted(set(learning_rates)))
        size_results.append(ModelSizeResult(size or base_config.model.source, parameter_count, trials))
    max_parameter_count = max(size_result.parameter_count for size_result in size_results)
    result = SweepResult(size_results, target or 10 * max_parameter_count)
    (output / _RESULTS_FILE_NAME).write_atomically(
        to_json(redact_values(result.to_dict()), indent=2, inf_nan_mode="null")
    )
    return result


def _check_results_replaceable(file: StoragePath) -> None:
    if not file.exists():
        return
    with suppress(CorruptCheckpointError):
        if {"version", "sizes", "extrapolation"} <= file.read_json().keys():
            return
    raise UserError(f"{file} exists and does not hold a sweep's results. Move it, or choose another output")


def _build_size_config(base_config: RunConfig, size: str, output: StoragePath) -> RunConfig:
    if not size:
        return base_config
    directory_name = re.sub(r"[^\w.=,-]+|^\.+", "_", size)
    settings = base_config.model_dump() | {"output": str(output / directory_name)}
    if "=" in size:
        return load_config(settings, [f"model.overrides.{setting.strip()}" for setting in size.split(",")])
    return load_config(settings | {"model": base_config.model.model_dump() | {"source": size}})


def _run_trials(config: RunConfig, learning_rates: list[float]) -> list[Trial]:
    assert config.output is not None
    untrained_loss = api.evaluate(load_config(config, ["output=null"])).loss if config.data.validation else None
    trials = []
    for lr in learning_rates:
        directory = StoragePath.from_url(config.output) / f"lr-{lr}"
        logger.info(f"{directory}:")
        settings = config.model_dump()
        settings |= {"output": str(directory), "optimizer": settings["optimizer"] | {"lr": lr}}
        history = _train_to_completion(load_config(settings), directory)
        _, train_losses = history.metrics.get_column("loss")
        _, validation_losses = history.metrics.get_column("validation_loss")
        # The sum of a slice is 0 for an empty column, where indexing would raise.
        if untrained_loss is None:
            initial_loss = float(train_losses[:1].sum())
            final_loss = history.final_loss
        else:
            initial_loss = untrained_loss
            final_loss = float(validation_losses[-1:].sum())
        if not len(train_losses) or not math.isfinite(initial_loss):
            raise UserError(f"{directory} has no finite loss from before training, so there is nothing to compare with")
        if history.divergence_event or not math.isfinite(final_loss):
            final_loss = math.nan
        trials.append(Trial(lr, initial_loss, final_loss, history.max_attention_logit, str(directory)))
    return trials


def _train_to_completion(config: RunConfig, directory: StoragePath) -> RunHistory:
    history = read_history(directory)
    if history.divergence_event and history.config == redact_values(config.model_dump(mode="json")):
        logger.info(f"It diverged at step {history.divergence_event['step']}, and is not tried again.")
        return history
    with suppress(DivergedError):  # divergence is a valid result of a trial
        step = api.train(config).step
        if step < config.steps:
            raise UserError(f"the sweep was stopped at step {step} of {directory}. Run it again to resume")
    return read_history(directory)
