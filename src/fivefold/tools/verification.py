"""`fivefold verify`: compares one step's gradients under a layout with those of one unfused process."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from fivefold.backends import state_io
from fivefold.checkpoint import TensorShard
from fivefold.data import IGNORE_INDEX, SequenceRows, encode_span
from fivefold.distributed.mesh import MeshAxis
from fivefold.distributed.process_group import init_distributed_context
from fivefold.distributed.rank_info import RankInfo
from fivefold.models.common.inputs import ModelInputs
from fivefold.models.initialization import sample_initial_values
from fivefold.models.reference_model import ReferenceModel
from fivefold.models.transformer import Transformer
from fivefold.tasks.batching import collate_rows
from fivefold.tasks.loss_context import ReferenceLossContext
from fivefold.tasks.loss_validation import compute_loss_terms
from fivefold.tasks.task import Task
from fivefold.training.initial_weights import open_initial_weights
from fivefold.training.job import Job
from fivefold.training.results import VerificationResult
from fivefold.training.worker import Worker, create_worker

RowReader = Callable[[np.ndarray], SequenceRows]


def verify(job: Job, rank_info: RankInfo, tolerance: float) -> VerificationResult:
    config = job.config
    read_rows = job.open_training_data().read_rows if config.data.train else partial(make_ragged_rows, job)
    sequence_indices = range(config.batch.global_size)
    result = VerificationResult(str(job.layout), {}, tolerance, job.is_shrunk)
    with init_distributed_context(rank_info, job.layout.world_size, config.device, job.layout.timeout_s) as context:
        if context is None:
            return result
        worker = create_worker(job, context)
        state_io.load_weights(worker.backend, open_initial_weights(job))
        metrics = worker.backend.compute_gradients(worker.build_micro_batches(read_rows, sequence_indices))
        replica_gradients = gather_gradients(worker)
    if rank_info.rank:
        return result
    model = Transformer(job.architecture, config.model.freeze)
    device = worker.device
    del worker
    expected_loss, expected_gradients = compute_reference_gradients(
        job, model, load_initial_tensors(job, model, device), read_rows, sequence_indices
    )
    expected_norm = math.hypot(*(float(gradient.double().norm()) for gradient in expected_gradients.values()))
    errors = {
        "loss": _normalize_error(abs(metrics.loss - expected_loss), expected_loss),
        "grad_norm": _normalize_error(abs(metrics.grad_norm - expected_norm), expected_norm),
    }
    for gradients in replica_gradients:
        for name, error in compute_relative_errors(gradients, expected_gradients).items():
            errors[name] = max(error, errors.get(name, 0))
    return replace(result, errors=dict(sorted(errors.items(), key=lambda item: -item[1])))


def _normalize_error(absolute_error: float, scale: float) -> float:
    if absolute_error == 0:
        return 0.0
    if scale > 0 and math.isfinite(absolute_error / scale):
        return absolute_error / scale
    return math.inf


def compute_relative_errors(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> dict[str, float]:
    """Return |actual - expected| / |expected| by name. The divisor has a lower bound, as some gradients are zero."""
    norms = {name: float(tensor.double().norm()) for name, tensor in expected.items()}
    min_norm = 1e-3 * max(norms.values())
    errors = {}
    for name, tensor in expected.items():
        absolute_error = float((actual[name].cpu().double() - tensor.cpu()).norm())
        errors[name] = _normalize_error(absolute_error, max(norms[name], min_norm))
    return errors


def gather_full_tensors(shards: Iterable[TensorShard], world: MeshAxis, last_wins: bool = True) -> dict[str, Tensor]:
    """Assemble full tensors, by key, from every rank's `shards`. Ranks other than 0 get an empty result.

    Where shards overlap, the highest rank's values are used if `last_wins`, and otherwise the lowest rank's.
    """
    local_shards = [shard._replace(data=shard.data.copy()) for shard in shards]
    shards_by_rank = [local_shards] * world.size
    if world.size > 1:
        with world.wait_context:
            dist.gather_object(local_shards, shards_by_rank if world.index == 0 else None, 0)
    if world.index != 0:
        return {}
    if not last_wins:
        shards_by_rank.reverse()
    full_arrays: dict[str, np.ndarray] = {}
    for rank_shards in shards_by_rank:
        for shard in rank_shards:
            if shard.key not in full_arrays:
                full_arrays[shard.key] = np.full(shard.full_shape, np.nan, np.float32)
            full_arrays[shard.key][shard.region] = shard.data
    return {key: torch.from_numpy(array) for key, array in full_arrays.items()}


def gather_gradients(worker: Worker) -> list[dict[str, Tensor]]:
    """Return the gradients of each shard's first replica and of its last, so that a mismatch between them shows."""
    shards = state_io.get_gradient_shards(worker.backend)
    world = worker.mesh.world
    gradients = [gather_full_tensors(shards, world, last_wins=False)]
    if world.size > 1:
        gradients.append(gather_full_tensors(shards, world, last_wins=True))
    return gradients


def load_initial_tensors(job: Job, model: Transformer, device: torch.device) -> dict[str, Tensor]:
    seed = job.config.seed
    checkpoint = open_initial_weights(job)
    checkpoint_weights = checkpoint and state_io.open_checkpoint_weights(model, checkpoint, seed)
    tensors = {}
    for name, spec in model.parameter_specs.items():
        row_count, column_count = spec.full_shape[::-1] if spec.is_transposed else (*spec.full_shape, 1)[:2]
        full_spec = replace(spec, rows=range(row_count), columns=range(column_count))
        if checkpoint_weights:
            values = checkpoint_weights.read_tensor("param", full_spec)
        else:
            values = sample_initial_values(full_spec, seed)
        values = np.array(values.T if spec.is_transposed else values, np.float32, order="C").reshape(spec.full_shape)
        tensors[name] = torch.from_numpy(values).to(device)
    return tensors


def compute_reference_gradients(
    job: Job, model: Transformer, tensors: Mapping[str, Tensor], read_rows: RowReader, sequence_indices: range
) -> tuple[float, dict[str, Tensor]]:
    """Return the mean loss and its gradients, computed one sequence at a time."""
    parameters = {
        name: tensor.detach().requires_grad_(not model.parameter_specs[name].is_frozen)
        for name, tensor in tensors.items()
    }
    batches = [collate_rows(read_rows(np.array([index])), np.array([index])) for index in sequence_indices]
    device = next(iter(parameters.values())).device
    task = copy.copy(job.task)
    task.prepare_loss(device)
    term_count = max(1, sum(map(task.count_loss_terms, batches)))
    token_count = sum(int((batch.sequence_indices >= 0).sum()) for batch in batches)
    loss_sum = 0.0
    for batch in batches:
        inputs = ModelInputs(batch, device, job.config.seed, z_loss=job.config.z_loss)
        reference = ReferenceModel(model, parameters)
        loss, z_loss, balance_loss = _compute_reference_losses(job.config.task, task, reference, inputs)
        ((loss + z_loss) / term_count + balance_loss / token_count).backward()
        loss_sum += loss.item()
    gradients = {}
    for name, parameter in parameters.items():
        if parameter.requires_grad:
            gradients[name] = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    return loss_sum / term_count, gradients


def _compute_reference_losses(task_name: str, task: Task, reference: ReferenceModel, inputs: ModelInputs) -> Tensor:
    """Return the sums [loss, z-loss, balance loss]."""
    if not task.has_custom_loss:
        return reference.compute_losses(inputs)
    residual, balance_loss = reference.run_layers(inputs)
    term_count = task.count_loss_terms(inputs.batch)
    loss = 0 * residual.sum()  # differentiable even without loss terms
    if term_count:
        hidden_states = reference.compute_head_input(residual, inputs)
        context = ReferenceLossContext(inputs, hidden_states, reference.compute_logits(residual, inputs))
        loss = compute_loss_terms(task_name, task, context, term_count).sum()
    return torch.stack([loss, torch.zeros_like(loss), balance_loss])


def make_ragged_rows(job: Job, sequence_indices: np.ndarray) -> SequenceRows:
    """Return random data that exposes layout bugs: several documents per row, and very uneven label counts."""
    model = job.architecture
    seq_len = job.config.data.seq_len
    tokens, targets, positions = np.zeros((3, len(sequence_indices), seq_len), np.int64)
    lengths = np.full(len(sequence_indices), seq_len)
    columns = np.arange(seq_len)
    # The second token always has a label and attends to the first, so queries and keys always have a gradient.
    is_randomized = columns > 1
    for row, sequence_index in enumerate(sequence_indices.tolist()):
        rng = np.random.default_rng([job.config.seed, sequence_index])
        lengths[row] = seq_len if job.config.data.packing else rng.integers(2, seq_len + 1)
        tokens[row], targets[row] = rng.integers(model.vocab_size, size=(2, seq_len))
        is_unlabeled = rng.random(seq_len) < rng.random()
        is_padding = columns >= lengths[row]
        targets[row, is_randomized & (is_unlabeled | is_padding)] = IGNORE_INDEX
        is_document_start = is_randomized & (rng.random(seq_len) < 2 / seq_len)
        positions[row] = columns - np.maximum.accumulate(np.where(is_document_start, columns, 0))
        if model.head_type == "span":
            targets[row] = IGNORE_INDEX
            positions[row] = columns
            targets[row, 0] = encode_span(*rng.integers(lengths[row], size=2))
    token_types = tokens % model.type_vocab_size if model.type_vocab_size else None
    return SequenceRows(tokens, targets, positions, lengths, token_types)
