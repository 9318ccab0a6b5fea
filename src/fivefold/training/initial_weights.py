"""Opens the checkpoint that supplies a new run's initial weights."""

from fivefold.checkpoint import Checkpoint, open_checkpoint
from fivefold.models.model_source import resolve_pretrained_directory
from fivefold.training.job import Job


def open_initial_weights(job: Job) -> Checkpoint | None:
    """Returns None if the weights are initialized randomly from the seed."""
    if job.config.checkpoint.init_from:
        return open_checkpoint(job.config.checkpoint.init_from)
    if job.config.model.init == "pretrained":
        return open_checkpoint(str(resolve_pretrained_directory(job.config.model.source)))
    return None
