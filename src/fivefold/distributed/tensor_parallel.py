"""Tensor parallelism: attention heads, the MLP's intermediate dimension and the vocabulary are sharded across ranks.

With sequence parallelism, the residual stream is also sharded by token. Without it, the residual stream is replicated
and each rank holds a partial sum of its gradient. In both cases, each rank computes a partial sum of the gradient of
every unsharded weight.
"""

from dataclasses import replace
from functools import partial

from fivefold.distributed.collectives import all_gather_tensor, all_reduce_sum, apply_with_adjoint, reduce_scatter_sum
from fivefold.distributed.layout import get_partition_range
from fivefold.distributed.mesh import DeviceMesh
from fivefold.kernels.head_loss import VocabularyShard
from fivefold.models.common.parameter_spec import ParameterSpec
from fivefold.models.common.stacked_weight import collect_weights
from fivefold.models.transformer import Transformer


def apply_tensor_parallel(model: Transformer, mesh: DeviceMesh) -> None:
    axis = mesh.tp
    hooks = model.parallel_hooks
    for weight in collect_weights(model):
        weight.specs = [_shard_spec(spec, mesh) for spec in weight.specs]
    all_gather = partial(all_gather_tensor, axis=axis)
    reduce_scatter = partial(reduce_scatter_sum, axis=axis)
    all_reduce = partial(all_reduce_sum, axis=axis)
    if mesh.layout.sequence_parallel:
        hooks.gather_tokens = lambda x: apply_with_adjoint(x, all_gather, reduce_scatter)
        hooks.reduce_tokens = lambda x: apply_with_adjoint(x, reduce_scatter, all_gather)
    else:
        hooks.reduce_tokens = lambda x: apply_with_adjoint(x, all_reduce, all_reduce)
    hooks.replica_count = axis.size
    first_token_id = model.embedding.token_embedding.specs[0].rows.start
    max_shard_size = len(get_partition_range(model.architecture.vocab_size, axis.size, 0))
    hooks.vocabulary_shard = VocabularyShard(first_token_id, max_shard_size, lambda x: all_gather(x[None]))


def get_sequence_parallel_slice(token_count: int, mesh: DeviceMesh) -> slice:
    """Return the slice of a micro-batch's tokens that is in this rank's residual stream."""
    if not mesh.layout.sequence_parallel:
        return slice(0, token_count)
    local_range = get_partition_range(token_count, mesh.tp.size, mesh.tp.index)
    return slice(local_range.start, local_range.stop)


def _shard_spec(spec: ParameterSpec, mesh: DeviceMesh) -> ParameterSpec:
    def shard_range(full_range: range, replica_count: int = 1) -> range:
        local_range = get_partition_range(
            len(full_range), mesh.tp.size // replica_count, mesh.tp.index // replica_count
        )
        return full_range[local_range.start : local_range.stop]

    if spec.tp_split is None:
        return replace(spec, replica_axes=("tp",))
    if spec.tp_split == "columns":
        return replace(spec, columns=shard_range(spec.columns))
    if spec.tp_split == "kv_heads" and mesh.kv.size > 1:
        return replace(spec, rows=shard_range(spec.rows, mesh.kv.size), replica_axes=("kv",))
    return replace(spec, rows=shard_range(spec.rows))
