"""LAMB. Its trust ratio is the norm of a named tensor divided by the norm of its Adam direction, clamped.

From You et al., "Large batch optimization for deep learning: training BERT in 76 minutes" (2019). Both norms cover the
full tensor, however it is sharded, so a step has one small all-reduce between two passes over the weights.
"""

import itertools
from collections.abc import Iterable

import torch
from torch import Tensor

from fivefold.distributed.bucket import Bucket
from fivefold.distributed.collectives import start_all_reduce
from fivefold.distributed.name_order import all_gather_names
from fivefold.distributed.zero import ShardedState
from fivefold.kernels.compilation import fuse_kernel
from fivefold.models.common.parameter_spec import ParameterSpec
from fivefold.optim.adamw import ADAM_STATE_KEYS, get_bias_corrections
from fivefold.optim.optimizer_step import OptimizerStep, PlannedUpdate
from fivefold.optim.parameter_groups import ParameterGroup
from fivefold.optim.state_streaming import StreamedOperand
from fivefold.optim.stochastic_rounding import generate_random_bits
from fivefold.optim.update_chunks import ChunkPlanner
from fivefold.optim.update_kernels import advance_moments, store_weights
from fivefold.optim.update_rule import UpdateRule


def compute_trust_ratios(squared_norms: Tensor, min_ratio: float, max_ratio: float) -> Tensor:
    """`squared_norms` is [..., 2]: the squared norms of the weights and of the direction."""
    weight_norm, direction_norm = squared_norms.sqrt().unbind(-1)
    # A zero tensor, such as a new bias, would otherwise never be updated.
    ratios = (weight_norm / direction_norm).clamp(min_ratio, max_ratio)
    return torch.where(weight_norm * direction_norm > 0, ratios, 1.0)


class TrustRatioReducer:
    """All-reduces the norms of sharded tensors into trust ratios. The constructor is a collective call."""

    def __init__(self, state: ShardedState, min_ratio: float, max_ratio: float) -> None:
        self.state = state
        self.min_ratio = min_ratio
        self.max_ratio = max_ratio
        self._primary_slices = {
            (bucket, local_slice.spec.name) for bucket, local_slice in state.iterate_primary_slices()
        }
        self._local_names = {
            local_slice.spec.name for bucket in state.trainable_buckets for local_slice in bucket.local_slices
        }
        with state.mesh.world.wait_context:
            names = all_gather_names(self._local_names, state.mesh.world.group if state.mesh.world.size > 1 else None)
        self._name_indices = {name: index for index, name in enumerate(names)}

    def compute_ratios(self, terms: Iterable[tuple[Bucket, str, Tensor]]) -> dict[str, Tensor]:
        """`terms` holds the squared norms [weights, direction] of each local chunk, on the device."""
        sums = torch.zeros(len(self._name_indices), 2, dtype=torch.float64, device=self.state.device)
        for bucket, name, term in terms:
            if (bucket, name) in self._primary_slices:
                sums[self._name_indices[name]].add_(term)
        sums = start_all_reduce(sums, self.state.mesh.world).wait()
        ratios = compute_trust_ratios(sums, self.min_ratio, self.max_ratio).float()
        return {name: ratios[self._name_indices[name]] for name in self._local_names}


def _compute_direction(master: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, scalars: Tensor) -> Tensor:
    correction, eps, weight_decay = scalars[-3:].unbind()
    return correction * exp_avg.float() / (exp_avg_sq.float().sqrt() + eps) + weight_decay * master


@fuse_kernel
def compute_lamb_norms(
    master: Tensor,
    gradient: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    scalars: Tensor,
    row_keys: Tensor | None = None,
    column_keys: Tensor | None = None,
    step_key: Tensor | None = None,
) -> Tensor:
    """LAMB's first pass: advances the moments, and returns the squared norms of the weights and of the direction."""
    scale, _, _, one_minus_beta1, one_minus_beta2 = scalars[:5].unbind()
    random_bits = generate_random_bits(row_keys, column_keys, step_key)
    exp_avg, exp_avg_sq = advance_moments(
        gradient * scale, exp_avg, exp_avg_sq, one_minus_beta1, one_minus_beta2, random_bits
    )
    return torch.stack([master.square().sum(), _compute_direction(master, exp_avg, exp_avg_sq, scalars).square().sum()])


@fuse_kernel
def apply_lamb(
    master: Tensor, working: Tensor | None, exp_avg: Tensor, exp_avg_sq: Tensor, scalars: Tensor, trust_ratio: Tensor
) -> None:
    """LAMB's second pass. Recomputing the direction takes less memory traffic than storing it."""
    _, decay_factor, lr = scalars[:3].unbind()
    store_weights(
        master,
        working,
        master * decay_factor - lr * trust_ratio * _compute_direction(master, exp_avg, exp_avg_sq, scalars),
    )


class Lamb(UpdateRule):
    state_keys = ADAM_STATE_KEYS
    supports_bf16_state = True
    _reducer: TrustRatioReducer | None = None

    def get_coefficients(self, lr: float, group: ParameterGroup, step: int) -> Iterable[float]:
        config = self.config
        group_lr, decay_factor = group.get_lr_and_decay_factor(lr, config)
        group_lr, first_correction, root_correction = get_bias_corrections(config, group_lr, step)
        weight_decay = 0.0
        if group.has_weight_decay and config.independent_decay is None:
            # LAMB's own decay is part of the direction, so the trust ratio scales it.
            decay_factor = 1.0
            weight_decay = config.weight_decay
        beta1, beta2 = config.betas
        correction = root_correction / first_correction
        return decay_factor, group_lr, 1 - beta1, 1 - beta2, correction, config.eps * root_correction, weight_decay

    def get_chunk_key(self, spec: ParameterSpec) -> str:
        return spec.name

    def plan_updates(self, state: ShardedState, chunk_planner: ChunkPlanner, inactive_names: frozenset[str]) -> None:
        if self._reducer is None:
            self._reducer = TrustRatioReducer(state, self.config.trust_min, self.config.trust_max)

    def begin_step(self, step: OptimizerStep) -> None:
        """The first pass: advance the moments and compute the trust ratios."""
        terms = []
        for update in itertools.chain.from_iterable(step.updates.values()):
            master_operand = StreamedOperand(update.chunk.get_view(update.bucket.master), is_written=False)
            operands = [master_operand, step.get_gradient_operand(update), *step.get_state_operands(update)]
            scalars = step.get_scalars(update.group)
            rounding_keys = step.get_rounding_keys(update.chunk)
            with step.streamer.stage_operands(operands) as (master, gradient, exp_avg, exp_avg_sq):
                squared_norms = compute_lamb_norms(master, gradient, exp_avg, exp_avg_sq, scalars, *rounding_keys)
            terms.append((update.bucket, update.key, squared_norms))
        step.streamer.synchronize()  # the second pass uploads the moments that this one downloads
        assert self._reducer is not None
        self._trust_ratios = self._reducer.compute_ratios(terms)

    def update_chunk(self, step: OptimizerStep, update: PlannedUpdate) -> None:
        operands = step.get_state_operands(update, is_written=False)
        scalars = step.get_scalars(update.group)
        with step.modify_weights(update.bucket, update.chunk, operands) as (master, working, (exp_avg, exp_avg_sq)):
            apply_lamb(master, working, exp_avg, exp_avg_sq, scalars, self._trust_ratios[update.key])
