"""The Python API behind the commands. Each call validates its input before it imports torch or starts a rank."""

from collections.abc import Iterable

from fivefold.config import ConfigLike, load_config
from fivefold.training.callbacks.base import Callback, validate_callbacks
from fivefold.training.job import Job
from fivefold.training.results import EvaluationResult, TrainingResult
from fivefold.utils.errors import UserError, sanitize_exceptions


@sanitize_exceptions()
def train(config: ConfigLike, callbacks: Iterable[Callback] | None = None) -> TrainingResult:
    """Trains, or resumes the run in `output`. Starts local ranks if the layout needs them and no launcher has.

    Local ranks work on copies of `callbacks`. Rank 0's final `state_dict()` is then loaded into the originals.
    """
    user_callbacks = validate_callbacks(callbacks)
    job = Job.from_config(load_config(config))
    if job.config.output is None:
        raise UserError("output is not set: specify a directory for the run's checkpoints and metrics")
    job.open_training_data(progress=True)
    if job.config.data.validation:
        job.open_validation_data(progress=True)
    result: TrainingResult = job.launch("fivefold.training.trainer", "train", user_callbacks)
    if result.callback_states:
        from fivefold.training.callbacks.callback_list import load_callback_states  # imports torch

        load_callback_states(user_callbacks, result.callback_states)
    return result


@sanitize_exceptions()
def evaluate(config: ConfigLike) -> EvaluationResult:
    """Scores the newest checkpoint in `output`, else the model that a run would start from, on `data.validation`."""
    job = Job.from_config(load_config(config))
    job.open_validation_data(progress=True)
    return job.launch("fivefold.training.standalone_evaluation", "evaluate")
