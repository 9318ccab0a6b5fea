"""Measures the relative error between training under a parallel layout and an fp64 PyTorch reference."""

import math
import random
from functools import partial

import numpy as np
import tiny
import torch
from tolerances import get_max_error

from fivefold.backends import state_io
from fivefold.data import SequenceRows
from fivefold.distributed import collectives
from fivefold.distributed.launch import launch_local_ranks
from fivefold.distributed.process_group import init_distributed_context
from fivefold.models.transformer import Transformer
from fivefold.tools.verification import (
    compute_reference_gradients,
    compute_relative_errors,
    gather_full_tensors,
    gather_gradients,
    load_initial_tensors,
    make_ragged_rows,
)
from fivefold.training.worker import Worker
from fivefold.utils.errors import UserError

SGD = {"name": "sgd", "lr": 0.3, "weight_decay": 0.05, "clip_norm": 0.01}


def make_case(family, parallel, overrides=None, read_rows=make_ragged_rows, prepare=None, **settings):
    """`prepare(worker)` may patch each worker before the first step. `read_rows(job, indices)` returns the rows."""
    job = tiny.make_job(family, overrides, **{"optimizer": SGD, "steps": 3, "parallel": parallel} | settings)
    return job, read_rows, prepare


class LayoutResults:
    """Launches ranks once for all cases with the same world size, on the first lookup of one of them."""

    def __init__(self, cases):
        self.cases, self.results = cases, {}

    def __getitem__(self, name):
        if name not in self.results:
            world_size = self.cases[name][0].layout.world_size
            same_size_cases = {key: case for key, case in self.cases.items() if case[0].layout.world_size == world_size}
            self.results |= dict.fromkeys(same_size_cases)  # if the launch fails, it is not repeated for each case
            self.results |= launch_local_ranks(
                partial(_compare_all, same_size_cases), world_size, preload=("layout_comparison",)
            )
        return self.results[name]


def _compare_all(cases, rank_info):
    with init_distributed_context(rank_info, rank_info.world_size, "cpu", 120) as context:
        return {name: compare(context, *case) for name, case in cases.items()}


def gather_weights(worker, last_wins=True):
    local_slices = [
        (bucket, local_slice) for bucket in worker.backend.state.buckets for local_slice in bucket.local_slices
    ]
    shards = [
        state_io.make_shard("", local_slice, bucket.master)._replace(key=local_slice.spec.name)
        for bucket, local_slice in local_slices
    ]
    return gather_full_tensors(shards, worker.mesh.world, last_wins)


def compare(context, job, read_rows, prepare=None):
    """Return, on rank 0, the maximum relative errors of the gradients, loss, gradient norm and weights."""
    config, read_rows, uses_point_to_point = job.config, partial(read_rows, job), collectives.uses_point_to_point
    worker = Worker(job, context)
    state_io.load_weights(worker.backend, None)
    if prepare:
        prepare(worker)
    initial_weights, steps, global_batch_size = gather_weights(worker), [], config.batch.global_size
    for step in range(config.steps):
        sequences = range(step * global_batch_size, (step + 1) * global_batch_size)
        step_metrics = worker.backend.compute_gradients(worker.build_micro_batches(read_rows, sequences))
        steps.append((sequences, step_metrics, gather_gradients(worker)))
        worker.backend.apply_update(config.optimizer.lr, step_metrics.grad_norm)
    worker.backend.state.wait_for_parameters()
    final_weights, replica_weights, saved_shards = (
        gather_weights(worker),
        gather_weights(worker, False),
        list(state_io.iterate_shards(worker.backend)),
    )
    counts = torch.tensor(
        [sum(math.prod(shard.data.shape) for shard in saved_shards if shard.key.startswith("param/"))]
    )
    saved_count = int(collectives.all_reduce_sum(counts, worker.mesh.world))
    collectives.uses_point_to_point = uses_point_to_point
    worker.mesh.close()
    if not worker.is_main_process:
        return None

    model = Transformer(job.architecture, config.model.freeze)
    tensors, max_errors = (
        {name: t.double() for name, t in load_initial_tensors(job, model, torch.device("cpu")).items()},
        {},
    )
    is_exact = all(torch.equal(initial_weights[name].double(), tensors[name]) for name in tensors)
    is_exact &= all(torch.equal(final_weights[name], replica_weights[name]) for name in final_weights)
    is_exact &= saved_count == sum(tensor.numel() for tensor in tensors.values())
    optimizers = build_reference_optimizers(config.optimizer, model, tensors)

    def record_errors(kind, *errors):
        max_errors[kind] = get_max_error([max_errors.get(kind, 0), *errors])

    for sequences, step_metrics, replica_gradients in steps:
        loss, gradients = compute_reference_gradients(job, model, tensors, read_rows, sequences)
        for actual_gradients in replica_gradients:
            record_errors("gradient", *compute_relative_errors(actual_gradients, gradients).values())
        norm = float(torch.cat([gradient.flatten() for gradient in gradients.values()]).double().norm())
        for name, gradient in gradients.items():
            tensors[name].grad = gradient * min(1, config.optimizer.clip_norm / (norm + 1e-6))
        record_errors("loss", abs(step_metrics.loss / loss - 1))
        record_errors("norm", abs(step_metrics.grad_norm / norm - 1))
        for optimizer in optimizers:
            optimizer.step()
    record_errors("weights", *compute_relative_errors(final_weights, tensors).values())
    return max_errors | {"initial weights, copies and saved count": 0.0 if is_exact else math.inf}


def build_reference_optimizers(config, model, tensors):
    def build_param_groups(predicate):
        specs = [spec for spec in model.parameter_specs.values() if predicate(spec) and not spec.is_frozen]
        return [
            {"params": [tensors[spec.name] for spec in specs if (len(spec.full_shape) > 1) == decays]}
            | {"weight_decay": config.weight_decay * decays}
            for decays in (True, False)
        ]

    if config.name == "sgd":
        return [torch.optim.SGD(build_param_groups(lambda _: True), config.lr, config.momentum or 0)]
    uses_muon = lambda spec: config.name == "muon" and spec.is_hidden_matrix  # noqa: E731
    adamw = torch.optim.AdamW(build_param_groups(lambda spec: not uses_muon(spec)), config.lr, config.betas, config.eps)
    return [adamw, ReferenceMuon(build_param_groups(uses_muon)[0]["params"], config)]


class ReferenceMuon:
    """Muon in fp64, with the quintic Newton-Schulz polynomial applied to the singular values."""

    def __init__(self, tensors, config):
        self.momenta, self.config = (
            {tensor: torch.zeros_like(tensor, dtype=torch.float64) for tensor in tensors},
            config,
        )

    def step(self):
        for tensor, momentum in self.momenta.items():
            direction = tensor.grad + 0.95 * momentum.mul_(0.95).add_(tensor.grad)
            u, s, v = torch.linalg.svd(direction / direction.norm().clamp(min=1e-30), full_matrices=False)
            for _ in range(5):
                s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
            tensor *= 1 - self.config.lr * self.config.weight_decay
            tensor -= self.config.lr * 0.2 * max(tensor.shape) ** 0.5 * (u * s) @ v


def make_random_case(seed, max_world_size):
    rng = random.Random(seed)
    while True:
        family = rng.choice(list(tiny.MODELS))
        parallel = {axis: rng.choice([1, 1, 2, 2, 3, 4]) for axis in ("dp", "tp", "pp", "cp")}
        parallel |= {
            "ep": rng.choice([1, 2, 4]) if "mixtral" in family or "moe" in family else 1,
            "zero": rng.randrange(4),
            "shard_size": rng.choice([None, None, 2]),
            "sequence_parallel": rng.random() < 0.7,
            "schedule": rng.choice(["1f1b", "afab", "interleaved", "zero_bubble", "dualpipev"]),
            "context": rng.choice(["ring", "ulysses"]),
            "offload": rng.choice(["none", "none", "optimizer", "parameters"]),
        }
        settings = {
            "batch": {"global_size": rng.randint(1, 9), "micro_size": rng.randint(1, 3)},
            "data": {"seq_len": rng.choice([16, 24, 37]), "packing": rng.random() < 0.6},
            "model": {
                "freeze": rng.choice(
                    [[], [], ["*.0.*", "*embed*" if family != "gpt2" else "*.w?e.*"], ["*.1.*.weight"]]
                )
            },
            "recompute": rng.choice(["none", "selective", "full"]),
            "seed": seed,
        }
        overrides = {"num_hidden_layers": rng.randint(2, 5)}
        overrides |= {"attention_dropout": 0.1} if family != "gpt2" and rng.random() < 0.5 else {}
        try:
            case = make_case(family, parallel, overrides, **settings)
        except UserError:
            continue
        if 1 < case[0].layout.world_size <= max_world_size:
            return case


# Callbacks for the `read_rows` and `prepare` arguments. Ranks import these by name.


def make_rows_with_few_labels(counts, job, indices):
    rows = make_ragged_rows(job, indices)
    for row, index in enumerate(indices):
        rows.targets[row] = -100
        rows.targets[row, rows.lengths[row] - counts[index % len(counts)] :] = rows.input_ids[row, 0]
    return rows


def make_rows_with_isolated_label(job, indices):
    """Every fifth row has one labelled token, which starts a document and so attends only to itself."""
    rows = make_rows_with_few_labels([1, 0, 0, 0, 0], job, indices)
    rows.positions[np.arange(len(indices)), rows.lengths - 1] = 0
    return rows


def make_full_rows(job, indices):
    """No padding, two documents in each row at a random boundary, and a quarter of the tokens unlabelled."""
    length = job.config.data.seq_len
    rows = SequenceRows(*np.zeros((3, len(indices), length), np.int64), np.full(len(indices), length))
    for row, index in enumerate(indices):
        generator = np.random.default_rng(index)
        rows.input_ids[row], rows.targets[row] = generator.integers(4, job.architecture.vocab_size, (2, length))
        rows.targets[row, generator.permutation(length)[: length // 4]] = -100
        boundary = generator.integers(2, length - 2)
        rows.positions[row] = np.r_[:boundary, : length - boundary]
    return rows


def use_library_collectives(worker):
    """Use the torch.distributed collectives, as on GPUs, instead of point-to-point calls."""
    collectives.uses_point_to_point = lambda _: False


def skip_replica_reduction(worker):
    worker.backend.state._all_reduce_replicated = lambda axis: None
