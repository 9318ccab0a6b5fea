"""ZeRO: bucketed parameters, gradients and master weights, all-gathered before each unit and reduced after it."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import nn

from fivefold.distributed.bucket import Bucket, LocalSlice, StoragePolicy
from fivefold.distributed.collectives import start_all_reduce
from fivefold.distributed.in_flight_limits import MAX_REDUCTIONS_IN_FLIGHT
from fivefold.distributed.mesh import DeviceMesh
from fivefold.kernels.gradient_sinks import GradientWriter, accumulate_weight_grad, set_gradient_sink
from fivefold.models.common.parameter_spec import ParameterSpec
from fivefold.models.common.stacked_weight import StackedWeight, collect_weights

_COALESCE_THRESHOLD = 2**18
"""Replicated gradients with fewer elements than this share one all-reduce."""


class ShardedState:
    """Allocates and shards the weights of `units`, the modules that this rank runs."""

    def __init__(
        self,
        units: Sequence[nn.Module],
        mesh: DeviceMesh,
        storage_policy: StoragePolicy,
        fp32_weights: Collection[StackedWeight] = (),
    ) -> None:
        """`fp32_weights` are computed in fp32 regardless of `storage_policy.dtype`."""
        self.mesh = mesh
        self.device = storage_policy.device
        self.dtype = storage_policy.dtype
        buckets_by_weights: dict[tuple[StackedWeight, ...], Bucket] = {}
        self._unit_buckets: dict[nn.Module, list[Bucket]] = {}
        for unit in units:
            self._unit_buckets[unit] = []
            for weights in _group_compatible_weights(collect_weights(unit), fp32_weights):
                if weights not in buckets_by_weights:
                    is_expert = weights[0].specs[0].expert_index is not None
                    axes = (mesh.expert_shards, mesh.expert_replicas) if is_expert else (mesh.shards, mesh.replicas)
                    bucket_policy = (
                        storage_policy._replace(dtype=torch.float32) if weights[0] in fp32_weights else storage_policy
                    )
                    buckets_by_weights[weights] = Bucket(weights, *axes, bucket_policy)
                self._unit_buckets[unit].append(buckets_by_weights[weights])
        self.buckets = list(buckets_by_weights.values())
        self.trainable_buckets = [bucket for bucket in self.buckets if bucket.is_trainable]
        for bucket in self.trainable_buckets:
            for index, weight in enumerate(bucket.weights):
                set_gradient_sink(weight.value, partial(self._accumulate_gradient, bucket, index))
        self._unit_counts = Counter(bucket for buckets in self._unit_buckets.values() for bucket in buckets)
        self._backward_counts: Counter[Bucket] = Counter()
        self._micro_batch_count = 1
        self._pending_reductions: deque[Callable[[], object]] = deque()
        self._deferred_operations: list[Callable[[], None]] | None = None

    def is_primary_replica(self, bucket: Bucket, spec: ParameterSpec) -> bool:
        """Whether this rank is the one replica of `spec` that counts it in reductions and writes it to checkpoints."""
        return bucket.replica_axis.index == 0 and all(getattr(self.mesh, axis).index == 0 for axis in spec.replica_axes)

    def iterate_primary_slices(self) -> Iterator[tuple[Bucket, LocalSlice]]:
        """Yield this rank's primary slices. Across all ranks, they cover every named tensor exactly once."""
        for bucket in self.buckets:
            for local_slice in bucket.local_slices:
                if self.is_primary_replica(bucket, local_slice.spec):
                    yield bucket, local_slice

    @contextmanager
    def gather_unit(self, unit: nn.Module, next_unit: nn.Module | None = None) -> Iterator[None]:
        """Hold the full weights of `unit` for the duration of the context, and prefetch those of `next_unit`."""
        for bucket in self._unit_buckets[unit]:
            bucket.prefetch_parameters()
        for bucket in self._unit_buckets[next_unit] if next_unit else ():
            bucket.prefetch_parameters()
        for bucket in self._unit_buckets[unit]:
            bucket.gather_parameters()
        yield
        for bucket in self._unit_buckets[unit]:
            bucket.release_parameters()

    def wait_for_parameters(self) -> None:
        """Wait for all in-flight parameter all-gathers."""
        for bucket in self.buckets:
            bucket.wait_for_gather()

    def begin_step(self, micro_batch_count: int) -> None:
        self._micro_batch_count = micro_batch_count
        self._backward_counts.clear()
        for bucket in self.trainable_buckets:
            bucket.begin_step()

    def abort_step(self) -> None:
        """Reset the state after a failed CUDA graph capture, in which no kernel or collective was executed."""
        self._pending_reductions.clear()
        self._deferred_operations = None
        for bucket in self.buckets:
            bucket.abort_step()
            for weight in bucket.weights:
                weight.value.grad = None

    @contextmanager
    def defer_weight_gradients(self, deferred_operations: list[Callable[[], None]] | None) -> Iterator[None]:
        """Append weight gradient computations and reductions to `deferred_operations`. With None, run them at once."""
        self._deferred_operations = deferred_operations
        yield
        self._deferred_operations = None

    def _run_or_defer(self, operation: Callable[[], None]) -> None:
        if self._deferred_operations is None:
            operation()
        else:
            self._deferred_operations.append(operation)

    def _accumulate_gradient(self, bucket: Bucket, index: int, write: GradientWriter) -> None:
        self._run_or_defer(partial(bucket.add_gradient, index, write))

    def finish_backward(self, unit: nn.Module) -> None:
        """Call once per micro-batch, after the backward pass of `unit`."""
        self._collect_autograd_gradients(unit)
        self._run_or_defer(partial(self._reduce_if_due, unit))

    def _collect_autograd_gradients(self, unit: nn.Module) -> None:
        """Move the `.grad` that plain PyTorch operations left on the unit's weights into the fp32 buffers.

        A post-accumulate hook would cost the fused kernels a Python call per weight: PyTorch runs it even when
        `backward` returns None.
        """
        for bucket in self._unit_buckets[unit]:
            for weight in bucket.weights:
                parameter = weight._parameters["value"]  # nn.Module.__getattr__ is ten times slower
                if parameter is not None and parameter.grad is not None:
                    accumulate_weight_grad(parameter, parameter.grad)
                    parameter.grad = None

    def _reduce_if_due(self, unit: nn.Module) -> None:
        for bucket in self._unit_buckets[unit]:
            self._backward_counts[bucket] += 1
            period = self._unit_counts[bucket] * (1 if bucket.zero_stage >= 2 else self._micro_batch_count)
            if bucket.is_trainable and self._backward_counts[bucket] % period == 0:
                self._pending_reductions.append(bucket.reduce_gradients())
        self._limit_reductions()

    def _limit_reductions(self, max_in_flight: int = MAX_REDUCTIONS_IN_FLIGHT) -> None:
        while len(self._pending_reductions) > max_in_flight:
            self._pending_reductions.popleft()()

    def end_step(self) -> None:
        """Complete all reductions, so that every bucket's local slice holds the gradient of the global batch."""
        self._limit_reductions(0)
        replica_reductions = [bucket.reduce_replicas() for bucket in self.trainable_buckets]
        for pending in replica_reductions:
            pending.wait()
        for axis in ("tp", "kv", "embedding_stages"):
            self._all_reduce_replicated(axis)

    def _all_reduce_replicated(self, axis_name: str) -> None:
        """Sum the gradients of parameters that are replicated along `axis_name`.

        The replicas have identical bucket layouts, so their local slices cover the same regions.
        """
        axis = getattr(self.mesh, axis_name)
        grads = [
            bucket.gradient[local_slice.span]
            for bucket in self.trainable_buckets
            for local_slice in bucket.local_slices
            if axis_name in local_slice.spec.replica_axes
        ]
        small_grads = [grad for grad in grads if len(grad) < _COALESCE_THRESHOLD]
        reductions = [start_all_reduce(grad, axis) for grad in grads if len(grad) >= _COALESCE_THRESHOLD]
        if small_grads:
            coalesced = start_all_reduce(torch.cat(small_grads), axis).wait()
            torch.split_with_sizes_copy(coalesced, [len(grad) for grad in small_grads], out=small_grads)
        for pending in reductions:
            pending.wait()


def _group_compatible_weights(
    weights: list[StackedWeight], fp32_weights: Collection[StackedWeight]
) -> list[tuple[StackedWeight, ...]]:
    """Group the weights that can share a bucket.

    Each vocabulary weight gets a separate bucket, because it may be tied and its tensor-parallel shards may be uneven.
    """
    groups = defaultdict(list)
    for weight in weights:
        spec = weight.specs[0]
        vocabulary_key = spec.tp_split == "vocabulary" and spec.name
        is_expert = spec.expert_index is not None
        groups[weight.is_trainable, weight in fp32_weights, is_expert, vocabulary_key].append(weight)
    return [tuple(group) for group in groups.values()]
