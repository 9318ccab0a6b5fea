"""Initial parameter values, sampled from a seed or read from a checkpoint. Only the local shard is materialized."""

import hashlib
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from fivefold.checkpoint import Checkpoint
from fivefold.checkpoint.formats import hf
from fivefold.checkpoint.formats.peft import adapters
from fivefold.models.common.architecture import ModuleNames
from fivefold.models.common.parameter_spec import ParameterSpec
from fivefold.utils.errors import UserError

_STREAM_LENGTH = 2**18  # elements drawn from one generator; changing it changes every seed's weights


def sample_initial_values(spec: ParameterSpec, seed: int) -> np.ndarray:
    """Return [rows, columns]. Each element depends only on `seed`, the tensor's name and its index in the tensor."""
    values = np.full((len(spec.rows), len(spec.columns)), spec.init_mean, np.float32)
    if not spec.init_std:
        return values
    column_count = spec.full_shape[0] if spec.is_transposed else math.prod(spec.full_shape[1:])
    chunk_row_count = max(1, _STREAM_LENGTH // column_count)
    name_hash = int.from_bytes(hashlib.blake2b(spec.name.encode(), digest_size=8).digest())

    def sample_chunk(chunk_start: int) -> None:
        start = max(chunk_start, spec.rows.start)
        stop = min(chunk_start + chunk_row_count, spec.rows.stop)
        generator = np.random.default_rng([seed, name_hash, chunk_start])
        samples = generator.standard_normal((stop - chunk_start, column_count), np.float32)
        shard_samples = samples[start - chunk_start :, spec.columns.start : spec.columns.stop]
        values[start - spec.rows.start : stop - spec.rows.start] += shard_samples * np.float32(spec.init_std)

    chunk_starts = range(spec.rows.start // chunk_row_count * chunk_row_count, spec.rows.stop, chunk_row_count)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        map_chunks = pool.map if len(chunk_starts) > 1 else map
        list(map_chunks(sample_chunk, chunk_starts))
    return values


class CheckpointWeights:
    """Reads a checkpoint's tensors by the model's parameter names."""

    def __init__(
        self, checkpoint: Checkpoint, shapes: dict[str, tuple[int, ...]], aliases: dict[str, str], seed: int
    ) -> None:
        self.checkpoint = checkpoint
        self.seed = seed
        self.stored_names: dict[str, str] = {}
        self.newly_initialized_names: list[str] = []
        """Task head parameters absent from the checkpoint. Only these and LoRA adapters may be randomly initialized."""
        for name, shape in shapes.items():
            stored_name = hf.find_stored_name(checkpoint, name, aliases)
            if stored_name is None and adapters.is_trained_under_lora(name):
                if name.startswith(ModuleNames.span_head):
                    self.newly_initialized_names.append(name)
                continue
            if stored_name is None:
                raise UserError(f"{checkpoint.path} has no weight named {name}")
            stored_shape = checkpoint.tensors[f"param/{stored_name}"].shape
            if stored_shape != shape:
                raise UserError(
                    f"{checkpoint.path}: {stored_name} has shape {list(stored_shape)}, "
                    f"but the model needs {list(shape)}"
                )
            self.stored_names[name] = stored_name
        used_names = {*self.stored_names.values(), *aliases}
        # Old checkpoints also store attention masks and rotary frequencies with the weights.
        self.unused_names = [
            name
            for name in adapters.get_parameter_names(checkpoint)
            if name not in used_names
            and not name.endswith((".attn.bias", ".masked_bias", ".inv_freq", ".position_ids"))
        ]

    def has_tensor(self, kind: str, name: str) -> bool:
        return name in self.stored_names and f"{kind}/{self.stored_names[name]}" in self.checkpoint.tensors

    def read_tensor(self, kind: str, spec: ParameterSpec) -> np.ndarray:
        """Return the shard as [rows, columns], in the stored dtype."""
        if spec.name not in self.stored_names:
            return sample_initial_values(spec, self.seed)
        shard = self.checkpoint.read(f"{kind}/{self.stored_names[spec.name]}", spec.region)
        return shard.T if spec.is_transposed else shard.reshape(len(spec.rows), len(spec.columns))
