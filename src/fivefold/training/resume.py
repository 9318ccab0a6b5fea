"""Finds where a run begins: at its own newest checkpoint, at `checkpoint.init_from`, or at step 0."""

from dataclasses import dataclass, field
from typing import Any

from fivefold.backends import state_io
from fivefold.checkpoint import Checkpoint, CheckpointStore, TensorShard
from fivefold.checkpoint.formats import hf
from fivefold.checkpoint.run_directory import find_run_directory
from fivefold.checkpoint.storage_path import StoragePath
from fivefold.config import load_config
from fivefold.distributed.process_group import DistributedContext
from fivefold.optim.loss_scaler import LOSS_SCALE_SCHEMA, LossScaler
from fivefold.optim.lr_schedule import get_learning_rate
from fivefold.training import experiment
from fivefold.training.checkpoint_resolution import open_subdirectory, resolve_checkpoint
from fivefold.training.initial_weights import open_initial_weights
from fivefold.training.job import Job
from fivefold.training.source_checkpoint import match_stored_run, match_weight_tying, read_source_state
from fivefold.training.worker import Worker, create_worker
from fivefold.utils.errors import UserError
from fivefold.utils.redaction import redact_values


@dataclass
class ResumeState:
    worker: Worker
    step: int
    initial_step: int
    """The step that the run first started from."""
    experiment: dict[str, Any]
    """The experiment, to be stored with each checkpoint."""
    assets: dict[str, bytes]
    """Files that came with the weights, such as generation_config.json."""
    trainer_state: dict[str, Any] = field(default_factory=dict)
    """The trainer's state in the checkpoint that is resumed."""
    events: list[str] = field(default_factory=list)
    """The messages to log as `resume` events."""
    init_from: dict[str, Any] = field(default_factory=dict)
    """Stored with each checkpoint: the `subdirectory` that checkpoint.init_from resolved to, and the `rollbacks` of
    the runs before this one, which determine the data position."""
    extra_shards: list[TensorShard] = field(default_factory=list)
    """Tensors of the source that the model does not use, which each checkpoint carries for the export."""

    def open_initial_checkpoint(self) -> Checkpoint | None:
        """The run's starting weights; None for the seed. Raises if they have been removed or replaced since."""
        job = self.worker.job
        path = job.config.checkpoint.init_from
        checkpoint = open_subdirectory(path, self._find_subdirectory(path)) if path else open_initial_weights(job)
        if checkpoint is None:
            return None
        has_same_step = not path or checkpoint.metadata.step == self.initial_step
        if not has_same_step or experiment.add_initial_weights_hash(self.experiment, checkpoint) != self.experiment:
            raise UserError(f"{checkpoint.path} no longer holds the weights that this run started from")
        return checkpoint

    def _find_subdirectory(self, path: str) -> str:
        location = StoragePath.from_url(path)
        if output := find_run_directory(location):
            return f"step-{self.initial_step}" if output != location else f"checkpoints/step-{self.initial_step}"
        subdirectory = self.init_from.get("subdirectory", "")
        # A resumed run may name the same checkpoint by another path.
        return subdirectory if subdirectory and (location / subdirectory).exists() else ""


def resolve_starting_point(
    job: Job, distributed_context: DistributedContext
) -> tuple[Checkpoint | None, dict[str, Any]]:
    """Returns a new run's starting weights and its `ResumeState.init_from`. Collective call."""
    path = job.config.checkpoint.init_from
    if not path:
        return open_initial_weights(job), {}
    checkpoint, subdirectory = resolve_checkpoint(path, distributed_context.broadcast_object)
    source_run = checkpoint.metadata.trainer_state
    rollbacks = source_run.get("init_from", {}).get("rollbacks", []) + source_run.get("rollbacks", [])
    return checkpoint, {"subdirectory": subdirectory, "rollbacks": rollbacks}


def open_latest_checkpoint(
    store: CheckpointStore, job: Job, distributed_context: DistributedContext
) -> tuple[Checkpoint | None, list[str]]:
    """Rank 0 verifies the files and broadcasts the step to open. Also returns a note for each skipped checkpoint."""
    checkpoint, skip_notes = store.open_latest() if distributed_context.rank_info.rank == 0 else (None, [])
    step = distributed_context.broadcast_object(lambda: checkpoint.metadata.step if checkpoint else None)
    if not checkpoint and step is not None:
        return store.open_step(step), skip_notes
    return checkpoint, skip_notes


def resume_or_start(
    store: CheckpointStore, job: Job, distributed_context: DistributedContext, data_fingerprint: str
) -> ResumeState:
    checkpoint, skip_notes = open_latest_checkpoint(store, job, distributed_context)
    if checkpoint:
        resume_state = _resume_run(checkpoint, job, distributed_context, data_fingerprint)
    else:
        resume_state = _start_run(job, distributed_context, data_fingerprint)
    resume_state.events[:0] = skip_notes
    return resume_state


def _start_run(job: Job, distributed_context: DistributedContext, data_fingerprint: str) -> ResumeState:
    checkpoint, init_from = resolve_starting_point(job, distributed_context)
    has_init_from = bool(job.config.checkpoint.init_from)
    step = checkpoint.metadata.step if checkpoint and has_init_from else 0
    if step >= job.config.steps:
        raise UserError(
            f"checkpoint.init_from is at step {step}, and steps is {job.config.steps}: steps counts from the start"
        )
    job = match_weight_tying(job, checkpoint)
    worker = create_worker(job, distributed_context)
    notes = state_io.load_weights(worker.backend, checkpoint)
    experiment_record = experiment.describe_experiment(job, data_fingerprint, worker.precision)
    experiment_record = experiment.add_initial_weights_hash(experiment_record, checkpoint)
    assets = checkpoint.read_assets() if checkpoint else {}
    if job.config.data.tokenizer:  # the source's tokenizer files must not be mixed with another's
        assets = {name: data for name, data in assets.items() if name in hf.NON_TOKENIZER_ASSETS}
    extra_shards, assets = read_source_state(worker, checkpoint, assets)
    if checkpoint and has_init_from:
        notes += state_io.load_moments(worker.backend, checkpoint)
        events = [f"Starting from {checkpoint.path}, at step {step}.", *notes]
        return ResumeState(
            worker, step, step, experiment_record, assets, events=events, init_from=init_from, extra_shards=extra_shards
        )
    for note in notes:
        worker.log_on_main_process(note)
    return ResumeState(worker, step, step, experiment_record, assets, extra_shards=extra_shards)


def _resume_run(
    checkpoint: Checkpoint, job: Job, distributed_context: DistributedContext, data_fingerprint: str
) -> ResumeState:
    config = job.config
    trainer_state = checkpoint.metadata.trainer_state
    step = checkpoint.metadata.step
    if "experiment" not in trainer_state:
        raise UserError(
            f"{checkpoint.path} was not saved by a run. Choose a new output and set checkpoint.init_from to it"
        )
    stored_experiment = redact_values(trainer_state["experiment"])  # 0.1.0 stored the credentials of init_from
    trainer_state = trainer_state | {"experiment": stored_experiment}
    precision = stored_experiment["precision"] if config.precision == "auto" else config.precision
    job = match_stored_run(job, checkpoint)
    current_experiment = experiment.describe_experiment(job, data_fingerprint, precision)
    experiment.check_same_experiment(job, current_experiment, stored_experiment, checkpoint.path)
    worker = create_worker(job, distributed_context, precision)
    restore_checkpoint(worker, checkpoint, is_initial_step=False)

    message = f"Resuming from {checkpoint.path}, at step {step}."
    if trainer_state["layout"] != str(job.layout):
        message += f" The layout was {trainer_state['layout']}, and is {job.layout}."
    stored_steps = trainer_state["steps"]
    old_lr = get_learning_rate(load_config(config, [f"steps={stored_steps}"]), step + 1)
    new_lr = get_learning_rate(load_config(config, [f"steps={config.steps}"]), step + 1)
    if stored_steps != config.steps and config.schedule.name != "constant":
        message += (
            f" With {config.steps} steps, not {stored_steps}, the learning rate goes from {old_lr:.3g} to {new_lr:.3g}."
        )
    extra_shards, assets = read_source_state(worker, checkpoint, checkpoint.read_assets())
    return ResumeState(
        worker,
        step,
        initial_step=trainer_state["origin"],
        experiment=stored_experiment,
        assets=assets,
        trainer_state=trainer_state,
        events=[message],
        init_from=trainer_state.get("init_from", {}),
        extra_shards=extra_shards,
    )


def restore_checkpoint(worker: Worker, source: Checkpoint | None, is_initial_step: bool) -> dict[str, Any]:
    """Restores one of the run's checkpoints, or its initial weights. Returns the stored trainer state."""
    backend = worker.backend
    checkpoint = None if is_initial_step else source
    state_io.load_weights(backend, source)
    state_io.clear_moments(backend)
    if source and (checkpoint or worker.job.config.checkpoint.init_from):
        state_io.load_moments(backend, source)
    if checkpoint:
        backend.loss_scaler = LOSS_SCALE_SCHEMA.deserialize(checkpoint.metadata.trainer_state["loss_scale"])
    elif backend.loss_scaler.is_dynamic:
        backend.loss_scaler = LossScaler.create_for_fp16()
    if backend.fp8_scaling:
        backend.fp8_scaling.load_state_dict(checkpoint.metadata.trainer_state.get("fp8_amax", {}) if checkpoint else {})
    return checkpoint.metadata.trainer_state if checkpoint else {}
