"""Expert parallelism: each rank holds a subset of the experts, and all-to-alls dispatch and combine the tokens."""

from functools import partial

import torch
from torch import Tensor

from fivefold.distributed.collectives import all_to_all, all_to_all_differentiable, apply_with_adjoint
from fivefold.distributed.layout import get_partition_range
from fivefold.distributed.mesh import DeviceMesh, MeshAxis
from fivefold.models.common.parallel_hooks import ExpertFunction
from fivefold.models.common.stacked_weight import collect_weights
from fivefold.models.transformer import Transformer


def apply_expert_parallel(model: Transformer, mesh: DeviceMesh) -> None:
    assert model.architecture.moe
    local_experts = get_partition_range(model.architecture.moe.num_experts, mesh.ep.size, mesh.ep.index)
    for weight in collect_weights(model):
        weight.specs = [
            spec for spec in weight.specs if spec.expert_index is None or spec.expert_index in local_experts
        ]
    model.parallel_hooks.run_experts = partial(_dispatch_and_combine, axis=mesh.ep)


def _dispatch_and_combine(run_experts: ExpertFunction, rows: Tensor, token_counts: Tensor, axis: MeshAxis) -> Tensor:
    """Every rank joins every all-to-all, even with zero tokens, so an unused expert cannot cause a deadlock."""
    send_counts = token_counts.view(axis.size, -1)  # [destination rank, its local expert]
    device_receive_counts = all_to_all(send_counts, axis, [1] * axis.size, [1] * axis.size)  # [source rank, expert]
    with axis.wait_context:  # NCCL needs the split sizes on the host
        send_counts, receive_counts = torch.stack([send_counts, device_receive_counts]).cpu()
    send_sizes = send_counts.sum(1).tolist()
    receive_sizes = receive_counts.sum(1).tolist()
    order_by_expert = partial(_transpose_row_groups, group_sizes=receive_counts)
    order_by_rank = partial(_transpose_row_groups, group_sizes=receive_counts.T)
    rows = all_to_all_differentiable(rows, axis, send_sizes, receive_sizes)
    rows = apply_with_adjoint(rows, order_by_expert, order_by_rank)
    rows = run_experts(rows, device_receive_counts.sum(0))
    rows = apply_with_adjoint(rows, order_by_rank, order_by_expert)
    return all_to_all_differentiable(rows, axis, receive_sizes, send_sizes)


def _transpose_row_groups(rows: Tensor, group_sizes: Tensor) -> Tensor:
    """Reorder groups of `group_sizes[i, j]` rows from (i, j) order to (j, i) order."""
    groups = rows.split(group_sizes.flatten().tolist())
    column_count = group_sizes.shape[1]
    return torch.cat([group for j in range(column_count) for group in groups[j::column_count]])
