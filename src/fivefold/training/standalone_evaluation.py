"""The per-rank entry point of `fivefold eval`."""

from fivefold.backends import state_io
from fivefold.checkpoint import CheckpointStore
from fivefold.distributed.process_group import init_distributed_context
from fivefold.distributed.rank_info import RankInfo
from fivefold.training import resume, source_checkpoint
from fivefold.training.job import Job
from fivefold.training.results import EvaluationResult
from fivefold.training.worker import create_worker
from fivefold.utils.errors import UserError


def evaluate(job: Job, rank_info: RankInfo) -> EvaluationResult:
    config = job.config
    with init_distributed_context(
        rank_info, job.layout.world_size, config.device, job.layout.timeout_s
    ) as distributed_context:
        if distributed_context is None:
            return EvaluationResult("", float("nan"), 0)
        checkpoint = None
        notes: list[str] = []
        if config.output:
            checkpoint, notes = resume.open_latest_checkpoint(CheckpointStore(config.output), job, distributed_context)
        source_name = checkpoint.path if checkpoint else config.checkpoint.init_from or config.model.source
        weights = checkpoint or resume.resolve_starting_point(job, distributed_context)[0]
        worker = create_worker(source_checkpoint.match_weight_tying(job, weights), distributed_context)
        if weights and job.architecture.head_type == "span":
            missing_names = state_io.open_checkpoint_weights(worker.backend.model, weights).newly_initialized_names
            if missing_names:
                raise UserError(
                    f"{source_name} has no weight named {missing_names[0]}: it has not been trained for {config.task}"
                )
        dataset = job.open_validation_data()
        for note in notes + dataset.notes + state_io.load_weights(worker.backend, weights):
            worker.log_on_main_process(note)
        return EvaluationResult(source_name, **worker.evaluate(dataset)._asdict())
