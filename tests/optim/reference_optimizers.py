"""Compares optimizer steps under a parallel layout with the same update rule on unsharded fp64 tensors."""

import re
from functools import partial

import torch
from layout_comparison import ReferenceMuon, gather_weights

from fivefold.backends import state_io
from fivefold.distributed.process_group import init_distributed_context
from fivefold.optim.lr_schedule import get_learning_rate
from fivefold.tools.verification import compute_relative_errors, gather_gradients, make_ragged_rows
from fivefold.training.worker import Worker


class ReferenceLamb:
    """Algorithm 2 of You et al., with DeepSpeed's clamp and its ratio of 1 where a norm is zero."""

    def __init__(self, tensor, config, ratios):
        self.tensor, self.config, self.ratios, self.mean, self.square, self.t = tensor, config, ratios, 0, 0, 0
        self.param_groups = [{}]

    def step(self):
        config, (beta1, beta2), w, (group,) = self.config, self.config.betas, self.tensor, self.param_groups
        self.t += 1
        self.mean, self.square = beta1 * self.mean + (1 - beta1) * w.grad, beta2 * self.square + (1 - beta2) * w.grad**2
        u = self.mean / (1 - beta1**self.t) / ((self.square / (1 - beta2**self.t)).sqrt() + config.eps)
        decay_in_update = config.independent_decay is None
        u += group["weight_decay"] * decay_in_update * w
        ratio = float((w.norm() / u.norm()).clamp(config.trust_min, config.trust_max)) if w.any() and u.any() else 1
        self.ratios.append(ratio)
        w -= group["lr"] * (ratio * u + group["weight_decay"] * (not decay_in_update) * w)


class ReferenceOptimizer:
    """One optimizer for each tensor. Linear-layer weights are identified by name."""

    def __init__(self, job, tensors):
        self.config, self.tensors, self.ratios, self.optimizers = job.config.optimizer, tensors, [], {}
        self.hidden_size = job.architecture.hidden_size

    def step(self, name, gradient, lr):
        config, tensor = self.config, self.tensors[name]
        is_linear = tensor.dim() == 2 and not any(word in name for word in ("embed", "wte", "wpe"))
        lr_scale = config.base_width / self.hidden_size if config.base_width and is_linear else 1
        decay = config.independent_decay / (config.lr * lr_scale) if config.independent_decay else config.weight_decay
        settings = {"lr": lr * lr_scale, "weight_decay": decay * (tensor.dim() == 2)}
        if name not in self.optimizers:
            self.optimizers[name] = self._create_optimizer(
                tensor, is_linear and re.search(r"\.\d+\.", name) and "gate.w" not in name
            )
        optimizer, tensor.grad = self.optimizers[name], gradient
        if isinstance(optimizer, ReferenceMuon):
            optimizer.config = config.model_copy(update=settings)
        else:
            optimizer.param_groups[0] |= settings
        optimizer.step()

    def _create_optimizer(self, tensor, is_hidden_matrix):
        config = self.config
        if config.name == "lamb":
            return ReferenceLamb(tensor, config, self.ratios)
        if config.name == "sgd":
            return torch.optim.SGD([tensor])
        if config.name == "muon" and is_hidden_matrix:
            return ReferenceMuon([tensor], config)
        return torch.optim.AdamW([tensor], betas=config.betas, eps=config.eps)


def compare_with_reference(job, context):
    """Return, on rank 0, the maximum relative error of any tensor's total update, and the trust ratios used."""
    config, worker = job.config, Worker(job, context)
    state_io.load_weights(worker.backend, None)
    initial_weights, global_batch_size = gather_weights(worker), config.batch.global_size
    reference = ReferenceOptimizer(job, {name: tensor.double() for name, tensor in initial_weights.items()})
    for step in range(config.steps):
        step_metrics = worker.backend.compute_gradients(
            worker.build_micro_batches(
                partial(make_ragged_rows, job), range(step * global_batch_size, (step + 1) * global_batch_size)
            )
        )
        lr, clip_factor = (
            get_learning_rate(config, step + 1),
            min(1, config.optimizer.clip_norm / (step_metrics.grad_norm + 1e-6)),
        )
        for name, gradient in gather_gradients(worker)[0].items():
            reference.step(name, gradient.double() * clip_factor, lr)
        worker.backend.apply_update(lr, step_metrics.grad_norm)
    worker.backend.state.wait_for_parameters()
    assert all(
        torch.equal(bucket.local_parameters, bucket.master.to(bucket.local_parameters.dtype))
        for bucket in worker.backend.state.buckets
    )
    final_weights, replica_weights = gather_weights(worker), gather_weights(worker, False)
    worker.mesh.close()
    if not worker.is_main_process:
        return None
    assert all(torch.equal(final_weights[name], replica_weights[name]) for name in final_weights)
    actual, expected = (
        {name: weights[name].double() - initial_weights[name] for name in initial_weights}
        for weights in (final_weights, reference.tensors)
    )
    return max(compute_relative_errors(actual, expected).values()), reference.ratios


def compare_jobs(jobs, rank_info):
    with init_distributed_context(rank_info, rank_info.world_size, "cpu", 120) as context:
        return {name: compare_with_reference(job, context) for name, job in jobs.items()}
