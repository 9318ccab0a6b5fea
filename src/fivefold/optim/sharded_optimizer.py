"""The optimizer over one rank's shards: the gradient norm, the moments and the update."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from fivefold.config import OptimizerConfig
from fivefold.distributed.bucket import Bucket
from fivefold.distributed.host_memory import allocate_pinned_zeros
from fivefold.distributed.in_flight_limits import STREAMED_CHUNK_LENGTH
from fivefold.distributed.zero import ShardedState
from fivefold.models.common.architecture import Architecture
from fivefold.models.common.parameter_spec import ParameterSpec
from fivefold.optim.base_optimizer import BaseOptimizer
from fivefold.optim.optimizer_step import OptimizerStep, PlannedUpdate
from fivefold.optim.parameter_groups import ParameterGroup
from fivefold.optim.state_streaming import StateStreamer, is_offloaded
from fivefold.optim.stochastic_rounding import hash_to_int32
from fivefold.optim.update_chunks import ChunkPlanner
from fivefold.optim.update_kernels import compute_sum_of_squares

_MAX_CPU_UPDATE_ELEMENTS = 2**22  # elements; bounds the temporaries of an uncompiled update


class ShardedOptimizer(BaseOptimizer):
    def __init__(
        self, state: ShardedState, config: OptimizerConfig, model: Architecture | None = None, seed: int = 0
    ) -> None:
        super().__init__(config, model)
        self.state = state
        self.update_callback: Callable[[Bucket, slice, Tensor], None] | None = None
        """If set, receives the amount that a step subtracts from each span of the master weights."""
        self._seed = seed
        self._rounds_moments = config.state_dtype == "bf16" and bool(self.get_state_keys(None))
        self._chunk_planner = ChunkPlanner(state.device, self._rounds_moments)
        self._streamer = StateStreamer(state.device)
        self.moments = {
            state_key: {bucket: self._allocate_moment(bucket) for bucket in state.trainable_buckets}
            for state_key in self.get_state_keys(None)
        }
        self.inactive_names: frozenset[str] = frozenset()
        self.missed_updates: Counter[str] = Counter()
        max_length = _MAX_CPU_UPDATE_ELEMENTS if state.device.type == "cpu" else None
        flat_planner = ChunkPlanner(state.device, needs_rounding_keys=False)
        self._grad_norm_spans = [
            (bucket, chunk.span)
            for bucket in state.trainable_buckets
            for chunk, _ in flat_planner.plan_chunks(
                bucket, functools.partial(self._get_grad_norm_key, bucket), max_length
            )
        ]
        self._plan_updates()

    def _allocate_moment(self, bucket: Bucket) -> Tensor:
        dtype = torch.bfloat16 if self._rounds_moments else torch.float32
        if is_offloaded(bucket.master, self.state.device):
            return allocate_pinned_zeros(len(bucket.master), dtype)
        return torch.zeros_like(bucket.master, dtype=dtype)

    def _get_max_chunk_length(self, bucket: Bucket) -> int | None:
        if self.state.device.type == "cpu":
            return _MAX_CPU_UPDATE_ELEMENTS
        return STREAMED_CHUNK_LENGTH if is_offloaded(bucket.master, self.state.device) else None

    def set_inactive_names(self, names: frozenset[str]) -> None:
        """Later steps leave these tensors and their moments unchanged. Collective call."""
        if names != self.inactive_names:
            self.inactive_names = names
            self._plan_updates()

    def set_missed_updates(self, counts: Mapping[str, int]) -> None:
        self.missed_updates = +Counter(counts)
        self._plan_chunks()

    def _plan_chunks(self) -> None:
        def get_chunk_key(spec: ParameterSpec) -> tuple[ParameterGroup, str] | None:
            rule_key = self.rule.get_chunk_key(spec)
            if rule_key is None or spec.name in self.inactive_names:
                return None
            group = self._get_update_group(spec)
            return group._replace(missed_updates=self.missed_updates[spec.name]), rule_key

        self._updates: dict[Bucket, list[PlannedUpdate]] = {}
        for bucket in self.state.trainable_buckets:
            chunks = self._chunk_planner.plan_chunks(bucket, get_chunk_key, self._get_max_chunk_length(bucket))
            self._updates[bucket] = [PlannedUpdate(bucket, chunk, group, key) for chunk, (group, key) in chunks]

    def _plan_updates(self) -> None:
        self._plan_chunks()
        self.rule.plan_updates(self.state, self._chunk_planner, self.inactive_names)

    def _get_update_group(self, spec: ParameterSpec) -> ParameterGroup:
        return self.get_group(spec)

    def _get_grad_norm_key(self, bucket: Bucket, spec: ParameterSpec) -> bool | None:
        return self.state.is_primary_replica(bucket, spec) or None

    def compute_squared_grad_norm(self) -> Tensor:
        """Return this rank's partial sum of the global gradient's squared norm."""
        gradients = [bucket.gradient[span] for bucket, span in self._grad_norm_spans]
        if gradients and all(gradient.is_cuda for gradient in gradients):  # few kernel launches, and tree reductions
            return torch.stack(torch._foreach_norm(gradients)).double().square().sum()
        terms = [compute_sum_of_squares(gradient) for gradient in gradients]
        if not terms:
            return torch.zeros((), dtype=torch.float64, device=self.state.device)
        return torch.stack(terms).sum(dtype=torch.float64).to(self.state.device)

    def step(self, lr: float, gradient_scale: float) -> None:
        """Offloaded state is up to date in host memory when this returns."""
        self.update_count += 1
        self.missed_updates.update(self.inactive_names)
        self.state.wait_for_parameters()

        def get_coefficients(group: ParameterGroup) -> Iterable[float]:
            return self.get_coefficients(lr, group, self.update_count - group.missed_updates)

        step = OptimizerStep(
            lr=lr,
            gradient_scale=gradient_scale,
            device=self.state.device,
            updates=self._updates,
            moments=self.moments,
            streamer=self._streamer,
            get_group=self._get_update_group,
            get_coefficients=get_coefficients,
            update_callback=self.update_callback,
            rounding_seed=hash_to_int32(f"{self._seed}/{self.update_count}") if self._rounds_moments else None,
        )
        try:
            self.rule.begin_step(step)
            for bucket, updates in self._updates.items():
                for update in updates:
                    self.rule.update_chunk(step, update)
                bucket.publish_parameters()
        finally:
            self._streamer.synchronize()
