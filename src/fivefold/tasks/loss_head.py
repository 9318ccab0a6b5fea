"""Runs a task's plain PyTorch loss in place of the fused cross-entropy, under any layout.

All tensor- and context-parallel ranks of a micro-batch compute the same loss from gathered values. Only a rank's own
shard of a gathered tensor is differentiable, so autograd gives that rank its term of the gradient.
"""

import copy
import functools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fivefold.data import IGNORE_INDEX
from fivefold.distributed.layout import get_partition_range
from fivefold.kernels.head_loss import HeadLossResult, compute_head_loss
from fivefold.models.common.architecture import Architecture
from fivefold.models.common.heads import TokenHead
from fivefold.models.common.inputs import ModelInputs
from fivefold.models.common.stacked_weight import get_weight_value
from fivefold.tasks.loss_context import LossContext
from fivefold.tasks.loss_validation import compute_loss_terms
from fivefold.tasks.task import Task
from fivefold.utils.errors import UserError


class TaskLossHead(TokenHead):
    """Takes over the weights of `head`."""

    def __init__(self, architecture: Architecture, head: TokenHead, task_name: str, task: Task) -> None:
        super().__init__(architecture, head.weight, head.parallel_hooks)
        self.bias = head.bias
        self.vocab_size = architecture.vocab_size
        self.metric_sums = dict.fromkeys(task.metric_names, 0.0)
        """This rank's terms since `reset_metrics`. As with the loss, all tensor-parallel ranks hold the same."""
        self._task_name = task_name
        self._task = copy.copy(task)
        self._is_prepared = False

    def reset_metrics(self) -> None:
        self.metric_sums = dict.fromkeys(self.metric_sums, 0.0)

    def forward(self, x: Tensor, inputs: ModelInputs, scale: float | Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return this rank's sums [loss, log Z] and, if `scale` is given, the gradient of `scale` x loss."""
        if not self._is_prepared:
            self._task.prepare_loss(x.device)
            self._is_prepared = True
        is_training = scale is not None
        term_count = self._task.count_loss_terms(inputs.batch)
        if term_count == 0:
            return x.new_zeros(2, dtype=torch.float64), torch.zeros_like(x) if is_training else None

        x = x.detach().requires_grad_(is_training)
        context = _ShardedLossContext(self, x, inputs)
        with torch.set_grad_enabled(is_training):
            loss_terms = compute_loss_terms(self._task_name, self._task, context, term_count)
            loss = loss_terms.sum(dtype=torch.float64)
            if scale is not None:
                self._check_gradient_leaves(loss, x)
                (loss * scale).backward()
        for name, values in context.metrics.items():
            self.metric_sums[name] += float(values.sum(dtype=torch.float64)) / context.cp_size
        sums = torch.stack([loss.detach(), context.get_log_z_sum()])
        return sums / context.cp_size, x.grad

    def _check_gradient_leaves(self, loss: Tensor, x: Tensor) -> None:
        leaves = _find_gradient_leaves(loss)
        if not any(leaf is x for leaf in leaves):
            raise UserError(f"task '{self._task_name}': the result of compute_loss has no gradient to the model")
        expected_ids = {id(tensor) for tensor in (x, *self.parameters())}
        for leaf in leaves:
            if id(leaf) not in expected_ids:
                raise UserError(
                    f"task '{self._task_name}': compute_loss uses a tensor of shape {list(leaf.shape)} that requires "
                    "grad but is not a model parameter, so it would not be trained. Use it under torch.no_grad()"
                )


def _find_gradient_leaves(output: Tensor) -> list[Tensor]:
    leaves = []
    visited_nodes = set()
    pending_nodes: list[Any] = [output.grad_fn]
    while pending_nodes:
        node = pending_nodes.pop()
        if node is None or node in visited_nodes:
            continue
        visited_nodes.add(node)
        if hasattr(node, "variable"):
            leaves.append(node.variable)
        pending_nodes.extend(next_node for next_node, _ in node.next_functions)
    return leaves


class _FusedLogProbs(torch.autograd.Function):
    """The fused head runs once in each pass, so that no logits are saved. Weight gradients go to their sinks."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, head: TokenHead, targets: Tensor) -> tuple[Tensor, Tensor]:
        ctx.head = head
        ctx.save_for_backward(x, targets)
        result = _run_fused_head(head, x, targets, None)
        log_z = result.log_z.clone()
        ctx.mark_non_differentiable(log_z)
        return -result.losses, log_z

    @staticmethod
    def backward(ctx: Any, log_probs_grad: Tensor, _: Tensor) -> tuple[Tensor | None, None, None]:
        x, targets = ctx.saved_tensors
        return _run_fused_head(ctx.head, x, targets, -log_probs_grad).input_grad, None, None


def _run_fused_head(head: TokenHead, x: Tensor, targets: Tensor, row_weights: Tensor | None) -> HeadLossResult:
    shard = head.parallel_hooks.vocabulary_shard
    bias = get_weight_value(head.bias)
    return compute_head_loss(x.detach(), head.weight.value, targets, row_weights, shard, 0.0, bias)


class _ShardedLossContext(LossContext):
    """`x` holds this rank's labeled tokens, possibly among unlabeled ones that round up its row count."""

    def __init__(self, head: TaskLossHead, x: Tensor, inputs: ModelInputs) -> None:
        super().__init__(inputs)
        self.cp_size = inputs.batch.input_ids.shape[1] // inputs.shape[1]
        self._head = head
        self._hooks = head.parallel_hooks
        self._x = x
        self._local_targets = inputs.labeled_rows[1]
        self._is_labeled_row = self._local_targets != IGNORE_INDEX
        self._log_z: Tensor | None = None

    def get_hidden_states(self) -> Tensor:
        hidden_states = self._x[self._is_labeled_row].float()
        if hidden_states.requires_grad:
            # The gradient of `x` is summed over the tensor-parallel ranks, and each of them computes all of this term.
            replica_count = self._hooks.replica_count
            hidden_states.register_hook(lambda grad: grad / replica_count)
        return self._gather_labels(hidden_states)

    def compute_logits(self) -> Tensor:
        weight = self._head.weight.value
        x = self._x[self._is_labeled_row].to(weight.dtype)
        local_logits = F.linear(x, weight, get_weight_value(self._head.bias)).float()
        logits = self._gather_labels(self._gather_vocabulary(local_logits))
        self._log_z = logits.detach().logsumexp(1)
        return logits

    def compute_log_probs(self) -> Tensor:
        log_probs, log_z = _FusedLogProbs.apply(self._x, self._head, self._local_targets)
        self._log_z = self._gather_labels(log_z[self._is_labeled_row])
        return self._gather_labels(log_probs[self._is_labeled_row])

    def get_log_z_sum(self) -> Tensor:
        if self._log_z is None:
            with torch.no_grad():
                self.compute_log_probs()
        assert self._log_z is not None
        return self._log_z.sum(dtype=torch.float64)

    def _gather_vocabulary(self, local_logits: Tensor) -> Tensor:
        """[rows, local vocabulary] -> [rows, vocab_size]"""
        shard = self._hooks.vocabulary_shard
        if shard is None:
            return local_logits
        padding = shard.max_shard_size - local_logits.shape[1]
        padded_shards = shard.all_gather(F.pad(local_logits.detach(), (0, padding)))
        shards = []
        for tp_index, padded_logits in enumerate(padded_shards):
            columns = get_partition_range(self._head.vocab_size, len(padded_shards), tp_index)
            is_local = columns.start == shard.vocab_start
            shards.append(local_logits if is_local else padded_logits[:, : len(columns)])
        return torch.cat(shards, 1)

    def _gather_labels(self, local_values: Tensor) -> Tensor:
        """[local labels, ...] -> [labels, ...]"""
        if self.cp_size == 1:
            return local_values
        indices = self._local_label_indices
        zeros = local_values.new_zeros(len(self.targets), *local_values.shape[1:])
        values = self._hooks.sum_over_sequence(zeros.index_copy_(0, indices, local_values.detach()))
        return values.index_copy(0, indices, local_values)

    @functools.cached_property
    def _local_label_indices(self) -> Tensor:
        label_mask = self._host_label_mask
        label_indices = np.cumsum(label_mask).reshape(label_mask.shape) - 1
        is_labeled = self._inputs.select_local_tokens(label_mask)
        return self._inputs.to_device(self._inputs.select_local_tokens(label_indices)[is_labeled])
