"""Muon: updates each hidden matrix with its orthogonalized momentum.

Orthogonalization needs the full named tensor, however it is sharded. The matrices of a pipeline stage are assigned
round-robin to its ranks. Each rank gathers the shards of its matrix, orthogonalizes it and scatters the shards back.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from fivefold.distributed.bucket import Bucket, LocalSlice
from fivefold.distributed.collectives import all_to_all
from fivefold.distributed.zero import ShardedState
from fivefold.kernels.compilation import fuse_kernel_on_cuda
from fivefold.models.common.parameter_spec import ParameterSpec
from fivefold.optim.adamw import AdamW
from fivefold.optim.optimizer_step import OptimizerStep
from fivefold.optim.state_streaming import StreamedOperand
from fivefold.optim.stochastic_rounding import generate_random_bits
from fivefold.optim.update_chunks import ChunkPlanner, UpdateChunk
from fivefold.optim.update_kernels import store_moment

# The quintic of Jordan et al., "Muon: an optimizer for hidden layers in neural networks" (2024).
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_ITERATIONS = 5
_DEFAULT_MOMENTUM = 0.95
_ADAMW_RMS = 0.2  # updates are scaled to about the RMS of AdamW's, so that both use one learning rate


def orthogonalise(x: Tensor) -> Tensor:
    """Run in fp32: the iteration amplifies rounding errors, so in bf16 the result would depend on the layout."""
    is_tall = x.shape[0] > x.shape[1]
    x = (x.T if is_tall else x) / x.square().sum().sqrt().clamp(min=1e-7)
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T if is_tall else x


@dataclass
class _ShardedMatrix:
    local_slices: list[tuple[Bucket, LocalSlice]] = field(default_factory=list)
    specs_by_peer: dict[int, list[ParameterSpec]] = field(default_factory=lambda: defaultdict(list))
    """The shards of every peer. Set only on the rank that orthogonalizes the matrix."""


class DistributedOrthogonalizer:
    def __init__(self, state: ShardedState, local_slices: Iterable[tuple[Bucket, LocalSlice]]) -> None:
        self.state = state
        self.axis = state.mesh.stage_peers
        matrices: dict[str, _ShardedMatrix] = defaultdict(_ShardedMatrix)
        for bucket, local_slice in local_slices:
            matrices[local_slice.spec.name].local_slices.append((bucket, local_slice))
        local_specs = {
            name: [local_slice.spec for _, local_slice in matrix.local_slices] for name, matrix in matrices.items()
        }
        gathered_specs = [local_specs] * self.axis.size
        if self.axis.size > 1:
            with self.axis.wait_context:
                dist.all_gather_object(gathered_specs, local_specs, self.axis.group)
        shapes = {name: specs[0].full_shape for peer_specs in gathered_specs for name, specs in peer_specs.items()}
        # Sorted by shape, so that the matrices of one round take equally long.
        names = sorted(shapes, key=lambda name: (shapes[name], name))
        self.rounds: list[list[_ShardedMatrix]] = []
        for start in range(0, len(names), self.axis.size):
            self.rounds.append([matrices[name] for name in names[start : start + self.axis.size]])
        for name in names[self.axis.index :: self.axis.size]:
            matrices[name].specs_by_peer = {
                peer: peer_specs.get(name, []) for peer, peer_specs in enumerate(gathered_specs)
            }

    def step(
        self,
        advance_momentum: Callable[[Bucket, LocalSlice], Tensor],
        apply_update: Callable[[Bucket, LocalSlice, Tensor], None],
    ) -> None:
        """For each local slice, orthogonalize the result of `advance_momentum` and pass it to `apply_update`."""
        peer_count = self.axis.size
        for matrices in self.rounds:
            local_slices = [entry for matrix in matrices for entry in matrix.local_slices]
            directions = [torch.empty(0, device=self.state.device)]
            for bucket, local_slice in local_slices:
                directions.append(advance_momentum(bucket, local_slice))

            send_sizes = [0] * peer_count
            for peer, matrix in enumerate(matrices):
                send_sizes[peer] = sum(local_slice.spec.numel for _, local_slice in matrix.local_slices)
            specs_by_peer = matrices[self.axis.index].specs_by_peer if self.axis.index < len(matrices) else {}
            receive_sizes = [sum(spec.numel for spec in specs_by_peer.get(peer, [])) for peer in range(peer_count)]
            received_specs = [spec for specs in specs_by_peer.values() for spec in specs]

            received_shards = self._exchange_shards(torch.cat(directions), send_sizes, receive_sizes)
            updates = self._exchange_shards(
                self._orthogonalize_shards(received_shards, received_specs), receive_sizes, send_sizes
            )
            local_sizes = [local_slice.spec.numel for _, local_slice in local_slices]
            for (bucket, local_slice), update in zip(local_slices, updates.split(local_sizes), strict=True):
                apply_update(bucket, local_slice, update)

    def _exchange_shards(self, x: Tensor, send_sizes: list[int], receive_sizes: list[int]) -> Tensor:
        return all_to_all(x, self.axis, send_sizes, receive_sizes) if self.axis.size > 1 else x

    @staticmethod
    def _orthogonalize_shards(flat_shards: Tensor, specs: list[ParameterSpec]) -> Tensor:
        """Map concatenated shards to the same shards of the orthogonalized matrix. Replicated shards are equal."""
        if not specs:
            return flat_shards
        matrix = flat_shards.new_empty(specs[0].full_shape[::-1] if specs[0].is_transposed else specs[0].full_shape)
        regions = [
            (slice(spec.rows.start, spec.rows.stop), slice(spec.columns.start, spec.columns.stop)) for spec in specs
        ]
        for region, shard in zip(regions, flat_shards.split([spec.numel for spec in specs]), strict=True):
            matrix[region] = shard.view_as(matrix[region])
        matrix = orthogonalise(matrix) * (_ADAMW_RMS * max(matrix.shape) ** 0.5)
        return torch.cat([matrix[region].flatten() for region in regions])


@fuse_kernel_on_cuda
def advance_muon_momentum(
    gradient: Tensor,
    exp_avg: Tensor,
    scalars: Tensor,
    row_keys: Tensor | None = None,
    column_keys: Tensor | None = None,
    step_key: Tensor | None = None,
) -> Tensor:
    """Returns the Nesterov direction."""
    scale, momentum, one_minus_momentum = scalars.unbind()
    gradient = gradient * scale
    random_bits = generate_random_bits(row_keys, column_keys, step_key)
    exp_avg = store_moment(exp_avg, exp_avg.float().lerp(gradient, one_minus_momentum), random_bits, 0)
    return gradient.lerp(exp_avg, momentum)


class Muon(AdamW):
    """Parameters other than the hidden matrices get AdamW's update."""

    def get_state_keys(self, spec: ParameterSpec | None) -> tuple[str, ...]:
        return ("exp_avg",) if spec and spec.is_hidden_matrix else self.state_keys

    def get_chunk_key(self, spec: ParameterSpec) -> str | None:
        return None if spec.is_hidden_matrix else ""

    def plan_updates(self, state: ShardedState, chunk_planner: ChunkPlanner, inactive_names: frozenset[str]) -> None:
        matrix_slices = []
        self._chunks: dict[tuple[Bucket, int], UpdateChunk] = {}
        for bucket in state.trainable_buckets:
            for local_slice in bucket.local_slices:
                spec = local_slice.spec
                if spec.is_hidden_matrix and not spec.is_frozen and spec.name not in inactive_names:
                    matrix_slices.append((bucket, local_slice))
                    self._chunks[bucket, local_slice.span.start] = next(chunk_planner.split_blocks([local_slice], None))
        self._orthogonalizer = DistributedOrthogonalizer(state, matrix_slices)

    def begin_step(self, step: OptimizerStep) -> None:
        momentum = _DEFAULT_MOMENTUM if self.config.momentum is None else self.config.momentum
        scalars = step.upload_values([step.gradient_scale, momentum, 1 - momentum])
        self._orthogonalizer.step(partial(self._advance_momentum, step, scalars), partial(self._apply_direction, step))

    def _advance_momentum(
        self, step: OptimizerStep, scalars: Tensor, bucket: Bucket, local_slice: LocalSlice
    ) -> Tensor:
        chunk = self._chunks[bucket, local_slice.span.start]
        operands = [
            StreamedOperand(chunk.get_view(bucket.gradient), is_written=False),
            StreamedOperand(chunk.get_view(step.moments["exp_avg"][bucket])),
        ]
        rounding_keys = step.get_rounding_keys(chunk)
        with step.streamer.stage_operands(operands) as (gradient, exp_avg):
            return advance_muon_momentum(gradient, exp_avg, scalars, *rounding_keys).flatten()

    def _apply_direction(self, step: OptimizerStep, bucket: Bucket, local_slice: LocalSlice, direction: Tensor) -> None:
        lr, decay_factor = step.get_group(local_slice.spec).get_lr_and_decay_factor(step.lr, self.config)
        with step.modify_weights(bucket, UpdateChunk(local_slice.span), []) as (master, working, _):
            master.mul_(decay_factor).sub_(direction, alpha=lr)
            if working is not None:
                working.copy_(master)
