"""The hooks through which `parallel` shards a model across ranks. The defaults implement a single process."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from fivefold.kernels.attention import compute_attention
from fivefold.kernels.blocked_attention import AttentionOptions
from fivefold.kernels.head_loss import VocabularyShard
from fivefold.models.common.inputs import ModelInputs

ExpertFunction = Callable[[Tensor, Tensor], Tensor]
"""Runs the local experts on rows sorted by expert, given each expert's row count."""


def _identity(x: Tensor) -> Tensor:
    return x


def _compute_attention(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, inputs: ModelInputs) -> Tensor:
    return compute_attention(q, k, v, options, inputs.recompute_policy.attention)


def _run_experts(experts: ExpertFunction, rows: Tensor, group_sizes: Tensor) -> Tensor:
    return experts(rows, group_sizes)


@dataclass
class ParallelHooks:
    gather_tokens: Callable[[Tensor], Tensor] = _identity
    """All-gathers the residual stream's shard into all tokens that this rank computes."""
    reduce_tokens: Callable[[Tensor], Tensor] = _identity
    """Reduces tensor-parallel partial sums into the residual stream's layout."""
    replica_count: int = 1
    """The number of ranks that hold the same gathered tokens."""
    vocabulary_shard: VocabularyShard | None = None
    compute_attention: Callable[[Tensor, Tensor, Tensor, AttentionOptions, ModelInputs], Tensor] = _compute_attention
    """The `AttentionOptions` describe the full sequences."""
    sum_over_sequence: Callable[[Tensor], Tensor] = _identity
    """Sums a tensor over the ranks that each hold a shard of the sequences."""
    run_experts: Callable[[ExpertFunction, Tensor, Tensor], Tensor] = _run_experts
