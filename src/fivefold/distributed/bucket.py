"""A bucket: weights concatenated in one flat buffer, which is sharded equally across the ZeRO ranks.

| stage | 16-bit weights       | fp32 gradients       | fp32 master weights, moments |
| 0     | full                 | full                 | full                         |
| 1     | full                 | full                 | sharded                      |
| 2     | full                 | sharded between uses | sharded                      |
| 3     | sharded between uses | sharded between uses | sharded                      |

The weights are views of the buffer, so an all-gather writes directly to the memory that the kernels read.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fivefold.distributed.collectives import AsyncCollective, start_all_gather, start_all_reduce, start_reduce_scatter
from fivefold.distributed.graph_segments import run_outside_graph
from fivefold.distributed.host_memory import allocate_pinned_zeros
from fivefold.distributed.mesh import MeshAxis
from fivefold.kernels.gradient_sinks import GradientWriter
from fivefold.models.common.parameter_spec import ParameterSpec
from fivefold.models.common.stacked_weight import StackedWeight

_ALIGNMENT = 64  # elements


class StoragePolicy(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    zero_stage: int
    offload: str = "none"


class LocalSlice(NamedTuple):
    """A rectangular region of a named tensor, and its `span` in this rank's shard of the bucket."""

    spec: ParameterSpec
    span: slice

    def get_view(self, local_buffer: Tensor) -> Tensor:
        return local_buffer[self.span].view(len(self.spec.rows), len(self.spec.columns))


class Bucket:
    def __init__(
        self,
        weights: Sequence[StackedWeight],
        shard_axis: MeshAxis,
        replica_axis: MeshAxis,
        storage_policy: StoragePolicy,
    ) -> None:
        device, dtype, zero_stage, offload = storage_policy
        self.shard_axis = shard_axis
        self.replica_axis = replica_axis
        self.zero_stage = zero_stage if shard_axis.size > 1 or offload != "none" else 0
        self.is_trainable = weights[0].is_trainable
        # Matrices come first and are contiguous, because the optimizer applies the same update to all of them.
        self.weights = sorted(weights, key=lambda weight: -len(weight.shape))
        self.spans: list[slice] = []
        padded_numel = 0
        for weight in self.weights:
            self.spans.append(slice(padded_numel, padded_numel + weight.numel))
            padded_numel += -(-weight.numel // _ALIGNMENT) * _ALIGNMENT
        shard_numel = -(-padded_numel // (shard_axis.size * _ALIGNMENT)) * _ALIGNMENT
        self.local_span = slice(shard_axis.index * shard_numel, (shard_axis.index + 1) * shard_numel)
        self.local_slices = list(self._iterate_local_slices())

        def allocate_shard(dtype: torch.dtype, is_offloaded: bool) -> Tensor:
            if is_offloaded and device.type == "cuda":
                return allocate_pinned_zeros(shard_numel, dtype)
            return torch.zeros(shard_numel, dtype=dtype, device=device)

        self.full_parameters = torch.empty(shard_numel * shard_axis.size, dtype=dtype, device=device)
        for weight, span in zip(self.weights, self.spans, strict=True):
            weight.value = nn.Parameter(self.full_parameters[span].view(weight.shape).data, weight.is_trainable)
        self.local_parameters: Tensor
        """This rank's shard, in the compute dtype."""
        if self.zero_stage == 3:
            self.local_parameters = allocate_shard(dtype, offload == "parameters")
        else:
            self.local_parameters = self.full_parameters[self.local_span].zero_()
        is_master = weights[0].has_no_master_copy or (dtype == torch.float32 and offload != "optimizer")
        self.master = self.local_parameters if is_master else allocate_shard(torch.float32, offload != "none")
        self._full_gradient: Tensor | None = None
        self._gradient: Tensor | None = None
        self._allocate_gradient = lambda: allocate_shard(torch.float32, offload != "none")
        self._unwritten_indices = set(range(len(self.weights)))
        self.is_reduced = False
        """Whether a gradient reduction has been started in this step."""
        self._pending_gather: AsyncCollective | None = None
        self._is_gathered = False
        self.release_parameters()

    def _iterate_local_slices(self) -> Iterator[LocalSlice]:
        shard_numel = self.local_span.stop - self.local_span.start
        for weight, span in zip(self.weights, self.spans, strict=True):
            spec_offset = span.start - self.local_span.start  # relative to this rank's shard, so it may be negative
            for spec in weight.specs:
                start = max(0, -spec_offset)
                stop = min(spec.numel, shard_numel - spec_offset)
                for region_offset, region in spec.iterate_regions(start, stop):
                    local_start = spec_offset + region_offset
                    yield LocalSlice(region, slice(local_start, local_start + region.numel))
                spec_offset += spec.numel

    # Weights

    def prefetch_parameters(self) -> None:
        """Start the all-gather of the weights: before each use under ZeRO-3, and after each update under 1 and 2."""
        if not self._is_gathered:
            if self.zero_stage == 3:
                self.full_parameters.untyped_storage().resize_(self.full_parameters.nbytes)
            self._pending_gather = start_all_gather(self.full_parameters, self.local_parameters, self.shard_axis)
            self._is_gathered = True

    def gather_parameters(self) -> None:
        self.prefetch_parameters()
        if self.zero_stage in (1, 2):  # the optimizer step started this all-gather, outside any CUDA graph
            run_outside_graph(self.wait_for_gather)
        else:
            self.wait_for_gather()

    def wait_for_gather(self) -> None:
        if self._pending_gather:
            self._pending_gather.wait()
            self._pending_gather = None

    def release_parameters(self) -> None:
        if self.zero_stage == 3:
            self.full_parameters.untyped_storage().resize_(0)
            self._is_gathered = False

    def publish_parameters(self) -> None:
        """Invalidate the gathered parameters. Call after `local_parameters` has changed."""
        self._is_gathered = False
        if self.zero_stage < 3:
            self.prefetch_parameters()

    # Gradients

    @property
    def gradient(self) -> Tensor:
        """This rank's shard of the fp32 gradient, allocated on first access."""
        if self._gradient is None:
            if self.zero_stage >= 2:
                self._gradient = self._allocate_gradient()
            else:
                self._gradient = self._ensure_full_gradient()[self.local_span]
        return self._gradient

    def _ensure_full_gradient(self) -> Tensor:
        if self._full_gradient is None:
            self._full_gradient = torch.empty_like(self.full_parameters, dtype=torch.float32)
        return self._full_gradient

    def add_gradient(self, index: int, write: GradientWriter) -> None:
        destination = self._ensure_full_gradient()[self.spans[index]].view(self.weights[index].value.shape)
        overwrite = index in self._unwritten_indices
        write(destination, overwrite)
        self._unwritten_indices.discard(index)

    def begin_step(self) -> None:
        self.is_reduced = False

    def abort_step(self) -> None:
        self._pending_gather = None
        self.release_parameters()
        self._unwritten_indices = set(range(len(self.weights)))
        if self.zero_stage >= 2:
            self._full_gradient = None

    def resume_accumulation(self) -> None:
        """Convert the reduced gradient back into per-rank partial sums, so that more gradients can be accumulated."""
        self.gradient.div_(self.replica_axis.size)
        if self.zero_stage < 2:
            full_gradient = self._ensure_full_gradient()
            full_gradient[: self.local_span.start] = 0
            full_gradient[self.local_span.stop :] = 0
            self._unwritten_indices = set()
            self.is_reduced = False

    def reduce_gradients(self) -> Callable[[], object]:
        """Start reducing the accumulated gradients into each rank's shard. Return a function that completes it."""
        full_gradient = self._ensure_full_gradient()
        for index in self._unwritten_indices:
            full_gradient[self.spans[index]].zero_()
        self._unwritten_indices = set(range(len(self.weights)))
        was_reduced = self.is_reduced
        self.is_reduced = True
        if self.zero_stage < 2:
            if self.shard_axis.size > 1:
                return start_reduce_scatter(full_gradient, self.gradient, self.shard_axis).wait
            return start_all_reduce(full_gradient, self.replica_axis).wait
        local_gradient = self.gradient
        self._full_gradient = None
        if not was_reduced and local_gradient.device == full_gradient.device:
            return start_reduce_scatter(full_gradient, local_gradient, self.shard_axis).wait
        pending = start_reduce_scatter(full_gradient, full_gradient[self.local_span], self.shard_axis)
        if was_reduced:
            return lambda: local_gradient.add_(pending.wait().to(local_gradient.device))
        return lambda: local_gradient.copy_(pending.wait())

    def reduce_replicas(self) -> AsyncCollective:
        """Start the step's final all-reduce, across the replicas of this shard, unless `reduce_gradients` did it."""
        needs_reduction = self.zero_stage >= 2 or self.shard_axis.size > 1
        return start_all_reduce(self.gradient, self.replica_axis if needs_reduction else MeshAxis())
