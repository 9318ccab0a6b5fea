"""Tasks with plain PyTorch losses, and the distillation example. Ranks import this module by name."""

import runpy
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

import fivefold
from fivefold.tasks.masked_lm import MaskedLMTask

EXAMPLE_PATH = Path(__file__).resolve().parents[2] / "examples" / "distillation_task.py"


def load_distillation_task():
    return runpy.run_path(str(EXAMPLE_PATH))["DistillationTask"]


class CrossEntropyTask(fivefold.Task):
    def compute_loss(self, context):
        return F.cross_entropy(context.compute_logits(), context.targets, reduction="none")


class MixedTask(fivefold.Task):
    """Uses each differentiable output of the context."""

    def compute_loss(self, context):
        logits = context.compute_logits()
        token_weights = torch.linspace(0, 1, logits.shape[1], dtype=logits.dtype)
        expected_token = logits.softmax(1) @ token_weights
        return 3 * expected_token - context.compute_log_probs() + context.get_hidden_states()[:, :5].square().mean(1)


class MixedEncoderTask(MixedTask, MaskedLMTask):
    pass


class DocumentTask(fivefold.Task):
    """One term per document, nonlinear in the sum of its log-probabilities, as in DPO."""

    metric_names = ("label_count",)

    def count_loss_terms(self, batch):
        document_indices = np.cumsum(batch.positions == 0)
        return len(np.unique(document_indices[batch.targets.flatten() >= 0]))

    def compute_loss(self, context):
        log_probs = context.compute_log_probs()
        label_counts = context.document_indices.bincount()
        sums = log_probs.new_zeros(len(label_counts)).index_add(0, context.document_indices, log_probs)
        context.add_metric("label_count", label_counts)
        return -F.logsigmoid(0.05 * sums + 1)


TASKS = {
    "test_cross_entropy": CrossEntropyTask(),
    "test_mixed": MixedTask(),
    "test_mixed_encoder": MixedEncoderTask(),
    "test_document": DocumentTask(),
}
