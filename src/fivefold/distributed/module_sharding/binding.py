"""Shards a user's module and prepares it for training."""

import fnmatch
import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from fivefold.config import RunConfig
from fivefold.distributed.bucket import StoragePolicy
from fivefold.distributed.mesh import DeviceMesh
from fivefold.distributed.module_sharding.activation_checkpointing import apply_activation_checkpointing
from fivefold.distributed.module_sharding.meta_init import InitFunction, MetaInitializer
from fivefold.distributed.module_sharding.module_spec import ModuleSpec
from fivefold.distributed.module_sharding.module_state import ShardedModuleState, get_module_state
from fivefold.distributed.object_collectives import all_gather_object
from fivefold.utils.errors import UserError


def bind_parameters(
    module: nn.Module,
    config: RunConfig,
    mesh: DeviceMesh,
    storage_policy: StoragePolicy,
    *,
    uninitialized_parameters: Collection[Tensor] = (),
    trainable_parameters: Collection[Tensor] | None = None,
    fused_modules: Mapping[nn.Module, Iterable[Sequence[Tensor]]] = {},
    autocast: bool = True,
    init_function: InitFunction | None = None,
    will_load: bool = False,
) -> ShardedModuleState:
    """Bind the parameters of `module` to ZeRO buckets.

    `uninitialized_parameters` are placeholders for meta-device parameters. They are initialized unless `will_load` is
    true, which means that the caller loads all of them.

    With `autocast`, vectors stay in fp32, so that a norm accepts inputs of either dtype. Batch norms always do.
    """
    for previous_state in dict.fromkeys(filter(None, map(get_module_state, module.parameters()))):
        # An unsharded engine may already be garbage-collected on other ranks, so releasing it must not communicate.
        previous_state.release(gather=previous_state.is_sharded)
    _freeze_parameters(module, config.model.freeze)
    model = ModuleSpec(module, lambda parameter: trainable_parameters is None or parameter in trainable_parameters)
    _require_same_model(model, mesh)
    fused_parameters = {parameter for fused_module in fused_modules for parameter in fused_module.parameters()}
    norms = (child for child in module.modules() if isinstance(child, nn.modules.batchnorm._NormBase))
    fp32_parameters: set[Tensor] = {parameter for norm in norms for parameter in norm.parameters()}
    fp32_parameters |= {p for p in module.parameters() if autocast and p.ndim < 2 and p not in fused_parameters}
    stacks = [stack for module_stacks in fused_modules.values() for stack in module_stacks]
    if storage_policy.dtype == torch.float32:
        fp32_parameters = set()
    state = ShardedModuleState(model, mesh, storage_policy, stacks, fp32_parameters)
    initializer = MetaInitializer(module, config.seed, init_function)
    initializer.fill_buffers(storage_policy.device, set(model.get_buffers().values()) if will_load else set())
    state.load_initial_values(uninitialized_parameters)
    state.initialize_parameters(initializer, () if will_load else uninitialized_parameters)
    state.sync_parameters_from_masters(state.buckets)
    fused_submodules = frozenset(child for fused_module in fused_modules for child in fused_module.modules())
    apply_activation_checkpointing(module, config.recompute, fused_submodules)
    return state


def _freeze_parameters(module: nn.Module, patterns: Sequence[str]) -> None:
    parameters_by_name = dict(module.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        matching_names = [name for name in parameters_by_name if fnmatch.fnmatchcase(name, pattern)]
        if not matching_names:
            example_name = list(parameters_by_name)[-1]
            raise UserError(f"model.freeze: '{pattern}' matches no parameter; an example name is '{example_name}'")
        for name in matching_names:
            parameters_by_name[name].requires_grad_(False)


def _require_same_model(model: ModuleSpec, mesh: DeviceMesh) -> None:
    signature = [(name, spec.full_shape, spec.is_frozen) for name, spec in model.parameter_specs.items()]
    local_digest = hashlib.sha256(repr(signature).encode()).digest()
    digests = all_gather_object(local_digest, mesh.cpu_world)
    for rank, digest in enumerate(digests):
        if digest != digests[0]:
            raise UserError(f"rank {rank}'s model differs from rank 0's in its parameters' names, shapes or freezing")
