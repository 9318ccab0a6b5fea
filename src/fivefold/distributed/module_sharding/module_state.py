"""Rebinds a module's parameters, keeping their identity, to views of ZeRO buckets, which also hold the gradients."""

import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fivefold.distributed.bucket import Bucket, StoragePolicy
from fivefold.distributed.collectives import all_gather_tensor
from fivefold.distributed.mesh import DeviceMesh
from fivefold.distributed.module_sharding.freeze_tracker import FreezeTracker
from fivefold.distributed.module_sharding.meta_init import MetaInitializer, make_placeholder
from fivefold.distributed.module_sharding.module_spec import ModuleSpec
from fivefold.distributed.module_sharding.on_demand import OnDemandCollectives
from fivefold.distributed.module_sharding.sharding_units import find_sharding_units
from fivefold.distributed.object_collectives import broadcast_tensor
from fivefold.distributed.zero import ShardedState
from fivefold.kernels.gradient_sinks import GradientWriter, set_gradient_sink
from fivefold.kernels.matmul import accumulate_into
from fivefold.models.common.parameter_spec import ParameterSpec
from fivefold.models.common.stacked_weight import StackedWeight
from fivefold.utils.errors import UserError

_TARGET_BUCKET_NUMEL = 2**23
"""Unless each unit needs a separate bucket, adjacent units share one up to this element count."""
_STATE_BY_PARAMETER = WeakIdKeyDictionary()


def get_module_state(parameter: Tensor) -> "ShardedModuleState | None":
    """Return the state that manages `parameter`, or None. A copy of a managed parameter is not managed."""
    state_reference = _STATE_BY_PARAMETER.get(parameter)
    return state_reference() if state_reference else None


class ParameterBinding(NamedTuple):
    """The location of a parameter in a bucket."""

    bucket: Bucket
    weight_index: int
    rows: slice
    """The parameter's elements in the flattened weight, which may stack several parameters."""
    view: Tensor


class ShardedModuleState(ShardedState):
    """Construction is a collective call. The master weights are initially zero."""

    def __init__(
        self,
        model: ModuleSpec,
        mesh: DeviceMesh,
        storage_policy: StoragePolicy,
        stacks: Iterable[Sequence[Tensor]] = (),
        fp32_parameters: Collection[Tensor] = (),
    ) -> None:
        """Each of `stacks` is stored contiguously, as one matrix for a fused kernel. `fp32_parameters` stay in fp32."""
        self.model = model
        self.units = find_sharding_units(model.module)
        specs: dict[Tensor, ParameterSpec] = {
            parameter: model.parameter_specs[name] for name, parameter in model.parameters.items()
        }
        stack_by_parameter: dict[Tensor, Sequence[Tensor]] = {}
        for stack in stacks:
            is_uniformly_frozen = len({specs[parameter].is_frozen for parameter in stack}) == 1
            if is_uniformly_frozen:
                stack_by_parameter.update(dict.fromkeys(stack, stack))
        self._stacked_parameters: dict[StackedWeight, Sequence[Tensor]] = {}
        has_sharded_gradients = storage_policy.zero_stage >= 2 and mesh.shards.size > 1
        self.parameter_groups = self._group_parameters(has_sharded_gradients or storage_policy.offload == "parameters")
        weight_lists = []
        for group in self.parameter_groups:
            weight_list = nn.ModuleList()
            for parameter in group:
                stacked_parameters = stack_by_parameter.get(parameter, [parameter])
                if stacked_parameters[0] is not parameter:
                    continue
                weight = StackedWeight(specs[member] for member in stacked_parameters)
                weight.is_trainable = not weight.specs[0].is_frozen
                self._stacked_parameters[weight] = stacked_parameters
                weight_list.append(weight)
            weight_lists.append(weight_list)
        fp32_weights = {
            weight
            for weight, stacked_parameters in self._stacked_parameters.items()
            if stacked_parameters[0] in fp32_parameters
        }
        super().__init__(weight_lists, mesh, storage_policy, fp32_weights)
        self.bindings: dict[Tensor, ParameterBinding] = {}
        self.bucket_parameters: dict[Bucket, list[Tensor]] = {bucket: [] for bucket in self.buckets}
        for bucket in self.buckets:
            with _allocate_full_storage(bucket):
                self._bind_bucket(bucket)
        self.unreduced_buckets: set[Bucket] = set()
        """Buckets with gradients that have not been reduced."""
        self.user_gather_counts: Counter[Bucket] = Counter()
        """For each bucket, the number of open `gather_parameters` contexts. Its parameters are then copies."""
        self.is_sharded = any(bucket.zero_stage == 3 for bucket in self.buckets)
        self.has_unmanaged_grads = False
        """Whether a gradient has been accumulated outside `track_backward`."""
        self.has_all_gradients = False
        """Whether the step's last gradient is known to have been accumulated."""
        self.is_released = False
        self._is_tracking_backward = False
        self._has_step_ended = False
        self._are_gradients_exposed = False
        self._cleanup = ExitStack()
        self._gradient_views: dict[Tensor, Tensor] = {}
        self._versions: dict[Tensor, int] = {}
        self._stacked_views: dict[Tensor, Tensor] = {}
        self._initially_frozen_parameters = [parameter for parameter in specs if not parameter.requires_grad]
        trainable_names = {parameter: spec.name for parameter, spec in specs.items() if not spec.is_frozen}
        self.freeze_tracker = FreezeTracker(trainable_names)
        self.on_demand = OnDemandCollectives(self) if any(bucket.zero_stage >= 2 for bucket in self.buckets) else None

    def _group_parameters(self, one_group_per_unit: bool) -> list[list[Tensor]]:
        """Group the parameters that share buckets.

        A parameter is assigned to the first unit that contains it. Parameters outside all units form the first entry.
        """
        unassigned = dict.fromkeys(self.model.parameter_names)
        parameters_by_unit = []
        for unit in self.units:
            assigned = [parameter for parameter in unit.parameters() if parameter in unassigned]
            for parameter in assigned:
                del unassigned[parameter]
            parameters_by_unit.append(assigned)
        self.unit_parameters: list[list[Any]] = list(filter(None, [list(unassigned), *parameters_by_unit]))
        groups: list[list[Tensor]] = []
        group_numel = _TARGET_BUCKET_NUMEL
        for parameters in self.unit_parameters:
            unit_numel = sum(parameter.numel() for parameter in parameters)
            if one_group_per_unit or group_numel + unit_numel > _TARGET_BUCKET_NUMEL:
                groups.append([])
                group_numel = 0
            groups[-1] += parameters
            group_numel += unit_numel
        return groups

    def _bind_bucket(self, bucket: Bucket) -> None:
        for index, weight in enumerate(bucket.weights):
            flat_values = weight.value.data.view(-1)
            start = 0
            for parameter in self._stacked_parameters[weight]:
                rows = slice(start, start + parameter.numel())
                start = rows.stop
                self.bindings[parameter] = ParameterBinding(
                    bucket, index, rows, flat_values[rows].view(parameter.shape)
                )
                self.bucket_parameters[bucket].append(parameter)

    # Values

    def load_initial_values(self, uninitialized_parameters: Collection[Tensor]) -> None:
        """Broadcast rank 0's parameters and buffers, and free the parameters' original storage."""
        world = self.mesh.world
        for parameter in self.bindings:
            if parameter not in uninitialized_parameters:
                values = parameter.data.to(self.device, torch.float32).contiguous()
                self.set_master(parameter, broadcast_tensor(values, world))
                del values  # free the fp32 copy before the next one is allocated
            self._attach_parameter(parameter)
        for tensor in (*self.model.module.buffers(), *self.model.module.parameters()):
            if tensor not in self.bindings:
                tensor.data = broadcast_tensor(tensor.data.to(self.device).contiguous(), world)

    def initialize_parameters(self, initializer: MetaInitializer, uninitialized_parameters: Collection[Tensor]) -> None:
        """Initialize one unit at a time, to limit peak memory."""
        for group in self.unit_parameters:
            parameters = [parameter for parameter in group if parameter in uninitialized_parameters]
            for parameter, values in initializer.compute_initial_values(parameters).items():
                self.set_master(parameter, values)

    def set_master(self, parameter: Tensor, values: Tensor) -> None:
        bucket, index, rows, _ = self.bindings[parameter]
        start = bucket.spans[index].start + rows.start - bucket.local_span.start
        low = max(0, start)
        high = min(len(bucket.master), start + parameter.numel())
        if low < high:
            bucket.master[low:high] = values.reshape(-1)[low - start : high - start]

    def _attach_parameter(self, parameter: Tensor) -> None:
        bucket, *_, view = self.bindings[parameter]
        parameter.grad = None
        parameter.data = make_placeholder(view, view.dtype, view.device) if bucket.zero_stage == 3 else view
        _STATE_BY_PARAMETER[parameter] = weakref.ref(self)
        self._cleanup.callback(_STATE_BY_PARAMETER.pop, parameter, None)
        if bucket.is_trainable:
            self._cleanup.callback(parameter.register_post_accumulate_grad_hook(_consume_grad_hook).remove)

    def sync_parameters_from_masters(self, buckets: Iterable[Bucket]) -> None:
        """Copy the master weights of `buckets` to the parameters. Call after the master weights have changed."""
        for bucket in buckets:
            bucket.local_parameters.copy_(bucket.master)
            bucket.publish_parameters()
        self.wait_for_parameters()

    def set_materialized(self, bucket: Bucket, is_materialized: bool) -> None:
        for parameter in self.bucket_parameters[bucket]:
            view = self.bindings[parameter].view
            parameter.data = view if is_materialized else make_placeholder(view, view.dtype, view.device)

    def sync_masters_from_parameters(self) -> None:
        """Propagate user writes to the parameters, such as those of `load_state_dict`, to the master weights."""
        changed_buckets = set()
        for parameter, (bucket, _, _, view) in self.bindings.items():
            if bucket.zero_stage == 3:
                continue
            is_rebound = parameter.data_ptr() != view.data_ptr()
            if is_rebound:
                if (parameter.shape, parameter.dtype, parameter.device) != (view.shape, view.dtype, view.device):
                    name = self.model.parameter_names[parameter]
                    raise UserError(f"{name} has been moved, cast or resized: do that before creating the engine")
                parameter.data = view.copy_(parameter.data)
            if is_rebound or parameter._version != self._versions.get(parameter):
                self._versions[parameter] = parameter._version
                changed_buckets.add(bucket)
        for bucket in changed_buckets:
            _update_master(bucket, bucket.local_parameters)
        unfrozen_parameters = [parameter for parameter in self._initially_frozen_parameters if parameter.requires_grad]
        if unfrozen_parameters:
            raise UserError(
                f"{self.model.parameter_names[unfrozen_parameters[0]]} was frozen when the "
                "engine was made, and has no optimizer state. "
                "To train it later, leave it trainable at first and set requires_grad = False afterwards"
            )

    @contextmanager
    def gather_parameters(self, parameters: Iterable[Tensor], modifier_rank: int | None = None) -> Iterator[None]:
        """Materialize `parameters` in full within the context.

        On exit, the values on rank `modifier_rank` are broadcast to all ranks, unless it is None.
        """
        requested_buckets = {self.bindings[parameter].bucket for parameter in parameters}
        buckets = [bucket for bucket in self.buckets if bucket in requested_buckets]
        sharded_buckets = [bucket for bucket in buckets if bucket.zero_stage == 3]
        for bucket in sharded_buckets:
            if not self.user_gather_counts[bucket]:
                assert self.on_demand is not None
                # Copies, because a view that the user retains would outlive the bucket's storage.
                with self.on_demand.hold_bucket(bucket):
                    copies = [self.bindings[parameter].view.clone() for parameter in self.bucket_parameters[bucket]]
                for parameter, copy in zip(self.bucket_parameters[bucket], copies, strict=True):
                    parameter.data = copy
            self.user_gather_counts[bucket] += 1
        try:
            yield
            if modifier_rank is not None:
                for bucket in buckets:
                    self._broadcast_parameters(bucket, modifier_rank)
        finally:
            self.user_gather_counts -= Counter(sharded_buckets)
            for bucket in sharded_buckets:
                if not self.user_gather_counts[bucket]:
                    assert self.on_demand is not None
                    self.set_materialized(bucket, bucket in self.on_demand.materialized_buckets)

    def _broadcast_parameters(self, bucket: Bucket, rank: int) -> None:
        full_buffer = torch.zeros_like(bucket.full_parameters)
        for parameter in self.bucket_parameters[bucket]:
            _, index, rows, _ = self.bindings[parameter]
            values = broadcast_tensor(parameter.data.contiguous(), self.mesh.world, rank)
            full_buffer[bucket.spans[index]][rows] = parameter.data.copy_(values).view(-1)
        bucket.local_parameters.copy_(full_buffer[bucket.local_span])
        _update_master(bucket, bucket.local_parameters)

    def get_stacked_view(self, sources: Sequence[Tensor], shape: tuple[int, ...], transposed: bool) -> Tensor | None:
        """Return `sources` as a single zero-copy matrix whose gradient a fused kernel writes directly to the bucket.

        Return None if that is not possible.
        """
        bucket, index, _, _ = self.bindings[sources[0]]
        weight = bucket.weights[index]
        matches_trainability = all(source.requires_grad == weight.is_trainable for source in sources)
        if (
            len(weight.specs) != len(sources)
            or not matches_trainability
            or self.user_gather_counts[bucket]
            or any(map(_has_user_hook, sources))
        ):
            return None
        if sources[0] not in self._stacked_views:
            storage_shape = shape[::-1] if transposed else shape
            view = weight.value.data.view(storage_shape)
            value = nn.Parameter(view.T if transposed else view, weight.is_trainable)
            self._stacked_views[sources[0]] = value
            set_gradient_sink(value, partial(self._accumulate_fused_gradient, bucket, index, shape, transposed))
        return self._stacked_views[sources[0]]

    # Gradients

    def _accumulate_gradient(self, bucket: Bucket, index: int, write: GradientWriter) -> None:
        self.unreduced_buckets.add(bucket)
        self.has_unmanaged_grads |= not self._is_tracking_backward
        bucket.add_gradient(index, write)

    def _accumulate_fused_gradient(
        self, bucket: Bucket, index: int, shape: tuple[int, ...], transposed: bool, write: GradientWriter
    ) -> None:
        def write_reshaped(destination: Tensor, overwrite: bool) -> None:
            if not transposed:
                return write(destination.view(shape), overwrite)
            transposed_gradient = destination.new_empty(shape)
            write(transposed_gradient, True)
            return accumulate_into(destination, transposed_gradient.T, overwrite)

        def write_without_frozen(destination: Tensor, overwrite: bool) -> None:
            gradient = torch.empty_like(destination)
            write_reshaped(gradient, True)
            for member in frozen_members:
                gradient.view(-1)[self.bindings[member].rows] = 0
            accumulate_into(destination, gradient, overwrite)

        # As in autograd, a parameter that was frozen after the forward pass gets no gradient.
        stacked_parameters = self._stacked_parameters[bucket.weights[index]]
        frozen_members = [member for member in stacked_parameters if not member.requires_grad]
        self.freeze_tracker.record_gradients(member for member in stacked_parameters if member.requires_grad)
        with torch.no_grad():
            self._accumulate_gradient(bucket, index, write_without_frozen if frozen_members else write_reshaped)

    def consume_grad(self, parameter: Tensor) -> None:
        gradient = parameter.grad
        parameter.grad = None
        bucket, index, rows, _ = self.bindings[parameter]

        def write(destination: Tensor, overwrite: bool) -> None:
            assert gradient is not None
            covers_weight = gradient.numel() == destination.numel()
            if overwrite and not covers_weight:
                destination.zero_()
            parameter_gradient = destination.view(-1)[rows].view(gradient.shape)
            accumulate_into(parameter_gradient, gradient.detach().to_dense(), overwrite and covers_weight)

        # Autograd also calls the hook when a fused kernel wrote to the bucket directly and returned no gradient.
        if gradient is not None:
            self.freeze_tracker.record_gradients([parameter])
            self._accumulate_gradient(bucket, index, write)

    def start_reduction(self, bucket: Bucket) -> None:
        self.unreduced_buckets.discard(bucket)
        self._pending_reductions.append(bucket.reduce_gradients())
        self._limit_reductions()

    def wait_for_reductions(self) -> None:
        self._limit_reductions(0)

    @contextmanager
    def track_backward(self) -> Iterator[None]:
        """Enter around each backward pass."""
        self._detach_gradient_views()
        self.freeze_tracker.record_frozen_parameters()
        if self._has_step_ended:
            for bucket in self.trainable_buckets:
                bucket.resume_accumulation()
        self._has_step_ended = False
        self._is_tracking_backward = True
        try:
            yield
        finally:
            self._is_tracking_backward = False

    def begin_step(self, micro_batch_count: int) -> None:
        super().begin_step(micro_batch_count)
        self.freeze_tracker.begin_step()
        self._has_step_ended = False
        self.has_unmanaged_grads = False
        self.has_all_gradients = False

    def end_step(self) -> None:
        """Reduce every bucket in the same order on all ranks, including buckets with no local gradient."""
        self._detach_gradient_views()
        if self._has_step_ended:
            return
        if self.on_demand:
            self.on_demand.end_pass(ends_step=True)
        for bucket in self.trainable_buckets:
            if not bucket.is_reduced:
                self.start_reduction(bucket)
        super().end_step()
        self._has_step_ended = True

    def expose_gradients(self) -> None:
        """Without ZeRO: each `.grad` becomes a view of the step's gradient, until the next backward pass or step."""
        self.end_step()
        for parameter, (bucket, index, rows, view) in self.bindings.items():
            if bucket.is_trainable:
                if parameter not in self._gradient_views:
                    self._gradient_views[parameter] = bucket.gradient[bucket.spans[index]][rows].view(view.shape)
                    parameter.grad_dtype = None  # accept any gradient dtype
                parameter.grad = self._gradient_views[parameter]
        self._are_gradients_exposed = True

    def _detach_gradient_views(self) -> None:
        """Undo `expose_gradients`, copying any `.grad` that the user has replaced into its bucket."""
        if not self._are_gradients_exposed:
            return
        for parameter, view in self._gradient_views.items():
            if parameter.grad is None:
                view.zero_()
            elif parameter.grad is not view:
                view.copy_(parameter.grad)
            parameter.grad = None
        self._are_gradients_exposed = False

    # Full tensors. These are collective calls.

    def gather_full_tensor(self, parameter: Tensor, gradient: bool = False) -> Tensor:
        """Return an fp32 copy of the parameter's master weights, or of its gradient if `gradient` is true."""
        if gradient:
            self.end_step()
        else:
            self.sync_masters_from_parameters()
        bucket = self.bindings[parameter].bucket
        local_shard = bucket.gradient if gradient else bucket.master
        return self._copy_parameter_values(parameter, all_gather_tensor(local_shard.to(self.device), bucket.shard_axis))

    def iterate_full_masters(self) -> Iterator[tuple[Tensor, Tensor]]:
        self.sync_masters_from_parameters()
        for bucket in self.buckets:
            full_buffer = all_gather_tensor(bucket.master.to(self.device), bucket.shard_axis)
            for parameter in self.bucket_parameters[bucket]:
                yield parameter, self._copy_parameter_values(parameter, full_buffer)

    def _copy_parameter_values(self, parameter: Tensor, full_buffer: Tensor) -> Tensor:
        bucket, index, rows, view = self.bindings[parameter]
        return full_buffer[bucket.spans[index]][rows].view(view.shape).clone()

    @contextmanager
    def allow_placeholder_state_dict(self) -> Iterator[None]:
        """Within the context, the module's `state_dict()` returns placeholders instead of raising."""
        self.user_gather_counts += Counter(self.buckets)
        try:
            yield
        finally:
            self.user_gather_counts -= Counter(self.buckets)

    def release(self, gather: bool = True) -> None:
        """Detach the module from this state. If `gather` is true, give it full fp32 copies of its parameters."""
        if gather:
            for parameter, values in self.iterate_full_masters():
                parameter.grad = None
                parameter.data = values
        self._cleanup.close()
        self.is_released = True
        if self.on_demand:
            self.on_demand.remove_hooks()


def _consume_grad_hook(parameter: Tensor) -> None:
    if state := get_module_state(parameter):
        state.consume_grad(parameter)


def _has_user_hook(parameter: Tensor) -> bool:
    """User hooks run only for gradients that pass through autograd, so fused kernels must not bypass it."""
    accumulation_hooks = (parameter._post_accumulate_grad_hooks or {}).values()
    return bool(parameter._backward_hooks) or any(hook is not _consume_grad_hook for hook in accumulation_hooks)


def _update_master(bucket: Bucket, values: Tensor) -> None:
    """Copy `values` to the master weights. Unchanged elements keep their full fp32 precision."""
    if bucket.master is not values:
        values = values.to(bucket.master.device)
        bucket.master.copy_(torch.where(values == bucket.master.to(values.dtype), bucket.master, values))


@contextmanager
def _allocate_full_storage(bucket: Bucket) -> Iterator[None]:
    """Allocate the storage of `bucket.full_parameters` temporarily, since creating a view requires it."""
    if bucket.zero_stage == 3:
        bucket.full_parameters.untyped_storage().resize_(bucket.full_parameters.nbytes)
    yield
    bucket.release_parameters()
