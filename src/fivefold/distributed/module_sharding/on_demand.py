"""ZeRO 2 and 3 for a module with arbitrary control flow: buckets are gathered and reduced when any rank requests it.

Ranks may take different code paths, for example when an expert gets no tokens, so every collective is negotiated first.
In a round, each rank flags the buckets that it needs gathered and reduced, and all ranks run the union of the requests
in bucket order. A rank that has finished its pass keeps joining rounds until all ranks have finished.
A round is one small all-reduce of CPU tensors, so it does not block any device.

Autograd runs nodes in reverse order of creation. When a gradient reaches a call's output, the backward passes of all
later calls are therefore complete.
"""

import dataclasses
import itertools
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fivefold.distributed.bucket import Bucket
from fivefold.distributed.collectives import start_all_reduce
from fivefold.utils.errors import UserError

if TYPE_CHECKING:
    from fivefold.distributed.module_sharding.module_state import ShardedModuleState


def _is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


@dataclasses.dataclass(eq=False)
class _UnitCall:
    unit: Hashable
    start: int
    is_recompute: bool
    """Whether the call is an activation recomputation."""
    end: int = sys.maxsize


class OnDemandCollectives:
    def __init__(self, state: "ShardedModuleState") -> None:
        self.state = state
        root = state.model.module
        self._cpu_world = state.mesh.cpu_world
        self.sharded = state.is_sharded
        self._required_buckets: dict[Hashable, set[Bucket]] = defaultdict(set)
        """For each unit, the buckets of its parameters and of any other parameters that it has accessed."""
        for unit in state.units:
            self._required_buckets[unit] = {state.bindings[p].bucket for p in unit.parameters() if p in state.bindings}
        unit_counts = Counter(bucket for buckets in self._required_buckets.values() for bucket in buckets)
        self._required_buckets[root] = {bucket for bucket in state.buckets if not unit_counts[bucket]}
        self._buckets_reduced_at_pass_end = {bucket for bucket in state.buckets if unit_counts[bucket] != 1}
        self._buckets_by_storage = {
            bucket.full_parameters.untyped_storage(): bucket for bucket in state.buckets if self.sharded
        }
        self._forward_calls: list[_UnitCall] = []
        self._backward_calls: list[_UnitCall] = []
        self._event_counter = itertools.count()
        self._previous_call_key: tuple[Hashable, bool] | None = None
        self._next_units: dict[tuple[Hashable, bool] | None, Hashable] = {}
        self._prefetch_buckets: set[Bucket] = set()
        self._gathered_buckets: set[Bucket] = set()
        """Buckets whose all-gather is complete or in flight."""
        self.materialized_buckets: set[Bucket] = set()
        self._saved_tensor_hooks = ExitStack()
        self._cleanup = ExitStack()
        self._register_hooks(root)

    def _register_hooks(self, root: nn.Module) -> None:
        """The hooks are plain functions, so a deep copy of the model does not copy the engine. They ignore copies."""
        hooked_modules = {root, *self.state.units}

        @torch.compiler.disable
        def enter_hook(module: nn.Module, _: object) -> None:
            if module in hooked_modules:
                self._enter_unit(module)

        @torch.compiler.disable
        def exit_hook(module: nn.Module, _: object, output: Any) -> Any:
            return self._exit_unit(output) if module in hooked_modules else None

        def reject_placeholders(module: nn.Module, prefix: str, _: bool) -> None:
            if any(self._is_placeholder(parameter) for parameter in module.parameters(recurse=False)):
                raise UserError(
                    f"under ZeRO 3 this rank has only a slice of {prefix or 'the model'}, so it has no state dict. Use "
                    "the engine's own, or gather the parameters first"
                )

        for unit in hooked_modules:
            self._cleanup.callback(unit.register_forward_pre_hook(enter_hook, prepend=True).remove)
            self._cleanup.callback(unit.register_forward_hook(exit_hook, always_call=True).remove)
        if not self.sharded:
            return
        for module in root.modules():
            if module._parameters:
                module._parameters = _ObservedParameterDict(module._parameters, self._handle_parameter_access)
                self._cleanup.callback(_ObservedParameterDict.restore, module)
                self._cleanup.callback(module.register_state_dict_pre_hook(reject_placeholders).remove)

    def remove_hooks(self) -> None:
        self._cleanup.close()

    def _is_placeholder(self, parameter: Tensor | None) -> bool:
        binding = self.state.bindings.get(parameter)  # type: ignore[arg-type]
        if binding is None:
            return False
        return binding.bucket not in self.materialized_buckets and not self.state.user_gather_counts[binding.bucket]

    # Calls

    def call_unit(self, unit: Hashable, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call `function` as the forward pass of `unit`, for computation that bypasses the module hooks."""
        output = None
        self._enter_unit(unit)
        try:
            output = function(*arguments)
        finally:
            output = self._exit_unit(output)
        return output

    @contextmanager
    def hold_bucket(self, bucket: Bucket) -> Iterator[None]:
        self._required_buckets[bucket] = {bucket}
        self._enter_unit(bucket)
        try:
            yield
        finally:
            self._exit_unit(None)

    def _enter_unit(self, unit: Hashable) -> None:
        is_recompute = _is_in_backward()
        if is_recompute and not self._forward_calls:  # the backward passes of earlier recomputations are complete
            self._backward_calls = [call for call in self._backward_calls if not call.is_recompute]
        elif self.sharded and not self._forward_calls and torch.is_grad_enabled():
            self._saved_tensor_hooks.enter_context(
                torch.autograd.graph.saved_tensors_hooks(self._pack_tensor, self._unpack_tensor)
            )
        self._forward_calls.append(_UnitCall(unit, next(self._event_counter), is_recompute))
        prefetch_buckets = (
            self._prefetch_buckets if is_recompute else self._predict_next_buckets(unit, is_backward=False)
        )
        self._materialize_buckets(self._required_buckets[unit], prefetch_buckets)

    def _exit_unit(self, output: Any) -> Any:
        call = self._forward_calls.pop()
        call.end = next(self._event_counter)
        # An output that is a view of a bucket would outlive the bucket's storage.
        if any(self._find_bucket(tensor) for tensor in iterate_tensors(output)):
            output = torch.utils._pytree.tree_map_only(
                Tensor, lambda x: x.clone() if self._find_bucket(x) else x, output
            )
        # Modifying a view in place drops its hooks, but not those of its base.
        for tensor in iterate_tensors(output):
            for hook_target in (tensor, tensor._base):
                if hook_target is not None and hook_target.grad_fn:
                    hook_target.register_hook(lambda _: self._enter_backward(call))
        if not self._forward_calls and not call.is_recompute:
            self._saved_tensor_hooks.close()
            if self.sharded and len(self.state.user_gather_counts) < len(self.state.buckets):
                self.end_pass()
        self._release_unused_buckets()
        return output

    def _enter_backward(self, call: _UnitCall) -> None:
        if call not in self._backward_calls:
            self._backward_calls = [
                earlier_call for earlier_call in self._backward_calls if earlier_call.start < call.end
            ]
            self._backward_calls.append(call)
            prefetch_buckets = (
                self._prefetch_buckets if call.is_recompute else self._predict_next_buckets(call.unit, is_backward=True)
            )
            self._materialize_buckets(
                self._required_buckets[call.unit],
                prefetch_buckets,
                self.state.unreduced_buckets - self._buckets_reduced_at_pass_end,
            )

    def _predict_next_buckets(self, unit: Hashable, is_backward: bool) -> set[Bucket]:
        """Record the call order, and return the buckets of the unit that followed `unit` in the previous pass."""
        if isinstance(unit, Bucket):
            return self._prefetch_buckets
        if self._previous_call_key and self._previous_call_key[1] == is_backward:
            self._next_units[self._previous_call_key] = unit
        self._previous_call_key = unit, is_backward
        return self._required_buckets.get(self._next_units.get(self._previous_call_key), set())

    def _handle_parameter_access(self, parameter: Tensor | None) -> None:
        """Called when a module reads `parameter`, which may belong to another unit."""
        calls = self._forward_calls or (self._backward_calls if _is_in_backward() else [])
        if calls and parameter in self.state.bindings:
            self._require_bucket(calls[-1], self.state.bindings[parameter].bucket)

    def _require_bucket(self, call: _UnitCall, bucket: Bucket) -> None:
        if bucket not in self._required_buckets[call.unit] or bucket not in self.materialized_buckets:
            self._required_buckets[call.unit].add(bucket)
            self._materialize_buckets({bucket}, self._prefetch_buckets)

    def _find_bucket(self, tensor: Tensor) -> Bucket | None:
        is_plain_tensor = self.sharded and type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
        return self._buckets_by_storage.get(tensor.untyped_storage()) if is_plain_tensor else None

    def _pack_tensor(self, tensor: Tensor) -> tuple[Tensor, int, Bucket | None, _UnitCall]:
        """Record the call, since a gradient may bypass its outputs, as with an auxiliary loss stored on a layer."""
        return tensor.detach(), tensor._version, self._find_bucket(tensor), self._forward_calls[-1]

    def _unpack_tensor(self, packed: tuple[Tensor, int, Bucket | None, _UnitCall]) -> Tensor:
        tensor, version, bucket, call = packed
        if tensor._version != version:  # autograd does not check this for a tensor that a hook has packed
            raise RuntimeError("a tensor that the backward pass needs has been modified by an in-place operation")
        if bucket is not None:
            self._enter_backward(call)
            self._required_buckets[call.unit].add(bucket)
            self._materialize_buckets({bucket}, self._prefetch_buckets, include_user_gathered=True)
        return tensor

    # Rounds

    def _materialize_buckets(
        self,
        required_buckets: set[Bucket],
        prefetch_buckets: set[Bucket],
        reduce_buckets: Collection[Bucket] = (),
        include_user_gathered: bool = False,
    ) -> None:
        """Gather `required_buckets` and wait for them. Start the prefetches and reductions in the same round."""
        self._prefetch_buckets = prefetch_buckets
        self._release_unused_buckets()
        if self.sharded:
            user_gathered_buckets = set(self.state.user_gather_counts)
            excluded_buckets = set() if include_user_gathered else user_gathered_buckets
            required_buckets = required_buckets - excluded_buckets
            prefetch_buckets = prefetch_buckets - user_gathered_buckets
        else:
            required_buckets = set()
            prefetch_buckets = set()
        gather_buckets = (required_buckets | prefetch_buckets) - self._gathered_buckets
        if gather_buckets or reduce_buckets:
            self._run_round(gather_buckets, reduce_buckets, is_in_pass=True, is_in_step=True)
        for bucket in required_buckets - self.materialized_buckets:
            bucket.wait_for_gather()
            self.materialized_buckets.add(bucket)
            if not self.state.user_gather_counts[bucket]:
                self.state.set_materialized(bucket, True)

    def _release_unused_buckets(self) -> None:
        if self._gathered_buckets:
            retained_buckets = self._prefetch_buckets.union(
                *(self._required_buckets[call.unit] for call in (*self._forward_calls, *self._backward_calls))
            )
            for bucket in self._gathered_buckets - retained_buckets:
                bucket.wait_for_gather()
                if bucket in self.materialized_buckets and not self.state.user_gather_counts[bucket]:
                    self.state.set_materialized(bucket, False)
                bucket.release_parameters()
            self._gathered_buckets &= retained_buckets
            self.materialized_buckets &= retained_buckets

    def _run_round(
        self, gather_buckets: Collection[Bucket], reduce_buckets: Collection[Bucket], is_in_pass: bool, is_in_step: bool
    ) -> list[int]:
        """Run all ranks' requests. Return the numbers of ranks that passed `is_in_pass` and `is_in_step`."""
        buckets = self.state.buckets
        gather_flags = [bucket in gather_buckets for bucket in buckets]
        reduce_flags = [bucket in reduce_buckets for bucket in buckets]
        local_flags = torch.tensor(
            [*gather_flags, *reduce_flags, is_in_pass, is_in_step], dtype=torch.int32, device="cpu"
        )
        summed_flags = start_all_reduce(local_flags, self._cpu_world).wait().tolist()
        with torch.no_grad(), torch.inference_mode(False):
            for bucket in itertools.compress(buckets, summed_flags):
                bucket.wait_for_gather()
                bucket.publish_parameters()  # forces this rank to join the all-gather even if it has the bucket
                bucket.prefetch_parameters()
                if bucket in gather_buckets:
                    self._gathered_buckets.add(bucket)
                    continue
                bucket.wait_for_gather()
                if bucket not in self._gathered_buckets:
                    bucket.release_parameters()
            for bucket in itertools.compress(buckets, summed_flags[len(buckets) :]):
                self.state.start_reduction(bucket)
        return summed_flags[-2:]

    def end_pass(self, ends_step: bool = False) -> None:
        """Join rounds until all ranks have finished the pass or, with `ends_step`, all their passes of the step."""
        self._backward_calls = []
        self._prefetch_buckets = set()
        self._previous_call_key = None
        self._release_unused_buckets()
        while True:
            unreduced_buckets = set(self.state.unreduced_buckets)
            in_pass_count, in_step_count = self._run_round(
                (), unreduced_buckets, is_in_pass=False, is_in_step=not ends_step
            )
            unfinished_rank_count = in_step_count if ends_step else in_pass_count
            if not unfinished_rank_count:
                break
        self.state.wait_for_reductions()


class _ObservedParameterDict(dict[str, Any]):
    """Replaces `module._parameters`, and calls `listener` with each parameter that is looked up."""

    def __init__(self, parameters: Mapping[str, Any], listener: Callable[[Any], None]) -> None:
        super().__init__(parameters)
        self._listener = listener

    def __getitem__(self, name: str) -> Any:
        parameter = super().__getitem__(name)
        self._listener(parameter)
        return parameter

    def __reduce__(self) -> Any:
        return dict, (dict(self.items()),)

    @staticmethod
    def restore(module: nn.Module) -> None:
        module._parameters = dict(module._parameters.items())


def iterate_tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict):
        yield from iterate_tensors(list(dict.values(value)))  # bypasses overrides, which may compute values lazily
    elif isinstance(value, list | tuple):
        for item in value:
            yield from iterate_tensors(item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from iterate_tensors([getattr(value, field.name, None) for field in dataclasses.fields(value)])
