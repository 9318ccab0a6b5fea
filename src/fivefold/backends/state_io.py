"""Loads a backend's tensors from a seed or a checkpoint, and exports them as checkpoint shards.

Only the `singledispatch` functions depend on how the tensors are stored. The XLA backend has its own version of each.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial, singledispatch
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fivefold.backends.base_engine import BaseEngine
from fivefold.checkpoint import Checkpoint, CheckpointMetadata, TensorShard, tensor_ops
from fivefold.checkpoint.formats import hf
from fivefold.checkpoint.formats.peft import adapters
from fivefold.distributed.bucket import LocalSlice
from fivefold.distributed.module_sharding.module_spec import ModuleSpec
from fivefold.models.common.parameter_spec import ParameterSpec
from fivefold.models.initialization import CheckpointWeights, sample_initial_values
from fivefold.models.transformer import Transformer
from fivefold.utils.errors import UserError

_READ_CHUNK_NUMEL = 2**22


def open_checkpoint_weights(
    model: Transformer | ModuleSpec, checkpoint: Checkpoint, seed: int = 0
) -> CheckpointWeights:
    """`seed` initializes the parameters that the checkpoint may lack: a new head, or new adapters."""
    shapes = {name: spec.full_shape for name, spec in model.parameter_specs.items()}
    config = model.architecture.hf_config if model.architecture else {}
    adapted_checkpoint = adapters.adapt_checkpoint_to_model(checkpoint, config, shapes)
    return CheckpointWeights(adapted_checkpoint, shapes, model.aliases, seed)


@singledispatch
def load_weights(engine: BaseEngine, checkpoint: Checkpoint | None) -> list[str]:
    """Load the weights from `checkpoint`, or initialize them if it is None. Return notes for the user."""
    checkpoint_weights = (
        None if checkpoint is None else open_checkpoint_weights(engine.model, checkpoint, engine.config.seed)
    )
    engine.model.set_base_checkpoint(checkpoint_weights.checkpoint if checkpoint_weights else None)
    read_values = (
        partial(checkpoint_weights.read_tensor, "param")
        if checkpoint_weights
        else partial(sample_initial_values, seed=engine.config.seed)
    )
    fill_weights(engine, partial(_read_finite_values, read_values))
    if checkpoint_weights is None:
        return []
    notes = list(checkpoint_weights.checkpoint.notes)
    if checkpoint_weights.unused_names:
        notes.append(_describe_unused_tensors(checkpoint_weights.unused_names))
    if checkpoint and checkpoint_weights.newly_initialized_names:
        notes.append(f"{checkpoint.path} has no span head, so a new one is initialized from the seed.")
    return notes


def _describe_unused_tensors(names: Sequence[str]) -> str:
    return f"{len(names)} stored tensors are not in this model, such as {names[0]}."


def load_module(engine: BaseEngine, checkpoint: Checkpoint, strict: bool | None) -> list[str]:
    """Load the master weights and buffers of an arbitrary module. Return notes for the user.

    `strict=True` rejects missing and unexpected tensors, `None` rejects only missing ones, and `False` accepts both.
    """
    model: ModuleSpec = engine.model
    checkpoint_weights = _open_available_weights(model, checkpoint)
    buffers = model.get_buffers()
    buffer_keys = {name: _find_buffer_key(checkpoint, name) for name in buffers}
    missing_names = [name for name in model.parameter_specs if name not in checkpoint_weights.stored_names]
    missing_names += [name for name, key in buffer_keys.items() if not key and checkpoint.format != "hf"]
    unused_names = [name for name in checkpoint_weights.unused_names if name not in buffers]
    if missing_names and strict is not False:
        raise UserError(f"{checkpoint.path} has no tensor named {missing_names[0]}")
    if strict is not None and (alias := hf.find_distinct_alias(checkpoint_weights.checkpoint, model.aliases)):
        raise UserError(
            f"{checkpoint.path} stores different values for {alias} and {model.aliases[alias]}, which this model ties"
        )
    if unused_names and strict:
        raise UserError(
            f"{checkpoint.path} has {len(unused_names)} tensors that are not in this model, such as {unused_names[0]}"
        )
    stored_buffer_keys = {name: key for name, key in buffer_keys.items() if key}
    for name, key in stored_buffer_keys.items():
        stored_shape = checkpoint.tensors[key].shape
        if stored_shape != tuple(buffers[name].shape):
            raise UserError(
                f"{checkpoint.path}: {name} has shape {list(stored_shape)}, not {list(buffers[name].shape)}"
            )
    read_values = partial(_read_finite_values, partial(checkpoint_weights.read_tensor, "param"))
    for bucket in engine.state.buckets:
        for local_slice in bucket.local_slices:
            if local_slice.spec.name in checkpoint_weights.stored_names:
                _fill_slice(local_slice, bucket.master, read_values)
    for name, key in stored_buffer_keys.items():
        buffers[name].data.copy_(convert_to_tensor(checkpoint.read(key)).view_as(buffers[name]))
    notes = list(checkpoint_weights.checkpoint.notes)
    if unused_names:
        notes.append(_describe_unused_tensors(unused_names))
    return notes


def _find_buffer_key(checkpoint: Checkpoint, name: str) -> str | None:
    for key in (f"buffer/{name}", f"param/{name}"):
        if key in checkpoint.tensors:
            return key
    return None


def _open_available_weights(model: ModuleSpec, checkpoint: Checkpoint) -> CheckpointWeights:
    """Open only those of the model's parameters that `checkpoint` contains."""
    available_model = copy.copy(model)
    merged_checkpoint = adapters.merge_adapters(checkpoint)
    available_model.parameter_specs = {
        name: spec
        for name, spec in model.parameter_specs.items()
        if hf.find_stored_name(merged_checkpoint, name, model.aliases)
    }
    return open_checkpoint_weights(available_model, checkpoint)


def convert_to_tensor(array: np.ndarray) -> Tensor:
    """Return a copy of `array`. bf16 is reinterpreted through int16, because `torch.from_numpy` does not accept it."""
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(np.array(array).view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(np.array(array))


def load_moments(engine: BaseEngine, checkpoint: Checkpoint) -> list[str]:
    """Load all moments or none, since zeroed moments beside loaded ones would get the wrong bias correction."""
    open_weights = _open_available_weights if isinstance(engine.model, ModuleSpec) else open_checkpoint_weights
    optimizer = engine.optimizer
    checkpoint_weights = open_weights(engine.model, checkpoint)
    stored_optimizer_name = checkpoint.metadata.optimizer
    required_moments = [
        (kind, name) for name, spec in engine.model.parameter_specs.items() for kind in optimizer.get_state_keys(spec)
    ]
    missing = next((name for kind, name in required_moments if not checkpoint_weights.has_tensor(kind, name)), None)
    if required_moments and stored_optimizer_name not in (None, optimizer.config.name):
        return [
            f"The optimizer state is reset: the checkpoint's was {stored_optimizer_name}, "
            f"and this run's is {optimizer.config.name}."
        ]
    if missing:
        return [f"The optimizer state is reset: the checkpoint has no moments for {missing}."]
    for kind in optimizer.get_state_keys(None):
        fill_moments(engine, kind, partial(_read_finite_values, partial(checkpoint_weights.read_tensor, kind)))
    optimizer.update_count = checkpoint.metadata.update_count
    return []


def _read_finite_values(read_values: Callable[[ParameterSpec], np.ndarray], spec: ParameterSpec) -> np.ndarray:
    array = np.require(read_values(spec), np.float32, ["C", "W"])
    if not np.isfinite(array).all():
        raise UserError(f"the stored values of {spec.name} are not all finite")
    return array


@singledispatch
def fill_weights(engine: BaseEngine, read_values: Callable[[ParameterSpec], np.ndarray]) -> None:
    for bucket in engine.state.buckets:
        for local_slice in bucket.local_slices:
            _fill_slice(local_slice, bucket.master, read_values)
        bucket.local_parameters.copy_(bucket.master)
        bucket.publish_parameters()
    engine.state.wait_for_parameters()


@singledispatch
def fill_moments(engine: BaseEngine, kind: str, read_values: Callable[[ParameterSpec], np.ndarray]) -> None:
    for bucket in engine.state.trainable_buckets:
        for local_slice in bucket.local_slices:
            if kind in engine.optimizer.get_state_keys(local_slice.spec):
                _fill_slice(local_slice, engine.optimizer.moments[kind][bucket], read_values)


@singledispatch
def clear_moments(engine: BaseEngine) -> None:
    engine.optimizer.update_count = 0
    for buffers in engine.optimizer.moments.values():
        for buffer in buffers.values():
            buffer.zero_()


def _fill_slice(
    local_slice: LocalSlice, local_buffer: Tensor, read_values: Callable[[ParameterSpec], np.ndarray]
) -> None:
    """Read in chunks of whole rows, so that loading needs little more memory than training."""
    column_count = len(local_slice.spec.columns)
    chunk_numel = max(1, _READ_CHUNK_NUMEL // column_count) * column_count
    for start in range(0, local_slice.spec.numel, chunk_numel):
        for offset, spec in local_slice.spec.iterate_regions(start, min(start + chunk_numel, local_slice.spec.numel)):
            local_buffer[local_slice.span][offset : offset + spec.numel] = torch.from_numpy(read_values(spec)).flatten()


class _LazyHostArray:
    """Wraps a GPU or 16-bit tensor, and converts it to an fp32 array only when the checkpoint writer reads it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.shape = tuple(tensor.shape)

    def copy(self) -> "np.ndarray | _LazyHostArray":
        """Return a copy in host memory, with the tensor's dtype unchanged."""
        values = self.tensor.to("cpu", copy=True)
        return values.numpy() if values.dtype == torch.float32 else _LazyHostArray(values)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.tensor.cpu().float().numpy()


def make_shard(kind: str, local_slice: LocalSlice, local_buffer: Tensor) -> TensorShard:
    spec = local_slice.spec
    values = local_slice.get_view(local_buffer)
    values = values.T if spec.is_transposed else values.view(tensor_ops.get_region_shape(spec.region))
    is_host_fp32 = values.is_cpu and values.dtype == torch.float32
    return TensorShard(
        f"{kind}/{spec.name}", spec.full_shape, spec.region, values.numpy() if is_host_fp32 else _LazyHostArray(values)
    )


@singledispatch
def iterate_shards(engine: BaseEngine) -> Iterator[TensorShard]:
    """Yield views of the live state. Across all ranks, they cover every tensor exactly once."""
    for bucket, local_slice in engine.state.iterate_primary_slices():
        if not engine.model.should_save(local_slice.spec):
            continue
        buffers_by_kind = {"param": bucket.master}
        for kind in engine.optimizer.get_state_keys(local_slice.spec):
            buffers_by_kind[kind] = engine.optimizer.moments[kind][bucket]
        for kind, local_buffer in buffers_by_kind.items():
            yield make_shard(kind, local_slice, local_buffer)
    if not isinstance(engine.model, ModuleSpec) or engine.mesh.rank != 0:
        return
    for name, buffer in engine.model.get_buffers().items():
        # Module buffers are copied, because a forward pass may modify them.
        values = buffer.detach().to("cpu", torch.float32 if buffer.dtype == torch.bfloat16 else None, copy=True)
        shape = tuple(buffer.shape)
        yield TensorShard(f"buffer/{name}", shape, tensor_ops.get_full_region(shape), values.numpy())


@singledispatch
def get_gradient_shards(engine: BaseEngine) -> list[TensorShard]:
    """Return the last step's gradient shards, keyed by parameter name. Replicas return their copies too."""
    return [
        make_shard("", local_slice, bucket.gradient)._replace(key=local_slice.spec.name)
        for bucket in engine.state.trainable_buckets
        for local_slice in bucket.local_slices
        if not local_slice.spec.is_frozen
    ]


def build_metadata(engine: BaseEngine, step: int, lr: float, trainer_state: dict[str, Any]) -> CheckpointMetadata:
    specs = engine.model.parameter_specs
    config = engine.config.optimizer
    # The weight_decay with which a standard AdamW applies the same decay per step.
    weight_decay = (
        config.weight_decay if config.independent_decay is None else config.independent_decay / (config.lr or 1)
    )
    param_groups = []
    for is_decayed in (True, False):
        names = [
            name
            for name, spec in specs.items()
            if not spec.is_frozen and (spec.has_weight_decay or config.decay_vectors) == is_decayed
        ]
        group: dict[str, Any] = {
            "params": names,
            "weight_decay": weight_decay if is_decayed else 0.0,
            "lr": lr,
            "betas": list(config.betas),
            "eps": config.eps,
        }
        if not config.bias_correction:
            group["bias_correction"] = False
        if names:
            param_groups.append(group)
    return CheckpointMetadata(
        step=step,
        update_count=engine.optimizer.update_count,
        aliases=engine.model.aliases,
        frozen_names=[name for name, spec in specs.items() if spec.is_frozen],
        parameter_order=list(specs),
        param_groups=param_groups,
        optimizer=config.name,
        model_config=engine.model.saved_config,
        trainer_state=trainer_state,
    )
